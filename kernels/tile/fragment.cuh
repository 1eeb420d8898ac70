/* A fragment is a thread's share of an accumulator of mma.sync or wgmma.
 *
 * Both give each warp 16 rows. Float i of a fragment lies in row lane / 4 + 8 (i / 2 % 2) and
 * column 8 (i / 4) + 2 (lane % 4) + i % 2, so a thread has two rows, which it shares with its quad.
 */
#pragma once

#include "kernels/ptx/math.cuh"

#include <initializer_list>

constexpr int WARP_ROWS = 16;

__device__ constexpr int fragment_row(int i) {
    return i / 2 % 2;
}

/* Without the lane's offset of 2 (lane % 4). */
__device__ constexpr int fragment_column(int i) {
    return i / 4 * 8 + i % 2;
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

/* The A operand for columns 16 step to 16 step + 15 of a fragment. */
template <typename T>
__device__ __forceinline__ void pack_operand(uint32_t *a, const float *fragment, int step) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        a[i] = pack_pair<T>(fragment[8 * step + 2 * i], fragment[8 * step + 2 * i + 1]);
}

/* Whole warp. Lane l of a quad gives its pair i to lane i, and takes that lane's pair l. */
__device__ __forceinline__ void quad_transpose(uint32_t (&pairs)[4]) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
        bool upper = threadIdx.x & bit;
#pragma unroll
        for (int low : {0, 3 - bit}) {
            uint32_t taken = __shfl_xor_sync(ALL_LANES, upper ? pairs[low] : pairs[low + bit], bit);
            pairs[low] = upper ? taken : pairs[low];
            pairs[low + bit] = upper ? pairs[low + bit] : taken;
        }
    }
}
