/* Linear probing, at most half full. Clients choose the keys, so the hash is salted. */
#include "core/map.h"

#include "core/alloc.h"
#include "core/random.h"

#include <assert.h>

static size_t home_of(const map_t *map, int64_t key) {
    return mix64((uint64_t)key ^ map->salt) & (map->capacity - 1);
}

/* The key's slot, or the empty one where it would go. */
static map_slot_t *slot_of(const map_t *map, int64_t key) {
    size_t at = home_of(map, key);
    while (map->slots[at].value && map->slots[at].key != key)
        at = (at + 1) & (map->capacity - 1);
    return &map->slots[at];
}

void map_destroy(map_t *map) {
    mem_free(map->slots);
    *map = (map_t){0};
}

void *map_get(const map_t *map, int64_t key) {
    return map->count ? slot_of(map, key)->value : NULL;
}

static attnd_status_t rebuild(map_t *map, size_t count) {
    map_t rebuilt = {.capacity = 16, .count = map->count};
    while (rebuilt.capacity < 2 * count)
        rebuilt.capacity *= 2;
    rebuilt.slots = mem_zalloc(rebuilt.capacity, sizeof *rebuilt.slots);
    if (!rebuilt.slots)
        return ATTND_OUT_OF_MEMORY;
    rebuilt.salt = mix64((uint64_t)now_ns() ^ (uintptr_t)rebuilt.slots);
    for (size_t i = 0; i < map->capacity; i++)
        if (map->slots[i].value)
            *slot_of(&rebuilt, map->slots[i].key) = map->slots[i];
    mem_free(map->slots);
    *map = rebuilt;
    return ATTND_OK;
}

attnd_status_t map_reserve(map_t *map, size_t count) {
    return 2 * count <= map->capacity ? ATTND_OK : rebuild(map, count);
}

void map_shrink(map_t *map, size_t count) {
    if (map->capacity > 4096 && map->capacity / 16 > count)
        rebuild(map, 2 * count); /* after a failure the map is as it was */
}

void map_put(map_t *map, int64_t key, void *value) {
    map_slot_t *slot = slot_of(map, key);
    map->count += !slot->value;
    *slot = (map_slot_t){key, value};
    assert(value && 2 * map->count <= map->capacity);
}

void map_remove(map_t *map, int64_t key) {
    if (!map_get(map, key))
        return;
    size_t mask = map->capacity - 1, hole = (size_t)(slot_of(map, key) - map->slots);
    /* Later entries whose search would stop at the emptied slot move back into it. */
    for (size_t at = (hole + 1) & mask; map->slots[at].value; at = (at + 1) & mask)
        if (((at - home_of(map, map->slots[at].key)) & mask) >= ((at - hole) & mask)) {
            map->slots[hole] = map->slots[at];
            hole = at;
        }
    map->slots[hole].value = NULL;
    map->count--;
}
