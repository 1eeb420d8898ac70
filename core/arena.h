/* Many small allocations that end together. A zeroed arena_t is empty. One thread at a time. */
#pragma once

#include "core/status.h"

BEGIN_C

typedef struct {
    struct arena_block *blocks; /* newest first */
    char *next;
    size_t free_bytes;
} arena_t;

/* Each returns 16-byte aligned memory, or NULL with the thread's error message set. */
void *arena_alloc(arena_t *arena, size_t bytes);
void *arena_zalloc(arena_t *arena, size_t count, size_t item_bytes);
char *arena_copy(arena_t *arena, const char *bytes, size_t count); /* adds a terminator */

/* Ends every allocation, but keeps a small block, so that light use never reaches malloc. */
void arena_reset(arena_t *arena);
void arena_free(arena_t *arena);

END_C
