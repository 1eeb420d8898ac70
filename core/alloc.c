#include "core/alloc.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

static atomic_int_fast64_t countdown, live_blocks;

void mem_fail_nth(int64_t n) {
    countdown = n;
}

bool mem_failure_pending(void) {
    return countdown > 0;
}

int64_t mem_live_blocks(void) {
    return live_blocks;
}

bool mem_may_allocate(void) {
    return countdown <= 0 || atomic_fetch_sub(&countdown, 1) != 1;
}

static void *account(void *block, size_t bytes, bool is_new) {
    if (!block)
        set_last_error("the host has no memory for %zu more bytes", bytes);
    else if (is_new)
        atomic_fetch_add_explicit(&live_blocks, 1, memory_order_relaxed);
    return block;
}

void *mem_alloc(size_t bytes) {
    return mem_resize(NULL, bytes);
}

void *mem_zalloc(size_t count, size_t item_bytes) {
    size_t bytes;
    if (!checked_mul(count, item_bytes, &bytes))
        return account(NULL, SIZE_MAX, true);
    return account(mem_may_allocate() ? calloc(1, bytes ? bytes : 1) : NULL, bytes, true);
}

void *mem_aligned(size_t bytes, size_t alignment) {
    void *block = NULL;
    if (mem_may_allocate() && posix_memalign(&block, alignment, bytes ? bytes : 1) != 0)
        block = NULL;
    return account(block, bytes, true);
}

void *mem_resize(void *block, size_t bytes) {
    bool is_new = !block;
    return account(mem_may_allocate() ? realloc(block, bytes ? bytes : 1) : NULL, bytes, is_new);
}

void mem_free(void *block) {
    if (block)
        atomic_fetch_sub_explicit(&live_blocks, 1, memory_order_relaxed);
    free(block);
}

attnd_status_t mem_reserve(void *items, size_t *capacity, size_t needed, size_t item_bytes) {
    if (needed <= *capacity)
        return ATTND_OK;
    size_t count = needed / 2 < *capacity ? *capacity * 2 : needed, bytes;
    if (!checked_mul(count, item_bytes, &bytes))
        return FAIL(ATTND_OUT_OF_MEMORY, "the host has no memory for %zu items", needed);
    void *block;
    memcpy(&block, items, sizeof block);
    block = mem_resize(block, bytes);
    if (!block)
        return ATTND_OUT_OF_MEMORY;
    memcpy(items, &block, sizeof block);
    *capacity = count;
    return ATTND_OK;
}
