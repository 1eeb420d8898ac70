/* Splits fused QKV in one launch, moving raw bits. Three kernels, by what the input allows:
 *
 *   copy_rows        rows in 16-byte chunks, straight through registers
 *   transpose_tiles  columns in 16-byte chunks, turned in shared memory
 *   gather_tiles     any strides and alignment, an element at a time */
#include "kernels/split/split.h"

#include "core/dtype.h"
#include "kernels/device/cuda.cuh"
#include "kernels/ptx/copy.cuh"

#include <stdlib.h>

namespace {

constexpr int THREADS = 256;

__host__ __device__ int total_width(const attnd_qkv_split_t &s) {
    return (int)(s.q_width + s.k_width + s.v_width);
}

template <typename E>
__device__ const E *source(const attnd_qkv_split_t &s, int64_t token, int column) {
    return (const E *)s.mixed_qkv + token * s.token_stride + column * s.column_stride;
}

/* Where a column of the input goes. */
template <typename E>
struct destination {
    E *first;
    int64_t width;

    __device__ destination(const attnd_qkv_split_t &s, int column) {
        int in_k = column - (int)s.q_width, in_v = in_k - (int)s.k_width;
        first = in_k < 0 ? (E *)s.q + column : in_v < 0 ? (E *)s.k + in_k : (E *)s.v + in_v;
        width = in_k < 0 ? s.q_width : in_v < 0 ? s.k_width : s.v_width;
    }

    __device__ E *at(int64_t token) const {
        return first + token * width;
    }
};

/* A chunk a thread measured faster than two or four. */
template <typename E>
__global__ void __launch_bounds__(THREADS) copy_rows(const __grid_constant__ attnd_qkv_split_t s) {
    constexpr int CHUNK = 16 / sizeof(E);
    uint32_t row_chunks = total_width(s) / CHUNK;
    uint64_t block_chunk = (uint64_t)blockIdx.x * THREADS;
    int64_t block_token = block_chunk / row_chunks;
    uint32_t chunk = (uint32_t)(block_chunk - block_token * row_chunks) + threadIdx.x;
    int64_t token = block_token + chunk / row_chunks;
    int column = chunk % row_chunks * CHUNK;
    if (token < s.num_tokens)
        store_global_16(destination<E>(s, column).at(token),
                        load_global_16(source<E>(s, token, column)));
}

/* A thread turns a square of CHUNK x CHUNK elements in its registers. A block's squares lie SIDE x
 * SIDE, and change hands in shared memory so that loads and stores both run along memory. */
constexpr int SIDE = 16;

template <typename E>
__global__ void __launch_bounds__(SIDE *SIDE)
    transpose_tiles(const __grid_constant__ attnd_qkv_split_t s) {
    constexpr int CHUNK = 16 / sizeof(E), TILE = SIDE * CHUNK;
    union chunk {
        uint4 bits;
        E elements[CHUNK];
    };
    __shared__ uint4 turned[CHUNK][SIDE][SIDE + 1];
    int width = total_width(s), along = threadIdx.x % SIDE, across = threadIdx.x / SIDE;
    uint32_t token_tiles = (s.num_tokens + TILE - 1) / TILE;
    int64_t first_token = (int64_t)(blockIdx.x % token_tiles) * TILE;
    int first_column = blockIdx.x / token_tiles * TILE;

    int64_t token = first_token + along * CHUNK;
    int column = first_column + across * CHUNK;
    if (token < s.num_tokens && column < width) {
        chunk in[CHUNK];
#pragma unroll
        for (int c = 0; c < CHUNK; c++)
            in[c].bits = load_global_16(source<E>(s, token, column + c));
#pragma unroll
        for (int t = 0; t < CHUNK; t++) {
            chunk out;
#pragma unroll
            for (int c = 0; c < CHUNK; c++)
                out.elements[c] = in[c].elements[t];
            turned[t][along][across] = out.bits;
        }
    }
    __syncthreads();
    token = first_token + across * CHUNK;
    column = first_column + along * CHUNK;
    if (token >= s.num_tokens || column >= width)
        return;
    destination<E> to(s, column);
#pragma unroll
    for (int t = 0; t < CHUNK; t++)
        store_global_16(to.at(token + t), turned[t][across][along]);
}

constexpr int GATHER_TILE = 64;

/* Loads run along whichever axis has the shorter stride. */
template <typename E>
__global__ void __launch_bounds__(THREADS)
    gather_tiles(const __grid_constant__ attnd_qkv_split_t s) {
    constexpr int STEP = THREADS / GATHER_TILE;
    __shared__ E tile[GATHER_TILE][GATHER_TILE + 4 / sizeof(E)];
    int width = total_width(s), along = threadIdx.x % GATHER_TILE;
    uint32_t column_tiles = (width + GATHER_TILE - 1) / GATHER_TILE;
    int64_t first_token = (int64_t)(blockIdx.x / column_tiles) * GATHER_TILE;
    int first_column = blockIdx.x % column_tiles * GATHER_TILE;
    bool along_tokens = llabs(s.token_stride) < llabs(s.column_stride);
#pragma unroll
    for (int i = 0; i < GATHER_TILE; i += STEP) {
        int across = i + threadIdx.x / GATHER_TILE;
        int t = along_tokens ? along : across, c = along_tokens ? across : along;
        if (first_token + t < s.num_tokens && first_column + c < width)
            tile[t][c] = *source<E>(s, first_token + t, first_column + c);
    }
    __syncthreads();
    if (first_column + along >= width)
        return;
    destination<E> to(s, first_column + along);
    for (int t = threadIdx.x / GATHER_TILE; t < GATHER_TILE; t += STEP)
        if (first_token + t < s.num_tokens)
            *to.at(first_token + t) = tile[t][along];
}

attnd_status_t launch(void (*kernel)(attnd_qkv_split_t), int64_t blocks, int threads,
                      const attnd_qkv_split_t &s, void *stream) {
    if (blocks > INT32_MAX)
        return INVALID("num_tokens is %lld, too many at this width for one launch; use fewer",
                       (long long)s.num_tokens);
    return cuda_launch(kernel, {(unsigned)blocks, threads}, stream, s);
}

template <typename E>
attnd_status_t split_elements(const attnd_qkv_split_t &s, void *stream) {
    constexpr int CHUNK = 16 / sizeof(E);
    int64_t width = total_width(s);
    uintptr_t pointers = (uintptr_t)s.mixed_qkv | (uintptr_t)s.q | (uintptr_t)s.k | (uintptr_t)s.v;
    bool chunked = pointers % 16 == 0 && (s.q_width | s.k_width | s.v_width) % CHUNK == 0;
    auto tiles = [&](int side) { return ceil_div(s.num_tokens, side) * ceil_div(width, side); };
    if (chunked && s.column_stride == 1 && s.token_stride % CHUNK == 0) {
        int64_t blocks = ceil_div(s.num_tokens * (width / CHUNK), THREADS);
        return launch(copy_rows<E>, blocks, THREADS, s, stream);
    }
    if (chunked && s.token_stride == 1 && (s.column_stride | s.num_tokens) % CHUNK == 0)
        return launch(transpose_tiles<E>, tiles(SIDE * CHUNK), SIDE * SIDE, s, stream);
    return launch(gather_tiles<E>, tiles(GATHER_TILE), THREADS, s, stream);
}

} // namespace

attnd_status_t qkv_split_portable(const attnd_qkv_split_t *split, void *stream) {
    return dtype_size(split->dtype) == 2 ? split_elements<uint16_t>(*split, stream)
                                         : split_elements<uint32_t>(*split, stream);
}
