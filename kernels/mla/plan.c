/* Assigns MLA's work to the blocks.
 *
 * The blocks of a block group take neighbouring row tiles through the same keys at the same time,
 * so that KV leaves DRAM once. A group's rows against all their keys are a unit, and units are
 * balanced as in kernels/plan/loads.h. Where splitting would save less than the merge costs,
 * nothing is split. Costs count the time of one tile of keys. */
#include "kernels/mla/plan.h"

#include "kernels/mla/mla.h"
#include "kernels/plan/loads.h"

#include <string.h>

enum {
    ITEM_COST = 2,  /* loading Q and writing O */
    MERGE_COST = 3, /* a second kernel */
    MAX_GROUP_BLOCKS = 6,
    INVARIANT_SPLIT_TILES = 16, /* the least; see invariant_split_tiles */
    INVARIANT_ITEMS = 128,
    MERGE_SPLITS_PER_LANE = 8,
    MERGE_MAX_WAYS = 8,
};

enum { SCRATCH_UNITS, SCRATCH_ITEMS, SCRATCH_MERGES };

static const int64_t UNLIMITED = INT64_MAX / MLA_MAX_BLOCKS;

typedef struct {
    int32_t sequence;
    int32_t first_row; /* within the sequence */
    int32_t keys;      /* that its last row sees */
    int32_t tiles;     /* of those; at least 1 */
} unit_t;

typedef struct {
    attnd_plan_t *plan;
    const attnd_mla_problem_t *problem;
    int group_blocks, num_groups;
    int32_t most_partials; /* of any slice */

    /* The slice being planned. */
    mla_slice_t slice;
    mla_item_t *items;
    mla_merge_t *merges;
    int32_t num_partials;
    int32_t last_item[MLA_MAX_BLOCKS]; /* of each group's first member */
} planner_t;

/* ---- Units ---- */

static int64_t sequence_rows(const attnd_mla_problem_t *problem, int32_t b) {
    const int32_t *indptr = problem->batch.qo_indptr;
    return (int64_t)(indptr[b + 1] - indptr[b]) * problem->num_heads;
}

/* The position of the last key that a row of sequence b sees; negative if it sees none. */
static int32_t last_visible(const attnd_mla_problem_t *problem, int32_t b, int64_t row) {
    int64_t later_tokens = (sequence_rows(problem, b) - 1 - row) / problem->num_heads;
    return (int32_t)(problem->batch.kv_lens[b] - 1 - (problem->causal ? later_tokens : 0));
}

/* The largest size that divides every sequence's row tiles and leaves few blocks out. */
static int choose_group_blocks(const attnd_mla_problem_t *problem, int num_blocks) {
    int group = MAX_GROUP_BLOCKS;
    for (; group > 1; group--) {
        bool fits = num_blocks % group * 32 < num_blocks;
        for (int32_t b = 0; fits && b < problem->batch.batch_size; b++)
            fits = ceil_div(sequence_rows(problem, b), MLA_TILE_ROWS) % group == 0;
        if (fits)
            break;
    }
    return group;
}

static attnd_status_t list_units(const planner_t *p, unit_t **units, int64_t *count) {
    const attnd_mla_problem_t *problem = p->problem;
    int32_t batch_size = problem->batch.batch_size;
    int64_t unit_rows = (int64_t)p->group_blocks * MLA_TILE_ROWS;
    int64_t most = batch_size + mla_num_tokens(problem) * problem->num_heads / unit_rows;
    *units = plan_scratch(p->plan, SCRATCH_UNITS, (size_t)most * sizeof **units);
    if (!*units)
        return ATTND_OUT_OF_MEMORY;
    *count = 0;
    for (int32_t b = 0; b < batch_size; b++) {
        int64_t rows = sequence_rows(problem, b);
        /* Backwards, so that a causal sequence's shortest units come last and even out the load. */
        for (int64_t row = round_up(rows, unit_rows) - unit_rows; row >= 0; row -= unit_rows) {
            int64_t keys = max64(last_visible(problem, b, min64(row + unit_rows, rows) - 1) + 1, 0);
            int64_t tiles = ceil_div(max64(keys, 1), MLA_TILE_KEYS);
            (*units)[(*count)++] = (unit_t){b, (int32_t)row, (int32_t)keys, (int32_t)tiles};
        }
    }
    return ATTND_OK;
}

/* ---- Where to split ---- */

/* The load up to which groups are filled, or UNLIMITED where splits do not pay. */
static int64_t choose_capacity(const planner_t *p, const unit_t *units, int64_t count) {
    int64_t total = (int64_t)(p->num_groups - 1) * ITEM_COST;
    for (int64_t i = 0; i < count; i++)
        total += units[i].tiles + ITEM_COST;
    int64_t capacity = max64(ceil_div(total, p->num_groups), ITEM_COST + 1);

    /* With 1 SM in 32 idle, the others have the power and the bandwidth to make up for it. */
    int64_t tolerated = capacity + MERGE_COST + capacity / 32;
    int64_t heap[MLA_MAX_BLOCKS];
    loads_t loads = loads_start(heap, p->num_groups);
    for (int64_t i = 0; i < count; i++) {
        if (loads_least(&loads) + units[i].tiles + ITEM_COST > tolerated)
            return capacity;
        loads_add(&loads, units[i].tiles + ITEM_COST);
    }
    return UNLIMITED;
}

/* With batch_invariant, splits depend on the sequence alone: a long one makes about INVARIANT_ITEMS
 * items, which is enough to fill the GPU by itself. */
static int64_t invariant_split_tiles(const attnd_mla_problem_t *problem, int32_t b) {
    int64_t row_tiles = ceil_div(sequence_rows(problem, b), MLA_TILE_ROWS);
    int64_t splits = max64(INVARIANT_ITEMS / row_tiles, 1);
    return max64(ceil_div(problem->batch.kv_lens[b], splits * MLA_TILE_KEYS),
                 INVARIANT_SPLIT_TILES);
}

/* How many of a unit's `left` tiles the group with this load takes. */
static int64_t next_split_tiles(const planner_t *p, const unit_t *unit, int64_t left, int64_t load,
                                int64_t capacity) {
    if (p->plan->options.batch_invariant)
        return min64(left, invariant_split_tiles(p->problem, unit->sequence));
    int64_t room = capacity - load - ITEM_COST;
    return room > 0 ? min64(left, room) : left;
}

/* ---- Items and merges ---- */

/* Gives each member of `group` its rows of the unit, against `tiles` tiles from `first_tile` on. */
static attnd_status_t add_items(planner_t *p, int group, const unit_t *unit, int64_t first_tile,
                                int64_t tiles) {
    int32_t at = group * p->group_blocks, previous = p->last_item[group];
    if (previous != MLA_NONE) {
        at = p->slice.num_items;
        p->slice.num_items += p->group_blocks;
        p->items =
            plan_scratch(p->plan, SCRATCH_ITEMS, (size_t)p->slice.num_items * sizeof *p->items);
        if (!p->items)
            return ATTND_OUT_OF_MEMORY;
    }
    p->last_item[group] = at;
    p->slice.num_blocks =
        (int32_t)max64(p->slice.num_blocks, (int64_t)(group + 1) * p->group_blocks);

    const attnd_mla_problem_t *problem = p->problem;
    int32_t b = unit->sequence;
    int64_t begin = first_tile * MLA_TILE_KEYS;
    int64_t end = min64(begin + tiles * MLA_TILE_KEYS, unit->keys);
    for (int member = 0; member < p->group_blocks; member++) {
        int32_t row = unit->first_row + member * MLA_TILE_ROWS;
        int64_t rows = min64(sequence_rows(problem, b) - row, MLA_TILE_ROWS);
        p->items[at + member] = (mla_item_t){
            .first_row = problem->batch.qo_indptr[b] * problem->num_heads + row,
            .num_rows = (int32_t)rows,
            .kv_start = problem->batch.kv_starts[b],
            .key_begin = (int32_t)begin,
            .key_end = (int32_t)end,
            .last_visible = last_visible(problem, b, row),
            .partial = tiles < unit->tiles ? p->num_partials++ : MLA_NONE,
            .next = MLA_NONE,
        };
        if (previous != MLA_NONE)
            p->items[previous + member].next = at + member;
    }
    return ATTND_OK;
}

/* Merges the unit that was split last, whose final split went to `group`. */
static attnd_status_t add_merges(planner_t *p, int group, int32_t num_splits) {
    size_t count = (size_t)p->slice.num_merges + (size_t)p->group_blocks;
    p->merges = plan_scratch(p->plan, SCRATCH_MERGES, count * sizeof *p->merges);
    if (!p->merges)
        return ATTND_OUT_OF_MEMORY;
    int32_t ways = 1;
    while (ways < MERGE_MAX_WAYS && num_splits > ways * MERGE_SPLITS_PER_LANE)
        ways *= 2;
    for (int member = 0; member < p->group_blocks; member++) {
        const mla_item_t *item = &p->items[p->last_item[group] + member];
        int32_t task_begin = p->slice.num_tasks;
        p->slice.num_tasks += item->num_rows * 2 * ways;
        p->merges[p->slice.num_merges++] = (mla_merge_t){
            .first_row = item->first_row,
            .num_rows = item->num_rows,
            .first_partial = item->partial - (num_splits - 1) * p->group_blocks,
            .partial_stride = p->group_blocks,
            .num_splits = num_splits,
            .ways = ways,
            .task_begin = task_begin,
            .task_end = p->slice.num_tasks,
        };
    }
    return ATTND_OK;
}

static attnd_status_t assign_unit(planner_t *p, loads_t *loads, const unit_t *unit,
                                  int64_t capacity) {
    int group = 0;
    int32_t num_splits = 0;
    for (int64_t done = 0; done < unit->tiles; num_splits++) {
        int64_t tiles = next_split_tiles(p, unit, unit->tiles - done, loads_least(loads), capacity);
        group = loads_idlest(loads);
        TRY(add_items(p, group, unit, done, tiles));
        loads_add(loads, tiles + ITEM_COST);
        done += tiles;
    }
    return num_splits > 1 ? add_merges(p, group, num_splits) : ATTND_OK;
}

/* ---- Slices ---- */

static attnd_status_t append_to_table(attnd_plan_t *plan, const void *data, size_t bytes) {
    size_t offset = 0;
    TRY(plan_table_add(plan, bytes, &offset));
    if (bytes)
        memcpy(PLAN_TABLE(plan, char, offset), data, bytes);
    return ATTND_OK;
}

static attnd_status_t plan_slice(planner_t *p, const unit_t *units, int64_t count, int num_blocks) {
    p->slice = (mla_slice_t){.num_items = num_blocks, .group_blocks = p->group_blocks};
    p->num_partials = 0;
    p->items = plan_scratch(p->plan, SCRATCH_ITEMS, (size_t)num_blocks * sizeof *p->items);
    if (!p->items)
        return ATTND_OUT_OF_MEMORY;
    for (int block = 0; block < num_blocks; block++) {
        p->items[block] = (mla_item_t){.partial = MLA_NONE, .next = MLA_NONE};
        p->last_item[block] = MLA_NONE;
    }

    int64_t capacity = choose_capacity(p, units, count);
    int64_t heap[MLA_MAX_BLOCKS];
    loads_t loads = loads_start(heap, p->num_groups);
    for (int64_t i = 0; i < count; i++)
        TRY(assign_unit(p, &loads, &units[i], capacity));
    if (p->plan->options.replayable)
        p->slice.num_blocks = num_blocks;
    p->most_partials = (int32_t)max64(p->most_partials, p->num_partials);

    TRY(append_to_table(p->plan, &p->slice, sizeof p->slice));
    TRY(append_to_table(p->plan, p->items, (size_t)p->slice.num_items * sizeof *p->items));
    return append_to_table(p->plan, p->merges, (size_t)p->slice.num_merges * sizeof *p->merges);
}

/* How many units make a slice of this cost; at least one, if there is one. */
static int64_t units_in_slice(const unit_t *units, int64_t count, int64_t budget) {
    int64_t taken = 0;
    for (int64_t cost = 0; taken < count && cost < budget; taken++)
        cost += units[taken].tiles + ITEM_COST;
    return taken;
}

attnd_status_t mla_plan_work(attnd_plan_t *plan, int64_t tile_ns) {
    const attnd_plan_options_t *options = &plan->options;
    int num_blocks = (int)min64(plan->device->num_units, MLA_MAX_BLOCKS);
    planner_t p = {.plan = plan, .problem = &plan->problem.mla};
    /* A group is split as one, which would tie a row's splits to the rest of the batch. */
    p.group_blocks = options->batch_invariant ? 1 : choose_group_blocks(p.problem, num_blocks);
    p.num_groups = num_blocks / p.group_blocks;

    unit_t *units = NULL;
    int64_t count = 0, budget = UNLIMITED;
    TRY(list_units(&p, &units, &count));
    if (options->slice_us && !options->replayable)
        budget = ceil_div((int64_t)options->slice_us * 1000, tile_ns) * p.num_groups;
    plan->info.num_slices = 0;
    do {
        int64_t taken = units_in_slice(units, count, budget);
        TRY(plan_slice(&p, units, taken, num_blocks));
        plan->info.num_slices++;
        units += taken;
        count -= taken;
    } while (count > 0);

    /* Two partial results for each block hold the splits of any batch, so a replayable plan asks
     * for them at once. With batch_invariant, longer sequences may still need more. */
    int64_t partials = max64(p.most_partials, options->replayable ? 2 * num_blocks : 0);
    plan_workspace_add(plan, (size_t)partials * sizeof(mla_partial_t));
    return ATTND_OK;
}
