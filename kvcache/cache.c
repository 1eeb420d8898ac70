#include "kvcache/cache.h"

#include "core/alloc.h"

#include <stdio.h>
#include <string.h>

char *cache_page(const cache_t *cache, int32_t layer, int32_t page) {
    return cache->block.data + (size_t)(layer * cache->config.num_pages + page) * cache->page_bytes;
}

char *cache_row(const cache_t *cache, const sequence_t *sequence, int32_t layer, int part,
                int64_t row) {
    const cache_part_t *of = &cache->parts[part];
    return cache_page(cache, layer, sequence->pages[row / of->num_rows]) + of->offset +
           (size_t)(row % of->num_rows) * of->stride;
}

attnd_pool_t cache_pool(const cache_t *cache, int32_t layer, int part) {
    size_t element = dtype_size(cache->parts[part].type.dtype);
    return (attnd_pool_t){
        .data = cache_page(cache, layer, 0) + cache->parts[part].offset,
        .page_stride = (int64_t)(cache->page_bytes / element),
        .token_stride = (int64_t)(cache->parts[part].stride / element),
        .head_stride = cache->parts[part].type.dim,
    };
}

static void destroy(void *object) {
    cache_t *cache = object;
    if (cache->tiers)
        cache->destroy_tiers(cache->tiers);
    memory_free(cache->resource.memory, &cache->block);
    kv_destroy(&cache->kv);
    map_destroy(&cache->queues);
    mem_free(cache);
}

/* Parts start at multiples of 16 bytes, which FP8 heads of an odd multiple of 8 may not fill. */
static attnd_status_t lay_out_page(cache_t *cache) {
    const cache_kind_t *kind = cache->config.kind;
    size_t token_bytes = 0;
    part_type_t types[MAX_PARTS] = {0};
    TRY(kind->describe_parts(&cache->config, types));
    for (int i = 0; i < MAX_PARTS && types[i].dim; i++) {
        size_t row_bytes =
            (size_t)types[i].heads * (size_t)types[i].dim * dtype_size(types[i].dtype);
        size_t offset = kind->interleaves_parts ? token_bytes : cache->page_bytes;
        int32_t rows =
            types[i].rows_of_a_page ? types[i].rows_of_a_page : (int32_t)cache->config.page_size;
        cache->parts[cache->num_parts++] =
            (cache_part_t){types[i], rows, row_bytes, offset, .stride = row_bytes};
        token_bytes += row_bytes;
        cache->page_bytes += (size_t)round_up(rows * (int64_t)row_bytes, 16);
    }
    for (int i = 0; kind->interleaves_parts && i < cache->num_parts; i++)
        cache->parts[i].stride = token_bytes;
    return ATTND_OK;
}

static attnd_status_t allocate(cache_t *cache, kv_shared_t *shared) {
    const cache_config_t *config = &cache->config;
    TRY(lay_out_page(cache));
    size_t bytes;
    if (!checked_mul(cache->page_bytes, (size_t)(config->num_pages * config->num_layers), &bytes))
        bytes = SIZE_MAX;
    char what[NAME_MAX_LENGTH + 16];
    snprintf(what, sizeof what, "cache %s", cache->named.name);
    TRY(memory_alloc_pool(cache->resource.memory, what, bytes, &cache->block));
    cache->bytes = bytes;
    TRY(kv_init(&cache->kv, shared, (int32_t)config->num_pages, (int32_t)config->page_size,
                (int32_t)config->num_layers));
    cache->kv.has_checkpoints = config->kind->has_checkpoints;
    cache->kv.keep_tokens = (int32_t)config->keep_tokens;
    cache->kv.pool.keeps_published = config->prefix_cache;
    cache->kv.now_ns = now_ns();
    return config->prefix_cache ? kv_add_index(&cache->kv) : ATTND_OK;
}

attnd_status_t cache_create(memory_t *memory, kv_shared_t *shared, const char *name,
                            const cache_config_t *config, cache_t **result) {
    TRY(check_name("cache", name));
    TRY(cache_check_config(config));
    cache_t *cache = mem_zalloc(1, sizeof *cache);
    if (!cache)
        return ATTND_OUT_OF_MEMORY;
    resource_init(&cache->resource, memory, name, destroy);
    cache->config = *config;
    attnd_status_t status = allocate(cache, shared);
    if (status == ATTND_OK)
        *result = cache;
    else
        destroy(cache);
    return status;
}

/* ---- Rows in token order ---- */

/* Moves the rows of one page or, on a GPU that no frontend shares, adds them to one launch. */
static attnd_status_t move_in_page(const cache_t *cache, transfer_t *transfer,
                                   const cache_part_t *part, char *paged, char *packed,
                                   int32_t count, bool writes) {
    size_t bytes = part->row_bytes, stride = part->stride;
    if (transfer->ring && cache->num_mappings > 0)
        return writes ? device_copy_rows(paged, stride, packed, bytes, bytes, (size_t)count,
                                         transfer->stream)
                      : device_copy_rows(packed, bytes, paged, stride, bytes, (size_t)count,
                                         transfer->stream);
    for (int32_t i = 0; i < count; i++, paged += stride, packed += bytes)
        TRY(transfer_gather(transfer, writes ? paged : packed, writes ? packed : paged, bytes));
    return ATTND_OK;
}

/* On a GPU the rows are packed in the pinned ring on their way. */
static attnd_status_t move_rows(const cache_t *cache, transfer_t *transfer,
                                const cache_rows_t *rows, char *host, bool writes) {
    size_t row_bytes = cache->parts[rows->part].row_bytes;
    for (int32_t done = 0, count; done < rows->count;
         done += count, host += (size_t)count * row_bytes) {
        count = (int32_t)min64(rows->count - done, (int64_t)(TRANSFER_CHUNK_BYTES / row_bytes));
        char *packed = transfer->ring ? transfer->ring : host;
        if (writes && packed != host)
            memcpy(packed, host, (size_t)count * row_bytes);
        for (int32_t i = 0, in_page; i < count; i += in_page) {
            int64_t row = rows->first + done + i, num_rows = cache->parts[rows->part].num_rows;
            in_page = (int32_t)min64(count - i, num_rows - row % num_rows);
            TRY(move_in_page(cache, transfer, &cache->parts[rows->part],
                             cache_row(cache, rows->sequence, rows->layer, rows->part, row),
                             packed + (size_t)i * row_bytes, in_page, writes));
        }
        TRY(transfer_launch(transfer));
        TRY(transfer_finish(transfer));
        if (!writes && packed != host)
            memcpy(host, packed, (size_t)count * row_bytes);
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

attnd_status_t cache_copy_page(const cache_t *cache, transfer_t *transfer, int32_t page, char *host,
                               bool to_device) {
    size_t bytes = cache->page_bytes, stride = (size_t)cache->config.num_pages * bytes;
    size_t layers = (size_t)cache->config.num_layers;
    char *paged = cache_page(cache, 0, page);
    if (transfer->ring && stride <= INT32_MAX) /* the most that a strided copy takes */
        return to_device
                   ? device_copy_rows(paged, stride, host, bytes, bytes, layers, transfer->stream)
                   : device_copy_rows(host, bytes, paged, stride, bytes, layers, transfer->stream);
    for (size_t i = 0; i < layers; i++, paged += stride, host += bytes)
        TRY(attnd_copy(transfer->device, to_device ? paged : host, to_device ? host : paged, bytes,
                       transfer->stream));
    return ATTND_OK;
}
