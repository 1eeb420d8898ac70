/* Attention for inference: MLA, ragged prefill, paged grouped-query attention, and merging.
 *
 * qo_indptr splits the query rows into sequences, which may be empty. Query row i of a sequence
 * stands at position p = i + kv_len - q_len. Query head h uses KV head h / (Hq / Hkv). `lse` is
 * FP32 [tokens, heads], packed: the natural log of the softmax denominator. A row that sees no key
 * has o = 0 and lse = -infinity. Unused page slots and other sequences never reach a result, even
 * where they hold NaN. */
#ifndef ATTND_ATTENTION_H
#define ATTND_ATTENTION_H

#include <attnd/runtime.h>

enum { ATTND_MLA_LATENT_DIM = 512, ATTND_MLA_ROPE_DIM = 64, ATTND_MLA_MAX_HEADS = 128 };

/* Sequences over paged KV, in host memory. Sequence b lists its pages in the device array
 * kv_indices from kv_starts[b] on, so tables can stay on the device with room to grow. For a
 * packed table, kv_starts is kv_indptr. */
typedef struct attnd_paged_batch {
    int32_t batch_size;
    int32_t page_size;        /* a power of two, 1 to 256 */
    const int32_t *qo_indptr; /* [batch_size + 1] */
    const int32_t *kv_starts; /* [batch_size] */
    const int32_t *kv_lens;   /* [batch_size], in tokens */
} attnd_paged_batch_t;

/* ---- MLA: score = sm_scale (q_nope . ckv + q_pe . kpe), value = ckv ---- */

typedef struct attnd_mla_problem {
    attnd_dtype_t dtype; /* FP16 or BF16 */
    int32_t num_heads;   /* 1 to 128 */
    float sm_scale;      /* required */
    bool causal;         /* key j is visible only if j <= p */
    attnd_paged_batch_t batch;
} attnd_mla_problem_t;

typedef struct attnd_mla_tensors {
    attnd_rows_t q_nope, q_pe; /* [T, H, 512] and [T, H, 64] */
    attnd_pool_t ckv, kpe;     /* one head of 512 and of 64 */
    int64_t num_pages;
    const int32_t *kv_indices;
    attnd_rows_t o; /* [T, H, 512] */
    float *lse;     /* optional */
} attnd_mla_tensors_t;

ATTND_PLAN_FUNCTION(attnd_mla_plan, attnd_mla_problem_t);
ATTND_RUN_FUNCTION(attnd_mla_run, attnd_mla_tensors_t);

/* ---- Prefill and paged attention ---- */

typedef struct attnd_attention {
    attnd_dtype_t dtype; /* FP16 or BF16 */
    int32_t num_q_heads, num_kv_heads;
    int32_t head_dim;      /* 32, 64, 80, 96, 128 or 256; prefill also 192 with head_dim_v 128 */
    int32_t head_dim_v;    /* default: head_dim */
    float sm_scale;        /* default: 1 / sqrt(head_dim) */
    bool causal;           /* key j is visible only if j <= p */
    int32_t window;        /* and only if j > p - window, which is window_left + 1; 0 for none */
    float logits_soft_cap; /* scores become cap tanh(score / cap) before masking; 0 for none */
} attnd_attention_t;

typedef struct attnd_prefill_problem {
    attnd_attention_t attention;
    int32_t batch_size;
    const int32_t *qo_indptr, *kv_indptr; /* host, [batch_size + 1] */
} attnd_prefill_problem_t;

typedef struct attnd_prefill_tensors {
    attnd_rows_t q, k, v;
    const float *sinks; /* optional [Hq]: exp(sink) joins the denominator */
    attnd_rows_t o;
    float *lse; /* optional */
} attnd_prefill_tensors_t;

ATTND_PLAN_FUNCTION(attnd_prefill_plan, attnd_prefill_problem_t);
ATTND_RUN_FUNCTION(attnd_prefill_run, attnd_prefill_tensors_t);

typedef struct attnd_paged_attention_problem {
    attnd_attention_t attention;
    attnd_dtype_t kv_dtype; /* that of the queries (default), or FP8_E4M3 */
    attnd_paged_batch_t batch;
} attnd_paged_attention_problem_t;

typedef struct attnd_paged_attention_tensors {
    attnd_rows_t q;
    attnd_pool_t k, v;
    int64_t num_pages;
    const int32_t *kv_indices;
    float k_scale, v_scale; /* FP8 pools hold value / scale; default 1 */
    const float *sinks;     /* optional [Hq] */
    attnd_rows_t o;
    float *lse; /* optional */
} attnd_paged_attention_tensors_t;

ATTND_PLAN_FUNCTION(attnd_paged_attention_plan, attnd_paged_attention_problem_t);
ATTND_RUN_FUNCTION(attnd_paged_attention_run, attnd_paged_attention_tensors_t);

/* ---- Merging attention over parts of a context. Needs no plan. ---- */

/* All tensors are packed. A part whose lse is infinite counts for nothing. */
typedef struct attnd_merge_states {
    attnd_dtype_t dtype; /* FP16 or BF16 */
    int32_t num_parts;
    int64_t num_rows; /* tokens x heads */
    int32_t head_dim; /* a multiple of 8 */
    const void *o_parts;
    const float *lse_parts;
    void *o;
    float *lse; /* optional */
} attnd_merge_states_t;

ATTND_DIRECT_FUNCTION(attnd_merge_states, attnd_merge_states_t);

#endif
