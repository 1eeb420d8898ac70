/* Merging the results of attention over several splits of the keys.
 *
 * A partial result is a row's values, not yet divided by their `sum`, both relative to 2^top.
 * Splits always merge in their own order, so a result is the same from run to run. finish_row then
 * gives the factor and lse, and is where a sink joins in. */
#pragma once

#include "kernels/tile/softmax.cuh"

/* One thread's N columns of a partial result. It starts as that of no keys. */
template <int N>
struct partial {
    float values[N] = {};
    float top = -FLT_MAX, sum = 0;

    static constexpr bool DIVIDED = false;

    __device__ __forceinline__ float value(int i) const {
        return values[i];
    }

    /* Makes everything relative to 2^higher. */
    __device__ __forceinline__ void raise(float higher) {
        float kept = fast_exp2(top - higher);
#pragma unroll
        for (float &x : values)
            x *= kept;
        top = higher;
        sum *= kept;
    }

    /* Adds a `partial` or a `rounded_partial` whose top is at most this one's. */
    template <typename Split>
    __device__ __forceinline__ void add(const Split &split) {
        float weight = fast_exp2(split.top - top);
#pragma unroll
        for (int i = 0; i < N; i++)
            values[i] =
                fmaf(Split::DIVIDED ? weight * split.sum : weight, split.value(i), values[i]);
        sum = fmaf(weight, split.sum, sum);
    }

    /* Adds load(0) to load(count - 1), with BATCH loads in flight. */
    template <int BATCH, typename Load>
    __device__ __forceinline__ void add_splits(int count, Load load) {
        using split_t = decltype(load(0));
        for (int first = 0; first < count; first += BATCH) {
            split_t splits[BATCH];
            float highest = top;
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                splits[i] = first + i < count ? load(first + i) : split_t{};
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                highest = fmaxf(highest, splits[i].top);
            raise(highest);
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                add(splits[i]);
        }
    }

    /* Whole warp. Adds the results of the lanes whose numbers differ from `lowest_bit` up. */
    __device__ __forceinline__ void add_lanes(int lowest_bit) {
        float highest = top;
        for (int bit = lowest_bit; bit < 32; bit *= 2)
            highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, bit));
        raise(highest);
        for (int bit = lowest_bit; bit < 32; bit *= 2) {
            sum += __shfl_xor_sync(ALL_LANES, sum, bit);
#pragma unroll
            for (float &x : values)
                x += __shfl_xor_sync(ALL_LANES, x, bit);
        }
    }

    /* Values i and i + 1 of the result, rounded. */
    template <typename T>
    __device__ __forceinline__ uint32_t pair(int i, float factor) const {
        return pack_pair<T>(values[i] * factor, values[i + 1] * factor);
    }
};

/* Eight columns of a partial result that was divided by its sum and rounded to T, which halves its
 * bytes. With a sum of 1, its top is its lse in base 2. */
template <typename T>
struct rounded_partial {
    static constexpr bool DIVIDED = true;
    uint4 pairs = {};
    float top = -INFINITY, sum = 1;

    __device__ __forceinline__ float value(int i) const {
        const uint32_t words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
        float2 both = unpack_pair<T>(words[i / 2]);
        return i % 2 ? both.y : both.x;
    }
};
