/* A hash map from 64-bit ids to pointers. All zeros is an empty map. */
#pragma once

#include "core/status.h"

typedef struct {
    int64_t key;
    void *value; /* NULL in an empty slot */
} map_slot_t;

typedef struct {
    map_slot_t *slots; /* walk these to visit every entry */
    size_t capacity, count;
    uint64_t salt;
} map_t;

void map_destroy(map_t *map);
void *map_get(const map_t *map, int64_t key);

/* Makes room for `count` entries in all, so that map_put cannot fail. */
attnd_status_t map_reserve(map_t *map, size_t count);

/* Gives memory back if there is room for many times `count` entries. Room for `count` stays. */
void map_shrink(map_t *map, size_t count);

/* Adds or replaces. `value` is not NULL. */
void map_put(map_t *map, int64_t key, void *value);
void map_remove(map_t *map, int64_t key);
