/* Host memory. All of attnd allocates here, so that tests can count blocks and fail any one. */
#pragma once

#include "core/status.h"

BEGIN_C

/* Each returns NULL, with the thread's error message set, when memory is short. */
void *mem_alloc(size_t bytes);                     /* not cleared */
void *mem_zalloc(size_t count, size_t item_bytes); /* cleared */
void *mem_aligned(size_t bytes, size_t alignment); /* not cleared */
void *mem_resize(void *block, size_t bytes);       /* leaves `block` alone on failure */
void mem_free(void *block);

/* Grows the array that `items` points to so that it holds `needed` items, doubling. */
attnd_status_t mem_reserve(void *items, size_t *capacity, size_t needed, size_t item_bytes);
#define RESERVE(items, capacity, needed)                                                           \
    mem_reserve(&(items), &(capacity), (needed), sizeof *(items))

/* For tests: makes the nth allocation from now fail (0: none), tells whether that is still to
 * come, and counts the blocks that are live. Device and pinned allocations call
 * mem_may_allocate, so that they can be made to fail too. */
void mem_fail_nth(int64_t n);
bool mem_failure_pending(void);
int64_t mem_live_blocks(void);
bool mem_may_allocate(void);

END_C
