/* Moving the rows of packed sequences with TMA, for the Hopper kernels. */
#pragma once

#include "kernels/device/clipped_rows.cuh"
#include "kernels/fmha/fragments.cuh"
#include "kernels/fmha/launch.cuh"
#include "kernels/tile/epilogue.cuh"
#include "kernels/tile/ring.cuh"
#include "kernels/tile/wgmma.cuh"

/* Copies tiles to and from [T, heads, D], clipped at the end of their sequence. Loads fill the
 * other rows with zeros, and stores skip them. */
template <int ROWS, int D>
struct row_map {
    using tile_t = panel_tile<ROWS, D>;
    CUtensorMap map;
    int width;

    attnd_status_t encode(const void *tensor, int64_t heads) {
        width = (int)(heads * D);
        return tensor_map_encode(
            &map, tensor, sizeof(uint16_t),
            {{width, 1, tile_t::PANEL_COLUMNS}, {ROWS, width, ROWS}, LOW_AXIS, HIGH_AXIS},
            tile_t::ROW_BYTES);
    }

    /* One thread. `remaining` counts the sequence's tokens from `token` on, and is positive. */
    __device__ __forceinline__ void load(tile_t &tile, int head, int token, int remaining,
                                         mbarrier_t *barrier,
                                         l2_policy policy = L2_EVICT_NORMAL) const {
        clipped_rows rows = rows_from(token, remaining);
#pragma unroll
        for (int p = 0; p < tile_t::PANELS; p++)
            tma_load(tile.panels[p], &map, {head * D + 64 * p, rows.row, rows.low, rows.high},
                     barrier, policy);
    }

    /* One thread. Stores ROWS rows of a tile, from its row `row` on. */
    template <int TILE_ROWS>
    __device__ __forceinline__ void store(const panel_tile<TILE_ROWS, D> &tile, int row, int head,
                                          int token, int remaining) const {
        clipped_rows rows = rows_from(token, remaining);
#pragma unroll
        for (int p = 0; p < tile_t::PANELS; p++)
            tma_store(&map, {head * D + 64 * p, rows.row, rows.low, rows.high},
                      tile.panels[p] + row * tile_t::ROW_BYTES, L2_EVICT_FIRST);
    }

    __device__ __forceinline__ clipped_rows rows_from(int token, int remaining) const {
        return {(int64_t)token * width, min(remaining, ROWS), ROWS, width};
    }
};

/* For panel_tile::fragment_at. */
__device__ __forceinline__ uint32_t own_side() {
    return threadIdx.x / 16 % 2;
}
