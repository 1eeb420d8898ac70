cmake_minimum_required(VERSION 3.22)
project(attnd VERSION 0.2.0 DESCRIPTION "Attention and grouped GEMM, served from a GPU" LANGUAGES C)

set(ATTND_CUDA ON CACHE STRING "Build the CUDA kernel families: ON (if nvcc is found), REQUIRED or OFF")
option(ATTND_TESTS "Build the tests" ON)
option(ATTND_WERROR "Treat warnings as errors" OFF)
set(ATTND_CUDA_ARCHS 90 CACHE STRING "GPU architectures; a release has 80;89;90;100;120")
set(ATTND_SANITIZE "" CACHE STRING "Value for -fsanitize, such as address,undefined or thread")

include(cmake/toolchain.cmake)
include(cmake/module.cmake)

# From the bottom up: each folder may use only those before it.
foreach(folder core json kernels tensors kvcache scheduler storage api server cli)
  add_subdirectory(${folder})
endforeach()

if(ATTND_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

include(cmake/install.cmake)
