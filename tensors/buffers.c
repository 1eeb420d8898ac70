/* A slab is a buddy allocator: a free block of order n is 2^n units, and joins its buddy when
 * both are free, so the slab follows any change in the sizes that clients send. */
#include "tensors/buffers.h"

#include "core/alloc.h"
#include "core/list.h"

#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

enum {
    TOP_ORDER = 10,
    SMALL_UNIT_BYTES = 4096, /* so blocks of up to 4 MiB */
    SMALL_UNITS = 32 << TOP_ORDER,
    LARGE_UNIT_BYTES = 512 << 10,
    LARGE_UNITS = 1 << TOP_ORDER,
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

typedef struct {
    _Atomic(char *) data; /* NULL until it is pinned */
    size_t unit_bytes, num_units;
    unit_t *units;
    list_t free_blocks[TOP_ORDER + 1];
} slab_t;

struct buffers {
    const attnd_device_t *device;
    slab_t small, large;
    pthread_mutex_t lock;
    pthread_t pinning_thread;
    bool has_pinning_thread;
    list_t kept; /* the latest first */
    size_t kept_bytes;
    unit_t units[SMALL_UNITS + LARGE_UNITS];
};

/* ---- Slabs ---- */

static void add_block(slab_t *slab, size_t at, int order) {
    unit_t *unit = &slab->units[at];
    *unit = (unit_t){.order = (uint8_t)order, .is_free = true};
    list_prepend(&slab->free_blocks[order], &unit->link);
}

static void init_slab(slab_t *slab, unit_t *units, size_t num_units, size_t unit_bytes) {
    *slab = (slab_t){.units = units, .num_units = num_units, .unit_bytes = unit_bytes};
    for (size_t at = num_units; at > 0; at -= 1 << TOP_ORDER)
        add_block(slab, at - (1 << TOP_ORDER), TOP_ORDER);
}

static size_t slab_bytes(const slab_t *slab) {
    return slab->num_units * slab->unit_bytes;
}

static bool slab_has(const slab_t *slab, const void *address) {
    const char *data = slab->data;
    return data && (uintptr_t)address - (uintptr_t)data < slab_bytes(slab);
}

static void *take_pinned(slab_t *slab, size_t bytes) {
    int wanted = 0;
    while (wanted <= TOP_ORDER && slab->unit_bytes << wanted < bytes)
        wanted++;
    for (int order = wanted; slab->data && order <= TOP_ORDER; order++) {
        unit_t *unit = LIST_ITEM(list_shift(&slab->free_blocks[order]), unit_t, link);
        if (!unit)
            continue;
        size_t at = (size_t)(unit - slab->units);
        while (order-- > wanted)
            add_block(slab, at + ((size_t)1 << order), order);
        *unit = (unit_t){.order = (uint8_t)wanted};
        return slab->data + at * slab->unit_bytes;
    }
    return NULL;
}

static void return_pinned(slab_t *slab, const char *buffer) {
    size_t at = (size_t)(buffer - slab->data) / slab->unit_bytes;
    assert(!slab->units[at].is_free);
    int order = slab->units[at].order;
    for (; order < TOP_ORDER; order++) {
        unit_t *buddy = &slab->units[at ^ (size_t)1 << order];
        if (!buddy->is_free || buddy->order != order)
            break;
        list_remove(&slab->free_blocks[order], &buddy->link);
        buddy->is_free = false;
        at &= ~((size_t)1 << order);
    }
    add_block(slab, at, order);
}

/* The pages are touched first, since other threads' launches may wait while the driver pins. After
 * a failure, large buffers stay ordinary memory. */
static void *pin_large_slab(void *argument) {
    buffers_t *buffers = argument;
    size_t bytes = slab_bytes(&buffers->large);
    char *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED)
        return NULL;
    madvise(data, bytes, MADV_HUGEPAGE);
    memset(data, 0, bytes);
    if (device_bind_thread(buffers->device) == ATTND_OK &&
        device_pin(buffers->device, data, bytes) == ATTND_OK)
        buffers->large.data = data;
    else
        munmap(data, bytes);
    return NULL;
}

static void *take_large(buffers_t *buffers, size_t bytes) {
    if (!buffers->has_pinning_thread && bytes <= slab_bytes(&buffers->large))
        buffers->has_pinning_thread =
            pthread_create(&buffers->pinning_thread, NULL, pin_large_slab, buffers) == 0;
    return take_pinned(&buffers->large, bytes);
}

/* ---- Ordinary memory ---- */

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

/* ---- The pool ---- */

attnd_status_t buffers_create(const attnd_device_t *device, buffers_t **result) {
    buffers_t *buffers = mem_zalloc(1, sizeof *buffers);
    if (!buffers)
        return ATTND_OUT_OF_MEMORY;
    init_slab(&buffers->small, buffers->units, SMALL_UNITS, SMALL_UNIT_BYTES);
    void *data;
    attnd_status_t status = device_alloc_pinned(device, slab_bytes(&buffers->small), &data);
    if (status != ATTND_OK) {
        mem_free(buffers);
        return status;
    }
    buffers->device = device;
    buffers->small.data = data;
    pthread_mutex_init(&buffers->lock, NULL);
    *result = buffers;
    return ATTND_OK;
}

void buffers_allow_large(buffers_t *buffers, size_t most_bytes) {
    size_t unit_bytes = (size_t)min64(LARGE_UNIT_BYTES, (int64_t)(most_bytes / LARGE_UNITS));
    init_slab(&buffers->large, buffers->units + SMALL_UNITS, LARGE_UNITS,
              unit_bytes / SMALL_UNIT_BYTES * SMALL_UNIT_BYTES);
}

void buffers_destroy(buffers_t *buffers) {
    if (!buffers)
        return;
    buffers_trim(buffers);
    if (buffers->has_pinning_thread)
        pthread_join(buffers->pinning_thread, NULL);
    if (buffers->large.data) {
        device_unpin(buffers->device, buffers->large.data);
        munmap(buffers->large.data, slab_bytes(&buffers->large));
    }
    device_free_pinned(buffers->device, buffers->small.data);
    pthread_mutex_destroy(&buffers->lock);
    mem_free(buffers);
}

bool buffer_is_pinned(const buffers_t *buffers, const void *address) {
    return slab_has(&buffers->small, address) || slab_has(&buffers->large, address);
}

void *buffer_take(buffers_t *buffers, size_t bytes) {
    bool is_small = bytes <= SMALL_UNIT_BYTES << TOP_ORDER;
    pthread_mutex_lock(&buffers->lock);
    void *buffer = is_small ? take_pinned(&buffers->small, bytes) : take_large(buffers, bytes);
    buffer = buffer ? buffer : take_ordinary(buffers, bytes);
    pthread_mutex_unlock(&buffers->lock);
    return buffer;
}

void buffer_return(buffers_t *buffers, void *buffer) {
    if (!buffer)
        return;
    pthread_mutex_lock(&buffers->lock);
    if (slab_has(&buffers->small, buffer))
        return_pinned(&buffers->small, buffer);
    else if (slab_has(&buffers->large, buffer))
        return_pinned(&buffers->large, buffer);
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
