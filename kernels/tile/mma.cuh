/* A warp's products with tiles in shared memory, on mma.sync. A warp owns M blocks of 16 rows, and
 * an accumulator of C columns is float[M][C / 2]. The whole warp calls every function. */
#pragma once

#include "kernels/tile/tile.cuh"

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

/* The same two for one block of rows. `a` is the step's four registers. */
template <typename T, int N, typename Tile>
__device__ __forceinline__ void multiply_rows(float (&d)[N], const uint32_t *a, Tile tile,
                                              int step) {
    multiply_rows<T>((float(&)[1][N])d, *(const uint32_t(*)[1][4])a, tile, step);
}

template <typename T, int N, typename Tile>
__device__ __forceinline__ void multiply_columns(float (&d)[N], const uint32_t *a, Tile tile,
                                                 int step) {
    multiply_columns<T>((float(&)[1][N])d, *(const uint32_t(*)[1][4])a, tile, step);
}

/* d += a tile, with `a` packed by pack_fragment. */
template <typename T, int N, int PAIRS, typename Tile>
__device__ __forceinline__ void add_weighted_rows(float (&d)[N], const uint32_t (&a)[PAIRS],
                                                  Tile tile) {
#pragma unroll
    for (int step = 0; step < PAIRS / 4; step++)
        multiply_columns<T>(d, &a[4 * step], tile, step);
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
