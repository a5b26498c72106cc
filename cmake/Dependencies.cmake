# An installed copy of a library wins; otherwise a pinned tarball is built into libreloom.a.
# FETCHCONTENT_TRY_FIND_PACKAGE_MODE=NEVER and FETCHCONTENT_SOURCE_DIR_<NAME> work as usual.
#
# Defines the target reloom_dependencies, and for cmake/Install.cmake:
#   RELOOM_BUNDLED_OBJECTS   the objects of the libraries that were built here
#   RELOOM_NEEDED_PACKAGES   the installed packages that a user of libreloom.a must find
#   RELOOM_NEEDED_LIBRARIES  and what that user must link
include(FetchContent)

set(RELOOM_APT_LINE "sudo apt-get install libhwy-dev nlohmann-json3-dev rapidjson-dev libcli11-dev \
libfmt-dev libdeflate-dev zlib1g-dev libpcre2-dev libyaml-cpp-dev")

# FetchContent could download too, but its failure does not say what to install instead.
# Sets `source` and `binary` to the library's folders.
function(reloom_unpack name url sha256)
  string(TOUPPER ${name} upper_name)
  set(archive ${FETCHCONTENT_BASE_DIR}/${name}-${sha256}.tar.gz)
  if(NOT FETCHCONTENT_SOURCE_DIR_${upper_name} AND NOT EXISTS ${archive})
    message(STATUS "Downloading ${url}")
    file(DOWNLOAD ${url} ${archive}.part STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 60)
    list(POP_FRONT status code reason)
    if(code)
      message(FATAL_ERROR "${name} is not installed, and ${url} cannot be downloaded: ${reason}. "
                          "On Debian or Ubuntu, run:\n  ${RELOOM_APT_LINE}\n")
    endif()
    file(RENAME ${archive}.part ${archive})
  endif()
  # With no such subfolder the sources are only unpacked, so that they can be added below without
  # their install rules.
  FetchContent_Declare(${name} URL ${archive} URL_HASH SHA256=${sha256} SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(${name})
  FetchContent_GetProperties(${name} SOURCE_DIR source BINARY_DIR binary)
  return(PROPAGATE source binary)
endfunction()

function(reloom_build_from_source name url sha256)
  reloom_unpack(${name} ${url} ${sha256})
  set(BUILD_SHARED_LIBS OFF)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
  set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
  foreach(feature IN LISTS ARGN)
    set(${feature} OFF CACHE BOOL "" FORCE)
  endforeach()
  add_subdirectory(${source} ${binary} EXCLUDE_FROM_ALL)
endfunction()

# TARGETS lists the names under which an installed copy may appear. One that has no CMake package on
# Debian is found by HEADER and LIBRARY instead. BUILT is the target in the library's own build, and
# DISABLE lists options of that build. Without BUILT, only the tarball's include/ is used.
function(reloom_dependency name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "HEADER_ONLY" "MINIMUM;HEADER;LIBRARY;BUILT;URL;SHA256"
                        "TARGETS;DISABLE")
  set(installed "")
  if(FETCHCONTENT_TRY_FIND_PACKAGE_MODE STREQUAL "NEVER")
    message(STATUS "Not looking for an installed ${name}")
  elseif(arg_HEADER)
    find_path(${name}_INCLUDE_DIR ${arg_HEADER})
    if(arg_LIBRARY)
      find_library(${name}_LIBRARY ${arg_LIBRARY})
    endif()
    if(${name}_INCLUDE_DIR AND arg_HEADER_ONLY)
      target_include_directories(reloom_dependencies SYSTEM INTERFACE ${${name}_INCLUDE_DIR})
      return()
    elseif(${name}_INCLUDE_DIR AND ${name}_LIBRARY)
      target_include_directories(reloom_dependencies SYSTEM INTERFACE ${${name}_INCLUDE_DIR})
      set(installed ${${name}_LIBRARY})
    endif()
  else()
    # Some packages call a newer major version incompatible, so the version is compared here.
    find_package(${name} CONFIG QUIET)
    if(${name}_FOUND AND ${name}_VERSION VERSION_LESS arg_MINIMUM)
      message(FATAL_ERROR "${name} ${${name}_VERSION} is older than ${arg_MINIMUM}. Upgrade it, or "
                          "set FETCHCONTENT_TRY_FIND_PACKAGE_MODE=NEVER to download a newer one.")
    endif()
    foreach(target IN LISTS arg_TARGETS)
      if(TARGET ${target} AND NOT installed)
        set(installed ${target})
      endif()
    endforeach()
  endif()

  if(installed)
    target_link_libraries(reloom_dependencies INTERFACE ${installed})
    if(NOT arg_HEADER_ONLY)
      list(APPEND RELOOM_NEEDED_LIBRARIES ${installed})
      if(NOT arg_LIBRARY)
        list(APPEND RELOOM_NEEDED_PACKAGES ${name})
      endif()
    endif()
  elseif(NOT arg_BUILT)
    reloom_unpack(${name} ${arg_URL} ${arg_SHA256})
    target_include_directories(reloom_dependencies SYSTEM INTERFACE ${source}/include)
  else()
    reloom_build_from_source(${name} ${arg_URL} ${arg_SHA256} ${arg_DISABLE})
    # Warnings from its headers are not ours.
    set_property(TARGET ${arg_BUILT} APPEND PROPERTY INTERFACE_SYSTEM_INCLUDE_DIRECTORIES
                 $<TARGET_PROPERTY:${arg_BUILT},INTERFACE_INCLUDE_DIRECTORIES>)
    target_link_libraries(reloom_dependencies INTERFACE ${arg_BUILT})
    if(NOT arg_HEADER_ONLY)
      list(APPEND RELOOM_BUNDLED_OBJECTS $<TARGET_OBJECTS:${arg_BUILT}>)
    endif()
  endif()
  return(PROPAGATE ${name}_VERSION RELOOM_BUNDLED_OBJECTS RELOOM_NEEDED_PACKAGES
                   RELOOM_NEEDED_LIBRARIES)
endfunction()

find_package(Threads REQUIRED)
add_library(reloom_dependencies INTERFACE)
target_link_libraries(reloom_dependencies INTERFACE Threads::Threads)
set(RELOOM_NEEDED_PACKAGES Threads)
set(RELOOM_NEEDED_LIBRARIES Threads::Threads)

reloom_dependency(fmt MINIMUM 9.1 TARGETS fmt::fmt BUILT fmt
  URL https://github.com/fmtlib/fmt/archive/12.2.0.tar.gz
  SHA256 8b852bb5aa6e7d8564f9e81394055395dd1d1936d38dfd3a17792a02bebd7af0
  DISABLE FMT_INSTALL FMT_MODULE)
if(TARGET fmt OR fmt_VERSION VERSION_GREATER_EQUAL 12)
  # Without this, fmt/core.h of 12.2 lacks fmt::format; fmt/format.h of 9.1 is slow to compile.
  target_compile_definitions(reloom_dependencies INTERFACE FMT_DEPRECATED_HEAVY_CORE)
endif()

reloom_dependency(nlohmann_json MINIMUM 3.11 HEADER_ONLY
  TARGETS nlohmann_json::nlohmann_json BUILT nlohmann_json
  URL https://github.com/nlohmann/json/archive/v3.12.0.tar.gz
  SHA256 4b92eb0c06d10683f7447ce9406cb97cd4b453be18d7279320f7b2f025c10187)

reloom_dependency(rapidjson HEADER_ONLY HEADER rapidjson/reader.h
  URL https://github.com/Tencent/rapidjson/archive/24b5e7a8b27f42fa16b96fc70aade9106cf7102f.tar.gz
  SHA256 2d2601a82d2d3b7e143a3c8d43ef616671391034bc46891a9816b79cf2d3e7a8)
if(RELOOM_SANITIZE MATCHES undefined)
  # The stack of 1.1.0 adds to a null pointer, to see whether it must grow.
  set_source_files_properties(src/base/json_reader.cpp src/base/json_writer.cpp
                              PROPERTIES COMPILE_OPTIONS -fno-sanitize=pointer-overflow)
endif()

reloom_dependency(pcre2 HEADER pcre2.h LIBRARY pcre2-8 BUILT pcre2-8-static
  URL https://github.com/PCRE2Project/pcre2/archive/refs/tags/pcre2-10.47.tar.gz
  SHA256 409c443549b13b216da40049850a32f3e6c57d4224ab11553ab5a786878a158e
  DISABLE PCRE2_BUILD_PCRE2GREP PCRE2_BUILD_TESTS PCRE2_SHOW_REPORT)

reloom_dependency(CLI11 MINIMUM 2.1 HEADER_ONLY TARGETS CLI11::CLI11 BUILT CLI11
  URL https://github.com/CLIUtils/CLI11/archive/v2.7.2.tar.gz
  SHA256 46eef3101da70852ec7af026e09d485ccee81813331c8c6052d39344443b83da)

reloom_dependency(hwy MINIMUM 1.0.3 TARGETS hwy::hwy BUILT hwy
  URL https://github.com/google/highway/archive/refs/tags/1.4.0.tar.gz
  SHA256 e72241ac9524bb653ae52ced768b508045d4438726a303f10181a38f764a453c
  DISABLE HWY_ENABLE_TESTS HWY_ENABLE_EXAMPLES HWY_ENABLE_CONTRIB HWY_ENABLE_INSTALL)

# Only to join CRCs, which the faster libraries cannot do.
reloom_dependency(zlib HEADER zlib.h LIBRARY z BUILT zlibstatic
  URL https://github.com/madler/zlib/releases/download/v1.3.1/zlib-1.3.1.tar.gz
  SHA256 9a93b2b7dfdac77ceba5a558a580e74667dd6fede4585b91eefb60f03b72df23
  DISABLE ZLIB_BUILD_EXAMPLES)

reloom_dependency(libdeflate HEADER libdeflate.h LIBRARY deflate BUILT libdeflate_static
  URL https://github.com/ebiggers/libdeflate/archive/v1.26.tar.gz
  SHA256 bba03fffc5538576213675ce6968fcff6ce2e67d82e4d5febea2d05f9f13cf85
  DISABLE LIBDEFLATE_BUILD_SHARED_LIB LIBDEFLATE_BUILD_GZIP)

# Optional. With AVX-512, its CRC is over three times as fast as that of Debian's libdeflate.
if(NOT FETCHCONTENT_TRY_FIND_PACKAGE_MODE STREQUAL "NEVER")
  find_path(isal_INCLUDE_DIR isa-l/crc.h)
  find_library(isal_LIBRARY isal)
endif()
if(isal_INCLUDE_DIR AND isal_LIBRARY)
  target_link_libraries(reloom_dependencies INTERFACE ${isal_LIBRARY})
  list(APPEND RELOOM_NEEDED_LIBRARIES ${isal_LIBRARY})
  set_source_files_properties(src/base/crc32.cpp PROPERTIES COMPILE_DEFINITIONS RELOOM_ISAL
                              INCLUDE_DIRECTORIES ${isal_INCLUDE_DIR})
endif()

reloom_dependency(yaml-cpp MINIMUM 0.7 TARGETS yaml-cpp::yaml-cpp yaml-cpp BUILT yaml-cpp
  URL https://github.com/jbeder/yaml-cpp/archive/refs/tags/0.8.0.tar.gz
  SHA256 fbe74bbdcee21d656715688706da3c8becfd946d92cd44705cc6098bb23b3a16
  DISABLE YAML_CPP_BUILD_CONTRIB YAML_CPP_BUILD_TOOLS YAML_CPP_FORMAT_SOURCE)
if(NOT yaml-cpp IN_LIST RELOOM_NEEDED_PACKAGES)
  # 0.8.0 omits this include, which g++ 15 needs.
  target_compile_options(yaml-cpp PRIVATE "SHELL:-include cstdint")
endif()
