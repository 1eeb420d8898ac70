/* The table that the forward kernels and the portable backward kernel work through.
 *
 * A tile is up to FMHA_TILE_ROWS rows of one sequence, and item i is head i % H of tile i / H.
 * Longer sequences come first, and a sequence's tiles stay together so that L2 holds its keys. */
#pragma once

#include "kernels/fmha/fmha.h"

BEGIN_C

enum { FMHA_TILE_ROWS = 128 };

typedef struct {
    int32_t start, length; /* of the sequence, in tokens */
    int32_t sequence;
    int32_t first; /* the tile's first row in the sequence */
} fmha_tile_t;

/* The table is this header, cu_seqlens, the tiles, and the item at which each slice ends. */
typedef struct {
    int32_t num_items, longest;
} fmha_header_t;

/* The plan's state. */
typedef struct {
    size_t cu_seqlens_offset, tiles_offset, slice_ends_offset;
    int32_t num_items;
} fmha_tiles_t;

attnd_status_t fmha_plan_tiles_forward(attnd_plan_t *plan);

/* The workspace holds rowsum(dO O), as FP32 [T, H]. */
attnd_status_t fmha_plan_tiles_backward(attnd_plan_t *plan);

/* The sequences, longest first to within a tile, in the plan's scratch 0. NULL if memory is short.
 */
const int32_t *fmha_order_sequences(attnd_plan_t *plan);

/* Roughly how long the whole GPU takes over so many scores, at `products` matrix products each. */
double fmha_estimate_us(const attnd_plan_t *plan, double scores, int products);

/* How many slices the plan's options ask for, of such a pass. */
int32_t fmha_count_slices(const attnd_plan_t *plan, int products);

END_C
