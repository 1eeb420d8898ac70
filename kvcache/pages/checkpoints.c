#include "kvcache/pages/checkpoints.h"

#include <inttypes.h>

/* The page from which a layer goes on at a position; for 0, the first. */
static int32_t page_before(const kv_t *kv, int64_t position) {
    return (int32_t)(max64(position - 1, 0) / kv->page_size);
}

page_span_t checkpoint_span(const kv_t *kv, const kv_layer_t *layer) {
    return (page_span_t){page_before(kv, layer->earliest), kv_pages_for(kv, layer->length)};
}

int32_t first_written_page(const kv_t *kv, int64_t start_pos, int32_t length) {
    int32_t first_kept = kv->has_checkpoints ? page_before(kv, length - KV_CUT_TOKENS) : 0;
    return (int32_t)max64(start_pos / kv->page_size, first_kept);
}

int32_t checkpoint_earliest(const kv_layer_t *layer, int32_t start_pos, int32_t end) {
    return (int32_t)max64(min64(layer->earliest, start_pos), end - KV_CUT_TOKENS);
}

/* ---- Holding pages ---- */

static bool needs_page(const kv_t *kv, const kv_layer_t *layer, int32_t index) {
    page_span_t span = checkpoint_span(kv, layer);
    return (index >= span.first && index < span.end) ||
           (layer->start_pos > 0 && index == page_before(kv, layer->start_pos));
}

/* Layers are written in order, so the last is the likeliest still to need an old page. */
static void release_page(kv_t *kv, sequence_t *sequence, int32_t index) {
    if (index >= sequence->num_pages || sequence->pages[index] == KV_NO_PAGE)
        return;
    for (int32_t i = kv->num_layers; i-- > 0;)
        if (needs_page(kv, &sequence->layers[i], index))
            return;
    page_drop(&kv->pool, sequence->pages[index]);
    sequence->pages[index] = KV_NO_PAGE;
    sequence_changed_from(sequence, index);
}

void checkpoints_release(kv_t *kv, sequence_t *sequence, const kv_layer_t *old) {
    if (!kv->has_checkpoints)
        return;
    page_span_t span = checkpoint_span(kv, old);
    for (int32_t i = span.first; i < span.end; i++)
        release_page(kv, sequence, i);
    release_page(kv, sequence, page_before(kv, old->start_pos));
}

attnd_status_t checkpoints_take(kv_t *kv, sequence_t *draft) {
    enum { WANTED = KV_NO_PAGE - 1 };
    int32_t count = kv_pages_for(kv, kv_longest_layer(kv, draft->layers)), needed = 0;
    for (int32_t i = 0; i < count; i++)
        draft->pages[i] = KV_NO_PAGE;
    for (int32_t layer = 0; layer < kv->num_layers; layer++) {
        page_span_t span = checkpoint_span(kv, &draft->layers[layer]);
        for (int32_t i = span.first; i < span.end; i++) {
            needed += draft->pages[i] != WANTED;
            draft->pages[i] = WANTED;
        }
    }
    TRY(kv_check_free(kv, "the sequence needs", needed));
    for (; draft->num_pages < count; draft->num_pages++)
        if (draft->pages[draft->num_pages] == WANTED)
            draft->pages[draft->num_pages] = page_take(&kv->pool);
    return ATTND_OK;
}

bool checkpoint_is_sound(const kv_t *kv, const kv_layer_t *layer, const int32_t *pages) {
    if (layer->earliest > layer->length || layer->earliest < layer->length - KV_CUT_TOKENS)
        return false;
    page_span_t span = checkpoint_span(kv, layer);
    for (int32_t i = span.first; i < span.end; i++)
        if (pages[i] == KV_NO_PAGE)
            return false;
    return layer->start_pos == 0 || pages[page_before(kv, layer->start_pos)] != KV_NO_PAGE;
}

/* ---- Going back ---- */

int32_t checkpoints_earliest(const sequence_t *sequence, int32_t first, int32_t end) {
    int32_t earliest = 0;
    for (int32_t i = first; i < end; i++)
        earliest = (int32_t)max64(earliest, sequence->layers[i].earliest);
    return earliest;
}

/* The first of the layers that cannot go back to `to`, or NULL. */
static const kv_layer_t *find_stuck(const sequence_t *sequence, int32_t first, int32_t end,
                                    int64_t to) {
    for (const kv_layer_t *layer = sequence->layers + first; layer < sequence->layers + end;
         layer++)
        if (to > 0 && to < layer->earliest && to != layer->start_pos)
            return layer;
    return NULL;
}

attnd_status_t checkpoints_check_cut(const kv_t *kv, const sequence_t *sequence, int32_t layer,
                                     int64_t to) {
    int32_t first = layer == KV_ALL_LAYERS ? 0 : layer;
    int32_t end = layer == KV_ALL_LAYERS ? kv->num_layers : layer + 1;
    const kv_layer_t *stuck = kv->has_checkpoints ? find_stuck(sequence, first, end, to) : NULL;
    if (!stuck)
        return ATTND_OK;
    int32_t earliest = checkpoints_earliest(sequence, first, end), start = stuck->start_pos;
    set_last_error("sequence %" PRId64 " cannot be cut to %" PRId64 " tokens; it can go back to %d",
                   sequence->id, to, earliest);
    if (start > 0 && start < earliest && !find_stuck(sequence, first, end, start))
        set_last_error("%s, or to exactly %d, where its last write began", attnd_last_error(),
                       start);
    return FAIL(ATTND_CONFLICT, "%s, or start again from 0", attnd_last_error());
}
