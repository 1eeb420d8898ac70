/* Conversions, fast transcendentals and reductions across lanes. T is half or bfloat16, and a pair
 * is one register with its first value in the low half. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <stdint.h>
#include <type_traits>

using bfloat16 = __nv_bfloat16;

template <typename T>
constexpr bool is_half = std::is_same_v<T, half>;

constexpr unsigned ALL_LANES = 0xFFFFFFFF;
constexpr float LOG2_E = 1.44269504f, LN_2 = 0.693147181f;

__device__ __forceinline__ int lane_id() {
    int lane;
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

/* ---- Pairs ---- */

/* Rounds to nearest even. */
template <typename T>
__device__ __forceinline__ uint32_t pack_pair(float first, float second) {
    uint32_t pair;
    if constexpr (is_half<T>)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

template <typename T>
__device__ __forceinline__ float2 unpack_pair(uint32_t pair) {
    if constexpr (is_half<T>)
        return __half22float2(reinterpret_cast<half2 &>(pair));
    else
        return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

template <typename T>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    using pair_t = std::conditional_t<is_half<T>, half2, __nv_bfloat162>;
    pair_t product = __hmul2(reinterpret_cast<pair_t &>(a), reinterpret_cast<pair_t &>(b));
    return reinterpret_cast<uint32_t &>(product);
}

/* ---- FP8 E4M3 ---- */

/* Rounds to nearest even and saturates. */
__device__ __forceinline__ uint32_t pack_fp8x4(float a, float b, float c, float d) {
    return __nv_cvt_float2_to_fp8x2({a, b}, __NV_SATFINITE, __NV_E4M3) |
           (uint32_t)__nv_cvt_float2_to_fp8x2({c, d}, __NV_SATFINITE, __NV_E4M3) << 16;
}

/* Moves two of a word's bytes into the fields of a pair of BF16, where each stands for its value
 * over FP8_GAIN. With a product that makes up for it, this is faster than converting, but NaN
 * becomes 480.
 */
constexpr float FP8_GAIN = 0x1p120f;
constexpr uint32_t FP8_GAIN_PAIR = 0x7B807B80;

__device__ __forceinline__ uint32_t fp8_in_bf16(uint32_t word, int first, int second) {
    uint32_t with_signs = 0x8080 | first * 0x11 | second * 0x1100;
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(with_signs));
    return word << 4 & 0x87F087F0;
}

/* Widens the first or the second two values of a word, exactly. The instruction reads either half
 * of a register, but only if no shift has selected it. */
template <typename T>
__device__ __forceinline__ uint32_t widen_fp8x2(uint32_t word, int which) {
    uint32_t pair;
#if __CUDA_ARCH__ >= 890
    uint16_t first, second;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(first), "=h"(second) : "r"(word));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(which ? second : first));
#else
    /* Moved into a half's fields, the bits stand for value / 256. Only a NaN carries out of the
     * addition, and the carry completes the exponent. */
    uint32_t spread = __byte_perm(word, 0, which ? 0x3424 : 0x1404);
    uint32_t magnitude = spread >> 1 & 0x3F803F80;
    pair = (spread & 0x80008000) | magnitude | ((magnitude + 0x00800080) & 0x40004000);
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5C005C00));
#endif
    if constexpr (is_half<T>) {
        return pair;
    } else {
        float2 values = unpack_pair<half>(pair);
        return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
    }
}

template <typename T>
__device__ __forceinline__ uint4 widen_fp8x8(uint32_t first, uint32_t second) {
    return {widen_fp8x2<T>(first, 0), widen_fp8x2<T>(first, 1), widen_fp8x2<T>(second, 0),
            widen_fp8x2<T>(second, 1)};
}

/* max(x, 0), but a NaN stays one. */
__device__ __forceinline__ float relu(float x) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
}

/* ---- Transcendentals, flushing subnormals to zero ---- */

__device__ __forceinline__ float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ float fast_log2(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* Within about 3e-7, and within 3e-5 of itself near 0, where a large soft cap puts every score. The
 * tanh.approx instruction errs by 5e-4, which a cap of 50 would turn into 2.5% of a probability. */
__device__ __forceinline__ float fast_tanh(float x) {
    float far = fmaf(-2, fast_reciprocal(1 + fast_exp2(2 * LOG2_E * x)), 1);
    return fabsf(x) < 0.01f ? x : far;
}

/* ---- Reductions. The whole warp calls, and every lane gets its group's result. ---- */

/* Over the lanes that differ only in bits FIRST to LAST of their number, given as powers of two. */
template <int FIRST, int LAST>
__device__ __forceinline__ float lanes_max(float x) {
#pragma unroll
    for (int bit = FIRST; bit <= LAST; bit *= 2)
        x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, bit));
    return x;
}

template <int FIRST, int LAST>
__device__ __forceinline__ float lanes_sum(float x) {
#pragma unroll
    for (int bit = FIRST; bit <= LAST; bit *= 2)
        x += __shfl_xor_sync(ALL_LANES, x, bit);
    return x;
}

/* A quad is the four lanes that share a row of an accumulator. */
__device__ __forceinline__ float quad_max(float x) {
    return lanes_max<1, 2>(x);
}

__device__ __forceinline__ float quad_sum(float x) {
    return lanes_sum<1, 2>(x);
}

/* The sum over this lane and those before it. */
__device__ __forceinline__ uint32_t warp_inclusive_sum(uint32_t x) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        uint32_t before = __shfl_up_sync(ALL_LANES, x, distance);
        x += lane_id() >= distance ? before : 0;
    }
    return x;
}
