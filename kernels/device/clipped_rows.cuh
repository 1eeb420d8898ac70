/* TMA copies of a ragged tail, which touch no row beyond it.
 *
 * TMA clips only at the end of an axis. So a map's row axis is just as long as its box, and a copy
 * of `count` rows starts `count` short of its end. Two more axes add any offset modulo 2^64, which
 * brings that row to the one that is wanted. (Moving the map's base back instead fails: loads that
 * are clipped fault unless the base is valid memory.) For 16-bit elements:
 *
 *     TRY(tensor_map_encode(&map, x, 2, {{width, 1, 64}, {box, width, box}, LOW_AXIS, HIGH_AXIS}));
 *     clipped_rows rows(token * width, count, box, width);
 *     tma_load(tile, &map, {column, rows.row, rows.low, rows.high}, &full); */
#pragma once

#include "kernels/device/tensor_map.cuh"

struct clipped_rows {
    static constexpr int64_t EXTENT = 1 << 30, LOW_STRIDE = 8, HIGH_STRIDE = EXTENT * LOW_STRIDE;
    int row, low, high;

    /* `first` and `stride` count elements, and are multiples of LOW_STRIDE. */
    __device__ clipped_rows(int64_t first, int count, int box, int64_t stride) : row(box - count) {
        uint64_t units = (uint64_t)(first - row * stride) / LOW_STRIDE;
        low = (int)(units % EXTENT);
        high = (int)(units / EXTENT % EXTENT);
    }
};

constexpr tensor_axis LOW_AXIS = {clipped_rows::EXTENT, clipped_rows::LOW_STRIDE, 1};
constexpr tensor_axis HIGH_AXIS = {clipped_rows::EXTENT, clipped_rows::HIGH_STRIDE, 1};
