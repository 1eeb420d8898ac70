#include "kvcache/pages/lifecycle.h"

#include "kvcache/pages/checkpoints.h"
#include "kvcache/pages/lease.h"

#include <inttypes.h>
#include <string.h>

static attnd_status_t find_unleased(kv_t *kv, int64_t id, int64_t epoch, sequence_t **sequence) {
    TRY(kv_find(kv, id, sequence));
    TRY(sequence_check_epoch(*sequence, epoch));
    return sequence_check_unleased(*sequence);
}

/* Finds a sequence that can be cut to `length`, and counts that as a use. */
static attnd_status_t find_reaching(kv_t *kv, int64_t id, int64_t length, int64_t epoch,
                                    sequence_t **sequence) {
    TRY(find_unleased(kv, id, epoch, sequence));
    int32_t longest = kv_longest_layer(kv, (*sequence)->layers);
    if (length > longest)
        return FAIL(ATTND_CONTEXT_GAP,
                    "length is %" PRId64 ", but sequence %" PRId64 " has %d tokens; use 0 to %d",
                    length, id, longest, longest);
    TRY(sequence_check_cut(*sequence, length));
    TRY(checkpoints_check_cut(kv, *sequence, KV_ALL_LAYERS, length));
    kv_touch(kv, *sequence);
    return ATTND_OK;
}

/* A new sequence that shares the pages of the source's first `length` tokens. */
static attnd_status_t share(kv_t *kv, const sequence_t *source, int64_t length,
                            sequence_t **result) {
    length = length < 0 ? kv_longest_layer(kv, source->layers) : length;
    int32_t num_pages = kv_pages_for(kv, length);
    TRY(sequence_create(kv, num_pages, result));
    sequence_t *copy = *result;
    for (int32_t i = 0; i < kv->num_layers; i++) {
        copy->layers[i].length = (int32_t)min64(source->layers[i].length, length);
        copy->layers[i].start_pos = (int32_t)min64(source->layers[i].start_pos, length);
        copy->layers[i].earliest = (int32_t)min64(source->layers[i].earliest, length);
    }
    copy->first_pos = length ? source->first_pos : 0;
    for (int32_t i = 0; i < num_pages; i++) {
        copy->pages[i] = source->pages[i];
        if (sequence_holds(kv, copy, i))
            page_share(&kv->pool, source->pages[i]);
    }
    copy->num_published = source->num_published;
    copy->last_key = source->last_key;
    sequence_rewritten_from(kv, copy, (int32_t)length);
    copy->num_pages = num_pages;
    return ATTND_OK;
}

attnd_status_t kv_fork(kv_t *kv, int64_t id, int64_t to, int64_t length) {
    sequence_t *source, *fork;
    TRY(find_reaching(kv, id, length, -1, &source));
    if (map_get(&kv->sequences, to))
        return FAIL(ATTND_ALREADY_EXISTS,
                    "to is %" PRId64 ", a sequence that exists; delete it or choose another id",
                    to);
    TRY(kv_may_change(kv->shared));
    TRY(sequence_make_room(kv));
    TRY(share(kv, source, length, &fork));
    sequence_enter(kv, fork, to);
    return ATTND_OK;
}

attnd_status_t kv_truncate(kv_t *kv, int64_t id, int64_t length, int64_t epoch) {
    sequence_t *sequence;
    TRY(find_reaching(kv, id, length, epoch, &sequence));
    TRY(kv_may_change(kv->shared));
    sequence_cut(kv, sequence, length < 0 ? KV_MAX_LENGTH : (int32_t)length);
    sequence_shrink(kv, sequence);
    return ATTND_OK;
}

attnd_status_t kv_delete(kv_t *kv, int64_t id, int64_t epoch) {
    sequence_t *sequence;
    TRY(find_unleased(kv, id, epoch, &sequence));
    TRY(kv_may_change(kv->shared));
    sequence_erase(kv, sequence);
    return ATTND_OK;
}

attnd_status_t kv_claim(kv_t *kv, int64_t id) {
    sequence_t *sequence;
    TRY(kv_find(kv, id, &sequence));
    if (sequence->epoch == KV_MAX_ID)
        return FAIL(ATTND_CONFLICT, "sequence %" PRId64 " has the highest epoch there is; fork it",
                    id);
    TRY(kv_may_change(kv->shared));
    sequence->epoch++;
    lease_revoke(sequence);
    kv_touch(kv, sequence);
    return ATTND_OK;
}

attnd_status_t kv_snapshot(kv_t *kv, int64_t id, sequence_t **snapshot) {
    sequence_t *source;
    TRY(find_reaching(kv, id, -1, -1, &source));
    return share(kv, source, -1, snapshot);
}

/* A sequence with these layers and room for their pages, which the caller adds. */
static attnd_status_t create_with(kv_t *kv, const kv_layer_t *layers, sequence_t **sequence) {
    TRY(sequence_create(kv, kv_pages_for(kv, kv_longest_layer(kv, layers)), sequence));
    memcpy((*sequence)->layers, layers, (size_t)kv->num_layers * sizeof *layers);
    return ATTND_OK;
}

static attnd_status_t draft_checkpoints(kv_t *kv, const kv_layer_t *layers, sequence_t **result) {
    sequence_t *draft;
    TRY(create_with(kv, layers, &draft));
    attnd_status_t status = checkpoints_take(kv, draft);
    if (status == ATTND_OK)
        *result = draft;
    else
        kv_discard(kv, draft);
    return status;
}

attnd_status_t kv_draft(kv_t *kv, const kv_layer_t *layers, int32_t first_pos,
                        sequence_t **result) {
    if (kv->has_checkpoints)
        return draft_checkpoints(kv, layers, result);
    int32_t count = kv_pages_for(kv, kv_longest_layer(kv, layers)),
            first = first_pos / kv->page_size;
    TRY(kv_check_free(kv, "the sequence needs", count - first));
    TRY(create_with(kv, layers, result));
    sequence_t *draft = *result;
    draft->first_pos = first_pos;
    for (; draft->num_pages < count; draft->num_pages++)
        draft->pages[draft->num_pages] = draft->num_pages < first ? 0 : page_take(&kv->pool);
    return ATTND_OK;
}

attnd_status_t kv_install(kv_t *kv, sequence_t *draft, int64_t id, int64_t epoch) {
    sequence_t *old = map_get(&kv->sequences, id);
    if (old)
        TRY(find_unleased(kv, id, epoch, &old));
    TRY(kv_may_change(kv->shared));
    TRY(sequence_make_room(kv));
    draft->epoch = old ? old->epoch : max64(epoch, 0);
    if (old) {
        sequence_erase(kv, old);
        sequence_replaced_from(draft, 0);
    }
    sequence_enter(kv, draft, id);
    return ATTND_OK;
}

attnd_status_t kv_restore(kv_t *kv, const sequence_t *saved, const kv_layer_t *layers) {
    int64_t id = saved->id, num_pages = saved->num_pages;
    const int32_t *pages = saved->pages;
    int32_t needed = kv_pages_for(kv, kv_longest_layer(kv, layers));
    if (id < 0 || id > KV_MAX_ID || map_get(&kv->sequences, id))
        return INVALID("the sequence id %" PRId64 " is repeated or out of range", id);
    if (num_pages != needed)
        return INVALID("sequence %" PRId64 " lists %" PRId64 " pages, and its lengths need %d", id,
                       num_pages, needed);
    int32_t shortest = kv_shortest_layer(kv, layers);
    bool is_sound =
        saved->first_pos <= shortest && saved->num_published <= shortest / kv->page_size;
    for (int32_t i = 0; i < kv->num_layers; i++)
        is_sound &= layers[i].start_pos <= layers[i].length;
    if (!is_sound)
        return INVALID("sequence %" PRId64 " has a position beyond its end", id);
    for (int64_t i = 0; i < num_pages; i++)
        if (pages[i] < (kv->has_checkpoints ? KV_NO_PAGE : 0) || pages[i] >= kv->pool.num_pages)
            return INVALID("sequence %" PRId64 " lists page %d, which the cache does not have", id,
                           pages[i]);
    for (int32_t i = 0; kv->has_checkpoints && i < kv->num_layers; i++)
        if (saved->first_pos || saved->num_published || !checkpoint_is_sound(kv, &layers[i], pages))
            return INVALID("sequence %" PRId64 " lacks a page that layer %d needs", id, i);

    sequence_t *sequence;
    TRY(sequence_make_room(kv));
    TRY(create_with(kv, layers, &sequence));
    sequence->epoch = saved->epoch;
    sequence->first_pos = saved->first_pos;
    sequence->num_published = saved->num_published;
    sequence->last_key = saved->last_key;
    for (int64_t i = 0; i < num_pages; i++) {
        sequence->pages[sequence->num_pages++] = pages[i];
        if (sequence_holds(kv, sequence, i))
            page_restore(&kv->pool, pages[i]);
    }
    sequence_enter(kv, sequence, id);
    return ATTND_OK;
}
