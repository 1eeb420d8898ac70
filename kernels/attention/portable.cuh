/* What the mma.sync attention kernels share: tiles in shared memory, and a warp's products with
 * them. A warp owns M blocks of 16 rows, and an accumulator of C columns is float[M][C / 2], each
 * block a fragment as softmax.cuh describes it. The whole warp calls every function. */
#pragma once

#include "kernels/attention/softmax.cuh"
#include "kernels/ptx/copy.cuh"
#include "kernels/ptx/mma.cuh"
#include <attnd/attention.h>

/* ---- Tiles ---- */

/* ROWS rows in shared memory, swizzled so that neither copies nor ldmatrix meet bank conflicts.
 * A chunk is 16 bytes. */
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

/* ---- Products ---- */

/* d += a tile^T, over the tile's columns 16 step to 16 step + 15. As in Q K^T. */
template <typename T, int M, int N, typename Tile>
__device__ __forceinline__ void multiply_rows(float (&d)[M][N], const uint32_t (&a)[M][4],
                                              Tile tile, int step) {
#pragma unroll
    for (int i = 0; i < N; i += 8) {
        uint32_t b[4];
        ldmatrix_x4(b, tile.across_first(2 * i, 2 * step));
#pragma unroll
        for (int m = 0; m < M; m++) {
            mma_16x8x16<T>(&d[m][i], a[m], b[0], b[1]);
            mma_16x8x16<T>(&d[m][i + 4], a[m], b[2], b[3]);
        }
    }
}

/* d += a tile, over the tile's rows 16 step to 16 step + 15. As in P V. */
template <typename T, int M, int N, typename Tile>
__device__ __forceinline__ void multiply_columns(float (&d)[M][N], const uint32_t (&a)[M][4],
                                                 Tile tile, int step) {
#pragma unroll
    for (int i = 0; i < N; i += 8) {
        uint32_t b[4];
        ldmatrix_x4_trans(b, tile.down_first(16 * step, i / 4));
#pragma unroll
        for (int m = 0; m < M; m++) {
            mma_16x8x16<T>(&d[m][i], a[m], b[0], b[1]);
            mma_16x8x16<T>(&d[m][i + 4], a[m], b[2], b[3]);
        }
    }
}

/* The A operand for columns 16 step to 16 step + 15 of a fragment. */
template <typename T>
__device__ __forceinline__ void pack_operand(uint32_t *a, const float *fragment, int step) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        a[i] = pack_pair<T>(fragment[8 * step + 2 * i], fragment[8 * step + 2 * i + 1]);
}

/* s += q k^T, for the rows of q from `first_row` on. */
template <typename T, int M, int N, typename QTile, typename KTile>
__device__ __forceinline__ void add_scores(float (&s)[M][N], QTile q, int first_row, KTile k) {
#pragma unroll
    for (int step = 0; step < KTile::CHUNKS / 2; step++) {
        uint32_t a[M][4];
#pragma unroll
        for (int m = 0; m < M; m++)
            ldmatrix_x4(a[m], q.down_first(first_row + 16 * m, 2 * step));
        multiply_rows<T>(s, a, k, step);
    }
}

/* o += p v, with p rounded to T. */
template <typename T, int M, int N, int KEYS_N, typename Tile>
__device__ __forceinline__ void add_values(float (&o)[M][N], const float (&p)[M][KEYS_N], Tile v) {
#pragma unroll
    for (int step = 0; step < KEYS_N / 8; step++) {
        uint32_t a[M][4];
#pragma unroll
        for (int m = 0; m < M; m++)
            pack_operand<T>(a[m], p[m], step);
        multiply_columns<T>(o, a, v, step);
    }
}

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

/* ---- Arguments ---- */

/* From q . k to a power of two: times `to_base_2`, after cap_scores(before_cap) if capped. */
struct score_scales {
    float before_cap, to_base_2;

    score_scales(const attnd_attention_t &attention, float k_scale) {
        float scale = attention.sm_scale * k_scale, cap = attention.logits_soft_cap;
        before_cap = cap ? fminf(fmaxf(scale / cap, FLT_MIN), FLT_MAX) : 0;
        to_base_2 = (cap ? cap : scale) * LOG2_E;
    }

    __device__ __forceinline__ bool capped() const {
        return before_cap != 0;
    }
};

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
