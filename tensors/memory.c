#include "tensors/memory.h"

#include "core/alloc.h"

#include <pthread.h>
#include <stdatomic.h>

enum { MAX_SPARES = 16 };

struct memory {
    const attnd_device_t *device;
    size_t limit_bytes;
    atomic_size_t used_bytes;
    sharing_t sharing;

    /* Held across calls into the device, so the loop thread never takes it. Recursive, because
     * sweeping frees. */
    pthread_mutex_t lock;
    block_t spares[MAX_SPARES];

    _Atomic(resource_t *) deferred; /* a stack, which the loop pushes without waiting */
};

attnd_status_t memory_create(const attnd_device_t *device, size_t limit_bytes, memory_t **result) {
    if (limit_bytes == 0) {
        size_t total_bytes;
        TRY(device_memory(device, &limit_bytes, &total_bytes));
        limit_bytes = limit_bytes / 10 * 9;
    }
    memory_t *memory = *result = mem_zalloc(1, sizeof *memory);
    if (!memory)
        return ATTND_OUT_OF_MEMORY;
    memory->device = device;
    memory->limit_bytes = limit_bytes;
    memory->lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    return ATTND_OK;
}

void memory_destroy(memory_t *memory) {
    if (!memory)
        return;
    memory_sweep(memory);
    memory_trim(memory);
    mem_free(memory);
}

const attnd_device_t *memory_device(const memory_t *memory) {
    return memory->device;
}

size_t memory_limit(const memory_t *memory) {
    return memory->limit_bytes;
}

size_t memory_used(const memory_t *memory) {
    return memory->used_bytes;
}

static void defer_free(named_t *named) {
    resource_t *resource = (resource_t *)named;
    do
        resource->next = resource->memory->deferred;
    while (!atomic_compare_exchange_weak(&resource->memory->deferred, &resource->next, resource));
}

void resource_init(resource_t *resource, memory_t *memory, const char *name,
                   void (*destroy)(void *)) {
    *resource = (resource_t){.memory = memory, .destroy = destroy};
    named_init(&resource->named, name, defer_free);
}

bool memory_has_deferred(const memory_t *memory) {
    return memory->deferred != NULL;
}

void memory_sweep(memory_t *memory) {
    pthread_mutex_lock(&memory->lock);
    for (resource_t *resource = atomic_exchange(&memory->deferred, NULL), *next; resource;
         resource = next) {
        next = resource->next;
        resource->destroy(resource);
    }
    pthread_mutex_unlock(&memory->lock);
}

void memory_trim(memory_t *memory) {
    pthread_mutex_lock(&memory->lock);
    for (int i = 0; i < MAX_SPARES; i++) {
        attnd_free(memory->device, memory->spares[i].data);
        memory->spares[i] = (block_t){0};
    }
    pthread_mutex_unlock(&memory->lock);
}

attnd_status_t memory_check_room(memory_t *memory, const char *what, size_t bytes) {
    memory_sweep(memory);
    size_t free_bytes = memory->limit_bytes - memory->used_bytes;
    if (bytes > free_bytes)
        return FAIL(ATTND_OUT_OF_MEMORY,
                    "%s needs %zu bytes of device memory, and %zu are free under the limit of %zu; "
                    "delete caches or tensors, or raise --memory-limit",
                    what, bytes, free_bytes, memory->limit_bytes);
    return ATTND_OK;
}

static size_t spare_bytes(const memory_t *memory) {
    size_t bytes = 0;
    for (int i = 0; i < MAX_SPARES; i++)
        bytes += memory->spares[i].bytes;
    return bytes;
}

static attnd_status_t alloc_on_device(const memory_t *memory, block_t *block) {
    void **data = (void **)&block->data;
    return block->is_shareable
               ? device_alloc_shareable(memory->device, block->bytes, data, &block->fd)
               : attnd_malloc(memory->device, block->bytes, data);
}

static attnd_status_t alloc_locked(memory_t *memory, const char *what, size_t bytes,
                                   bool is_shareable, block_t *block) {
    TRY(memory_check_room(memory, what, bytes));
    if (memory->used_bytes + bytes + spare_bytes(memory) > memory->limit_bytes)
        memory_trim(memory);
    block_t taken = {.bytes = bytes, .is_shareable = is_shareable};
    attnd_status_t status = alloc_on_device(memory, &taken);
    if (status == ATTND_OUT_OF_MEMORY && spare_bytes(memory)) {
        memory_trim(memory);
        status = alloc_on_device(memory, &taken);
    }
    size_t free_bytes, total_bytes;
    if (status == ATTND_OUT_OF_MEMORY &&
        device_memory(memory->device, &free_bytes, &total_bytes) == ATTND_OK)
        return FAIL(status, "%s needs %zu bytes of device memory, and the device has %zu free",
                    what, bytes, free_bytes);
    TRY(status);
    memory->used_bytes += bytes;
    *block = taken;
    return ATTND_OK;
}

attnd_status_t memory_alloc(memory_t *memory, const char *what, size_t bytes, block_t *block) {
    *block = (block_t){0};
    pthread_mutex_lock(&memory->lock);
    attnd_status_t status = alloc_locked(memory, what, bytes, false, block);
    pthread_mutex_unlock(&memory->lock);
    return status;
}

void memory_share_pools(memory_t *memory) {
    memory->sharing = device_sharing(memory->device);
}

const sharing_t *memory_sharing(const memory_t *memory) {
    return &memory->sharing;
}

attnd_status_t memory_alloc_pool(memory_t *memory, const char *what, size_t bytes, block_t *block) {
    size_t granularity = memory->sharing.granularity;
    if (granularity && bytes <= memory->limit_bytes)
        bytes = (size_t)round_up((int64_t)bytes, (int64_t)granularity);
    *block = (block_t){0};
    pthread_mutex_lock(&memory->lock);
    attnd_status_t status = alloc_locked(memory, what, bytes, granularity > 0, block);
    pthread_mutex_unlock(&memory->lock);
    return status;
}

void memory_free(memory_t *memory, block_t *block) {
    if (block->is_shareable)
        device_free_shareable(memory->device, block->data, block->bytes, block->fd);
    else
        attnd_free(memory->device, block->data);
    memory->used_bytes -= block->bytes;
    *block = (block_t){0};
}

attnd_status_t memory_borrow(memory_t *memory, const char *what, size_t bytes, block_t *block) {
    *block = (block_t){0};
    pthread_mutex_lock(&memory->lock);
    block_t *best = NULL;
    for (block_t *spare = memory->spares; spare < memory->spares + MAX_SPARES; spare++)
        if (spare->data && spare->bytes >= bytes && spare->bytes - bytes <= bytes / 4 &&
            (!best || spare->bytes < best->bytes))
            best = spare;
    attnd_status_t status = ATTND_OK;
    if (best) {
        memory->used_bytes += best->bytes;
        *block = *best;
        *best = (block_t){0};
    } else {
        status = alloc_locked(memory, what, bytes, false, block);
    }
    pthread_mutex_unlock(&memory->lock);
    return status;
}

void memory_return(memory_t *memory, block_t *block) {
    if (!block->data)
        return;
    pthread_mutex_lock(&memory->lock);
    block_t *smallest = memory->spares;
    for (int i = 1; i < MAX_SPARES; i++)
        if (memory->spares[i].bytes < smallest->bytes)
            smallest = &memory->spares[i];
    attnd_free(memory->device, smallest->data);
    *smallest = *block;
    memory->used_bytes -= block->bytes;
    *block = (block_t){0};
    pthread_mutex_unlock(&memory->lock);
}
