attnd_module(attnd_core PUBLIC Threads::Threads m)
target_include_directories(attnd_core PUBLIC include)
target_compile_definitions(attnd_core PRIVATE ATTND_VERSION="${PROJECT_VERSION}")

# Apart from attnd_core, so that libattnd_kernels.so does not depend on ISA-L.
find_library(ISAL_LIBRARY isal REQUIRED)
find_path(ISAL_INCLUDE_DIR isa-l/crc.h REQUIRED)
add_library(attnd_crc32c INTERFACE)
target_include_directories(attnd_crc32c SYSTEM INTERFACE ${ISAL_INCLUDE_DIR})
target_link_libraries(attnd_crc32c INTERFACE attnd_core ${ISAL_LIBRARY})
