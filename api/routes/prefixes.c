/* The routes that publish a sequence's pages and match a prompt; docs/prefixes.md has the rules. */
#include "api/request/jobs.h"
#include "api/routes/routes.h"
#include "kvcache/keys.h"
#include "kvcache/pages/lifecycle.h"

#include <inttypes.h>

enum { MAX_PAGES = 1 << 20, REPLY_BYTES = 64 };

typedef struct {
    cache_t *cache;
    const cJSON *tokens, *names; /* one of the two */
    int32_t first;               /* the page at which the list begins */
    page_key_t before;           /* the key that the list continues */
    page_key_t *keys;            /* NULL until they are hashed */
    int32_t num_keys;
    int64_t epoch, to;
    int32_t length;
    fetch_t fetch;
} lookup_t;

/* ---- From a body to keys. Any thread. ---- */

static attnd_status_t read_tokens(arena_t *arena, const cJSON *value, int32_t **tokens,
                                  size_t *count) {
    if (!cJSON_IsArray(value)) {
        const char *wanted = "a list of whole numbers, or base64 of little-endian INT32";
        size_t bytes;
        TRY(json_as_base64(arena, value, "tokens", wanted, (void **)tokens, &bytes));
        *count = bytes / sizeof **tokens;
        return bytes % sizeof **tokens ? json_refuse(value, "tokens", wanted) : ATTND_OK;
    }
    if (!(*tokens = arena_alloc(arena, ((size_t)cJSON_GetArraySize(value) + 1) * sizeof **tokens)))
        return ATTND_OUT_OF_MEMORY;
    const cJSON *item;
    *count = 0;
    cJSON_ArrayForEach(item, value) {
        int64_t token;
        TRY(json_as_int(item, "tokens", INT32_MIN, INT32_MAX, &token));
        (*tokens)[(*count)++] = (int32_t)token;
    }
    return ATTND_OK;
}

static attnd_status_t hash(request_t *r) {
    lookup_t *lookup = r->state;
    int32_t page_size = lookup->cache->kv.page_size, *tokens = NULL;
    size_t count = 0;
    if (lookup->tokens) {
        TRY(read_tokens(&r->arena, lookup->tokens, &tokens, &count));
        count /= (size_t)page_size;
    } else {
        TRY(json_as_array(lookup->names, "keys"));
        count = (size_t)cJSON_GetArraySize(lookup->names);
    }
    int64_t most = min64(MAX_PAGES, KV_MAX_LENGTH / page_size);
    if (count > (size_t)most)
        return FAIL(ATTND_TOO_LARGE, "the list covers %zu pages; use at most %" PRId64, count,
                    most);
    page_key_t *keys = arena_alloc(&r->arena, (count + 1) * sizeof *keys);
    if (!keys)
        return ATTND_OUT_OF_MEMORY;
    const cJSON *item = tokens ? NULL : lookup->names->child;
    for (size_t i = 0; i < count; i++) {
        const page_key_t *before = i ? &keys[i - 1] : &lookup->before;
        const char *name;
        if (tokens) {
            keys[i] = key_of_tokens(before, tokens + i * (size_t)page_size, page_size);
        } else {
            TRY(json_as_string(item, "keys", &name));
            keys[i] = key_of_name(before, name);
            item = item->next;
        }
    }
    lookup->keys = keys;
    lookup->num_keys = (int32_t)count;
    return ATTND_OK;
}

static attnd_status_t begin(request_t *r, const char *const *fields) {
    lookup_t *lookup = r->state = arena_zalloc(&r->arena, 1, sizeof *lookup);
    if (!lookup)
        return ATTND_OUT_OF_MEMORY;
    TRY(request_find_cache(r, r->name, &lookup->cache));
    TRY(json_as_object(r->json, "the body", fields));
    lookup->tokens = json_get(r->json, "tokens");
    lookup->names = json_get(r->json, "keys");
    if (!lookup->tokens == !lookup->names)
        return INVALID("give either tokens, or keys with a string for each page");
    const char *salt = "";
    if (json_get(r->json, "salt"))
        TRY(json_as_string(json_get(r->json, "salt"), "salt", &salt));
    lookup->before = key_of_salt(salt);
    text_reserve(&r->text, REPLY_BYTES); /* so that nothing can fail after the change */
    return text_status(&r->text);
}

static attnd_status_t reply(request_t *r) {
    json_begin_object(&r->text, NULL);
    json_put_int(&r->text, "length", ((lookup_t *)r->state)->length);
    json_end_object(&r->text);
    return request_reply(r);
}

/* ---- Publishing ---- */

static attnd_status_t apply_publish(request_t *r) {
    lookup_t *lookup = r->state;
    page_key_t before = lookup->before;
    if (lookup->first)
        TRY(prefix_key_before(&lookup->cache->kv, r->seq_id, lookup->first, &before));
    if (lookup->keys && memcmp(&before, &lookup->before, sizeof before) != 0)
        return FAIL(ATTND_CONFLICT,
                    "sequence %" PRId64
                    " changed before start while the list was hashed; publish again",
                    r->seq_id);
    lookup->before = before;
    if (!lookup->keys)
        TRY(hash(r));
    prefix_t prefix = tiers_prefix(lookup->cache, lookup->keys, lookup->num_keys);
    return prefix_publish(&prefix, r->seq_id, lookup->epoch, lookup->first, &lookup->length);
}

static attnd_status_t after_publish(request_t *r) {
    tiers_write_behind(((lookup_t *)r->state)->cache);
    return reply(r);
}

static attnd_status_t queue_publish(request_t *r) {
    const lookup_t *lookup = r->state;
    return request_apply(r, lookup->cache, &r->seq_id, 1, true, apply_publish, after_publish);
}

attnd_status_t route_publish_sequence(request_t *r) {
    TRY(begin(r, JSON_KEYS("tokens", "keys", "salt", "start", "epoch")));
    lookup_t *lookup = r->state;
    int64_t start = 0, page_size = lookup->cache->kv.page_size;
    if (json_get(r->json, "start"))
        TRY(json_as_int(json_get(r->json, "start"), "start", 0, KV_MAX_LENGTH, &start));
    if (start % page_size)
        return INVALID("start is %" PRId64 "; use a multiple of the page size, %" PRId64, start,
                       page_size);
    if (json_get(r->json, "epoch"))
        TRY(json_as_int(json_get(r->json, "epoch"), "epoch", 0, KV_MAX_ID, &lookup->epoch));
    lookup->first = (int32_t)(start / page_size);
    if (r->body_bytes <= MAX_JSON_ON_LOOP_BYTES)
        return queue_publish(r);
    if (lookup->first)
        TRY(prefix_key_before(&lookup->cache->kv, r->seq_id, lookup->first, &lookup->before));
    return request_offload(r, hash, queue_publish);
}

/* ---- Matching: find, draft, copy from the disk, copy from the host, install ---- */

static void release_fetch(void *state) {
    fetch_t *fetch = &((lookup_t *)state)->fetch;
    if (fetch->draft) {
        tiers_end_fetch(fetch);
        kv_discard(&fetch->cache->kv, fetch->draft);
    }
}

static attnd_status_t check_target(const lookup_t *lookup) {
    if (map_get(&lookup->cache->kv.sequences, lookup->to))
        return FAIL(ATTND_ALREADY_EXISTS,
                    "to is %" PRId64 ", a sequence that exists; delete it or choose another id",
                    lookup->to);
    return ATTND_OK;
}

static bool has_source(const fetch_t *fetch, tier_t tier) {
    for (int32_t i = fetch->range.first; i < fetch->num_good; i++)
        if (fetch->sources[i - fetch->range.first].tier == tier)
            return true;
    return false;
}

static attnd_status_t install(request_t *r) {
    lookup_t *lookup = r->state;
    fetch_t *fetch = &lookup->fetch;
    cache_t *cache = lookup->cache;
    TRY(check_target(lookup));
    prefix_arrived(&fetch->prefix, fetch->draft, fetch->num_good);
    lookup->length = fetch->draft->layers[0].length;
    if (lookup->length == 0)
        return ATTND_OK;
    TRY(kv_install(&cache->kv, fetch->draft, lookup->to, -1));
    for (int32_t i = 0; i < fetch->num_good; i++)
        cache->hit_tokens[fetch->sources[max64(i - fetch->range.first, 0)].tier] +=
            cache->kv.page_size;
    tiers_end_fetch(fetch);
    fetch->draft = NULL;
    return ATTND_OK;
}

static attnd_status_t apply_match(request_t *r) {
    lookup_t *lookup = r->state;
    fetch_t *fetch = &lookup->fetch;
    cache_t *cache = lookup->cache;
    if (lookup->to >= 0)
        TRY(check_target(lookup));
    *fetch = (fetch_t){cache, .prefix = tiers_prefix(cache, lookup->keys, lookup->num_keys)};
    fetch->range = prefix_match(&fetch->prefix);
    fetch->num_good = fetch->range.end;
    lookup->length = fetch->range.end * cache->kv.page_size;
    if (lookup->to < 0)
        return ATTND_OK;
    if (lookup->length > 0) {
        if (!(fetch->sources =
                  arena_zalloc(&r->arena, (size_t)(fetch->range.end - fetch->range.first),
                               sizeof *fetch->sources)))
            return ATTND_OUT_OF_MEMORY;
        TRY(prefix_draft(&fetch->prefix, fetch->range, fetch->sources, &fetch->draft));
    }
    cache->asked_tokens += (int64_t)lookup->num_keys * cache->kv.page_size;
    bool is_on_device = !has_source(fetch, TIER_HOST) && !has_source(fetch, TIER_DISK);
    return fetch->draft && is_on_device ? install(r) : ATTND_OK;
}

static attnd_status_t copy_slice(request_t *r, transfer_t *transfer) {
    fetch_t *fetch = &((lookup_t *)r->state)->fetch;
    TRY(tiers_fetch(fetch, r->job.waits_for_disk ? TIER_DISK : TIER_HOST, transfer));
    r->job.is_paused = fetch->next < fetch->num_good;
    return ATTND_OK;
}

static attnd_status_t queue_install(request_t *r) {
    const lookup_t *lookup = r->state;
    return request_apply(r, lookup->cache, &lookup->to, 1, true, install, reply);
}

static attnd_status_t fetch_from_host(request_t *r) {
    fetch_t *fetch = &((lookup_t *)r->state)->fetch;
    fetch->next = fetch->range.first;
    return has_source(fetch, TIER_HOST) ? request_task(r, copy_slice, queue_install)
                                        : queue_install(r);
}

static attnd_status_t fetch_from_disk(request_t *r) {
    fetch_t *fetch = &((lookup_t *)r->state)->fetch;
    if (!fetch->draft)
        return reply(r);
    fetch->next = fetch->range.first;
    return has_source(fetch, TIER_DISK) ? request_disk_task(r, copy_slice, fetch_from_host)
                                        : fetch_from_host(r);
}

static attnd_status_t queue_match(request_t *r) {
    const lookup_t *lookup = r->state;
    return request_apply(r, lookup->cache, &lookup->to, lookup->to >= 0, lookup->to >= 0,
                         apply_match, fetch_from_disk);
}

attnd_status_t route_match_prefix(request_t *r) {
    TRY(begin(r, JSON_KEYS("tokens", "keys", "salt", "to")));
    lookup_t *lookup = r->state;
    lookup->to = -1;
    if (json_get(r->json, "to"))
        TRY(json_as_int(json_get(r->json, "to"), "to", 0, KV_MAX_ID, &lookup->to));
    TRY(request_defer(r, release_fetch, lookup));
    if (r->body_bytes > MAX_JSON_ON_LOOP_BYTES)
        return request_offload(r, hash, queue_match);
    TRY(hash(r));
    return queue_match(r);
}
