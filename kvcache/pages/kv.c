#include "kvcache/pages/kv.h"

#include "core/alloc.h"

#include <inttypes.h>
#include <string.h>

static int32_t longest_layer(const kv_t *kv, const kv_layer_t *layers) {
    int32_t longest = 0;
    for (int32_t i = 0; i < kv->num_layers; i++)
        longest = (int32_t)max64(longest, layers[i].length);
    return longest;
}

static int32_t pages_for(const kv_t *kv, const kv_layer_t *layers) {
    return (int32_t)ceil_div(longest_layer(kv, layers), kv->page_size);
}

sequence_t *sequence_create(const kv_t *kv) {
    return mem_zalloc(1, sizeof(sequence_t) + (size_t)kv->num_layers * sizeof(kv_layer_t));
}

attnd_status_t sequence_make_room(kv_t *kv) {
    return map_reserve(&kv->sequences, kv->sequences.count + kv->num_pending + 1);
}

void sequence_enter(kv_t *kv, sequence_t *sequence, int64_t id) {
    sequence->id = id;
    sequence->used_ns = kv->now_ns;
    map_put(&kv->sequences, id, sequence);
    list_append(&kv->by_use, &sequence->by_use);
}

void sequence_changed_from(sequence_t *sequence, int32_t index) {
    for (int i = 0; i < KV_MAX_DEVICE_COPIES; i++)
        if (sequence->device_copies[i].num_current > index)
            sequence->device_copies[i].num_current = index;
}

attnd_status_t sequence_check_cut(const kv_t *kv, int64_t id, int32_t length, int64_t to) {
    if (to < 0 || to >= length - kv->max_cut_tokens)
        return ATTND_OK;
    return FAIL(ATTND_CONFLICT,
                "sequence %" PRId64 " cannot be cut to %" PRId64 " tokens; it can go back to %d",
                id, to, length - kv->max_cut_tokens);
}

/* Dropping the last page first hands the pages out again in their old order. */
static void keep_pages(kv_t *kv, sequence_t *sequence, int32_t count) {
    while (sequence->num_pages > count)
        page_drop(&kv->pool, sequence->pages[--sequence->num_pages]);
    sequence_changed_from(sequence, count);
}

void sequence_trim(kv_t *kv, sequence_t *sequence) {
    keep_pages(kv, sequence, pages_for(kv, sequence->layers));
}

void kv_discard(kv_t *kv, sequence_t *sequence) {
    if (!sequence)
        return;
    keep_pages(kv, sequence, 0);
    mem_free(sequence->pages);
    mem_free(sequence);
}

static void erase(kv_t *kv, sequence_t *sequence) {
    map_remove(&kv->sequences, sequence->id);
    list_remove(&kv->by_use, &sequence->by_use);
    kv_discard(kv, sequence);
}

attnd_status_t kv_init(kv_t *kv, int32_t num_pages, int32_t page_size, int32_t num_layers) {
    *kv = (kv_t){.page_size = page_size, .num_layers = num_layers, .max_cut_tokens = KV_MAX_LENGTH};
    return page_pool_init(&kv->pool, num_pages);
}

void kv_destroy(kv_t *kv) {
    for (link_t *link; (link = list_shift(&kv->by_use));)
        kv_discard(kv, CONTAINER_OF(link, sequence_t, by_use));
    map_destroy(&kv->sequences);
    page_pool_destroy(&kv->pool);
}

attnd_status_t kv_find(const kv_t *kv, int64_t id, sequence_t **sequence) {
    *sequence = map_get(&kv->sequences, id);
    if (!*sequence)
        return FAIL(ATTND_SEQUENCE_NOT_FOUND, "the cache has no sequence %" PRId64, id);
    return ATTND_OK;
}

/* Puts `id` at the root of a max-heap of `count` ids, and lets it sink. */
static void sink(int64_t *heap, size_t count, int64_t id) {
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1] > heap[child];
        if (heap[child] <= id)
            break;
        heap[at] = heap[child];
    }
    heap[at] = id;
}

size_t kv_list(const kv_t *kv, int64_t after, size_t limit, int64_t *ids) {
    size_t count = 0;
    for (size_t i = 0; limit && i < kv->sequences.capacity; i++) {
        map_slot_t slot = kv->sequences.slots[i];
        if (!slot.value || slot.key <= after)
            continue;
        if (count < limit) {
            size_t at = count++;
            for (; at && ids[(at - 1) / 2] < slot.key; at = (at - 1) / 2)
                ids[at] = ids[(at - 1) / 2];
            ids[at] = slot.key;
        } else if (slot.key < ids[0]) {
            sink(ids, count, slot.key);
        }
    }
    for (size_t end = count; end-- > 1;) {
        int64_t highest = ids[0];
        sink(ids, end, ids[end]);
        ids[end] = highest;
    }
    return count;
}

void kv_touch(kv_t *kv, sequence_t *sequence) {
    sequence->used_ns = kv->now_ns;
    list_remove(&kv->by_use, &sequence->by_use);
    list_append(&kv->by_use, &sequence->by_use);
}

/* A sequence with these layers and room for their pages, which the caller adds. */
static attnd_status_t create_with(const kv_t *kv, const kv_layer_t *layers, sequence_t **result) {
    for (int32_t i = 0; i < kv->num_layers; i++)
        if (layers[i].length < 0 || layers[i].length > KV_MAX_LENGTH)
            return INVALID("layer %d has length %d; use 0 to %d", i, layers[i].length,
                           KV_MAX_LENGTH);
    sequence_t *sequence = sequence_create(kv);
    if (!sequence ||
        RESERVE(sequence->pages, sequence->page_capacity, (size_t)pages_for(kv, layers))) {
        mem_free(sequence);
        return ATTND_OUT_OF_MEMORY;
    }
    memcpy(sequence->layers, layers, (size_t)kv->num_layers * sizeof *layers);
    *result = sequence;
    return ATTND_OK;
}

/* Finds a sequence that can be cut to `length`, and counts that as a use. */
static attnd_status_t find_reaching(kv_t *kv, int64_t id, int64_t length, sequence_t **sequence) {
    TRY(kv_find(kv, id, sequence));
    int32_t longest = longest_layer(kv, (*sequence)->layers);
    if (length > longest)
        return FAIL(ATTND_CONTEXT_GAP,
                    "length is %" PRId64 ", but sequence %" PRId64 " has %d tokens; use 0 to %d",
                    length, id, longest, longest);
    TRY(sequence_check_cut(kv, id, longest, length));
    kv_touch(kv, *sequence);
    return ATTND_OK;
}

static void cut(kv_t *kv, sequence_t *sequence, int64_t length) {
    for (int32_t i = 0; length >= 0 && i < kv->num_layers; i++)
        sequence->layers[i].length = (int32_t)min64(sequence->layers[i].length, length);
    sequence_trim(kv, sequence);
}

static attnd_status_t share(kv_t *kv, const sequence_t *source, sequence_t **result) {
    TRY(create_with(kv, source->layers, result));
    for (int32_t i = 0; i < source->num_pages; i++) {
        page_share(&kv->pool, source->pages[i]);
        (*result)->pages[i] = source->pages[i];
    }
    (*result)->num_pages = source->num_pages;
    return ATTND_OK;
}

attnd_status_t kv_fork(kv_t *kv, int64_t id, int64_t to, int64_t length) {
    sequence_t *source, *fork;
    TRY(find_reaching(kv, id, length, &source));
    if (map_get(&kv->sequences, to))
        return FAIL(ATTND_ALREADY_EXISTS,
                    "to is %" PRId64 ", a sequence that exists; delete it or choose another id",
                    to);
    TRY(sequence_make_room(kv));
    TRY(share(kv, source, &fork));
    for (int32_t i = 0; i < kv->num_layers; i++)
        fork->layers[i].step = 0;
    cut(kv, fork, length);
    sequence_enter(kv, fork, to);
    return ATTND_OK;
}

attnd_status_t kv_truncate(kv_t *kv, int64_t id, int64_t length) {
    sequence_t *sequence;
    TRY(find_reaching(kv, id, length, &sequence));
    cut(kv, sequence, length);
    return ATTND_OK;
}

attnd_status_t kv_delete(kv_t *kv, int64_t id) {
    sequence_t *sequence;
    TRY(kv_find(kv, id, &sequence));
    erase(kv, sequence);
    return ATTND_OK;
}

attnd_status_t kv_snapshot(kv_t *kv, int64_t id, sequence_t **snapshot) {
    sequence_t *source;
    TRY(find_reaching(kv, id, -1, &source));
    return share(kv, source, snapshot);
}

attnd_status_t kv_draft(kv_t *kv, const kv_layer_t *layers, sequence_t **draft) {
    int32_t needed = pages_for(kv, layers);
    if (needed > pages_free(&kv->pool))
        return FAIL(ATTND_OUT_OF_PAGES,
                    "the sequence needs %d pages and the cache has %d free; delete sequences or "
                    "use a larger cache",
                    needed, pages_free(&kv->pool));
    TRY(create_with(kv, layers, draft));
    while ((*draft)->num_pages < needed)
        (*draft)->pages[(*draft)->num_pages++] = page_take(&kv->pool);
    return ATTND_OK;
}

attnd_status_t kv_install(kv_t *kv, sequence_t *draft, int64_t id) {
    TRY(sequence_make_room(kv));
    sequence_t *old = map_get(&kv->sequences, id);
    if (old)
        erase(kv, old);
    sequence_enter(kv, draft, id);
    return ATTND_OK;
}

attnd_status_t kv_restore(kv_t *kv, int64_t id, const kv_layer_t *layers, const int32_t *pages,
                          int64_t num_pages) {
    if (id < 0 || id > KV_MAX_ID || map_get(&kv->sequences, id))
        return INVALID("the sequence id %" PRId64 " is repeated or out of range", id);
    if (num_pages != pages_for(kv, layers))
        return INVALID("sequence %" PRId64 " lists %" PRId64 " pages, and its lengths need %d", id,
                       num_pages, pages_for(kv, layers));
    int32_t next_new = kv->pool.num_touched;
    for (int64_t i = 0; i < num_pages; i++) {
        if (pages[i] < 0 || pages[i] > next_new || pages[i] >= kv->pool.num_pages)
            return INVALID("sequence %" PRId64 " lists page %d out of order", id, pages[i]);
        next_new += pages[i] == next_new;
    }

    sequence_t *sequence;
    TRY(sequence_make_room(kv));
    TRY(create_with(kv, layers, &sequence));
    for (int64_t i = 0; i < num_pages; i++) {
        if (pages[i] == kv->pool.num_touched)
            page_take(&kv->pool);
        else
            page_share(&kv->pool, pages[i]);
        sequence->pages[sequence->num_pages++] = pages[i];
    }
    sequence_enter(kv, sequence, id);
    return ATTND_OK;
}
