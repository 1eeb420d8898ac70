/* The routes of caches. */
#include "api/request/jobs.h"
#include "api/routes/routes.h"
#include "core/dtype.h"
#include "core/log.h"

#include <float.h>
#include <stdio.h>

/* ---- Describing ---- */

static void put_scales(text_t *text, const cache_config_t *config, int part) {
    const float *scales = config->scales[part];
    bool all_alike = true;
    for (int64_t layer = 1; layer < config->num_layers; layer++)
        all_alike &= scales[layer] == scales[0];
    if (all_alike) {
        json_put_float(text, cache_scale_names[part], scales[0]);
        return;
    }
    json_begin_array(text, cache_scale_names[part]);
    for (int64_t layer = 0; layer < config->num_layers; layer++)
        json_put_float(text, NULL, scales[layer]);
    json_end_array(text);
}

static void put_cache(text_t *text, const cache_t *cache) {
    const cache_config_t *config = &cache->config;
    json_begin_object(text, NULL);
    json_put_string(text, "name", cache->named.name);
    json_put_string(text, "kind", config->kind->name);
    json_put_string(text, "datatype", attnd_dtype_name(config->dtype));
    json_put_int(text, "num_pages", config->num_pages);
    json_put_int(text, "page_size", config->page_size);
    json_put_int(text, "num_layers", config->num_layers);
    json_put_double(text, "ttl_s", config->ttl_s);
    for (const kind_field_t *field = config->kind->fields; field->name; field++)
        json_put_int(text, field->name, *config_field(config, field));
    for (int part = 0; part < config->kind->num_scales; part++)
        put_scales(text, config, part);
    json_put_bool(text, "prefix_cache", config->prefix_cache);
    json_put_int(text, "host_bytes", config->host_bytes);
    json_put_int(text, "disk_bytes", config->disk_bytes);
    json_put_int(text, "keep_tokens", config->keep_tokens);
    json_put_string(text, "metadata", config->metadata);
    json_put_int(text, "byte_size", (int64_t)cache->bytes);
    json_put_int(text, "free_pages", pages_unheld(&cache->kv.pool));
    json_put_int(text, "cached_pages", pages_cached(&cache->kv.pool));
    json_put_int(text, "num_sequences", (int64_t)cache->kv.sequences.count);
    json_end_object(text);
}

attnd_status_t route_get_cache(request_t *r) {
    cache_t *cache;
    TRY(request_find_cache(r, r->name, &cache));
    put_cache(&r->text, cache);
    return request_reply(r);
}

attnd_status_t route_list_caches(request_t *r) {
    const registry_t *caches = &r->api->store->caches;
    json_begin_object(&r->text, NULL);
    json_begin_array(&r->text, "caches");
    for (size_t i = 0; i < caches->count; i++)
        put_cache(&r->text, caches->items[i]);
    json_end_array(&r->text);
    json_end_object(&r->text);
    return request_reply(r);
}

static attnd_status_t apply_delete(request_t *r) {
    cache_t *cache;
    TRY(request_find_cache(r, r->name, &cache));
    TRY(kv_may_change(&r->api->store->page_tables));
    registry_remove(&r->api->store->caches, r->name);
    tiers_abandon(cache);
    r->state = cache;
    log_info("deleted the cache %s", r->name);
    return ATTND_OK;
}

static attnd_status_t remove_files(request_t *r, transfer_t *transfer) {
    (void)transfer;
    return tiers_remove_files(&r->api->tiers, r->name);
}

static attnd_status_t after_delete(request_t *r) {
    const cache_t *cache = r->state;
    bool has_files = cache->config.disk_bytes && r->api->tiers.spill_dir;
    return has_files ? request_disk_task(r, remove_files, request_reply_empty)
                     : request_reply_empty(r);
}

attnd_status_t route_delete_cache(request_t *r) {
    return request_apply(r, NULL, NULL, 0, true, apply_delete, after_delete);
}

/* ---- Reading a configuration ---- */

static attnd_status_t read_count(const cJSON *body, const char *key, int64_t high, int64_t *count) {
    return json_as_int(json_get(body, key), key, 1, high, count);
}

static attnd_status_t read_scale(const cJSON *value, const char *name, float *scale) {
    double number;
    if (json_as_number(value, name, &number) != ATTND_OK || number < FLT_MIN || number > FLT_MAX)
        return json_refuse(value, name, "a positive number, or one for each layer");
    *scale = (float)number;
    return ATTND_OK;
}

static attnd_status_t read_scales(const cJSON *body, int part, cache_config_t *config) {
    const char *key = cache_scale_names[part];
    const cJSON *value = json_get(body, key);
    bool is_list = cJSON_IsArray(value);
    if (is_list && cJSON_GetArraySize(value) != config->num_layers)
        return INVALID("%s has %d entries; use one number, or one for each of the %d layers", key,
                       cJSON_GetArraySize(value), (int)config->num_layers);
    const cJSON *entry = is_list ? value->child : value;
    for (int64_t layer = 0; layer < KV_MAX_LAYERS; layer++) {
        config->scales[part][layer] = 1;
        if (!entry || layer >= config->num_layers)
            continue;
        TRY(read_scale(entry, key, &config->scales[part][layer]));
        entry = is_list ? entry->next : entry;
    }
    return ATTND_OK;
}

/* Refuses the keys that neither every cache nor one of these kinds has. */
static attnd_status_t check_keys(const cJSON *body, const char *what, const cache_kind_t *kinds,
                                 int num_kinds) {
    const char *keys[16 + NUM_CACHE_KINDS * (MAX_KIND_FIELDS + KV_PARTS)] = {
        "kind",     "datatype",     "num_pages",  "page_size",  "num_layers", "ttl_s",
        "metadata", "prefix_cache", "host_bytes", "disk_bytes", "keep_tokens"};
    const char **key = keys;
    while (*key)
        key++;
    for (const cache_kind_t *kind = kinds; kind < kinds + num_kinds; kind++) {
        for (const kind_field_t *field = kind->fields; field->name; field++)
            *key++ = field->name;
        for (int part = 0; part < kind->num_scales; part++)
            *key++ = cache_scale_names[part];
    }
    return json_as_object(body, what, keys);
}

static attnd_status_t read_kind(const cJSON *body, cache_config_t *config) {
    TRY(check_keys(body, "the body", cache_kinds, NUM_CACHE_KINDS));
    const cache_kind_t *kind = config->kind = cache_kind_find(json_text(json_get(body, "kind")));
    if (!kind)
        return json_refuse(json_get(body, "kind"), "kind", CACHE_KIND_NAMES);
    char what[64];
    snprintf(what, sizeof what, "a cache of kind %s", kind->name);
    TRY(check_keys(body, what, kind, 1));
    for (const kind_field_t *field = kind->fields; field->name; field++) {
        const cJSON *value = json_get(body, field->name);
        if (value || !field->fallback)
            TRY(json_as_int(value, field->name, 0, INT32_MAX, config_field(config, field)));
        else
            *config_field(config, field) = field->fallback(config);
    }
    return ATTND_OK;
}

static attnd_status_t read_metadata(const cJSON *value, cache_config_t *config) {
    const char *metadata;
    TRY(json_as_string(value, "metadata", &metadata));
    if (strlen(metadata) > MAX_METADATA_BYTES)
        return INVALID("metadata has %zu bytes; use at most %d", strlen(metadata),
                       MAX_METADATA_BYTES);
    memcpy(config->metadata, metadata, strlen(metadata) + 1);
    return ATTND_OK;
}

static attnd_status_t read_optional(const cJSON *body, const char *key, int64_t *value) {
    return json_get(body, key) ? json_as_int(json_get(body, key), key, 0, JSON_MAX_INT, value)
                               : ATTND_OK;
}

static attnd_status_t read_config(const cJSON *body, cache_config_t *config) {
    TRY(read_kind(body, config));
    config->dtype = dtype_parse(json_text(json_get(body, "datatype")));
    if (config->dtype == ATTND_NO_DTYPE)
        return json_refuse(json_get(body, "datatype"), "datatype",
                           dtype_in(ATTND_FP8_E4M3, config->kind->dtypes) ? "FP16, BF16 or FP8_E4M3"
                                                                          : "FP16 or BF16");
    TRY(read_count(body, "num_pages", INT32_MAX, &config->num_pages));
    TRY(read_count(body, "page_size", ATTND_MAX_PAGE_SIZE, &config->page_size));
    config->num_layers = 1;
    if (json_get(body, "num_layers"))
        TRY(read_count(body, "num_layers", KV_MAX_LAYERS, &config->num_layers));
    if (json_get(body, "ttl_s"))
        TRY(json_as_number(json_get(body, "ttl_s"), "ttl_s", &config->ttl_s));
    for (int part = 0; part < KV_PARTS; part++)
        TRY(read_scales(body, part, config));
    if (json_get(body, "metadata"))
        TRY(read_metadata(json_get(body, "metadata"), config));
    if (json_get(body, "prefix_cache"))
        TRY(json_as_bool(json_get(body, "prefix_cache"), "prefix_cache", &config->prefix_cache));
    TRY(read_optional(body, "host_bytes", &config->host_bytes));
    TRY(read_optional(body, "disk_bytes", &config->disk_bytes));
    TRY(read_optional(body, "keep_tokens", &config->keep_tokens));
    return cache_check_config(config);
}

/* ---- Creating ---- */

typedef struct {
    cache_config_t config;
    cache_t *cache;
    bool is_registered;
    attnd_status_t status;
    char message[ERROR_MESSAGE_BYTES];
} creation_t;

static void release_creation(void *creation) {
    named_release(((creation_t *)creation)->cache);
}

static attnd_status_t describe_existing(request_t *r, cache_t *existing) {
    const creation_t *creation = r->state;
    const char *field = cache_config_difference(&existing->config, &creation->config);
    if (field)
        return FAIL(ATTND_CONFLICT,
                    "the cache \"%s\" exists with other settings: its %s differs, as GET shows; "
                    "delete it first, or choose another name",
                    r->name, field);
    /* A cache with no metadata takes the first that it is given, unless its disk may hold
     * pages of an unknown model. */
    char *own = existing->config.metadata;
    const char *given = creation->config.metadata;
    if (*own && *given && strcmp(own, given) != 0)
        return FAIL(ATTND_CONFLICT,
                    "the cache \"%s\" exists with other metadata, which GET shows, and may hold "
                    "another model's KV; delete it first, or choose another name",
                    r->name);
    if (!*own && *given && !existing->config.disk_bytes) {
        TRY(kv_may_change(&r->api->store->page_tables));
        memcpy(own, given, strlen(given) + 1);
    }
    put_cache(&r->text, existing);
    return ATTND_OK;
}

/* Frontends that start together all create the same cache, and there may be room for only one. So
 * a failure is kept, and counts only if nobody else has succeeded by then. */
static attnd_status_t allocate(request_t *r, transfer_t *transfer) {
    (void)transfer;
    creation_t *creation = r->state;
    creation->status = cache_create(r->api->store->memory, &r->api->store->page_tables, r->name,
                                    &creation->config, &creation->cache);
    if (creation->status == ATTND_OK)
        creation->status = tiers_attach(&r->api->tiers, creation->cache);
    if (creation->status != ATTND_OK)
        snprintf(creation->message, sizeof creation->message, "%s", attnd_last_error());
    return ATTND_OK;
}

static attnd_status_t register_cache(request_t *r) {
    creation_t *creation = r->state;
    registry_t *caches = &r->api->store->caches;
    cache_t *existing = registry_find(caches, r->name);
    if (existing)
        return describe_existing(r, existing);
    if (creation->status != ATTND_OK)
        return FAIL(creation->status, "%s", creation->message);
    TRY(kv_may_change(&r->api->store->page_tables));
    put_cache(&r->text, creation->cache);
    TRY(text_status(&r->text));
    TRY(registry_put(caches, creation->cache));
    creation->is_registered = true;
    log_info("created the cache %s, of %zu bytes", r->name, creation->cache->bytes);
    return ATTND_OK;
}

static attnd_status_t load_disk(request_t *r, transfer_t *transfer) {
    (void)transfer;
    tiers_load_disk(((creation_t *)r->state)->cache);
    return ATTND_OK;
}

static attnd_status_t use_disk(request_t *r) {
    tiers_use_disk(((creation_t *)r->state)->cache);
    return request_reply(r);
}

/* The files have the cache's name, so only the cache that was registered may open them. */
static attnd_status_t after_registration(request_t *r) {
    const creation_t *creation = r->state;
    bool opens_files = creation->is_registered && creation->config.disk_bytes;
    return opens_files ? request_disk_task(r, load_disk, use_disk) : request_reply(r);
}

static attnd_status_t queue_registration(request_t *r) {
    return request_apply(r, NULL, NULL, 0, true, register_cache, after_registration);
}

attnd_status_t route_create_cache(request_t *r) {
    creation_t *creation = r->state = arena_zalloc(&r->arena, 1, sizeof *creation);
    if (!creation)
        return ATTND_OUT_OF_MEMORY;
    TRY(read_config(r->json, &creation->config));
    if (registry_find(&r->api->store->caches, r->name))
        return queue_registration(r);
    TRY(request_defer(r, release_creation, creation));
    return request_task(r, allocate, queue_registration);
}
