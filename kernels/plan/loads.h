/* Balancing work over a GPU's blocks, or groups of them, on the host.
 *
 * Work goes to the least loaded worker. What would take that worker past a common limit is split
 * along its keys, and the rest goes to the next. Every split thus fills a worker, and there are
 * fewer splits than workers. */
#pragma once

#include <stdint.h>

enum { LOADS_WORKER_BITS = 12 };

typedef struct {
    int32_t count;
    int64_t *heap; /* load << LOADS_WORKER_BITS | worker, least first */
} loads_t;

/* `count` idle workers, at least one. `heap` has room for as many entries. */
static inline loads_t loads_start(int64_t *heap, int32_t count) {
    for (int32_t worker = 0; worker < count; worker++)
        heap[worker] = worker;
    return (loads_t){count, heap};
}

static inline int32_t loads_idlest(const loads_t *loads) {
    return (int32_t)(loads->heap[0] & ((1 << LOADS_WORKER_BITS) - 1));
}

static inline int64_t loads_least(const loads_t *loads) {
    return loads->heap[0] >> LOADS_WORKER_BITS;
}

/* Adds `cost` to the idlest worker's load. */
static inline void loads_add(loads_t *loads, int64_t cost) {
    int64_t *heap = loads->heap, entry = heap[0] + (cost << LOADS_WORKER_BITS);
    int32_t at = 0;
    for (int32_t child = 1; child < loads->count; at = child, child = 2 * at + 1) {
        child += child + 1 < loads->count && heap[child + 1] < heap[child];
        if (entry < heap[child])
            break;
        heap[at] = heap[child];
    }
    heap[at] = entry;
}
