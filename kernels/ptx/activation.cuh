/* The approximations that activations and norms take, each in one instruction. */
#pragma once

#include "kernels/ptx/math.cuh"

__device__ __forceinline__ float fast_rsqrt(float x) {
    asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Errs by up to 5e-4 of the result. */
__device__ __forceinline__ float coarse_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Of both halves, to about a roundoff. */
template <typename T>
__device__ __forceinline__ uint32_t coarse_tanh(uint32_t pair) {
    if constexpr (is_half<T>) {
        asm("tanh.approx.f16x2 %0, %0;" : "+r"(pair));
    } else {
#if __CUDA_ARCH__ >= 900
        asm("tanh.approx.bf16x2 %0, %0;" : "+r"(pair));
#else
        float2 x = unpack_pair<T>(pair);
        pair = pack_pair<T>(coarse_tanh(x.x), coarse_tanh(x.y));
#endif
    }
    return pair;
}
