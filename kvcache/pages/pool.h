/* A pool of page numbers, each counting the sequences that hold it. */
#pragma once

#include "core/status.h"

typedef struct {
    int32_t num_pages;
    int32_t num_touched; /* pages from here on have never been taken */
    int32_t num_returned;
    int32_t *returned; /* a stack */
    int32_t *holders;  /* by page */
} page_pool_t;

attnd_status_t page_pool_init(page_pool_t *pool, int32_t num_pages);
void page_pool_destroy(page_pool_t *pool);

static inline int32_t pages_free(const page_pool_t *pool) {
    return pool->num_pages - pool->num_touched + pool->num_returned;
}

/* Whether a holder may write in the page, or must copy it first. */
static inline bool page_is_writable(const page_pool_t *pool, int32_t page) {
    return pool->holders[page] == 1;
}

/* A page must be free. A new pool hands out 0, 1, 2... */
int32_t page_take(page_pool_t *pool);
void page_share(page_pool_t *pool, int32_t page);
void page_drop(page_pool_t *pool, int32_t page);

/* For restoring a pool from which nothing has been taken: add each holder of each page in any
 * order, then call page_pool_restored. */
void page_restore(page_pool_t *pool, int32_t page);
void page_pool_restored(page_pool_t *pool);
