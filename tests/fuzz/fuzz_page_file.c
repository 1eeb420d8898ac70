/* A disk tier's files. An input is the index, of a cache whose identity is all zeros, and is also
 * the pages. Whatever it holds, each page that is found can be read or refused, and then replaced.
 */
#include "fuzz/support/fuzz.h"
#include "storage/page_file.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SLOT_BYTES = 16, NUM_SLOTS = 8 };

static void put_file(const char *folder, const char *name, const uint8_t *data, size_t size) {
    char path[64];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "we");
    REQUIRE(file && (size == 0 || fwrite(data, 1, size, file) == size) && fclose(file) == 0);
}

static void use_pages(page_file_t *file, page_pool_t *pool) {
    char page[SLOT_BYTES] = {0};
    REQUIRE(pages_free(pool) == NUM_SLOTS);
    for (int32_t slot = 0; slot < NUM_SLOTS; slot++)
        if (page_entry(pool, slot))
            page_file_read(file, slot, &pool->entries[slot].key, page);
    for (int i = 0; i < NUM_SLOTS; i++) {
        page_entry_t entry = {.key = {{i}}};
        int32_t slot = page_take(pool);
        REQUIRE(page_file_write(file, slot, &entry, page) == ATTND_OK);
        REQUIRE(page_file_read(file, slot, &entry.key, page) == ATTND_OK);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char folder[] = "/tmp/attnd-fuzz-XXXXXX";
    REQUIRE(mkdtemp(folder) != NULL);
    put_file(folder, "c.index", data, size);
    put_file(folder, "c.pages", data, size);
    page_pool_t pool;
    page_file_t file = {-1, -1, .slot_bytes = SLOT_BYTES};
    REQUIRE(page_pool_init(&pool, NUM_SLOTS) == ATTND_OK);
    REQUIRE(page_pool_add_index(&pool) == ATTND_OK);
    pool.keeps_published = true;
    if (page_file_open(&file, folder, "c", &pool) == ATTND_OK)
        use_pages(&file, &pool);
    page_file_close(&file);
    page_pool_destroy(&pool);
    REQUIRE(page_file_remove(folder, "c") == ATTND_OK && rmdir(folder) == 0);
    return 0;
}
