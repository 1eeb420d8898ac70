/* What every GPU kernel of the layer does alike to its activations and biases. */
#pragma once

#include "kernels/moe/launches.h"
#include "kernels/ptx/math.cuh"

constexpr int CHUNK = 8;                              /* the 16-bit values in 16 bytes */
constexpr int SCALE_LANES = GEMM_SCALE_BLOCK / CHUNK; /* whose chunks share a scale */

/* A lane's chunk of the 128 values that share a scale. The whole warp makes them. */
template <typename T>
struct scaled_chunk {
    float values[CHUNK], largest = 0; /* magnitude of the 128 */

    __device__ __forceinline__ explicit scaled_chunk(uint4 chunk) {
        uint32_t pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
        for (int i = 0; i < CHUNK; i += 2) {
            float2 pair = unpack_pair<T>(pairs[i / 2]);
            values[i] = pair.x, values[i + 1] = pair.y;
            largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
        }
        largest = lanes_max<1, SCALE_LANES / 2>(largest);
    }

    __device__ __forceinline__ uint2 to_fp8(float factor) const {
        auto four = [&](const float *v) {
            return pack_fp8x4(v[0] * factor, v[1] * factor, v[2] * factor, v[3] * factor);
        };
        return {four(values), four(values + 4)};
    }
};

/* A bias is widened apart from its load, so that nothing waits for it until it is needed. */
__device__ __forceinline__ uint32_t load_bias(const moe_gemm_t &g, int expert, int row) {
    int64_t at = (int64_t)expert * g.n + row;
    return g.problem.bias_dtype == ATTND_FP32 ? ((const uint32_t *)g.bias)[at]
                                              : ((const uint16_t *)g.bias)[at];
}

__device__ __forceinline__ float widen_bias(const moe_gemm_t &g, uint32_t bits) {
    return g.problem.bias_dtype == ATTND_FP32   ? __uint_as_float(bits)
           : g.problem.bias_dtype == ATTND_FP16 ? unpack_pair<half>(bits).x
                                                : unpack_pair<bfloat16>(bits).x;
}

/* The row of w_gate_up that makes a column of the activations. */
__device__ __forceinline__ int gated_row(const moe_gemm_t &g, int column, int is_up) {
    return g.problem.gate_interleaved ? 2 * column + is_up : is_up * (g.n / 2) + column;
}

__device__ __forceinline__ float min_or_nan(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

__device__ __forceinline__ float activate(const attnd_moe_problem_t &p, float gate, float up) {
    gate = min_or_nan(gate, p.activation_limit);
    up = -min_or_nan(-min_or_nan(up, p.activation_limit), p.activation_limit);
    float sigmoid = fast_reciprocal(1 + fast_exp2(-LOG2_E * p.activation_alpha * gate));
    return gate * sigmoid * (up + p.activation_offset);
}
