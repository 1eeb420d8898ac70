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
    int32_t m, n, k;         /* n and k are multiples of 8; 16 in FP8 */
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

ATTND_PLAN_FUNCTION(attnd_grouped_gemm_plan, attnd_grouped_gemm_problem_t);
ATTND_RUN_FUNCTION(attnd_grouped_gemm_run, attnd_grouped_gemm_tensors_t);

/* How a matrix [N, K] of each of E experts is stored, and its scales. */
typedef enum attnd_weight_format {
    ATTND_WEIGHTS_PLAIN, /* [E, N, K] in the type of x; no scales */
    /* FP8_E4M3 [E, N, K], times scales [E, ceil(N/128), ceil(K/128)] */
    ATTND_WEIGHTS_FP8_BLOCK,
    /* Bytes [E, N, K/2] of two E2M1 codes, even k in the low half, times 2^(s - 127) for bytes s
     * [E, N, K/32] */
    ATTND_WEIGHTS_MXFP4,
} attnd_weight_format_t;

/* y = sum over a token's experts of weight (h down^T + b_down), where
 *
 *     g = min(x gate^T + b_gate, limit)    u = clamp(x up^T + b_up, -limit, limit)
 *     h = g sigmoid(alpha g) (u + offset) */
typedef struct attnd_moe_problem {
    attnd_dtype_t dtype; /* of x and y: FP16 or BF16 */
    int32_t num_tokens, top_k, num_experts;
    int32_t hidden_size, intermediate_size; /* K and I: multiples of 8; 16 in FP8, 32 in MXFP4 */
    attnd_weight_format_t weight_format;
    attnd_dtype_t scale_dtype; /* of FP8 blocks: FP32 (the default) or BF16 */
    attnd_dtype_t bias_dtype;  /* FP16, BF16 or FP32; default: dtype */
    float activation_alpha;    /* positive; default: 1 */
    float activation_limit;    /* 0 for none */
    float activation_offset;
    int32_t expert_offset; /* the id of the first of these experts */
    bool gate_interleaved; /* even rows of w_gate_up are gate, and odd rows up */
    /* With FP8 blocks: round x and h to FP8 too, with a scale for every 128 values of a row. It is
     * faster for many tokens, and changes y by a few percent. */
    bool quantize_activations;
    uint8_t reserved[2];
} attnd_moe_problem_t;

typedef struct attnd_moe_tensors {
    const void *x; /* [T, K] */
    /* [T, top_k]. An id that is not one of these experts', such as -1, is skipped. Repeats add up.
     */
    const int32_t *topk_ids;
    const float *topk_weights;                  /* [T, top_k] */
    const void *w_gate_up;                      /* [E, 2I, K], gate first unless interleaved */
    const void *w_down;                         /* [E, K, I] */
    void *y;                                    /* [T, K] */
    const void *w_gate_up_scale, *w_down_scale; /* of quantised weights */
    const void *b_gate_up, *b_down;             /* optional [E, 2I] and [E, K] */
} attnd_moe_tensors_t;

ATTND_PLAN_FUNCTION(attnd_moe_plan, attnd_moe_problem_t);
ATTND_RUN_FUNCTION(attnd_moe_run, attnd_moe_tensors_t);

#endif
