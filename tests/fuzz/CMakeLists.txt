# fuzz_<name>.c is a libFuzzer target, and corpus/<name>/ holds its seeds and every past finding.
# run.sh builds the targets with libFuzzer. Any other build replays each corpus as a test.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/fuzz)
attnd_module(attnd_fuzz FOLDERS support PUBLIC attnd_server)

file(GLOB sources CONFIGURE_DEPENDS fuzz_*.c)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE attnd_fuzz)
  if(ATTND_SANITIZE MATCHES "fuzzer")
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  else()
    string(REPLACE fuzz_ corpus/ corpus ${name})
    file(GLOB inputs CONFIGURE_DEPENDS ${corpus}/*)
    target_sources(${name} PRIVATE support/main.c)
    add_test(NAME ${name} COMMAND ${name} ${inputs})
  endif()
endforeach()
