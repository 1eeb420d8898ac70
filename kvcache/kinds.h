/* The kinds of cache, and a cache's configuration. Routes, files and workers learn all that differs
 * between kinds from the table, so a new kind is a new row. */
#pragma once

#include "core/dtype.h"
#include "kvcache/pages/kv.h"

/* A page has parts. Attention's are k and v, or ckv and kpe, and a delta cache has those of
 * attnd_delta_pages_t. */
enum { PART_K, PART_V, KV_PARTS };
enum { PART_STATE, PART_CONV_STATE, PART_LOG_QKV, PART_LOG_K, PART_LOG_U, PART_LOG_G, MAX_PARTS };
enum { MAX_KIND_FIELDS = 5, MAX_METADATA_BYTES = 4096 };

typedef struct cache_kind cache_kind_t;

typedef struct {
    const cache_kind_t *kind;
    attnd_dtype_t dtype;
    int64_t num_pages, page_size, num_layers;
    /* These two lines are 0 unless among the kind's fields. */
    int64_t num_kv_heads, head_dim, head_dim_v, latent_dim, rope_dim;
    int64_t num_k_heads, num_v_heads, head_dim_k, decay_dim;
    bool prefix_cache;
    int64_t host_bytes, disk_bytes, keep_tokens;
    double ttl_s;                          /* 0 for never */
    float scales[KV_PARTS][KV_MAX_LAYERS]; /* by layer; 1 unless FP8 */
    char metadata[MAX_METADATA_BYTES + 1]; /* the client's, such as its model's identity */
} cache_config_t;

/* A row of a part is [heads][dim]. */
typedef struct {
    attnd_dtype_t dtype;
    int32_t heads, dim;
    bool has_heads;         /* otherwise there is one, and shapes have no side for it */
    int32_t rows_of_a_page; /* 0 for one row for each token */
} part_type_t;

/* An int64_t of the configuration that only some kinds have. */
typedef struct {
    const char *name;
    size_t offset;
    /* Its default, given the fields before it; NULL if it is required. */
    int64_t (*fallback)(const cache_config_t *config);
} kind_field_t;

struct cache_kind {
    const char *name;
    uint32_t dtypes;
    kind_field_t fields[MAX_KIND_FIELDS + 1]; /* ends at the first with no name */
    int num_scales;                           /* the last also covers any later parts */
    const char *part_names[MAX_PARTS];
    /* A page is [slot][part] if set, and otherwise [part][slot]. */
    bool interleaves_parts;
    bool has_checkpoints; /* see kvcache/pages/checkpoints.h */
    /* Checks the kind's fields, and gives the type of each part. One of no size is absent. */
    attnd_status_t (*describe_parts)(const cache_config_t *config, part_type_t *parts);
};

enum { NUM_CACHE_KINDS = 4 };
extern const cache_kind_t cache_kinds[NUM_CACHE_KINDS];
#define CACHE_KIND_NAMES "\"mla\", \"gqa\", \"delta\" or \"index\""
#define CACHE_MLA (&cache_kinds[0])
#define CACHE_GQA (&cache_kinds[1])
#define CACHE_DELTA (&cache_kinds[2])
#define CACHE_INDEX (&cache_kinds[3])

extern const char *const cache_scale_names[KV_PARTS];

/* NULL if there is no such kind. */
const cache_kind_t *cache_kind_find(const char *name);

static inline int64_t *config_field(const cache_config_t *config, const kind_field_t *field) {
    return (int64_t *)((char *)config + field->offset);
}

/* Checks every field, and names the one at fault. */
attnd_status_t cache_check_config(const cache_config_t *config);

/* The name of the first field, other than `metadata`, that differs; NULL if none does. */
const char *cache_config_difference(const cache_config_t *a, const cache_config_t *b);
