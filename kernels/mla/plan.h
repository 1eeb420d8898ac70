/* The table of work that MLA's GPU kernels read, and the planner that writes it.
 *
 * All heads share one KV, so a sequence's queries are simply rows: row = token * heads + head. An
 * item is up to 64 neighbouring rows against a range of keys, and each block follows a list of
 * items. Rows whose keys are split into several items leave partial results for a merge. */
#pragma once

#include "kernels/common/plan.h"

BEGIN_C

enum {
    MLA_TILE_ROWS = 64,
    MLA_TILE_KEYS = 64, /* ranges start at multiples of this */
    MLA_NONE = -1,
    MLA_MAX_BLOCKS = 256,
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

/* An item's result, normalised as if there were no other keys. The workspace is an array of them.
 */
typedef struct {
    uint16_t o[MLA_TILE_ROWS][ATTND_MLA_LATENT_DIM];
    float lse[MLA_TILE_ROWS];
} mla_partial_t;

/* One warp merges 256 / ways columns of a row, with its lanes spread `ways` ways over the splits.
 */
typedef struct {
    int32_t first_row, num_rows;
    int32_t first_partial, partial_stride, num_splits;
    int32_t ways;
    int32_t task_begin, task_end; /* such tasks, counted over the slice */
} mla_merge_t;

/* One launch, and one of the merge kernel. Its items follow it, and block b starts with item b. */
typedef struct {
    int32_t num_blocks, num_items;
    int32_t num_merges; /* they follow the items */
    int32_t num_tasks;
    int32_t group_blocks; /* this many neighbouring blocks read the same keys */
    int32_t unused[3];
} mla_slice_t;

HOST_DEVICE const mla_item_t *mla_items(const mla_slice_t *slice) {
    return (const mla_item_t *)(slice + 1);
}

HOST_DEVICE const mla_merge_t *mla_merges(const mla_slice_t *slice) {
    return (const mla_merge_t *)(mla_items(slice) + slice->num_items);
}

/* The table is a series of slices. */
HOST_DEVICE const mla_slice_t *mla_next_slice(const mla_slice_t *slice) {
    return (const mla_slice_t *)(mla_merges(slice) + slice->num_merges);
}

/* `tile_ns` is about the time that a block takes for 64 rows and 64 keys. */
attnd_status_t mla_plan_work(attnd_plan_t *plan, int64_t tile_ns);

END_C
