# One library for each op, so that a kernel's test builds that kernel alone.
attnd_module(attnd_device FOLDERS device common profile PUBLIC attnd_core)
target_include_directories(attnd_device PUBLIC include)
string(REPLACE ";" "," archs "${ATTND_CUDA_ARCHS}")
# For this file alone: nvcc would split the definition at its commas.
set_property(SOURCE device/device.c PROPERTY COMPILE_DEFINITIONS ATTND_CUDA_ARCHS=${archs})
attnd_module(attnd_simd FOLDERS simd PUBLIC attnd_device)
# These two checks make a matrix product five times slower. baseline.c has the same code, with both.
if(ATTND_SANITIZE MATCHES address)
  set_source_files_properties(simd/avx2.c simd/avx512.c PROPERTIES
    COMPILE_OPTIONS "-fno-sanitize=undefined;-fno-sanitize-address-use-after-scope")
endif()
# Double-precision definitions of the ops, which tests and benchmarks check against.
attnd_module(attnd_reference FOLDERS reference PUBLIC attnd_device)

set(ops append attention delta fmha gemm index merge mla moe split)
foreach(op IN LISTS ops)
  attnd_module(attnd_${op} FOLDERS ${op} PUBLIC attnd_simd)
endforeach()
target_link_libraries(attnd_moe PUBLIC attnd_gemm)
list(TRANSFORM ops PREPEND attnd_)

add_library(attnd_ops INTERFACE)
target_link_libraries(attnd_ops INTERFACE ${ops})

# libattnd_kernels.so exports the functions of include/attnd/ and nothing else.
add_library(attnd_kernels SHARED library.c)
target_link_libraries(attnd_kernels PRIVATE
  -Wl,--whole-archive ${ops} attnd_simd attnd_device attnd_core -Wl,--no-whole-archive)
target_link_options(attnd_kernels PRIVATE -Wl,--no-undefined
  -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(attnd_kernels PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
