find_library(CJSON_LIBRARY cjson REQUIRED)
find_path(CJSON_INCLUDE_DIR cjson/cJSON.h REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)

attnd_module(attnd_json PUBLIC attnd_core ${CJSON_LIBRARY} PRIVATE OpenSSL::Crypto)
target_include_directories(attnd_json SYSTEM PUBLIC ${CJSON_INCLUDE_DIR})
