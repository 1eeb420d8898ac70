#include "bench/reference/rig.h"

#include "core/alloc.h"
#include "core/random.h"

#include <assert.h>
#include <string.h>

enum { POISON = 0xFF, GUARD_BYTES = 1024, CHUNK_BYTES = 4096, SPACER_BYTES = 32 << 20 };

struct rig_block {
    struct rig_block *next;
    void *host;
    char *device; /* a guard, `bytes`, a guard */
    size_t bytes, guard_bytes;
    bool is_spacer;
};

attnd_status_t rig_open(rig_t *rig, const char *device, const char *kernels) {
    *rig = (rig_t){.rng = 1, .guard_bytes = GUARD_BYTES};
    TRY(attnd_device_open(device, kernels, &rig->device));
    TRY(stream_create(rig->device, false, &rig->launch.stream));
    return attnd_plan_create(rig->device, &rig->plan);
}

static void free_blocks(rig_t *rig) {
    while (rig->blocks) {
        struct rig_block *block = rig->blocks;
        rig->blocks = block->next;
        if (block->device)
            attnd_free(rig->device, block->device);
        mem_free(block->host);
        mem_free(block);
    }
}

void rig_close(rig_t *rig) {
    if (!rig->device)
        return;
    free_blocks(rig);
    attnd_plan_destroy(rig->plan);
    if (rig->launch.stream)
        stream_destroy(rig->device, rig->launch.stream);
    attnd_device_close(rig->device);
    *rig = (rig_t){0};
}

attnd_status_t rig_wait(const rig_t *rig) {
    return attnd_synchronize(rig->device, rig->launch.stream);
}

static attnd_status_t copy_now(const rig_t *rig, void *to, const void *from, size_t bytes) {
    if (bytes)
        TRY(attnd_copy(rig->device, to, from, bytes, rig->launch.stream));
    return rig_wait(rig);
}

static attnd_status_t check_guards(const rig_t *rig, const struct rig_block *block) {
    for (size_t side = 0; side < 2; side++) {
        uint8_t guard[CHUNK_BYTES];
        assert(block->guard_bytes <= sizeof guard);
        TRY(copy_now(rig, guard, block->device + side * (block->guard_bytes + block->bytes),
                     block->guard_bytes));
        for (size_t i = 0; i < block->guard_bytes; i++)
            if (guard[i] != POISON)
                return FAIL(ATTND_DEVICE_ERROR, "a write fell %zu bytes %s a buffer of %zu bytes",
                            side ? i : block->guard_bytes - i, side ? "after" : "before",
                            block->bytes);
    }
    return ATTND_OK;
}

attnd_status_t rig_clear(rig_t *rig) {
    attnd_status_t status = rig_wait(rig);
    for (struct rig_block *block = rig->blocks; block && status == ATTND_OK; block = block->next)
        if (block->device && block->guard_bytes)
            status = check_guards(rig, block);
    free_blocks(rig);
    attnd_plan_configure(rig->plan, NULL);
    rig->isolated = false;
    rig->launch = (attnd_launch_t){.stream = rig->launch.stream};
    return status;
}

static struct rig_block *add_block(rig_t *rig) {
    struct rig_block *block = mem_zalloc(1, sizeof *block);
    if (block) {
        block->next = rig->blocks;
        rig->blocks = block;
    }
    return block;
}

attnd_status_t rig_array(rig_t *rig, void *items, size_t count, size_t item_bytes) {
    struct rig_block *block = add_block(rig);
    if (!block)
        return ATTND_OUT_OF_MEMORY;
    block->host = mem_zalloc(count ? count : 1, item_bytes);
    memcpy(items, (const void *)&block->host, sizeof block->host);
    return block->host ? ATTND_OK : ATTND_OUT_OF_MEMORY;
}

attnd_status_t rig_indptr(rig_t *rig, const int32_t *lengths, int32_t count, int32_t **indptr) {
    TRY(RIG_ARRAY(rig, *indptr, (size_t)count + 1));
    for (int32_t i = 0; i < count; i++)
        if (__builtin_add_overflow((*indptr)[i], lengths[i], &(*indptr)[i + 1]))
            return INVALID("the lengths add up to more than %d", INT32_MAX);
    return ATTND_OK;
}

static size_t buffer_bytes(const buffer_t *buffer) {
    return (size_t)buffer->count * dtype_size(buffer->dtype);
}

/* Holds the addresses beside a buffer. It is large, so that freeing it also unmaps it. */
static attnd_status_t add_spacer(rig_t *rig) {
    struct rig_block *block = add_block(rig);
    if (!block)
        return ATTND_OUT_OF_MEMORY;
    void *memory;
    TRY(attnd_malloc(rig->device, SPACER_BYTES, &memory));
    block->device = memory;
    block->is_spacer = true;
    return ATTND_OK;
}

static void free_spacers(rig_t *rig) {
    for (struct rig_block *block = rig->blocks; block; block = block->next) {
        if (block->is_spacer && block->device) {
            attnd_free(rig->device, block->device);
            block->device = NULL;
        }
    }
}

static attnd_status_t allocate(rig_t *rig, struct rig_block *block, size_t bytes) {
    void *memory;
    if (rig->isolated) {
        bytes = (size_t)round_up((int64_t)bytes, SPACER_BYTES);
        TRY(add_spacer(rig));
    }
    TRY(attnd_malloc(rig->device, bytes, &memory));
    block->device = memory;
    return rig->isolated ? add_spacer(rig) : ATTND_OK;
}

attnd_status_t buffer_poisoned(rig_t *rig, buffer_t *buffer, attnd_dtype_t dtype, int64_t count) {
    *buffer = (buffer_t){.rig = rig, .dtype = dtype, .count = count};
    struct rig_block *block = add_block(rig);
    if (!block)
        return ATTND_OUT_OF_MEMORY;
    if (count < 0 || !dtype_tensor_bytes(dtype, &count, 1, &block->bytes))
        return INVALID("the case is too large to allocate");
    block->guard_bytes = rig->guard_bytes;
    size_t total = (size_t)max64((int64_t)(block->bytes + 2 * block->guard_bytes), 1);
    TRY(allocate(rig, block, total));
    buffer->data = block->device + block->guard_bytes;
    return device_memset(rig->device, block->device, POISON, total, rig->launch.stream);
}

attnd_status_t buffer_from(rig_t *rig, buffer_t *buffer, attnd_dtype_t dtype, int64_t count,
                           const void *values) {
    TRY(buffer_poisoned(rig, buffer, dtype, count));
    return copy_now(rig, buffer->data, values, buffer_bytes(buffer));
}

attnd_status_t buffer_random(rig_t *rig, buffer_t *buffer, attnd_dtype_t dtype, int64_t count,
                             float scale) {
    TRY(buffer_poisoned(rig, buffer, dtype, count));
    buffer->seed = random_next(&rig->rng);
    buffer->scale = scale;
    return device_fill_normal(rig->device, buffer->data, dtype, count, buffer->seed, scale,
                              rig->launch.stream);
}

attnd_status_t rig_load_plan(rig_t *rig) {
    const attnd_plan_info_t *info = attnd_plan_info(rig->plan);
    buffer_t table, workspace;
    TRY(buffer_from(rig, &table, ATTND_UINT8, (int64_t)info->table_bytes, info->table));
    TRY(buffer_poisoned(rig, &workspace, ATTND_UINT8, (int64_t)info->workspace_bytes));
    if (rig->isolated)
        free_spacers(rig);
    rig->launch.table = table.data;
    rig->launch.workspace = workspace.data;
    return ATTND_OK;
}

attnd_status_t buffer_poison(buffer_t *buffer, int64_t first, int64_t count) {
    assert(first >= 0 && count >= 0 && first + count <= buffer->count);
    size_t size = dtype_size(buffer->dtype);
    if (count == 0)
        return ATTND_OK;
    if (buffer->host)
        memset((char *)buffer->host + (size_t)first * size, POISON, (size_t)count * size);
    return device_memset(buffer->rig->device, buffer_address(buffer, first), POISON,
                         (size_t)count * size, buffer->rig->launch.stream);
}

attnd_status_t buffer_fetch(buffer_t *buffer) {
    if (!buffer->host)
        TRY(rig_array(buffer->rig, (void *)&buffer->host, buffer_bytes(buffer), 1));
    return copy_now(buffer->rig, buffer->host, buffer->data, buffer_bytes(buffer));
}

attnd_status_t buffer_push(const buffer_t *buffer) {
    assert(buffer->host);
    return copy_now(buffer->rig, buffer->data, buffer->host, buffer_bytes(buffer));
}

/* Puts up to CHUNK_BYTES of a buffer with no host copy into `chunk`. */
static void load_chunk(const buffer_t *buffer, int64_t first, int64_t count, void *chunk) {
    size_t bytes = (size_t)count * dtype_size(buffer->dtype);
    if (buffer->scale != 0) {
        for (int64_t i = 0; i < count; i++)
            dtype_store(buffer->dtype, chunk, i,
                        buffer->scale * random_normal_at(buffer->seed, first + i));
    } else if (copy_now(buffer->rig, chunk, buffer_address(buffer, first), bytes) != ATTND_OK) {
        memset(chunk, POISON, bytes);
    }
}

void buffer_read(const buffer_t *buffer, int64_t first, int64_t count, double *values) {
    assert(first >= 0 && count >= 0 && first + count <= buffer->count);
    if (buffer->host) {
        for (int64_t i = 0; i < count; i++)
            values[i] = dtype_load(buffer->dtype, buffer->host, first + i);
        return;
    }
    float chunk[CHUNK_BYTES / sizeof(float)];
    for (int64_t at = 0; at < count; at += (int64_t)COUNT_OF(chunk)) {
        int64_t length = min64(count - at, COUNT_OF(chunk));
        load_chunk(buffer, first + at, length, chunk);
        for (int64_t i = 0; i < length; i++)
            values[at + i] = dtype_load(buffer->dtype, chunk, i);
    }
}
