/* Tiles in shared memory.
 *
 * A tile is stored as panels 128 bytes wide, or one of 64 bytes, under the swizzle of that width.
 * TMA and wgmma use this layout, and neither copies nor ldmatrix meet bank conflicts in it. A chunk
 * is 16 bytes of a row, and a step is 16 rows or columns of 16-bit values. */
#pragma once

#include "core/util.h"
#include "kernels/ptx/copy.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/tile/fragment.cuh"

/* The block's dynamic shared memory, as a `Shared`. */
template <typename Shared>
__device__ __forceinline__ Shared &dynamic_shared() {
    extern __shared__ __align__(1024) char dynamic_shared_bytes[];
    static_assert(sizeof(Shared) <= 227 * KIB);
    return *(Shared *)dynamic_shared_bytes;
}

/* A view of a tile at a shared address. */
template <int ROWS, int ROW_BYTES>
struct shared_tile {
    static constexpr int CHUNKS = ROW_BYTES / 16;
    static constexpr int PITCH = ROW_BYTES == 64 ? 64 : 128;
    static constexpr int BYTES = ROWS * ((ROW_BYTES + PITCH - 1) / PITCH * PITCH);
    static_assert(ROWS % 8 == 0 && ROW_BYTES % 64 == 0);

    uint32_t base;

    static __device__ __forceinline__ uint32_t offset(uint32_t row, uint32_t chunk) {
        return PITCH == 64 ? row * 64 + (chunk ^ row / 2) % 4 * 16 : swizzle_128b(row, chunk, ROWS);
    }

    __device__ __forceinline__ uint32_t at(int row, int chunk) const {
        return base + offset(row, chunk);
    }

    /* at(row + rows, chunk + chunks), arranged so that constant steps fold into the instruction.
     * `rows` is a multiple of 8, and `chunks` shares no bit with `chunk`. */
    __device__ __forceinline__ uint32_t at(int row, int chunk, int rows, int chunks) const {
        return base + (offset(row, chunk) ^ chunks % 8 * 16) + chunks / 8 * ROWS * 128 +
               rows * PITCH;
    }

    /* Where this lane points ldmatrix for the 16 rows and two chunks from (row, chunk) on, to get
     * the quarters in the order of an A operand: down, then across. */
    __device__ __forceinline__ uint32_t down_first(int row, int chunk) const {
        return at(lane_id() % 16, lane_id() / 16, row, chunk);
    }

    /* The same across, then down: the B operands of two products, one for each 8 rows. */
    __device__ __forceinline__ uint32_t across_first(int row, int chunk) const {
        return at(lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2, row, chunk);
    }
};

/* The storage of a tile of 16-bit values. */
template <int ROWS, int COLUMNS>
struct alignas(1024) panel_tile {
    using view_t = shared_tile<ROWS, 2 * COLUMNS>;
    static constexpr int ROW_BYTES = view_t::PITCH, PANEL_BYTES = ROWS * ROW_BYTES;
    static constexpr int PANEL_COLUMNS = ROW_BYTES / 2, PANELS = view_t::BYTES / PANEL_BYTES;

    char panels[PANELS][PANEL_BYTES];

    __device__ __forceinline__ view_t view() const {
        return {shared_address(panels)};
    }

    /* Where this lane points ldmatrix or stmatrix for the columns of `step`. Lanes l and l + 16
     * both give the tile's row that is the warp's row l; `side` is 0 and 1 in them. */
    __device__ __forceinline__ uint32_t fragment_at(uint32_t row, uint32_t side, int step) const {
        return (view().at(row, side) ^ step % 4 * 32) + step / 4 * PANEL_BYTES;
    }

    /* Whole warp. Reads its rows as the A operand of a product. */
    __device__ __forceinline__ void read(uint32_t (&a)[COLUMNS / 4], uint32_t row,
                                         uint32_t side = lane_id() / 16) const {
#pragma unroll
        for (int step = 0; step < COLUMNS / 16; step++)
            ldmatrix_x4(&a[4 * step], fragment_at(row, side, step));
    }

    /* Whole warp. The inverse of `read`. */
    __device__ __forceinline__ void write(const uint32_t (&pairs)[COLUMNS / 4], uint32_t row,
                                          uint32_t side = lane_id() / 16) {
#pragma unroll
        for (int step = 0; step < COLUMNS / 16; step++)
            stmatrix_x4(fragment_at(row, side, step), &pairs[4 * step]);
    }
};
