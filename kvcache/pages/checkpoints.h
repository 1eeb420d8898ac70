/* The rules of a table whose pages are checkpoints: each holds a recurrent state from before its
 * first token, and a log of its tokens. So going on from a position needs only the page of the
 * token before it.
 *
 * A layer can go back to its `earliest` position, which follows KV_CUT_TOKENS behind the furthest
 * that it has been written, to the start of its last write, and to 0. A sequence holds the pages
 * that any of its layers needs for that, and lists the others as KV_NO_PAGE. */
#pragma once

#include "kvcache/pages/kv.h"

enum { KV_CUT_TOKENS = 16 };

/* From `first` up to `end`; empty for an empty layer. */
typedef struct {
    int32_t first, end;
} page_span_t;

/* The pages that a layer needs to go back as far as its `earliest`. */
page_span_t checkpoint_span(const kv_t *kv, const kv_layer_t *layer);

/* The first page that a write must have; it needs all from there to its end. This,
 * checkpoints_release and checkpoints_check_cut serve any table. */
int32_t first_written_page(const kv_t *kv, int64_t start_pos, int32_t length);

/* A layer's `earliest` after a write from `start_pos` that has logged tokens up to `end`. */
int32_t checkpoint_earliest(const kv_layer_t *layer, int32_t start_pos, int32_t end);

/* Drops the pages that `old` needed and that no layer needs now. */
void checkpoints_release(kv_t *kv, sequence_t *sequence, const kv_layer_t *old);

/* Refuses to cut a layer, or KV_ALL_LAYERS, back to a position whose checkpoint is gone. */
attnd_status_t checkpoints_check_cut(const kv_t *kv, const sequence_t *sequence, int32_t layer,
                                     int64_t to);

/* The earliest position that the layers from `first` up to `end` can all go back to. */
int32_t checkpoints_earliest(const sequence_t *sequence, int32_t first, int32_t end);

/* Gives a sequence that has its layers and no pages those that they need. */
attnd_status_t checkpoints_take(kv_t *kv, sequence_t *draft);

/* Whether a saved layer keeps to these rules, and its pages are in the list. */
bool checkpoint_is_sound(const kv_t *kv, const kv_layer_t *layer, const int32_t *pages);
