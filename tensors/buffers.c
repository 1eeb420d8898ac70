/* The slab is a buddy allocator: a free block of order n is 2^n units, and joins its buddy when
 * both are free, so the slab follows any change in the sizes that clients send. */
#include "tensors/buffers.h"

#include "core/alloc.h"
#include "core/list.h"

#include <assert.h>
#include <pthread.h>

enum {
    UNIT_BYTES = 4096,
    TOP_ORDER = 10, /* 4 MiB */
    SLAB_BYTES = 128 << 20,
    SLAB_UNITS = SLAB_BYTES / UNIT_BYTES,
    KEPT_BYTES = 256 << 20,
    KEPT_COUNT = 64,
    HEADER_BYTES = 256,
};

typedef struct {
    link_t link;
    uint8_t order;
    bool is_free; /* set only in a free block's first unit */
} unit_t;

/* Stands HEADER_BYTES before an ordinary buffer. */
typedef struct {
    link_t link;
    size_t bytes;
} header_t;

struct buffers {
    const attnd_device_t *device;
    char *slab;
    pthread_mutex_t lock; /* for all that follows */
    list_t free_blocks[TOP_ORDER + 1];
    list_t kept; /* the latest first */
    size_t kept_bytes;
    unit_t units[SLAB_UNITS];
};

static void add_block(buffers_t *buffers, size_t at, int order) {
    unit_t *unit = &buffers->units[at];
    *unit = (unit_t){.order = (uint8_t)order, .is_free = true};
    list_prepend(&buffers->free_blocks[order], &unit->link);
}

attnd_status_t buffers_create(const attnd_device_t *device, buffers_t **result) {
    buffers_t *buffers = mem_zalloc(1, sizeof *buffers);
    if (!buffers)
        return ATTND_OUT_OF_MEMORY;
    void *slab;
    attnd_status_t status = device_alloc_pinned(device, SLAB_BYTES, &slab);
    if (status != ATTND_OK) {
        mem_free(buffers);
        return status;
    }
    buffers->device = device;
    buffers->slab = slab;
    pthread_mutex_init(&buffers->lock, NULL);
    for (size_t at = SLAB_UNITS; at > 0; at -= 1 << TOP_ORDER)
        add_block(buffers, at - (1 << TOP_ORDER), TOP_ORDER);
    *result = buffers;
    return ATTND_OK;
}

void buffers_destroy(buffers_t *buffers) {
    if (!buffers)
        return;
    buffers_trim(buffers);
    device_free_pinned(buffers->device, buffers->slab);
    pthread_mutex_destroy(&buffers->lock);
    mem_free(buffers);
}

bool buffer_is_pinned(const buffers_t *buffers, const void *address) {
    return (uintptr_t)address - (uintptr_t)buffers->slab < SLAB_BYTES;
}

static void *take_pinned(buffers_t *buffers, size_t bytes) {
    int wanted = 0;
    while (wanted <= TOP_ORDER && (size_t)UNIT_BYTES << wanted < bytes)
        wanted++;
    for (int order = wanted; order <= TOP_ORDER; order++) {
        unit_t *unit = LIST_ITEM(list_shift(&buffers->free_blocks[order]), unit_t, link);
        if (!unit)
            continue;
        size_t at = (size_t)(unit - buffers->units);
        while (order-- > wanted)
            add_block(buffers, at + ((size_t)1 << order), order);
        *unit = (unit_t){.order = (uint8_t)wanted};
        return buffers->slab + at * UNIT_BYTES;
    }
    return NULL;
}

static void return_pinned(buffers_t *buffers, const char *buffer) {
    size_t at = (size_t)(buffer - buffers->slab) / UNIT_BYTES;
    assert(!buffers->units[at].is_free);
    int order = buffers->units[at].order;
    for (; order < TOP_ORDER; order++) {
        unit_t *buddy = &buffers->units[at ^ (size_t)1 << order];
        if (!buddy->is_free || buddy->order != order)
            break;
        list_remove(&buffers->free_blocks[order], &buddy->link);
        buddy->is_free = false;
        at &= ~((size_t)1 << order);
    }
    add_block(buffers, at, order);
}

static header_t *unkeep(buffers_t *buffers, link_t *link) {
    header_t *header = CONTAINER_OF(link, header_t, link);
    list_remove(&buffers->kept, link);
    buffers->kept_bytes -= header->bytes;
    return header;
}

/* Fresh memory costs a page fault for every 4 KiB, more than reading it from the socket. */
static void *take_ordinary(buffers_t *buffers, size_t bytes) {
    for (link_t *link = buffers->kept.first; link; link = link->next) {
        size_t size = CONTAINER_OF(link, header_t, link)->bytes;
        if (size >= bytes && size / 2 <= bytes)
            return (char *)unkeep(buffers, link) + HEADER_BYTES;
    }
    size_t total;
    header_t *header =
        mem_aligned(checked_add(bytes, HEADER_BYTES, &total) ? total : SIZE_MAX, 256);
    if (!header)
        return NULL;
    header->bytes = bytes;
    return (char *)header + HEADER_BYTES;
}

static void return_ordinary(buffers_t *buffers, char *buffer) {
    header_t *header = (header_t *)(buffer - HEADER_BYTES);
    if (header->bytes > KEPT_BYTES) {
        mem_free(header);
        return;
    }
    while (buffers->kept_bytes + header->bytes > KEPT_BYTES || buffers->kept.count == KEPT_COUNT)
        mem_free(unkeep(buffers, buffers->kept.last));
    list_prepend(&buffers->kept, &header->link);
    buffers->kept_bytes += header->bytes;
}

void *buffer_take(buffers_t *buffers, size_t bytes) {
    pthread_mutex_lock(&buffers->lock);
    void *buffer = take_pinned(buffers, bytes);
    buffer = buffer ? buffer : take_ordinary(buffers, bytes);
    pthread_mutex_unlock(&buffers->lock);
    return buffer;
}

void buffer_return(buffers_t *buffers, void *buffer) {
    if (!buffer)
        return;
    pthread_mutex_lock(&buffers->lock);
    if (buffer_is_pinned(buffers, buffer))
        return_pinned(buffers, buffer);
    else
        return_ordinary(buffers, buffer);
    pthread_mutex_unlock(&buffers->lock);
}

void buffers_trim(buffers_t *buffers) {
    pthread_mutex_lock(&buffers->lock);
    while (buffers->kept.first)
        mem_free(unkeep(buffers, buffers->kept.first));
    pthread_mutex_unlock(&buffers->lock);
}
