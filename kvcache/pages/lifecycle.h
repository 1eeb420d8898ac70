/* What happens to a sequence as a whole. Each function takes effect wholly or not at all. */
#pragma once

#include "kvcache/pages/kv.h"

/* A `length` of -1 is the whole sequence, and an `epoch` of -1 is not checked. All but a claim
 * refuse a leased sequence. A fork's steps and epoch start again from 0. */
attnd_status_t kv_fork(kv_t *kv, int64_t id, int64_t to, int64_t length);
attnd_status_t kv_truncate(kv_t *kv, int64_t id, int64_t length, int64_t epoch);
attnd_status_t kv_delete(kv_t *kv, int64_t id, int64_t epoch);

/* Raises the sequence's epoch, and takes it out of any lease. */
attnd_status_t kv_claim(kv_t *kv, int64_t id);

/* ---- Sequences with no id, which hold pages for an export or an import until kv_discard ---- */

/* Shares the pages of `id`, so its rows stay as they are now whatever happens to `id`. */
attnd_status_t kv_snapshot(kv_t *kv, int64_t id, sequence_t **snapshot);

/* Takes new pages for layers of these lengths from `first_pos` on, for the caller to fill. With
 * checkpoints, they are those of each layer's checkpoint_span. */
attnd_status_t kv_draft(kv_t *kv, const kv_layer_t *layers, int32_t first_pos, sequence_t **draft);

/* Gives a draft its id, replacing any sequence that has it and keeping that one's epoch. On success
 * the table owns it. */
attnd_status_t kv_install(kv_t *kv, sequence_t *draft, int64_t id, int64_t epoch);

/* ---- Saved state ---- */

/* Adds a saved sequence to a table that has held nothing but such sequences. A page that several
 * name is shared. Call page_pool_restored after the last. */
attnd_status_t kv_restore(kv_t *kv, const sequence_t *saved, const kv_layer_t *layers);
