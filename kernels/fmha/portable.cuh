/* Tiles and products for the portable kernels. A block has eight warps, each with 16 rows of one of
 * the table's tiles, and streams the other side of the scores past them in two stages. */
#pragma once

#include "kernels/fmha/fragments.cuh"
#include "kernels/fmha/launch.cuh"
#include "kernels/ptx/copy.cuh"
#include "kernels/ptx/mma.cuh"

constexpr int WARP_ROWS = 16, THREADS = FMHA_TILE_ROWS / WARP_ROWS * 32;

/* ROWS rows of one head in shared memory, in swizzled chunks of 16 bytes. */
template <typename T, int ROWS, int D>
struct alignas(128) head_tile {
    static constexpr int CHUNKS = D / 8;
    static_assert(ROWS * CHUNKS % THREADS == 0);
    uint4 values[ROWS * CHUNKS];

    __device__ __forceinline__ uint32_t at(int row, int chunk) const {
        int swizzle = CHUNKS == 4 ? row / 2 % 4 : row % 8;
        return shared_address(values) + (row * CHUNKS + (chunk ^ swizzle)) * 16;
    }

    /* Whole block. Starts copying rows `stride` apart; those from `count` on become zeros. */
    __device__ __forceinline__ void load(const T *from, int64_t stride, int count) {
        int chunk = threadIdx.x % CHUNKS;
#pragma unroll
        for (int i = 0; i < ROWS * CHUNKS / THREADS; i++) {
            int row = threadIdx.x / CHUNKS + i * (THREADS / CHUNKS);
            cp_async_16(at(row, chunk), from + min(row, count - 1) * stride + 8 * chunk,
                        row < count);
        }
    }

    /* The A operand for columns 16 step on. Lanes l and l + 16 name the warp's row l in `row`. */
    __device__ __forceinline__ void read_operand(uint32_t *a, int row, int step) const {
        ldmatrix_x4(a, at(row, 2 * step + lane_id() / 16));
    }

    /* Sends a warp's result through its own rows of the tile, named as for read_operand, to those
     * of the rows at `to` that are below `count`. */
    __device__ __forceinline__ void store(const float (&result)[D / 2], int row, T *to,
                                          int64_t stride, int count) {
        uint32_t pairs[D / 4];
        pack_fragment<T>(pairs, result);
        __syncwarp();
#pragma unroll
        for (int step = 0; step < D / 16; step++)
            stmatrix_x4(at(row, 2 * step + lane_id() / 16), pairs + 4 * step);
        __syncwarp();
        int chunk = lane_id() % CHUNKS, first = threadIdx.x / 32 * WARP_ROWS + lane_id() / CHUNKS;
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i += 32 / CHUNKS)
            if (first + i < count)
                store_global_16(to + (first + i) * stride + 8 * chunk,
                                load_shared_16(at(first + i, chunk)));
    }
};

/* A warp's rows of a tile as the left side of products: in registers if HELD, else read at need. */
template <typename T, int D, bool HELD>
struct warp_rows {
    const head_tile<T, FMHA_TILE_ROWS, D> &tile;
    int row;
    uint32_t held[HELD ? D / 4 : 1];

    /* Once the tile has landed. */
    __device__ __forceinline__ void fetch() {
#pragma unroll
        for (int step = 0; HELD && step < D / 16; step++)
            tile.read_operand(held + 4 * step, row, step);
    }

    /* scores = these rows times the transpose of `other`. */
    template <int ROWS>
    __device__ __forceinline__ void times_rows(float (&scores)[ROWS / 2],
                                               const head_tile<T, ROWS, D> &other) const {
        int lane = lane_id();
#pragma unroll
        for (float &score : scores)
            score = 0;
#pragma unroll
        for (int step = 0; step < D / 16; step++) {
            uint32_t read[4], b[4];
            if constexpr (!HELD)
                tile.read_operand(read, row, step);
            const uint32_t *a = HELD ? held + 4 * step : read;
#pragma unroll
            for (int n = 0; n < ROWS; n += 16) {
                ldmatrix_x4(b, other.at(n + lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2));
                mma_16x8x16<T>(scores + n / 2, a, b[0], b[1]);
                mma_16x8x16<T>(scores + n / 2 + 4, a, b[2], b[3]);
            }
        }
    }
};

/* result += weights times `tile`, with the weights packed as A operands. */
template <typename T, int ROWS, int D>
__device__ __forceinline__ void add_weighted_rows(float (&result)[D / 2],
                                                  const uint32_t (&weights)[ROWS / 4],
                                                  const head_tile<T, ROWS, D> &tile) {
    int lane = lane_id();
#pragma unroll
    for (int step = 0; step < ROWS / 16; step++) {
#pragma unroll
        for (int n = 0; n < D; n += 16) {
            uint32_t b[4];
            ldmatrix_x4_trans(b, tile.at(16 * step + lane % 16, n / 8 + lane / 16));
            mma_16x8x16<T>(result + n / 2, weights + 4 * step, b[0], b[1]);
            mma_16x8x16<T>(result + n / 2 + 4, weights + 4 * step, b[2], b[3]);
        }
    }
}

/* Whole block. Calls load(stage, first) for first = begin, begin + STEP... below `end`, and
 * use(stage, first) once that and all earlier copies have landed. The next load overlaps a use. */
template <int STEP, typename Stage, typename Load, typename Use>
__device__ __forceinline__ void stream_stages(Stage (&stages)[2], int begin, int end, Load load,
                                              Use use) {
    load(stages[0], begin);
    for (int first = begin, stage = 0; first < end; first += STEP, stage ^= 1) {
        cp_async_commit();
        cp_async_wait<0>();
        __syncthreads();
        if (first + STEP < end)
            load(stages[stage ^ 1], first + STEP);
        use(stages[stage], first);
    }
}

/* A stage of keys, for a tile of queries. */
template <typename T, int KEYS, int D>
struct key_stage {
    head_tile<T, KEYS, D> k, v;
    column_keys<KEYS> dropout;

    __device__ __forceinline__ void load(const T *qkv, const fmha_scalars &s, const fmha_item &item,
                                         uint64_t stream, int first) {
        int64_t stride = s.row(1, 0, 0) * D;
        k.load(qkv + s.row(item.start + first, PART_K, item.head) * D, stride, item.length - first);
        v.load(qkv + s.row(item.start + first, PART_V, item.head) * D, stride, item.length - first);
        if (threadIdx.x < KEYS / 2)
            dropout.set(threadIdx.x, stream, first);
    }
};

/* A warp's place in a tile of queries. */
struct query_rows {
    int operand_row; /* for read_operand */
    int first, own;  /* in the sequence: the warp's first query, and the first of the lane's two */
    uint32_t keys[2];

    __device__ __forceinline__ query_rows(const fmha_item &item, uint64_t stream) {
        operand_row = threadIdx.x / 32 * WARP_ROWS + lane_id() % 16;
        first = item.first + threadIdx.x / 32 * WARP_ROWS;
        own = first + lane_id() / 4;
        keys[0] = dropout_row_key(stream, own);
        keys[1] = dropout_row_key(stream, own + 8);
    }

    __device__ __forceinline__ bool sees(int key, int length, bool causal) const {
        return first < length && (!causal || key < first + WARP_ROWS);
    }

    template <int N>
    __device__ __forceinline__ void mask(float (&scores)[N], int first_key, int length,
                                         bool causal) const {
        if (first_key + 2 * N <= (causal ? min(length, first + 1) : length))
            return;
        int ends[2];
        find_ends(ends, own, length, causal, first_key);
        mask_scores_from(scores, ends);
    }
};

template <typename Shared>
__device__ __forceinline__ Shared &dynamic_shared() {
    extern __shared__ __align__(128) char shared_bytes[];
    static_assert(sizeof(Shared) <= 99 * KIB);
    return *(Shared *)shared_bytes;
}
