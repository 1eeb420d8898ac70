#include "core/arena.h"

#include "core/alloc.h"

#include <stdalign.h>
#include <string.h>

enum { ALIGNMENT = 16, SMALL_BYTES = 16 * KIB, KEPT_BYTES = 64 * KIB, LARGE_BYTES = 4 * MIB };

typedef struct arena_block {
    struct arena_block *older;
    size_t bytes;
    alignas(ALIGNMENT) char data[];
} block_t;

static void start_block(arena_t *arena, block_t *block) {
    block->older = arena->blocks;
    *arena = (arena_t){.blocks = block, .next = block->data, .free_bytes = block->bytes};
}

static bool grow(arena_t *arena, size_t needed) {
    size_t bytes = arena->blocks ? 2 * arena->blocks->bytes : SMALL_BYTES;
    bytes = (size_t)max64(min64((int64_t)bytes, LARGE_BYTES), (int64_t)needed);
    block_t *block = mem_alloc(sizeof *block + bytes);
    if (!block)
        return false;
    block->bytes = bytes;
    start_block(arena, block);
    return true;
}

void *arena_alloc(arena_t *arena, size_t bytes) {
    if (bytes > SIZE_MAX / 4) {
        set_last_error("the host has no memory for %zu more bytes", bytes);
        return NULL;
    }
    bytes = (size_t)round_up((int64_t)bytes + !bytes, ALIGNMENT);
    if (bytes > arena->free_bytes && !grow(arena, bytes))
        return NULL;
    void *memory = arena->next;
    arena->next += bytes;
    arena->free_bytes -= bytes;
    return memory;
}

void *arena_zalloc(arena_t *arena, size_t count, size_t item_bytes) {
    size_t bytes;
    if (!checked_mul(count, item_bytes, &bytes))
        bytes = SIZE_MAX;
    void *memory = arena_alloc(arena, bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}

char *arena_copy(arena_t *arena, const char *bytes, size_t count) {
    char *copy = arena_alloc(arena, count + 1);
    if (copy) {
        memcpy(copy, bytes, count);
        copy[count] = '\0';
    }
    return copy;
}

static void keep_newest_within(arena_t *arena, size_t most_bytes) {
    block_t *kept = NULL;
    for (block_t *block = arena->blocks, *older; block; block = older) {
        older = block->older;
        if (!kept && block->bytes <= most_bytes)
            kept = block;
        else
            mem_free(block);
    }
    *arena = (arena_t){0};
    if (kept)
        start_block(arena, kept);
}

void arena_reset(arena_t *arena) {
    keep_newest_within(arena, KEPT_BYTES);
}

void arena_free(arena_t *arena) {
    keep_newest_within(arena, 0);
}
