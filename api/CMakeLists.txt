find_library(CJSON_LIBRARY cjson REQUIRED)
find_path(CJSON_INCLUDE_DIR cjson/cJSON.h REQUIRED)

attnd_module(attnd_api FOLDERS . ops PUBLIC attnd_device ${CJSON_LIBRARY})
target_include_directories(attnd_api SYSTEM PUBLIC ${CJSON_INCLUDE_DIR})
if(EXISTS ${PROJECT_SOURCE_DIR}/scheduler/CMakeLists.txt)
  target_link_libraries(attnd_api PUBLIC attnd_scheduler attnd_ops)
endif()
