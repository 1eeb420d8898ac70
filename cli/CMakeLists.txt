attnd_module(attnd_flags FOLDERS flags PUBLIC attnd_device PRIVATE attnd_scheduler)
attnd_module(attnd_bench FOLDERS bench PUBLIC attnd_flags attnd_reference)

# bench_<suite> is one suite with its op alone, for working on a kernel.
set(op_of_prefill attention)
set(op_of_decode attention)
set(op_of_mla_index index)
set(all_suites "")
file(GLOB suites CONFIGURE_DEPENDS bench/suites/*.c)
list(FILTER suites EXCLUDE REGEX "/list\\.c$")
foreach(source IN LISTS suites)
  get_filename_component(suite ${source} NAME_WE)
  if(NOT op_of_${suite})
    set(op_of_${suite} ${suite})
  endif()
  add_executable(bench_${suite} EXCLUDE_FROM_ALL bench/main.c bench/suites/list.c ${source})
  target_compile_definitions(bench_${suite} PRIVATE "BENCH_SUITES=X(${suite})")
  target_link_libraries(bench_${suite} PRIVATE attnd_bench attnd_${op_of_${suite}})
  string(APPEND all_suites "X(${suite})")
endforeach()

# Times or estimates every tiling of GEMMs, for bench/gemm_costs.py.
add_executable(gemm_tilings tools/gemm_tilings.c)
target_link_libraries(gemm_tilings PRIVATE attnd_bench attnd_gemm)

# The list of suites goes straight into the program, because attnd_bench, which refers to it, is
# linked last.
add_library(attnd_suites OBJECT bench/suites/list.c ${suites})
target_compile_definitions(attnd_suites PRIVATE "BENCH_SUITES=${all_suites}")
target_link_libraries(attnd_suites PRIVATE attnd_bench)

attnd_module(attnd_cli PUBLIC attnd_server attnd_bench)
target_sources(attnd_cli INTERFACE $<TARGET_OBJECTS:attnd_suites>)

add_executable(attnd main.c)
target_link_libraries(attnd PRIVATE attnd_cli)
