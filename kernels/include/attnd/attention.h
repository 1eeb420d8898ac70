/* Attention for inference: MLA, ragged prefill, paged grouped-query attention, and merging.
 *
 * qo_indptr splits the query rows into sequences, which may be empty. Query row i of a sequence
 * stands at position p = i + kv_len - q_len. Query head h uses KV head h / (Hq / Hkv). `lse` is
 * FP32 [tokens, heads], packed: the natural log of the softmax denominator. A row that sees no key
 * has o = 0 and lse = -infinity. Unused page slots and other sequences never reach a result, even
 * where they hold NaN. Entries of kv_indices past a sequence's length, or behind the window of its
 * first row, are not followed and may hold anything. */
#ifndef ATTND_ATTENTION_H
#define ATTND_ATTENTION_H

#include <attnd/runtime.h>

enum { ATTND_MAX_HEAD_DIM = 512, ATTND_MAX_PAGE_SIZE = 4096 };
enum { ATTND_MLA_LATENT_DIM = 512, ATTND_MLA_ROPE_DIM = 64, ATTND_MLA_MAX_HEADS = 128 };
enum { ATTND_MLA_MAX_TOPK = 1 << 16 };

/* Sequences over paged KV, in host memory. Sequence b lists its pages in the device array
 * kv_indices from kv_starts[b] on, so tables can stay on the device with room to grow. For a
 * packed table, kv_starts is kv_indptr. */
typedef struct attnd_paged_batch {
    int32_t batch_size;
    int32_t page_size;        /* 1 to 4,096 */
    const int32_t *qo_indptr; /* [batch_size + 1] */
    const int32_t *kv_starts; /* [batch_size] */
    const int32_t *kv_lens;   /* [batch_size], in tokens */
} attnd_paged_batch_t;

/* ---- Lengths on the device ----
 *
 * A problem that gives `bounds` leaves its host arrays NULL, and its runs give `lengths`. Such a
 * run first launches a kernel that fills the table from them, so a captured graph serves any
 * lengths within the bounds. Rows from qo_indptr[batch_size] on are padding, and are not written.
 */

typedef struct attnd_bounds {
    int32_t max_rows;   /* the rows of q, o and lse; 0 for a problem with host lengths */
    int32_t max_kv_len; /* of any one sequence */
} attnd_bounds_t;

/* In device memory, and trusted. */
typedef struct attnd_lengths {
    const int32_t *qo_indptr; /* [batch_size + 1] */
    /* Paged KV: optional [batch_size], as in attnd_paged_batch_t. Prefill: kv_indptr. */
    const int32_t *kv_starts;
    /* [batch_size]. Optional for prefill, where it may leave out the end of a sequence's keys. */
    const int32_t *kv_lens;
    /* Paged KV with no kv_starts: sequence b lists its pages from kv_indices[b * table_stride]. */
    int64_t table_stride;
} attnd_lengths_t;

/* ---- MLA: score = sm_scale (q_nope . ckv + q_pe . kpe), value = ckv ---- */

typedef struct attnd_mla_problem {
    attnd_dtype_t dtype; /* FP16 or BF16 */
    int32_t num_heads;   /* 1 to 128 */
    float sm_scale;      /* required */
    bool causal;         /* key j is visible only if j <= p */
    attnd_paged_batch_t batch;
    attnd_bounds_t bounds;
    attnd_dtype_t kv_dtype; /* that of the queries (default), or FP8_E4M3 */
    int32_t latent_dim;     /* 256 or 512 (default) */
    bool no_rope;           /* there is no rotary part; q_pe and kpe are not read */
    uint8_t reserved[7];
    /* 0, or the size of an engine's FP8 rows, which `ckv` then holds whole; dtype is BF16.
     *   656  512 E4M3, an FP32 scale for each 128 of them, and the rotary part in BF16
     *   584  448 E4M3 and 64 BF16, with no_rope. A page's rows are followed by 8 bytes for each,
     *        which start with a scale for each 64 of the E4M3, as an exponent biased by 127 */
    int32_t row_bytes;
    int32_t topk;                        /* the length of each row's index list; 0 for no lists */
    int32_t extra_topk, extra_page_size; /* the same for a second pool, if there is a topk */
} attnd_mla_problem_t;

typedef struct attnd_mla_tensors {
    attnd_rows_t q_nope, q_pe; /* [T, H, latent_dim] and [T, H, 64] */
    attnd_pool_t ckv, kpe;     /* one head of latent_dim and of 64 */
    int64_t num_pages;
    const int32_t *kv_indices;
    attnd_rows_t o;          /* [T, H, latent_dim] */
    float *lse;              /* optional */
    attnd_lengths_t lengths; /* if the problem has bounds */
    const float *sinks;      /* optional [H]: exp(sink) joins the denominator */
    float k_scale;           /* both FP8 pools hold value / k_scale; default 1 */
    uint8_t reserved[4];
    /* [T, topk], packed: the positions in its sequence that each row attends to. A repeated one
     * counts twice. Those that are negative, past its length or hidden by `causal` are skipped. */
    const int32_t *topk_indices;
    /* [T, extra_topk], packed: slots, page * extra_page_size + the place in the page, of pools like
     * the first. Those outside the pools are skipped. One softmax spans both lists. */
    const int32_t *extra_indices;
    attnd_pool_t extra_ckv, extra_kpe;
    int64_t extra_num_pages;
    float *max_scores; /* optional, with a topk; like lse: the greatest score of any key */
} attnd_mla_tensors_t;

ATTND_PLAN_FUNCTION(attnd_mla_plan, attnd_mla_problem_t);
ATTND_RUN_FUNCTION(attnd_mla_run, attnd_mla_tensors_t);

/* ---- Prefill and paged attention ---- */

typedef struct attnd_attention {
    attnd_dtype_t dtype; /* FP16 or BF16 */
    int32_t num_q_heads, num_kv_heads;
    int32_t head_dim;      /* a multiple of 8, up to 512 */
    int32_t head_dim_v;    /* likewise; default: head_dim */
    float sm_scale;        /* default: 1 / sqrt(head_dim) */
    bool causal;           /* key j is visible only if j <= p */
    int32_t window;        /* and only if j > p - window, which is window_left + 1; 0 for none */
    float logits_soft_cap; /* scores become cap tanh(score / cap) before masking; 0 for none */
} attnd_attention_t;

typedef struct attnd_prefill_problem {
    attnd_attention_t attention;
    int32_t batch_size;
    const int32_t *qo_indptr, *kv_indptr; /* host, [batch_size + 1] */
    attnd_bounds_t bounds;
    bool kv_ranges; /* its runs give kv_first, kv_last or both */
    uint8_t reserved[7];
} attnd_prefill_problem_t;

typedef struct attnd_prefill_tensors {
    attnd_rows_t q, k, v;
    const float *sinks; /* optional [Hq]: exp(sink) joins the denominator */
    attnd_rows_t o;
    float *lse;              /* optional */
    attnd_lengths_t lengths; /* if the problem has bounds */
    /* Each optional, device, [T]. On top of the other rules, row i sees key j only if
     * kv_first[i] <= j <= kv_last[i], counting from its sequence's start. Any values will do. */
    const int32_t *kv_first, *kv_last;
} attnd_prefill_tensors_t;

ATTND_PLAN_FUNCTION(attnd_prefill_plan, attnd_prefill_problem_t);
ATTND_RUN_FUNCTION(attnd_prefill_run, attnd_prefill_tensors_t);

/* The sequences of one group hold their first `length` tokens in the same pages, which a kernel
 * may then read once for all of them. */
typedef struct attnd_shared_prefix {
    int32_t group;  /* below batch_size; negative for none */
    int32_t length; /* the same throughout the group, and at most the sequence's kv_len */
} attnd_shared_prefix_t;

typedef struct attnd_paged_attention_problem {
    attnd_attention_t attention;
    attnd_dtype_t kv_dtype; /* that of the queries (default), or FP8_E4M3 */
    attnd_paged_batch_t batch;
    attnd_bounds_t bounds;
    const attnd_shared_prefix_t *shared_prefix; /* optional, host, [batch_size]; not with bounds */
    bool find_shared_prefix;                    /* with bounds: look for groups in the page table */
    bool kv_ranges;                             /* its runs give kv_first, kv_last or both */
    uint8_t reserved[6];
} attnd_paged_attention_problem_t;

typedef struct attnd_paged_attention_tensors {
    attnd_rows_t q;
    attnd_pool_t k, v; /* FP8 heads of an odd multiple of 8 need be aligned only to 8 bytes */
    int64_t num_pages;
    const int32_t *kv_indices;
    float k_scale, v_scale; /* FP8 pools hold value / scale; default 1 */
    const float *sinks;     /* optional [Hq] */
    attnd_rows_t o;
    float *lse;                        /* optional */
    attnd_lengths_t lengths;           /* if the problem has bounds */
    const int32_t *kv_first, *kv_last; /* as for prefill */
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
    float *lse;        /* optional */
    int64_t part_rows; /* from the start of one part to that of the next; default num_rows */
} attnd_merge_states_t;

ATTND_DIRECT_FUNCTION(attnd_merge_states, attnd_merge_states_t);

#endif
