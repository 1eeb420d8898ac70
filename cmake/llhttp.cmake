# The target attnd_llhttp: the system's library where it is recent, else the C source that Debian
# and Ubuntu ship in node-llhttp. That is built in strict mode, since its default takes a bare CR
# for a line end; server/http.c closes its other holes.

find_path(LLHTTP_INCLUDE_DIR llhttp.h)
find_library(LLHTTP_LIBRARY llhttp)
if(LLHTTP_INCLUDE_DIR AND LLHTTP_LIBRARY)
  file(STRINGS ${LLHTTP_INCLUDE_DIR}/llhttp.h major REGEX "define LLHTTP_VERSION_MAJOR")
  string(REGEX MATCH "[0-9]+$" major "${major}")
  if(major GREATER_EQUAL 9)
    add_library(attnd_llhttp INTERFACE)
    target_include_directories(attnd_llhttp SYSTEM INTERFACE ${LLHTTP_INCLUDE_DIR})
    target_link_libraries(attnd_llhttp INTERFACE ${LLHTTP_LIBRARY})
    return()
  endif()
endif()

find_path(LLHTTP_SOURCE_DIR llhttp.c HINTS ENV LLHTTP_SOURCE_DIR PATHS /usr/share/llhttp)
find_path(LLHTTP_SOURCE_INCLUDE_DIR llhttp.h
  PATHS ${LLHTTP_SOURCE_DIR}/../include /usr/share/include/llhttp NO_DEFAULT_PATH)
if(NOT LLHTTP_SOURCE_DIR OR NOT LLHTTP_SOURCE_INCLUDE_DIR)
  message(FATAL_ERROR "llhttp is missing: install libllhttp-dev (9 or later) or node-llhttp, "
                      "or set LLHTTP_SOURCE_DIR to the src folder of an llhttp release")
endif()
add_library(attnd_llhttp STATIC
  ${LLHTTP_SOURCE_DIR}/api.c ${LLHTTP_SOURCE_DIR}/http.c ${LLHTTP_SOURCE_DIR}/llhttp.c)
target_include_directories(attnd_llhttp SYSTEM PUBLIC ${LLHTTP_SOURCE_INCLUDE_DIR})
target_compile_definitions(attnd_llhttp PUBLIC LLHTTP_STRICT_MODE=1)
target_compile_options(attnd_llhttp PRIVATE -w)
