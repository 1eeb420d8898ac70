/* The routes of a cache's sequences. Each but the list waits behind earlier requests on
 * the same sequence. */
#include "api/routes/sequences.h"

#include "api/context.h"
#include "api/routes/routes.h"

enum { DEFAULT_LIMIT = 1000, MAX_LIMIT = 100000, BYTES_PER_LAYER = 32, OTHER_BYTES = 128 };

typedef struct {
    cache_t *cache;
    int64_t ids[2]; /* the path's, then a fork's target */
    int64_t length;
} change_t;

attnd_status_t route_list_sequences(exchange_t *x) {
    cache_t *cache;
    int64_t after = -1, limit = DEFAULT_LIMIT;
    TRY(exchange_find_cache(x, x->name, &cache));
    TRY(exchange_query_int(x, "after", -1, KV_MAX_ID, &after));
    TRY(exchange_query_int(x, "limit", 1, MAX_LIMIT, &limit));
    int64_t *ids = arena_alloc(&x->arena, (size_t)(limit + 1) * sizeof *ids);
    if (!ids)
        return ATTND_OUT_OF_MEMORY;
    int64_t count = (int64_t)kv_list(&cache->kv, after, (size_t)limit + 1, ids);
    json_begin_object(&x->text, NULL);
    json_put_ints(&x->text, "seq_ids", ids, (size_t)min64(count, limit));
    json_put_bool(&x->text, "has_more", count > limit);
    json_end_object(&x->text);
    return exchange_reply(x);
}

void json_put_sequence(text_t *text, const kv_t *kv, const sequence_t *sequence) {
    json_begin_object(text, NULL);
    json_put_int(text, "id", sequence->id);
    json_begin_array(text, "lengths");
    for (int32_t layer = 0; layer < kv->num_layers; layer++)
        json_put_int(text, NULL, sequence->layers[layer].length);
    json_end_array(text);
    json_begin_array(text, "steps");
    for (int32_t layer = 0; layer < kv->num_layers; layer++)
        json_put_int(text, NULL, sequence->layers[layer].step);
    json_end_array(text);
    json_put_int(text, "num_pages", sequence->num_pages);
    json_end_object(text);
}

static attnd_status_t describe(exchange_t *x, int64_t id) {
    const kv_t *kv = &((change_t *)x->state)->cache->kv;
    sequence_t *sequence;
    TRY(kv_find(kv, id, &sequence));
    json_put_sequence(&x->text, kv, sequence);
    return ATTND_OK;
}

/* The reply's room is taken now, so that nothing can fail once the sequence has changed. */
static attnd_status_t begin_change(exchange_t *x, change_t **result) {
    change_t *change = *result = x->state = arena_alloc(&x->arena, sizeof *change);
    if (!change)
        return ATTND_OUT_OF_MEMORY;
    *change = (change_t){.ids = {x->seq_id}, .length = -1};
    TRY(exchange_find_cache(x, x->name, &change->cache));
    text_reserve(&x->text, (size_t)change->cache->kv.num_layers * BYTES_PER_LAYER + OTHER_BYTES);
    return text_status(&x->text);
}

static attnd_status_t apply_get(exchange_t *x) {
    return describe(x, x->seq_id);
}

attnd_status_t route_get_sequence(exchange_t *x) {
    change_t *change;
    TRY(begin_change(x, &change));
    return exchange_apply(x, change->cache, change->ids, 1, false, apply_get, exchange_reply);
}

static attnd_status_t apply_delete(exchange_t *x) {
    const change_t *change = x->state;
    return kv_delete(&change->cache->kv, x->seq_id);
}

attnd_status_t route_delete_sequence(exchange_t *x) {
    change_t *change;
    TRY(begin_change(x, &change));
    return exchange_apply(x, change->cache, change->ids, 1, true, apply_delete,
                          exchange_reply_empty);
}

static attnd_status_t apply_truncate(exchange_t *x) {
    const change_t *change = x->state;
    TRY(kv_truncate(&change->cache->kv, x->seq_id, change->length));
    return describe(x, x->seq_id);
}

attnd_status_t route_truncate_sequence(exchange_t *x) {
    change_t *change;
    TRY(begin_change(x, &change));
    TRY(json_as_object(x->json, "the body", JSON_KEYS("length")));
    TRY(json_as_int(json_get(x->json, "length"), "length", 0, JSON_MAX_INT, &change->length));
    return exchange_apply(x, change->cache, change->ids, 1, true, apply_truncate, exchange_reply);
}

static attnd_status_t apply_fork(exchange_t *x) {
    const change_t *change = x->state;
    TRY(kv_fork(&change->cache->kv, x->seq_id, change->ids[1], change->length));
    return describe(x, change->ids[1]);
}

attnd_status_t route_fork_sequence(exchange_t *x) {
    change_t *change;
    TRY(begin_change(x, &change));
    TRY(json_as_object(x->json, "the body", JSON_KEYS("to", "length")));
    TRY(json_as_int(json_get(x->json, "to"), "to", 0, KV_MAX_ID, &change->ids[1]));
    if (json_get(x->json, "length"))
        TRY(json_as_int(json_get(x->json, "length"), "length", 0, JSON_MAX_INT, &change->length));
    size_t distinct = change->ids[0] == change->ids[1] ? 1 : 2;
    return exchange_apply(x, change->cache, change->ids, distinct, true, apply_fork,
                          exchange_reply);
}
