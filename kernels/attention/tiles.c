/* The planner of tiles.h. Its work grows with the sequences, not the tiles, unless it slices. */
#include "kernels/attention/tiles.h"

#include "core/dtype.h"

#include <string.h>

static const tile_kernel_t *const kernels[] = {
#if ATTND_HAVE_SM90
    &tiles_sm90,
#endif
#if ATTND_HAVE_CUDA
    &tiles_portable,
#endif
    NULL,
};

static bool takes(const tile_batch_t *batch, int32_t b) {
    int32_t q_len = batch->qo_indptr[b + 1] - batch->qo_indptr[b];
    return q_len > 0 && q_len >= batch->min_q_len;
}

static tile_sequence_t sequence_of(const tile_batch_t *batch, int32_t b) {
    const int32_t *starts = batch->kv_starts;
    return (tile_sequence_t){
        .q_start = batch->qo_indptr[b],
        .q_len = batch->qo_indptr[b + 1] - batch->qo_indptr[b],
        .kv_start = starts[b],
        .kv_len = batch->kv_lens ? batch->kv_lens[b] : starts[b + 1] - starts[b],
    };
}

/* The tiles of one head. */
static int32_t depth_of(const tile_sequence_t *sequence, const tile_shape_t *shape) {
    return (sequence->q_len - 1) / shape->tokens + 1;
}

static int32_t steps_at(const attnd_attention_t *attention, const tile_shape_t *shape,
                        const tile_sequence_t *sequence, int32_t row) {
    return tile_at(attention, shape, sequence, row * shape->tokens, 0).num_steps;
}

/* ---- Shapes ---- */

double tiles_count_steps(const tile_batch_t *batch, const tile_shape_t *shape) {
    const attnd_attention_t *attention = &batch->attention;
    double steps = 0;
    for (int32_t b = 0; b < batch->batch_size; b++) {
        if (!takes(batch, b))
            continue;
        tile_sequence_t sequence = sequence_of(batch, b);
        int32_t depth = depth_of(&sequence, shape);
        /* The mean of the two middle tiles is exact for a triangle, and close for a window. */
        steps += 0.5 * depth *
                 (steps_at(attention, shape, &sequence, (depth - 1) / 2) +
                  steps_at(attention, shape, &sequence, depth / 2));
    }
    return steps * attention->num_q_heads / shape->heads;
}

int32_t tiles_choose_heads(const attnd_plan_t *plan, const tile_batch_t *batch, int32_t rows) {
    int32_t group = batch->attention.num_q_heads / batch->attention.num_kv_heads;
    int32_t even = (int32_t)min64(group & -group, rows & -rows); /* leaves no row unused */
    int32_t most = (int32_t)min64(group, rows);
    while (group % most)
        most--;
    if (most == even || plan->options.replayable || plan->options.batch_invariant)
        return even;
    tile_shape_t even_shape = {rows / even, even, rows}, most_shape = {rows / most, most, rows};
    return tiles_count_steps(batch, &most_shape) < tiles_count_steps(batch, &even_shape) ? most
                                                                                         : even;
}

/* ---- The order of tiles ---- */

enum { LENGTH_CLASSES = 128 };

/* Four classes to an octave of the keys that a tile may see, the longest first. */
static int length_class(const attnd_attention_t *attention, const tile_sequence_t *sequence) {
    int32_t position =
        attention->causal ? sequence->kv_len - 1 : sequence->kv_len - sequence->q_len;
    uint32_t keys = (uint32_t)(sequence->kv_len - keys_begin(attention, position)) + 4;
    int octave = 31 - __builtin_clz(keys);
    return LENGTH_CLASSES - 1 - (4 * octave + (int)(keys >> (octave - 2) & 3));
}

/* A counting sort. Returns the number of sequences. */
static int32_t sort_sequences(const tile_batch_t *batch, tile_sequence_t *sorted) {
    int32_t starts[LENGTH_CLASSES + 1] = {0};
    for (int32_t b = 0; b < batch->batch_size; b++) {
        tile_sequence_t sequence = sequence_of(batch, b);
        starts[length_class(&batch->attention, &sequence) + 1] += takes(batch, b);
    }
    for (int i = 0; i < LENGTH_CLASSES; i++)
        starts[i + 1] += starts[i];
    for (int32_t b = 0; b < batch->batch_size; b++) {
        tile_sequence_t sequence = sequence_of(batch, b);
        if (takes(batch, b))
            sorted[starts[length_class(&batch->attention, &sequence)]++] = sequence;
    }
    return starts[LENGTH_CLASSES];
}

/* Hopper's L2 is two halves that each keep their own copy, and Q and O pass through as well. */
static int32_t section_heads(const attnd_plan_t *plan, const tile_batch_t *batch, int32_t kv_len) {
    const attnd_attention_t *attention = &batch->attention;
    int64_t key_bytes =
        (attention->head_dim + attention->head_dim_v) * (int64_t)dtype_size(batch->kv_dtype);
    int64_t fitting = (int64_t)plan->device->l2_bytes / 3 / (max64(kv_len, 1) * key_bytes);
    int64_t sections = ceil_div(attention->num_kv_heads, max64(fitting, 1));
    return (int32_t)ceil_div(attention->num_kv_heads, sections) *
           (attention->num_q_heads / attention->num_kv_heads);
}

static attnd_status_t write_table(attnd_plan_t *plan, const tile_batch_t *batch,
                                  tile_plan_t *tiles) {
    size_t room = 0;
    for (int32_t b = 0; b < batch->batch_size; b++)
        room += plan->options.replayable || takes(batch, b);
    TRY(plan_table_add(plan, sizeof(tile_table_t) + room * sizeof(tile_sequence_t),
                       &tiles->table_offset));
    tile_table_t *table = PLAN_TABLE(plan, tile_table_t, tiles->table_offset);
    tile_sequence_t *sequences = (tile_sequence_t *)(table + 1);
    table->num_sequences = sort_sequences(batch, sequences);
    int32_t width = batch->attention.num_q_heads / tiles->shape.heads;
    for (int32_t i = 0; i < table->num_sequences; i++) {
        sequences[i].first_tile = table->num_tiles;
        sequences[i].section_heads = section_heads(plan, batch, sequences[i].kv_len);
        table->num_tiles += depth_of(&sequences[i], &tiles->shape) * width;
    }
    tiles->num_tiles = table->num_tiles;
    return ATTND_OK;
}

/* ---- Slices ---- */

enum { WAVE_SAMPLES = 3 };

/* A slice may run this far over, so that the mean slice is as long as asked. */
static const double SLICE_SLACK = 1.15;

/* Cuts between whole waves of tiles, so that all workers end a slice together. The table gets the
 * end of each slice. */
static attnd_status_t write_slices(attnd_plan_t *plan, const tile_batch_t *batch,
                                   tile_plan_t *tiles) {
    const tile_shape_t *shape = &tiles->shape;
    const attnd_attention_t *attention = &batch->attention;
    int32_t rows = shape->tokens * shape->heads;
    int64_t wave = max64((int64_t)plan->device->num_units * tiles->kernel->rows_per_unit / rows, 1);
    double step_flop = 2.0 * tiles->kernel->rows_per_unit * shape->keys *
                       (attention->head_dim + attention->head_dim_v);
    double slice_steps = plan->options.slice_us * tiles->kernel->flop_per_us / step_flop;

    int32_t *ends = plan_scratch(plan, 0, (size_t)(tiles->num_tiles / wave + 1) * sizeof *ends);
    if (!ends)
        return ATTND_OUT_OF_MEMORY;
    const tile_table_t *table = PLAN_TABLE(plan, tile_table_t, tiles->table_offset);
    int32_t count = 0, cursor = 0;
    double steps = 0;
    for (int64_t first = 0; first < tiles->num_tiles; first += wave) {
        /* A few tiles stand for the wave. Starting one costs up to a step. */
        double mean = 0, longest = 0;
        for (int i = 0; i < WAVE_SAMPLES; i++) {
            int32_t index =
                (int32_t)min64(first + i * (wave - 1) / (WAVE_SAMPLES - 1), tiles->num_tiles - 1);
            double tile_steps = 1 + tile_find(attention, shape, table, index, &cursor).num_steps;
            mean += tile_steps / WAVE_SAMPLES;
            longest = tile_steps > longest ? tile_steps : longest;
        }
        if (steps > 0 && steps + longest > SLICE_SLACK * slice_steps) {
            ends[count++] = (int32_t)first;
            steps = 0;
        }
        steps += mean;
    }
    ends[count++] = tiles->num_tiles;

    tiles->num_slices = count;
    TRY(plan_table_add(plan, (size_t)count * sizeof *ends, &tiles->slices_offset));
    memcpy(PLAN_TABLE(plan, int32_t, tiles->slices_offset), ends, (size_t)count * sizeof *ends);
    return ATTND_OK;
}

/* ---- Planning and running ---- */

attnd_status_t tiles_plan_with(attnd_plan_t *plan, const tile_batch_t *batch,
                               const tile_kernel_t *kernel, tile_plan_t *tiles) {
    *tiles = (tile_plan_t){
        .kernel = kernel,
        .attention = batch->attention,
        .kv_dtype = batch->kv_dtype,
        .page_size = batch->page_size,
        .shape = kernel->shape(plan, batch),
        .num_slices = 1,
    };
    TRY(write_table(plan, batch, tiles));
    if (plan->options.replayable) {
        tiles->num_tiles = INT32_MAX;
        return ATTND_OK;
    }
    return plan->options.slice_us ? write_slices(plan, batch, tiles) : ATTND_OK;
}

attnd_status_t tiles_plan(attnd_plan_t *plan, const tile_batch_t *batch, tile_plan_t *tiles) {
    for (const tile_kernel_t *const *kernel = kernels; *kernel; kernel++)
        if ((*kernel)->family >= plan->device->family &&
            (!(*kernel)->covers || (*kernel)->covers(batch)))
            return tiles_plan_with(plan, batch, *kernel, tiles);
    return INVALID("no %s kernel covers this %s problem", attnd_device_family(plan->device),
                   plan->op);
}

attnd_status_t tiles_run(const attnd_plan_t *plan, const tile_plan_t *tiles,
                         const tile_tensors_t *tensors, const attnd_launch_t *launch) {
    tile_args_t args = {
        .attention = tiles->attention,
        .shape = tiles->shape,
        .page_size = tiles->page_size,
        .end_tile = tiles->num_tiles,
        .table = (tile_table_t *)((char *)launch->table + tiles->table_offset),
        .tensors = *tensors,
    };
    if (launch->slice && tiles->num_slices > 1) {
        const int32_t *ends = PLAN_TABLE(plan, int32_t, tiles->slices_offset);
        args.first_tile = launch->slice > 1 ? ends[launch->slice - 2] : 0;
        args.end_tile = ends[launch->slice - 1];
    }
    if (args.first_tile == args.end_tile)
        return ATTND_OK;
    return tiles->kernel->launch(plan, tiles, &args, launch);
}
