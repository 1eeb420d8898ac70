/* The indexer's scores: the sum over heads of weights max(0, K Q^T). 16-bit operands, FP32 sums.
 * sm90.cu and portable.cu differ only in the product. docs/kernels/sparse.md derives the rest.
 *
 * Tile    A few tokens of one sequence, against 128 keys at a step. Keys are the products' rows and
 *         heads their columns, 64 at a time, so most of the sum over heads stays in a thread.
 * Blocks  Each lays the round's tiles end to end, and takes an equal share of their steps.
 * Warps   Eight, with 16 keys each. Keys go from global memory straight into the A operand,
 *         16 bytes at a time. That shuffles their columns, so Q's are shuffled alike.
 * Shared  The tile's Q and weights, and each token's keys and cost.
 * Sync    Two barriers of the block for each tile. */
#pragma once

#include "kernels/index/gpu.cuh"
#include "kernels/plan/threads.h"
#include "kernels/ptx/barrier.cuh"
#include "kernels/tile/tile.cuh"
#include "kernels/tile/tokens.cuh"

#ifndef DEPTH
#define DEPTH 1
#endif

constexpr int THREADS = 32 * INDEX_STEP_KEYS / WARP_ROWS;
constexpr int PART_HEADS = INDEX_PART_HEADS, PRODUCT_PARTS = 2,
              COLUMNS = PRODUCT_PARTS * PART_HEADS;
constexpr int Q_BYTES = 64 * KIB;
constexpr int TILE_COST = 8; /* of loading Q; a step costs 1, and 1 for each product */

/* DIM is head_dim, rounded up. */
template <int DIM>
struct shared_t {
    using q_tile = panel_tile<COLUMNS, DIM>;
    static constexpr int PRODUCTS = Q_BYTES / sizeof(q_tile), PARTS = PRODUCTS * PRODUCT_PARTS;
    static_assert(PARTS * PART_HEADS >= ATTND_INDEX_MAX_HEADS);

    q_tile q[PRODUCTS];
    alignas(16) float weights[PARTS][4][PART_HEADS / 4]; /* as the lanes of a quad need them */
    int32_t kv_starts[INDEX_ROUND_TOKENS], visible[INDEX_ROUND_TOKENS];
    int32_t tile_tokens[INDEX_ROUND_TOKENS]; /* 0 unless a tile starts here */
    int32_t costs_before[INDEX_ROUND_TOKENS + 1];
};

struct tile_t {
    int32_t first, num_parts, kv_start, num_keys;

    __device__ __forceinline__ int32_t steps() const {
        return (num_keys + INDEX_STEP_KEYS - 1) / INDEX_STEP_KEYS;
    }

    __device__ __forceinline__ int32_t step_cost() const {
        return 1 + (num_parts + PRODUCT_PARTS - 1) / PRODUCT_PARTS;
    }
};

/* ---- Sharing the work ---- */

template <int DIM>
__device__ __forceinline__ tile_t tile_at(const index_params &p, const shared_t<DIM> &shared,
                                          int32_t first) {
    int32_t tokens = shared.tile_tokens[first], keys = 0;
#pragma unroll 1
    for (int32_t i = 0; i < tokens; i++)
        keys = max(keys, shared.visible[first + i]);
    return {first, tokens * (int32_t)p.token_parts.divisor, shared.kv_starts[first], keys};
}

/* Whole block. Replaces each cost by the sum of those before it, and ends with a barrier. */
__device__ __forceinline__ void sum_costs(int32_t *costs, int count) {
    __shared__ uint32_t warp_sums[THREADS / 32];
    int each = (count + THREADS - 1) / THREADS, warp = threadIdx.x / 32;
    int first = min((int)threadIdx.x * each, count), end = min(first + each, count);
    uint32_t own = 0;
#pragma unroll 1
    for (int i = first; i < end; i++)
        own += costs[i];
    uint32_t upto = warp_inclusive_sum(own);
    if (lane_id() == 31)
        warp_sums[warp] = upto;
    __syncthreads();
    uint32_t sum =
        upto - own + __reduce_add_sync(ALL_LANES, lane_id() < warp ? warp_sums[lane_id()] : 0);
#pragma unroll 1
    for (int i = first; i < end; i++) {
        uint32_t cost = costs[i];
        costs[i] = sum;
        sum += cost;
    }
    __syncthreads();
}

/* Whole block. */
template <int DIM>
__device__ __forceinline__ void list_tiles(const index_params &p, shared_t<DIM> &shared) {
    int32_t most = p.token_parts.quotient(shared_t<DIM>::PARTS);
    FOR_EACH_THREAD (i, p.num_tokens) {
        int32_t token = p.first_token + i, last = p.kv_last ? p.kv_last[token] : INT32_MAX;
        token_place place = place_token(p.lengths, p.batch_size, p.usual_rows, token);
        int32_t visible = min(place.visible(token, p.causal), p.most_keys);
        bool starts = place.has(token) && (token - max(place.first_row, p.first_token)) % most == 0;
        shared.visible[i] = last < visible ? max(last + 1, 0) : visible;
        shared.kv_starts[i] = place.kv_start;
        shared.tile_tokens[i] =
            starts ? min(most, min(place.end_row - token, p.num_tokens - i)) : 0;
        if (blockIdx.x == 0)
            p.visible[i] = place.has(token) ? shared.visible[i] : INDEX_PADDING;
    }
    __syncthreads();
    FOR_EACH_THREAD (i, p.num_tokens + 1) {
        tile_t tile = i < p.num_tokens ? tile_at(p, shared, i) : tile_t{};
        shared.costs_before[i] = tile.num_keys ? TILE_COST + tile.steps() * tile.step_cost() : 0;
    }
    __syncthreads();
    sum_costs(shared.costs_before, p.num_tokens + 1);
}

/* ---- Loading ---- */

/* Whole block. Lane c of a quad holds the c-th 16 bytes of each 64 of a key, whereas a product
 * gives it the c-th pair of each chunk of Q. Rows past a token's heads keep what they had. */
template <bool FP8, int DIM>
__device__ __forceinline__ void load_queries(const index_params &p, shared_t<DIM> &shared,
                                             const tile_t &tile) {
    constexpr int CHUNKS = DIM / 8, ROWS = THREADS / CHUNKS, TOGETHER = PART_HEADS / ROWS;
    int chunk = threadIdx.x % CHUNKS, lane = FP8 ? chunk / 2 % 4 : chunk % 4;
    int first_chunk = FP8 ? chunk / 8 * 8 + chunk % 2 * 4 : chunk / 4 * 4;
    auto token_of = [&](int part) {
        return (int64_t)p.first_token + tile.first + p.token_parts.quotient(part);
    };
    int own_part = threadIdx.x / PART_HEADS, own_head = threadIdx.x % PART_HEADS;
    int weighted = p.token_parts.remainder(own_part) * PART_HEADS + own_head;
    float weight = own_part < tile.num_parts && weighted < p.num_heads
                       ? p.weights[token_of(own_part) * p.num_heads + weighted]
                       : 0;
#pragma unroll 1
    for (int first = 0; first < tile.num_parts; first += PRODUCT_PARTS) {
        uint4 values[PRODUCT_PARTS * TOGETHER] = {};
#pragma unroll
        for (int i = 0; i < PRODUCT_PARTS * TOGETHER; i++) {
            int part = first + i / TOGETHER;
            int head = p.token_parts.remainder(part) * PART_HEADS + i % TOGETHER * ROWS +
                       threadIdx.x / CHUNKS;
            const char *row = p.q + token_of(part) * p.q_token_bytes + head * p.q_head_bytes;
            if (part >= tile.num_parts || head >= p.num_heads || 8 * chunk >= p.head_dim)
                continue;
            if (FP8 && p.q_is_fp8)
                (uint2 &)values[i] = ((const uint2 *)row)[chunk];
            else
                values[i] = ((const uint4 *)row)[chunk];
        }
#pragma unroll
        for (int i = 0; i < PRODUCT_PARTS * TOGETHER; i++) {
            uint4 x = FP8 && p.q_is_fp8 ? widen_fp8x8<half>(values[i].x, values[i].y) : values[i];
            const uint32_t pairs[] = {x.x, x.y, x.z, x.w};
#pragma unroll
            for (int j = 0; j < 4; j++)
                *(uint32_t *)(shared.q[first / PRODUCT_PARTS].panels[0] + 4 * lane +
                              swizzle_128b(i * ROWS + threadIdx.x / CHUNKS, first_chunk + j,
                                           COLUMNS)) = pairs[j];
        }
    }
    if (own_part < tile.num_parts)
        shared.weights[own_part][own_head / 2 % 4][own_head / 8 * 2 + own_head % 2] = weight;
}

/* A thread's share of its two keys of a step. Those past the tile's repeat its last. */
template <bool FP8, int DIM>
struct key_pair {
    static constexpr int LOAD_COLUMNS = FP8 ? 16 : 8, LOADS = DIM / LOAD_COLUMNS / 4;
    uint4 bytes[2][LOADS] = {};
    float scales[2];

    static __device__ __forceinline__ uint32_t position(int step, int h) {
        return step * INDEX_STEP_KEYS + threadIdx.x / 32 * WARP_ROWS + threadIdx.x % 32 / 4 + 8 * h;
    }

    static __device__ __forceinline__ uint32_t key(const tile_t &tile, int step, int h) {
        return min(position(step, h), tile.num_keys - 1);
    }

    static __device__ __forceinline__ uint2 find(const index_params &p, const tile_t &tile,
                                                 int step) {
        auto page = [&](int h) {
            return (uint32_t)p.kv_indices[tile.kv_start + p.page_size.quotient(key(tile, step, h))];
        };
        return {page(0), page(1)};
    }

    __device__ __forceinline__ void load(const index_params &p, const tile_t &tile, int step,
                                         uint2 pages) {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            uint32_t place = p.page_size.remainder(key(tile, step, h));
            const char *page = p.k + (h ? pages.y : pages.x) * p.page_bytes;
            const char *own = page + place * p.key_bytes + threadIdx.x % 4 * 16;
#pragma unroll
            for (int i = 0; i < LOADS; i++)
                if ((int)(4 * i + threadIdx.x % 4) * LOAD_COLUMNS < p.head_dim)
                    bytes[h][i] = load_global_16(own + 64 * i);
            scales[h] =
                FP8 && p.scales_at ? ((const float *)(page + p.scales_at))[place] : p.k_scale;
        }
    }

    /* Gives the A operand. It takes the scales' signs, so that their sizes can wait for the sum. */
    template <typename T>
    __device__ __forceinline__ void widen(uint32_t (&a)[DIM / 4]) const {
#pragma unroll
        for (int i = 0; i < 2 * LOADS; i++) {
            int h = i % 2;
            uint4 x = bytes[h][i / 2];
            const uint32_t words[] = {x.x, x.y, x.z, x.w};
            uint32_t signs = scales[h] < 0 ? 0x80808080 : 0;
#pragma unroll
            for (int j = 0; j < LOAD_COLUMNS / 2; j++)
                a[i / 2 * LOAD_COLUMNS + 2 * j + h] =
                    FP8 ? widen_fp8x2<T>(words[j / 2] ^ signs, j % 2) : words[j % 4];
        }
    }
};

/* ---- Scoring ---- */

/* Adds this thread's columns of a part that has `heads`. The others may hold anything. */
__device__ __forceinline__ void add_heads(float (&sums)[2], const float *products,
                                          const float (&own_weights)[PART_HEADS / 4], int heads) {
    float4 low = *(const float4 *)own_weights, high = *(const float4 *)(own_weights + 4);
    const float weights[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    auto add = [&](int i) {
        float &sum = sums[fragment_row(i)];
        sum = fmaf(weights[i / 4 * 2 + i % 2], relu(products[i]), sum);
    };
    if (heads >= PART_HEADS) {
#pragma unroll
        for (int i = 0; i < PART_HEADS / 2; i++)
            add(i);
        return;
    }
#pragma unroll
    for (int i = 0; i < PART_HEADS / 2; i++)
        if (fragment_column(i) + (int)threadIdx.x % 4 * 2 < heads)
            add(i);
}

/* Even lanes finish the thread's first key, and odd ones its second. */
template <typename Product, int DIM>
__device__ __forceinline__ void score_keys(const index_params &p, const shared_t<DIM> &shared,
                                           const tile_t &tile, uint32_t (&a)[DIM / 4],
                                           int32_t position, float scale) {
    int32_t token = tile.first, heads = p.num_heads;
    float sums[2] = {};
#pragma unroll 1
    for (int first = 0; first < tile.num_parts; first += PRODUCT_PARTS) {
        float products[COLUMNS / 2];
        Product::multiply(products, a, shared.q[first / PRODUCT_PARTS]);
#pragma unroll
        for (int i = 0; i < PRODUCT_PARTS; i++) {
            if (first + i >= tile.num_parts)
                break;
            add_heads(sums, &products[i * PART_HEADS / 2],
                      shared.weights[first + i][threadIdx.x % 4], heads);
            if ((heads -= PART_HEADS) > 0)
                continue;
            bool odd = threadIdx.x % 2;
            float sum =
                (odd ? sums[1] : sums[0]) + __shfl_xor_sync(ALL_LANES, odd ? sums[0] : sums[1], 1);
            uint32_t rank = rank_of(lanes_sum<2, 2>(sum) * scale);
            if (threadIdx.x % 4 < 2)
                p.ranks[(int64_t)token * p.most_keys + position] =
                    position < shared.visible[token] ? rank : NO_RANK;
            token++, heads = p.num_heads, sums[0] = sums[1] = 0;
        }
    }
}

/* Whole block. A step's keys are loaded while the one before is scored, and found a step earlier.
 */
template <typename Product, bool FP8, int DIM>
__device__ __forceinline__ void score_steps(const index_params &p, shared_t<DIM> &shared,
                                            const tile_t &tile, int begin, int end) {
    using keys_t = key_pair<FP8, DIM>;
    constexpr int AHEAD = FP8 && DIM == 128 ? DEPTH : 1;
    keys_t keys[AHEAD];
    uint2 pages[AHEAD + 1];
#pragma unroll
    for (int i = 0; i <= AHEAD; i++)
        pages[i] = keys_t::find(p, tile, begin + i);
    __syncthreads();
    load_queries<FP8>(p, shared, tile);
    Product::publish_queries();
#pragma unroll
    for (int i = 0; i < AHEAD; i++)
        keys[i].load(p, tile, begin + i, pages[i]);
    __syncthreads();
#pragma unroll 1
    for (int first = begin; first < end; first += AHEAD) {
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            int step = first + i;
            if (step >= end)
                break;
            uint32_t a[DIM / 4];
            keys[i].template widen<typename Product::value_t>(a);
            float scale = fabsf(threadIdx.x % 2 ? keys[i].scales[1] : keys[i].scales[0]);
            uint2 found = pages[AHEAD];
            pages[AHEAD] = keys_t::find(p, tile, step + AHEAD + 1);
            if (step + AHEAD < end)
                keys[i].load(p, tile, step + AHEAD, found);
            score_keys<Product>(p, shared, tile, a, keys_t::position(step, threadIdx.x % 2), scale);
        }
    }
}

template <typename Product, bool FP8, int DIM>
__global__ void __launch_bounds__(THREADS, DIM > 128 ? 1 : 2)
    index_scores_kernel(const __grid_constant__ index_params p) {
    auto &shared = dynamic_shared<shared_t<DIM>>();
    follow_previous_kernel();
    list_tiles(p, shared);
    const int32_t *before = shared.costs_before;
    int32_t share = (before[p.num_tokens] + gridDim.x - 1) / gridDim.x;
    int32_t begin = uniform(share) * blockIdx.x, end = begin + uniform(share), i = 0;
    for (int32_t left = p.num_tokens; left > 1; left -= left / 2)
        i += before[i + left / 2] <= begin ? left / 2 : 0;
    for (i = uniform(i); i < p.num_tokens && uniform(before[i]) < end; i++) {
        tile_t tile = tile_at(p, shared, i);
        tile.num_parts = uniform(tile.num_parts);
        auto step_at = [&](int32_t cost) {
            int32_t into = max(cost - before[i] - TILE_COST, 0);
            return uniform(min((into + tile.step_cost() - 1) / tile.step_cost(), tile.steps()));
        };
        if (int first = step_at(begin), last = step_at(end); first < last)
            score_steps<Product, FP8>(p, shared, tile, first, last);
    }
}

/* FP8 queries become FP16, which holds them exactly. */
template <template <typename> class Product, int DIM>
index_scorer choose_scorer(const attnd_mla_index_problem_t &problem) {
    static_assert(sizeof(shared_t<DIM>) <= 99 * KIB &&
                  shared_t<DIM>::PARTS * PART_HEADS <= THREADS);
    bool bf16 = problem.dtype == ATTND_BF16;
    auto kernel = problem.kv_dtype == ATTND_FP8_E4M3
                      ? (bf16 ? index_scores_kernel<Product<bfloat16>, true, DIM>
                              : index_scores_kernel<Product<half>, true, DIM>)
                      : (bf16 ? index_scores_kernel<Product<bfloat16>, false, DIM>
                              : index_scores_kernel<Product<half>, false, DIM>);
    return {kernel, THREADS, DIM > 128 ? 1 : 2, sizeof(shared_t<DIM>)};
}
