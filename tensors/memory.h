/* The ledger of device memory, which keeps everything together under --memory-limit.
 *
 * Allocating and freeing can block on the device, so the loop thread does neither: it queues what
 * it has finished with, and a worker frees that later. */
#pragma once

#include "core/registry.h"
#include "kernels/device/shareable.h"

typedef struct memory memory_t;

typedef struct {
    char *data; /* 256-byte aligned; NULL for no block */
    size_t bytes;
    bool is_shareable;
    int fd; /* by which another process maps a shareable block */
} block_t;

/* A `limit_bytes` of 0 is 90% of what is free. */
attnd_status_t memory_create(const attnd_device_t *device, size_t limit_bytes, memory_t **memory);
void memory_destroy(memory_t *memory);

/* Any thread. Spare blocks count as free, since an allocation takes their room. */
const attnd_device_t *memory_device(const memory_t *memory);
size_t memory_limit(const memory_t *memory);
size_t memory_used(const memory_t *memory);

/* Not on the loop thread. A refusal names `what`, with the bytes needed and free. */
attnd_status_t memory_alloc(memory_t *memory, const char *what, size_t bytes, block_t *block);
void memory_free(memory_t *memory, block_t *block);

/* The same for a cache's pool. After memory_share_pools, which is for the start, such blocks are
 * shareable if the device allows, and their size is rounded up. */
attnd_status_t memory_alloc_pool(memory_t *memory, const char *what, size_t bytes, block_t *block);
const sharing_t *memory_sharing(const memory_t *memory);
void memory_share_pools(memory_t *memory);

/* Not on the loop thread. Refuses as memory_alloc would, and takes nothing. */
attnd_status_t memory_check_room(memory_t *memory, const char *what, size_t bytes);

/* The same pair for activations and results. A returned block is kept as a spare for the next of
 * about its size, until its room is needed or memory_trim frees it. */
attnd_status_t memory_borrow(memory_t *memory, const char *what, size_t bytes, block_t *block);
void memory_return(memory_t *memory, block_t *block);
void memory_trim(memory_t *memory);

/* A named object that cannot be destroyed on the loop. Its last release queues `destroy` for the
 * next sweep. Such objects start with RESOURCE_HEAD. */
typedef struct resource {
    named_t named;
    memory_t *memory;
    void (*destroy)(void *object);
    struct resource *next;
} resource_t;
#define RESOURCE_HEAD                                                                              \
    union {                                                                                        \
        named_t named;                                                                             \
        resource_t resource;                                                                       \
    }

void resource_init(resource_t *resource, memory_t *memory, const char *name,
                   void (*destroy)(void *));
bool memory_has_deferred(const memory_t *memory); /* any thread */

/* Not on the loop thread. Runs the deferred frees; allocations do this first. */
void memory_sweep(memory_t *memory);
