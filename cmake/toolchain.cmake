# Language standards, warnings, sanitizers and the optional CUDA compiler.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_C_STANDARD 17)
set(CMAKE_C_FLAGS_RELEASE "-O2") # assertions stay on
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

find_package(Threads REQUIRED)
add_compile_definitions(_GNU_SOURCE)
add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Wall;-Wextra;-Wshadow;-Wvla;-Wstrict-prototypes>")
if(ATTND_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:C>:-Werror>"
                      "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings;-Xcompiler=-Werror>")
endif()
if(ATTND_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:C>:-fsanitize=${ATTND_SANITIZE};-fno-sanitize-recover=all;-g1>")
  add_link_options(-fsanitize=${ATTND_SANITIZE})
endif()

set(ATTND_HAVE_CUDA 0)
set(ATTND_HAVE_SM90 0)
if(ATTND_CUDA)
  include(${CMAKE_CURRENT_LIST_DIR}/nvcc.cmake)
  if(NVCC)
    set(ATTND_HAVE_CUDA 1)
    set(CMAKE_CUDA_COMPILER ${NVCC} CACHE FILEPATH "CUDA compiler" FORCE)
  else()
    unset(CMAKE_CUDA_COMPILER CACHE)
    set(remedy "Install the CUDA toolkit, 12.9 or later, and set CUDA_HOME to its folder.")
    if(ATTND_CUDA STREQUAL "REQUIRED")
      message(FATAL_ERROR "attnd: ${NVCC_PROBLEM}. ${remedy} "
                          "To build for the CPU alone, pass -DATTND_CUDA=OFF to CMake, "
                          "or set CMAKE_ARGS=-DATTND_CUDA=OFF for pip.")
    endif()
    message(NOTICE "attnd: building for the CPU alone, because ${NVCC_PROBLEM}.\n${remedy}")
  endif()
endif()

if(ATTND_HAVE_CUDA)
  execute_process(COMMAND ${NVCC} --list-gpu-code OUTPUT_VARIABLE known)
  foreach(arch IN LISTS ATTND_CUDA_ARCHS)
    if(NOT known MATCHES "sm_${arch}\n")
      message(FATAL_ERROR "attnd: ${NVCC} is CUDA ${NVCC_VERSION}, which cannot build for sm ${arch}. "
                          "Use another CUDA, or leave ${arch} out of ATTND_CUDA_ARCHS.")
    endif()
  endforeach()
  set(CMAKE_CUDA_ARCHITECTURES OFF) # attnd_module gives each source its own targets
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  set(CMAKE_CUDA_FLAGS_RELEASE "-O2")
  list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER ${PROJECT_SOURCE_DIR}/cmake/reject-serialized-wgmma)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra;-Xfatbin=-compress-all>")
  add_link_options(-static-libstdc++ -static-libgcc)
  if(90 IN_LIST ATTND_CUDA_ARCHS AND NVCC_VERSION VERSION_GREATER_EQUAL 12.9)
    set(ATTND_HAVE_SM90 1)
  elseif(90 IN_LIST ATTND_CUDA_ARCHS)
    # Older releases of ptxas serialise wgmma in the sm90 kernels.
    message(NOTICE "attnd: ${NVCC} is CUDA ${NVCC_VERSION}, so Hopper gets the slower portable "
                   "kernels.\nThe sm90 kernels need CUDA 12.9 or later.")
  endif()
  message(STATUS "attnd: CUDA kernels for sm ${ATTND_CUDA_ARCHS}, by ${NVCC}")
endif()
add_compile_definitions(ATTND_HAVE_CUDA=${ATTND_HAVE_CUDA} ATTND_HAVE_SM90=${ATTND_HAVE_SM90})
