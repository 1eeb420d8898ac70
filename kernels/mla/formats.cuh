/* The formats of MLA's keys, and widening their FP8 values. */
#pragma once

#include "kernels/mla/mla.h"
#include "kernels/ptx/math.cuh"

/* Values of the queries' type; FP8 with one scale for the pool; and rows of 656 and 584 bytes. */
enum class key_format { plain, fp8, scaled, mixed };

static inline key_format key_format_of(const attnd_mla_problem_t &problem) {
    return problem.row_bytes == MLA_SCALED_ROW  ? key_format::scaled
           : problem.row_bytes == MLA_MIXED_ROW ? key_format::mixed
           : problem.kv_dtype == ATTND_FP8_E4M3 ? key_format::fp8
                                                : key_format::plain;
}

constexpr __host__ __device__ bool has_scales(key_format format) {
    return format == key_format::scaled || format == key_format::mixed;
}

/* Calls choose(T{}, format) with the problem's type, and its format as an integral_constant. */
template <typename Choose>
auto choose_by_format(const attnd_mla_problem_t &problem, Choose choose) {
    using enum_t = key_format;
    auto plain = std::integral_constant<enum_t, enum_t::plain>{};
    auto fp8 = std::integral_constant<enum_t, enum_t::fp8>{};
    bool fp16 = problem.dtype == ATTND_FP16;
    switch (key_format_of(problem)) {
    case enum_t::scaled:
        return choose(bfloat16{}, std::integral_constant<enum_t, enum_t::scaled>{});
    case enum_t::mixed:
        return choose(bfloat16{}, std::integral_constant<enum_t, enum_t::mixed>{});
    case enum_t::fp8:
        return fp16 ? choose(half{}, fp8) : choose(bfloat16{}, fp8);
    default:
        return fp16 ? choose(half{}, plain) : choose(bfloat16{}, plain);
    }
}

/* The scale that `word`, from among a row's scales, holds. Of four exponents, it is number `i`. */
template <key_format F>
__device__ __forceinline__ float scale_in(uint32_t word, uint32_t i) {
    return __uint_as_float(F == key_format::mixed ? __byte_perm(word, 0, 0x4440 + i) << 23 : word);
}

/* Widens FP8 values that share a scale. That is kept as the sum of two BF16, so a product is
 * rounded once, and unless it is large, it includes FP8_GAIN. */
template <typename T, key_format F>
struct key_widener {
    uint32_t parts = 0;
    bool is_large = false;

    key_widener() = default;

    /* `large` may be true for any scale, and must be for one that needs_two_steps. */
    __device__ __forceinline__ key_widener(float scale, bool large) : is_large(large) {
        scale *= large ? 1 : FP8_GAIN;
        float high = unpack_pair<bfloat16>(pack_pair<bfloat16>(scale, 0)).x;
        parts = pack_pair<bfloat16>(high, scale - high);
    }

    static __device__ __forceinline__ bool needs_two_steps(float scale) {
        return fabsf(scale) * FP8_GAIN > 0x1p127f;
    }

    /* Four values of each word become two pairs. */
    template <int N>
    __device__ __forceinline__ void operator()(uint32_t *pairs, const uint32_t (&words)[N]) const {
        if constexpr (!has_scales(F)) {
#pragma unroll
            for (int i = 0; i < 2 * N; i++)
                pairs[i] = widen_fp8x2<T>(words[i / 2], i % 2);
        } else {
#pragma unroll
            for (int i = 0; i < 2 * N; i++)
                pairs[i] = fp8_in_bf16(words[i / 2], i % 2 * 2, i % 2 * 2 + 1);
            if (is_large) {
#pragma unroll
                for (int i = 0; i < 2 * N; i++)
                    pairs[i] = multiply_pairs<T>(pairs[i], FP8_GAIN_PAIR);
            }
            auto both = reinterpret_cast<const __nv_bfloat162 &>(parts);
#pragma unroll
            for (int i = 0; i < 2 * N; i++) {
                auto &pair = reinterpret_cast<__nv_bfloat162 &>(pairs[i]);
                pair = F == key_format::mixed ? __hmul2(pair, __low2bfloat162(both))
                                              : __hfma2(pair, __low2bfloat162(both),
                                                        __hmul2(pair, __high2bfloat162(both)));
            }
        }
    }

    __device__ __forceinline__ uint4 operator()(uint32_t first, uint32_t second) const {
        uint32_t pairs[4];
        (*this)(pairs, {first, second});
        return {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
};
