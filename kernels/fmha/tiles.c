#include "kernels/fmha/tiles.h"

#include <math.h>
#include <string.h>

/* Sequences of more tiles than this count as equally long. */
enum { LENGTH_CLASSES = 256 };

/* What an SM sustains, roughly, across families and head sizes. */
static const double FLOP_PER_US = 2e6;

static int length_class(const attnd_fmha_problem_t *problem, int32_t sequence) {
    int64_t tiles = ceil_div(fmha_length(problem, sequence), FMHA_TILE_ROWS);
    return LENGTH_CLASSES - 1 - (int)min64(tiles, LENGTH_CLASSES - 1);
}

const int32_t *fmha_order_sequences(attnd_plan_t *plan) {
    const attnd_fmha_problem_t *problem = &plan->problem.fmha;
    int32_t *order = plan_scratch(plan, 0, (size_t)problem->batch_size * sizeof *order);
    if (!order)
        return NULL;
    int32_t starts[LENGTH_CLASSES + 1] = {0};
    for (int32_t b = 0; b < problem->batch_size; b++)
        starts[length_class(problem, b) + 1]++;
    for (int i = 0; i < LENGTH_CLASSES; i++)
        starts[i + 1] += starts[i];
    for (int32_t b = 0; b < problem->batch_size; b++)
        order[starts[length_class(problem, b)]++] = b;
    return order;
}

double fmha_estimate_us(const attnd_plan_t *plan, double scores, int products) {
    return 2.0 * products * plan->problem.fmha.head_dim * scores /
           (FLOP_PER_US * plan->device->num_units);
}

int32_t fmha_count_slices(const attnd_plan_t *plan, int products) {
    const attnd_fmha_problem_t *problem = &plan->problem.fmha;
    if (plan->options.slice_us == 0 || plan->options.replayable)
        return 1;
    double scores = 0;
    for (int32_t b = 0; b < problem->batch_size; b++)
        scores += pow(fmha_length(problem, b), 2) * problem->num_heads / (problem->causal ? 2 : 1);
    int units = plan->device->num_units;
    double us = fmha_estimate_us(plan, scores, products);
    /* A slice keeps enough tiles to fill the GPU. */
    double waves = (double)fmha_tokens(problem) * problem->num_heads / (2 * FMHA_TILE_ROWS * units);
    return (int32_t)fmax(1, fmin(ceil(us / plan->options.slice_us), waves));
}

/* Under a causal mask the last rows cost the most, so they come first. */
static fmha_tile_t *add_tiles(fmha_tile_t *tile, const attnd_fmha_problem_t *problem, int32_t b) {
    int32_t length = fmha_length(problem, b);
    for (int32_t i = (int32_t)ceil_div(length, FMHA_TILE_ROWS) - 1; i >= 0; i--)
        *tile++ = (fmha_tile_t){problem->cu_seqlens[b], length, b, i * FMHA_TILE_ROWS};
    return tile;
}

/* In the backward pass a tile also meets the queries after it, so there all cost the same. */
static double tile_scores(const fmha_tile_t *tile, bool ends_at_diagonal) {
    double keys =
        ends_at_diagonal ? fmin(tile->length, tile->first + FMHA_TILE_ROWS) : tile->length;
    return keys * FMHA_TILE_ROWS;
}

/* Cuts the items into slices of like cost, between whole waves. */
static attnd_status_t write_slices(attnd_plan_t *plan, int products, bool is_forward) {
    const attnd_fmha_problem_t *problem = &plan->problem.fmha;
    fmha_tiles_t *state = PLAN_STATE(plan, fmha_tiles_t);
    int64_t wave = 2L * plan->device->num_units, waves = ceil_div(state->num_items, wave);
    int32_t *ends = plan_scratch(plan, 1, (size_t)waves * sizeof *ends), count = 0;
    if (!ends)
        return ATTND_OUT_OF_MEMORY;
    const fmha_tile_t *tiles = PLAN_TABLE(plan, fmha_tile_t, state->tiles_offset);
    double us = 0, share = problem->causal && !is_forward ? 0.5 : 1;
    for (int64_t item = 0; item < state->num_items; item += wave) {
        double scores =
            tile_scores(&tiles[item / problem->num_heads], problem->causal && is_forward);
        us += fmha_estimate_us(plan, share * scores * (double)wave, products);
        if (us >= plan->options.slice_us || item + wave >= state->num_items) {
            ends[count++] = (int32_t)min64(item + wave, state->num_items);
            us = 0;
        }
    }
    plan->info.num_slices = count;
    TRY(plan_table_add(plan, (size_t)count * sizeof *ends, &state->slice_ends_offset));
    memcpy(PLAN_TABLE(plan, int32_t, state->slice_ends_offset), ends, (size_t)count * sizeof *ends);
    return ATTND_OK;
}

static attnd_status_t plan_tiles(attnd_plan_t *plan, int products, bool is_forward) {
    const attnd_fmha_problem_t *problem = &plan->problem.fmha;
    fmha_tiles_t *state = PLAN_STATE(plan, fmha_tiles_t);
    size_t num_tiles = 0, header_offset;
    for (int32_t b = 0; b < problem->batch_size; b++)
        num_tiles += (size_t)ceil_div(fmha_length(problem, b), FMHA_TILE_ROWS);
    state->num_items = (int32_t)num_tiles * problem->num_heads;

    size_t cu_seqlens_bytes = ((size_t)problem->batch_size + 1) * sizeof(int32_t);
    TRY(plan_table_add(plan, sizeof(fmha_header_t), &header_offset));
    TRY(plan_table_add(plan, cu_seqlens_bytes, &state->cu_seqlens_offset));
    TRY(plan_table_add(plan, num_tiles * sizeof(fmha_tile_t), &state->tiles_offset));
    *PLAN_TABLE(plan, fmha_header_t, header_offset) =
        (fmha_header_t){state->num_items, fmha_longest(problem)};
    memcpy(PLAN_TABLE(plan, int32_t, state->cu_seqlens_offset), problem->cu_seqlens,
           cu_seqlens_bytes);

    const int32_t *order = fmha_order_sequences(plan);
    if (!order)
        return ATTND_OUT_OF_MEMORY;
    fmha_tile_t *tile = PLAN_TABLE(plan, fmha_tile_t, state->tiles_offset);
    for (int32_t i = 0; i < problem->batch_size; i++)
        tile = add_tiles(tile, problem, order[i]);
    return fmha_count_slices(plan, products) > 1 ? write_slices(plan, products, is_forward)
                                                 : ATTND_OK;
}

attnd_status_t fmha_plan_tiles_forward(attnd_plan_t *plan) {
    return plan_tiles(plan, 2, true);
}

attnd_status_t fmha_plan_tiles_backward(attnd_plan_t *plan) {
    const attnd_fmha_problem_t *problem = &plan->problem.fmha;
    plan_workspace_add(plan,
                       (size_t)fmha_tokens(problem) * (size_t)problem->num_heads * sizeof(float));
    return plan_tiles(plan, 7, false);
}
