set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

find_library(CMOCKA_LIBRARY cmocka REQUIRED)
attnd_module(attnd_test_support FOLDERS support PUBLIC attnd_reference ${CMOCKA_LIBRARY})

# unit/test_<module>[_<topic>].c tests the host code of the library attnd_<module>.
file(GLOB sources CONFIGURE_DEPENDS unit/test_*.c)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  string(REGEX MATCH "^test_([a-z0-9]+)" _ ${name})
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE attnd_${CMAKE_MATCH_1} attnd_test_support)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

# kernels/test_<op>[_<topic>].c runs once for each family, and skips those with no device here.
file(GLOB sources CONFIGURE_DEPENDS kernels/test_*.c)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  string(REGEX MATCH "^test_([a-z0-9]+)" _ ${name})
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE attnd_test_support attnd_reference attnd_${CMAKE_MATCH_1})
  foreach(family cpu sm90 portable)
    add_test(NAME ${name}.${family} COMMAND ${name} ${family})
    set_tests_properties(${name}.${family} PROPERTIES SKIP_RETURN_CODE 77 LABELS ${family})
  endforeach()
endforeach()

# The daemon with daemon/faults.c between it and the device, for tests of what it does when things
# go wrong. It lies beside attnd, and is never installed.
add_executable(attnd_faulty ${PROJECT_SOURCE_DIR}/cli/main.c daemon/faults.c)
target_link_libraries(attnd_faulty PRIVATE attnd_cli)
target_link_options(attnd_faulty PRIVATE
  -Wl,--wrap=attnd_mla_run_sized,--wrap=attnd_synchronize,--wrap=device_fill_normal)
set_target_properties(attnd_faulty PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_subdirectory(fuzz)
