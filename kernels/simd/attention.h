/* Attention on the CPU: the one tiled core behind mla, prefill, paged_attention and fmha_fwd.
 *
 * A sequence's bits depend on neither its batch nor the number of threads. */
#pragma once

#include "kernels/common/lengths.h"
#include "kernels/common/plan.h"

/* The arrays must live as long as the plan. */
typedef struct {
    attnd_attention_t attention; /* with its defaults filled in */
    attnd_dtype_t kv_dtype;
    /* MLA: queries and keys go on for this many dimensions in q_rope and k_rope, and the values are
     * the keys without them. */
    int32_t rope_dim;
    bool values_are_keys;
    /* Unpaged KV has page_size 0 and no kv_lens; kv_starts is then its indptr. */
    attnd_paged_batch_t batch;
    attnd_bounds_t bounds;
} cpu_attention_problem_t;

/* A block of softmax weights, on their way to the values: weights[key * stride + query].
 * Each row is padded to whole vectors. */
typedef struct {
    int32_t sequence, head;
    int32_t first_query, num_queries, first_key, num_keys;
    float *weights;
    int64_t stride;
} cpu_weights_t;

typedef struct {
    attnd_rows_t q, q_rope, o;
    attnd_pool_t k, k_rope, v;
    const int32_t *kv_indices;
    float k_scale, v_scale;
    const float *sinks;                /* optional */
    float *lse, *max_scores;           /* optional */
    attnd_lengths_t lengths;           /* if the problem has bounds */
    const int32_t *kv_first, *kv_last; /* optional */
    /* Optional: reads a key with its rotary part, in place of `k` and `k_rope`. */
    void (*read_key)(const attnd_plan_t *plan, const void *context, int32_t kv_start, int32_t key,
                     float *to);
    const void *context;
    /* Optional, with one query head for each KV head: may change weights after they are summed. */
    void (*drop)(const attnd_plan_t *plan, const cpu_weights_t *block);
} cpu_attention_tensors_t;

static inline attnd_pool_t unpaged_pool(attnd_rows_t rows) {
    return (attnd_pool_t){
        .data = rows.data, .token_stride = rows.token_stride, .head_stride = rows.head_stride};
}

/* Takes the plan's state, and its first scratch or, with bounds, its table. */
attnd_status_t cpu_attention_plan(attnd_plan_t *plan, const cpu_attention_problem_t *problem);
void cpu_attention_run(const attnd_plan_t *plan, const cpu_attention_tensors_t *tensors,
                       const attnd_launch_t *launch);
