find_package(GTest REQUIRED)

# The checkout's path is compiled into one small file, so that ccache serves the tests themselves
# to a checkout in any other folder.
add_library(reloom_fixtures STATIC cmake/fixtures.cpp)
target_compile_definitions(reloom_fixtures PRIVATE
                           RELOOM_FIXTURES_PATH="${PROJECT_SOURCE_DIR}/tests/fixtures")
target_compile_options(reloom_fixtures INTERFACE
                       "SHELL:-include \"${PROJECT_SOURCE_DIR}/cmake/fixtures.h\"")

# A layer's tests link only it and the layers that it may use, which keeps them pointing one way.
# Unless it is listed here, that is every layer below it.
set(needs_kernels base tensor)
set(needs_containers base tensor)
set(needs_models base tensor kernels codecs)
set(needs_layouts base tensor kernels codecs models)

set(below "")
foreach(layer IN LISTS RELOOM_LAYERS)
  if(NOT DEFINED needs_${layer})
    set(needs_${layer} ${below})
  endif()
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS tests/cpp/${layer}/*.cpp)
  if(sources)
    add_executable(${layer}_test ${sources})
    list(TRANSFORM needs_${layer} PREPEND reloom_)
    target_include_directories(${layer}_test PRIVATE tests/cpp)
    # Optimising a test takes far longer than running it.
    target_compile_options(${layer}_test PRIVATE -O0)
    target_link_libraries(${layer}_test PRIVATE reloom_${layer} ${needs_${layer}} reloom_fixtures
                          GTest::gmock GTest::gtest_main)
    add_test(NAME ${layer} COMMAND ${layer}_test --gtest_brief=1)
  endif()
  if(TARGET reloom_${layer})
    list(APPEND below ${layer})
  endif()
endforeach()
