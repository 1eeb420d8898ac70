/* Changes to one sequence's page list, shared by the files of this folder. */
#pragma once

#include "kvcache/kv.h"

/* An empty sequence that the books do not list yet; NULL when memory is short. */
sequence_t *sequence_create(const kv_t *kv);

/* Makes room in the books for one more id. */
attnd_status_t sequence_make_room(kv_t *kv);

/* Lists a sequence under `id`. There must be room. */
void sequence_enter(kv_t *kv, sequence_t *sequence, int64_t id);

/* Drops the pages that no layer reaches any more. */
void sequence_trim(kv_t *kv, sequence_t *sequence);

/* Notes that the page list has changed from `index` on. */
void sequence_changed_from(sequence_t *sequence, int32_t index);
