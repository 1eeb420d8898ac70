/* Moving the rows of packed sequences with TMA, for the Hopper kernels. */
#pragma once

#include "kernels/device/clipped_rows.cuh"
#include "kernels/fmha/fragments.cuh"
#include "kernels/fmha/launch.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/ptx/wgmma.cuh"

constexpr int WARP_ROWS = 16, GROUP_ROWS = 64;

/* ROWS rows of one head in shared memory, as swizzled panels of up to 64 columns. */
template <int ROWS, int D>
struct alignas(1024) panel_tile {
    static constexpr int COLUMNS = D < 64 ? D : 64, PANELS = D / COLUMNS;
    static constexpr int ROW_BYTES = 2 * COLUMNS, PANEL_BYTES = ROWS * ROW_BYTES;
    char panels[PANELS][PANEL_BYTES];

    __device__ __forceinline__ uint32_t at(uint32_t row, uint32_t chunk) const {
        return shared_address(panels) + (ROW_BYTES == 128 ? swizzle_128b(row, chunk, ROWS)
                                                          : row * 64 + (chunk ^ row / 2) % 4 * 16);
    }

    /* Where a lane points ldmatrix or stmatrix for columns 16 step on, if it names `row`. */
    __device__ __forceinline__ uint32_t fragment_at(uint32_t row, int step) const {
        return (at(row, threadIdx.x / 16 % 2) ^ step % 4 * 32) + step / 4 * PANEL_BYTES;
    }

    /* The operand that sums over columns 16 step to 16 step + 15, from row `row` on. */
    __device__ __forceinline__ uint64_t columns(int step, int row = 0) const {
        constexpr int STEPS = COLUMNS / 16;
        return wgmma_advance(wgmma_k_major<ROW_BYTES>(shared_address(panels) + row * ROW_BYTES),
                             step / STEPS * PANEL_BYTES + step % STEPS * 32);
    }

    /* The operand that sums over rows 16 step to 16 step + 15. */
    __device__ __forceinline__ uint64_t rows(int step) const {
        return wgmma_advance(wgmma_mn_major<ROW_BYTES>(panels, PANEL_BYTES), step * 16 * ROW_BYTES);
    }
};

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
            {{width, 1, tile_t::COLUMNS}, {ROWS, width, ROWS}, LOW_AXIS, HIGH_AXIS},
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

/* Whole warp. Rounds a result into a tile. Lanes l and l + 16 name where the warp's row l goes. */
template <typename T, int ROWS, int D>
__device__ __forceinline__ void write_warp_rows(panel_tile<ROWS, D> &tile, int row,
                                                const float (&result)[D / 2]) {
    uint32_t pairs[D / 4];
    pack_fragment<T>(pairs, result);
#pragma unroll
    for (int step = 0; step < D / 16; step++)
        stmatrix_x4(tile.fragment_at(row, step), pairs + 4 * step);
}

/* Whole warp. One lane calls `stores`, which may then read what all have written. */
template <typename Stores>
__device__ __forceinline__ void warp_store(Stores stores) {
    fence_async_shared();
    __syncwarp();
    if (elect_one()) {
        stores();
        tma_store_commit();
    }
}

/* Whole warp: one arrival, after what all its lanes have done. */
__device__ __forceinline__ void warp_arrive(mbarrier_t *barrier) {
    __syncwarp();
    if (elect_one())
        mbarrier_arrive(barrier);
}

template <typename Shared>
__device__ __forceinline__ Shared &aligned_shared() {
    extern __shared__ __align__(1024) char aligned_bytes[];
    static_assert(sizeof(Shared) <= 227 * KIB);
    return *(Shared *)aligned_bytes;
}
