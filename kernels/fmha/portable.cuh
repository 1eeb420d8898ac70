/* Tiles and products for the portable kernels. A block has eight warps, each with 16 rows of one of
 * the table's tiles, and streams the other side of the scores past them in two stages. */
#pragma once

#include "kernels/fmha/fragments.cuh"
#include "kernels/fmha/launch.cuh"
#include "kernels/tile/epilogue.cuh"
#include "kernels/tile/mma.cuh"

constexpr int THREADS = FMHA_TILE_ROWS / WARP_ROWS * 32;

/* ROWS rows of one head, which the whole block copies. */
template <typename T, int ROWS, int D>
struct head_tile : panel_tile<ROWS, D> {
    static constexpr int CHUNKS = D / 8;
    static_assert(ROWS * CHUNKS % THREADS == 0);

    /* Whole block. Starts copying rows `stride` apart; those from `count` on become zeros. */
    __device__ __forceinline__ void load(const T *from, int64_t stride, int count) {
        int chunk = threadIdx.x % CHUNKS;
#pragma unroll
        for (int i = 0; i < ROWS * CHUNKS / THREADS; i++) {
            int row = threadIdx.x / CHUNKS + i * (THREADS / CHUNKS);
            cp_async_16(this->view().at(row, chunk),
                        from + min(row, count - 1) * stride + 8 * chunk, row < count);
        }
    }

    /* Sends a warp's result through its own rows of the tile, named as for fragment_at, to those
     * of the rows at `to` that are below `count`. */
    __device__ __forceinline__ void store(const float (&result)[D / 2], int row, T *to,
                                          int64_t stride, int count) {
        __syncwarp();
        store_fragment<T>(*this, result, row);
        __syncwarp();
        int chunk = lane_id() % CHUNKS, first = threadIdx.x / 32 * WARP_ROWS + lane_id() / CHUNKS;
#pragma unroll
        for (int i = 0; i < WARP_ROWS; i += 32 / CHUNKS)
            if (first + i < count)
                store_global_16(to + (first + i) * stride + 8 * chunk,
                                load_shared_16(this->view().at(first + i, chunk)));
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
        if constexpr (HELD)
            tile.read(held, row);
    }

    /* scores = these rows times the transpose of `other`. */
    template <int ROWS>
    __device__ __forceinline__ void times_rows(float (&scores)[ROWS / 2],
                                               const head_tile<T, ROWS, D> &other) const {
#pragma unroll
        for (float &score : scores)
            score = 0;
#pragma unroll
        for (int step = 0; step < D / 16; step++) {
            uint32_t read[4];
            if constexpr (!HELD)
                ldmatrix_x4(read, tile.fragment_at(row, lane_id() / 16, step));
            multiply_rows<T>(scores, HELD ? held + 4 * step : read, other.view(), step);
        }
    }
};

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
    int operand_row; /* for fragment_at */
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
