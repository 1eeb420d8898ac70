/* The formats of experts' weights, and how a thread expands them into the A operand of mma.sync or
 * wgmma. A step is 128 bytes of the activations' rows, or four products along k.
 *
 * Of each step, the four threads that share a weight row take a quarter each. Product j takes two
 * pairs from each thread, `low` and `high`; moe_permuted_k says which values those are. Scales come
 * a span at a time, which is 256 values of k and at most eight bytes for each row. */
#pragma once

#include "kernels/moe/launches.h"
#include "kernels/ptx/copy.cuh"
#include "kernels/ptx/math.cuh"

constexpr int SPAN = 256, X_STEP_BYTES = 128, STEP_PRODUCTS = 4;

template <typename T>
struct plain_weights {
    using type = T;
    static constexpr attnd_weight_format_t FORMAT = ATTND_WEIGHTS_PLAIN;
    static constexpr int STEP = MOE_STEP, STEP_BYTES = 128;
    static constexpr bool EXPANDS = false;
};

/* Weights are multiplied by their scale in FP32, and rounded to T once. */
template <typename T>
struct fp8_weights {
    using type = T;
    static constexpr attnd_weight_format_t FORMAT = ATTND_WEIGHTS_FP8_BLOCK;
    static constexpr int STEP = MOE_STEP, STEP_BYTES = 64;
    static constexpr bool EXPANDS = true;

    float2 scales;
    float scale;
    uint32_t codes[4];

    __device__ __forceinline__ bool keep_scales(const moe_gemm_t &g, uint2 bytes) {
        scales = g.span_bytes == 4 ? unpack_pair<bfloat16>(bytes.x)
                                   : float2{__uint_as_float(bytes.x), __uint_as_float(bytes.y)};
        return false;
    }

    /* `step` counts from the span's first. */
    __device__ __forceinline__ void load(uint32_t address, uint32_t step) {
        uint4 four = load_shared_16(address);
        codes[0] = four.x, codes[1] = four.y, codes[2] = four.z, codes[3] = four.w;
        scale = step < 2 ? scales.x : scales.y;
    }

    __device__ __forceinline__ uint32_t expand(int product, bool high) const {
        float2 pair = unpack_pair<half>(widen_fp8x2<half>(codes[product], high));
        return pack_pair<T>(pair.x * scale, pair.y * scale);
    }

    __device__ __forceinline__ uint32_t finish(uint32_t pair, uint32_t) const {
        return pair;
    }
};

/* With FP8 activations, the tensor cores take the weights as they are. T is the output's type. */
template <typename T>
struct fp8_operands : fp8_weights<T> {
    static constexpr int STEP = GEMM_SCALE_BLOCK, STEP_BYTES = 128;
    static constexpr bool EXPANDS = false;
};

/* Every scaled code is exact in BF16, unless it overflows. */
template <typename T>
struct mxfp4_weights {
    using type = T;
    static constexpr attnd_weight_format_t FORMAT = ATTND_WEIGHTS_MXFP4;
    static constexpr int STEP = MOE_STEP, STEP_BYTES = 32;
    static constexpr bool EXPANDS = true;

    /* An exponent for each step of the span: of 2^126 times the scale, as far as BF16 holds that,
     * and of what is then left. */
    uint32_t exponents, excesses;
    uint32_t scale; /* a pair of BF16 */
    uint32_t codes[2];

    /* Tells whether any scale is above 2, so that `finish` has work. */
    __device__ __forceinline__ bool keep_scales(const moe_gemm_t &, uint2 bytes) {
        return keep_own_scales(__byte_perm(bytes.x, bytes.y, threadIdx.x & 2 ? 0x7531 : 0x6420));
    }

    __device__ __forceinline__ bool keep_own_scales(uint32_t own) {
        uint32_t above = own & 0x7F7F7F7F & (own >> 7 & 0x01010101) * 0x7F;
        exponents = own - above + 0x7E7E7E7E;
        excesses = above + 0x7F7F7F7F;
        return above != 0;
    }

    __device__ __forceinline__ void load(uint32_t address, uint32_t step) {
        take(load_shared_8(address), step);
    }

    __device__ __forceinline__ void take(uint2 two, uint32_t step) {
        codes[0] = two.x, codes[1] = two.y;
        scale = power_of_two(exponents, step);
    }

    /* One integer product copies a code's sign to bit 15 and its magnitude to bits 8-6, where they
     * make the BF16 number that is 2^126 times too small. */
    __device__ __forceinline__ uint32_t expand(int product, bool high) const {
        uint32_t word = codes[product / 2] >> product % 2 * 8;
        uint32_t copies = high ? (word & 0x00F000F0) * 0x104 : (word & 0x000F000F) * 0x1040;
        uint32_t pair = multiply_bf16x2(copies & 0x81C081C0, scale);
        return is_half<T> ? to_half(pair) : pair;
    }

    /* Scales this large are rare, and a second product for all would bound the kernel. */
    __device__ __forceinline__ uint32_t finish(uint32_t pair, uint32_t step) const {
        float2 values = unpack_pair<T>(pair);
        float excess = unpack_pair<bfloat16>(power_of_two(excesses, step)).y;
        return pack_pair<T>(values.x * excess, values.y * excess);
    }

  private:
    __device__ __forceinline__ static uint32_t power_of_two(uint32_t bytes, uint32_t which) {
        return __byte_perm(bytes, 0, 0x4040 + 0x0101 * which) << 7;
    }

    __device__ __forceinline__ static uint32_t to_half(uint32_t pair) {
        float2 values = unpack_pair<bfloat16>(pair);
        return pack_pair<half>(values.x, values.y);
    }

    __device__ __forceinline__ static uint32_t multiply_bf16x2(uint32_t a, uint32_t b) {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
        return a;
    }
};

template <typename Format>
__device__ __forceinline__ const char *scales_of_row(const moe_gemm_t &g, int expert, int row) {
    constexpr int SHARING_ROWS = Format::FORMAT == ATTND_WEIGHTS_MXFP4 ? 1 : GEMM_SCALE_BLOCK;
    return g.w_scales +
           ((int64_t)expert * g.scale_rows + max(row, 0) / SHARING_ROWS) * g.scale_row_bytes;
}

/* Returns call(Format()) for the format of a GEMM with 16-bit activations. */
template <typename Call>
attnd_status_t with_format(const attnd_moe_problem_t &problem, Call call) {
    auto with_type = [&](auto type) {
        using T = decltype(type);
        if (problem.weight_format == ATTND_WEIGHTS_MXFP4)
            return call(mxfp4_weights<T>());
        if (problem.weight_format == ATTND_WEIGHTS_FP8_BLOCK)
            return call(fp8_weights<T>());
        return call(plain_weights<T>());
    };
    return problem.dtype == ATTND_FP16 ? with_type(half()) : with_type(bfloat16());
}
