/* A warp's copies between a tile and rows that may lie anywhere in memory. Lane l knows where row l
 * is. The whole warp calls every function. */
#pragma once

#include "kernels/tile/tile.cuh"

/* Calls visit(row, chunk, address, source) for this lane's share of COUNT rows, at most 32, from
 * `first_row` (a multiple of 8) on; `row` counts from there. Neighbouring lanes get neighbouring
 * chunks. `source` is the `own_source` that lane `row` gave: where that row lies in memory. */
template <int COUNT, typename Tile, typename Visit>
__device__ __forceinline__ void for_each_chunk(Tile tile, int first_row, const void *own_source,
                                               Visit visit) {
    constexpr int LANES = Tile::CHUNKS % 8 ? 4 : 8;
    int row = lane_id() / LANES, chunk = lane_id() % LANES;
#pragma unroll
    for (int rows = 0; rows < COUNT; rows += 32 / LANES) {
        char *source = (char *)__shfl_sync(ALL_LANES, (uintptr_t)own_source, row + rows);
#pragma unroll
        for (int chunks = 0; chunks < Tile::CHUNKS; chunks += LANES)
            visit(row + rows, chunk + chunks,
                  tile.at(row + rows % 8, chunk, first_row + rows / 8 * 8, chunks), source);
    }
}

/* Starts copying such rows in. Rows from `num_rows` on and chunks from `num_chunks` on become
 * zeros. An L2 policy is optional. */
template <int COUNT, typename Tile, typename... Policy>
__device__ __forceinline__ void gather_rows(Tile tile, int first_row, const void *own_source,
                                            int num_rows, int num_chunks, Policy... policy) {
    for_each_chunk<COUNT>(
        tile, first_row, own_source, [&](int row, int chunk, uint32_t to, char *from) {
            cp_async_16(to, from + 16 * chunk, row < num_rows && chunk < num_chunks, policy...);
        });
}

/* Copies such rows out, within the same bounds. */
template <int COUNT, typename Tile>
__device__ __forceinline__ void scatter_rows(Tile tile, int first_row, void *own_target,
                                             int num_rows, int num_chunks) {
    for_each_chunk<COUNT>(tile, first_row, own_target,
                          [&](int row, int chunk, uint32_t from, char *to) {
                              if (row < num_rows && chunk < num_chunks)
                                  store_global_16(to + 16 * chunk, load_shared_16(from));
                          });
}
