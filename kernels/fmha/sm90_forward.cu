/* The forward pass on Hopper: O = (softmax(Q K^T) Z / r) V.
 *
 * Tile    128 queries x 128 keys. Blocks persist, and stride through the items.
 * Warps   Two warpgroups of 64 queries, and two blocks an SM up to head size 64. A warpgroup does
 *         one thing at a time; the four overlap each other's products and softmax. A loading warp
 *         would cost them a quarter of their registers, so the last warp loads while it waits.
 * Shared  Two buffers each of Q, K and V; O on its way out; the keys' dropout keys.
 * Sync    TMA signals k_full (with Q, if the step starts an item) and v_full. Each warp signals
 *         `scored` after Q K^T of step j, which frees K of step j and V of step j - 1. */
#include "kernels/fmha/sm90.cuh"

namespace {

constexpr int KEYS = 128, WARPS = FMHA_TILE_ROWS / WARP_ROWS, THREADS = 32 * WARPS;
#ifndef VP
#define VP 2
#endif
constexpr int VALUE_PARTS = VP;
constexpr int LOADING_WARP = WARPS - 1;
constexpr int KEY_SETS = 3; /* dropout keys arrive with K, and are read until P V */
static_assert(KEYS == FMHA_TILE_ROWS, "one map serves Q, K and V");

template <int D>
constexpr int BLOCKS_PER_SM = D <= 64 ? 2 : 1;

template <int D>
struct arguments {
    row_map<KEYS, D> qkv;
    row_map<WARP_ROWS, D> o;
    fmha_scalars s;
    fmha_items items;
    float *lse;
};

/* Where the loading warp stands. It lives in shared memory, to spare every warp the registers. */
struct load_cursor {
    int index, first_key;             /* of the next K */
    int num_queries;                  /* tiles of Q so far */
    int v_head, v_token, v_remaining; /* of the V whose K went last; none remains at the end */
};

template <int D>
struct shared_memory {
    panel_tile<KEYS, D> q[2], k[2], v[2];
    panel_tile<WARP_ROWS, D> o[WARPS];
    column_keys<KEYS> dropout[KEY_SETS];
    load_cursor cursor;
    mbarrier_t k_full[2], v_full[2], scored[2];
};

#ifndef KVPOL
#define KVPOL L2_EVICT_NORMAL
#endif
#ifndef QPOL
#define QPOL L2_EVICT_FIRST
#endif
/* The loading warp. Starts loading V of step `step` - 1 and K of step `step`. */
template <int D, bool DROPS>
__device__ __forceinline__ void load_ahead(const arguments<D> &a, shared_memory<D> &shared,
                                           uint32_t step, int end) {
    constexpr int TILE_BYTES = sizeof shared.k[0];
    load_cursor c = shared.cursor;
    if (c.v_remaining > 0 && elect_one()) {
        mbarrier_t *full = &shared.v_full[(step - 1) % 2];
        mbarrier_arrive_expect(full, TILE_BYTES);
        a.qkv.load(shared.v[(step - 1) % 2], c.v_head, c.v_token, c.v_remaining, full, KVPOL);
    }
    c.v_remaining = 0;
    if (c.index < end) {
        fmha_item item = a.items.at(c.index, a.s.num_heads);
        mbarrier_t *full = &shared.k_full[step % 2];
        bool starts = c.first_key == 0;
        c.v_head = PART_V * a.s.num_heads + item.head;
        c.v_token = item.start + c.first_key;
        c.v_remaining = item.length - c.first_key;
        if (elect_one()) {
            mbarrier_expect(full, starts ? 2 * TILE_BYTES : TILE_BYTES);
            if (starts)
                a.qkv.load(shared.q[c.num_queries % 2], item.head, item.start + item.first,
                           item.length - item.first, full, QPOL);
            a.qkv.load(shared.k[step % 2], PART_K * a.s.num_heads + item.head, c.v_token,
                       c.v_remaining, full, KVPOL);
        }
        if constexpr (DROPS) {
            uint64_t stream = dropout_stream(a.s.seed, item.sequence, item.head);
#pragma unroll
            for (int pair = 0; pair < KEYS / 2; pair += 32)
                shared.dropout[step % KEY_SETS].set(pair + lane_id(), stream, c.first_key);
        }
        warp_arrive(full);
        c.num_queries += starts;
        c.first_key += KEYS;
        if (c.first_key >= item.visible_keys(a.s.causal)) {
            c.index += gridDim.x;
            c.first_key = 0;
        }
    }
    __syncwarp();
    if (elect_one())
        shared.cursor = c;
    __syncwarp();
}

/* Whole warp. False if no row needs a higher maximum, at half the cost of finding the maxima: as
 * integers, three floats compare in one instruction, and correctly against a positive limit. */
__device__ __forceinline__ bool may_overflow(const online_softmax &softmax,
                                             const float (&scores)[KEYS / 2], float inverse_scale) {
#ifdef NOLAZY
    return true;
#endif
    bool may = false;
#pragma unroll
    for (int row = 0; row < 2; row++) {
        int tops[2] = {0, 0};
#pragma unroll
        for (int i = 2 * row; i < KEYS / 2; i += 4)
            tops[i / 4 % 2] = __vimax3_s32(tops[i / 4 % 2], __float_as_int(scores[i]),
                                           __float_as_int(scores[i + 1]));
        float limit = (softmax.max[row] + softmax.MAX_LAG) * inverse_scale;
        may |= max(tops[0], tops[1]) > __float_as_int(limit);
    }
    return __any_sync(ALL_LANES, may);
}

/* One warpgroup's way through the block's items. */
template <typename T, int D, bool DROPS>
struct warpgroup {
    const arguments<D> &a;
    shared_memory<D> &shared;
    int warp, end;
    uint32_t step = 0, num_queries = 0;

    __device__ __forceinline__ void score(float (&scores)[KEYS / 2]) {
        const auto &q = shared.q[num_queries % 2], &k = shared.k[step % 2];
        mbarrier_wait(&shared.k_full[step % 2], step / 2 % 2);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < D / 16; i++)
            wgmma<T, KEYS>(scores, q.columns(i, warp / GROUP_WARPS * GROUP_ROWS), k.columns(i),
                           i > 0);
        wgmma_commit();
        wgmma_wait<0>();
        wgmma_pin(scores);
        warp_arrive(&shared.scored[step % 2]);
    }

    /* Each part's product runs while the next part is exponentiated. */
    __device__ __forceinline__ void add_values(float (&o)[D / 2], const float (&scores)[KEYS / 2],
                                               online_softmax &softmax,
                                               const uint32_t (&row_keys)[2], bool is_first) {
        constexpr int N = KEYS / 2 / VALUE_PARTS;
        uint32_t p[VALUE_PARTS][N / 2];
#ifdef EARLYV
        mbarrier_wait(&shared.v_full[step % 2], step / 2 % 2);
#endif
        wgmma_pin(o);
#pragma unroll
        for (int part = 0; part < VALUE_PARTS; part++) {
            float weights[N];
#pragma unroll
            for (int i = 0; i < N; i++)
                weights[i] = scores[part * N + i];
            softmax.exponentiate(weights, a.s.log2_scale);
            wgmma_pin(softmax.sum);
            pack_fragment<T>(p[part], weights);
            if constexpr (DROPS)
                drop_pairs(p[part], row_keys, shared.dropout[step % KEY_SETS], a.s.thresholds,
                           part * N / 2);
#ifndef EARLYV
            if (part == 0)
                mbarrier_wait(&shared.v_full[step % 2], step / 2 % 2);
#endif
            wgmma_pin(p[part]);
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < N / 8; i++)
                wgmma<T, D, major::mn>(o, p[part] + 4 * i,
                                       shared.v[step % 2].rows(part * N / 8 + i),
                                       part > 0 || i > 0 || !is_first);
        }
        wgmma_commit();
        if (warp == LOADING_WARP) {
            mbarrier_wait(&shared.scored[step % 2], step / 2 % 2);
            load_ahead<D, DROPS>(a, shared, step + 2, end);
        }
        wgmma_wait<0>();
        wgmma_pin(o);
        wgmma_pin(p);
    }

    __device__ __forceinline__ void finish(const fmha_item &item, const online_softmax &softmax,
                                           float (&o)[D / 2]) {
        int first = item.first + warp * WARP_ROWS;
        float factors[2];
#pragma unroll
        for (int row = 0; row < 2; row++) {
            float sum = quad_sum(softmax.sum[row]);
            factors[row] = fast_reciprocal(sum * a.s.keep_rate);
            int query = first + lane_id() / 4 + 8 * row;
            if (lane_id() % 4 == 0 && query < item.length)
                a.lse[a.s.row(item.start + query, item.head)] =
                    (softmax.max[row] + fast_log2(sum)) * LN_2;
        }
        scale_rows(o, factors);
        store_warp_rows<T>(o, lane_id() % 16, shared.o[warp], a.o, item.head, item.start + first,
                           item.length - first);
    }

    __device__ __forceinline__ void attend(int index) {
        fmha_item item = a.items.at(index, a.s.num_heads);
        int query = item.first + warp * WARP_ROWS + lane_id() / 4;
        uint64_t stream = dropout_stream(a.s.seed, item.sequence, item.head);
        uint32_t row_keys[2] = {dropout_row_key(stream, query), dropout_row_key(stream, query + 8)};
        online_softmax softmax;
        float o[D / 2], inverse_scale = fast_reciprocal(a.s.log2_scale);
        int key = 0, keys = item.visible_keys(a.s.causal);
        do {
            float scores[KEYS / 2], factors[2];
            score(scores);
            if (key + KEYS > (a.s.causal ? item.first : item.length)) {
                int ends[2];
                find_ends(ends, query, item.length, a.s.causal, key);
                mask_scores_from(scores, ends);
            }
            if (key == 0 || may_overflow(softmax, scores, inverse_scale))
                if (softmax.raise_max(scores, a.s.log2_scale, factors) && key > 0)
                    scale_rows(o, factors);
            add_values(o, scores, softmax, row_keys, key == 0);
            step++;
        } while ((key += KEYS) < keys);
        finish(item, softmax, o);
        num_queries++;
    }
};

template <typename T, int D, bool DROPS>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM<D>)
    forward(const __grid_constant__ arguments<D> a) {
    auto &shared = aligned_shared<shared_memory<D>>();
    static_assert(BLOCKS_PER_SM<D> * (sizeof shared + KIB) <= 228 * KIB);
    int warp = warp_index(), first = a.items.begin + blockIdx.x, end = a.items.end();
    if (warp == LOADING_WARP) {
        if (elect_one()) {
            tma_prefetch_map(&a.qkv.map);
            for (int i = 0; i < 2; i++) {
                mbarrier_init(&shared.k_full[i], 1);
                mbarrier_init(&shared.v_full[i], 1);
                mbarrier_init(&shared.scored[i], WARPS);
            }
            mbarrier_fence_init();
            shared.cursor = {first};
        }
        __syncwarp();
#pragma unroll 1
        for (uint32_t step = 0; step < 2; step++)
            load_ahead<D, DROPS>(a, shared, step, end);
    }
    __syncthreads();
    warpgroup<T, D, DROPS> group = {a, shared, warp, end};
    for (int index = first; index < end; index += gridDim.x)
        group.attend(index);
    tma_store_wait_read();
}

template <typename T, int D>
attnd_status_t launch_forward(const attnd_plan_t *plan, const attnd_fmha_fwd_tensors_t *tensors,
                              const attnd_launch_t *launch) {
    const attnd_fmha_problem_t &problem = plan->problem.fmha;
    arguments<D> a = {{}, {}, fmha_scalars(problem), {plan, launch}, tensors->lse};
    TRY(a.qkv.encode(tensors->qkv, PARTS * problem.num_heads));
    TRY(a.o.encode(tensors->o, problem.num_heads));
    unsigned resident = BLOCKS_PER_SM<D> * plan->device->num_units;
    launch_shape shape = {min(a.items.blocks(resident), resident), THREADS,
                          sizeof(shared_memory<D>)};
    return cuda_launch(a.s.thresholds ? forward<T, D, true> : forward<T, D, false>, shape,
                       launch->stream, a);
}

attnd_status_t run(const attnd_plan_t *plan, const void *given, const attnd_launch_t *launch) {
    const auto *tensors = (const attnd_fmha_fwd_tensors_t *)given;
#ifdef QUICK
    TRY((launch_forward<half, 64>(plan, tensors, launch)));
#else
    TRY(with_type_and_dim(plan->problem.fmha, [&](auto type, auto dim) {
        return launch_forward<decltype(type), dim.value>(plan, tensors, launch);
    }));
#endif
    return fmha_write_probs(plan, tensors, launch);
}

} // namespace

const kernel_t fmha_fwd_sm90 = {"sm90_fmha_fwd", FAMILY_SM90, nullptr, fmha_plan_tiles_forward,
                                run};
