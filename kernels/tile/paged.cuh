/* Loading a tile of keys or values from pages. One whole warp calls, unless it says otherwise.
 *
 * Callers look pages up one tile ahead, before they start the current tile's copies: a global load
 * returns only after the copies that its SM issued before it. */
#pragma once

#include "kernels/device/clipped_rows.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/tile/tile.cuh"
#include <attnd/attention.h>

/* A pool of keys or values, with its strides in bytes. */
struct pool_view {
    const char *data;
    int64_t page_stride, token_stride, head_stride;

    pool_view(const attnd_pool_t &pool, int64_t element_bytes)
        : data((const char *)pool.data), page_stride(pool.page_stride * element_bytes),
          token_stride(pool.token_stride * element_bytes),
          head_stride(pool.head_stride * element_bytes) {
    }

    __device__ __forceinline__ const char *row(uint32_t page, uint32_t token, uint32_t head) const {
        return data + head * head_stride + page * page_stride + token * token_stride;
    }
};

/* One thread. Copies a box to the rows of a Tile from `to` on, by TMA. With Multicast, both blocks
 * of the cluster receive it and its signal. */
template <bool Multicast, typename Tile>
__device__ __forceinline__ void copy_box(char *to, const CUtensorMap *map, const clipped_rows &rows,
                                         int column, mbarrier_t *full, l2_policy policy) {
#pragma unroll
    for (int i = 0; i < Tile::PANELS; i++) {
        const int from[] = {column + i * Tile::PANEL_COLUMNS, rows.row, rows.low, rows.high};
        if (Multicast)
            tma_load_multicast(to + i * Tile::PANEL_BYTES, map, from, full, 0b11, policy);
        else
            tma_load(to + i * Tile::PANEL_BYTES, map, from, full, policy);
    }
}

/* One thread. Copies a tile's first box, and makes `full` expect the whole tile. */
template <bool Multicast, typename Tile>
__device__ __forceinline__ void copy_first_box(Tile &tile, const CUtensorMap *map,
                                               const clipped_rows &rows, int column,
                                               mbarrier_t *full, l2_policy policy) {
    copy_box<Multicast, Tile>(tile.panels[0], map, rows, column, full, policy);
    mbarrier_arrive_expect(full, sizeof tile);
    if (Multicast)
        mbarrier_arrive_expect_remote(full, sizeof tile, cluster_rank() ^ 1);
}

/* By TMA, in `copies` boxes of `copy_rows` rows, each within a page. Lane i gives the rows of box i
 * in `own`. `await_room` is called as late as can be: each instruction after it delays the data. */
template <bool Multicast, typename Tile, typename Await>
__device__ __forceinline__ void
copy_pages(Tile &tile, const CUtensorMap *map, const clipped_rows &own, int copies, int copy_rows,
           mbarrier_t *full, int column, l2_policy policy, Await await_room) {
    clipped_rows rows = own;
    auto take = [&](int lane) {
        rows.row = __shfl_sync(ALL_LANES, own.row, lane);
        rows.low = __shfl_sync(ALL_LANES, own.low, lane);
        rows.high = __shfl_sync(ALL_LANES, own.high, lane);
    };
    take(0);
    await_room();
    if (elect_one())
        copy_first_box<Multicast>(tile, map, rows, column, full, policy);
    char *to = tile.panels[0];
#pragma unroll 2
    for (int lane = 1; lane < copies; lane++) {
        to += copy_rows * Tile::ROW_BYTES;
        take(lane);
        if (elect_one())
            copy_box<Multicast, Tile>(to, map, rows, column, full, policy);
    }
}

/* By cp.async, for pages too small for TMA: eight lanes copy each row, four rows at a time. In lane
 * l, offset_of(i) is where row 32 i + l lies in the pool, in bytes. Rows from `num_rows` on become
 * zeros, and so do columns from `num_columns` on. Every lane arrives on `full`. */
template <int ROWS, int COLUMNS, typename Offset>
__device__ __forceinline__ void gather_pages(panel_tile<ROWS, COLUMNS> &tile, const void *pool,
                                             Offset offset_of, int num_rows, int num_columns,
                                             mbarrier_t *full) {
    using tile_t = panel_tile<ROWS, COLUMNS>;
    int own_row = lane_id() / 8, chunk = lane_id() % 8, rows = num_rows - own_row;
    int columns = num_columns - 8 * chunk;
    const char *first = (const char *)pool + 16 * chunk;
    uint32_t to[] = {tile.view().at(own_row, chunk), tile.view().at(own_row + 4, chunk)};
#pragma unroll
    for (int row = 0; row < ROWS; row += 4) {
        const char *from = first + __shfl_sync(ALL_LANES, offset_of(row / 32), row % 32 + own_row);
#pragma unroll
        for (int i = 0; i < tile_t::PANELS; i++)
            cp_async_16(to[row / 4 % 2] + row / 8 * 1024 + i * tile_t::PANEL_BYTES,
                        from + i * tile_t::ROW_BYTES,
                        row < rows && i * tile_t::PANEL_COLUMNS < columns);
    }
    mbarrier_arrive_after_cp_async(full);
}
