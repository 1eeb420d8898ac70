/* The table of the Hopper backward kernel, in which one block works through a whole head.
 *
 * Heads go to the least loaded block, longest first. A head that would overrun the common finishing
 * time is split along its keys. Each split leaves its share of dQ in the workspace, and a
 * second launch adds those up in order.
 *
 * The workspace is delta, FP32 [T, H], and then sums: FP32 tiles of dQ, FMHA_STEP_QUERIES rows
 * each, which the table counts from the start of the workspace. */
#pragma once

#include "kernels/fmha/fmha.h"

BEGIN_C

enum {
    FMHA_STEP_QUERIES = 64,
    FMHA_STEP_KEYS = 128,
    FMHA_SHARED_SUMS = 2, /* a head's first sums stay in shared memory until they are final */
};

/* A block's tasks form a list. The one for block b of slice s starts at task s * num_units + b. */
typedef struct {
    int32_t start, length; /* of the sequence, in tokens; the length is 0 if there is no work */
    int32_t sequence, head;
    int32_t first_key, end_key;
    int32_t sums; /* where the sums of the sequence's first queries would be */
    int32_t next; /* 0 at the end of the list */
} fmha_task_t;

/* Adds up a tile of dQ from the sums at `sums`, `sums` + `stride`... */
typedef struct {
    int32_t token, rows, head;
    int32_t sums, stride, splits;
} fmha_merge_t;

/* The table is these, one for each slice, then the tasks and the merges. */
typedef struct {
    int32_t num_blocks;
    int32_t first_merge, num_merges;
    uint32_t merges_offset;
} fmha_slice_t;

static inline size_t fmha_tasks_offset(const attnd_plan_t *plan) {
    return (size_t)plan->info.num_slices * sizeof(fmha_slice_t);
}

attnd_status_t fmha_schedule(attnd_plan_t *plan);

END_C
