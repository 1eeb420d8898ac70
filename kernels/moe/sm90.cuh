/* An experts' GEMM on Hopper; tile.cuh has the layout. Blocks persist, and take tiles from a
 * counter.
 *
 * Tile    128 weight rows x up to 288 tokens, which holds nearly every expert of a mean of 256. A
 *         narrow kernel takes up to 32 tokens, and runs two blocks on each SM, since expanding
 *         weights at the speed of DRAM takes 16 warps.
 * Stage   One step; in a narrow kernel, as many as make 128 bytes of each weight row.
 * Warps   0-3 load: weights by TMA, and gathered tokens and scales by cp.async. 4-7 and 8-11
 *         expand, multiply and store 64 weight rows each.
 * Cluster Wide tiles of contiguous rows may go in pairs, whose blocks take neighbouring weight rows
 *         and each multicast half of the tokens.
 * Shared  The control block, each group's staging for y, then as many stages as fit.
 * Sync    Loaders signal full[s], and put each tile's description beside its first stage. Every
 *         multiplying warp signals empty[s].
 */
#pragma once

#include "kernels/device/tensor_map.cuh"
#include "kernels/moe/tile.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/tile/ring.cuh"
#include "kernels/tile/tile.cuh"

namespace moe90 {

constexpr int GROUPS = 2, THREADS = (1 + GROUPS) * GROUP_THREADS, MAX_STAGES = 16;
constexpr int MAX_N = 256; /* of a wgmma, and of the rows that TMA moves at once */
enum { LOADERS_BARRIER = 1, FIRST_GROUP_BARRIER };

struct params {
    CUtensorMap w;
    CUtensorMap x[MOE_WIDE_TOKENS / MOE_SUBTILE]; /* x[i] moves a block's share of i + 1 subtiles */
    moe_gemm_t g;
    uint32_t stages, stage_bytes, scales_at; /* the scales follow a stage's weights and tokens */
    uint32_t tile_stages;                    /* that k takes */
    l2_policy w_policy;
    uint32_t cluster_size;
};

struct alignas(1024) control {
    barrier_ring<MAX_STAGES> ring;
    moe_tile tiles[MAX_STAGES];
    mbarrier_t drawn[2]; /* in a cluster: the next tile's number has come */
    uint4 next_tiles[2];
};

template <typename F, bool Narrow>
struct variant {
    using Format = F;
    static constexpr bool NARROW = Narrow, HAS_SCALES = F::FORMAT != ATTND_WEIGHTS_PLAIN;
    static constexpr bool FP8_TOKENS = HAS_SCALES && !F::EXPANDS;
    static constexpr int TOKENS = Narrow       ? MOE_NARROW_TOKENS
                                  : FP8_TOKENS ? MOE_WIDE_FP8_TOKENS
                                               : MOE_WIDE_TOKENS;
    static constexpr int STEPS = Narrow ? 128 / F::STEP_BYTES : 1; /* in a stage */
    static constexpr int ROW_BYTES = STEPS * F::STEP_BYTES, W_BYTES = MOE_TILE_ROWS * ROW_BYTES;
    static constexpr uint32_t SPAN_STAGES = SPAN / (STEPS * F::STEP);
    /* y leaves a subtile at a time, through one of a group's buffers. */
    static constexpr int BUFFERS = Narrow ? 1 : 2, BUFFER_BYTES = MOE_SUBTILE * 128;
    static constexpr int STAGES_AT = sizeof(control) + GROUPS * BUFFERS * BUFFER_BYTES;
    /* Plain weights leave the loaders enough registers to start all of a step's copies at once. */
    static constexpr int LOADER_REGISTERS = Narrow ? 32 : HAS_SCALES ? 56 : 88;
    static constexpr int GATHER_BATCH = TOKENS / 16 /
                                        (Narrow || !HAS_SCALES ? 1
                                         : FP8_TOKENS          ? 2
                                                               : 3);
    static constexpr int MULTIPLIER_REGISTERS = ((Narrow ? 240 : 504) - LOADER_REGISTERS) / GROUPS;
};

template <typename V>
__device__ __forceinline__ bool is_paired(const params &p) {
    return !V::NARROW && p.cluster_size > 1;
}

/* A warp's place in the ring, whose size is a run-time value. */
template <typename V>
struct cursor {
    const params &p;
    uint32_t base = uniform(shared_address(&dynamic_shared<control>()));
    uint32_t stage = 0, parity = 0, address = base + V::STAGES_AT;

    __device__ __forceinline__ void advance() {
        bool wraps = stage + 1 == p.stages;
        stage = wraps ? 0 : stage + 1;
        address = wraps ? base + V::STAGES_AT : address + p.stage_bytes;
        parity ^= wraps;
    }
    __device__ __forceinline__ control &shared() const {
        return *(control *)__cvta_shared_to_generic(base);
    }
    __device__ __forceinline__ mbarrier_t *full() const {
        return &shared().ring.full[stage];
    }
    __device__ __forceinline__ mbarrier_t *empty() const {
        return &shared().ring.empty[stage];
    }
    __device__ __forceinline__ void wait_full() const {
        mbarrier_wait(full(), parity);
        fence_async_shared(); /* wgmma reads what cp.async wrote */
    }
    __device__ __forceinline__ void wait_empty() const {
        mbarrier_wait(empty(), parity ^ 1);
    }
    __device__ __forceinline__ uint64_t tokens(int step) const {
        return wgmma_k_major(address + V::W_BYTES + step * p.g.tile_tokens * X_STEP_BYTES);
    }
    __device__ __forceinline__ uint32_t w_scales() const {
        return address + p.scales_at;
    }
    __device__ __forceinline__ uint32_t x_scales() const {
        return w_scales() + SCALE_TILE_BYTES;
    }
};

/* ---- Loading ---- */

/* Lays FP8 tokens' scales out so that a multiplying thread finds its four of every 16 together. */
template <typename V>
struct token_scale_copier {
    static constexpr int HELD = (V::TOKENS + GROUP_THREADS - 1) / GROUP_THREADS;
    uint32_t firsts[HELD];

    __device__ __forceinline__ token_scale_copier(const moe_gemm_t &g, const moe_tile &tile) {
#pragma unroll
        for (int i = 0; i < HELD && V::FP8_TOKENS; i++)
            firsts[i] = token_of(g, tile, threadIdx.x + i * GROUP_THREADS);
    }

    __device__ __forceinline__ void copy(const moe_gemm_t &g, int tokens, uint32_t to,
                                         int step) const {
        uint32_t token = threadIdx.x, slot = (token & ~14) | (token & 6) << 1 | (token & 8) >> 2;
#pragma unroll
        for (int i = 0; i < HELD; i++)
            if ((int)token + i * GROUP_THREADS < tokens)
                cp_async_4(to + (slot + i * GROUP_THREADS) * 4,
                           g.x_scales + step +
                               (uint64_t)firsts[i] * (g.x_row_bytes / GEMM_SCALE_BLOCK));
    }
};

/* Rows that need no gathering are contiguous, so TMA loads them too: in halves, if they are too
 * many for one copy. The loop bounds the rate of short tiles, so it does as little as it can. */
template <typename V, bool Gathers, bool InHalves = false>
__device__ __forceinline__ void load_tile(const params &p, const moe_tile &tile, cursor<V> &at) {
    const moe_gemm_t &g = p.g;
    token_gatherer<V::TOKENS, V::GATHER_BATCH> tokens(g, tile);
    token_scale_copier<V> token_scales(g, tile);
    scale_copier<typename V::Format> scales(g, tile);
    int row = g.gated ? 0 : tile.column * MOE_TILE_ROWS, pair = g.gated ? tile.column * 8 : 0;
    int subtiles = (uint32_t)(tile.tokens + MOE_SUBTILE - 1) / MOE_SUBTILE;
    uint32_t x_bytes =
        Gathers ? 0
                : V::STEPS * (V::NARROW ? g.tile_tokens : subtiles * MOE_SUBTILE) * X_STEP_BYTES;
    int skipped = is_paired<V>(p) ? cluster_rank() * subtiles * MOE_SUBTILE / 2 : 0;
    bool is_first_warp = warp_index() == 0;
#pragma unroll 1
    for (uint32_t i = 0; i < p.tile_stages; i++, at.advance()) {
        at.wait_empty();
        if (is_first_warp && elect_one()) {
            if (i == 0)
                at.shared().tiles[at.stage] = tile;
            mbarrier_arrive_expect(at.full(), V::W_BYTES + x_bytes);
            tma_load(__cvta_shared_to_generic(at.address), &p.w,
                     {(int)i * V::ROW_BYTES, row, 0, pair, tile.expert}, at.full(), p.w_policy);
            void *x = __cvta_shared_to_generic(at.address + V::W_BYTES + skipped * X_STEP_BYTES);
            int from[] = {0, tile.first_row + skipped, (int)i * V::STEPS};
            if (!Gathers && !InHalves && is_paired<V>(p))
                tma_load_multicast(x, &p.x[subtiles - 1], from, at.full(), 0b11);
            else if (!Gathers)
                tma_load(x, &p.x[subtiles - 1], from, at.full());
            if constexpr (InHalves)
                tma_load((char *)x + V::TOKENS / 2 * X_STEP_BYTES, &p.x[subtiles - 1],
                         {0, tile.first_row + V::TOKENS / 2, (int)i}, at.full());
        }
        __syncwarp();
        if (V::HAS_SCALES && i % V::SPAN_STAGES == 0)
            scales.copy_next_span(g, at.w_scales());
        if constexpr (Gathers)
            tokens.template copy<V::STEPS>(g, at.address + V::W_BYTES, i * V::STEPS);
        if constexpr (V::FP8_TOKENS)
            token_scales.copy(g, tile.tokens, at.x_scales(), i);
        mbarrier_arrive_after_cp_async(at.full());
    }
}

/* Brings the start of a tile's weights and scales into L2. */
template <typename V>
__device__ __forceinline__ void prefetch_tile(const params &p, const moe_tile &tile) {
    constexpr uint32_t BYTES = 512;
    const moe_gemm_t &g = p.g;
    int row = weight_row(g, tile, threadIdx.x);
    if (tile.tokens > 0 && row >= 0) {
        bulk_prefetch(g.w + ((int64_t)tile.expert * g.n + row) * g.w_row_bytes,
                      min(g.w_row_bytes, BYTES), p.w_policy);
        if constexpr (V::HAS_SCALES)
            prefetch_l2(scales_of_row<typename V::Format>(g, tile.expert, row));
    }
    __syncwarp();
}

/* Gives all loaders the number that the cluster's first thread has. A pair's tiles fill the whole
 * ring, so neither block can be two rounds ahead of the other. */
template <typename V>
__device__ __forceinline__ uint32_t share_number(const params &p, control &shared, uint32_t round,
                                                 uint32_t number) {
    uint4 *slot = &shared.next_tiles[round % 2];
    if (is_paired<V>(p)) {
        for (uint32_t rank = 0; rank < 2 && threadIdx.x == 0 && cluster_rank() == 0; rank++) {
            mbarrier_arrive_expect_remote(&shared.drawn[round % 2], sizeof *slot, rank);
            store_remote_16(slot, {number}, &shared.drawn[round % 2], rank);
        }
        mbarrier_wait(&shared.drawn[round % 2], round / 2 % 2);
        __syncwarp();
    } else {
        if (threadIdx.x == 0)
            slot->x = number;
        named_barrier_sync(LOADERS_BARRIER, GROUP_THREADS);
    }
    return slot->x;
}

/* Each tile draws one number from the counter, so the last draw can set that back to zero. Routing
 * ended before the kernel that precedes the down GEMM began, so that need not wait to find a tile.
 */
template <typename V>
__device__ __forceinline__ void load_tiles(const params &p) {
    const moe_gemm_t &g = p.g;
    if (g.gated)
        wait_for_previous_kernel();
    tile_range range(g);
    auto own_tile = [&](uint32_t index) {
        moe_tile tile = range.at(g, index);
        tile.column = tile.column * p.cluster_size + cluster_rank();
        return tile;
    };
    moe_tile tile = own_tile(cluster_index());
    if (!g.gated)
        prefetch_tile<V>(p, tile);
    follow_previous_kernel();

    cursor<V> at{p};
    uint32_t clusters = gridDim.x >> is_paired<V>(p);
    for (uint32_t round = 0; tile.tokens > 0; round++) {
        uint32_t drawn = 0;
        if (threadIdx.x == 0 && cluster_rank() == 0 && range.count > clusters)
            drawn = atomicInc(g.tile_counter, range.count - 1);
        if (g.token_of_row)
            load_tile<V, true>(p, tile, at);
        else if (V::TOKENS > MAX_N && tile.tokens > MAX_N && !is_paired<V>(p))
            load_tile<V, false, true>(p, tile, at);
        else
            load_tile<V, false>(p, tile, at);
        tile = own_tile(share_number<V>(p, at.shared(), round, clusters + drawn));
    }
    at.wait_empty();
    if (threadIdx.x == 0) {
        at.shared().tiles[at.stage].tokens = 0;
        mbarrier_arrive(at.full());
    }
    cp_async_commit();
    cp_async_wait<0>();
    mbarrier_arrive(at.full());
    /* The block must outlive the last signals from its peer. */
#pragma unroll 1
    for (uint32_t i = 1; i < p.stages && is_paired<V>(p); i++) {
        at.advance();
        at.wait_empty();
    }
}

/* ---- Multiplying. Each function sums one tile, with N tokens. ---- */

/* Whole warp. Frees a stage in every block of the cluster. */
template <typename V>
__device__ __forceinline__ void release_if(bool releases, const cursor<V> &at, mbarrier_t *empty) {
    if constexpr (V::NARROW)
        mbarrier_arrive_if(releases & elect_one(), empty);
    else
        mbarrier_arrive_remote_if(releases && (uint32_t)lane_id() < at.p.cluster_size, empty,
                                  lane_id() % 2 & (at.p.cluster_size - 1));
}

/* Starts a product along k. The widest tile takes two instructions. */
template <typename T, int N, typename Weights>
__device__ __forceinline__ void issue_product(float *sums, Weights w, uint64_t x, bool accumulate) {
    constexpr int WIDTH = N > MAX_N ? N / 2 : N;
#pragma unroll
    for (int first = 0; first < N; first += WIDTH)
        wgmma<T, WIDTH>(sums + first / 2, w, wgmma_advance(x, first * X_STEP_BYTES), accumulate);
}

/* Starts a step's products with weights that the tensor cores read from the stage. */
template <typename T, int N, typename V>
__device__ __forceinline__ void issue_step(float *sums, const cursor<V> &at, int warp,
                                           bool accumulate) {
    uint64_t w = wgmma_k_major(at.address + warp / GROUP_WARPS * (V::W_BYTES / GROUPS));
    uint64_t x = at.tokens(0);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < STEP_PRODUCTS; i++)
        issue_product<T, N>(sums, wgmma_advance(w, 32 * i), wgmma_advance(x, 32 * i),
                            accumulate || i > 0);
    wgmma_commit();
}

template <int N, typename V>
__device__ __forceinline__ void sum_plain(float (&sums)[N / 2], cursor<V> &at, int warp) {
    mbarrier_t *previous = at.empty();
    uint32_t i = 0;
    wgmma_pin(sums);
#pragma unroll 1
    do {
        at.wait_full();
        issue_step<typename V::Format::type, N>(sums, at, warp, true);
        wgmma_wait<1>();
        release_if(i > 0, at, previous);
        previous = at.empty();
        at.advance();
    } while (++i < at.p.tile_stages);
    wgmma_wait<0>();
    wgmma_pin(sums);
    release_if(true, at, previous);
}

/* A step is expanded while the one before it is multiplied. No product stays pending from one round
 * of the loop to the next, or the assembler would reserve its registers for the whole kernel. */
template <int N, typename V>
__device__ __forceinline__ void sum_expanding(float (&sums)[N / 2], cursor<V> &at,
                                              const moe_tile &tile, int warp) {
    quantised_rows<typename V::Format, V::ROW_BYTES> weights(at.p.g, tile, warp);
    uint32_t even[4 * STEP_PRODUCTS], odd[4 * STEP_PRODUCTS], stage = 0;
    auto expand = [&](auto &to, int step) {
        if (step == 0)
            at.wait_full();
        if (step == 0 && stage % V::SPAN_STAGES == 0)
            weights.load_scales(at.p.g, at.w_scales());
        weights.expand(to, at.address, step, stage % V::SPAN_STAGES * V::STEPS + step);
    };
    /* Tells whether that was the last step. */
    auto multiply = [&](auto &current, auto &next, int step) {
        uint64_t x = at.tokens(step);
        wgmma_pin(current);
        wgmma_pin(sums);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < STEP_PRODUCTS; i++)
            issue_product<typename V::Format::type, N>(sums, current + 4 * i,
                                                       wgmma_advance(x, 32 * i), true);
        wgmma_commit();

        mbarrier_t *empty = at.empty();
        bool ends_stage = step == V::STEPS - 1;
        if (ends_stage)
            at.advance(), stage++;
        bool is_last = ends_stage && stage == at.p.tile_stages;
        if (!is_last) {
            expand(next, (step + 1) % V::STEPS);
            wgmma_pin(next);
        }
        wgmma_wait<0>();
        wgmma_pin(sums);
        if (ends_stage)
            release_if(true, at, empty);
        return is_last;
    };
    expand(even, 0);
    do {
        if constexpr (V::STEPS == 4)
            multiply(even, odd, 0), multiply(odd, even, 1);
    } while (!multiply(even, odd, V::STEPS > 1 ? V::STEPS - 2 : 0) &&
             !multiply(odd, even, V::STEPS - 1));
}

/* For eight tokens mma.sync keeps up, and lets the compiler overlap a stage's steps. */
template <typename V>
__device__ __forceinline__ void sum_few(float (&sums)[4], cursor<V> &at, const moe_tile &tile,
                                        int warp) {
    quantised_rows<typename V::Format, V::ROW_BYTES> weights(at.p.g, tile, warp);
    uint32_t lane = threadIdx.x % 32, x_offset = V::W_BYTES + swizzle_128b(lane % 8, lane / 8, 0);
    auto sum_stage = [&](uint32_t stage, bool must_finish) {
        weights.must_finish = must_finish;
#pragma unroll
        for (int step = 0; step < V::STEPS; step++) {
            uint32_t panel = at.address + step * at.p.g.tile_tokens * X_STEP_BYTES;
            uint32_t x[2 * STEP_PRODUCTS], operands[4 * STEP_PRODUCTS];
            ldmatrix_x4(x, panel + x_offset);
            ldmatrix_x4(x + 4, panel + (x_offset ^ 64));
            weights.expand(operands, at.address, step, stage % V::SPAN_STAGES * V::STEPS + step);
#pragma unroll
            for (int i = 0; i < STEP_PRODUCTS; i++)
                mma_16x8x16<typename V::Format::type>(sums, operands + 4 * i, x[2 * i],
                                                      x[2 * i + 1]);
        }
    };
#pragma unroll 1
    for (uint32_t stage = 0; stage < at.p.tile_stages; stage++, at.advance()) {
        mbarrier_wait(at.full(), at.parity);
        if (stage % V::SPAN_STAGES == 0)
            weights.load_scales(at.p.g, at.w_scales());
        if (weights.must_finish) /* one branch for the stage, in place of one in every step */
            sum_stage(stage, true);
        else
            sum_stage(stage, false);
        __syncwarp();
        release_if(true, at, at.empty());
    }
}

/* Each step's FP8 sums are scaled and added to the totals, by one group while the other multiplies.
 */
template <int N, typename V>
__device__ __forceinline__ void sum_scaling(float (&sums)[N / 2], cursor<V> &at,
                                            const moe_tile &tile, int warp) {
    quantised_rows<typename V::Format, V::ROW_BYTES> weights(at.p.g, tile, warp);
#pragma unroll 1
    for (uint32_t i = 0; i < at.p.tile_stages; i++, at.advance()) {
        float fresh[N / 2], of_row[2];
        at.wait_full();
        issue_step<__nv_fp8_e4m3, N>(fresh, at, warp, false);
        if (i % 2 == 0)
            weights.load_scales(at.p.g, at.w_scales());
#pragma unroll
        for (int row = 0; row < 2; row++)
            of_row[row] = i % 2 ? weights.rows[row].scales.y : weights.rows[row].scales.x;
        wgmma_wait<0>();
        wgmma_pin(fresh);
#pragma unroll
        for (int first = 0; first < N / 2; first += 8) {
            uint4 four = load_shared_16(at.x_scales() + (first / 2 + threadIdx.x % 4) * 16);
            uint32_t of_token[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int j = 0; j < 8 && j < N / 2; j++) {
                float scale = __uint_as_float(of_token[j / 4 * 2 + j % 2]) * of_row[j / 2 % 2];
                sums[first + j] = fmaf(fresh[first + j], scale, sums[first + j]);
            }
        }
        wgmma_pin(sums);
        __syncwarp();
        release_if(true, at, at.empty());
    }
}

/* ---- Storing ---- */

using plain_buffer = shared_tile<MOE_SUBTILE, 128>; /* a group's 64 columns of each token */
using gated_buffer = shared_tile<MOE_SUBTILE, 64>;  /* or its 32 */

/* Transposes a subtile into a buffer. */
template <typename Format>
__device__ __forceinline__ void stage_subtile(const moe_gemm_t &g,
                                              const row_finisher<Format> &finisher,
                                              const float *sums, uint32_t to) {
    uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32 % GROUP_WARPS, pairs[4];
    if (g.gated) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = finisher.gated(g, sums + 4 * i);
        return stmatrix_x4_trans(gated_buffer{to}.at(lane, warp), pairs);
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = finisher.plain(sums + 8 * half + i / 2 * 4, i % 2);
        stmatrix_x4_trans(
            plain_buffer{to}.at(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2, 16 * half, 0),
            pairs);
    }
}

/* Threads store, since TMA would hold these small buffers for too long, and larger ones would cost
 * the widest tile a stage. With two, the one barrier of a round also tells that the other is free.
 */
template <typename V, int Sums>
__device__ __forceinline__ void store_tile(const cursor<V> &at, const moe_tile &tile,
                                           const row_finisher<typename V::Format> &finisher,
                                           const float (&sums)[Sums], int warp, uint32_t &rounds) {
    const moe_gemm_t &g = at.p.g;
    uint32_t group = warp / GROUP_WARPS, thread = threadIdx.x % GROUP_THREADS;
    uint32_t row = g.gated ? thread / 4 : thread / 8, chunk = g.gated ? thread % 4 : thread % 8;
    uint32_t offset = g.gated ? gated_buffer::offset(row, chunk) : plain_buffer::offset(row, chunk);
    int column = (tile.column * GROUPS + group) * (g.gated ? 32 : 64) + chunk * CHUNK;
    int rows = column < g.y_width ? tile.tokens - row : 0;
    uint16_t *to = g.y + (int64_t)(tile.first_row + row) * g.y_width + column;
#pragma unroll
    for (int first = 0; first < 2 * Sums; first += MOE_SUBTILE) {
        uint32_t buffer = at.base + sizeof(control) +
                          (group * V::BUFFERS + rounds++ % V::BUFFERS) * V::BUFFER_BYTES;
        if constexpr (V::BUFFERS == 1)
            named_barrier_sync(FIRST_GROUP_BARRIER + group, GROUP_THREADS);
        stage_subtile(g, finisher, sums + first / 2, buffer);
        named_barrier_sync(FIRST_GROUP_BARRIER + group, GROUP_THREADS);
#pragma unroll
        for (int token = 0; token < MOE_SUBTILE; token += 16)
            if (token == 0 || !g.gated)
                store_global_16_if(first + token < rows, to + (int64_t)(first + token) * g.y_width,
                                   load_shared_16(buffer + offset + token * plain_buffer::PITCH));
    }
    __syncwarp(); /* without it the compiler takes the whole loop for divergent */
}

/* Runs the code whose N fits the tile. */
template <typename V, int N = V::TOKENS>
__device__ __forceinline__ void multiply_tile(cursor<V> &at, const moe_tile &tile, int warp,
                                              uint32_t &rounds) {
    constexpr int NARROWER = V::NARROW ? N / 2 : N - MOE_SUBTILE;
    if constexpr (NARROWER >= 8)
        if (tile.tokens <= NARROWER)
            return multiply_tile<V, NARROWER>(at, tile, warp, rounds);
    row_finisher<typename V::Format> finisher(at.p.g, tile, warp);
    float sums[N / 2] = {};
    if constexpr (V::FP8_TOKENS)
        sum_scaling<N>(sums, at, tile, warp);
    else if constexpr (V::Format::FORMAT == ATTND_WEIGHTS_MXFP4 && N == 8)
        sum_few(sums, at, tile, warp);
    else if constexpr (V::Format::EXPANDS)
        sum_expanding<N>(sums, at, tile, warp);
    else
        sum_plain<N>(sums, at, warp);
    float subtiles[N < MOE_SUBTILE ? MOE_SUBTILE / 2 : N / 2] = {};
    memcpy(subtiles, sums, sizeof sums);
    finisher.widen_biases(at.p.g);
    store_tile(at, tile, finisher, subtiles, warp, rounds);
}

template <typename V>
__device__ __forceinline__ void multiply_tiles(const params &p, int warp) {
    follow_previous_kernel();
    uint32_t rounds = 0;
    for (cursor<V> at{p};;) {
        mbarrier_wait(at.full(), at.parity);
        moe_tile tile = at.shared().tiles[at.stage];
        tile.tokens = uniform(tile.tokens);
        if (tile.tokens == 0)
            break;
        multiply_tile(at, tile, warp, rounds);
    }
}

template <typename V>
__global__ void __launch_bounds__(THREADS, V::NARROW ? 2 : 1)
    expert_gemm(const __grid_constant__ params p) {
    int warp = warp_index();
    if (warp == GROUP_WARPS && elect_one()) {
        dynamic_shared<control>().ring.init(GROUP_THREADS + 1,
                                            p.cluster_size * GROUPS * GROUP_WARPS);
        for (mbarrier_t &drawn : dynamic_shared<control>().drawn)
            mbarrier_init(&drawn, 1);
        mbarrier_fence_init();
        tma_prefetch_map(&p.w);
    }
    if (is_paired<V>(p))
        cluster_sync();
    else
        __syncthreads();
    if (warp < GROUP_WARPS) {
        warpgroup_shrink_registers<V::LOADER_REGISTERS>();
        load_tiles<V>(p);
    } else {
        warpgroup_grow_registers<V::MULTIPLIER_REGISTERS>();
        multiply_tiles<V>(p, warp - GROUP_WARPS);
    }
}

} // namespace moe90
