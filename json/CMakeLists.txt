find_library(CJSON_LIBRARY cjson REQUIRED)
find_path(CJSON_INCLUDE_DIR cjson/cJSON.h REQUIRED)

attnd_module(attnd_json PUBLIC attnd_core ${CJSON_LIBRARY})
target_include_directories(attnd_json SYSTEM PUBLIC ${CJSON_INCLUDE_DIR})
