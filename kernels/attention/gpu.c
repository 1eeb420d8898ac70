#include "kernels/attention/gpu.h"

#include "core/dtype.h"
#include "kernels/device/l2.h"

#include <string.h>

/* The workspace for splits, for each SM. A replayable plan has no bounds to size a captured buffer
 * by, so it keeps to what callers were told to reserve. */
enum { SPLIT_BYTES = 480 << 10, REPLAYABLE_SPLIT_BYTES = 144 << 10 };

/* Whether kernels and shapes must not depend on the lengths. */
static bool is_fixed(const attnd_plan_t *plan, const gpu_problem_t *problem) {
    return plan->options.replayable || plan->options.batch_invariant || !problem->lengths.qo_indptr;
}

static int32_t group_size(const attnd_attention_t *attention) {
    return attention->num_q_heads / attention->num_kv_heads;
}

/* Of one key and its value, in one head. */
static size_t key_bytes(const gpu_problem_t *problem) {
    const attnd_attention_t *attention = &problem->attention;
    return (size_t)(attention->head_dim + attention->head_dim_v) * dtype_size(problem->kv_dtype);
}

/* ---- Shapes ---- */

static tile_shape_t shape_with(const attnd_plan_t *plan, const gpu_problem_t *problem,
                               const tile_design_t *design, int32_t heads) {
    const attnd_attention_t *attention = &problem->attention;
    return (tile_shape_t){
        .tokens = design->groups * (design->group_rows / heads),
        .heads = heads,
        .keys = design->keys,
        .columns = design->columns,
        .head_blocks = blocks_of(attention->num_q_heads, heads),
        .column_blocks = blocks_of(attention->head_dim_v, design->columns),
        /* Hopper's L2 is two halves that each keep their own copy, and Q and O pass through too. */
        .l2_keys = (int32_t)(plan->device->l2_bytes / 3 / key_bytes(problem)),
    };
}

/* The steps of all the prefill kernel's tiles, estimated: what a shape would cost. */
static double count_steps(const schedule_t *schedule, const tile_shape_t *shape) {
    double steps = 0;
    for (int32_t b = 0; b < schedule->batch_size; b++) {
        segment_t segment = sequence_segment(&schedule->lengths, b);
        if (segment.q_len <= schedule->decode_q_len)
            continue;
        /* The mean of the two middle tiles is exact for a triangle, and close for a window. */
        int32_t depth = blocks_of(segment.q_len, shape->tokens);
        for (int32_t middle = depth - 1; middle <= depth; middle++)
            steps += 0.5 * tiles_of(&segment, shape) *
                     steps_at(&schedule->attention, shape, &segment, middle / 2 * shape->tokens);
    }
    return steps;
}

/* The most heads that `rows` rows can hold. A tile may not span two KV heads. */
static int32_t most_heads(const attnd_attention_t *attention, int32_t rows) {
    int32_t group = group_size(attention), heads = blocks_of(group, blocks_of(group, rows));
    while (attention->num_kv_heads > 1 && group % heads)
        heads--;
    return heads;
}

/* Packing the most heads reads KV least often, but may leave rows unused. */
static tile_shape_t choose_shape(const attnd_plan_t *plan, const gpu_problem_t *problem,
                                 const schedule_t *schedule, const tile_design_t *design) {
    enum { FEW_TOKENS = 8 };
    int32_t group = group_size(&problem->attention), rows = design->group_rows;
    tile_shape_t even = shape_with(plan, problem, design, min32(group & -group, rows));
    tile_shape_t most = shape_with(plan, problem, design, most_heads(&problem->attention, rows));
    if (most.heads == even.heads)
        return even;
    if (!is_fixed(plan, problem))
        return count_steps(schedule, &most) < count_steps(schedule, &even) ? most : even;
    bool short_chunks = !plan->options.batch_invariant && !problem->lengths.qo_indptr &&
                        problem->bounds.max_rows <= (int64_t)FEW_TOKENS * problem->batch_size;
    return short_chunks || rows % most.heads <= rows / 10 ? most : even;
}

/* Clusters halve the reads from L2, which saves power and so time. They pay where their taller
 * tiles add few masked steps, and the launch is long enough to make up for their slower start. */
static bool clusters_pay(const attnd_plan_t *plan, const gpu_problem_t *problem,
                         const schedule_t *schedule, const tile_shape_t *single) {
    enum { LONG_CHUNK_TILES = 64, LEAST_STEPS = 24 };
    const double GAIN = 1.02;
    if (plan->options.replayable || plan->options.batch_invariant)
        return false;
    if (!problem->lengths.qo_indptr)
        return problem->bounds.max_rows >=
               (int64_t)LONG_CHUNK_TILES * single->tokens * problem->batch_size;
    tile_shape_t both = *single;
    both.tokens *= 2;
    double steps = count_steps(schedule, single);
    return steps >= LEAST_STEPS * plan->device->num_units &&
           2 * count_steps(schedule, &both) < GAIN * steps;
}

static tile_costs_t costs_of(const attnd_plan_t *plan, const gpu_problem_t *problem,
                             const tile_design_t *design, const tile_shape_t *shape) {
    float bytes_per_us = (float)plan->device->dram_bytes_per_us;
    return (tile_costs_t){
        .workers = design->workers,
        .step_us = design->step_us,
        .tile_us = design->tile_us,
        .read_us = (float)(key_bytes(problem) * shape->keys) / bytes_per_us,
    };
}

/* ---- Kernels ---- */

/* The decode kernel starts about 5 us sooner than the other, but reads KV once for each tile of 16
 * rows. Whether it would read little of it twice. */
static bool rereads_little(const gpu_problem_t *problem, const tile_shape_t *shape) {
    const double MOST_BYTES = 32e6, TILE_BYTES = 40e3; /* the second for starting a tile */
    const attnd_attention_t *attention = &problem->attention;
    double bytes = 0, step_bytes = (double)(shape->keys * key_bytes(problem));
    for (int32_t b = 0; b < problem->batch_size; b++) {
        segment_t segment = sequence_segment(&problem->lengths, b);
        if (segment.q_len > 0)
            bytes += (tiles_of(&segment, shape) - attention->num_kv_heads) *
                     (TILE_BYTES + step_bytes * steps_of(attention, shape, &segment).mean);
    }
    return bytes <= MOST_BYTES;
}

/* A prefill kernel that streams takes short chunks along whenever it runs anyway, so that their
 * reads overlap the others' products. */
static int32_t choose_decode_q_len(const attnd_plan_t *plan, const gpu_problem_t *problem,
                                   const tile_design_t *prefill, const tile_shape_t *decode) {
    int32_t one_tile = decode->head_blocks > problem->attention.num_kv_heads ? 0 : decode->tokens;
    bool shares = problem->prefixes || problem->finds_prefixes;
    if (plan->options.batch_invariant)
        return one_tile;
    if (!problem->lengths.qo_indptr) {
        /* No more rows than sequences make a decode step, which a second launch would delay. */
        if (one_tile && !shares && problem->bounds.max_rows <= problem->batch_size)
            return INT32_MAX;
    } else if (plan->options.replayable) {
        return one_tile;
    } else if (!shares && rereads_little(problem, decode)) {
        return INT32_MAX;
    }
    return prefill->streams ? 0 : one_tile;
}

static void choose_kernels(attnd_plan_t *plan, const gpu_problem_t *problem, gpu_plan_t *gpu) {
    schedule_t *schedule = &gpu->schedule;
    tile_design_t prefill = gpu->kernels[PREFILL_KERNEL]->design(plan->device, problem);
    if (gpu->kernels[DECODE_KERNEL]) {
        tile_design_t decode = gpu->kernels[DECODE_KERNEL]->design(plan->device, problem);
        tile_shape_t *shape = &schedule->shapes[DECODE_KERNEL];
        *shape =
            shape_with(plan, problem, &decode, most_heads(&problem->attention, decode.group_rows));
        schedule->costs[DECODE_KERNEL] = costs_of(plan, problem, &decode, shape);
        schedule->decode_q_len = choose_decode_q_len(plan, problem, &prefill, shape);
    }
    if (schedule->decode_q_len == 0)
        gpu->kernels[DECODE_KERNEL] = NULL;

    tile_shape_t *shape = &schedule->shapes[PREFILL_KERNEL];
    *shape = choose_shape(plan, problem, schedule, &prefill);
    if (prefill.clusters && prefill.workers > 1 && clusters_pay(plan, problem, schedule, shape)) {
        shape->tokens *= 2;
        prefill.workers /= 2;
    }
    schedule->costs[PREFILL_KERNEL] = costs_of(plan, problem, &prefill, shape);
    if (schedule->decode_q_len == INT32_MAX) {
        gpu->kernels[PREFILL_KERNEL] = NULL;
        plan->info.kernel = gpu->kernels[DECODE_KERNEL]->name;
    }
}

/* ---- The table and the workspace ---- */

/* Lays the table out from `base`, and returns its size. */
static size_t lay_out_table(const gpu_plan_t *gpu, void *base, tile_table_t *table) {
    size_t segments = (size_t)gpu->num_segments, merges = (size_t)gpu->schedule.batch_size;
    const size_t sizes[] = {
        sizeof(tile_counts_t),        segments * sizeof(int32_t),
        segments * sizeof(segment_t), merges * sizeof(int32_t),
        merges * sizeof(merge_t),     gpu->num_prefix_tokens * sizeof(int32_t),
    };
    void *parts[COUNT_OF(sizes)];
    size_t end = 0;
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        parts[i] = base ? (char *)base + end : NULL;
        end += (size_t)round_up((int64_t)sizes[i], 16);
    }
    *table = (tile_table_t){
        .counts = parts[0],
        .num_segments = gpu->num_segments,
        .first_tiles = parts[1],
        .segments = parts[2],
        .num_merges = gpu->schedule.batch_size,
        .first_merged = parts[3],
        .merges = parts[4],
        .prefix_tokens = parts[5],
    };
    return end;
}

static size_t slot_bytes(const attnd_attention_t *attention) {
    return (size_t)attention->num_q_heads * partial_floats(attention) * sizeof(float);
}

/* The most slots that splits by invariant_splits can take within the problem's bounds. */
static int64_t most_invariant_slots(const gpu_problem_t *problem, const gpu_plan_t *gpu) {
    int64_t slots = 0;
    for (int kernel = 0; kernel < NUM_KERNELS && gpu->kernels[kernel]; kernel++) {
        const tile_shape_t *shape = &gpu->schedule.shapes[kernel];
        const tile_costs_t *costs = &gpu->schedule.costs[kernel];
        int32_t splits = invariant_splits(
            costs, blocks_of(problem->bounds.max_kv_len, shape->keys) + 1, shape->head_blocks);
        int64_t each = kernel == DECODE_KERNEL
                           ? (int64_t)gpu->schedule.decode_q_len * splits
                           : (int64_t)costs->workers / shape->head_blocks * shape->tokens;
        slots += splits > 1
                     ? min64((int64_t)problem->bounds.max_rows * splits, each * problem->batch_size)
                     : 0;
    }
    return slots;
}

static int64_t most_slots(const attnd_plan_t *plan, const gpu_problem_t *problem,
                          const gpu_plan_t *gpu) {
    enum { SHARING_TOKENS = 4 }; /* of each sequence, that have room beyond that for splits */
    if (plan->options.batch_invariant)
        return gpu->on_device ? most_invariant_slots(problem, gpu) : INT32_MAX;
    size_t unit_bytes =
        plan->options.replayable && !gpu->on_device ? REPLAYABLE_SPLIT_BYTES : SPLIT_BYTES;
    int64_t slots =
        (int64_t)(unit_bytes * plan->device->num_units / slot_bytes(&problem->attention));
    if (gpu->on_device)
        slots = min64(slots, (int64_t)problem->bounds.max_rows * 2 * MAX_SPLITS);
    if (unit_bytes == SPLIT_BYTES)
        slots += 2 * min64(gpu->num_prefix_tokens, (int64_t)SHARING_TOKENS * problem->batch_size);
    return slots;
}

/* ---- Slices ---- */

/* The steps of tile number `index`. `*cursor` is at or before its segment. */
static int32_t steps_of_tile(const schedule_t *schedule, int kernel, int32_t index,
                             int32_t *cursor) {
    const tile_table_t *table = &schedule->table;
    while (*cursor + 1 < table->num_segments && table->first_tiles[*cursor + 1] <= index)
        ++*cursor;
    const segment_t *segment = &table->segments[*cursor];
    int32_t split;
    tile_t tile = tile_of_rank(&schedule->attention, &schedule->shapes[kernel], segment,
                               (uint32_t)(index - table->first_tiles[*cursor]), &split);
    tile_keep_split(&tile, &schedule->shapes[kernel], split, segment->splits);
    return tile.num_steps;
}

/* Cuts between whole waves of tiles, so that all workers end a slice together. The table gets the
 * end of each slice. */
static attnd_status_t write_slices(attnd_plan_t *plan, const schedule_t *schedule,
                                   gpu_plan_t *gpu) {
    enum { WAVE_SAMPLES = 3 };
    const double SLACK = 1.15; /* a slice may run over, so that the mean one is as long as asked */
    int32_t count = 0, cursor = 0, *ends = NULL;
    int64_t first = 0;
    double us = 0;
    for (int kernel = 0; kernel < NUM_KERNELS; kernel++) {
        const tile_costs_t *costs = &schedule->costs[kernel];
        int32_t end = gpu->counts.tile_ends[kernel];
        double step_us =
            kernel == DECODE_KERNEL ? costs->read_us * (float)costs->workers : costs->step_us;
        for (; first < end; first = min64(first + costs->workers, end)) {
            double mean = 0, longest = 0;
            for (int i = 0; i < WAVE_SAMPLES; i++) {
                int64_t index =
                    min64(first + i * (costs->workers - 1) / (WAVE_SAMPLES - 1), end - 1);
                double tile_us = costs->tile_us +
                                 step_us * steps_of_tile(schedule, kernel, (int32_t)index, &cursor);
                mean += tile_us / WAVE_SAMPLES;
                longest = fmax(longest, tile_us);
            }
            if (!(ends = plan_scratch(plan, 1, (size_t)(count + 2) * sizeof *ends)))
                return ATTND_OUT_OF_MEMORY;
            if (us > 0 && us + longest > SLACK * plan->options.slice_us) {
                ends[count++] = (int32_t)first;
                us = 0;
            }
            us += mean;
        }
    }
    if (count == 0)
        return ATTND_OK;
    ends[count++] = (int32_t)first;
    plan->info.num_slices = count;
    TRY(plan_table_add(plan, (size_t)count * sizeof *ends, &gpu->slices_offset));
    memcpy(PLAN_TABLE(plan, int32_t, gpu->slices_offset), ends, (size_t)count * sizeof *ends);
    return ATTND_OK;
}

/* ---- Planning ---- */

/* Under a window, rows see different parts of a prefix. */
static bool may_share(const attnd_plan_t *plan, const gpu_problem_t *problem) {
    return (problem->prefixes || problem->finds_prefixes) && !plan->options.batch_invariant &&
           !problem->attention.window;
}

static attnd_status_t plan_on_host(attnd_plan_t *plan, gpu_plan_t *gpu, int32_t *slots) {
    schedule_t schedule = gpu->schedule;
    lay_out_table(gpu, plan->table.data, &schedule.table);
    schedule_scratch_t *scratch = plan_scratch(
        plan, 0,
        schedule_scratch_bytes(schedule.batch_size, gpu->num_segments > schedule.batch_size));
    if (!scratch)
        return ATTND_OUT_OF_MEMORY;
    schedule_tiles(&schedule, scratch, schedule.prefixes);
    if (scratch->slots < 0)
        return INVALID("the batch needs more workspace than any device has; send fewer sequences");
    if (!plan->options.replayable || plan->options.batch_invariant)
        *slots = scratch->slots;
    if (scratch->longest[PREFILL_KERNEL] == 0 && gpu->kernels[DECODE_KERNEL])
        plan->info.kernel = gpu->kernels[DECODE_KERNEL]->name;
    if (plan->options.replayable)
        return ATTND_OK;
    gpu->counts = *schedule.table.counts;
    return plan->options.slice_us ? write_slices(plan, &schedule, gpu) : ATTND_OK;
}

attnd_status_t gpu_attention_plan_with(attnd_plan_t *plan, const gpu_problem_t *given,
                                       const tile_kernel_t *prefill, const tile_kernel_t *decode) {
    gpu_problem_t problem = *given;
    bool shares = may_share(plan, given), on_device = !problem.lengths.qo_indptr;
    if (!shares)
        problem.prefixes = NULL;
    int32_t sharing_q_len = max32(MAX_SHARING_ROWS / group_size(&problem.attention), 1);
    int64_t rows = on_device                  ? problem.bounds.max_rows
                   : plan->options.replayable ? INT32_MAX
                                              : problem.lengths.qo_indptr[problem.batch_size];
    /* A replayable table keeps its layout whether or not a batch has prefixes. */
    bool has_room = shares || (plan->options.replayable && problem.page_size && !on_device);
    gpu_plan_t *gpu = PLAN_STATE(plan, gpu_plan_t);
    *gpu = (gpu_plan_t){
        .kernels = {prefill, decode},
        .schedule = {.attention = problem.attention,
                     .batch_size = problem.batch_size,
                     .lengths = problem.lengths,
                     .prefixes = problem.prefixes,
                     .sharing_q_len = sharing_q_len,
                     .slot_us = (float)(2.2 * (double)slot_bytes(&problem.attention) /
                                        plan->device->dram_bytes_per_us),
                     .evict_first_us = (float)(l2_evict_first_bytes(plan->device) /
                                               plan->device->dram_bytes_per_us),
                     .batch_invariant = plan->options.batch_invariant},
        .kv_dtype = problem.kv_dtype,
        .page_size = problem.page_size,
        .on_device = on_device,
        .finds_prefixes = shares && on_device,
        .counts = {.tile_ends = {INT32_MAX, INT32_MAX}, .num_merged = (int32_t)rows},
        .num_segments = has_room ? 2 * problem.batch_size : problem.batch_size,
        .num_prefix_tokens =
            shares ? (int32_t)min64(rows, (int64_t)sharing_q_len * problem.batch_size) : 0,
    };
    plan->info.kernel = prefill->name;
    if (problem.batch_size == 0 || rows == 0) {
        gpu->counts = (tile_counts_t){0};
        gpu->on_device = false;
        return ATTND_OK;
    }
    choose_kernels(plan, &problem, gpu);
    int64_t most = most_slots(plan, &problem, gpu);
    if (most > INT32_MAX)
        return INVALID("the batch needs more workspace than any device has; send fewer sequences");
    int32_t slots = gpu->schedule.max_slots = (int32_t)most;

    size_t offset;
    TRY(plan_table_add(plan, lay_out_table(gpu, NULL, &gpu->schedule.table), &offset));
    if (!on_device)
        TRY(plan_on_host(plan, gpu, &slots));
    plan_workspace_add(plan, (size_t)slots * slot_bytes(&problem.attention));
    if (on_device) {
        gpu->scratch_offset =
            plan_workspace_add(plan, schedule_scratch_bytes(problem.batch_size, shares));
        gpu->prefixes_offset =
            plan_workspace_add(plan, sizeof(attnd_shared_prefix_t) * problem.batch_size);
    }
    return ATTND_OK;
}

tile_args_t gpu_attention_args(const attnd_plan_t *plan, int kernel, const attnd_launch_t *launch) {
    const gpu_plan_t *gpu = PLAN_STATE(plan, const gpu_plan_t);
    const int32_t *ends = gpu->counts.tile_ends;
    tile_args_t args = {
        .attention = gpu->schedule.attention,
        .kv_dtype = gpu->kv_dtype,
        .page_size = gpu->page_size,
        .shape = gpu->schedule.shapes[kernel],
        .first_tile = kernel > 0 && ends[kernel] < INT32_MAX ? ends[kernel - 1] : 0,
        .end_tile = ends[kernel],
        .partials = launch->workspace,
    };
    lay_out_table(gpu, launch->table, &args.table);
    if (launch->slice && plan->info.num_slices > 1) {
        const int32_t *slices = PLAN_TABLE(plan, int32_t, gpu->slices_offset);
        args.first_tile = max32(args.first_tile, launch->slice > 1 ? slices[launch->slice - 2] : 0);
        args.end_tile = min32(args.end_tile, slices[launch->slice - 1]);
    }
    return args;
}

/* ---- With a GPU ---- */

#if ATTND_HAVE_CUDA

static bool takes(const attnd_plan_t *plan, const tile_kernel_t *kernel,
                  const gpu_problem_t *problem) {
    return kernel->family >= plan->device->family && (!kernel->covers || kernel->covers(problem));
}

attnd_status_t gpu_attention_plan(attnd_plan_t *plan, const gpu_problem_t *problem) {
    const tile_kernel_t *prefill = &portable_prefill;
#if ATTND_HAVE_SM90
    prefill = takes(plan, &sm90_prefill, problem) ? &sm90_prefill : prefill;
#endif
    return gpu_attention_plan_with(
        plan, problem, prefill, takes(plan, &portable_decode, problem) ? &portable_decode : NULL);
}

static attnd_status_t plan_on_device(const attnd_plan_t *plan, const tile_tensors_t *tensors,
                                     const attnd_lengths_t *lengths, const attnd_launch_t *launch) {
    const gpu_plan_t *gpu = PLAN_STATE(plan, const gpu_plan_t);
    char *workspace = launch->workspace;
    schedule_t schedule = gpu->schedule;
    schedule.lengths = *lengths;
    lay_out_table(gpu, launch->table, &schedule.table);
    if (gpu->finds_prefixes) {
        attnd_shared_prefix_t *prefixes =
            (attnd_shared_prefix_t *)(workspace + gpu->prefixes_offset);
        TRY(find_prefixes_launch(plan->device, &schedule, tensors->kv_indices, gpu->page_size,
                                 prefixes, launch->stream));
        schedule.prefixes = prefixes;
    }
    return schedule_launch(plan->device, &schedule, workspace + gpu->scratch_offset,
                           launch->stream);
}

attnd_status_t gpu_attention_run(const attnd_plan_t *plan, const tile_tensors_t *tensors,
                                 const attnd_lengths_t *lengths, const attnd_launch_t *launch) {
    const gpu_plan_t *gpu = PLAN_STATE(plan, const gpu_plan_t);
    if (gpu->on_device && !launch->reuse_table)
        TRY(plan_on_device(plan, tensors, lengths, launch));
    tile_args_t args = {0};
    /* The decode kernel goes first. Its blocks would crowd on to the SMs that the other left first.
     */
    for (int kernel = NUM_KERNELS - 1; kernel >= 0; kernel--) {
        args = gpu_attention_args(plan, kernel, launch);
        args.tensors = *tensors;
        if (args.first_tile < args.end_tile && gpu->kernels[kernel])
            TRY(gpu->kernels[kernel]->launch(plan->device, &args,
                                             gpu->schedule.costs[kernel].workers, launch));
    }
    bool last = launch->slice == 0 || launch->slice == plan->info.num_slices;
    if (!last || gpu->counts.num_merged == 0)
        return ATTND_OK;
    return merge_splits_launch(plan->device, &args, gpu->counts.num_merged, launch->stream);
}

#endif
