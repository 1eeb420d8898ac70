attnd_module(attnd_core PUBLIC Threads::Threads m)
target_include_directories(attnd_core PUBLIC include)
target_compile_definitions(attnd_core PRIVATE ATTND_VERSION="${PROJECT_VERSION}")
