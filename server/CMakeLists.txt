include(${PROJECT_SOURCE_DIR}/cmake/llhttp.cmake)
find_library(LIBUV_LIBRARY uv REQUIRED)
find_path(LIBUV_INCLUDE_DIR uv.h REQUIRED)

attnd_module(attnd_server PUBLIC attnd_api attnd_llhttp ${LIBUV_LIBRARY})
target_include_directories(attnd_server SYSTEM PUBLIC ${LIBUV_INCLUDE_DIR})
