/* Attention for sequences with many query rows, over dense or paged KV, cut into tiles.
 *
 * A tile is some neighbouring tokens of one sequence, in `heads` neighbouring query heads that
 * share a KV head. Its row r is token r / heads of head r % heads. One worker (a block or cluster)
 * runs a tile through all its keys, so there is nothing to merge, and no sequence's bits depend on
 * its batch.
 *
 * Tiles are numbered in the order in which they should start, and the table holds one entry for
 * each sequence, from which tile_find works out the rest:
 *
 *   sequences   those with the longest tiles first, so that the launch ends on short ones
 *   sections    as many of a sequence's heads as have their KV in L2 together
 *   tokens      the last first, since under a causal mask they see the most keys
 *   heads */
#pragma once

#include "kernels/attention/attention.h"

BEGIN_C

/* ---- The table ---- */

typedef struct {
    int32_t first_tile;
    int32_t section_heads; /* query heads, a multiple of the tile's */
    int32_t q_start, q_len;
    int32_t kv_start; /* a row of dense KV, or a place in kv_indices */
    int32_t kv_len;
} tile_sequence_t;

/* Followed by its sequences. */
typedef struct {
    int32_t num_tiles, num_sequences;
    uint32_t tickets; /* for a persistent kernel to hand out tiles; 0 between runs */
    int32_t unused;
} tile_table_t;

typedef struct {
    int32_t tokens, heads; /* of a tile */
    int32_t keys;          /* of one step through them */
} tile_shape_t;

typedef struct {
    int32_t q_start;    /* the first token's row in q, o and lse */
    int32_t num_tokens; /* at least 1 */
    int32_t head;       /* the first query head */
    int32_t position;   /* of the first token; below 0 where queries outnumber keys */
    int32_t kv_start, kv_len;
    /* Step s covers shape.keys keys from s * shape.keys on. These are the steps with a key that
     * some row sees; if there is none, they are step 0 alone. */
    int32_t first_step, num_steps;
} tile_t;

/* The tile of `sequence` that starts at its token `token`. */
HOST_DEVICE tile_t tile_at(const attnd_attention_t *attention, const tile_shape_t *shape,
                           const tile_sequence_t *sequence, int32_t token, int32_t head) {
    tile_t tile;
    tile.q_start = sequence->q_start + token;
    tile.num_tokens =
        sequence->q_len - token < shape->tokens ? sequence->q_len - token : shape->tokens;
    tile.head = head;
    tile.position = token - sequence->q_len + sequence->kv_len;
    tile.kv_start = sequence->kv_start;
    tile.kv_len = sequence->kv_len;
    int32_t end = keys_end(attention, tile.position + tile.num_tokens - 1, tile.kv_len);
    tile.first_step = keys_begin(attention, tile.position) / shape->keys;
    tile.num_steps = end ? (end - 1) / shape->keys + 1 - tile.first_step : 1;
    return tile;
}

/* Tile number `index`. The search starts from sequence `*cursor`, which may be 0 or what an
 * earlier tile left there. */
HOST_DEVICE tile_t tile_find(const attnd_attention_t *attention, const tile_shape_t *shape,
                             const tile_table_t *table, int32_t index, int32_t *cursor) {
    const tile_sequence_t *sequences = (const tile_sequence_t *)(table + 1);
    int32_t at = *cursor, last = table->num_sequences - 1;
    for (int32_t leap = 1, rising = 1; leap > 0; leap = rising ? leap * 2 : leap / 2) {
        if (leap <= last - at && sequences[at + leap].first_tile <= index)
            at += leap;
        else
            rising = 0;
    }
    *cursor = at;

    tile_sequence_t sequence = sequences[at];
    uint32_t rank = (uint32_t)(index - sequence.first_tile), heads = (uint32_t)shape->heads;
    uint32_t depth = (uint32_t)(sequence.q_len - 1) / (uint32_t)shape->tokens + 1;
    uint32_t width = (uint32_t)sequence.section_heads / heads;
    uint32_t section = rank / (depth * width), first = section * width;
    uint32_t remaining = (uint32_t)attention->num_q_heads / heads - first;
    rank -= first * depth;
    width = remaining < width ? remaining : width;
    return tile_at(attention, shape, &sequence, (int32_t)(depth - 1 - rank / width) * shape->tokens,
                   (int32_t)((first + rank % width) * heads));
}

/* ---- For ops ---- */

typedef struct {
    attnd_attention_t attention; /* checked; tokens x heads is at most INT32_MAX */
    attnd_dtype_t kv_dtype;
    int32_t page_size; /* 0 for dense KV */
    int32_t batch_size;
    const int32_t *qo_indptr, *kv_starts;
    const int32_t *kv_lens; /* NULL: kv_starts is an indptr */
    int32_t min_q_len;      /* shorter sequences are left to the caller */
} tile_batch_t;

/* Checked, with every stride filled in. Dense KV is one page, with no kv_indices. */
typedef struct {
    attnd_rows_t q, o;
    attnd_pool_t k, v;
    const int32_t *kv_indices;
    float k_scale, v_scale; /* 1 unless the pools are FP8 */
    const float *sinks;
    float *lse;
} tile_tensors_t;

typedef struct {
    const struct tile_kernel *kernel;
    attnd_attention_t attention;
    attnd_dtype_t kv_dtype;
    int32_t page_size;
    tile_shape_t shape;
    int32_t num_tiles; /* INT32_MAX under `replayable` */
    int32_t num_slices;
    size_t table_offset, slices_offset;
} tile_plan_t;

/* Picks the GPU's kernel and appends to the plan's table, by a size that under `replayable`
 * depends on batch_size alone. Uses the plan's scratch 0. Leaves plan->info.kernel and
 * plan->info.num_slices to the caller. */
attnd_status_t tiles_plan(attnd_plan_t *plan, const tile_batch_t *batch, tile_plan_t *tiles);

/* Runs slice launch->slice, which is at most tiles->num_slices. */
attnd_status_t tiles_run(const attnd_plan_t *plan, const tile_plan_t *tiles,
                         const tile_tensors_t *tensors, const attnd_launch_t *launch);

/* ---- For kernels ---- */

/* A kernel's argument. It runs the tiles from first_tile up to end_tile or the table's num_tiles,
 * whichever is less. Under `replayable` end_tile is INT32_MAX, so its blocks must loop. */
typedef struct {
    attnd_attention_t attention;
    tile_shape_t shape;
    int32_t page_size; /* 0 for dense KV */
    int32_t first_tile, end_tile;
    tile_table_t *table;
    tile_tensors_t tensors;
} tile_args_t;

typedef struct tile_kernel {
    const char *name;
    family_t family;
    bool (*covers)(const tile_batch_t *batch); /* NULL: every batch */
    /* Under `replayable` the shape may depend on the batch's scalars alone. */
    tile_shape_t (*shape)(const attnd_plan_t *plan, const tile_batch_t *batch);
    /* For sizing slices: the tile rows that one SM holds at once, and the FLOP it does in 1 us. */
    int32_t rows_per_unit;
    double flop_per_us;
    attnd_status_t (*launch)(const attnd_plan_t *plan, const tile_plan_t *tiles,
                             const tile_args_t *args, const attnd_launch_t *launch);
} tile_kernel_t;

extern const tile_kernel_t tiles_sm90, tiles_portable;

/* The tiles of `rows` rows that waste the fewest on this batch: the number of heads to pack. */
int32_t tiles_choose_heads(const attnd_plan_t *plan, const tile_batch_t *batch, int32_t rows);

/* The steps of all tiles together, estimated: what a shape would cost. */
double tiles_count_steps(const tile_batch_t *batch, const tile_shape_t *shape);

/* tiles_plan with a given kernel. */
attnd_status_t tiles_plan_with(attnd_plan_t *plan, const tile_batch_t *batch,
                               const tile_kernel_t *kernel, tile_plan_t *tiles);

END_C
