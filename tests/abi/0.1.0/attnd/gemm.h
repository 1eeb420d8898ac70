/* Grouped GEMM and the mixture-of-experts layer. Tensors are packed; results are deterministic. */
#ifndef ATTND_GEMM_H
#define ATTND_GEMM_H

#include <attnd/runtime.h>

/* What one FP32 scale of an FP8 operand multiplies, and the scales' shape for x and for w. */
typedef enum attnd_scaling {
    ATTND_SCALE_NONE,
    ATTND_SCALE_TENSOR, /* [1] and [G] */
    ATTND_SCALE_ROW,    /* [M] and [G, N] */
    ATTND_SCALE_BLOCK,  /* [M, ceil(K/128)] and [G, ceil(N/128), ceil(K/128)] */
} attnd_scaling_t;

/* y[rows of segment b] = x[those rows] w[weight_indices[b]]^T */
typedef struct attnd_grouped_gemm_problem {
    attnd_dtype_t dtype;     /* of x and w: FP16, BF16 or FP8_E4M3 */
    attnd_dtype_t out_dtype; /* FP16, BF16 or FP32; default: dtype, or BF16 for FP8 */
    int32_t m, n, k;         /* n and k are multiples of 16 */
    int32_t num_segments, num_weights;
    bool w_is_kn;    /* w is [G, K, N], not [G, N, K]; 16-bit types only */
    bool fast_accum; /* FP8 partial sums need not be promoted to FP32 */
    attnd_scaling_t x_scaling, w_scaling;
    /* Optional, host, [num_segments + 1]: the segments to choose tiles for. Any segments run
     * correctly under any plan, since the kernel reads them from the device. */
    const int32_t *expected_indptr;
} attnd_grouped_gemm_problem_t;

typedef struct attnd_grouped_gemm_tensors {
    const void *x, *w;
    const int32_t *seg_indptr;     /* [num_segments + 1], from 0 to m */
    const int32_t *weight_indices; /* optional [num_segments]; default 0, 1, 2... */
    const float *x_scale, *w_scale;
    void *y; /* [M, N] */
} attnd_grouped_gemm_tensors_t;

ATTND_API attnd_status_t attnd_grouped_gemm_plan(attnd_plan_t *plan,
                                                 const attnd_grouped_gemm_problem_t *problem);
ATTND_API attnd_status_t attnd_grouped_gemm_run(const attnd_plan_t *plan,
                                                const attnd_grouped_gemm_tensors_t *tensors,
                                                const attnd_launch_t *launch);

/* y = sum over a token's experts of weight (silu(x gate^T) * (x up^T)) down^T */
typedef struct attnd_moe_problem {
    attnd_dtype_t dtype; /* FP16 or BF16 */
    int32_t num_tokens, top_k, num_experts;
    int32_t hidden_size, intermediate_size; /* K and I, multiples of 16 */
} attnd_moe_problem_t;

typedef struct attnd_moe_tensors {
    const void *x;             /* [T, K] */
    const int32_t *topk_ids;   /* [T, top_k]; -1 is skipped, and repeats add up */
    const float *topk_weights; /* [T, top_k] */
    const void *w_gate_up;     /* [E, 2I, K], gate first */
    const void *w_down;        /* [E, K, I] */
    void *y;                   /* [T, K] */
} attnd_moe_tensors_t;

ATTND_API attnd_status_t attnd_moe_plan(attnd_plan_t *plan, const attnd_moe_problem_t *problem);
ATTND_API attnd_status_t attnd_moe_run(const attnd_plan_t *plan, const attnd_moe_tensors_t *tensors,
                                       const attnd_launch_t *launch);

#endif
