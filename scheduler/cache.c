#include "scheduler/cache.h"

#include "core/alloc.h"
#include "kernels/common/check.h"

#include <assert.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

enum { MAX_KV_HEADS = 1024 };

static attnd_status_t check_heads(const cache_config_t *config) {
    if (config->kind == CACHE_MLA)
        return check_dtype("datatype", config->dtype, DT_HALF);
    TRY(check_dtype("datatype", config->dtype, DT_HALF | DT(FP8_E4M3)));
    TRY(check_range("num_kv_heads", config->num_kv_heads, 1, MAX_KV_HEADS));
    static const int64_t dims[] = {32, 64, 80, 96, 128, 256};
    for (size_t i = 0; i < COUNT_OF(dims); i++)
        if (config->head_dim == dims[i])
            return ATTND_OK;
    return INVALID("head_dim is %" PRId64 "; use 32, 64, 80, 96, 128 or 256", config->head_dim);
}

attnd_status_t cache_check_config(const cache_config_t *config) {
    TRY(check_heads(config));
    TRY(check_range("num_pages", config->num_pages, 1, INT32_MAX));
    TRY(check_page_size(config->page_size));
    TRY(check_range("num_layers", config->num_layers, 1, KV_MAX_LAYERS));
    if (!(config->ttl_s >= 0 && config->ttl_s <= 1e9))
        return INVALID("ttl_s is %g; use 0 for never, or up to 1e9 seconds", config->ttl_s);
    for (int part = 0; part < NUM_PARTS; part++)
        for (int layer = 0; layer < config->num_layers; layer++) {
            const char *name = part == PART_K ? "k_scale" : "v_scale";
            float scale = config->scales[part][layer];
            if (!isnormal(scale) || scale < 0)
                return INVALID("%s is %g; use a positive, finite number", name, scale);
            if (scale != 1 && config->dtype != ATTND_FP8_E4M3)
                return INVALID("%s is %g; only an FP8_E4M3 cache has scales", name, scale);
        }
    return ATTND_OK;
}

bool cache_same_config(const cache_config_t *a, const cache_config_t *b) {
    bool same = a->kind == b->kind && a->dtype == b->dtype && a->num_pages == b->num_pages &&
                a->page_size == b->page_size && a->num_layers == b->num_layers &&
                a->num_kv_heads == b->num_kv_heads && a->head_dim == b->head_dim &&
                a->ttl_s == b->ttl_s;
    for (int layer = 0; same && layer < a->num_layers; layer++)
        same = a->scales[PART_K][layer] == b->scales[PART_K][layer] &&
               a->scales[PART_V][layer] == b->scales[PART_V][layer];
    return same;
}

int32_t cache_heads(const cache_t *cache) {
    return cache->config.kind == CACHE_MLA ? 1 : (int32_t)cache->config.num_kv_heads;
}

int32_t cache_dim(const cache_t *cache, cache_part_t part) {
    if (cache->config.kind == CACHE_GQA)
        return (int32_t)cache->config.head_dim;
    return part == PART_K ? ATTND_MLA_LATENT_DIM : ATTND_MLA_ROPE_DIM;
}

size_t cache_row_bytes(const cache_t *cache, cache_part_t part) {
    return (size_t)cache_heads(cache) * (size_t)cache_dim(cache, part) *
           dtype_size(cache->config.dtype);
}

char *cache_page(const cache_t *cache, int32_t layer, int32_t page) {
    return cache->block.data + (size_t)(layer * cache->config.num_pages + page) * cache->page_bytes;
}

/* Where a part's first row stands in a page, and how far apart its rows are. */
static size_t part_offset(const cache_t *cache, cache_part_t part) {
    if (part == PART_K)
        return 0;
    return cache->config.kind == CACHE_MLA ? cache_row_bytes(cache, PART_K) : cache->page_bytes / 2;
}

static size_t row_stride(const cache_t *cache) {
    return cache->config.kind == CACHE_MLA ? cache->page_bytes / (size_t)cache->config.page_size
                                           : cache_row_bytes(cache, PART_K);
}

char *cache_row(const cache_t *cache, const sequence_t *sequence, int32_t layer, cache_part_t part,
                int32_t token) {
    int32_t page_size = (int32_t)cache->config.page_size;
    return cache_page(cache, layer, sequence->pages[token / page_size]) + part_offset(cache, part) +
           (size_t)(token % page_size) * row_stride(cache);
}

attnd_pool_t cache_pool(const cache_t *cache, int32_t layer, cache_part_t part) {
    size_t element = dtype_size(cache->config.dtype);
    return (attnd_pool_t){
        .data = cache_page(cache, layer, 0) + part_offset(cache, part),
        .page_stride = (int64_t)(cache->page_bytes / element),
        .token_stride = (int64_t)(row_stride(cache) / element),
        .head_stride = cache_dim(cache, part),
    };
}

static void destroy(remains_t *remains) {
    cache_t *cache = CONTAINER_OF(remains, cache_t, remains);
    memory_free(cache->memory, &cache->block);
    kv_destroy(&cache->kv);
    map_destroy(&cache->queues);
    mem_free(cache);
}

static void retire(named_t *named) {
    cache_t *cache = (cache_t *)named;
    memory_retire(cache->memory, &cache->remains, destroy);
}

static attnd_status_t allocate(cache_t *cache) {
    const cache_config_t *config = &cache->config;
    cache->page_bytes = (size_t)config->page_size *
                        (cache_row_bytes(cache, PART_K) + cache_row_bytes(cache, PART_V));
    size_t bytes;
    if (!checked_mul(cache->page_bytes, (size_t)(config->num_pages * config->num_layers), &bytes))
        bytes = SIZE_MAX;
    char what[NAME_MAX_LENGTH + 16];
    snprintf(what, sizeof what, "cache %s", cache->named.name);
    TRY(memory_alloc(cache->memory, what, bytes, &cache->block));
    TRY(kv_init(&cache->kv, (int32_t)config->num_pages, (int32_t)config->page_size,
                (int32_t)config->num_layers));
    cache->kv.now_ns = now_ns();
    return ATTND_OK;
}

attnd_status_t cache_create(memory_t *memory, const char *name, const cache_config_t *config,
                            cache_t **result) {
    TRY(check_name("cache", name));
    TRY(cache_check_config(config));
    cache_t *cache = mem_zalloc(1, sizeof *cache);
    if (!cache)
        return ATTND_OUT_OF_MEMORY;
    named_init(&cache->named, name, retire);
    cache->config = *config;
    cache->memory = memory;
    attnd_status_t status = allocate(cache);
    if (status == ATTND_OK)
        *result = cache;
    else
        destroy(&cache->remains);
    return status;
}

/* ---- Rows in token order ---- */

/* Moves up to a ring's half of rows with one launch, whose spans stand in the other half. */
static attnd_status_t move_some_rows(const cache_t *cache, transfer_t *transfer,
                                     const cache_rows_t *rows, char *host, bool writes) {
    size_t row_bytes = cache_row_bytes(cache, rows->part), bytes = (size_t)rows->count * row_bytes;
    span_t *spans = (span_t *)(transfer->ring + TRANSFER_PIECE_BYTES);
    for (int32_t i = 0; i < rows->count; i++) {
        char *paged = cache_row(cache, rows->sequence, rows->layer, rows->part, rows->first + i);
        char *packed = transfer->ring + (size_t)i * row_bytes;
        spans[i] = writes ? (span_t){paged, packed, row_bytes} : (span_t){packed, paged, row_bytes};
    }
    if (writes)
        memcpy(transfer->ring, host, bytes);
    TRY(device_copy_spans(transfer->device, spans, (size_t)rows->count, row_bytes,
                          transfer->stream));
    TRY(transfer_wait(transfer));
    if (!writes)
        memcpy(host, transfer->ring, bytes);
    return ATTND_OK;
}

static attnd_status_t move_rows(const cache_t *cache, transfer_t *transfer,
                                const cache_rows_t *rows, char *host, bool writes) {
    size_t row_bytes = cache_row_bytes(cache, rows->part);
    static_assert(sizeof(span_t) <= 32, "a span is no larger than the smallest row");
    int64_t most = transfer->ring ? (int64_t)(TRANSFER_PIECE_BYTES / row_bytes) : 1;
    cache_rows_t some = *rows;
    for (int32_t done = 0; done < rows->count; done += some.count) {
        some.first = rows->first + done;
        some.count = (int32_t)min64(rows->count - done, most);
        char *packed = host + (size_t)done * row_bytes;
        char *paged = cache_row(cache, rows->sequence, rows->layer, rows->part, some.first);
        if (transfer->ring)
            TRY(move_some_rows(cache, transfer, &some, packed, writes));
        else if (writes)
            memcpy(paged, packed, row_bytes);
        else
            memcpy(packed, paged, row_bytes);
    }
    return ATTND_OK;
}

attnd_status_t cache_read_rows(const cache_t *cache, transfer_t *transfer, const cache_rows_t *rows,
                               void *to) {
    return move_rows(cache, transfer, rows, to, false);
}

attnd_status_t cache_write_rows(const cache_t *cache, transfer_t *transfer,
                                const cache_rows_t *rows, const void *from) {
    return move_rows(cache, transfer, rows, (char *)from, true);
}
