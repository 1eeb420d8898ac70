#include "kvcache/kinds.h"

#include "core/util.h"
#include "kernels/common/check.h"
#include "kernels/delta/delta.h"
#include "kernels/index/index.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

enum { MAX_KV_HEADS = 1024 };

static attnd_status_t describe_mla(const cache_config_t *config, part_type_t *parts) {
    if (config->latent_dim != 256 && config->latent_dim != 512)
        return INVALID("latent_dim is %" PRId64 "; use 256 or 512", config->latent_dim);
    if (config->rope_dim != 0 && config->rope_dim != ATTND_MLA_ROPE_DIM)
        return INVALID("rope_dim is %" PRId64 "; use 64, or 0 for none", config->rope_dim);
    parts[PART_K] = (part_type_t){config->dtype, 1, .dim = (int32_t)config->latent_dim};
    parts[PART_V] = (part_type_t){config->dtype, 1, .dim = (int32_t)config->rope_dim};
    return ATTND_OK;
}

static attnd_status_t describe_gqa(const cache_config_t *config, part_type_t *parts) {
    TRY(check_range("num_kv_heads", config->num_kv_heads, 1, MAX_KV_HEADS));
    TRY(check_head_dim("head_dim", config->head_dim));
    TRY(check_head_dim("head_dim_v", config->head_dim_v));
    int32_t heads = (int32_t)config->num_kv_heads;
    parts[PART_K] =
        (part_type_t){config->dtype, heads, (int32_t)config->head_dim, .has_heads = true};
    parts[PART_V] =
        (part_type_t){config->dtype, heads, (int32_t)config->head_dim_v, .has_heads = true};
    return ATTND_OK;
}

static attnd_status_t describe_delta(const cache_config_t *config, part_type_t *parts) {
    TRY(delta_check_heads(config->num_k_heads, config->num_v_heads, config->head_dim_k,
                          config->head_dim_v));
    int32_t hk = (int32_t)config->num_k_heads, hv = (int32_t)config->num_v_heads;
    int32_t dk = (int32_t)config->head_dim_k, dv = (int32_t)config->head_dim_v;
    if (config->decay_dim != 1 && config->decay_dim != dk)
        return INVALID("decay_dim is %" PRId64 "; use 1 for a decay in each head, or %d for one in "
                       "each channel",
                       config->decay_dim, dk);
    if (config->page_size != ATTND_DELTA_PAGE_SIZE)
        return INVALID("page_size is %" PRId64 "; a cache of kind delta has %d", config->page_size,
                       ATTND_DELTA_PAGE_SIZE);
    const char *refused = config->prefix_cache  ? "prefix_cache"
                          : config->host_bytes  ? "host_bytes"
                          : config->disk_bytes  ? "disk_bytes"
                          : config->keep_tokens ? "keep_tokens"
                                                : NULL;
    if (refused)
        return INVALID("%s is set; a cache of kind delta keeps only a sequence's latest states",
                       refused);
    int32_t channels = 2 * hk * dk + hv * dv;
    parts[PART_STATE] = (part_type_t){ATTND_FP32, dk, dv, true, .rows_of_a_page = hv};
    parts[PART_CONV_STATE] =
        (part_type_t){config->dtype, 1, channels, .rows_of_a_page = DELTA_CONV_ROWS};
    parts[PART_LOG_QKV] = (part_type_t){config->dtype, 1, .dim = channels};
    parts[PART_LOG_K] = (part_type_t){ATTND_FP32, hk, dk, .has_heads = true};
    parts[PART_LOG_U] = (part_type_t){ATTND_FP32, hv, dv, .has_heads = true};
    parts[PART_LOG_G] =
        (part_type_t){ATTND_FP32, hv, (int32_t)config->decay_dim, .has_heads = true};
    return ATTND_OK;
}

static attnd_status_t describe_index(const cache_config_t *config, part_type_t *parts) {
    TRY(index_check_head_dim(config->head_dim));
    parts[PART_K] = (part_type_t){config->dtype, 1, (int32_t)config->head_dim, .has_heads = true};
    return ATTND_OK;
}

static int64_t usual_index_dim(const cache_config_t *config) {
    (void)config;
    return 128;
}

static int64_t usual_latent_dim(const cache_config_t *config) {
    (void)config;
    return ATTND_MLA_LATENT_DIM;
}

static int64_t usual_rope_dim(const cache_config_t *config) {
    (void)config;
    return ATTND_MLA_ROPE_DIM;
}

static int64_t same_as_keys(const cache_config_t *config) {
    return config->kind == CACHE_DELTA ? config->head_dim_k : config->head_dim;
}

static int64_t one_decay(const cache_config_t *config) {
    (void)config;
    return 1;
}

/* clang-format off */
#define FIELD(name) {#name, offsetof(cache_config_t, name), NULL}
#define OPTIONAL_FIELD(name, fallback) {#name, offsetof(cache_config_t, name), fallback}

const cache_kind_t cache_kinds[NUM_CACHE_KINDS] = {
    {"mla", DT_HALF | DT(FP8_E4M3),
     {OPTIONAL_FIELD(latent_dim, usual_latent_dim), OPTIONAL_FIELD(rope_dim, usual_rope_dim)},
     .num_scales = 1, .part_names = {"ckv", "kpe"}, .interleaves_parts = true,
     .describe_parts = describe_mla},
    {"gqa", DT_HALF | DT(FP8_E4M3),
     {FIELD(num_kv_heads), FIELD(head_dim), OPTIONAL_FIELD(head_dim_v, same_as_keys)},
     .num_scales = 2, .part_names = {"k", "v"}, .describe_parts = describe_gqa},
    {"delta", DT_HALF,
     {FIELD(num_k_heads), FIELD(num_v_heads), FIELD(head_dim_k),
      OPTIONAL_FIELD(head_dim_v, same_as_keys), OPTIONAL_FIELD(decay_dim, one_decay)},
     .part_names = {"state", "conv_state", "log_qkv", "log_k", "log_u", "log_g"},
     .has_checkpoints = true, .describe_parts = describe_delta},
    {"index", DT_HALF | DT(FP8_E4M3), {OPTIONAL_FIELD(head_dim, usual_index_dim)},
     .num_scales = 1, .part_names = {"k"}, .describe_parts = describe_index},
};
/* clang-format on */

const char *const cache_scale_names[KV_PARTS] = {"k_scale", "v_scale"};

const cache_kind_t *cache_kind_find(const char *name) {
    for (int i = 0; i < NUM_CACHE_KINDS; i++)
        if (strcasecmp(cache_kinds[i].name, name) == 0)
            return &cache_kinds[i];
    return NULL;
}

attnd_status_t cache_check_config(const cache_config_t *config) {
    TRY(check_dtype("datatype", config->dtype, config->kind->dtypes));
    TRY(config->kind->describe_parts(config, (part_type_t[MAX_PARTS]){0}));
    TRY(check_range("num_pages", config->num_pages, 1, INT32_MAX));
    TRY(check_page_size(config->page_size));
    TRY(check_range("num_layers", config->num_layers, 1, KV_MAX_LAYERS));
    TRY(check_range("keep_tokens", config->keep_tokens, 0, KV_MAX_LENGTH));
    if ((config->host_bytes || config->disk_bytes) && !config->prefix_cache)
        return INVALID(
            "host_bytes and disk_bytes hold published pages; set prefix_cache to true as well");
    if (!(config->ttl_s >= 0 && config->ttl_s <= 1e9))
        return INVALID("ttl_s is %g; use 0 for never, or up to 1e9 seconds", config->ttl_s);
    for (int part = 0; part < KV_PARTS; part++)
        for (int layer = 0; layer < config->num_layers; layer++) {
            const char *name = cache_scale_names[part];
            float scale = config->scales[part][layer];
            if (!isnormal(scale) || scale < 0)
                return INVALID("%s is %g; use a positive, finite number", name, scale);
            if (scale != 1 && config->dtype != ATTND_FP8_E4M3)
                return INVALID("%s is %g; only an FP8_E4M3 cache has scales", name, scale);
        }
    return ATTND_OK;
}

const char *cache_config_difference(const cache_config_t *a, const cache_config_t *b) {
    const struct {
        const char *name;
        bool is_same;
    } common[] = {
        {"kind", a->kind == b->kind},
        {"datatype", a->dtype == b->dtype},
        {"page_size", a->page_size == b->page_size},
        {"num_pages", a->num_pages == b->num_pages},
        {"num_layers", a->num_layers == b->num_layers},
        {"ttl_s", a->ttl_s == b->ttl_s},
        {"prefix_cache", a->prefix_cache == b->prefix_cache},
        {"host_bytes", a->host_bytes == b->host_bytes},
        {"disk_bytes", a->disk_bytes == b->disk_bytes},
        {"keep_tokens", a->keep_tokens == b->keep_tokens},
    };
    for (size_t i = 0; i < COUNT_OF(common); i++)
        if (!common[i].is_same)
            return common[i].name;
    for (const kind_field_t *field = a->kind->fields; field->name; field++)
        if (*config_field(a, field) != *config_field(b, field))
            return field->name;
    for (int part = 0; part < KV_PARTS; part++)
        for (int layer = 0; layer < a->num_layers; layer++)
            if (a->scales[part][layer] != b->scales[part][layer])
                return cache_scale_names[part];
    return NULL;
}
