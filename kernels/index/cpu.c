/* The indexer on the CPU: a tile of tokens against a block of keys at a time.
 *
 * Tile    Neighbouring tokens, with up to 256 rows of q among them. Those of one sequence share
 *         each block of keys.
 * Block   64 keys, widened and transposed, so that keys lie across the lanes: the products are
 *         Q K^T, and the sum over heads is one more product, with the weights. Its scores go
 *         straight to each token's selection, and never to memory.
 * Splits  With few tokens, a long context forms up to 32 splits. Each is a task that leaves its own
 *         best in the workspace, and a last step selects among those. */
#include "kernels/index/index.h"
#include "kernels/index/selection.h"
#include "kernels/simd/simd.h"
#include "kernels/simd/slices.h"

#include <assert.h>
#include <math.h>
#include <string.h>

enum {
    TILE_ROWS = 256,
    TILE_TOKENS = 16,
    BLOCK_KEYS = 64,
    STRIDE = BLOCK_KEYS + SIMD_WIDTH, /* not a power of two, which would share cache sets */
    LEAST_SPLIT_KEYS = 4096,
    MOST_SPLITS = 32,
    MOST_PARTIAL_BYTES = 16 << 20,
    MOST_DIM = ATTND_INDEX_MAX_HEAD_DIM,
    MOST_CANDIDATES = 2 * ATTND_MLA_MAX_TOPK,
};

typedef attnd_mla_index_problem_t problem_t;

typedef struct {
    float q[TILE_ROWS * MOST_DIM];
    float k[BLOCK_KEYS * MOST_DIM], k_transposed[MOST_DIM * STRIDE];
    float products[ATTND_INDEX_MAX_HEADS * STRIDE], scores[BLOCK_KEYS];
    candidate_t best[MOST_CANDIDATES], spare[MOST_CANDIDATES];
} scratch_t;
static_assert(sizeof(scratch_t) <= THREAD_SCRATCH_BYTES, "a tile must fit a thread's scratch");

typedef struct {
    int32_t tile_tokens, num_splits;
    int64_t num_tasks;
} state_t;

/* ---- Planning ---- */

/* A split has enough keys to pay for selecting among its results again. */
static int64_t least_split_keys(const problem_t *p) {
    return max64(LEAST_SPLIT_KEYS, 2L * p->topk);
}

static attnd_status_t plan_index(attnd_plan_t *plan) {
    const problem_t *p = &plan->problem.index;
    int64_t tokens = index_num_tokens(p), longest = index_longest(p);
    int64_t split_bytes = max64(tokens, 1) * p->topk * (int64_t)sizeof(candidate_t);
    int64_t splits = min64(longest / least_split_keys(p), MOST_PARTIAL_BYTES / split_bytes);
    int64_t fitting =
        min64(TILE_ROWS / p->num_heads, MOST_CANDIDATES / selection_capacity(p->topk));
    int64_t sharing = min64(tokens / max64(p->batch.batch_size, 1), TILE_TOKENS);

    state_t *state = PLAN_STATE(plan, state_t);
    state->num_splits = (int32_t)max64(1, min64(splits, MOST_SPLITS));
    state->tile_tokens = (int32_t)max64(1, min64(fitting, sharing));
    state->num_tasks = ceil_div(tokens, state->tile_tokens) * state->num_splits;
    if (state->num_splits > 1)
        plan_workspace_add(plan, (size_t)(split_bytes * state->num_splits));
    cpu_plan_slices(plan, state->num_tasks,
                    (double)tokens * (double)longest * p->num_heads * p->head_dim);
    return ATTND_OK;
}

/* ---- Scoring ---- */

typedef struct {
    const problem_t *problem;
    const state_t *state;
    const attnd_mla_index_tensors_t *tensors;
    candidate_t *partials; /* [tokens, splits, topk], ending in positions of -1 */
    const simd_t *simd;
} run_t;

static void load_queries(const run_t *run, int64_t token, float *to) {
    const problem_t *p = run->problem;
    const attnd_rows_t *q = &run->tensors->q;
    for (int64_t h = 0; h < p->num_heads; h++, to += p->head_dim) {
        size_t at = (size_t)(token * q->token_stride + h * q->head_stride);
        run->simd->widen(to, p->dtype, (const char *)q->data + at * dtype_size(p->dtype), 1,
                         p->head_dim);
    }
}

/* The block is padded with zeros. */
static void load_keys(const run_t *run, int32_t b, int32_t first, int count, scratch_t *s) {
    const problem_t *p = run->problem;
    const attnd_mla_index_tensors_t *t = run->tensors;
    const int32_t *pages = t->kv_indices + lengths_kv_start(&t->lengths, b);
    int64_t dim = p->head_dim, size = (int64_t)dtype_size(p->kv_dtype);
    int32_t page_size = p->batch.page_size;
    for (int i = 0; i < count; i++) {
        int64_t place = (first + i) % page_size;
        const char *page =
            (const char *)t->k.data + pages[(first + i) / page_size] * t->k.page_stride * size;
        float scale = t->k_scale;
        if (p->row_bytes)
            memcpy(&scale, page + page_size * dim + place * (int64_t)sizeof scale, sizeof scale);
        run->simd->widen(s->k + i * dim, p->kv_dtype, page + place * t->k.token_stride * size,
                         scale, dim);
    }
    memset(s->k + count * dim, 0, (size_t)((BLOCK_KEYS - count) * dim) * sizeof(float));
    run->simd->transpose(s->k_transposed, STRIDE, s->k, dim, BLOCK_KEYS, p->head_dim);
}

/* C [m, BLOCK_KEYS] = A [m, k] B, where A is packed. */
static void multiply(const run_t *run, int m, int k, const float *a, const float *b, float *c) {
    run->simd->matmul(&(simd_matmul_t){m, BLOCK_KEYS, k, a, b, c, k, 1, STRIDE, STRIDE, false});
}

static void score_block(const run_t *run, int64_t token, const float *q, scratch_t *s) {
    int heads = run->problem->num_heads;
    multiply(run, heads, run->problem->head_dim, q, s->k_transposed, s->products);
    for (float *row = s->products; row < s->products + (int64_t)heads * STRIDE; row += STRIDE)
        for (int key = 0; key < BLOCK_KEYS; key++)
            row[key] = row[key] < 0 ? 0 : row[key];
    multiply(run, 1, heads, run->tensors->weights + token * heads, s->products, s->scores);
}

/* ---- Selecting ---- */

static candidate_t candidate_at(const selection_t *selection, int32_t i) {
    return i < selection->count ? selection->best[i] : (candidate_t){rank_of(-INFINITY), -1};
}

static void write_list(const run_t *run, int64_t token, const selection_t *selection) {
    const attnd_mla_index_tensors_t *t = run->tensors;
    for (int32_t i = 0; i < selection->k; i++) {
        candidate_t candidate = candidate_at(selection, i);
        t->topk_indices[token * selection->k + i] = candidate.position;
        if (t->scores)
            t->scores[token * selection->k + i] = score_of(candidate.rank);
    }
}

static candidate_t *partial_of(const run_t *run, int64_t token, int64_t split) {
    return run->partials + (token * run->state->num_splits + split) * run->problem->topk;
}

/* For `count` tokens of sequence b. */
static void select_in_split(const run_t *run, int32_t b, int64_t first, int64_t count,
                            int64_t split, scratch_t *s) {
    const problem_t *p = run->problem;
    const attnd_mla_index_tensors_t *t = run->tensors;
    selection_t selections[TILE_TOKENS];
    int64_t visible[TILE_TOKENS], end = 0, q_floats = (int64_t)p->num_heads * p->head_dim;
    for (int64_t i = 0; i < count; i++) {
        visible[i] = lengths_visible(&t->lengths, b, first + i, p->causal);
        if (t->kv_last)
            visible[i] = min64(visible[i], (int64_t)t->kv_last[first + i] + 1);
        end = max64(end, visible[i]);
        selections[i] =
            selection_begin(p->topk, s->best + i * selection_capacity(p->topk), s->spare);
        load_queries(run, first + i, s->q + i * q_floats);
    }
    int64_t split_keys = max64(ceil_div(end, run->state->num_splits), least_split_keys(p));
    end = min64(end, (split + 1) * split_keys);
    for (int64_t key = split * split_keys; key < end; key += BLOCK_KEYS) {
        int64_t stop = min64(key + BLOCK_KEYS, end);
        load_keys(run, b, (int32_t)key, (int)(stop - key), s);
        for (int64_t i = 0; i < count; i++) {
            if (visible[i] <= key)
                continue;
            score_block(run, first + i, s->q + i * q_floats, s);
            selection_offer_scores(&selections[i], s->scores, (int32_t)key,
                                   (int)(min64(stop, visible[i]) - key));
        }
    }
    for (int64_t i = 0; i < count; i++) {
        selection_sort(&selections[i]);
        if (run->state->num_splits == 1)
            write_list(run, first + i, &selections[i]);
        for (int32_t j = 0; run->state->num_splits > 1 && j < p->topk; j++)
            partial_of(run, first + i, split)[j] = candidate_at(&selections[i], j);
    }
}

static void select_task(void *context, int64_t task, void *scratch) {
    const run_t *run = context;
    const attnd_lengths_t *lengths = &run->tensors->lengths;
    int32_t batch_size = run->problem->batch.batch_size, splits = run->state->num_splits;
    int64_t first = task / splits * run->state->tile_tokens;
    int64_t end = min64(first + run->state->tile_tokens, lengths->qo_indptr[batch_size]);
    while (first < end) {
        int32_t b = lengths_sequence_of(lengths, batch_size, first);
        int64_t stop = min64(end, lengths->qo_indptr[b + 1]);
        select_in_split(run, b, first, stop - first, task % splits, scratch);
        first = stop;
    }
}

/* Earlier splits have the lower positions, so they are offered first. */
static void join_task(void *context, int64_t token, void *scratch) {
    const run_t *run = context;
    scratch_t *s = scratch;
    selection_t selection = selection_begin(run->problem->topk, s->best, s->spare);
    const candidate_t *end = partial_of(run, token + 1, 0);
    for (const candidate_t *candidate = partial_of(run, token, 0); candidate < end; candidate++)
        if (candidate->position >= 0)
            selection_offer(&selection, *candidate);
    selection_sort(&selection);
    write_list(run, token, &selection);
}

static attnd_status_t run_index(const attnd_plan_t *plan, const void *tensors,
                                const attnd_launch_t *launch) {
    const state_t *state = PLAN_STATE(plan, const state_t);
    run_t run = {&plan->problem.index, state, tensors, launch->workspace, simd_best()};
    int32_t tokens = run.tensors->lengths.qo_indptr[run.problem->batch.batch_size];
    if (cpu_run_slice(plan, launch, state->num_tasks, select_task, &run) && state->num_splits > 1)
        parallel_for(plan->device, tokens, join_task, &run);
    return ATTND_OK;
}

const kernel_t mla_index_cpu = {
    .name = "cpu_mla_index", .family = FAMILY_CPU, .plan = plan_index, .run = run_index};
