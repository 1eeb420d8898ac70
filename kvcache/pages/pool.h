/* A pool of page numbers, each counting its holders. The device, host memory and the disk each have
 * one for a cache.
 *
 * A page can be published under the key of its contents, and then never changes. When its last
 * holder goes, it stays cached until page_take needs it. The least recently used page goes first,
 * but one that has been reused counts as younger, and a prefix's end goes before its beginning.
 * A dirty page has yet to be copied to the next tier, and is not evicted until then. */
#pragma once

#include "core/list.h"
#include "core/map.h"

typedef struct {
    int64_t words[4];
} page_key_t;

typedef struct {
    page_key_t key;
    int64_t parent; /* the first word of the key of the page before, or 0 */
    int64_t cached_at;
    link_t link; /* among the cached pages, or the dirty ones whose copy has not begun */
    bool is_published, is_reused, is_dirty;
} page_entry_t;

typedef struct {
    int32_t num_pages;
    int32_t num_touched; /* pages from here on have never been taken */
    int32_t num_returned;
    int32_t *returned; /* a stack */
    int32_t *holders;  /* by page */

    /* The prefix index, from page_pool_add_index on. */
    bool keeps_published;  /* otherwise a page is forgotten with its last holder */
    page_entry_t *entries; /* by page */
    map_t by_key;          /* a key's first word -> its entry */
    list_t cached[2];      /* by is_reused; the oldest first */
    list_t dirty;
    int32_t num_dirty_unheld;
    uint32_t *evicted;     /* a lossy set of the keys of evicted pages */
    int64_t num_published; /* so far; the clock of `cached_at` */
    int64_t num_evicted;
} page_pool_t;

enum { EVICTED_KEYS_PER_PAGE = 16 };
#define INDEX_BYTES_PER_PAGE                                                                       \
    (sizeof(page_entry_t) + 4 * sizeof(map_slot_t) + EVICTED_KEYS_PER_PAGE * sizeof(uint32_t))

/* `page_pool_destroy` accepts what a failure of either leaves, and all zeros. */
attnd_status_t page_pool_init(page_pool_t *pool, int32_t num_pages);
attnd_status_t page_pool_add_index(page_pool_t *pool);
void page_pool_destroy(page_pool_t *pool);

/* The pages that only the index holds, dirty ones included. */
static inline int32_t pages_cached(const page_pool_t *pool) {
    return (int32_t)(pool->cached[0].count + pool->cached[1].count) + pool->num_dirty_unheld;
}

static inline int32_t pages_unheld(const page_pool_t *pool) {
    return pool->num_pages - pool->num_touched + pool->num_returned + pages_cached(pool);
}

/* How many pages can be taken now. */
static inline int32_t pages_free(const page_pool_t *pool) {
    return pages_unheld(pool) - pool->num_dirty_unheld;
}

/* NULL unless the page is published. */
static inline page_entry_t *page_entry(const page_pool_t *pool, int32_t page) {
    return pool->entries && pool->entries[page].is_published ? &pool->entries[page] : NULL;
}

static inline bool page_is_dirty(const page_pool_t *pool, int32_t page) {
    return page_entry(pool, page) && pool->entries[page].is_dirty;
}

/* Whether a holder may write in the page, or must copy it first. */
static inline bool page_is_writable(const page_pool_t *pool, int32_t page) {
    return pool->holders[page] == 1 && !page_entry(pool, page);
}

/* A page must be free. A new pool hands out 0, 1, 2... */
int32_t page_take(page_pool_t *pool);

/* The page is held or published. */
void page_share(page_pool_t *pool, int32_t page);
void page_drop(page_pool_t *pool, int32_t page);

/* For restoring a pool from which nothing has been taken: add each holder of each page in any
 * order, then the published pages, oldest first, and then call page_pool_restored. */
void page_restore(page_pool_t *pool, int32_t page);
bool page_restore_published(page_pool_t *pool, int32_t page, const page_entry_t *like);
void page_pool_restored(page_pool_t *pool);

/* ---- The index ---- */

/* The page with this key, or -1. */
int32_t page_find(const page_pool_t *pool, const page_key_t *key);

/* Whether a page with this key was evicted not long ago. It can be wrong either way. */
bool page_was_evicted(const page_pool_t *pool, const page_key_t *key);

/* Publishes a held page with the key, parent and is_reused of `like`. False if the page, or the
 * key's first word, is published already. */
bool page_publish(page_pool_t *pool, int32_t page, const page_entry_t *like);

/* These take a held, published page. */
void page_unpublish(page_pool_t *pool, int32_t page); /* not dirty */
void page_make_dirty(page_pool_t *pool, int32_t page);

/* Begins the copy of the oldest dirty page, and returns it, or -1. page_clean ends that. */
int32_t page_next_dirty(page_pool_t *pool);
void page_clean(page_pool_t *pool, int32_t page);
