/* What the indexer's GPU kernels share. Tokens go in rounds: one kernel leaves the ranks of a
 * round's scores in the workspace, and a second selects among them. */
#pragma once

#include "kernels/device/cuda.cuh"
#include "kernels/index/index.h"
#include "kernels/index/rank.h"
#include "kernels/tile/divider.cuh"

constexpr int INDEX_ROUND_TOKENS = 544; /* the most */
constexpr int INDEX_STEP_KEYS = 128;    /* a token's ranks are padded to a multiple, with NO_RANK */
constexpr int INDEX_PART_HEADS = 32;    /* a token's heads are padded to parts of this many */
constexpr int INDEX_SHARED_TOPK = 1 << 13; /* longer lists are sorted in the workspace */
constexpr int INDEX_PADDING = -1;

struct index_params {
    attnd_lengths_t lengths;
    int32_t batch_size, usual_rows;
    const int32_t *kv_indices, *kv_last;
    bool causal;

    const char *q;
    int64_t q_token_bytes, q_head_bytes;
    bool q_is_fp8;
    const float *weights;
    int32_t num_heads, head_dim;
    divider token_parts;

    const char *k;
    int64_t page_bytes, key_bytes;
    int32_t scales_at; /* within a page; 0 if k_scale serves */
    float k_scale;
    divider page_size;

    int32_t first_token, num_tokens; /* of the round */
    int32_t most_keys;               /* a multiple of INDEX_STEP_KEYS */
    int32_t *visible;                /* [num_tokens]: each one's keys, or INDEX_PADDING */
    uint32_t *ranks;                 /* [num_tokens, most_keys] */
    uint64_t *candidates;            /* [num_tokens, sorted], above INDEX_SHARED_TOPK */

    int32_t topk, sorted; /* the second is a power of two */
    int32_t *topk_indices;
    float *scores;
};

struct index_scorer {
    void (*kernel)(index_params);
    int threads, blocks_per_sm;
    size_t shared_bytes;
};

attnd_status_t index_plan_rounds(attnd_plan_t *plan);

attnd_status_t index_run_rounds(const index_scorer &scorer, const attnd_plan_t *plan,
                                const void *tensors, const attnd_launch_t *launch);

attnd_status_t index_launch_selection(const index_params &p, bool dependent, void *stream);
