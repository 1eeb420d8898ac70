find_library(LIBUV_LIBRARY uv REQUIRED)
find_path(LIBUV_INCLUDE_DIR uv.h REQUIRED)

attnd_module(attnd_storage PUBLIC attnd_json attnd_scheduler ${LIBUV_LIBRARY} PRIVATE attnd_crc32c)
target_include_directories(attnd_storage SYSTEM PUBLIC ${LIBUV_INCLUDE_DIR})
