/* Cuts a batch into one chain of pieces for each gang; see decode.h. Costs count the keys of a
 * piece whose rows fit one warp. */
#include "kernels/attention/decode.h"

#include "core/dtype.h"

#include <math.h>
#include <stdlib.h>
static int knob(const char *name, int fallback) {
    const char *value = getenv(name);
    return value ? atoi(value) : fallback;
}

enum {
    MAX_PARTS = 256,
    PIECE_COST_BYTES = 32 << 10, /* what a block could have read while it starts and ends a piece */
    INVARIANT_KEYS = 128,
};

typedef struct {
    attnd_plan_t *plan;
    const attnd_paged_attention_problem_t *problem;
    decode_plan_t *decode;
    int32_t max_q_len, group, block_rows, element_bytes;
    int64_t piece_cost, round_keys;
    /* The line being dealt out: the cost not yet dealt, and what the open gang may still take. */
    int64_t even_share, cost_left, room;
    int32_t gang;
    size_t tail; /* the open gang's last piece in the table */
    bool gang_is_empty;
    int64_t partial_rows;
} planner_t;

static int32_t q_len_of(const attnd_paged_batch_t *batch, int32_t b) {
    return batch->qo_indptr[b + 1] - batch->qo_indptr[b];
}

/* ---- The shape of a gang ---- */

/* More heads in a block mean longer runs of memory and fewer pieces for each block, but they make
 * more gangs, so the longest sequence has more parts, and larger ones, to merge. */
static int32_t choose_heads_per_block(const attnd_plan_t *plan, int32_t max_q_len) {
    const attnd_attention_t *attention = &plan->problem.paged.attention;
    const attnd_paged_batch_t *batch = &plan->problem.paged.batch;
    if (plan->options.batch_invariant)
        return 1;
    int64_t total = batch->batch_size, longest = 1, most_tokens = 1;
    for (int32_t b = 0; b < batch->batch_size && !plan->options.replayable; b++) {
        int32_t q_len = q_len_of(batch, b), keys = batch->kv_lens[b];
        if (q_len == 0 || q_len > max_q_len)
            continue;
        keys = attention->window ? (int32_t)min64(keys, attention->window) : keys;
        total += keys;
        longest = max64(longest, keys);
        most_tokens = max64(most_tokens, q_len);
    }
    int32_t kv_heads = attention->num_kv_heads, heads = 1;
    int64_t rows = most_tokens * (attention->num_q_heads / kv_heads);
    int64_t warp_rows = (int64_t)decode_warps(decode_dim(attention->head_dim)) * DECODE_WARP_ROWS;
    if (knob("HEADS", 0))
        return knob("HEADS", 0);
    for (int32_t more = 2;
         kv_heads % more == 0 && more * round_up(rows, DECODE_WARP_ROWS) <= warp_rows; more *= 2) {
        double parts = (double)longest / (double)total * plan->device->num_units * more / kv_heads;
        if (parts > 1.1)
            break;
        heads = more;
    }
    return heads;
}

attnd_status_t decode_reserve(attnd_plan_t *plan, int32_t max_q_len, decode_plan_t *decode) {
    decode->heads_per_block = choose_heads_per_block(plan, max_q_len);
    int32_t gang_blocks = plan->problem.paged.attention.num_kv_heads / decode->heads_per_block;
    decode->num_gangs = (int32_t)max64(1, knob("UNITS", plan->device->num_units) / gang_blocks);
    return plan_table_add(plan, decode->num_gangs * sizeof(decode_piece_t), &decode->table_offset);
}

/* ---- Dealing ---- */

static void open_gang(planner_t *p, int32_t gang) {
    p->gang = gang;
    p->gang_is_empty = true;
    p->room = max64(p->even_share, p->cost_left / (p->decode->num_gangs - gang));
}

static bool is_last_gang(const planner_t *p) {
    return p->gang == p->decode->num_gangs - 1;
}

static uint32_t link_to(const planner_t *p, size_t offset) {
    return (uint32_t)((offset - p->decode->table_offset) / 16);
}

static int64_t cost_of(const planner_t *p, const decode_piece_t *piece) {
    return p->piece_cost +
           (int64_t)(piece->key_end - piece->key_begin) * decode_row_warps(piece->num_rows);
}

static attnd_status_t append_piece(planner_t *p, const decode_piece_t *piece) {
    size_t offset = p->decode->table_offset + p->gang * sizeof *piece;
    if (!p->gang_is_empty) {
        TRY(plan_table_add(p->plan, sizeof *piece, &offset));
        PLAN_TABLE(p->plan, decode_piece_t, p->tail)->next = link_to(p, offset);
    }
    *PLAN_TABLE(p->plan, decode_piece_t, offset) = *piece;
    p->tail = offset;
    p->gang_is_empty = false;
    p->room -= cost_of(p, piece);
    p->cost_left -= cost_of(p, piece);
    return ATTND_OK;
}

/* The length of every part but the last, from the sequence alone: about sqrt(keys / 128) parts. */
static int64_t invariant_part_keys(const planner_t *p, int64_t keys) {
    int64_t parts = 1;
    while (4 * parts * parts * knob("IKEYS", INVARIANT_KEYS) <= keys && parts < MAX_PARTS)
        parts *= 2;
    return round_up(ceil_div(keys, parts), p->round_keys);
}

/* One block reads all the partial results, so parts are not cut shorter than where that takes as
 * long as reading one part's keys and values. */
static int64_t least_part_keys(const planner_t *p, int64_t keys, int32_t rows) {
    double row_keys = (double)sizeof(float) / (2 * p->element_bytes);
    return max64((int64_t)sqrt((double)keys * rows * row_keys), ceil_div(keys, MAX_PARTS));
}

/* How many of the `left` keys the next part takes, opening the next gang if this one is full. */
static int64_t next_part_keys(planner_t *p, const decode_piece_t *whole, int64_t left) {
    int64_t keys = whole->key_end - whole->key_begin, weight = decode_row_warps(whole->num_rows);
    bool may_move_on = !p->gang_is_empty && !is_last_gang(p);
    if (p->plan->options.batch_invariant) {
        int64_t taken = min64(left, invariant_part_keys(p, keys));
        if (may_move_on && 2 * p->room < p->piece_cost + taken * weight)
            open_gang(p, p->gang + 1);
        return taken;
    }
    /* A gang may end this far from its share, rather than cut a sliver off a sequence. */
    int64_t slack = p->even_share / knob("SLACK", 24) + p->piece_cost;
    if (may_move_on && p->room < slack + p->piece_cost && left * weight + p->piece_cost > p->room)
        open_gang(p, p->gang + 1);
    int64_t room = p->room - p->piece_cost;
    if (is_last_gang(p) || left * weight <= room + slack)
        return left;
    int64_t taken = max64(room / weight, least_part_keys(p, keys, whole->num_rows));
    return min64(left, round_up(taken, p->round_keys));
}

/* Gives the parts at `offsets` their place to meet. */
static attnd_status_t join_parts(planner_t *p, const size_t *offsets, int32_t num_parts) {
    size_t counters;
    int32_t gang_blocks = p->problem->attention.num_kv_heads / p->decode->heads_per_block;
    TRY(plan_table_add(p->plan, gang_blocks * sizeof(uint32_t), &counters));
    for (int32_t i = 0; i < num_parts; i++) {
        decode_piece_t *piece = PLAN_TABLE(p->plan, decode_piece_t, offsets[i]);
        piece->part = i;
        piece->num_parts = num_parts;
        piece->partials = (uint32_t)p->partial_rows;
        piece->counters = link_to(p, counters);
    }
    p->partial_rows += (int64_t)num_parts * PLAN_TABLE(p->plan, decode_piece_t, *offsets)->num_rows;
    return ATTND_OK;
}

static attnd_status_t deal(planner_t *p, const decode_piece_t *whole) {
    size_t offsets[MAX_PARTS];
    int32_t num_parts = 0;
    decode_piece_t piece = *whole;
    for (;; piece.key_begin = piece.key_end, p->cost_left += p->piece_cost) {
        piece.key_end =
            piece.key_begin + (int32_t)next_part_keys(p, whole, whole->key_end - piece.key_begin);
        TRY(append_piece(p, &piece));
        offsets[num_parts++] = p->tail;
        if (piece.key_end == whole->key_end)
            return num_parts > 1 ? join_parts(p, offsets, num_parts) : ATTND_OK;
    }
}

static attnd_status_t tally(planner_t *p, const decode_piece_t *whole) {
    int64_t keys = whole->key_end - whole->key_begin;
    p->cost_left += cost_of(p, whole);
    if (p->plan->options.batch_invariant && keys > 0)
        p->even_share += (ceil_div(keys, invariant_part_keys(p, keys)) - 1) * p->piece_cost;
    return ATTND_OK;
}

/* ---- The line of work ---- */

/* The rows of sequence b from `first_row` on, against all the keys that any of them sees. */
static decode_piece_t whole_piece(const planner_t *p, int32_t b, int32_t first_row) {
    const attnd_attention_t *attention = &p->problem->attention;
    const attnd_paged_batch_t *batch = &p->problem->batch;
    int32_t q_len = q_len_of(batch, b), kv_len = batch->kv_lens[b];
    decode_piece_t piece = {
        .first_token = batch->qo_indptr[b],
        .first_row = first_row,
        .num_rows = (int32_t)min64(p->block_rows, q_len * p->group - first_row),
        .position = kv_len - q_len,
        .kv_start = batch->kv_starts[b],
        .key_end = kv_len,
        .num_parts = 1,
    };
    if (attention->causal && q_len > 1)
        piece.key_end =
            (int32_t)max64(0, piece.position + (first_row + piece.num_rows - 1) / p->group + 1);
    if (attention->window)
        piece.key_begin = (int32_t)max64(0, (int64_t)piece.position + first_row / p->group + 1 -
                                                attention->window);
    return piece;
}

static attnd_status_t for_each_piece(planner_t *p,
                                     attnd_status_t (*visit)(planner_t *, const decode_piece_t *)) {
    const attnd_paged_batch_t *batch = &p->problem->batch;
    for (int32_t b = 0; b < batch->batch_size; b++) {
        int32_t q_len = q_len_of(batch, b);
        if (q_len > p->max_q_len)
            continue;
        for (int64_t row = 0; row < (int64_t)q_len * p->group; row += p->block_rows) {
            decode_piece_t whole = whole_piece(p, b, (int32_t)row);
            TRY(visit(p, &whole));
        }
    }
    return ATTND_OK;
}

attnd_status_t decode_plan(attnd_plan_t *plan, int32_t max_q_len, decode_plan_t *decode) {
    const attnd_paged_attention_problem_t *problem = &plan->problem.paged;
    const attnd_attention_t *attention = &problem->attention;
    int32_t dim = decode_dim(attention->head_dim), bytes = (int32_t)dtype_size(problem->kv_dtype);
    int32_t head_warps = decode_warps(dim) / decode->heads_per_block;
    planner_t p = {
        .plan = plan,
        .problem = problem,
        .decode = decode,
        .max_q_len = max_q_len,
        .group = attention->num_q_heads / attention->num_kv_heads,
        .block_rows = head_warps * DECODE_WARP_ROWS,
        .element_bytes = bytes,
        .piece_cost = PIECE_COST_BYTES / (2 * dim * bytes * decode->heads_per_block),
        .round_keys = knob("ROUND", 32),
    };
    TRY(for_each_piece(&p, tally));
    p.even_share = ceil_div(p.even_share + p.cost_left, decode->num_gangs);
    open_gang(&p, 0);
    TRY(for_each_piece(&p, deal));

    if (!plan->options.replayable)
        decode->num_gangs = p.gang + !p.gang_is_empty;
    if (p.partial_rows > UINT32_MAX)
        return INVALID("the batch needs more workspace than any device has; send fewer sequences");
    size_t row_bytes = (dim + DECODE_PARTIAL_EXTRA) * sizeof(float);
    decode->workspace_offset =
        plan_workspace_add(plan, (size_t)p.partial_rows * attention->num_kv_heads * row_bytes);
    return ATTND_OK;
}
