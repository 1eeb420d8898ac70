/* The online softmax, on the fragments of fragment.cuh. Each step through the keys is
 *
 *     cap_scores, mask_scores_from, mask_scores_before    where needed
 *     softmax.update(scores, output, scale)               scores become weights
 *     pack_fragment                                       the A operand of P V
 *
 * A kernel that is short of issue slots calls update's three parts itself, and skips raise_max
 * unless lags, may_lag or are_large say that the weights could overflow. */
#pragma once

#include "kernels/tile/fragment.cuh"
#include <attnd/attention.h>

#include <float.h>
#include <math.h>

/* Turns q . k into a power of two: cap_scores(before_cap) if capped, then times `to_base_2`. */
struct score_scales {
    float before_cap, to_base_2;

    score_scales(const attnd_attention_t &attention, float k_scale) {
        float scale = attention.sm_scale * k_scale, cap = attention.logits_soft_cap;
        before_cap = cap ? fminf(fmaxf(scale / cap, FLT_MIN), FLT_MAX) : 0;
        to_base_2 = (cap ? cap : scale) * LOG2_E;
    }

    __device__ __forceinline__ bool capped() const {
        return before_cap != 0;
    }
};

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

/* The greatest of this thread's scores in each row. */
template <int N>
__device__ __forceinline__ void find_tops(float (&tops)[2], const float (&scores)[N]) {
    float maxima[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < N; i++)
        maxima[i % 4] = fmaxf(maxima[i % 4], scores[i]);
    tops[0] = fmaxf(maxima[0], maxima[1]);
    tops[1] = fmaxf(maxima[2], maxima[3]);
}

/* ---- Huge scores ----
 *
 * A weight is 2^fma(score, scale, -max), where max is a rounded product. Beyond HUGE_SCORE the
 * error of that rounding would overflow a weight, or flush it. There a row takes the next power of
 * two for its scale, which makes the product exact. Neighbouring floats are then so far apart that
 * the sharper softmax changes nothing that their own rounding does not. */

constexpr float HUGE_SCORE = 0x1p26f;

__device__ __forceinline__ float next_power_of_two(float x) {
    return __int_as_float((__float_as_int(x) + 0x7FFFFF) & 0x7F800000);
}

/* The scales of a thread's two rows. A plain float does for kernels that meet no huge scores. */
struct row_scales {
    float of[2];
};

/* The scale of a row whose scaled maximum is `max`. */
__device__ __forceinline__ float scale_at(const row_scales &scales, int row, float max) {
    return fabsf(max) > HUGE_SCORE ? next_power_of_two(scales.of[row]) : scales.of[row];
}

__device__ __forceinline__ float scale_at(float scale, int, float) {
    return scale;
}

/* A row's score as its maximum would hold it. */
template <typename Scale>
__device__ __forceinline__ float scaled_score(const Scale &scale, int row, float score) {
    return score * scale_at(scale, row, score * scale_at(scale, row, 0));
}

/* Undoes the sharper scale in a maximum, before finish_row. `scale` may be off by a power of two.
 */
__device__ __forceinline__ float true_max(float max, float scale) {
    return fabsf(max) > HUGE_SCORE ? max * __fdividef(scale, next_power_of_two(scale)) : max;
}

/* ---- The softmax ---- */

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
    template <int N, typename Scale>
    __device__ __forceinline__ bool lags(const float (&scores)[N], const Scale &scale,
                                         float lag = MAX_LAG) const {
        float tops[2];
        find_tops(tops, scores);
        return __any_sync(ALL_LANES, (tops[0] * scale_at(scale, 0, max[0]) > max[0] + lag) |
                                         (tops[1] * scale_at(scale, 1, max[1]) > max[1] + lag));
    }

    /* Whole warp. True wherever `lags` is, at half the cost: as integers, three floats compare in
     * one instruction, and correctly against a positive limit. */
    template <int N>
    __device__ __forceinline__ bool may_lag(const float (&scores)[N], float inverse_scale) const {
        bool may = false;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            int top = 0;
#pragma unroll
            for (int i = 2 * row; i < N; i += 4)
                top = __vimax3_s32(top, __float_as_int(scores[i]), __float_as_int(scores[i + 1]));
            may |= top > __float_as_int((max[row] + MAX_LAG) * inverse_scale);
        }
        return __any_sync(ALL_LANES, may);
    }

    /* Whole warp. If it returns true, the output so far must be multiplied by `factors`. A row's
     * bits never depend on the other rows. Only the rows that `may` are raised. */
    template <int N, typename Scale>
    __device__ __forceinline__ bool
    raise_max(const float (&scores)[N], const Scale &scale, float (&factors)[2],
              const bool (&may)[2] = {true, true}, float lag = MAX_LAG) {
        float tops[2];
        find_tops(tops, scores);
        bool raised = false;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            float top = scaled_score(scale, row, quad_max(tops[row]));
            bool raises = may[row] && top > max[row] + lag;
            top = raises ? top : max[row];
            factors[row] = fast_exp2(max[row] - top);
            sum[row] *= factors[row];
            max[row] = top;
            raised |= raises;
        }
        return __any_sync(ALL_LANES, raised);
    }

    template <typename Scale>
    __device__ __forceinline__ float weight(float score, int row, const Scale &scale) const {
        return fast_exp2(fmaf(score, scale_at(scale, row, max[row]), -max[row]));
    }

    /* Turns scores into weights, and adds them to the sums. */
    template <int N, typename Scale>
    __device__ __forceinline__ void exponentiate(float (&scores)[N], const Scale &scale) {
#pragma unroll
        for (int i = 0; i < N; i++) {
            scores[i] = weight(scores[i], fragment_row(i), scale);
            sum[fragment_row(i)] += scores[i];
        }
    }

    /* Whole warp. One step: turns scores into weights, and rescales the output to match. */
    template <int N, int OUTPUT, typename Scale>
    __device__ __forceinline__ void update(float (&scores)[N], float (&output)[OUTPUT],
                                           const Scale &scale) {
        float factors[2];
        if (raise_max(scores, scale, factors))
            scale_rows(output, factors);
        exponentiate(scores, scale);
    }

    /* Exponentiates the scores from First up to End, packed as by pack_fragment. It leaves the
     * scores and the sums as they are: `added` is what the sums would gain from score 0 on. So a
     * step can try the old maximum first, and call raise_max only if the weights turn out large. */
    template <typename T, int First, int End, int N, typename Scale>
    __device__ __forceinline__ void try_weights(uint32_t (&weights)[N / 2], float (&added)[2],
                                                const float (&scores)[N],
                                                const Scale &scale) const {
#pragma unroll
        for (int i = First; i < End; i += 2) {
            int row = fragment_row(i);
            float first = weight(scores[i], row, scale);
            float second = weight(scores[i + 1], row, scale);
            weights[i / 2] = pack_pair<T>(first, second);
            added[row] = i < 4 ? first + second : added[row] + (first + second);
        }
    }

    /* Of the sums that try_weights gives. Up to the second, the weights are still exact in T. */
    template <typename T>
    static constexpr float LARGE_WEIGHTS = is_half<T> ? 0x1p10f : 0x1p64f;
    template <typename T>
    static constexpr float OVERFLOWN_WEIGHTS = is_half<T> ? 0x1p15f : 0x1p100f;

    /* Whole warp. Whether the weights that try_weights gave need lower_weights. */
    template <typename T>
    static __device__ __forceinline__ bool are_large(const float (&added)[2]) {
        return __any_sync(ALL_LANES, fmaxf(added[0], added[1]) > LARGE_WEIGHTS<T>);
    }

    /* Whole warp. Raises the maximum of each row whose weights are large; the output so far must
     * then be multiplied by `factors`. Weights that are still exact are only scaled by a power of
     * two, so scores that rise steadily cost little. The others are computed again. */
    template <typename T, int N, typename Scale>
    __device__ __forceinline__ void lower_weights(uint32_t (&weights)[N / 2], float (&added)[2],
                                                  const float (&scores)[N], const Scale &scale,
                                                  float (&factors)[2]) {
        constexpr float MOST_SHIFTED = 0x1p12f; /* a larger maximum would round what is added */
        int shifts[2];
        bool again[2];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            float top = quad_max(added[row]);
            bool large = top > LARGE_WEIGHTS<T>;
            again[row] = large && (top > OVERFLOWN_WEIGHTS<T> || fabsf(max[row]) > MOST_SHIFTED);
            shifts[row] = large && !again[row] ? (__float_as_int(top) >> 23) - 127 : 0;
            factors[row] = 1;
        }
        if (__any_sync(ALL_LANES, again[0] | again[1])) {
            raise_max(scores, scale, factors, again);
            try_weights<T, 0, N>(weights, added, scores, scale);
        }
#pragma unroll
        for (int row = 0; row < 2; row++) {
            float factor = __int_as_float((127 - shifts[row]) << 23);
            max[row] += (float)shifts[row];
            sum[row] *= factor, added[row] *= factor, factors[row] *= factor;
            uint32_t both = pack_pair<T>(factor, factor);
#pragma unroll
            for (int i = row; i < N / 2; i += 2)
                weights[i] = multiply_pairs<T>(weights[i], both);
        }
    }

    /* Whole warp. Gives what to multiply a row of the output by, and its natural lse. `sink` is
     * -infinity for none. */
    __device__ __forceinline__ void finish(int row, float sink, float &factor, float &lse) const {
        finish_row(max[row], quad_sum(sum[row]), sink, factor, lse);
    }
};
