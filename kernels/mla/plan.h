/* The table of work that MLA's GPU kernels read.
 *
 * All heads share one KV, so a sequence's queries are simply rows: row = token * heads + head. An
 * item is up to 64 neighbouring rows against a range of keys, and each block follows a list of
 * items. Rows whose keys are split into several items leave partial results, which a second kernel
 * merges. */
#pragma once

#include "kernels/common/lengths.h"
#include "kernels/common/plan.h"

BEGIN_C

enum {
    MLA_TILE_ROWS = 64,
    MLA_TILE_KEYS = 64, /* ranges start at multiples of this */
    MLA_NONE = -1,
};

typedef struct {
    int32_t first_row;
    int32_t num_rows;           /* 0 in the only item of an idle block */
    int32_t kv_start;           /* the sequence's place in kv_indices */
    int32_t key_begin, key_end; /* may be empty */
    int32_t last_visible; /* the last key that first_row sees; later tokens see one more each */
    int32_t partial;      /* where the result goes, or MLA_NONE for the output */
    int32_t next;         /* the block's next item, or MLA_NONE */
} mla_item_t;

/* An item's result, as rounded_partial of kernels/tile/merge.cuh. The workspace is an array of
 * them.
 */
typedef struct {
    uint16_t o[MLA_TILE_ROWS][ATTND_MLA_LATENT_DIM];
    float top_and_sum[MLA_TILE_ROWS][2];
} mla_partial_t;

/* Share number `split` of merging some rows. Each partial result has one, so all are equally long.
 */
typedef struct {
    int32_t first_row, num_rows;
    int32_t split, num_splits;
    int32_t first_partial, second_partial, partial_stride; /* see mla_partial_of */
    int32_t unused;
} mla_merge_t;

/* One launch. Its items follow it, and block b starts with item b. */
typedef struct {
    int32_t num_items;
    int32_t num_merges;   /* they follow the items */
    int32_t group_blocks; /* this many neighbouring blocks read the same keys */
    int32_t evict_first;  /* the keys, from L2 */
    int32_t merges_early; /* each split is a block's first item, and not its last */
    /* For early merges, and zero between runs. */
    uint32_t warps_written, blocks_merged;
    uint32_t unused;
} mla_slice_t;

HOST_DEVICE mla_item_t *mla_items(const mla_slice_t *slice) {
    return (mla_item_t *)(slice + 1);
}

HOST_DEVICE mla_merge_t *mla_merges(const mla_slice_t *slice) {
    return (mla_merge_t *)(mla_items(slice) + slice->num_items);
}

/* The table is a series of slices. */
HOST_DEVICE const mla_slice_t *mla_next_slice(const mla_slice_t *slice) {
    return (const mla_slice_t *)(mla_merges(slice) + slice->num_merges);
}

HOST_DEVICE int32_t mla_partial_of(const mla_merge_t *merge, int32_t split) {
    return split ? merge->second_partial + (split - 1) * merge->partial_stride
                 : merge->first_partial;
}

/* What the planner of schedule.h needs to know. */
typedef struct {
    attnd_lengths_t lengths;
    int32_t batch_size, num_heads, num_blocks;
    int32_t evict_first_tiles; /* the most tiles of keys that are marked so */
    int32_t group_blocks;      /* or 0, to choose from the lengths */
    int32_t memory_share;      /* as in split_problem_t, if each key is read once */
    bool causal, batch_invariant;
} mla_batch_t;

/* The plan's state. */
typedef struct {
    mla_batch_t batch;
    int64_t max_units; /* with lengths on the device */
} mla_state_t;

/* `tile_ns` is about the time that a block takes for 64 rows and 64 keys. */
attnd_status_t mla_plan_work(attnd_plan_t *plan, int64_t tile_ns);

/* Whether a launch must serve other tables than the plan's. */
static inline bool mla_table_may_change(const attnd_plan_t *plan) {
    return plan->options.replayable || lengths_on_device(plan->problem.mla.bounds);
}

/* The blocks to launch for a slice of the plan's table. */
int32_t mla_count_blocks(const attnd_plan_t *plan, const mla_slice_t *slice);

END_C
