include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/reloom)
install(TARGETS reloom_command)
install(TARGETS reloom EXPORT reloom INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/reloom TYPE INCLUDE)
install(EXPORT reloom NAMESPACE reloom:: FILE reloomTargets.cmake DESTINATION ${package_folder})

configure_file(cmake/reloomConfig.cmake.in reloomConfig.cmake @ONLY)
write_basic_package_version_file(reloomConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/reloomConfig.cmake
              ${PROJECT_BINARY_DIR}/reloomConfigVersion.cmake DESTINATION ${package_folder})
