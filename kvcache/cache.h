/* A named KV cache: its page table, its device memory and its sequences' queues. Hold and release
 * it as core/registry.h says. Its memory is [layer][page], and its kind lays out each page. */
#pragma once

#include "kvcache/kinds.h"
#include "kvcache/pages/prefix.h"
#include "tensors/memory.h"
#include "tensors/transfer.h"

typedef struct {
    part_type_t type;
    int32_t num_rows; /* in a page */
    size_t row_bytes;
    size_t offset, stride; /* in bytes: of the first row in a page, and between rows */
} cache_part_t;

typedef struct cache {
    RESOURCE_HEAD;
    cache_config_t config;
    kv_t kv;
    int num_parts;
    cache_part_t parts[MAX_PARTS]; /* an absent one is all zero */
    size_t page_bytes;             /* in one layer */
    size_t bytes;                  /* of all pages; the block may be larger */
    block_t block;
    atomic_int num_mappings; /* connections that have mapped the block */
    list_t arrival_order;    /* requests on their way to those queues; see api/request/request.h */
    struct cache_tiers *tiers; /* see storage/tiers.h; or NULL */
    void (*destroy_tiers)(struct cache_tiers *tiers);
    int64_t asked_tokens, hit_tokens[NUM_TIERS]; /* of matches with a target */
    int64_t num_expired;                         /* sequences */

    /* The scheduler's. */
    map_t queues;       /* id -> the last job that waits for that sequence */
    size_t num_joining; /* jobs that have yet to join all their queues */
} cache_t;

/* Not on the loop thread. Checks the name and the configuration. */
attnd_status_t cache_create(memory_t *memory, kv_shared_t *shared, const char *name,
                            const cache_config_t *config, cache_t **cache);

/* ---- Device addresses. Any thread. ---- */

char *cache_page(const cache_t *cache, int32_t layer, int32_t page);
/* Rows count on from page to page, so in most parts a row's number is its token's position. */
char *cache_row(const cache_t *cache, const sequence_t *sequence, int32_t layer, int part,
                int64_t row);
attnd_pool_t cache_pool(const cache_t *cache, int32_t layer, int part);

/* ---- Not on the loop thread ---- */

typedef struct {
    const sequence_t *sequence; /* a snapshot or a draft */
    int32_t layer;
    int part;
    int64_t first; /* as for cache_row */
    int32_t count;
} cache_rows_t;

/* Move rows between pages and packed host memory, in token order. */
attnd_status_t cache_read_rows(const cache_t *cache, transfer_t *transfer, const cache_rows_t *rows,
                               void *to);
attnd_status_t cache_write_rows(const cache_t *cache, transfer_t *transfer,
                                const cache_rows_t *rows, const void *from);

/* Starts copying one page, in all layers, from or to [layer][page_bytes] in pinned memory, with the
 * copy engines. */
attnd_status_t cache_copy_page(const cache_t *cache, transfer_t *transfer, int32_t page, char *host,
                               bool to_device);
