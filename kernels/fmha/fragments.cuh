/* Dropout and the gradient of the softmax on accumulator fragments, for mma.sync and wgmma alike.
 * kernels/tile/fragment.cuh describes a fragment.
 *
 * With Z the mask (0 or 1), r the rate of keeping and delta = r rowsum(dO O), the kernels compute
 * P Z and dS = P (Z dP - delta), and leave the factors 1 / r and sm_scale to their results. */
#pragma once

#include "kernels/fmha/dropout.h"
#include "kernels/tile/softmax.cuh"

/* Gives `first` or 0, and `second` or 0, as the two draws are kept or dropped. */
__device__ __forceinline__ float2 keep_or_zero(float first, float second, uint32_t draws,
                                               uint32_t thresholds) {
    asm("{ .reg .pred p, q; setp.ge.f16x2 p|q, %2, %3;\n"
        "selp.f32 %0, %0, 0f00000000, p; selp.f32 %1, %1, 0f00000000, q; }"
        : "+f"(first), "+f"(second)
        : "r"(draws), "r"(thresholds));
    return {first, second};
}

/* 0xFFFF in each half whose draw is kept. */
__device__ __forceinline__ uint32_t keep_bits(uint32_t draws, uint32_t thresholds) {
    uint32_t bits;
    asm("set.ge.u32.f16x2 %0, %1, %2;" : "=r"(bits) : "r"(draws), "r"(thresholds));
    return bits;
}

/* ---- Probabilities from lse ----
 *
 * P is 2^(scale score - lse). A large lse is rounded so coarsely that this could overflow or vanish
 * for the very key that makes up the lse. So it is lowered by more than it can have been rounded,
 * and P is then held to at most 1. */

__device__ __forceinline__ bool is_large_lse(float log2_lse) {
    return fabsf(log2_lse) > 0x1p12f && fabsf(log2_lse) < INFINITY;
}

__device__ __forceinline__ float lse_in_base_2(float lse) {
    lse *= LOG2_E;
    return is_large_lse(lse) ? fmaf(fabsf(lse), -0x1p-20f, lse) : lse;
}

/* Of what lse_in_base_2 gave. It may be true needlessly. */
__device__ __forceinline__ bool was_lowered(float log2_lse) {
    return is_large_lse(2 * log2_lse);
}

template <int N>
__device__ __forceinline__ void limit_to_one(float (&p)[N]) {
#pragma unroll
    for (float &value : p)
        value = value > 1 ? 1 : value;
}

/* Turns the scores of two queries into P. */
template <int N>
__device__ __forceinline__ void recompute_rows(float (&scores)[N], float log2_scale,
                                               const float (&log2_lse)[2]) {
#pragma unroll
    for (int i = 0; i < N; i++)
        scores[i] = fast_exp2(fmaf(scores[i], log2_scale, -log2_lse[fragment_row(i)]));
    if (__any_sync(ALL_LANES, was_lowered(log2_lse[0]) | was_lowered(log2_lse[1])))
        limit_to_one(scores);
}

/* ---- Fragments whose rows are queries ---- */

/* The dropout keys of COLUMNS columns in shared memory, in the order in which lanes read them. */
template <int COLUMNS>
struct alignas(16) column_keys {
    static_assert(COLUMNS % 32 == 0);
    uint32_t keys[COLUMNS / 2];

    __device__ __forceinline__ void set(int pair, uint64_t stream, int first_column) {
        keys[pair / 16 * 16 + pair % 4 * 4 + pair / 4 % 4] =
            dropout_column_key(stream, first_column + 2 * pair);
    }

    /* The draws for floats 2 i and 2 i + 1 of this lane's fragment. */
    __device__ __forceinline__ uint32_t draws(int i, const uint32_t (&row_keys)[2]) const {
        uint4 four = ((const uint4 *)keys)[i / 8 * 4 + threadIdx.x % 4];
        uint32_t own[4] = {four.x, four.y, four.z, four.w};
        return dropout_draws(row_keys[i % 2], own[i / 2 % 4]);
    }
};

template <int N>
__device__ __forceinline__ void drop_pairs(uint32_t (&pairs)[N], const uint32_t (&row_keys)[2],
                                           const column_keys<4 * N> &keys, uint32_t thresholds) {
#pragma unroll
    for (int i = 0; i < N; i++)
        pairs[i] &= keep_bits(keys.draws(i, row_keys), thresholds);
}

/* The end of the keys that each of a lane's two queries sees, counted from `first_key`. */
__device__ __forceinline__ void find_ends(int (&ends)[2], int query, int length, bool causal,
                                          int first_key) {
#pragma unroll
    for (int row = 0; row < 2; row++)
        ends[row] = (causal ? min(length, query + 8 * row + 1) : length) - first_key;
}

/* ---- Fragments whose rows are keys ----
 *
 * Row r of a warp stands for its key 2 (r % 8) + r / 8, so that a lane's two rows are the two keys
 * that share a product. */

__device__ __forceinline__ int key_of_row(uint32_t row) {
    return row % 8 * 2 + row / 8;
}

/* What the backward pass needs to know about COLUMNS queries, in shared memory, in the order in
 * which lanes read it. */
template <int COLUMNS>
struct alignas(16) query_stats {
    float log2_lse[COLUMNS]; /* infinite past the sequence's end, which makes P zero */
    float delta[COLUMNS];
    uint32_t key[COLUMNS];
    alignas(2) bool lowered[2]; /* any lse of the first 32 queries, and of the others */

    /* Whole warps, with a query in each lane. */
    __device__ __forceinline__ void set(int query, float own_log2_lse, float own_delta,
                                        uint32_t own_key) {
        log2_lse[slot(query)] = own_log2_lse;
        delta[slot(query)] = own_delta;
        key[slot(query)] = own_key;
        lowered[query / 32] = __any_sync(ALL_LANES, was_lowered(own_log2_lse));
    }

    __device__ __forceinline__ bool has_lowered() const {
        return COLUMNS > 32 ? *(const uint16_t *)lowered : lowered[0];
    }

    static __device__ __forceinline__ int slot(int query) {
        return query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2;
    }

    /* The entry for float i of this lane's fragment. */
    template <typename V>
    static __device__ __forceinline__ V read(const V (&values)[COLUMNS], int i) {
        struct alignas(16) four {
            V values[4];
        } own = ((const four *)values)[i / 8 * 4 + threadIdx.x % 4];
        return own.values[i / 4 % 2 * 2 + i % 2];
    }
};

/* Turns scores into P. */
template <int N, int COLUMNS>
__device__ __forceinline__ void recompute_probabilities(float (&scores)[N], float log2_scale,
                                                        const query_stats<COLUMNS> &stats,
                                                        int first = 0) {
#pragma unroll
    for (int i = 0; i < N; i++)
        scores[i] = fast_exp2(fmaf(scores[i], log2_scale, -stats.read(stats.log2_lse, first + i)));
}

/* Clears each row's columns before `begins[row]`. */
template <int N>
__device__ __forceinline__ void zero_before(float (&p)[N], const int (&begins)[2]) {
    int own = lane_id() % 4 * 2, limits[2] = {begins[0] - own, begins[1] - own};
#pragma unroll
    for (int i = 0; i < N; i++)
        p[i] = fragment_column(i) >= limits[fragment_row(i)] ? p[i] : 0;
}

/* Turns P and dP into P Z and dS, packed as A operands. `key` is that of the lane's two rows. */
template <typename T, bool DROPS, int N, int COLUMNS>
__device__ __forceinline__ void
differentiate(uint32_t (&kept_pairs)[N / 2], uint32_t (&d_s_pairs)[N / 2], const float (&p)[N],
              const float (&d_p)[N], const query_stats<COLUMNS> &stats, uint32_t key,
              uint32_t thresholds, int first = 0) {
    float kept[N], d_s[N];
#pragma unroll
    for (int column = 0; column < N / 2; column++) {
        int upper = column / 2 * 4 + column % 2, lower = upper + 2;
        float delta = stats.read(stats.delta, first + upper);
        if constexpr (DROPS) {
            uint32_t draws = dropout_draws(stats.read(stats.key, first + upper), key);
            float2 both = keep_or_zero(p[upper], p[lower], draws, thresholds);
            kept[upper] = both.x;
            kept[lower] = both.y;
        }
#pragma unroll
        for (int i = upper; i <= lower; i += 2) {
            kept[i] = DROPS ? kept[i] : p[i];
            d_s[i] = DROPS ? fmaf(kept[i], d_p[i], -p[i] * delta) : p[i] * (d_p[i] - delta);
        }
    }
    pack_fragment<T>(kept_pairs, kept);
    pack_fragment<T>(d_s_pairs, d_s);
}

/* The sum of the products of eight values with eight others. */
template <typename T>
__device__ __forceinline__ float dot_chunks(uint4 a, uint4 b) {
    uint32_t left[4] = {a.x, a.y, a.z, a.w}, right[4] = {b.x, b.y, b.z, b.w};
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float2 x = unpack_pair<T>(left[i]), y = unpack_pair<T>(right[i]);
        sum = fmaf(x.x, y.x, fmaf(x.y, y.y, sum));
    }
    return sum;
}
