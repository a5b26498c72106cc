# Most of a file's time goes to templates that its neighbours instantiate too, so a layer compiles
# about three times as fast in one unit.

# What a file declares at the top level, which clang-format starts in the first column.
function(reloom_declared_names source out)
  file(READ ${source} text)
  # CMake's lists would split on the first, and not between the others.
  string(REPLACE ";" "=" text "${text}")
  string(REGEX REPLACE "[][]" "" text "${text}")
  string(REGEX MATCHALL "\n[A-Za-z][^\n]*" names "${text}")
  list(FILTER names EXCLUDE REGEX "^\n(namespace|template|static_assert)")
  foreach(depth RANGE 2)
    list(TRANSFORM names REPLACE "<[^<>]*>" "")
  endforeach()
  list(TRANSFORM names REPLACE " *( final| : |[=({]).*" "")
  list(TRANSFORM names REPLACE ".*[\n *&]" "")
  set(${out} ${names} PARENT_SCOPE)
endfunction()

# Files that use one name go into different units. Together they would not compile, or one might
# call the other's private function as an overload of its own.
function(reloom_compile_together target)
  get_target_property(sources ${target} SOURCES)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
  foreach(source IN LISTS sources)
    reloom_declared_names(${source} names)
    set(unit 0)
    while(names AND DEFINED names_in_${unit})
      set(others ${names_in_${unit}})
      list(REMOVE_ITEM others ${names})
      if(others STREQUAL names_in_${unit})
        break()
      endif()
      math(EXPR unit "${unit} + 1")
    endwhile()
    list(APPEND names_in_${unit} ${names})
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${unit})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()
