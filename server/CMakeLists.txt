include(${PROJECT_SOURCE_DIR}/cmake/llhttp.cmake)

attnd_module(attnd_server PUBLIC attnd_api attnd_llhttp)
