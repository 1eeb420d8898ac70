#include "kvcache/pages/pool.h"

#include "core/alloc.h"

#include <assert.h>

attnd_status_t page_pool_init(page_pool_t *pool, int32_t num_pages) {
    *pool = (page_pool_t){.num_pages = num_pages};
    pool->returned = mem_alloc((size_t)num_pages * sizeof *pool->returned);
    pool->holders = mem_zalloc((size_t)num_pages, sizeof *pool->holders);
    return pool->returned && pool->holders ? ATTND_OK : ATTND_OUT_OF_MEMORY;
}

void page_pool_destroy(page_pool_t *pool) {
    mem_free(pool->returned);
    mem_free(pool->holders);
}

int32_t page_take(page_pool_t *pool) {
    assert(pages_free(pool) > 0);
    int32_t page = pool->num_returned ? pool->returned[--pool->num_returned] : pool->num_touched++;
    pool->holders[page] = 1;
    return page;
}

void page_share(page_pool_t *pool, int32_t page) {
    assert(pool->holders[page] > 0);
    pool->holders[page]++;
}

void page_drop(page_pool_t *pool, int32_t page) {
    assert(pool->holders[page] > 0);
    if (--pool->holders[page] == 0)
        pool->returned[pool->num_returned++] = page;
}

void page_restore(page_pool_t *pool, int32_t page) {
    pool->holders[page]++;
    pool->num_touched = (int32_t)max64(pool->num_touched, page + 1);
}

void page_pool_restored(page_pool_t *pool) {
    for (int32_t page = pool->num_touched; page-- > 0;)
        if (pool->holders[page] == 0)
            pool->returned[pool->num_returned++] = page;
}
