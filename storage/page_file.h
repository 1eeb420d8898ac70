/* A cache's pages on disk: NAME.pages holds slots of one page each, and NAME.index what each slot
 * holds. docs/formats.md describes them. These calls wait for the disk; one thread at a time.
 *
 * Nothing depends on the order in which writes reach the disk: a slot's checksum covers its key and
 * its data, so whatever a crash leaves is a whole page or a miss. */
#pragma once

#include "kvcache/pages/pool.h"

typedef struct {
    int pages_fd, index_fd; /* -1 while closed */
    size_t slot_bytes;
    page_key_t identity;
    int64_t num_written; /* orders the slots by age across restarts */
} page_file_t;

/* Opens or creates the files, with `slot_bytes` and `identity` set. Publishes the pages that they
 * hold in `pool`, which is new and has an index. Files of another identity are emptied. */
attnd_status_t page_file_open(page_file_t *file, const char *folder, const char *name,
                              page_pool_t *pool);
void page_file_close(page_file_t *file);
attnd_status_t page_file_remove(const char *folder, const char *name);

attnd_status_t page_file_write(page_file_t *file, int32_t slot, const page_entry_t *entry,
                               const void *data);

/* Fails unless the slot holds the page of this key, undamaged. */
attnd_status_t page_file_read(const page_file_t *file, int32_t slot, const page_key_t *key,
                              void *data);

/* What each slot adds to NAME.index, and what comes before the first. */
enum { PAGE_RECORD_BYTES = 56, PAGE_INDEX_HEADER_BYTES = 56 };
