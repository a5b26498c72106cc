# Without RELOOM_FUZZ the targets are only declared, so that the linters see them.
file(GLOB targets CONFIGURE_DEPENDS fuzz/targets/*.cpp)
add_library(fuzz_harness OBJECT EXCLUDE_FROM_ALL fuzz/harness.cpp)
target_include_directories(fuzz_harness PUBLIC fuzz)
target_link_libraries(fuzz_harness PUBLIC reloom_private reloom_fixtures)
foreach(source IN LISTS targets)
  get_filename_component(name ${source} NAME_WE)
  add_executable(fuzz_${name} ${source})
  target_link_libraries(fuzz_${name} PRIVATE fuzz_harness reloom)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  set_target_properties(fuzz_${name} PROPERTIES EXCLUDE_FROM_ALL $<NOT:$<BOOL:${RELOOM_FUZZ}>>)
endforeach()

if(RELOOM_FUZZ)
  foreach(layer base tensor codecs containers models layouts source plan checkpoint adapters patches
                open)
    target_compile_options(reloom_${layer} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
endif()
