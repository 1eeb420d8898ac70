attnd_module(attnd_api FOLDERS . infer ops request routes telemetry
  PUBLIC attnd_scheduler attnd_storage attnd_ops)

# routes/openapi.c includes components.json as a list of bytes.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS routes/components.json)
file(READ routes/components.json hex HEX)
string(REGEX REPLACE "(..)" "0x\\1," bytes ${hex})
file(CONFIGURE OUTPUT generated/components.inc CONTENT "${bytes}\n")
target_include_directories(attnd_api PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
