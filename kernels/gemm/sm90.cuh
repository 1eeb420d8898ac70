/* y^T[n, tokens] = w[n, k] x[tokens, k]^T for each segment, in one persistent launch on Hopper.
 *
 * The operands are swapped: weight rows are wgmma's fixed M and tokens its N, so a tile costs what
 * its tokens need, in pieces of 32, however ragged the segments are. Shapes are run-time values.
 *
 * Tile    64 or 128 weight rows x up to 256 tokens; a stage holds 128 bytes of k.
 * Warps   0 finds the tiles and loads them; 1-2 load block scales; 4-7 and 8-11 each multiply and
 *         store 64 weight rows.
 * Cluster Its blocks take neighbouring weight rows, and each multicasts a share of the tokens.
 * Shared  the control block, each group's output staging, then as many stages as fit.
 * Sync    The loader signals full[s], and puts each tile's description beside its first stage.
 *         Every multiplying warp signals empty[s] in every block of the cluster. */
#pragma once

#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/schedule.cuh"
#include "kernels/profile/record.cuh"
#include "kernels/ptx/mma.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace gemm90 {

constexpr int GROUP_THREADS = 128, THREADS = (1 + GEMM_MAX_GROUPS) * GROUP_THREADS;
constexpr int MAX_STAGES = 16, MAX_PIECES = GEMM_MAX_TOKENS / GEMM_PIECE, SCALE_WARPS = 2;
constexpr int GROUP_BYTES = GEMM_GROUP_ROWS * GEMM_STEP_BYTES; /* of w in a stage */
constexpr int PIECE_BYTES = GEMM_PIECE * GEMM_STEP_BYTES;      /* of x in a stage, and of y */
constexpr int PIECE_SUMS = GEMM_PIECE / 2;                     /* in each thread */

/* The tensor cores keep only about 14 bits of an FP8 sum. Unless it is `direct`, each step's sum
 * starts afresh and is added to an FP32 total, as it is or times its block scales. */
enum class summing { direct, promoted, scaled };

/* How many pieces of y a group stages at once; block scales take the room of two. */
__host__ __device__ constexpr int staged_pieces(summing mode) {
    return mode == summing::scaled ? 2 : 4;
}

template <typename T, summing Summing, major Weights = major::k>
struct variant {
    using type = T;
    static constexpr summing sums = Summing;
    static constexpr major weights = Weights;
    static constexpr bool is_fp8 = sizeof(T) == 1;
    static constexpr int step_elements = GEMM_STEP_BYTES / sizeof(T);
};

struct params {
    CUtensorMap w, x, y;
    tile_schedule schedule;
    int groups, cluster, stages;
    /* Shared memory, in bytes. Block scales are [stages][schedule.tokens]. */
    uint32_t staging_bytes, stages_at, stage_bytes, block_scales_at;
    attnd_dtype_t out_dtype;
    bool gated;
    int n;
    float *y_fp32;
    gemm_scales scales;
    uint32_t *counters; /* [blocks][groups] */
    float4 *partials;   /* [blocks][groups][tokens / 8][GROUP_THREADS] */
    profile_buffer profile;
    int knobs[8];
};

struct alignas(1024) control {
    mbarrier_t full[MAX_STAGES], empty[MAX_STAGES];
    gemm_tile tiles[MAX_STAGES];
    float token_scales[GEMM_MAX_GROUPS][GEMM_MAX_TOKENS];
};

__device__ __forceinline__ char *shared_memory() {
    extern __shared__ __align__(1024) char memory[];
    return memory;
}

__device__ __forceinline__ control &shared_control() {
    return *(control *)shared_memory();
}

/* Tells the compiler that the whole warp has this value, which keeps what follows from it, such as
 * descriptors, in uniform registers. */
__device__ __forceinline__ int uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

/* A place in the ring of stages. */
struct cursor {
    uint32_t stage = 0, parity = 0;

    __device__ void advance(const params &p) {
        if (++stage == p.stages) {
            stage = 0;
            parity ^= 1;
        }
    }
    __device__ mbarrier_t *full() const {
        return &shared_control().full[stage];
    }
    __device__ void wait_full() const {
        mbarrier_wait(full(), parity);
    }
    __device__ void wait_empty() const {
        mbarrier_wait(&shared_control().empty[stage], parity ^ 1);
    }
    __device__ char *weights(const params &p) const {
        return shared_memory() + p.stages_at + stage * p.stage_bytes;
    }
    __device__ char *tokens(const params &p) const {
        return weights(p) + p.groups * GROUP_BYTES;
    }
    __device__ float *block_scales(const params &p) const {
        return (float *)(shared_memory() + p.block_scales_at) + stage * p.schedule.tokens;
    }
};

__device__ __forceinline__ int first_weight_row(const params &p, const gemm_tile &tile) {
    return (tile.column * p.cluster + cluster_rank()) * p.groups * GEMM_GROUP_ROWS;
}

/* Where a token's scale is kept, so that a thread finds its four of every 16 side by side. */
__device__ __forceinline__ int scale_slot(int token) {
    return (token & ~14) | (token & 6) << 1 | (token & 8) >> 2;
}

/* ---- Loading ---- */

template <typename V>
__device__ __forceinline__ void load_weights(const params &p, const gemm_tile &tile, int k,
                                             const cursor &at) {
    int row = first_weight_row(p, tile);
    l2_policy policy = tile.shares_weights || p.knobs[0] ? L2_EVICT_NORMAL : L2_EVICT_FIRST;
    if constexpr (V::weights == major::k) {
        tma_load(at.weights(p), &p.w, {k, 0, 0, row / 16, tile.weight}, at.full(), policy);
    } else {
#pragma unroll 1
        for (int group = 0; group < p.groups; group++)
            tma_load(at.weights(p) + group * GROUP_BYTES, &p.w,
                     {row + group * GEMM_GROUP_ROWS, k, tile.weight}, at.full(), policy);
    }
}

__device__ __forceinline__ void load_tokens(const params &p, const gemm_tile &tile, int k,
                                            const cursor &at) {
    l2_policy policy = p.knobs[1] ? L2_EVICT_LAST : L2_EVICT_NORMAL;
#pragma unroll 1
    for (int piece = cluster_rank(); piece < tile.pieces(); piece += p.cluster) {
        char *to = at.tokens(p) + piece * PIECE_BYTES;
        int token = tile.first_token + piece * GEMM_PIECE;
        if (p.cluster == 1)
            tma_load(to, &p.x, {k, token}, at.full(), policy);
        else
            tma_load_multicast(to, &p.x, {k, token}, at.full(), (1 << p.cluster) - 1, policy);
    }
}

template <typename V, bool Profile>
__device__ __forceinline__ void load_tiles(const params &p, recorder<Profile> &trace) {
    tile_walker walker(p.schedule, cluster_index());
    cluster_wait();
    cursor at;
    for (gemm_tile tile; (tile = walker.next()).tokens;) {
        trace.begin(EVENT_ISSUE_LOAD_TILE);
        uint32_t bytes = p.groups * GROUP_BYTES + tile.pieces() * PIECE_BYTES;
#pragma unroll 1
        for (int step = 0; step < tile.steps; step++, at.advance(p)) {
            at.wait_empty();
            if (elect_one()) {
                if (step == 0)
                    shared_control().tiles[at.stage] = tile;
                mbarrier_arrive_expect(at.full(), bytes);
                int k = (tile.first_step + step) * V::step_elements;
                load_weights<V>(p, tile, k, at);
                load_tokens(p, tile, k, at);
            }
        }
        trace.end(EVENT_ISSUE_LOAD_TILE);
    }
    at.wait_empty();
    if (elect_one()) {
        shared_control().tiles[at.stage].tokens = 0;
        mbarrier_arrive(at.full());
    }
    /* The block must outlive the last signals from its peers. */
#pragma unroll 1
    for (int i = 1; i < p.stages; i++) {
        at.advance(p);
        at.wait_empty();
    }
}

/* Gives each stage the product of its two block scales, for every token. */
__device__ __forceinline__ void load_block_scales(const params &p) {
    constexpr int LOADERS = SCALE_WARPS * 32, EACH = GEMM_MAX_TOKENS / LOADERS;
    int thread = threadIdx.x - 32;
    tile_walker walker(p.schedule, cluster_index());
    cluster_wait();
    cursor at;
    for (gemm_tile tile; (tile = walker.next()).tokens;) {
#pragma unroll 1
        for (int step = tile.first_step; step < tile.first_step + tile.steps; step++) {
            int row = first_weight_row(p, tile);
            float w = p.scales.w.of_step<GEMM_SCALE_BLOCK>(tile.weight, row, step), x[EACH];
#pragma unroll
            for (int i = 0; i < EACH; i++) {
                int token = min(i * LOADERS + thread, tile.tokens - 1);
                x[i] = p.scales.x.of_step<1>(0, tile.first_token + token, step);
            }
            at.wait_empty();
#pragma unroll
            for (int i = 0; i < EACH; i++)
                if (i * LOADERS + thread < tile.tokens)
                    at.block_scales(p)[i * LOADERS + scale_slot(thread)] = x[i] * w;
            mbarrier_arrive(at.full());
            at.advance(p);
        }
    }
    at.wait_empty();
    mbarrier_arrive(at.full());
}

/* ---- Multiplying. `sums` is wgmma's D: rows are weight rows, and columns tokens. ---- */

using sums_t = float[MAX_PIECES * PIECE_SUMS];

template <int Count>
__device__ __forceinline__ void pin(float *sums) {
    wgmma_pin(*(float(*)[Count])sums);
}

__device__ __forceinline__ void release(const params &p, uint32_t stage) {
    if (lane_id() < p.cluster)
        mbarrier_arrive_remote(&shared_control().empty[stage], lane_id());
}

/* Starts one stage's products with N tokens from `first_token` on. */
template <typename V, int N>
__device__ __forceinline__ void issue_step(const params &p, int group, const cursor &at,
                                           int first_token, float *sums, bool accumulate) {
    constexpr bool k_major = V::weights == major::k;
    const char *weights = at.weights(p) + group * GROUP_BYTES;
    uint64_t w = k_major ? wgmma_k_major(weights) : wgmma_mn_major(weights, GROUP_BYTES);
    uint64_t x = wgmma_advance(wgmma_k_major(at.tokens(p)), first_token * GEMM_STEP_BYTES);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < GEMM_STEP_BYTES / 32; i++)
        wgmma<typename V::type, N, V::weights>(sums, wgmma_advance(w, i * (k_major ? 32 : 2048)),
                                               wgmma_advance(x, i * 32), accumulate || i > 0);
    wgmma_commit();
}

template <typename V, int N>
__device__ __forceinline__ void sum_directly(const params &p, int group, int steps, cursor &at,
                                             float (&totals)[N / 2]) {
    wgmma_pin(totals);
    uint32_t previous = 0;
    int step = 0;
#pragma unroll 1
    do {
        at.wait_full();
        issue_step<V, N>(p, group, at, 0, totals, true);
        wgmma_wait<1>();
        if (step > 0)
            release(p, previous);
        previous = at.stage;
        at.advance(p);
    } while (++step < steps);
    wgmma_wait<0>();
    wgmma_pin(totals);
    release(p, previous);
}

/* Calls update(i, scale) for each of a thread's first Count sums, with its token's scale. */
template <int Count, typename Update>
__device__ __forceinline__ void with_token_scales(const float *scales, Update update) {
#pragma unroll
    for (int i = 0; i < Count; i += 8) {
        float4 four = ((const float4 *)scales)[i / 2 + lane_id() % 4];
        float scale[8] = {four.x, four.y, four.x, four.y, four.z, four.w, four.z, four.w};
#pragma unroll
        for (int j = 0; j < 8; j++)
            update(i + j, scale[j]);
    }
}

/* One group adds while the other multiplies. Wide tiles go in halves, for want of registers. */
template <typename V, int N>
__device__ __forceinline__ void sum_promoting(const params &p, int group, int steps, cursor &at,
                                              float (&totals)[N / 2]) {
    constexpr int PASSES = N > 128 ? 2 : 1, WIDTH = N / PASSES;
#pragma unroll 1
    for (int step = 0; step < steps; step++, at.advance(p)) {
        at.wait_full();
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            float fresh[WIDTH / 2], *total = totals + pass * WIDTH / 2;
            issue_step<V, WIDTH>(p, group, at, pass * WIDTH, fresh, false);
            wgmma_wait<0>();
            wgmma_pin(fresh);
            if constexpr (V::sums == summing::scaled) {
                with_token_scales<WIDTH / 2>(
                    at.block_scales(p) + pass * WIDTH,
                    [&](int i, float scale) { total[i] = fmaf(fresh[i], scale, total[i]); });
                __syncwarp();
            }
            if (pass == PASSES - 1)
                release(p, at.stage);
            if constexpr (V::sums == summing::promoted) {
#pragma unroll
                for (int i = 0; i < WIDTH / 2; i++)
                    total[i] += fresh[i];
            }
            pin<WIDTH / 2>(total);
        }
    }
}

/* Runs the loop whose N fits the tile. */
template <typename V, int Pieces = MAX_PIECES>
__device__ __forceinline__ void multiply(const params &p, int group, const gemm_tile &tile,
                                         cursor &at, sums_t &sums) {
    if constexpr (Pieces > 1)
        if (tile.pieces() < Pieces)
            return multiply<V, Pieces - 1>(p, group, tile, at, sums);
    constexpr int N = Pieces * GEMM_PIECE;
    float totals[N / 2] = {};
    if constexpr (V::sums == summing::direct)
        sum_directly<V, N>(p, group, tile.steps, at, totals);
    else
        sum_promoting<V, N>(p, group, tile.steps, at, totals);
#pragma unroll
    for (int i = 0; i < MAX_PIECES * PIECE_SUMS; i++)
        sums[i] = i < N / 2 ? totals[i] : 0;
}

/* ---- Finishing a tile ---- */

/* Calls visit(piece) for each of the tile's pieces, as a constant that can index registers. */
template <typename Visit>
__device__ __forceinline__ void for_each_piece(const gemm_tile &tile, Visit visit) {
#pragma unroll
    for (int piece = 0; piece < MAX_PIECES; piece++) {
        if (piece * GEMM_PIECE >= tile.tokens)
            break;
        visit(piece);
    }
}

__device__ __forceinline__ int group_thread() {
    return threadIdx.x % GROUP_THREADS;
}

__device__ __forceinline__ void group_sync(int group) {
    named_barrier_sync(1 + group, GROUP_THREADS);
}

/* The first of a thread's two rows in its group; the second is 8 further. */
__device__ __forceinline__ int row_in_group() {
    return group_thread() / 32 * 16 + lane_id() / 4;
}

/* Every part of a tile that is cut along k publishes its sums. The last to do so adds them all in
 * order, and returns true. */
__device__ __forceinline__ bool add_k_parts(const params &p, int group, const gemm_tile &tile,
                                            sums_t &sums) {
    constexpr int VECTORS = PIECE_SUMS / 4;
    int slot_size = p.schedule.tokens / 8 * GROUP_THREADS, part_slots = p.cluster * p.groups;
    int first_slot = blockIdx.x * p.groups + group - tile.k_part * part_slots;
    float4 *part = p.partials + first_slot * slot_size + group_thread();
    float4 *own = part + tile.k_part * part_slots * slot_size;
    for_each_piece(tile, [&](int piece) {
#pragma unroll
        for (int i = piece * VECTORS; i < (piece + 1) * VECTORS; i++)
            __stcg(own + i * GROUP_THREADS,
                   {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});
    });
    group_sync(group);
    bool last = group_thread() == 0 && arrives_last(p.counters + first_slot, tile.k_parts);
    if (!named_barrier_any(1 + group, GROUP_THREADS, last))
        return false;

#pragma unroll
    for (float &sum : sums)
        sum = 0;
#pragma unroll 1
    for (int left = tile.k_parts; left > 0; left--, part += part_slots * slot_size) {
#pragma unroll
        for (int i = 0; i < MAX_PIECES * VECTORS; i++) {
            float4 four = i / VECTORS < tile.pieces() ? __ldcg(part + i * GROUP_THREADS) : float4{};
            sums[4 * i] += four.x, sums[4 * i + 1] += four.y;
            sums[4 * i + 2] += four.z, sums[4 * i + 3] += four.w;
        }
    }
    return true;
}

/* A thread's share of the scales of a tile's totals, fetched while the tile is multiplied. */
struct total_scales {
    float of_row[2], of_token[GEMM_MAX_TOKENS / GROUP_THREADS];

    __device__ void fetch(const params &p, const gemm_tile &tile, int first_row) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            of_row[i] = p.scales.w.of_total(tile.weight, first_row + row_in_group() + 8 * i);
            of_token[i] =
                p.scales.x.of_total(0, tile.first_token + i * GROUP_THREADS + group_thread());
        }
    }

    __device__ void apply(int group, const gemm_tile &tile, sums_t &sums) const {
        float *scales = shared_control().token_scales[group];
        group_sync(group);
#pragma unroll
        for (int i = 0; i < 2; i++)
            scales[i * GROUP_THREADS + scale_slot(group_thread())] = of_token[i];
        group_sync(group);
        for_each_piece(tile, [&](int piece) {
            with_token_scales<PIECE_SUMS>(scales + piece * GEMM_PIECE, [&](int i, float scale) {
                sums[piece * PIECE_SUMS + i] *= scale * of_row[i / 2 % 2];
            });
        });
    }
};

__device__ __forceinline__ void store_fp32(const params &p, const gemm_tile &tile, int first_row,
                                           const sums_t &sums) {
    int row = first_row + row_in_group(), token = lane_id() % 4 * 2;
    if (row >= p.n)
        return;
    float *y = p.y_fp32 + (int64_t)(tile.first_token + token) * p.n + row;
#pragma unroll
    for (int i = 0; i < MAX_PIECES * PIECE_SUMS; i += 4, token += 8, y += 8 * (int64_t)p.n) {
        if (token < tile.tokens)
            y[0] = sums[i], y[8] = sums[i + 2];
        if (token + 1 < tile.tokens)
            y[p.n] = sums[i + 1], y[p.n + 8] = sums[i + 3];
    }
}

/* Transposes a piece into [32 tokens][64 columns], with the 128-byte swizzle. */
__device__ __forceinline__ void stage_piece(const params &p, uint32_t to, const float *sums) {
    int lane = lane_id(), chunk = group_thread() / 32 * 2 + lane / 8 % 2;
    to += swizzle_128b(lane / 16 * 8 + lane % 8, chunk, GEMM_PIECE);
#pragma unroll
    for (int half = 0; half < 2; half++, sums += 8) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = pack_output(p.out_dtype, sums[2 * i], sums[2 * i + 1]);
        stmatrix_x4_trans(to + half * PIECE_BYTES / 2, pairs);
    }
}

/* The same into [32 tokens][32 columns], with the 64-byte swizzle. The weights' map alternates
 * eight gate rows with their eight up rows, so a thread holds both. */
template <typename T>
__device__ __forceinline__ void stage_gated_piece(uint32_t to, const float *sums) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++, sums += 4)
        pairs[i] = pack_pair<T>(gate_by_silu(sums[0], sums[2]), gate_by_silu(sums[1], sums[3]));
    int token = lane_id(), chunk = group_thread() / 32;
    stmatrix_x4_trans(to + token * 64 + (chunk ^ token / 2 % 4) * 16, pairs);
}

/* Stages the pieces in rounds, with stage(address, sums), and hands each round to TMA. */
template <typename V, typename Stage>
__device__ __forceinline__ void store_staged(const params &p, int group, const gemm_tile &tile,
                                             int column, const sums_t &sums, Stage stage) {
    constexpr int ROUND = staged_pieces(V::sums);
    char *staging = shared_memory() + sizeof(control) + group * p.staging_bytes;
    bool issues = warp_index() % 4 == 0;
    for_each_piece(tile, [&](int piece) {
        if (piece % ROUND == 0) {
            tma_store_wait_read();
            group_sync(group);
        }
        stage(shared_address(staging) + piece % ROUND * PIECE_BYTES, sums + piece * PIECE_SUMS);
        if (piece % ROUND != ROUND - 1 && piece + 1 < tile.pieces())
            return;
        fence_async_shared();
        group_sync(group);
        if (issues && elect_one()) {
#pragma unroll 1
            for (int i = piece / ROUND * ROUND; i <= piece; i++) {
                int count = min(tile.tokens - i * GEMM_PIECE, GEMM_PIECE);
                int end = tile.first_token + i * GEMM_PIECE + count;
                tma_store(&p.y, {column, GEMM_PIECE - count, end},
                          staging + i % ROUND * PIECE_BYTES,
                          p.knobs[2] ? L2_EVICT_FIRST : L2_EVICT_NORMAL);
            }
            tma_store_commit();
        }
    });
}

template <typename V>
__device__ __forceinline__ void store(const params &p, int group, const gemm_tile &tile,
                                      int first_row, const sums_t &sums) {
    if constexpr (!V::is_fp8 && V::weights == major::k)
        if (p.gated)
            return store_staged<V>(p, group, tile, first_row / 2, sums, [](auto to, auto piece) {
                stage_gated_piece<typename V::type>(to, piece);
            });
    if (p.out_dtype == ATTND_FP32)
        return store_fp32(p, tile, first_row, sums);
    store_staged<V>(p, group, tile, first_row, sums,
                    [&](auto to, auto piece) { stage_piece(p, to, piece); });
}

template <typename V, bool Profile>
__device__ __forceinline__ void multiply_tiles(const params &p, int group,
                                               recorder<Profile> &trace) {
    for (cursor at;;) {
        trace.begin(EVENT_WAIT_FULL);
        at.wait_full();
        trace.end(EVENT_WAIT_FULL);
        gemm_tile tile = shared_control().tiles[at.stage];
        tile.tokens = uniform(tile.tokens);
        tile.steps = uniform(tile.steps);
        if (tile.tokens == 0)
            break;
        int first_row = first_weight_row(p, tile) + group * GEMM_GROUP_ROWS;
        total_scales scales = {};
        if constexpr (V::is_fp8)
            scales.fetch(p, tile, first_row);

        trace.begin(EVENT_GEMM);
        sums_t sums;
        multiply<V>(p, group, tile, at, sums);
        trace.end(EVENT_GEMM);

        if (uniform(tile.k_parts) > 1) {
            trace.begin(EVENT_SPLIT_K);
            bool last = add_k_parts(p, group, tile, sums);
            trace.end(EVENT_SPLIT_K);
            if (!uniform(last))
                continue;
        }
        trace.begin(EVENT_WRITE_Y);
        if constexpr (V::is_fp8)
            scales.apply(group, tile, sums);
        store<V>(p, group, tile, first_row, sums);
        __syncwarp();
        trace.end(EVENT_WRITE_Y);
    }
    tma_store_wait_read();
}

template <typename V, bool Profile>
__global__ void __launch_bounds__(THREADS, 1) grouped_gemm(const __grid_constant__ params p) {
    constexpr bool scaled = V::sums == summing::scaled;
    recorder<Profile> trace(p.profile);
    int warp = warp_index();
    if (warp == 3 && elect_one())
        for (const CUtensorMap *map : {&p.w, &p.x, &p.y})
            tma_prefetch_map(map);
    if (warp >= 4 && elect_one()) {
        for (int stage = warp - 4; stage < MAX_STAGES; stage += 8) {
            mbarrier_init(&shared_control().full[stage], 1 + scaled * SCALE_WARPS * 32);
            mbarrier_init(&shared_control().empty[stage], p.cluster * p.groups * 4);
        }
        mbarrier_fence_init();
    }
    cluster_arrive_relaxed();
    wait_for_previous_kernel();
    allow_next_kernel();

    if (warp < 4) {
        warpgroup_shrink_registers<56>();
        if (warp == 0)
            load_tiles<V>(p, trace);
        else if (scaled && warp <= SCALE_WARPS)
            load_block_scales(p);
    } else {
        warpgroup_grow_registers<224>();
        cluster_wait();
        if (int group = warp / 4 - 1; group < p.groups)
            multiply_tiles<V>(p, group, trace);
    }
    trace.close();
}

using kernel_function = void (*)(params);

template <typename V>
kernel_function instance(bool profile) {
#ifdef GEMM_QUICK
    return grouped_gemm<V, GEMM_QUICK>;
#else
    return profile ? grouped_gemm<V, true> : grouped_gemm<V, false>;
#endif
}

/* In a file of their own, to compile beside the 16-bit ones. */
kernel_function fp8_instance(summing mode, bool profile);

} // namespace gemm90
