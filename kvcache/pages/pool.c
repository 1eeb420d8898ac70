#include "kvcache/pages/pool.h"

#include "core/alloc.h"

#include <assert.h>
#include <string.h>

/* A reused page outlasts others by this many times the pool's size in newly published pages. On
 * Mooncake's conversation trace, 3 gains more in small pools but loses to plain LRU in large ones.
 */
enum { REUSE_CREDIT = 2 };

attnd_status_t page_pool_init(page_pool_t *pool, int32_t num_pages) {
    *pool = (page_pool_t){.num_pages = num_pages};
    pool->returned = mem_alloc((size_t)num_pages * sizeof *pool->returned);
    pool->holders = mem_zalloc((size_t)num_pages, sizeof *pool->holders);
    return pool->returned && pool->holders ? ATTND_OK : ATTND_OUT_OF_MEMORY;
}

attnd_status_t page_pool_add_index(page_pool_t *pool) {
    size_t count = (size_t)pool->num_pages;
    TRY(map_reserve(&pool->by_key, count));
    if (!pool->evicted)
        pool->evicted = mem_zalloc(count * EVICTED_KEYS_PER_PAGE, sizeof *pool->evicted);
    pool->entries = pool->evicted ? mem_zalloc(count, sizeof *pool->entries) : NULL;
    return pool->entries ? ATTND_OK : ATTND_OUT_OF_MEMORY;
}

void page_pool_destroy(page_pool_t *pool) {
    map_destroy(&pool->by_key);
    mem_free(pool->entries);
    mem_free(pool->evicted);
    mem_free(pool->returned);
    mem_free(pool->holders);
}

/* ---- Cached pages ---- */

static int32_t page_of(const page_pool_t *pool, const page_entry_t *entry) {
    return (int32_t)(entry - pool->entries);
}

static bool is_cached(const page_pool_t *pool, const page_entry_t *entry) {
    return entry && pool->holders[page_of(pool, entry)] == 0 && !entry->is_dirty;
}

/* The cached pages before this one become as recent as it, so that they are evicted after it. */
static void add_cached(page_pool_t *pool, page_entry_t *entry) {
    bool is_reused = false;
    for (int32_t left = pool->num_pages; left > 0; left--) {
        is_reused = entry->is_reused |= is_reused;
        entry->cached_at = pool->num_published;
        list_append(&pool->cached[is_reused], &entry->link);
        entry = entry->parent ? map_get(&pool->by_key, entry->parent) : NULL;
        if (left == 1 || !is_cached(pool, entry))
            return;
        list_remove(&pool->cached[entry->is_reused], &entry->link);
    }
}

static uint32_t *evicted_slot(const page_pool_t *pool, const page_key_t *key) {
    return &pool->evicted[(uint64_t)key->words[1] %
                          ((uint64_t)pool->num_pages * EVICTED_KEYS_PER_PAGE)];
}

static int32_t evict(page_pool_t *pool) {
    page_entry_t *entry = LIST_ITEM(pool->cached[false].first, page_entry_t, link);
    page_entry_t *reused = LIST_ITEM(pool->cached[true].first, page_entry_t, link);
    if (!entry ||
        (reused && reused->cached_at + (int64_t)REUSE_CREDIT * pool->num_pages < entry->cached_at))
        entry = reused;
    assert(entry);
    list_remove(&pool->cached[entry->is_reused], &entry->link);
    *evicted_slot(pool, &entry->key) = (uint32_t)entry->key.words[2] | 1;
    pool->num_evicted++;
    page_unpublish(pool, page_of(pool, entry));
    return page_of(pool, entry);
}

/* ---- Holders ---- */

int32_t page_take(page_pool_t *pool) {
    int32_t page = pool->num_returned                    ? pool->returned[--pool->num_returned]
                   : pool->num_touched < pool->num_pages ? pool->num_touched++
                                                         : evict(pool);
    pool->holders[page] = 1;
    return page;
}

void page_share(page_pool_t *pool, int32_t page) {
    if (pool->holders[page]++ > 0)
        return;
    page_entry_t *entry = page_entry(pool, page);
    assert(entry);
    if (entry->is_dirty)
        pool->num_dirty_unheld--;
    else
        list_remove(&pool->cached[entry->is_reused], &entry->link);
}

void page_drop(page_pool_t *pool, int32_t page) {
    assert(pool->holders[page] > 0);
    if (--pool->holders[page] > 0)
        return;
    page_entry_t *entry = page_entry(pool, page);
    if (entry && entry->is_dirty) {
        pool->num_dirty_unheld++;
    } else if (entry && pool->keeps_published) {
        add_cached(pool, entry);
    } else {
        if (entry)
            page_unpublish(pool, page);
        pool->returned[pool->num_returned++] = page;
    }
}

void page_restore(page_pool_t *pool, int32_t page) {
    pool->holders[page]++;
    pool->num_touched = (int32_t)max64(pool->num_touched, page + 1);
}

/* The parent is set last, or the order of each prefix would be made anew for each of its pages. */
bool page_restore_published(page_pool_t *pool, int32_t page, const page_entry_t *like) {
    if ((!pool->keeps_published && pool->holders[page] == 0) ||
        !page_publish(pool, page, &(page_entry_t){like->key, .is_reused = like->is_reused}))
        return false;
    page_restore(pool, page);
    page_drop(pool, page);
    pool->entries[page].parent = like->parent;
    return true;
}

void page_pool_restored(page_pool_t *pool) {
    for (int32_t page = pool->num_touched; page-- > 0;)
        if (pool->holders[page] == 0 && !page_entry(pool, page))
            pool->returned[pool->num_returned++] = page;
}

/* ---- The index ---- */

int32_t page_find(const page_pool_t *pool, const page_key_t *key) {
    const page_entry_t *entry = map_get(&pool->by_key, key->words[0]);
    return entry && memcmp(&entry->key, key, sizeof *key) == 0 ? page_of(pool, entry) : -1;
}

bool page_was_evicted(const page_pool_t *pool, const page_key_t *key) {
    return pool->entries && *evicted_slot(pool, key) == ((uint32_t)key->words[2] | 1);
}

bool page_publish(page_pool_t *pool, int32_t page, const page_entry_t *like) {
    if (page_entry(pool, page) || map_get(&pool->by_key, like->key.words[0]))
        return false;
    pool->entries[page] =
        (page_entry_t){like->key, like->parent, .is_published = true, .is_reused = like->is_reused};
    map_put(&pool->by_key, like->key.words[0], &pool->entries[page]);
    pool->num_published++;
    return true;
}

void page_unpublish(page_pool_t *pool, int32_t page) {
    map_remove(&pool->by_key, pool->entries[page].key.words[0]);
    pool->entries[page].is_published = false;
}

void page_make_dirty(page_pool_t *pool, int32_t page) {
    page_entry_t *entry = &pool->entries[page];
    if (!entry->is_dirty)
        list_append(&pool->dirty, &entry->link);
    entry->is_dirty = true;
}

int32_t page_next_dirty(page_pool_t *pool) {
    const page_entry_t *entry = LIST_ITEM(list_shift(&pool->dirty), page_entry_t, link);
    return entry ? page_of(pool, entry) : -1;
}

void page_clean(page_pool_t *pool, int32_t page) {
    page_share(pool, page);
    pool->entries[page].is_dirty = false;
    page_drop(pool, page);
}
