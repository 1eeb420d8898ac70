#include "kvcache/pages/prefix.h"

#include <inttypes.h>

/* The highest tier from `tier` down that has the key; NUM_TIERS if none does. */
static page_source_t locate(const prefix_t *prefix, tier_t tier, const page_key_t *key) {
    for (int32_t page; tier < NUM_TIERS; tier++)
        if (prefix->pools[tier] && (page = page_find(prefix->pools[tier], key)) >= 0)
            return (page_source_t){tier, page};
    return (page_source_t){NUM_TIERS, -1};
}

/* The first page that a match of `end` pages needs. */
static int32_t first_needed(const kv_t *kv, int32_t end) {
    return kv->keep_tokens ? (int32_t)max64(end - kv_pages_for(kv, kv->keep_tokens), 0) : 0;
}

/* ---- Publishing ---- */

attnd_status_t prefix_key_before(const kv_t *kv, int64_t id, int32_t first, page_key_t *key) {
    sequence_t *sequence;
    TRY(kv_find(kv, id, &sequence));
    bool is_held = first < sequence->num_published && first > sequence_first_page(kv, sequence);
    const page_entry_t *entry = is_held ? page_entry(&kv->pool, sequence->pages[first - 1]) : NULL;
    if (!entry && first != sequence->num_published)
        return FAIL(ATTND_CONFLICT,
                    "start is %" PRId64 ", and sequence %" PRId64 " can go on from %" PRId64
                    ", as far as it has published or matched; use that, or 0",
                    (int64_t)first * kv->page_size, id,
                    (int64_t)sequence->num_published * kv->page_size);
    *key = entry ? entry->key : sequence->last_key;
    return ATTND_OK;
}

/* False if the page is published under another key, which it keeps. */
static bool publish_page(kv_t *kv, sequence_t *sequence, int32_t index, const page_key_t *key,
                         bool is_reused) {
    page_pool_t *pool = &kv->pool;
    int32_t *own = &sequence->pages[index], equal = page_find(pool, key);
    if (equal >= 0 && equal != *own) {
        page_share(pool, equal);
        page_drop(pool, *own);
        *own = equal;
        sequence_changed_from(sequence, index);
    }
    /* With a window a page is of use without those before it. */
    const page_entry_t *parent = index && !kv->keep_tokens ? page_entry(pool, own[-1]) : NULL;
    if (equal < 0 &&
        !page_publish(pool, *own,
                      &(page_entry_t){*key, .parent = parent ? parent->key.words[0] : 0}))
        return false;
    pool->entries[*own].is_reused |= is_reused;
    return true;
}

/* How many of the first `count` keys have been published before, by the look of the last such. */
static int32_t count_seen(const prefix_t *prefix, const sequence_t *sequence, int32_t first,
                          int32_t count) {
    for (; count > 0; count--) {
        const page_key_t *key = &prefix->keys[count - 1];
        page_source_t source = locate(prefix, TIER_DEVICE, key);
        bool is_seen =
            source.tier != NUM_TIERS &&
            (source.tier != TIER_DEVICE || source.page != sequence->pages[first + count - 1]);
        for (int tier = 0; tier < NUM_TIERS && source.tier == NUM_TIERS; tier++)
            is_seen |= prefix->pools[tier] && page_was_evicted(prefix->pools[tier], key);
        if (is_seen)
            break;
    }
    return count;
}

attnd_status_t prefix_publish(const prefix_t *prefix, int64_t id, int64_t epoch, int32_t first,
                              int32_t *length) {
    kv_t *kv = prefix->kv;
    if (kv->has_checkpoints)
        return INVALID("a cache of kind delta publishes nothing, since it keeps no earlier states; "
                       "fork the sequence where the shared prefix ends");
    sequence_t *sequence;
    TRY(kv_find(kv, id, &sequence));
    TRY(sequence_check_epoch(sequence, epoch));
    TRY(sequence_check_unleased(sequence));
    TRY(kv_may_change(kv->shared));
    TRY(kv_add_index(kv));
    kv_touch(kv, sequence);

    int32_t end = (int32_t)min64((int64_t)first + prefix->num_keys,
                                 kv_shortest_layer(kv, sequence->layers) / kv->page_size);
    int32_t seen_end = first + count_seen(prefix, sequence, first, end - first);
    int32_t first_whole = kv_pages_for(kv, sequence->first_pos),
            begin = (int32_t)max64(first, first_whole);
    for (int32_t i = begin; i < end; i++)
        if (!publish_page(kv, sequence, i, &prefix->keys[i - first], i < seen_end))
            end = i;
    for (int32_t i = end; prefix->pools[TIER_HOST] && i-- > begin;)
        if (locate(prefix, TIER_HOST, &prefix->keys[i - first]).tier == NUM_TIERS)
            page_make_dirty(&kv->pool, sequence->pages[i]);
    if (end > first) {
        sequence->num_published = end;
        sequence->last_key = prefix->keys[end - first - 1];
    }
    *length = first_needed(kv, end) >= first_whole ? end * kv->page_size : 0;
    return ATTND_OK;
}

/* ---- Matching ---- */

/* Holding them all first, and dropping the last first, leaves the beginning as the most recent. */
static void mark_reused(const prefix_t *prefix, page_pool_t *pool, page_range_t range) {
    for (int32_t i = range.first, page; i < range.end; i++)
        if ((page = page_find(pool, &prefix->keys[i])) >= 0) {
            page_share(pool, page);
            pool->entries[page].is_reused = true;
        }
    for (int32_t i = range.end, page; i-- > range.first;)
        if ((page = page_find(pool, &prefix->keys[i])) >= 0)
            page_drop(pool, page);
}

page_range_t prefix_match(const prefix_t *prefix) {
    page_range_t range = {0};
    for (int32_t i = 0, run_first = 0;
         i < prefix->num_keys && (run_first == 0 || prefix->kv->keep_tokens); i++)
        if (locate(prefix, TIER_DEVICE, &prefix->keys[i]).tier == NUM_TIERS)
            run_first = i + 1;
        else if (first_needed(prefix->kv, i + 1) >= run_first)
            range = (page_range_t){first_needed(prefix->kv, i + 1), i + 1};
    for (int tier = 0; tier < NUM_TIERS; tier++)
        if (prefix->pools[tier])
            mark_reused(prefix, prefix->pools[tier], range);
    return range;
}

attnd_status_t prefix_draft(const prefix_t *prefix, page_range_t range, page_source_t *sources,
                            sequence_t **result) {
    kv_t *kv = prefix->kv;
    int32_t count = range.end - range.first;
    int64_t needed = 0;
    for (int32_t i = 0; i < count; i++) {
        page_source_t source = sources[i] =
            locate(prefix, TIER_DEVICE, &prefix->keys[range.first + i]);
        needed += source.tier != TIER_DEVICE ||
                  (kv->pool.holders[source.page] == 0 && !page_is_dirty(&kv->pool, source.page));
    }
    TRY(kv_check_free(kv, "the match needs", needed));
    TRY(kv_may_change(kv->shared));
    TRY(kv_add_index(kv));
    TRY(sequence_create(kv, range.end, result));

    sequence_t *draft = *result;
    for (int32_t i = 0; i < count; i++) /* before any page is taken, which could evict them */
        page_share(prefix->pools[sources[i].tier], sources[i].page);
    for (int32_t i = 0; i < range.first; i++)
        draft->pages[i] = 0;
    for (int32_t i = 0; i < count; i++)
        draft->pages[range.first + i] =
            sources[i].tier == TIER_DEVICE ? sources[i].page : page_take(&kv->pool);
    draft->num_pages = range.end;
    draft->first_pos = range.first * kv->page_size;
    for (int32_t i = 0; i < kv->num_layers; i++)
        draft->layers[i].length = draft->layers[i].start_pos = range.end * kv->page_size;
    return ATTND_OK;
}

void prefix_arrived(const prefix_t *prefix, sequence_t *draft, int32_t num_pages) {
    kv_t *kv = prefix->kv;
    int32_t first = sequence_first_page(kv, draft);
    if (first_needed(kv, num_pages) < first)
        num_pages = 0;
    sequence_cut(kv, draft, num_pages * kv->page_size);
    for (int32_t i = first; i < num_pages && publish_page(kv, draft, i, &prefix->keys[i], true);
         i++) {
        draft->num_published = i + 1;
        draft->last_key = prefix->keys[i];
    }
}

void prefix_release(const prefix_t *prefix, page_range_t range, const page_source_t *sources) {
    for (int32_t i = range.end - range.first; i-- > 0;)
        if (sources[i].tier != TIER_DEVICE)
            page_drop(prefix->pools[sources[i].tier], sources[i].page);
}
