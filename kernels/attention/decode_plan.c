/* Cuts a batch into one list of items for each block group; see decode.h. Costs count the keys of a
 * item whose rows fit one warp. */
#include "kernels/attention/decode.h"

#include "core/dtype.h"
#include "kernels/attention/attention.h"
#include "kernels/device/l2.h"

/* Times, as the bytes that one block could have read meanwhile. */
enum {
    ITEM_BYTES = 64 << 10,         /* starting and ending an item */
    EARLY_MERGE_BYTES = 192 << 10, /* a second level of merging */
    SMALL_SHARE_BYTES = 640 << 10, /* below it, second items cost more than they even out */
};

enum {
    CUT_KEYS = 32,   /* splits are multiples of this, and so of any warp's tile */
    LEAST_KEYS = 64, /* of a split */
};

typedef enum {
    CUT_ANYWHERE,  /* a block group takes an equal share of the batch */
    CUT_ONE_EACH,  /* a sequence gets whole block groups in proportion to its length */
    CUT_BY_LENGTH, /* a sequence's splits depend on it alone */
} cutting_t;

typedef struct {
    attnd_plan_t *plan;
    const attnd_paged_attention_problem_t *problem;
    decode_plan_t *decode;
    int32_t max_q_len, group, block_rows;
    int64_t key_bytes, item_cost; /* a key's K and V for one block */
    /* The whole batch, before any split. */
    int64_t num_wholes, total_cost, longest_cost, num_indices;
    int64_t cuts_cost; /* of the cuts that batch_invariant prescribes */
    cutting_t cutting;
    /* The cost not yet assigned, and what the open block group may still take. */
    int64_t even_share, slack, cost_left, room;
    int32_t block_group;
    size_t tail; /* the open block group's last item in the table */
    bool block_group_is_empty;
    int64_t partial_rows;
} planner_t;

/* ---- The shape of a block group ---- */

/* More heads in a block mean longer runs of memory and fewer items for each block. They also make
 * more block groups, which pays only while the longest sequence still fits one block group's share.
 */
static int32_t choose_heads_per_block(const attnd_plan_t *plan, int32_t max_q_len) {
    const attnd_attention_t *attention = &plan->problem.paged.attention;
    const attnd_paged_batch_t *batch = &plan->problem.paged.batch;
    if (plan->options.batch_invariant)
        return 1;
    int64_t total = batch->batch_size, longest = 1;
    int64_t most_tokens = plan->options.replayable ? max_q_len : 1;
    for (int32_t b = 0; b < batch->batch_size && !plan->options.replayable; b++) {
        int32_t q_len = paged_q_len(batch, b), keys = batch->kv_lens[b];
        if (q_len == 0 || q_len > max_q_len)
            continue;
        keys = attention->window ? (int32_t)min64(keys, attention->window) : keys;
        total += keys;
        longest = max64(longest, keys);
        most_tokens = max64(most_tokens, q_len);
    }
    int32_t kv_heads = attention->num_kv_heads, heads = 1;
    int64_t rows = most_tokens * (attention->num_q_heads / kv_heads);
    int64_t warp_rows = (int64_t)DECODE_WARPS(decode_dim(attention->head_dim)) * DECODE_WARP_ROWS;
    double shares = (double)longest / (double)total * plan->device->num_units / kv_heads;
    while (kv_heads % (2 * heads) == 0 && 2 * heads * shares <= 1.1 &&
           2 * heads * round_up(rows, DECODE_WARP_ROWS) <= warp_rows)
        heads *= 2;
    return heads;
}

attnd_status_t decode_reserve(attnd_plan_t *plan, int32_t max_q_len, decode_plan_t *decode) {
    decode->heads_per_block = choose_heads_per_block(plan, max_q_len);
    int32_t block_group_blocks =
        plan->problem.paged.attention.num_kv_heads / decode->heads_per_block;
    decode->num_block_groups = (int32_t)max64(1, plan->device->num_units / block_group_blocks);
    return plan_table_add(plan, decode->num_block_groups * sizeof(decode_item_t),
                          &decode->table_offset);
}

/* ---- Lists ---- */

static void open_block_group(planner_t *p, int32_t block_group) {
    p->block_group = block_group;
    p->block_group_is_empty = true;
    p->room = max64(p->even_share, p->cost_left / (p->decode->num_block_groups - block_group));
}

static bool is_last_block_group(const planner_t *p) {
    return p->block_group == p->decode->num_block_groups - 1;
}

/* Opens the next block group, if this one has work and there is another. */
static void close_block_group(planner_t *p) {
    if (!p->block_group_is_empty && !is_last_block_group(p))
        open_block_group(p, p->block_group + 1);
}

static uint32_t link_to(const planner_t *p, size_t offset) {
    return (uint32_t)((offset - p->decode->table_offset) / 16);
}

static int64_t keys_of(const decode_item_t *item) {
    return item->key_end - item->key_begin;
}

static int64_t cost_of(const planner_t *p, const decode_item_t *item) {
    return p->item_cost + keys_of(item) * decode_row_warps(item->num_rows);
}

static attnd_status_t append_item(planner_t *p, const decode_item_t *item) {
    size_t offset = p->decode->table_offset + p->block_group * sizeof *item;
    if (!p->block_group_is_empty) {
        TRY(plan_table_add(p->plan, sizeof *item, &offset));
        PLAN_TABLE(p->plan, decode_item_t, p->tail)->next = link_to(p, offset);
    }
    *PLAN_TABLE(p->plan, decode_item_t, offset) = *item;
    p->tail = offset;
    p->block_group_is_empty = false;
    p->room -= cost_of(p, item);
    p->cost_left -= cost_of(p, item);
    return ATTND_OK;
}

/* ---- Cutting ---- */

/* About sqrt(keys / 512), which weighs a lone sequence's latency against a batch's overhead. */
static int64_t splits_by_length(int64_t keys) {
    int64_t splits = 1;
    while (4 * splits * splits * 512 <= keys && splits < DECODE_MAX_SPLITS)
        splits *= 2;
    return splits;
}

static int64_t splits_in_proportion(const planner_t *p, int64_t cost) {
    return 1 + cost * (p->decode->num_block_groups - p->num_wholes) / p->total_cost;
}

/* Lengthens a split of `wanted` keys to what is worth merging. */
static int64_t worthwhile_keys(const planner_t *p, const decode_item_t *whole, int64_t wanted) {
    int64_t keys = keys_of(whole), one_level = ceil_div(keys, DECODE_FAN_IN);
    int64_t saved_bytes = (one_level - wanted) * decode_row_warps(whole->num_rows) * p->key_bytes;
    int64_t least = saved_bytes < EARLY_MERGE_BYTES ? one_level : ceil_div(keys, DECODE_MAX_SPLITS);
    return round_up(max64(wanted, max64(least, LEAST_KEYS)), CUT_KEYS);
}

static int64_t cut_anywhere(planner_t *p, const decode_item_t *whole, int64_t left) {
    int64_t weight = decode_row_warps(whole->num_rows), cost = left * weight + p->item_cost;
    if (cost > p->room && p->room < p->slack + p->item_cost)
        close_block_group(p);
    if (is_last_block_group(p) || cost <= p->room + p->slack)
        return left;
    return worthwhile_keys(p, whole, (p->room - p->item_cost) / weight);
}

static int64_t cut_one_each(planner_t *p, const decode_item_t *whole) {
    close_block_group(p);
    return worthwhile_keys(p, whole,
                           ceil_div(keys_of(whole), splits_in_proportion(p, cost_of(p, whole))));
}

static int64_t cut_by_length(planner_t *p, const decode_item_t *whole) {
    int64_t keys = round_up(ceil_div(keys_of(whole), splits_by_length(keys_of(whole))), CUT_KEYS);
    if (2 * p->room < p->item_cost + keys * decode_row_warps(whole->num_rows))
        close_block_group(p);
    return keys;
}

/* How many of the `left` keys the next split takes. Moves on to the block group that gets it. */
static int32_t cut(planner_t *p, const decode_item_t *whole, int64_t left) {
    int64_t keys = p->cutting == CUT_ANYWHERE   ? cut_anywhere(p, whole, left)
                   : p->cutting == CUT_ONE_EACH ? cut_one_each(p, whole)
                                                : cut_by_length(p, whole);
    return (int32_t)min64(keys, left);
}

/* ---- Assigning items ---- */

/* Gives the splits at `offsets` their counters and their rows of the workspace. */
static attnd_status_t join_splits(planner_t *p, const size_t *offsets, int32_t num_splits) {
    size_t counters;
    int32_t early = decode_early_merges(num_splits);
    int32_t block_group_blocks = p->problem->attention.num_kv_heads / p->decode->heads_per_block;
    TRY(plan_table_add(p->plan, sizeof(uint32_t) * (early + 1) * block_group_blocks, &counters));
    for (int32_t i = 0; i < num_splits; i++) {
        decode_item_t *item = PLAN_TABLE(p->plan, decode_item_t, offsets[i]);
        item->split = i;
        item->num_splits = num_splits;
        item->partials = (uint32_t)p->partial_rows;
        item->counters = link_to(p, counters);
    }
    p->partial_rows +=
        (int64_t)(num_splits + early) * PLAN_TABLE(p->plan, decode_item_t, *offsets)->num_rows;
    return ATTND_OK;
}

static attnd_status_t assign(planner_t *p, const decode_item_t *whole) {
    size_t offsets[DECODE_MAX_SPLITS];
    int32_t num_splits = 0;
    decode_item_t item = *whole;
    for (;; item.key_begin = item.key_end, p->cost_left += p->item_cost) {
        item.key_end = item.key_begin + cut(p, whole, whole->key_end - item.key_begin);
        TRY(append_item(p, &item));
        offsets[num_splits++] = p->tail;
        if (item.key_end == whole->key_end)
            return num_splits > 1 ? join_splits(p, offsets, num_splits) : ATTND_OK;
    }
}

static attnd_status_t tally(planner_t *p, const decode_item_t *whole) {
    p->num_wholes++;
    if (whole->key_end > 0)
        p->num_indices =
            max64(p->num_indices,
                  whole->kv_start + ceil_div(whole->key_end, p->problem->batch.page_size));
    p->total_cost += cost_of(p, whole);
    p->longest_cost = max64(p->longest_cost, cost_of(p, whole));
    if (p->plan->options.batch_invariant)
        p->cuts_cost += (splits_by_length(keys_of(whole)) - 1) * p->item_cost;
    return ATTND_OK;
}

static void choose_cutting(planner_t *p) {
    int32_t block_groups = p->decode->num_block_groups;
    p->cost_left = p->total_cost;
    p->even_share = ceil_div(p->total_cost + p->cuts_cost, block_groups);
    /* A block group may end this far from its share, rather than cut a sliver off a sequence. */
    p->slack = p->even_share / 24 + p->item_cost;
    if (p->plan->options.batch_invariant)
        p->cutting = CUT_BY_LENGTH;
    else if (p->num_wholes > 0 && p->num_wholes <= block_groups &&
             p->longest_cost / splits_in_proportion(p, p->longest_cost) <=
                 max64(p->even_share * 17 / 16, SMALL_SHARE_BYTES / p->key_bytes))
        p->cutting = CUT_ONE_EACH;
    else
        p->cutting = CUT_ANYWHERE;
}

/* ---- The unsplit items ---- */

/* The rows of sequence b from `first_row` on, against all the keys that any of them sees. */
static decode_item_t whole_item(const planner_t *p, int32_t b, int32_t first_row) {
    const attnd_attention_t *attention = &p->problem->attention;
    const attnd_paged_batch_t *batch = &p->problem->batch;
    int32_t q_len = paged_q_len(batch, b), kv_len = batch->kv_lens[b];
    int32_t num_rows = (int32_t)min64(p->block_rows, q_len * p->group - first_row);
    int32_t position = kv_len - q_len;
    return (decode_item_t){
        .first_token = batch->qo_indptr[b],
        .first_row = first_row,
        .num_rows = num_rows,
        .position = position,
        .kv_start = batch->kv_starts[b],
        .key_begin = keys_begin(attention, position + first_row / p->group),
        .key_end = keys_end(attention, position + (first_row + num_rows - 1) / p->group, kv_len),
        .num_splits = 1,
    };
}

static attnd_status_t for_each_whole(planner_t *p,
                                     attnd_status_t (*visit)(planner_t *, const decode_item_t *)) {
    const attnd_paged_batch_t *batch = &p->problem->batch;
    for (int32_t b = 0; b < batch->batch_size; b++) {
        int32_t q_len = paged_q_len(batch, b);
        if (q_len > p->max_q_len)
            continue;
        for (int64_t row = 0; row < (int64_t)q_len * p->group; row += p->block_rows) {
            decode_item_t whole = whole_item(p, b, (int32_t)row);
            TRY(visit(p, &whole));
        }
    }
    return ATTND_OK;
}

attnd_status_t decode_plan(attnd_plan_t *plan, int32_t max_q_len, decode_plan_t *decode) {
    const attnd_paged_attention_problem_t *problem = &plan->problem.paged;
    const attnd_attention_t *attention = &problem->attention;
    int32_t dim = decode_dim(attention->head_dim), bytes = (int32_t)dtype_size(problem->kv_dtype);
    int64_t key_bytes = 2LL * dim * bytes * decode->heads_per_block;
    planner_t p = {
        .plan = plan,
        .problem = problem,
        .decode = decode,
        .max_q_len = max_q_len,
        .group = attention->num_q_heads / attention->num_kv_heads,
        .block_rows = DECODE_WARPS(dim) / decode->heads_per_block * DECODE_WARP_ROWS,
        .key_bytes = key_bytes,
        .item_cost = ITEM_BYTES / key_bytes,
    };
    TRY(for_each_whole(&p, tally));
    choose_cutting(&p);
    open_block_group(&p, 0);
    TRY(for_each_whole(&p, assign));

    if (!plan->options.replayable) {
        decode->num_indices = (uint32_t)p.num_indices;
        decode->num_block_groups = p.block_group + !p.block_group_is_empty;
        int64_t total_bytes = p.total_cost * 2 * dim * bytes * attention->num_kv_heads;
        decode->evict_first = l2_evicts_stream_first(plan->device, (double)total_bytes);
    }
    if (p.partial_rows > UINT32_MAX)
        return INVALID("the batch needs more workspace than any device has; send fewer sequences");
    size_t row_bytes = (dim + DECODE_PARTIAL_EXTRA) * sizeof(float);
    decode->workspace_offset =
        plan_workspace_add(plan, (size_t)p.partial_rows * attention->num_kv_heads * row_bytes);
    return ATTND_OK;
}
