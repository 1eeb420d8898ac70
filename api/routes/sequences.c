/* The routes of a cache's sequences. Each but the list waits behind earlier requests on
 * the same sequence. */
#include "api/routes/sequences.h"

#include "api/request/jobs.h"
#include "api/routes/routes.h"
#include "kvcache/pages/checkpoints.h"
#include "kvcache/pages/lifecycle.h"

enum { DEFAULT_LIMIT = 1000, MAX_LIMIT = 100000, BYTES_PER_LAYER = 32, OTHER_BYTES = 192 };

typedef struct {
    cache_t *cache;
    int64_t ids[2]; /* the path's, then a fork's target */
    int64_t length, epoch;
} change_t;

attnd_status_t route_list_sequences(request_t *r) {
    cache_t *cache;
    int64_t after = -1, limit = DEFAULT_LIMIT;
    TRY(request_find_cache(r, r->name, &cache));
    TRY(request_query_int(r, "after", -1, KV_MAX_ID, &after));
    TRY(request_query_int(r, "limit", 1, MAX_LIMIT, &limit));
    json_begin_object(&r->text, NULL);
    json_begin_array(&r->text, "seq_ids");
    const sequence_t *sequence = kv_after(&cache->kv, after);
    for (; sequence && limit > 0; limit--, sequence = kv_after(&cache->kv, sequence->id))
        json_put_int(&r->text, NULL, sequence->id);
    json_end_array(&r->text);
    json_put_bool(&r->text, "has_more", sequence != NULL);
    json_end_object(&r->text);
    return request_reply(r);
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
    json_put_int(text, "num_pages", kv_count_held(kv, sequence));
    if (kv->has_checkpoints)
        json_put_int(text, "earliest_cut", checkpoints_earliest(sequence, 0, kv->num_layers));
    if (kv->keep_tokens || sequence->first_pos)
        json_put_int(text, "first_pos", sequence->first_pos);
    json_put_int(text, "epoch", sequence->epoch);
    json_end_object(text);
}

static attnd_status_t describe(request_t *r, int64_t id) {
    const kv_t *kv = &((change_t *)r->state)->cache->kv;
    sequence_t *sequence;
    TRY(kv_find(kv, id, &sequence));
    json_put_sequence(&r->text, kv, sequence);
    return ATTND_OK;
}

/* The reply's room is taken now, so that nothing can fail once the sequence has changed. */
static attnd_status_t begin_change(request_t *r, change_t **result) {
    change_t *change = *result = r->state = arena_alloc(&r->arena, sizeof *change);
    if (!change)
        return ATTND_OUT_OF_MEMORY;
    *change = (change_t){.ids = {r->seq_id}, .length = -1, .epoch = -1};
    TRY(request_find_cache(r, r->name, &change->cache));
    text_reserve(&r->text, (size_t)change->cache->kv.num_layers * BYTES_PER_LAYER + OTHER_BYTES);
    return text_status(&r->text);
}

static attnd_status_t apply_get(request_t *r) {
    return describe(r, r->seq_id);
}

attnd_status_t route_get_sequence(request_t *r) {
    change_t *change;
    TRY(begin_change(r, &change));
    return request_apply(r, change->cache, change->ids, 1, false, apply_get, request_reply);
}

static attnd_status_t apply_delete(request_t *r) {
    const change_t *change = r->state;
    return kv_delete(&change->cache->kv, r->seq_id, change->epoch);
}

attnd_status_t route_delete_sequence(request_t *r) {
    change_t *change;
    TRY(begin_change(r, &change));
    TRY(request_query_int(r, "epoch", 0, KV_MAX_ID, &change->epoch));
    return request_apply(r, change->cache, change->ids, 1, true, apply_delete, request_reply_empty);
}

static attnd_status_t apply_truncate(request_t *r) {
    const change_t *change = r->state;
    TRY(kv_truncate(&change->cache->kv, r->seq_id, change->length, change->epoch));
    return describe(r, r->seq_id);
}

attnd_status_t route_truncate_sequence(request_t *r) {
    change_t *change;
    TRY(begin_change(r, &change));
    TRY(json_as_object(r->json, "the body", JSON_KEYS("length", "epoch")));
    if (json_get(r->json, "epoch"))
        TRY(json_as_int(json_get(r->json, "epoch"), "epoch", 0, KV_MAX_ID, &change->epoch));
    TRY(json_as_int(json_get(r->json, "length"), "length", 0, JSON_MAX_INT, &change->length));
    return request_apply(r, change->cache, change->ids, 1, true, apply_truncate, request_reply);
}

static attnd_status_t apply_fork(request_t *r) {
    const change_t *change = r->state;
    TRY(kv_fork(&change->cache->kv, r->seq_id, change->ids[1], change->length));
    return describe(r, change->ids[1]);
}

attnd_status_t route_fork_sequence(request_t *r) {
    change_t *change;
    TRY(begin_change(r, &change));
    TRY(json_as_object(r->json, "the body", JSON_KEYS("to", "length")));
    TRY(json_as_int(json_get(r->json, "to"), "to", 0, KV_MAX_ID, &change->ids[1]));
    if (json_get(r->json, "length"))
        TRY(json_as_int(json_get(r->json, "length"), "length", 0, JSON_MAX_INT, &change->length));
    size_t distinct = change->ids[0] == change->ids[1] ? 1 : 2;
    return request_apply(r, change->cache, change->ids, distinct, true, apply_fork, request_reply);
}

static attnd_status_t apply_claim(request_t *r) {
    const change_t *change = r->state;
    TRY(kv_claim(&change->cache->kv, r->seq_id));
    return describe(r, r->seq_id);
}

attnd_status_t route_claim_sequence(request_t *r) {
    change_t *change;
    TRY(begin_change(r, &change));
    TRY(json_as_object(r->json, "the body", JSON_KEYS(NULL)));
    return request_apply(r, change->cache, change->ids, 1, true, apply_claim, request_reply);
}
