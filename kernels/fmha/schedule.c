#include "kernels/fmha/schedule.h"

#include "kernels/fmha/tiles.h"
#include "kernels/plan/loads.h"

#include <string.h>

/* Costs count steps, each of FMHA_STEP_QUERIES x FMHA_STEP_KEYS scores. */
enum {
    KEY_TILE_COST = 1, /* fetching K and V, and writing their gradients */
    MERGE_COST = 6,    /* what a block may overrun by, before splitting a head pays */
};

enum { SCRATCH_ORDER, SCRATCH_BLOCKS, SCRATCH_HEAP, SCRATCH_MERGES };

typedef struct {
    int32_t last_task;      /* -1 for none */
    int32_t sums, num_sums; /* workspace that its unsplit heads reuse */
} block_t;

typedef struct {
    attnd_plan_t *plan;
    const attnd_fmha_problem_t *problem;
    const int32_t *order;
    int32_t units, first_task, num_tasks, num_merges;
    block_t *blocks;
    loads_t loads;
    int64_t limit; /* of a block's load */
    int64_t next_sum;
} scheduler_t;

static int32_t query_steps(int32_t length) {
    return (int32_t)ceil_div(length, FMHA_STEP_QUERIES);
}

/* Of the keys from `first` to `end`. */
static int64_t cost_of(const scheduler_t *s, int32_t length, int32_t first, int32_t end) {
    int64_t tiles = ceil_div(end - first, FMHA_STEP_KEYS);
    int64_t skipped =
        tiles * (2L * first + (tiles - 1) * FMHA_STEP_KEYS) / (2L * FMHA_STEP_QUERIES);
    return tiles * (query_steps(length) + KEY_TILE_COST) - (s->problem->causal ? skipped : 0);
}

static fmha_task_t *task_at(const scheduler_t *s, int32_t index) {
    return PLAN_TABLE(s->plan, fmha_task_t, fmha_tasks_offset(s->plan)) + index;
}

static attnd_status_t assign(scheduler_t *s, const fmha_task_t *task) {
    block_t *block = &s->blocks[loads_idlest(&s->loads)];
    int32_t index = s->first_task + loads_idlest(&s->loads);
    if (block->last_task >= 0) {
        size_t offset;
        TRY(plan_table_add(s->plan, sizeof *task, &offset));
        index = task_at(s, block->last_task)->next = s->num_tasks++;
    }
    *task_at(s, index) = *task;
    block->last_task = index;
    loads_add(&s->loads, cost_of(s, task->length, task->first_key, task->end_key));
    return ATTND_OK;
}

static int32_t take_sums(scheduler_t *s, int32_t count) {
    s->next_sum += count;
    return (int32_t)(s->next_sum - count);
}

static attnd_status_t assign_whole(scheduler_t *s, fmha_task_t task) {
    block_t *block = &s->blocks[loads_idlest(&s->loads)];
    int32_t needed = task.length > FMHA_STEP_KEYS ? query_steps(task.length) - FMHA_SHARED_SUMS : 0;
    if (needed > block->num_sums) {
        block->sums = take_sums(s, needed) - FMHA_SHARED_SUMS;
        block->num_sums = needed;
    }
    task.sums = block->sums;
    return assign(s, &task);
}

static attnd_status_t add_merges(scheduler_t *s, const fmha_task_t *task, int32_t sums,
                                 int32_t splits) {
    int32_t steps = query_steps(task->length);
    fmha_merge_t *merges = plan_scratch(s->plan, SCRATCH_MERGES,
                                        ((size_t)s->num_merges + (size_t)steps) * sizeof *merges);
    if (!merges)
        return ATTND_OUT_OF_MEMORY;
    for (int32_t i = 0, row = 0; i < steps; i++, row += FMHA_STEP_QUERIES)
        merges[s->num_merges++] = (fmha_merge_t){
            task->start + row, task->length - row, task->head, sums + i, steps, splits};
    return ATTND_OK;
}

/* Each split fills the least loaded block up to the mean, with one tile of keys at the least. */
static attnd_status_t assign_splits(scheduler_t *s, fmha_task_t task) {
    int32_t length = task.length, sums = (int32_t)s->next_sum, splits = 0;
    for (task.end_key = 0; task.end_key < length; splits++) {
        task.first_key = task.end_key;
        int64_t room = s->limit - MERGE_COST - loads_least(&s->loads);
        do
            task.end_key = (int32_t)min64(task.end_key + FMHA_STEP_KEYS, length);
        while (task.end_key < length && cost_of(s, length, task.first_key, task.end_key) < room);
        if (task.first_key == 0 && task.end_key == length)
            return assign_whole(s, task);
        task.sums = take_sums(s, query_steps(length));
        TRY(assign(s, &task));
    }
    return add_merges(s, &task, sums, splits);
}

/* Head `index` of the batch, counted in order of length. */
static fmha_task_t whole_head(const scheduler_t *s, int64_t index) {
    int32_t b = s->order[index / s->problem->num_heads], length = fmha_length(s->problem, b);
    return (fmha_task_t){s->problem->cu_seqlens[b], length, b,
                         (int32_t)(index % s->problem->num_heads), .end_key = length};
}

/* Schedules heads `first` to `end`, which cost `cost` together. */
static attnd_status_t schedule_slice(scheduler_t *s, int32_t slice, int64_t first, int64_t end,
                                     int64_t cost) {
    for (int32_t b = 0; b < s->units; b++)
        s->blocks[b] = (block_t){.last_task = -1};
    s->loads = loads_start(s->loads.heap, s->units);
    s->first_task = slice * s->units;
    s->limit = ceil_div(cost, s->units) + MERGE_COST;
    fmha_slice_t header = {.first_merge = s->num_merges};
    for (int64_t i = first; i < end; i++) {
        fmha_task_t task = whole_head(s, i);
        bool fits = loads_least(&s->loads) + cost_of(s, task.length, 0, task.length) <= s->limit;
        TRY(fits || s->plan->options.batch_invariant ? assign_whole(s, task)
                                                     : assign_splits(s, task));
    }
    while (header.num_blocks < s->units && s->blocks[header.num_blocks].last_task >= 0)
        header.num_blocks++;
    header.num_merges = s->num_merges - header.first_merge;
    PLAN_TABLE(s->plan, fmha_slice_t, 0)[slice] = header;
    return ATTND_OK;
}

/* Cuts the heads into slices of like cost, which reuse the same sums. */
static attnd_status_t schedule_slices(scheduler_t *s) {
    const attnd_fmha_problem_t *problem = s->problem;
    int64_t left = 0, first = 0, num_heads = 0;
    for (int32_t b = 0; b < problem->batch_size; b++) {
        int32_t length = fmha_length(problem, b);
        left += cost_of(s, length, 0, length) * problem->num_heads;
        num_heads += length ? problem->num_heads : 0;
    }
    int64_t sum_bytes = (int64_t)sizeof(float) * FMHA_STEP_QUERIES * problem->head_dim;
    int64_t delta_bytes = (int64_t)sizeof(float) * fmha_tokens(problem) * problem->num_heads;
    int64_t first_sum = ceil_div(delta_bytes, sum_bytes), end_sum = first_sum;
    for (int32_t slice = 0, count = s->plan->info.num_slices; slice < count; slice++) {
        int64_t end = first, cost = 0;
        for (int64_t share = left / (count - slice); end < num_heads && cost < share; end++) {
            int32_t length = whole_head(s, end).length;
            cost += cost_of(s, length, 0, length);
        }
        s->next_sum = first_sum;
        TRY(schedule_slice(s, slice, first, end, cost));
        end_sum = max64(end_sum, s->next_sum);
        left -= cost;
        first = end;
    }
    if (end_sum > INT32_MAX)
        return INVALID("the sequences are too long for one backward pass; use fewer heads");
    plan_workspace_add(s->plan, (size_t)(end_sum * sum_bytes));
    return ATTND_OK;
}

static attnd_status_t write_merges(const scheduler_t *s) {
    size_t offset, bytes = (size_t)s->num_merges * sizeof(fmha_merge_t);
    TRY(plan_table_add(s->plan, bytes, &offset));
    if (bytes)
        memcpy(PLAN_TABLE(s->plan, char, offset), plan_scratch(s->plan, SCRATCH_MERGES, bytes),
               bytes);
    for (int32_t slice = 0; slice < s->plan->info.num_slices; slice++)
        PLAN_TABLE(s->plan, fmha_slice_t, 0)[slice].merges_offset = (uint32_t)offset;
    return ATTND_OK;
}

attnd_status_t fmha_schedule(attnd_plan_t *plan) {
    size_t units = (size_t)plan->device->num_units, offset;
    plan->info.num_slices = fmha_count_slices(plan, 5);
    scheduler_t s = {
        .plan = plan,
        .problem = &plan->problem.fmha,
        .order = fmha_order_sequences(plan),
        .units = (int32_t)units,
        .num_tasks = plan->info.num_slices * (int32_t)units,
        .blocks = plan_scratch(plan, SCRATCH_BLOCKS, units * sizeof *s.blocks),
        .loads.heap = plan_scratch(plan, SCRATCH_HEAP, units * sizeof *s.loads.heap),
    };
    if (!s.order || !s.blocks || !s.loads.heap)
        return ATTND_OUT_OF_MEMORY;
    TRY(plan_table_add(plan, fmha_tasks_offset(plan) + (size_t)s.num_tasks * sizeof(fmha_task_t),
                       &offset));
    TRY(schedule_slices(&s));
    return write_merges(&s);
}
