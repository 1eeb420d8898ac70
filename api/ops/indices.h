/* Index tensors: checking those of a call, and joining those of a batch. */
#pragma once

#include "api/ops/op.h"

/* ---- In `check` ---- */

/* Every element is from `low` to `high`. */
attnd_status_t check_indices(const call_t *call, int slot, int64_t low, int64_t high);

/* Sets SEQUENCES from the length of an indptr. */
attnd_status_t count_sequences(call_t *call, int indptr_slot);

/* The indptr splits the first side of the tensor `rows_slot` among SEQUENCES. */
attnd_status_t check_split(const call_t *call, int indptr_slot, int rows_slot);

/* Stands in for an absent input with `count` values: 0, step, 2 step... */
attnd_status_t default_indices(call_t *call, int slot, int32_t count, int32_t step);

/* ---- In `plan` and `run` ---- */

static inline const void *batch_settings(const batch_t *batch) {
    return batch->jobs[0]->settings;
}

/* The sum of an axis over the jobs. */
int32_t batch_total(const batch_t *batch, axis_t axis);

enum {
    AS_INDPTR = 1,  /* each job's continues from the one before */
    FOR_DEVICE = 2, /* the result is also the slot's data in `run` */
};

/* The jobs' indices end to end. `joined` may be NULL. */
attnd_status_t join_indices(batch_t *batch, int slot, unsigned how, const int32_t **joined);
