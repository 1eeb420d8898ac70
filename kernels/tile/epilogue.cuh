/* Writing results: rounding fragments into a tile, from which TMA or scatter_rows takes them. The
 * whole warp calls every function. */
#pragma once

#include "kernels/ptx/tma.cuh"
#include "kernels/tile/tile.cuh"

/* Rounds an accumulator to T and writes it to the tile's rows from `first_row` on. */
template <typename T, int M, int N, typename Tile>
__device__ __forceinline__ void store_fragments(Tile tile, int first_row, const float (&x)[M][N]) {
#pragma unroll
    for (int m = 0; m < M; m++)
#pragma unroll
        for (int step = 0; step < N / 8; step++) {
            uint32_t pairs[4];
            pack_operand<T>(pairs, x[m], step);
            stmatrix_x4(tile.down_first(first_row + 16 * m, 2 * step), pairs);
        }
}

/* The same for one fragment. `row` and `side` are those of panel_tile::fragment_at. */
template <typename T, int ROWS, int COLUMNS>
__device__ __forceinline__ void store_fragment(panel_tile<ROWS, COLUMNS> &tile,
                                               const float (&x)[COLUMNS / 2], uint32_t row,
                                               uint32_t side = lane_id() / 16) {
    uint32_t pairs[COLUMNS / 4];
    pack_fragment<T>(pairs, x);
    tile.write(pairs, row, side);
}

/* One lane calls `stores`, whose TMA stores may read what all lanes have written. */
template <typename Stores>
__device__ __forceinline__ void warp_store(Stores stores) {
    fence_async_shared();
    __syncwarp();
    if (elect_one()) {
        stores();
        tma_store_commit();
    }
}
