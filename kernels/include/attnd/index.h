/* Sparse MLA's indexer, which chooses the keys that each query row attends to.
 *
 *     score[t, j] = sum over heads h of weights[t, h] max(0, q[t, h] . k[j])
 *
 * A row's list has the positions of its `topk` best visible keys, the best first, and ends in -1 if
 * it sees fewer. Of equal scores the lower position comes first, and NaN comes last. Scores are
 * FP32 and depend on the row and the key alone, so a list depends on neither batch, pages nor
 * threads. */
#ifndef ATTND_INDEX_H
#define ATTND_INDEX_H

#include <attnd/attention.h>

enum { ATTND_INDEX_MAX_HEADS = 128, ATTND_INDEX_MAX_HEAD_DIM = 256 };

typedef struct attnd_mla_index_problem {
    attnd_dtype_t dtype;    /* FP16, BF16, or FP8_E4M3 with its scale folded into the weights */
    attnd_dtype_t kv_dtype; /* that of the queries (default), or FP8_E4M3 */
    int32_t num_heads;      /* 1 to 128 */
    int32_t head_dim;       /* a multiple of 16, up to 256 */
    int32_t topk;           /* 1 to 65,536 */
    /* 0, or head_dim + 4 for an engine's FP8 keys: a page has all its E4M3, and then an FP32 scale
     * for each key. */
    int32_t row_bytes;
    attnd_paged_batch_t batch;
    attnd_bounds_t bounds;
    bool causal; /* key j is visible only if j <= p */
    uint8_t reserved[7];
} attnd_mla_index_problem_t;

typedef struct attnd_mla_index_tensors {
    attnd_rows_t q;       /* [T, H, head_dim] */
    const float *weights; /* [T, H], packed; of either sign */
    attnd_pool_t k;       /* one head */
    int64_t num_pages;
    const int32_t *kv_indices;
    const int32_t *kv_last;  /* optional [T]: row i sees key j only if j <= kv_last[i] */
    int32_t *topk_indices;   /* [T, topk], packed */
    float *scores;           /* optional, likewise: those of the list; -infinity beside a -1 */
    attnd_lengths_t lengths; /* if the problem has bounds */
    float k_scale;           /* an FP8 pool without row_bytes holds value / k_scale; default 1 */
    uint8_t reserved[4];
} attnd_mla_index_tensors_t;

ATTND_PLAN_FUNCTION(attnd_mla_index_plan, attnd_mla_index_problem_t);
ATTND_RUN_FUNCTION(attnd_mla_index_run, attnd_mla_index_tensors_t);

#endif
