/* The online softmax of MLA's GPU kernels, on the accumulator layout that mma.sync and wgmma share:
 * a thread's value i lies in its row i / 2 % 2 and in column 8 (i / 4) + 2 (lane % 4) + i % 2. */
#pragma once

#include "kernels/mla/work.cuh"

/* Online softmax of one row, whose scores lie in the four lanes of a quad. */
struct softmax_row {
    /* The reference trails the row's maximum by up to this many powers of two, so that O is seldom
     * rescaled. Weights then reach 256, which FP16 holds. */
    static constexpr float SLACK = 8;

    float reference = -FLT_MAX;
    float sum = 0; /* this lane's share */

    /* Takes a tile's greatest scaled score, and returns the factor for what came before. */
    __device__ float advance(float greatest) {
        float next = greatest > reference + SLACK ? greatest : reference;
        float factor = fast_exp2(reference - next);
        reference = next;
        sum *= factor;
        return factor;
    }

    __device__ float weigh(float score, float scale) {
        float weight = fast_exp2(fmaf(score, scale, -reference));
        sum += weight;
        return weight;
    }

    /* Returns the factor that normalises O, and leaves the row's log2_sum in `reference`. Whole
     * warp. */
    __device__ float finish() {
        float total = quad_sum(sum);
        reference += fast_log2(total);
        return total == 0 ? 0 : fast_reciprocal(total);
    }
};

/* `s` holds the item's rows r and r + 8, against the keys from `key` on. */
template <int N>
__device__ __forceinline__ void mask_scores(const mla_params &p, const mla_item_t &item, int r,
                                            int key, float (&s)[N]) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
        int visible = max(p.visible_end(item, r + 8 * h), 0) - key - threadIdx.x % 4 * 2;
#pragma unroll
        for (int i = 0; i < N / 2; i++)
            if (i / 2 * 8 + i % 2 >= visible)
                s[i / 2 * 4 + 2 * h + i % 2] = -INFINITY;
    }
}

/* Turns scores into weights, and gives the factors for the earlier tiles' O. */
template <int N>
__device__ __forceinline__ void update_softmax(float scale, softmax_row (&rows)[2], float (&s)[N],
                                               float (&factors)[2]) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
        float greatest = fmaxf(s[2 * h], s[2 * h + 1]);
#pragma unroll
        for (int i = 4 + 2 * h; i < N; i += 4)
            greatest = fmaxf(greatest, fmaxf(s[i], s[i + 1]));
        factors[h] = rows[h].advance(quad_max(greatest) * scale);
    }
#pragma unroll
    for (int i = 0; i < N; i++)
        s[i] = rows[i / 2 % 2].weigh(s[i], scale);
}

/* Whole warp. */
template <int N>
__device__ __forceinline__ void rescale_output(const float (&factors)[2], float (&o)[N]) {
    if (__any_sync(ALL_LANES, factors[0] != 1 || factors[1] != 1)) {
#pragma unroll
        for (int i = 0; i < N; i++)
            o[i] *= factors[i / 2 % 2];
    }
}

/* Rounds 16 columns of an accumulator to an A operand, which is also what stmatrix takes. */
template <typename T>
__device__ __forceinline__ void pack_fragment(uint32_t (&pairs)[4], const float *values) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        pairs[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
}
