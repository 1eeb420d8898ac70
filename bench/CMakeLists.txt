# Plain double-precision definitions of the ops, which tests and benchmarks check against.
attnd_module(attnd_reference FOLDERS reference PUBLIC attnd_device)

file(GLOB sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/(main|suites)\\.c$")
add_library(attnd_bench_harness STATIC ${sources})
target_link_libraries(attnd_bench_harness PUBLIC attnd_reference)

# bench_<suite> is one suite with its op alone, for working on a kernel.
set(op_of_prefill attention)
set(op_of_decode attention)
set(all_suites "")
file(GLOB sources CONFIGURE_DEPENDS suites/*.c)
foreach(source IN LISTS sources)
  get_filename_component(suite ${source} NAME_WE)
  if(NOT op_of_${suite})
    set(op_of_${suite} ${suite})
  endif()
  add_executable(bench_${suite} EXCLUDE_FROM_ALL main.c suites.c ${source})
  target_compile_definitions(bench_${suite} PRIVATE "BENCH_SUITES=X(${suite})")
  target_link_libraries(bench_${suite} PRIVATE
    attnd_bench_harness attnd_reference attnd_${op_of_${suite}})
  string(APPEND all_suites "X(${suite})")
endforeach()

# `attnd bench`, with every suite. The table of suites goes straight into the program, since the
# harness, which is linked after it, is what refers to it.
add_library(attnd_bench_suites OBJECT suites.c ${sources})
target_compile_definitions(attnd_bench_suites PRIVATE "BENCH_SUITES=${all_suites}")
target_link_libraries(attnd_bench_suites PRIVATE attnd_reference)
add_library(attnd_bench INTERFACE)
target_sources(attnd_bench INTERFACE $<TARGET_OBJECTS:attnd_bench_suites>)
target_link_libraries(attnd_bench INTERFACE attnd_bench_harness attnd_reference attnd_ops)
