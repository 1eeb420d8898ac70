/* The decode kernel's arguments and shape, and the roles of its warps. */
#pragma once

#include "kernels/attention/decode.h"
#include "kernels/tile/paged.cuh"
#include "kernels/tile/softmax.cuh"

using fp8 = __nv_fp8_e4m3;

struct decode_params {
    uint4 *table;
    float *partials;
    attnd_rows_t q, o;
    pool_view k, v;
    const int32_t *kv_indices;
    uint32_t num_indices, num_pages; /* bounds for prefetching */
    const float *sinks;
    float *lse;
    int num_kv_heads, group, head_dim;
    int head_shift, page_shift; /* log2 of heads_per_block and of page_size */
    int window;
    bool causal, bf16, evict_first;
    score_scales scales;
    float v_scale;
};

template <typename KV, int D>
struct decode_shape {
    static constexpr bool FP8 = sizeof(KV) == 1;
    static constexpr int DIM = D, WARPS = DECODE_WARPS(D), THREADS = 32 * WARPS;
    static constexpr int KEYS = D == 64 || FP8 ? 32 : 16;
    static constexpr int PARTIAL_FLOATS = D + DECODE_PARTIAL_EXTRA;
    using element = KV;
    using operand = std::conditional_t<FP8, half, KV>;
    using tile = shared_tile<KEYS, D * sizeof(KV)>;
    static constexpr int SLOTS = 3, RING_BYTES = SLOTS * (D == 256 ? 8192 : 4096);
    static_assert(SLOTS * tile::BYTES <= RING_BYTES);
    static_assert(DECODE_WARP_ROWS * PARTIAL_FLOATS * sizeof(float) <= RING_BYTES);
};

/* How a block's warps share an item: heads vary fastest, then blocks of rows, then tiles of keys.
 */
struct roles {
    int head_shift, way_shift;

    __device__ roles(const decode_params &p, int num_rows) {
        head_shift = p.head_shift;
        way_shift = head_shift + __ffs(decode_row_warps(num_rows)) - 1;
    }

    __device__ int head(int warp) const {
        return warp & ((1 << head_shift) - 1);
    }
    __device__ int first_row(int warp) const {
        return ((warp & ((1 << way_shift) - 1)) >> head_shift) * DECODE_WARP_ROWS;
    }
    __device__ int way(int warp) const {
        return warp >> way_shift;
    }
    __device__ int warp(int head, int row, int way) const {
        return head + (row / DECODE_WARP_ROWS << head_shift) + (way << way_shift);
    }
};

__device__ __forceinline__ int first_kv_head(const decode_params &p) {
    return blockIdx.x << p.head_shift;
}
