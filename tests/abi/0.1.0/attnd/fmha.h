/* Attention for training: packed QKV of uneven lengths, dropout, and a deterministic backward pass.
 *
 * The dropout mask depends only on the seed, the sequence's index, the head, the row and the
 * column, and is the same in both passes and every kernel family. All tensors are packed. */
#ifndef ATTND_FMHA_H
#define ATTND_FMHA_H

#include <attnd/runtime.h>

typedef struct attnd_fmha_problem {
    attnd_dtype_t dtype; /* FP16 or BF16 */
    int32_t num_heads;
    int32_t head_dim; /* 32, 64 or 128 */
    float sm_scale;   /* default: 1 / sqrt(head_dim) */
    bool causal;
    float p_dropout; /* at least 0, below 1 */
    uint64_t seed;
    int32_t batch_size;
    const int32_t *cu_seqlens; /* host, [batch_size + 1] */
} attnd_fmha_problem_t;

typedef struct attnd_fmha_fwd_tensors {
    const void *qkv; /* [T, 3, H, D] */
    void *o;         /* [T, H, D] */
    float *lse;      /* [T, H], taken before dropout */
    /* Optional [B, H, S, S], S the longest sequence: the softmax before dropout, with the sign bit
     * set where dropped, and zero outside the sequence. */
    void *probs;
} attnd_fmha_fwd_tensors_t;

typedef struct attnd_fmha_bwd_tensors {
    const void *qkv, *o;
    const float *lse;
    const void *d_o; /* [T, H, D] */
    void *d_qkv;     /* [T, 3, H, D] */
} attnd_fmha_bwd_tensors_t;

ATTND_API attnd_status_t attnd_fmha_fwd_plan(attnd_plan_t *plan,
                                             const attnd_fmha_problem_t *problem);
ATTND_API attnd_status_t attnd_fmha_fwd_run(const attnd_plan_t *plan,
                                            const attnd_fmha_fwd_tensors_t *tensors,
                                            const attnd_launch_t *launch);

ATTND_API attnd_status_t attnd_fmha_bwd_plan(attnd_plan_t *plan,
                                             const attnd_fmha_problem_t *problem);
ATTND_API attnd_status_t attnd_fmha_bwd_run(const attnd_plan_t *plan,
                                            const attnd_fmha_bwd_tensors_t *tensors,
                                            const attnd_launch_t *launch);

#endif
