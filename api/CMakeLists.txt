find_library(CJSON_LIBRARY cjson REQUIRED)
find_path(CJSON_INCLUDE_DIR cjson/cJSON.h REQUIRED)

attnd_module(attnd_api FOLDERS . files infer json ops routes
  PUBLIC attnd_scheduler attnd_ops ${CJSON_LIBRARY})
target_include_directories(attnd_api SYSTEM PUBLIC ${CJSON_INCLUDE_DIR})

# routes/openapi.c includes components.json as a list of bytes.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS routes/components.json)
file(READ routes/components.json hex HEX)
string(REGEX REPLACE "(..)" "0x\\1," bytes ${hex})
file(CONFIGURE OUTPUT generated/components.inc CONTENT "${bytes}\n")
target_include_directories(attnd_api PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_link_libraries(attnd_api PRIVATE attnd_crc32c)
