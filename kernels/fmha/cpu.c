/* Training attention on the CPU. The forward pass is the shared core with a dropout hook.
 *
 * The backward pass and `probs` recompute P = exp(scale K Q^T - lse) a block at a time, keys down
 * and queries across. With Z the mask and dO' = dO / (1 - p):
 *
 *   dV = (P * Z) dO'        dS = P * Z * (V dO'^T) - P * rowsum(dO * O)
 *   dK = scale dS Q         dQ = scale dS^T K
 *
 * A task is one head of one sequence, so every sum has a fixed order. The gradients gather in
 * the workspace in FP32, so a slice may end after any block. */
#include "kernels/device/threads.h"
#include "kernels/fmha/cpu_slices.h"
#include "kernels/fmha/dropout.h"
#include "kernels/simd/attention.h"
#include "kernels/simd/simd.h"

#include <assert.h>
#include <string.h>

enum { QUERIES = 128, KEYS = 96, MOST_DIM = 128, STRIDE = QUERIES + SIMD_WIDTH };
typedef enum { PART_Q, PART_K, PART_V } part_t;

/* ---- Dropout ---- */

/* Its fixed length lets the compiler vectorise it. */
static void drop_lanes(float *restrict weights, const uint32_t *restrict row_keys,
                       uint32_t column_key, int32_t column, uint32_t threshold, float factor) {
    uint32_t half = column % 2 ? 0xFFFF0000 : 0xFFFF, least = threshold << column % 2 * 16;
    for (int i = 0; i < SIMD_WIDTH; i++) {
        int32_t keeps =
            -((int32_t)(dropout_draws(row_keys[i], column_key) & half) >= (int32_t)least);
        weights[i] *= factor - (float)keeps * (1 - factor);
    }
}

/* Multiplies the weights that dropout drops by `factor`. */
static void mark_dropped(const attnd_fmha_problem_t *p, const cpu_weights_t *block, float factor) {
    uint32_t threshold = dropout_threshold(p->p_dropout), row_keys[SIMD_WIDTH];
    uint64_t stream = dropout_stream(p->seed, block->sequence, block->head);
    for (int32_t first = 0; threshold > 0 && first < block->num_queries; first += SIMD_WIDTH) {
        for (int32_t i = 0; i < SIMD_WIDTH; i++)
            row_keys[i] = dropout_row_key(stream, block->first_query + first + i);
        for (int32_t j = 0, key = block->first_key; j < block->num_keys; j++, key++)
            drop_lanes(block->weights + j * block->stride + first, row_keys,
                       dropout_column_key(stream, key), key, threshold, factor);
    }
}

/* ---- One head of one sequence ---- */

/* A tile of rows, and its transposition. */
typedef struct {
    float rows[QUERIES * MOST_DIM], columns[MOST_DIM * STRIDE];
} operand_t;

typedef struct {
    operand_t q, d_o; /* times the scale, and times 1 / (1 - p) */
    float k[KEYS * MOST_DIM], v[KEYS * MOST_DIM];
    float p[KEYS * STRIDE], kept[KEYS * STRIDE], d_s[KEYS * STRIDE];
    float lse[QUERIES], delta[QUERIES];
} scratch_t;
static_assert(sizeof(scratch_t) <= THREAD_SCRATCH_BYTES, "a tile must fit a thread's scratch");

typedef struct {
    const attnd_fmha_problem_t *problem;
    attnd_fmha_bwd_tensors_t tensors;
    float *workspace;
    uint16_t *probs;
    int64_t longest;
    fmha_cpu_slice_t slice;
} pass_t;

typedef struct {
    const attnd_fmha_problem_t *problem;
    const attnd_fmha_bwd_tensors_t *tensors;
    const simd_t *simd;
    scratch_t *scratch;
    int64_t first_token;
    int32_t length, dim;
    int width;           /* the block's queries, padded to whole vectors */
    cpu_weights_t block; /* where the walk stands */
    /* The slice's share of the head's blocks, which are numbered with the keys running fastest. */
    int64_t key_blocks, next_block, end_block;
    int32_t end_key; /* of that share, for these queries */
    bool is_first, is_last;
} walk_t;

static walk_t start_walk(const pass_t *pass, int64_t task, scratch_t *scratch) {
    const attnd_fmha_problem_t *p = pass->problem;
    task += pass->slice.first_task;
    int32_t sequence = (int32_t)(task / p->num_heads), head = (int32_t)(task % p->num_heads);
    int64_t key_blocks = ceil_div(fmha_length(p, sequence), KEYS);
    int64_t blocks = key_blocks * ceil_div(fmha_length(p, sequence), QUERIES);
    int64_t each = ceil_div(blocks, pass->slice.shares), first = pass->slice.share * each;
    return (walk_t){.problem = p,
                    .tensors = &pass->tensors,
                    .simd = simd_best(),
                    .scratch = scratch,
                    .first_token = p->cu_seqlens[sequence],
                    .length = fmha_length(p, sequence),
                    .dim = p->head_dim,
                    .block = {.sequence = sequence, .head = head, .stride = STRIDE},
                    .key_blocks = key_blocks,
                    .next_block = first,
                    .end_block = min64(first + each, blocks),
                    .is_first = pass->slice.share == 0,
                    .is_last = first < blocks && first + each >= blocks};
}

/* Where a token's head lies in lse; times dim, in o. */
static int64_t head_index(const walk_t *w, int64_t token) {
    return (w->first_token + token) * w->problem->num_heads + w->block.head;
}

static int64_t qkv_offset(const walk_t *w, part_t part, int64_t token) {
    return (((w->first_token + token) * 3 + part) * w->problem->num_heads + w->block.head) * w->dim;
}

static void load_part(const walk_t *w, float *to, part_t part, int64_t first, int count,
                      float scale) {
    const uint16_t *qkv = w->tensors->qkv;
    for (int64_t i = 0; i < count; i++)
        w->simd->widen(to + i * w->dim, w->problem->dtype, qkv + qkv_offset(w, part, first + i),
                       scale, w->dim);
}

static void store_part(const walk_t *w, const float *from, part_t part, int64_t first, int count,
                       float scale) {
    uint16_t *d_qkv = w->tensors->d_qkv;
    for (int64_t i = 0; i < count; i++)
        w->simd->narrow(d_qkv + qkv_offset(w, part, first + i), w->problem->dtype,
                        from + i * w->dim, scale, w->dim);
}

static void transpose_operand(const walk_t *w, operand_t *operand) {
    int64_t rows = w->block.num_queries;
    memset(operand->rows + rows * w->dim, 0, (size_t)((w->width - rows) * w->dim) * sizeof(float));
    w->simd->transpose(operand->columns, STRIDE, operand->rows, w->dim, w->width, w->dim);
}

/* to[key][query] = rows[key] . operand[query] */
static void dot_rows(const walk_t *w, float *to, const float *rows, const operand_t *operand) {
    w->simd->matmul(&(simd_matmul_t){.m = w->block.num_keys,
                                     .n = w->width,
                                     .k = w->dim,
                                     .a = rows,
                                     .a_row_stride = w->dim,
                                     .a_column_stride = 1,
                                     .b = operand->columns,
                                     .b_stride = STRIDE,
                                     .c = to,
                                     .c_stride = STRIDE});
}

static int32_t visible_keys(const walk_t *w) {
    return w->problem->causal ? w->block.first_query + w->block.num_queries : w->length;
}

/* Moves on to the next tile of queries, if there is one, and loads its Q and lse. */
static bool next_queries(walk_t *w) {
    cpu_weights_t *block = &w->block;
    if (w->next_block >= w->end_block)
        return false;
    int64_t tile = w->next_block / w->key_blocks, skipped = tile * w->key_blocks;
    block->first_query = (int32_t)(tile * QUERIES);
    block->num_queries = (int32_t)min64(QUERIES, w->length - block->first_query);
    block->first_key = (int32_t)((w->next_block - skipped) * KEYS);
    block->num_keys = 0;
    w->end_key = (int32_t)min64((w->end_block - skipped) * KEYS, visible_keys(w));
    w->next_block = skipped + w->key_blocks;
    w->width = (int)round_up(block->num_queries, SIMD_WIDTH);
    load_part(w, w->scratch->q.rows, PART_Q, block->first_query, block->num_queries,
              w->problem->sm_scale);
    transpose_operand(w, &w->scratch->q);
    for (int i = 0; i < w->width; i++)
        w->scratch->lse[i] =
            i < block->num_queries ? w->tensors->lse[head_index(w, block->first_query + i)] : 0;
    return true;
}

/* Moves on to the next block of keys that the queries may see, and computes its P. */
static bool next_keys(walk_t *w) {
    cpu_weights_t *block = &w->block;
    scratch_t *s = w->scratch;
    block->first_key += block->num_keys;
    block->num_keys = (int32_t)min64(KEYS, w->end_key - block->first_key);
    if (block->num_keys <= 0)
        return false;
    load_part(w, s->k, PART_K, block->first_key, block->num_keys, 1);
    dot_rows(w, s->p, s->k, &s->q);
    for (int64_t j = 0; j < block->num_keys; j++) {
        w->simd->exp(s->p + j * STRIDE, s->lse, w->width);
        int64_t hidden = w->problem->causal ? block->first_key + j - block->first_query : 0;
        memset(s->p + j * STRIDE, 0, (size_t)max64(0, min64(hidden, w->width)) * sizeof(float));
    }
    return true;
}

/* ---- Forward ---- */

static void probs_task(void *context, int64_t task, void *scratch) {
    const pass_t *pass = context;
    walk_t w = start_walk(pass, task, scratch);
    cpu_weights_t *block = &w.block;
    uint16_t *probs = pass->probs + (pass->slice.first_task + task) * pass->longest * pass->longest;
    if (w.is_first)
        memset(probs, 0, (size_t)(pass->longest * pass->longest) * sizeof *probs);
    block->weights = w.scratch->p;
    while (next_queries(&w)) {
        while (next_keys(&w)) {
            mark_dropped(w.problem, block, -1);
            float *by_query = w.scratch->d_o.rows;
            w.simd->transpose(by_query, KEYS, block->weights, STRIDE, KEYS, w.width);
            for (int64_t i = 0, query = block->first_query; i < block->num_queries; i++, query++) {
                int64_t seen = w.problem->causal ? query + 1 - block->first_key : KEYS;
                w.simd->narrow(probs + query * pass->longest + block->first_key, w.problem->dtype,
                               by_query + i * KEYS, 1, min64(seen, block->num_keys));
            }
        }
    }
}

static void drop_weights(const attnd_plan_t *plan, const cpu_weights_t *block) {
    mark_dropped(&plan->problem.fmha, block, 0);
}

/* The forward pass has the core's slices and then those of `probs`, which do nothing unless that is
 * given. Their description ends the table, since the plan's state is the core's. */
static const fmha_cpu_slices_t *probs_slices(const attnd_plan_t *plan) {
    return PLAN_TABLE(plan, const fmha_cpu_slices_t, plan->info.table_bytes) - 1;
}

static attnd_status_t plan_forward(attnd_plan_t *plan) {
    const attnd_fmha_problem_t *p = &plan->problem.fmha;
    cpu_attention_problem_t problem = {
        .attention = {.dtype = p->dtype,
                      .num_q_heads = p->num_heads,
                      .num_kv_heads = p->num_heads,
                      .head_dim = p->head_dim,
                      .head_dim_v = p->head_dim,
                      .sm_scale = p->sm_scale,
                      .causal = p->causal},
        .kv_dtype = p->dtype,
        .batch = {.batch_size = p->batch_size,
                  .qo_indptr = p->cu_seqlens,
                  .kv_starts = p->cu_seqlens},
    };
    TRY(cpu_attention_plan(plan, &problem));
    if (plan->info.num_slices == 1)
        return ATTND_OK;
    fmha_cpu_slices_t slices;
    size_t at;
    TRY(fmha_cpu_plan_slices(plan, 1, &slices));
    TRY(plan_table_add(plan, sizeof slices, &at));
    *PLAN_TABLE(plan, fmha_cpu_slices_t, at) = slices;
    plan->info.num_slices += slices.num_slices;
    return ATTND_OK;
}

static attnd_rows_t rows_of(const attnd_fmha_problem_t *p, const void *qkv, part_t part) {
    int64_t width = (int64_t)p->num_heads * p->head_dim;
    return (attnd_rows_t){(uint16_t *)qkv + part * width, 3 * width, p->head_dim};
}

static attnd_status_t run_forward(const attnd_plan_t *plan, const void *tensors,
                                  const attnd_launch_t *launch) {
    const attnd_fmha_problem_t *p = &plan->problem.fmha;
    const attnd_fmha_fwd_tensors_t *t = tensors;
    cpu_attention_tensors_t views = {
        .q = rows_of(p, t->qkv, PART_Q),
        .k = unpaged_pool(rows_of(p, t->qkv, PART_K)),
        .v = unpaged_pool(rows_of(p, t->qkv, PART_V)),
        .k_scale = 1,
        .v_scale = 1 / (1 - p->p_dropout),
        .o = {t->o, (int64_t)p->num_heads * p->head_dim, p->head_dim},
        .lse = t->lse,
        .drop = drop_weights,
    };
    bool is_whole = launch->slice == 0 || plan->info.num_slices == 1;
    attnd_plan_t core = *plan;
    core.info.num_slices -= is_whole ? 0 : probs_slices(plan)->num_slices;
    int32_t probs_slice = is_whole ? 0 : launch->slice - core.info.num_slices;
    if (probs_slice <= 0)
        cpu_attention_run(&core, &views, launch);
    if (t->probs && (is_whole || probs_slice > 0)) {
        pass_t pass = {
            .problem = p,
            .tensors = {.qkv = t->qkv, .lse = t->lse},
            .probs = t->probs,
            .longest = fmha_longest(p),
            .slice = fmha_cpu_find_slice(plan, is_whole ? NULL : probs_slices(plan), probs_slice)};
        parallel_for(plan->device, pass.slice.end_task - pass.slice.first_task, probs_task, &pass);
    }
    return ATTND_OK;
}

/* ---- Backward ---- */

static void load_output_gradients(const walk_t *w) {
    const uint16_t *o = w->tensors->o, *d_o = w->tensors->d_o;
    scratch_t *s = w->scratch;
    float keep_rate = 1 - w->problem->p_dropout, o_row[MOST_DIM];
    memset(s->delta, 0, sizeof s->delta);
    for (int64_t i = 0; i < w->block.num_queries; i++) {
        int64_t at = head_index(w, w->block.first_query + i) * w->dim;
        float *d_o_row = s->d_o.rows + i * w->dim;
        w->simd->widen(d_o_row, w->problem->dtype, d_o + at, 1 / keep_rate, w->dim);
        w->simd->widen(o_row, w->problem->dtype, o + at, keep_rate, w->dim);
        s->delta[i] = w->simd->dot(d_o_row, o_row, w->dim);
    }
    transpose_operand(w, &s->d_o);
}

static void compute_score_gradients(walk_t *w) {
    scratch_t *s = w->scratch;
    memcpy(s->kept, s->p, (size_t)w->block.num_keys * STRIDE * sizeof(float));
    w->block.weights = s->kept;
    mark_dropped(w->problem, &w->block, 0);
    load_part(w, s->v, PART_V, w->block.first_key, w->block.num_keys, 1);
    dot_rows(w, s->d_s, s->v, &s->d_o);
    for (int64_t row = 0; row < (int64_t)w->block.num_keys * STRIDE; row += STRIDE)
        for (int64_t first = 0; first < w->width; first += SIMD_WIDTH)
            for (int64_t i = 0, at = row + first; i < SIMD_WIDTH; i++)
                s->d_s[at + i] =
                    s->kept[at + i] * s->d_s[at + i] - s->p[at + i] * s->delta[first + i];
}

/* sums[key] += weights[key] . rows */
static void add_for_keys(const walk_t *w, float *sums, const float *weights, const float *rows) {
    w->simd->matmul(&(simd_matmul_t){.m = w->block.num_keys,
                                     .n = w->dim,
                                     .k = w->block.num_queries,
                                     .a = weights,
                                     .a_row_stride = STRIDE,
                                     .a_column_stride = 1,
                                     .b = rows,
                                     .b_stride = w->dim,
                                     .c = sums + (int64_t)w->block.first_key * w->dim,
                                     .c_stride = w->dim,
                                     .accumulate = true});
}

static void backward_task(void *context, int64_t task, void *scratch) {
    const pass_t *pass = context;
    walk_t w = start_walk(pass, task, scratch);
    const cpu_weights_t *block = &w.block;
    scratch_t *s = scratch;
    int64_t size = (int64_t)w.length * w.dim;
    float *d_k =
        pass->workspace + 3 * (w.first_token * w.problem->num_heads * w.dim + block->head * size);
    float *d_v = d_k + size;
    if (w.is_first)
        memset(d_k, 0, 2 * (size_t)size * sizeof *d_k);
    while (next_queries(&w)) {
        float *d_q = d_v + size + (int64_t)block->first_query * w.dim;
        bool ends_queries = block->first_key < w.end_key && w.end_key == visible_keys(&w);
        load_output_gradients(&w);
        while (next_keys(&w)) {
            compute_score_gradients(&w);
            add_for_keys(&w, d_v, s->kept, s->d_o.rows);
            add_for_keys(&w, d_k, s->d_s, s->q.rows);
            w.simd->matmul(&(simd_matmul_t){.m = block->num_queries,
                                            .n = w.dim,
                                            .k = block->num_keys,
                                            .a = s->d_s,
                                            .a_row_stride = 1,
                                            .a_column_stride = STRIDE,
                                            .b = s->k,
                                            .b_stride = w.dim,
                                            .c = d_q,
                                            .c_stride = w.dim,
                                            .accumulate = block->first_key > 0});
        }
        if (ends_queries)
            store_part(&w, d_q, PART_Q, block->first_query, block->num_queries,
                       w.problem->sm_scale);
    }
    if (w.is_last) {
        store_part(&w, d_k, PART_K, 0, w.length, 1);
        store_part(&w, d_v, PART_V, 0, w.length, 1);
    }
}

static attnd_status_t plan_backward(attnd_plan_t *plan) {
    const attnd_fmha_problem_t *p = &plan->problem.fmha;
    int64_t width = (int64_t)p->num_heads * p->head_dim;
    plan_workspace_add(plan, 3 * (size_t)(fmha_tokens(p) * width) * sizeof(float));
    fmha_cpu_slices_t *slices = PLAN_STATE(plan, fmha_cpu_slices_t);
    TRY(fmha_cpu_plan_slices(plan, 5, slices));
    plan->info.num_slices = slices->num_slices;
    return ATTND_OK;
}

static attnd_status_t run_backward(const attnd_plan_t *plan, const void *tensors,
                                   const attnd_launch_t *launch) {
    const attnd_fmha_problem_t *p = &plan->problem.fmha;
    pass_t pass = {.problem = p,
                   .tensors = *(const attnd_fmha_bwd_tensors_t *)tensors,
                   .workspace = launch->workspace,
                   .slice = fmha_cpu_find_slice(plan, PLAN_STATE(plan, const fmha_cpu_slices_t),
                                                launch->slice)};
    parallel_for(plan->device, pass.slice.end_task - pass.slice.first_task, backward_task, &pass);
    return ATTND_OK;
}

const kernel_t fmha_fwd_cpu = {
    .name = "cpu_fmha_fwd", .family = FAMILY_CPU, .plan = plan_forward, .run = run_forward};
const kernel_t fmha_bwd_cpu = {
    .name = "cpu_fmha_bwd", .family = FAMILY_CPU, .plan = plan_backward, .run = run_backward};
