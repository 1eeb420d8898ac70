/* A warp group's products with tiles in shared memory, on wgmma. These functions only issue them:
 * the caller fences, commits and waits, as kernels/ptx/wgmma.cuh describes. */
#pragma once

#include "kernels/ptx/wgmma.cuh"
#include "kernels/tile/tile.cuh"

constexpr int GROUP_ROWS = 4 * WARP_ROWS;

/* Gives a function from a step to the operand that sums over its columns, from row `row` on. */
template <int ROWS, int D>
__device__ __forceinline__ auto column_steps(const panel_tile<ROWS, D> &tile, int row = 0) {
    using tile_t = panel_tile<ROWS, D>;
    constexpr int STEPS = tile_t::PANEL_COLUMNS / 16;
    uint64_t first = wgmma_k_major<tile_t::ROW_BYTES>(tile.view().base + row * tile_t::ROW_BYTES);
    return [=](int step) {
        return wgmma_advance(first, step / STEPS * tile_t::PANEL_BYTES + step % STEPS * 32);
    };
}

/* The same for the operand that sums over a step's rows. */
template <int ROWS, int D>
__device__ __forceinline__ auto row_steps(const panel_tile<ROWS, D> &tile) {
    using tile_t = panel_tile<ROWS, D>;
    uint64_t first = wgmma_mn_major<tile_t::ROW_BYTES>(tile.view().base, tile_t::PANEL_BYTES);
    return [=](int step) { return wgmma_advance(first, step * 16 * tile_t::ROW_BYTES); };
}

/* d = A B^T, as in Q K^T, with A in registers. */
template <typename T, int N, int D>
__device__ __forceinline__ void issue_abt(float (&d)[N / 2], const uint32_t (&a)[D / 4],
                                          const panel_tile<N, D> &b) {
    auto right = column_steps(b);
#pragma unroll
    for (int step = 0; step < D / 16; step++)
        wgmma<T, N>(d, &a[4 * step], right(step), step > 0);
}

/* The same with A as a tile's rows from `row` on. */
template <typename T, int M, int N, int D>
__device__ __forceinline__ void issue_abt(float (&d)[N / 2], const panel_tile<M, D> &a,
                                          const panel_tile<N, D> &b, int row = 0) {
    auto left = column_steps(a, row);
    auto right = column_steps(b);
#pragma unroll
    for (int step = 0; step < D / 16; step++)
        wgmma<T, N>(d, left(step), right(step), step > 0);
}

/* d = A B, as in P V, plus d's old value if `accumulate`. Sums over B's rows `first` to `end`. */
template <typename T, int K, int D>
__device__ __forceinline__ void issue_ab(float (&d)[D / 2], const uint32_t (&a)[K / 4],
                                         const panel_tile<K, D> &b, bool accumulate, int first = 0,
                                         int end = K) {
    auto right = row_steps(b);
#pragma unroll
    for (int step = first / 16; step < end / 16; step++)
        wgmma<T, D, major::mn>(d, &a[4 * step], right(step), accumulate || step > 0);
}
