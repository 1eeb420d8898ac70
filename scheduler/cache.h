/* A named KV cache: its books, its device memory and its sequences' queues. Hold and release it as
 * core/registry.h says.
 *
 * Memory is [layer][page]. An MLA page is [slot][512 + 64]; a GQA page is K's [slot][head][dim] and
 * then V's. */
#pragma once

#include "core/registry.h"
#include "kvcache/kv.h"
#include "tensors/memory.h"
#include "tensors/transfer.h"

typedef enum { CACHE_MLA, CACHE_GQA } cache_kind_t;

/* The two halves of a token's KV: ckv and kpe, or k and v. */
typedef enum { PART_K, PART_V, NUM_PARTS } cache_part_t;

typedef struct {
    cache_kind_t kind;
    attnd_dtype_t dtype;
    int64_t num_pages, page_size, num_layers;
    int64_t num_kv_heads, head_dim;         /* 0 for MLA */
    double ttl_s;                           /* 0 for never */
    float scales[NUM_PARTS][KV_MAX_LAYERS]; /* k_scale and v_scale by layer; 1 unless FP8 */
} cache_config_t;

typedef struct cache {
    named_t named;
    cache_config_t config;
    kv_t kv;
    size_t page_bytes; /* in one layer */
    block_t block;
    map_t queues; /* id -> the last turn_t that waits for that sequence */
    memory_t *memory;
    remains_t remains;
} cache_t;

/* Checks every field, and names the one at fault. */
attnd_status_t cache_check_config(const cache_config_t *config);
bool cache_same_config(const cache_config_t *a, const cache_config_t *b);

/* Not on the loop thread. Checks the name and the configuration. */
attnd_status_t cache_create(memory_t *memory, const char *name, const cache_config_t *config,
                            cache_t **cache);

/* ---- Any thread ---- */

/* A token's part is [heads][dim]. */
int32_t cache_heads(const cache_t *cache);
int32_t cache_dim(const cache_t *cache, cache_part_t part);
size_t cache_row_bytes(const cache_t *cache, cache_part_t part);

/* Device addresses. */
char *cache_page(const cache_t *cache, int32_t layer, int32_t page);
char *cache_row(const cache_t *cache, const sequence_t *sequence, int32_t layer, cache_part_t part,
                int32_t token);
attnd_pool_t cache_pool(const cache_t *cache, int32_t layer, cache_part_t part);

/* ---- Not on the loop thread ---- */

typedef struct {
    const sequence_t *sequence; /* a snapshot or a draft */
    int32_t layer;
    cache_part_t part;
    int32_t first, count; /* tokens */
} cache_rows_t;

/* Move rows between pages and packed host memory, in token order. */
attnd_status_t cache_read_rows(const cache_t *cache, transfer_t *transfer, const cache_rows_t *rows,
                               void *to);
attnd_status_t cache_write_rows(const cache_t *cache, transfer_t *transfer,
                                const cache_rows_t *rows, const void *from);
