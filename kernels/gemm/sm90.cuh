/* The grouped GEMM on Hopper: one persistent launch, whose tile shape is a run-time value. This
 * file is the pipeline. What multiplies and stores a tile is its Multiplier: sm90_swapped.cuh, or
 * sm90_blocks.cu for block scales.
 *
 * Tile    64 to 192 weight rows x up to 256 tokens; a stage holds 128 bytes of k.
 * Warps   0 finds the tiles and loads them. 4-7 and 8-11 are the groups that multiply and store; a
 *         tile of 64 rows needs only the first.
 * Cluster Its two blocks take neighbouring weight rows, and each multicasts half of the tokens.
 * Shared  The control block, each group's staging for y, then the stages.
 * Sync    The loader signals full[s], and puts each tile's description beside its first stage.
 *         Every multiplying warp signals empty[s] in every block of the cluster.
 * Code    A launch prefetches only the first 64 KiB of a kernel, and each miss beyond costs 0.3 us
 *         or more. So the kernel is kept below that, with the loader's instructions first. */
#pragma once

#include "kernels/device/clipped_rows.cuh"
#include "kernels/gemm/epilogue.cuh"
#include "kernels/gemm/schedule.cuh"
#include "kernels/profile/record.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/tile/ring.cuh"
#include "kernels/tile/tile.cuh"

namespace gemm90 {

constexpr int THREADS = (1 + GEMM_MAX_GROUPS) * GROUP_THREADS;
constexpr int MAX_SUBTILES = GEMM_MAX_TOKENS / GEMM_SUBTILE;
constexpr int GROUP_BYTES = GEMM_GROUP_ROWS * GEMM_STEP_BYTES; /* of w in a stage */
constexpr int SLICES = GEMM_STEP_BYTES / 32;                   /* of k in a stage: one wgmma each */

/* The rows of [G N, K] weights that the first wave starts on, if the segments are alike. */
struct likely_rows {
    const char *data;
    uint32_t count, of_block, row_bytes;
};

struct ring_layout {
    uint32_t stages, stage_bytes;
};

struct params {
    CUtensorMap w, y;
    CUtensorMap x[MAX_SUBTILES]; /* x[i] moves a block's share of i + 1 subtiles */
    likely_rows likely;
    const char *x_data;
    tile_schedule schedule;
    int weight_rows, groups, cluster_size;
    uint32_t staging_bytes, stages_at;
    ring_layout rings[2]; /* by tile_walker::is_narrow */
    l2_policy w_policy;
    bool paired_steps; /* load two stages at a time, if the ring is long enough */
    attnd_dtype_t out_dtype;
    int n, y_box_rows;
    float *y_fp32;
    gemm_scales scales;
    uint32_t *counters; /* [slots][blocks of a cluster][groups] */
    float4 *partials;   /* for each counter, [k_splits][tokens / 8][GROUP_THREADS] */
    profile_buffer profile;
};

struct alignas(1024) control {
    barrier_ring<GEMM_MAX_STAGES> ring;
    gemm_tile tiles[GEMM_MAX_STAGES];
    float token_scales[GEMM_MAX_GROUPS][GEMM_MAX_TOKENS];
};
static_assert(sizeof(control) == GEMM_CONTROL_BYTES);

/* A warp's place in the ring of stages. A stage is the weights, then the tokens. Their number and
 * size are run-time values, so neither ring_cursor nor panel_tile fits. */
struct cursor {
    const params &p;
    /* Through uniform(), or the compiler would ask the hardware for it again in every step. */
    uint32_t base = uniform(shared_address(&dynamic_shared<control>()));
    uint32_t stage = 0, parity = 0, address = base + p.stages_at;
    ring_layout ring = {};

    __device__ void lay_out(bool is_narrow) {
        ring = is_narrow ? p.rings[1] : p.rings[0];
    }
    __device__ void advance() {
        bool wraps = stage + 1 == ring.stages;
        stage = wraps ? 0 : stage + 1;
        address = wraps ? base + p.stages_at : address + ring.stage_bytes;
        parity ^= wraps;
    }
    __device__ void skip(uint32_t steps) {
        parity ^= (stage + steps) / ring.stages % 2;
        stage = (stage + steps) % ring.stages;
        address = base + p.stages_at + stage * ring.stage_bytes;
    }
    __device__ control &shared() const {
        return *(control *)__cvta_shared_to_generic(base);
    }
    __device__ void *data(uint32_t offset) const {
        return __cvta_shared_to_generic(address + offset);
    }
    __device__ gemm_tile &tile() const {
        return shared().tiles[stage];
    }
    __device__ mbarrier_t *full() const {
        return &shared().ring.full[stage];
    }
    __device__ mbarrier_t *empty() const {
        return &shared().ring.empty[stage];
    }
    __device__ void wait_full() const {
        mbarrier_wait(full(), parity);
    }
    __device__ bool is_full() const {
        return __all_sync(ALL_LANES, mbarrier_test(full(), parity));
    }
    __device__ void wait_empty() const {
        mbarrier_wait(empty(), parity ^ 1);
    }
};

__device__ __forceinline__ int first_weight_row(const params &p, const gemm_tile &tile) {
    return (tile.column * p.cluster_size + cluster_rank()) * p.weight_rows;
}

/* ---- Loading ---- */

constexpr uint32_t PREFETCHED_BYTES = 4 * GEMM_STEP_BYTES; /* of a row */

/* The first copy must wait for barriers, segments and maps. The multiplying warps, which are idle,
 * start DRAM a microsecond sooner; a wrong guess wastes only that. */
__device__ __forceinline__ void prefetch_likely_rows(const params &p, uint32_t warp) {
    constexpr uint32_t WARPS = GEMM_MAX_GROUPS * GROUP_THREADS / 32;
    const likely_rows &rows = p.likely;
    uint32_t own = lane_id() * WARPS + warp, row = blockIdx.x * rows.of_block + own;
    if (own < rows.of_block && row < rows.count)
        bulk_prefetch(rows.data + (uint64_t)row * rows.row_bytes,
                      min(PREFETCHED_BYTES, rows.row_bytes), p.w_policy);
    __syncwarp();
}

/* The loader's group asks for the segments, and the grid for the start of the first rows of x. */
__device__ __forceinline__ void prefetch_first_tokens(const params &p) {
    constexpr uint32_t SECTOR = 32, SECTORS = PREFETCHED_BYTES / SECTOR;
    uint32_t row = threadIdx.x / SECTORS * gridDim.x + blockIdx.x;
    uint32_t byte = threadIdx.x % SECTORS * SECTOR;
    if (threadIdx.x == 0)
        prefetch_l2(p.schedule.seg_indptr);
    if (row < p.schedule.m && byte < p.likely.row_bytes)
        prefetch_l2(p.x_data + (uint64_t)row * p.likely.row_bytes + byte);
}

/* One thread. Its loop bounds the rate of small tiles, so the loop does as little as it can. */
template <typename Multiplier, bool Multicast>
__device__ __forceinline__ void load_tile(const params &p, const gemm_tile &tile, cursor at) {
    constexpr int STEP = GEMM_STEP_BYTES / sizeof(typename Multiplier::type);
    int row = first_weight_row(p, tile), tokens = tile.subtiles() * GEMM_SUBTILE;
    int skipped = Multicast ? cluster_rank() * tokens / 2 : 0;
    uint32_t weight_bytes = p.weight_rows * GEMM_STEP_BYTES;
    const CUtensorMap *x = &p.x[tile.subtiles() - 1];
    bool pairs = p.paired_steps && at.ring.stages >= 6;
    at.wait_empty();
    at.tile() = tile;
#pragma unroll 1
    for (int step = 0, k = tile.first_step * STEP; step < tile.steps;
         step++, k += STEP, at.advance()) {
        at.wait_empty();
        if (pairs && step % 2 == 0) {
            cursor next = at;
            next.advance();
            next.wait_empty();
        }
        mbarrier_arrive_expect(at.full(), weight_bytes + tokens * GEMM_STEP_BYTES);
        if constexpr (Multiplier::weights == major::k) {
            tma_load(at.data(0), &p.w, {k, row, tile.weight}, at.full(), p.w_policy);
        } else {
            tma_load(at.data(0), &p.w, {row, k, tile.weight}, at.full(), p.w_policy);
            if (p.groups > 1)
                tma_load(at.data(GROUP_BYTES), &p.w, {row + GEMM_GROUP_ROWS, k, tile.weight},
                         at.full(), p.w_policy);
        }
        void *to = at.data(weight_bytes + skipped * GEMM_STEP_BYTES);
        if constexpr (Multicast)
            tma_load_multicast(to, x, {k, tile.first_token + skipped}, at.full(), 0b11);
        else
            tma_load(to, x, {k, tile.first_token}, at.full());
    }
}

template <typename Multiplier, bool Profile>
__device__ __forceinline__ void load_tiles(const params &p, recorder<Profile> &trace) {
    tile_walker walker(p.schedule, cluster_index());
    cursor at{p};
    at.lay_out(walker.is_narrow);
    cluster_wait();
    for (gemm_tile tile; (tile = walker.next()).tokens;) {
        trace.begin(EVENT_ISSUE_LOAD_TILE);
        Multiplier::prefetch(p, tile);
        if (elect_one()) {
            if (p.cluster_size > 1)
                load_tile<Multiplier, true>(p, tile, at);
            else
                load_tile<Multiplier, false>(p, tile, at);
        }
        __syncwarp();
        at.skip(tile.steps);
        trace.end(EVENT_ISSUE_LOAD_TILE);
    }
    at.wait_empty();
    if (elect_one()) {
        at.tile().tokens = 0;
        mbarrier_arrive(at.full());
    }
    /* The block must outlive the last signals from its peer. */
#pragma unroll 1
    for (uint32_t i = 1; i < at.ring.stages && p.cluster_size > 1; i++) {
        at.advance();
        at.wait_empty();
    }
}

/* ---- For multipliers ---- */

using sums_t = float[GEMM_MAX_TOKENS / 2]; /* a thread's share of a tile */

/* Frees a stage. Each warp calls once it has read all that it needs. */
__device__ __forceinline__ void release(const params &p, mbarrier_t *empty) {
    if (lane_id() < p.cluster_size)
        mbarrier_arrive_remote(empty, lane_id());
}

template <int Count>
__device__ __forceinline__ void pin(float *sums) {
    wgmma_pin(*(float(*)[Count])sums);
}

__device__ __forceinline__ uint32_t group_thread() {
    return threadIdx.x % GROUP_THREADS;
}

/* The first of a thread's two rows in a wgmma's result; the second is 8 further. */
__device__ __forceinline__ int row_in_group() {
    return group_thread() / 32 * 16 + group_thread() % 32 / 4;
}

__device__ __forceinline__ void group_sync(int group) {
    named_barrier_sync(1 + group, GROUP_THREADS);
}

/* Rounds to a 16-bit output. The pin keeps that ahead of any wait for the staging. */
template <int Pairs>
__device__ __forceinline__ void pack_sums(const params &p, const float *sums,
                                          uint32_t (&pairs)[Pairs]) {
    auto pack = [&](auto type) {
#pragma unroll
        for (int i = 0; i < Pairs; i++)
            pairs[i] = pack_pair<decltype(type)>(sums[2 * i], sums[2 * i + 1]);
        wgmma_pin(pairs);
    };
    p.out_dtype == ATTND_BF16 ? pack(bfloat16()) : pack(half());
}

__device__ __forceinline__ char *staging(const params &p, int group) {
    return &dynamic_shared<char>() + sizeof(control) + group * p.staging_bytes;
}

/* Whole group. */
__device__ __forceinline__ void wait_for_staging(int group) {
    tma_store_wait_read();
    group_sync(group);
}

/* Whole group, once it has filled its staging. Calls store() in one thread. */
template <typename Store>
__device__ __forceinline__ void send_staging(int group, Store store) {
    fence_async_shared();
    group_sync(group);
    if (warp_index() % 4 == 0 && elect_one()) {
        store();
        tma_store_commit();
    }
}

/* Stores a box of y that starts `token` tokens into the tile, clipped at its token `end`. */
__device__ __forceinline__ void store_box(const params &p, const gemm_tile &tile, int token,
                                          int end, int column, const char *box) {
    clipped_rows rows((int64_t)(tile.first_token + token) * p.n, min(end - token, p.y_box_rows),
                      p.y_box_rows, p.n);
    tma_store(&p.y, {column, rows.row, rows.low, rows.high}, box);
}

/* ---- Multiplying ---- */

/* The splits of a tile that is cut along k publish their first `count` sums. The last to end adds
 * them all in order, and returns true. Two splits add up alike in either order, so their last keeps
 * its own in its registers, and a head that finds its tail published has nothing to publish. */
__device__ __forceinline__ bool add_k_splits(const params &p, int group, const gemm_tile &tile,
                                             int count, sums_t &sums) {
    constexpr int VECTORS = sizeof sums / sizeof(float4);
    int splits = uniform(tile.k_splits), split_size = p.schedule.tokens.divisor / 8 * GROUP_THREADS;
    int part = (tile.slot * p.cluster_size + cluster_rank()) * p.groups + group;
    float4 *split = p.partials + part * splits * split_size + group_thread();
    uint32_t *counter = p.counters + part;
    auto first_thread_finds = [&](auto test) {
        return uniform(named_barrier_any(1 + group, GROUP_THREADS, group_thread() == 0 && test()));
    };
    bool keeps_own = splits == 2, is_head = keeps_own && uniform(tile.k_split) == 0;
    if (is_head && first_thread_finds([&] { return load_acquiring(counter) == 1; })) {
        *counter = 0;
    } else {
        float4 *own = split + tile.k_split * split_size;
#pragma unroll
        for (int i = 0; i < VECTORS; i++)
            if (i / 4 * 16 < count)
                __stcg(own + i * GROUP_THREADS,
                       {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});
        group_sync(group);
        if (!first_thread_finds([&] { return arrives_last(counter, splits); }))
            return false;
    }

    split += is_head ? split_size : 0;
    if (!keeps_own) {
#pragma unroll
        for (float &sum : sums)
            sum = 0;
        wgmma_pin(sums); /* a branch is half the code of selecting each */
    }
#pragma unroll 1
    for (int left = splits - keeps_own; left > 0; left--, split += split_size) {
#pragma unroll
        for (int i = 0; i < VECTORS; i++) {
            float4 four = i / 4 * 16 < count ? __ldcg(split + i * GROUP_THREADS) : float4{};
            sums[4 * i] += four.x, sums[4 * i + 1] += four.y;
            sums[4 * i + 2] += four.z, sums[4 * i + 3] += four.w;
        }
    }
    return true;
}

template <typename Multiplier, bool Profile>
__device__ __forceinline__ void multiply_tiles(const params &p, int group,
                                               recorder<Profile> &trace) {
    for (cursor at{p};;) {
        trace.begin(EVENT_WAIT_FULL);
        at.wait_full();
        trace.end(EVENT_WAIT_FULL);
        gemm_tile tile = at.tile();
        tile.tokens = uniform(tile.tokens);
        tile.steps = uniform(tile.steps);
        at.lay_out(uniform(tile.is_narrow));
        if (tile.tokens == 0)
            break;

        trace.begin(EVENT_GEMM);
        Multiplier multiplier(p, group, tile);
        sums_t sums;
        multiplier.multiply(at, sums);
        trace.end(EVENT_GEMM);

        if (uniform(tile.k_splits) > 1) {
            trace.begin(EVENT_SPLIT_K);
            bool last = add_k_splits(p, group, tile, multiplier.num_sums(), sums);
            trace.end(EVENT_SPLIT_K);
            if (!last)
                continue;
        }
        trace.begin(EVENT_WRITE_Y);
        multiplier.store(sums);
        __syncwarp(); /* without it the compiler takes the whole loop for divergent */
        trace.end(EVENT_WRITE_Y);
    }
    tma_store_wait_read();
}

template <typename Multiplier, bool Profile>
__global__ void __launch_bounds__(THREADS, 1) grouped_gemm(const __grid_constant__ params p) {
    recorder<Profile> trace(p.profile);
    int warp = warp_index();
    if (warp >= 4)
        prefetch_likely_rows(p, warp - 4);
    else
        prefetch_first_tokens(p);
    if (warp == 3 && elect_one())
        for (const CUtensorMap *map :
             {&p.w, &p.x[p.schedule.tokens.divisor / GEMM_SUBTILE - 1], &p.y})
            tma_prefetch_map(map);
    if ((warp == 1 || warp == 2) && elect_one()) {
        auto &ring = dynamic_shared<control>().ring;
#pragma unroll
        for (int stage = 0; stage < GEMM_MAX_STAGES; stage++)
            mbarrier_init((warp == 1 ? ring.full : ring.empty) + stage,
                          warp == 1 ? 1 : p.cluster_size * p.groups * GROUP_WARPS);
        mbarrier_fence_init();
    }
    cluster_arrive_relaxed();
    follow_previous_kernel();

    /* The assembler puts the second branch first. */
    if (warp >= 4) {
        warpgroup_grow_registers<232>();
        cluster_wait();
        if (int group = warp / 4 - 1; group < p.groups)
            multiply_tiles<Multiplier>(p, group, trace);
    } else {
        warpgroup_shrink_registers<40>();
        if (warp == 0)
            load_tiles<Multiplier>(p, trace);
    }
    trace.close();
}

using kernel_function = void (*)(params);

template <typename Multiplier>
kernel_function instance(bool profile) {
    return profile ? grouped_gemm<Multiplier, true> : grouped_gemm<Multiplier, false>;
}

/* In files of their own, to compile beside the 16-bit ones. */
kernel_function fp8_instance(bool fast_accum, bool profile);
kernel_function block_scaled_instance(int groups, bool profile);

} // namespace gemm90
