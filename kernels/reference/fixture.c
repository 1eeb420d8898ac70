#include "kernels/reference/fixture.h"

#include "core/alloc.h"
#include "core/random.h"

#include <assert.h>
#include <string.h>

enum { POISON = 0xFF, GUARD_BYTES = 1024, CHUNK_BYTES = 4096, SPACER_BYTES = 32 << 20 };

struct fixture_block {
    struct fixture_block *next;
    void *host;
    char *device; /* a guard, `bytes`, a guard */
    size_t bytes, guard_bytes;
    bool is_spacer;
};

attnd_status_t fixture_open(fixture_t *fixture, const char *device, const char *kernels) {
    *fixture = (fixture_t){.rng = 1, .guard_bytes = GUARD_BYTES};
    TRY(attnd_device_open(device, kernels, &fixture->device));
    TRY(stream_create(fixture->device, false, &fixture->launch.stream));
    return attnd_plan_create(fixture->device, &fixture->plan);
}

static void free_blocks(fixture_t *fixture) {
    while (fixture->blocks) {
        struct fixture_block *block = fixture->blocks;
        fixture->blocks = block->next;
        if (block->device)
            attnd_free(fixture->device, block->device);
        mem_free(block->host);
        mem_free(block);
    }
}

void fixture_close(fixture_t *fixture) {
    if (!fixture->device)
        return;
    free_blocks(fixture);
    attnd_plan_destroy(fixture->plan);
    if (fixture->launch.stream)
        stream_destroy(fixture->device, fixture->launch.stream);
    attnd_device_close(fixture->device);
    *fixture = (fixture_t){0};
}

attnd_status_t fixture_wait(const fixture_t *fixture) {
    return attnd_synchronize(fixture->device, fixture->launch.stream);
}

static attnd_status_t copy_now(const fixture_t *fixture, void *to, const void *from, size_t bytes) {
    if (bytes)
        TRY(attnd_copy(fixture->device, to, from, bytes, fixture->launch.stream));
    return fixture_wait(fixture);
}

static attnd_status_t check_guards(const fixture_t *fixture, const struct fixture_block *block) {
    for (size_t side = 0; side < 2; side++) {
        uint8_t guard[CHUNK_BYTES];
        assert(block->guard_bytes <= sizeof guard);
        TRY(copy_now(fixture, guard, block->device + side * (block->guard_bytes + block->bytes),
                     block->guard_bytes));
        for (size_t i = 0; i < block->guard_bytes; i++)
            if (guard[i] != POISON)
                return FAIL(ATTND_DEVICE_ERROR, "a write fell %zu bytes %s a buffer of %zu bytes",
                            side ? i : block->guard_bytes - i, side ? "after" : "before",
                            block->bytes);
    }
    return ATTND_OK;
}

attnd_status_t fixture_clear(fixture_t *fixture) {
    attnd_status_t status = fixture_wait(fixture);
    for (struct fixture_block *block = fixture->blocks; block && status == ATTND_OK;
         block = block->next)
        if (block->device && block->guard_bytes)
            status = check_guards(fixture, block);
    free_blocks(fixture);
    attnd_plan_configure(fixture->plan, NULL);
    fixture->isolated = false;
    fixture->launch = (attnd_launch_t){.stream = fixture->launch.stream};
    return status;
}

static struct fixture_block *add_block(fixture_t *fixture) {
    struct fixture_block *block = mem_zalloc(1, sizeof *block);
    if (block) {
        block->next = fixture->blocks;
        fixture->blocks = block;
    }
    return block;
}

attnd_status_t fixture_array(fixture_t *fixture, void *items, size_t count, size_t item_bytes) {
    struct fixture_block *block = add_block(fixture);
    if (!block)
        return ATTND_OUT_OF_MEMORY;
    block->host = mem_zalloc(count ? count : 1, item_bytes);
    memcpy(items, (const void *)&block->host, sizeof block->host);
    return block->host ? ATTND_OK : ATTND_OUT_OF_MEMORY;
}

attnd_status_t fixture_indptr(fixture_t *fixture, const int32_t *lengths, int32_t count,
                              int32_t **indptr) {
    TRY(FIXTURE_ARRAY(fixture, *indptr, (size_t)count + 1));
    for (int32_t i = 0; i < count; i++)
        if (__builtin_add_overflow((*indptr)[i], lengths[i], &(*indptr)[i + 1]))
            return INVALID("the lengths add up to more than %d", INT32_MAX);
    return ATTND_OK;
}

static size_t buffer_bytes(const buffer_t *buffer) {
    return (size_t)buffer->count * dtype_size(buffer->dtype);
}

/* Holds the addresses beside a buffer. It is large, so that freeing it also unmaps it. */
static attnd_status_t add_spacer(fixture_t *fixture) {
    struct fixture_block *block = add_block(fixture);
    if (!block)
        return ATTND_OUT_OF_MEMORY;
    void *memory;
    TRY(attnd_malloc(fixture->device, SPACER_BYTES, &memory));
    block->device = memory;
    block->is_spacer = true;
    return ATTND_OK;
}

static void free_spacers(fixture_t *fixture) {
    for (struct fixture_block *block = fixture->blocks; block; block = block->next) {
        if (block->is_spacer && block->device) {
            attnd_free(fixture->device, block->device);
            block->device = NULL;
        }
    }
}

static attnd_status_t allocate(fixture_t *fixture, struct fixture_block *block, size_t bytes) {
    void *memory;
    if (fixture->isolated) {
        bytes = (size_t)round_up((int64_t)bytes, SPACER_BYTES);
        TRY(add_spacer(fixture));
    }
    TRY(attnd_malloc(fixture->device, bytes, &memory));
    block->device = memory;
    return fixture->isolated ? add_spacer(fixture) : ATTND_OK;
}

attnd_status_t buffer_poisoned(fixture_t *fixture, buffer_t *buffer, attnd_dtype_t dtype,
                               int64_t count) {
    *buffer = (buffer_t){.fixture = fixture, .dtype = dtype, .count = count};
    struct fixture_block *block = add_block(fixture);
    if (!block)
        return ATTND_OUT_OF_MEMORY;
    if (count < 0 || !dtype_tensor_bytes(dtype, &count, 1, &block->bytes))
        return INVALID("the case is too large to allocate");
    block->guard_bytes = fixture->guard_bytes;
    size_t total = (size_t)max64((int64_t)(block->bytes + 2 * block->guard_bytes), 1);
    TRY(allocate(fixture, block, total));
    buffer->data = block->device + block->guard_bytes;
    return device_memset(fixture->device, block->device, POISON, total, fixture->launch.stream);
}

attnd_status_t buffer_from(fixture_t *fixture, buffer_t *buffer, attnd_dtype_t dtype, int64_t count,
                           const void *values) {
    TRY(buffer_poisoned(fixture, buffer, dtype, count));
    return copy_now(fixture, buffer->data, values, buffer_bytes(buffer));
}

attnd_status_t buffer_random(fixture_t *fixture, buffer_t *buffer, attnd_dtype_t dtype,
                             int64_t count, float scale) {
    TRY(buffer_poisoned(fixture, buffer, dtype, count));
    buffer->seed = random_next(&fixture->rng);
    buffer->scale = scale;
    return device_fill_normal(fixture->device, buffer->data, dtype, count, buffer->seed, scale,
                              fixture->launch.stream);
}

attnd_status_t fixture_load_plan(fixture_t *fixture) {
    const attnd_plan_info_t *info = attnd_plan_info(fixture->plan);
    buffer_t table, workspace;
    TRY(buffer_from(fixture, &table, ATTND_UINT8, (int64_t)info->table_bytes, info->table));
    TRY(buffer_poisoned(fixture, &workspace, ATTND_UINT8, (int64_t)info->workspace_bytes));
    if (fixture->isolated)
        free_spacers(fixture);
    fixture->launch.table = table.data;
    fixture->launch.workspace = workspace.data;
    return ATTND_OK;
}

attnd_status_t buffer_poison(buffer_t *buffer, int64_t first, int64_t count) {
    assert(first >= 0 && count >= 0 && first + count <= buffer->count);
    size_t size = dtype_size(buffer->dtype);
    if (count == 0)
        return ATTND_OK;
    if (buffer->host)
        memset((char *)buffer->host + (size_t)first * size, POISON, (size_t)count * size);
    return device_memset(buffer->fixture->device, buffer_address(buffer, first), POISON,
                         (size_t)count * size, buffer->fixture->launch.stream);
}

attnd_status_t buffer_fetch(buffer_t *buffer) {
    if (!buffer->host)
        TRY(fixture_array(buffer->fixture, (void *)&buffer->host, buffer_bytes(buffer), 1));
    return copy_now(buffer->fixture, buffer->host, buffer->data, buffer_bytes(buffer));
}

attnd_status_t buffer_push(const buffer_t *buffer) {
    assert(buffer->host);
    return copy_now(buffer->fixture, buffer->data, buffer->host, buffer_bytes(buffer));
}

/* Puts up to CHUNK_BYTES of a buffer with no host copy into `chunk`. */
static void load_chunk(const buffer_t *buffer, int64_t first, int64_t count, void *chunk) {
    size_t bytes = (size_t)count * dtype_size(buffer->dtype);
    if (buffer->scale != 0) {
        for (int64_t i = 0; i < count; i++)
            dtype_store(buffer->dtype, chunk, i,
                        buffer->scale * random_normal_at(buffer->seed, first + i));
    } else if (copy_now(buffer->fixture, chunk, buffer_address(buffer, first), bytes) != ATTND_OK) {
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
