# STABLE_ABI takes effect only with the last component, which `make wheel` asks for.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS src/bindings/*.cpp)
nanobind_add_module(reloom_python STABLE_ABI NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(reloom_python PRIVATE reloom_cli reloom)
set(package ${PROJECT_BINARY_DIR}/python/reloom)
set_target_properties(reloom_python PROPERTIES OUTPUT_NAME _core
                      LIBRARY_OUTPUT_DIRECTORY ${package})

if(SKBUILD)
  install(TARGETS reloom_python DESTINATION reloom COMPONENT python)
else()
  # Links, so that an edit to a Python file needs no build.
  file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/python/reloom python/reloom/*)
  list(REMOVE_ITEM entries __pycache__)
  file(MAKE_DIRECTORY ${package})
  foreach(entry IN LISTS entries)
    file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python/reloom/${entry} ${package}/${entry} SYMBOLIC)
  endforeach()
endif()
