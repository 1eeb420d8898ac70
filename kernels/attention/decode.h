/* Paged attention for sequences with few query rows, where reading KV is all the work.
 *
 * The rows of a KV head are its sequence's query tokens times the heads of its group, token by
 * token. An *item* is a block of rows against a range of keys. The planner gives each *block group*
 * a list of items of about equal cost; its blocks run the same items for different KV heads. A
 * sequence whose keys are *split* over several items leaves partial results in the workspace, and
 * the block that finishes last merges them, DECODE_FAN_IN at a time.
 *
 * The table starts with each block group's first item. Later items and the counters are found by
 * offset, so they may follow whatever else the table holds. */
#pragma once

#include "kernels/common/plan.h"

BEGIN_C

enum {
    DECODE_WARP_ROWS = 16,
    DECODE_FAN_IN = 16,
    DECODE_MAX_SPLITS = DECODE_FAN_IN * DECODE_FAN_IN,
    DECODE_PARTIAL_EXTRA = 4, /* floats after a partial row's values: top, sum and padding */
};

typedef struct {
    int32_t first_token;         /* the sequence's first, in q */
    int32_t first_row, num_rows; /* no rows: the block group has no work */
    int32_t position;            /* of the sequence's first token among its keys */
    int32_t kv_start;            /* in kv_indices */
    int32_t key_begin, key_end;
    int32_t split, num_splits;
    uint32_t partials; /* rows before the sequence's own, each counted for all KV heads */
    uint32_t counters; /* [merge][block of the block group]; in 16-byte units from the first item */
    uint32_t next;     /* likewise; 0 ends the list */
} decode_item_t;

typedef struct {
    int32_t num_block_groups;
    int32_t heads_per_block; /* a power of two */
    uint32_t num_indices;    /* kv_indices has at least so many */
    bool evict_first;        /* KV should leave the rest of L2 alone */
    size_t table_offset, workspace_offset;
} decode_plan_t;

static inline int32_t paged_q_len(const attnd_paged_batch_t *batch, int32_t b) {
    return batch->qo_indptr[b + 1] - batch->qo_indptr[b];
}

/* The size for which the kernel is compiled; smaller heads are padded with zeros. */
HOST_DEVICE int decode_dim(int head_dim) {
    return head_dim <= 64 ? 64 : head_dim <= 128 ? 128 : 256;
}

#define DECODE_WARPS(dim) ((dim) == 256 ? 4 : 8)

/* How many merges join `num_splits` splits before the one that writes the result. Each has a
 * counter, and a partial result after those of the splits. */
HOST_DEVICE int decode_early_merges(int num_splits) {
    return num_splits > DECODE_FAN_IN ? (num_splits + DECODE_FAN_IN - 1) / DECODE_FAN_IN : 0;
}

/* The warps of one KV head that share out `num_rows` rows: a power of two. */
HOST_DEVICE int decode_row_warps(int num_rows) {
    int warps = 1;
    while (warps * DECODE_WARP_ROWS < num_rows)
        warps *= 2;
    return warps;
}

/* Both take a paged_attention plan and the sequences with 1 to `max_q_len` query tokens.
 * decode_reserve adds the first items, whose size depends on the problem's scalars alone if the
 * plan is replayable; decode_plan fills them in and appends the rest. */
attnd_status_t decode_reserve(attnd_plan_t *plan, int32_t max_q_len, decode_plan_t *decode);
attnd_status_t decode_plan(attnd_plan_t *plan, int32_t max_q_len, decode_plan_t *decode);

attnd_status_t decode_launch(const attnd_plan_t *plan, const decode_plan_t *decode,
                             const attnd_paged_attention_tensors_t *tensors,
                             const attnd_launch_t *launch);

END_C
