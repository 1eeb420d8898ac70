/* A saved state. Whatever is restored must save, and restore, and save to the same bytes again. */
#include "fuzz/support/fuzz.h"
#include "storage/state_file.h"

#include <stdlib.h>

static state_codec_t *codec(void) {
    static state_codec_t *codec;
    if (!codec)
        REQUIRE(state_codec_create(fuzz_daemon()->store, &codec) == ATTND_OK);
    return codec;
}

static bool restore(const void *data, size_t size) {
    fuzz_reset();
    FILE *file = fmemopen((void *)data, size, "r");
    attnd_status_t status = state_file_read(codec(), file);
    fclose(file);
    return status == ATTND_OK;
}

static char *save(size_t *size) {
    char *data;
    FILE *file = open_memstream(&data, size);
    REQUIRE(state_file_write(codec(), file) == ATTND_OK);
    fclose(file);
    return data;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size == 0 || !restore(data, size))
        return 0;
    size_t first_size, second_size;
    char *first = save(&first_size);
    REQUIRE(restore(first, first_size));
    char *second = save(&second_size);
    REQUIRE(first_size == second_size && memcmp(first, second, first_size) == 0);
    free(first);
    free(second);
    return 0;
}
