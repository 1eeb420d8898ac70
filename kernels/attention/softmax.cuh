/* The online softmax, on accumulator fragments of mma.sync or wgmma.
 *
 * Both give each warp 16 rows. Of a fragment's floats, number i lies in row lane / 4 + 8 (i / 2 %
 * 2) and column 8 (i / 4) + 2 (lane % 4) + i % 2, so a thread has two rows, which it shares with
 * its quad. Each step through the keys is
 *
 *     cap_scores, mask_scores_from, mask_scores_before    where needed
 *     softmax.raise_max, softmax.exponentiate
 *     scale_rows(output, factors)                         if raise_max said so
 *     pack_fragment                                       the A operand of P V */
#pragma once

#include "kernels/ptx/math.cuh"

#include <float.h>
#include <math.h>

__device__ constexpr int fragment_row(int i) {
    return i / 2 % 2;
}

/* Less the lane's own 2 (lane % 4). */
__device__ constexpr int fragment_column(int i) {
    return i / 4 * 8 + i % 2;
}

/* scores = tanh(factor scores). The cap itself then goes into the softmax's scale. */
template <int N>
__device__ __forceinline__ void cap_scores(float (&scores)[N], float factor) {
#pragma unroll
    for (int i = 0; i < N; i++)
        scores[i] = fast_tanh(scores[i] * factor);
}

/* Hides each row's columns from `ends[row]` on. Selecting, not adding, hides a NaN too. */
template <int N>
__device__ __forceinline__ void mask_scores_from(float (&scores)[N], const int (&ends)[2]) {
    int own = lane_id() % 4 * 2, limits[2] = {ends[0] - own, ends[1] - own};
#pragma unroll
    for (int i = 0; i < N; i++)
        scores[i] = fragment_column(i) < limits[fragment_row(i)] ? scores[i] : -INFINITY;
}

template <int N>
__device__ __forceinline__ void mask_scores_before(float (&scores)[N], const int (&begins)[2]) {
    int own = lane_id() % 4 * 2, limits[2] = {begins[0] - own, begins[1] - own};
#pragma unroll
    for (int i = 0; i < N; i++)
        scores[i] = fragment_column(i) >= limits[fragment_row(i)] ? scores[i] : -INFINITY;
}

/* Both masks at once, for long rows: it turns each row's range into a bit for each of the thread's
 * columns, which the GPU loads into predicates seven at a time. */
template <int N>
__device__ __forceinline__ void mask_scores_outside(float (&scores)[N], const int (&begins)[2],
                                                    const int (&ends)[2]) {
    constexpr int WORD_COLUMNS = 128;
    auto bits_before = [](int column) {
        int own = max(column - lane_id() % 4 * 2, 0);
        return __funnelshift_lc(~0u, 0, own / 8 * 2 + min(own % 8, 2));
    };
#pragma unroll
    for (int first = 0; first < 2 * N; first += WORD_COLUMNS) {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            uint32_t seen = bits_before(ends[row] - first) & ~bits_before(begins[row] - first);
#pragma unroll
            for (int bit = 0; bit < 32; bit++) {
                int i = first / 2 + bit / 2 * 4 + row * 2 + bit % 2;
                if (i < N)
                    scores[i] = seen & 1u << bit ? scores[i] : -INFINITY;
            }
        }
    }
}

template <int N>
__device__ __forceinline__ void scale_rows(float (&values)[N], const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < N; i++)
        values[i] *= factors[fragment_row(i)];
}

/* pairs[4 j .. 4 j + 4) becomes the A operand for columns 16 j to 16 j + 15. */
template <typename T, int N>
__device__ __forceinline__ void pack_fragment(uint32_t (&pairs)[N / 2], const float (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N / 2; i++)
        pairs[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
}

/* The greatest of this thread's scores in each row. */
template <int N>
__device__ __forceinline__ void find_tops(float (&tops)[2], const float (&scores)[N]) {
    float chains[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < N; i++)
        chains[i % 4] = fmaxf(chains[i % 4], scores[i]);
    tops[0] = fmaxf(chains[0], chains[1]);
    tops[1] = fmaxf(chains[2], chains[3]);
}

/* online_softmax::finish, given a row's maximum and its whole sum. */
__device__ __forceinline__ void finish_row(float max, float sum, float sink, float &factor,
                                           float &lse) {
    float top = fmaxf(max, sink * LOG2_E), shrink = fast_exp2(max - top);
    float total = fmaf(sum, shrink, fast_exp2(sink * LOG2_E - top));
    factor = total == 0 ? 0 : shrink * fast_reciprocal(total);
    lse = (top + fast_log2(total)) * LN_2;
}

/* A thread's two rows. `scale` turns a score into a power of two: it is sm_scale log2(e). */
struct online_softmax {
    /* A row keeps its old maximum until that lags by this many powers of two, so that most steps
     * need not rescale the output. Weights then reach 256, which half still holds. */
    static constexpr float MAX_LAG = 8;

    float max[2] = {-FLT_MAX, -FLT_MAX}; /* scaled; finite, so that an empty row makes no NaN */
    float sum[2] = {0, 0};               /* of this thread's columns */

    /* Whole warp. What raise_max would return, without its shuffles. */
    template <int N>
    __device__ __forceinline__ bool lags(const float (&scores)[N], float scale) const {
        float tops[2];
        find_tops(tops, scores);
        return __any_sync(ALL_LANES, (tops[0] * scale > max[0] + MAX_LAG) |
                                         (tops[1] * scale > max[1] + MAX_LAG));
    }

    /* Whole warp. If it returns true, the output so far must be multiplied by `factors`. A row's
     * bits never depend on the other rows. */
    template <int N>
    __device__ __forceinline__ bool raise_max(const float (&scores)[N], float scale,
                                              float (&factors)[2]) {
        float tops[2];
        find_tops(tops, scores);
        bool raised = false;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            float top = quad_max(tops[row]) * scale;
            bool raises = top > max[row] + MAX_LAG;
            top = raises ? top : max[row];
            factors[row] = fast_exp2(max[row] - top);
            sum[row] *= factors[row];
            max[row] = top;
            raised |= raises;
        }
        return __any_sync(ALL_LANES, raised);
    }

    /* Turns scores into weights, and adds them to the sums. */
    template <int N>
    __device__ __forceinline__ void exponentiate(float (&scores)[N], float scale) {
#pragma unroll
        for (int i = 0; i < N; i++) {
            scores[i] = fast_exp2(fmaf(scores[i], scale, -max[fragment_row(i)]));
            sum[fragment_row(i)] += scores[i];
        }
    }

    /* The same for the scores from First up to End, packed as by pack_fragment. It leaves the
     * scores and the sums as they are: `added` is what the sums would gain from score 0 on. So a
     * step can try the old maximum first, and call raise_max only if the weights turn out large. */
    template <typename T, int First, int End, int N>
    __device__ __forceinline__ void try_weights(uint32_t (&weights)[N / 2], float (&added)[2],
                                                const float (&scores)[N], float scale) const {
#pragma unroll
        for (int i = First; i < End; i += 2) {
            int row = fragment_row(i);
            float first = fast_exp2(fmaf(scores[i], scale, -max[row]));
            float second = fast_exp2(fmaf(scores[i + 1], scale, -max[row]));
            weights[i / 2] = pack_pair<T>(first, second);
            added[row] = i < 4 ? first + second : added[row] + (first + second);
        }
    }

    /* Whole warp. Gives what to multiply a row of the output by, and its natural lse. `sink` is
     * -infinity for none. */
    __device__ __forceinline__ void finish(int row, float sink, float &factor, float &lse) const {
        finish_row(max[row], quad_sum(sum[row]), sink, factor, lse);
    }
};
