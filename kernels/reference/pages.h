/* Page tables for tests and benchmarks of paged attention. */
#pragma once

#include "kernels/reference/fixture.h"

BEGIN_C

typedef struct {
    int32_t batch_size, page_size;
    int32_t num_pages;   /* of the pool: those in use and a few spares */
    const int32_t *lens; /* the caller's, in tokens */
    int32_t *starts;     /* [batch_size + 1], into `pages`: a batch's kv_starts */
    int32_t *pages;      /* [num_pages]: those in use, then the spares */
    buffer_t indices;    /* those in use, on the device: kv_indices */
} page_table_t;

attnd_status_t page_table_make(fixture_t *fixture, page_table_t *table, const int32_t *lens,
                               int32_t batch_size, int32_t page_size, bool shuffled);

/* Gives each sequence of a group the whole pages of the prefix that its first has. */
attnd_status_t page_table_share(page_table_t *table, const attnd_shared_prefix_t *prefix);

/* Replaces `indices`. With a `stride`, sequence b starts at b * stride. Entries that list no page,
 * or one that lies wholly before first_keys[b] (optional), point far outside the pool. */
attnd_status_t page_table_upload(page_table_t *table, int64_t stride, const int32_t *first_keys);

/* Replaces the host arrays of `lengths` with copies on the device. */
attnd_status_t lengths_upload(fixture_t *fixture, attnd_lengths_t *lengths, int32_t batch_size);

/* page * page_size + the position in the page */
static inline int64_t page_table_slot(const page_table_t *table, int32_t sequence, int32_t token) {
    int64_t page = table->pages[table->starts[sequence] + token / table->page_size];
    return page * table->page_size + token % table->page_size;
}

/* A random pool [num_pages, page_size, width] with NaN in every slot that holds no token. */
attnd_status_t page_table_pool(const page_table_t *table, buffer_t *pool, attnd_dtype_t dtype,
                               int64_t width, float scale);

END_C
