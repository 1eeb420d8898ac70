/* The forward pass on Hopper: O = (softmax(Q K^T) Z / r) V.
 *
 * Tile    128 queries, 64 keys a step. A block persists, and up to head size 64 holds two pipelines
 *         that work on different items.
 * Warps   In each pipeline, one warp loads and makes the dropout keys. Two warpgroups of 64 queries
 *         each alternate between the softmax and the products (P V with the next Q K^T), and the
 *         block's other warpgroups fill the gaps.
 * Shared  For each pipeline: two tiles of Q, through which O leaves; a ring of stages of K and V.
 * Sync    A barrier ring for Q and one for K and V, from the loader to the warpgroups. */
#include "kernels/fmha/sm90.cuh"

namespace {

constexpr int KEYS = 64, QUERY_WARPS = FMHA_TILE_ROWS / WARP_ROWS;
constexpr int LOAD_REGISTERS = 32, QUERY_REGISTERS = 112; /* with two pipelines */
static_assert(KEYS == GROUP_ROWS, "only a warpgroup's last step is masked");

template <int D>
constexpr int PIPELINES = D <= 64 ? 2 : 1;

template <int D>
constexpr int THREADS = GROUP_THREADS + PIPELINES<D> *QUERY_WARPS * 32;

template <int D>
struct arguments {
    row_map<FMHA_TILE_ROWS, D> q;
    row_map<KEYS, D> kv;
    row_map<WARP_ROWS, D> o;
    fmha_scalars s;
    fmha_items items;
    float *lse;
};

template <int D>
struct shared_memory {
    static constexpr int STAGES = D == 32 ? 8 : 4;
    panel_tile<FMHA_TILE_ROWS, D> q[2];
    panel_tile<KEYS, D> k[STAGES], v[STAGES];
    column_keys<KEYS> dropout[STAGES];
    uint32_t row_keys[2][FMHA_TILE_ROWS];
    fmha_item items[2]; /* a length of 0 ends the block */
    barrier_ring<2> q_ring;
    barrier_ring<STAGES> kv_ring;
};

/* ---- The loader: one warp ---- */

/* Rounds run alternately forwards and backwards, which evens out items of falling cost. */
template <int D>
__device__ __forceinline__ fmha_item item_of_round(const arguments<D> &a, int pipeline, int round,
                                                   int end) {
    int pipelines = PIPELINES<D> * gridDim.x, own = pipeline * gridDim.x + blockIdx.x;
    int index = a.items.begin + round * pipelines + (round % 2 ? pipelines - 1 - own : own);
    return index < end ? a.items.at(index, a.s.num_heads) : fmha_item{};
}

template <int D, bool DROPS>
struct loader {
    const arguments<D> &a;
    shared_memory<D> &shared;
    ring_cursor<shared_memory<D>::STAGES> ring;

    __device__ __forceinline__ void load_queries(const fmha_item &item, uint32_t round,
                                                 uint64_t stream) {
        mbarrier_t *full = shared.q_ring.full_at(round);
        shared.q_ring.wait_empty(round);
        if (elect_one()) {
            shared.items[round % 2] = item;
            if (item.length) {
                mbarrier_expect(full, sizeof shared.q[0]);
                a.q.load(shared.q[round % 2], item.head, item.start + item.first,
                         item.length - item.first, full, L2_EVICT_FIRST);
            }
        }
#pragma unroll 2
        for (int row = lane_id(); DROPS && row < FMHA_TILE_ROWS; row += 32)
            shared.row_keys[round % 2][row] = dropout_row_key(stream, item.first + row);
        warp_arrive(full);
    }

    __device__ __forceinline__ void load_keys(const fmha_item &item, int key, uint64_t stream) {
        mbarrier_t *full = shared.kv_ring.full_at(ring);
        shared.kv_ring.wait_empty(ring);
        if (elect_one()) {
            mbarrier_expect(full, 2 * sizeof shared.k[0]);
            a.kv.load(shared.k[ring.stage], PART_K * a.s.num_heads + item.head, item.start + key,
                      item.length - key, full);
            a.kv.load(shared.v[ring.stage], PART_V * a.s.num_heads + item.head, item.start + key,
                      item.length - key, full);
        }
        if constexpr (DROPS)
            shared.dropout[ring.stage].set(lane_id(), stream, key);
        warp_arrive(full);
        ring.advance();
    }

    __device__ __forceinline__ void run(int pipeline, fmha_item next, int end) {
        for (uint32_t round = 0;; round++) {
            fmha_item item = next;
            next = item_of_round(a, pipeline, round + 1, end);
            uint64_t stream = dropout_stream(a.s.seed, item.sequence, item.head);
            load_queries(item, round, stream);
            if (item.length == 0)
                return;
            for (int key = 0; key < item.visible_keys(a.s.causal); key += KEYS)
                load_keys(item, key, stream);
        }
    }
};

/* ---- The warpgroups ---- */

/* What a warp knows of its 16 queries. */
template <int D>
struct query_state {
    online_softmax softmax;
    uint32_t keys[2];
    float scores[KEYS / 2], o[D / 2];
    uint32_t p[KEYS / 4];
};

template <typename T, int D, bool DROPS>
struct query_warp {
    const arguments<D> &a;
    shared_memory<D> &shared;
    uint32_t warp; /* among its pipeline's query warps */
    ring_cursor<shared_memory<D>::STAGES> ring;
    uint32_t round = 0;

    __device__ __forceinline__ void start_scores(query_state<D> &x, int stage) {
        issue_abt<T>(x.scores, shared.q[round % 2], shared.k[stage],
                     warp / GROUP_WARPS * GROUP_ROWS);
        wgmma_commit();
    }

    __device__ __forceinline__ void start_values(query_state<D> &x, int stage, bool is_first) {
        issue_ab<T>(x.o, x.p, shared.v[stage], !is_first);
        wgmma_commit();
    }

    __device__ __forceinline__ void finish_values(query_state<D> &x, int stage) {
        wgmma_wait<0>();
        wgmma_pin(x.o);
        wgmma_pin(x.p);
        warp_arrive(&shared.kv_ring.empty[stage]);
    }

    /* Turns the scores into the operand P Z. */
    __device__ __forceinline__ void weigh(query_state<D> &x, bool raise, bool is_first) {
        float factors[2];
        if (raise && x.softmax.raise_max(x.scores, a.s.scales(), factors) && !is_first)
            scale_rows(x.o, factors);
        x.softmax.exponentiate(x.scores, a.s.scales());
        pack_fragment<T>(x.p, x.scores);
        if constexpr (DROPS)
            drop_pairs(x.p, x.keys, shared.dropout[ring.stage], a.s.thresholds);
        wgmma_pin(x.p);
        wgmma_pin(x.o);
    }

    /* The last round's O must have left before its tile takes new queries. */
    __device__ __forceinline__ void free_previous_queries() {
        tma_store_wait_read();
        if (round > 0)
            shared.q_ring.release(round - 1);
    }

    __device__ __forceinline__ int own_row() const {
        return warp * WARP_ROWS + threadIdx.x % 32 / 4;
    }

    __device__ __forceinline__ void write_results(query_state<D> &x) {
        const fmha_item &item = shared.items[round % 2];
        int token = item.start + item.first, rows = item.length - item.first, head = item.head;
        float factors[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float sum = quad_sum(x.softmax.sum[r]);
            factors[r] = fast_reciprocal(sum * a.s.keep_rate);
            float lse = (true_max(x.softmax.max[r], a.s.log2_scale) + fast_log2(sum)) * LN_2;
            if (threadIdx.x % 4 == 0 && own_row() + 8 * r < rows)
                a.lse[(token + own_row() + 8 * r) * a.s.num_heads + head] = lse;
        }
        scale_rows(x.o, factors);
        int first = warp * WARP_ROWS;
        store_fragment<T>(shared.q[round % 2], x.o, first + threadIdx.x % 16, own_side());
        if (first < rows)
            warp_store(
                [&] { a.o.store(shared.q[round % 2], first, head, token + first, rows - first); });
    }

    /* The warpgroup's queries start at `first` and see `keys` keys. */
    __device__ __forceinline__ void attend(int first, int keys) {
        query_state<D> x;
        x.keys[0] = shared.row_keys[round % 2][own_row()];
        x.keys[1] = shared.row_keys[round % 2][own_row() + 8];
        shared.kv_ring.wait_full(ring);
        wgmma_fence();
        start_scores(x, ring.stage);
        wgmma_wait<0>();
        wgmma_pin(x.scores);
        free_previous_queries();

        int key = 0;
        bool raise = true;
        for (; key + KEYS < keys; key += KEYS) {
            weigh(x, raise, key == 0);
            int stage = ring.stage;
            ring.advance();
            shared.kv_ring.wait_full(ring);
            wgmma_pin(x.scores);
            wgmma_fence();
            start_scores(x, ring.stage);
            start_values(x, stage, key == 0);
            wgmma_wait<1>();
            wgmma_pin(x.scores);
            /* A huge maximum has another scale, so there any positive score counts as too high. */
            bool is_huge = fmaxf(x.softmax.max[0], x.softmax.max[1]) > HUGE_SCORE;
            raise = x.softmax.may_lag(x.scores, is_huge ? 0 : a.s.inverse_log2_scale);
            finish_values(x, stage);
        }
        if (a.s.causal || keys % KEYS) {
            int ends[2];
            find_ends(ends, first + own_row() % GROUP_ROWS, keys, a.s.causal, key);
            mask_scores_from(x.scores, ends);
        }
        weigh(x, raise, key == 0);
        wgmma_fence();
        start_values(x, ring.stage, key == 0);
        finish_values(x, ring.stage);
        ring.advance();
        write_results(x);
    }

    __device__ __forceinline__ void run() {
        for (;; round++) {
            shared.q_ring.wait_full(round);
            fmha_item item = {};
            item.length = uniform(shared.items[round % 2].length);
            item.first = uniform(shared.items[round % 2].first);
            if (item.length == 0)
                break;
            int first = item.first + warp / GROUP_WARPS * GROUP_ROWS, keys = 0;
            if (first < item.length) {
                keys = a.s.causal ? min(item.length, first + GROUP_ROWS) : item.length;
                attend(first, keys);
            } else {
                free_previous_queries();
            }
            /* Passes the stages that only the other warpgroup needs. */
            for (int key = (keys + KEYS - 1) / KEYS * KEYS; key < item.visible_keys(a.s.causal);
                 key += KEYS) {
                shared.kv_ring.wait_full(ring);
                shared.kv_ring.release(ring);
                ring.advance();
            }
        }
        tma_store_wait_read();
    }
};

template <typename T, int D, bool DROPS>
__global__ void __launch_bounds__(THREADS<D>, 1) forward(const __grid_constant__ arguments<D> a) {
    auto &shared = dynamic_shared<shared_memory<D>[PIPELINES<D>]>();
    int warp = warp_index(), end = a.items.end();
    fmha_item first = warp < PIPELINES<D> ? item_of_round(a, warp, 0, end) : fmha_item{};
    if (warp == PIPELINES<D> && elect_one()) {
        tma_prefetch_map(&a.q.map);
        tma_prefetch_map(&a.kv.map);
        tma_prefetch_map(&a.o.map);
        for (shared_memory<D> &pipeline : shared) {
            pipeline.q_ring.init(1, QUERY_WARPS);
            pipeline.kv_ring.init(1, QUERY_WARPS);
        }
        mbarrier_fence_init();
    }
    __syncthreads();
    if (warp >= GROUP_WARPS) {
        if constexpr (PIPELINES<D> == 2)
            warpgroup_grow_registers<QUERY_REGISTERS>();
        uint32_t index = warp - GROUP_WARPS;
        query_warp<T, D, DROPS>{a, shared[index / QUERY_WARPS], index % QUERY_WARPS}.run();
    } else {
        if constexpr (PIPELINES<D> == 2)
            warpgroup_shrink_registers<LOAD_REGISTERS>();
        if (warp < PIPELINES<D>)
            loader<D, DROPS>{a, shared[warp]}.run(warp, first, end);
    }
}

template <typename T, int D>
attnd_status_t launch_forward(const attnd_plan_t *plan, const attnd_fmha_fwd_tensors_t *tensors,
                              const attnd_launch_t *launch) {
    const attnd_fmha_problem_t &problem = plan->problem.fmha;
    arguments<D> a = {{}, {}, {}, fmha_scalars(problem), {plan, launch}, tensors->lse};
    TRY(a.q.encode(tensors->qkv, PARTS * problem.num_heads));
    TRY(a.kv.encode(tensors->qkv, PARTS * problem.num_heads));
    TRY(a.o.encode(tensors->o, problem.num_heads));
    unsigned units = plan->device->num_units;
    launch_shape shape = {min(a.items.blocks(units), units), THREADS<D>,
                          PIPELINES<D> * sizeof(shared_memory<D>)};
    return cuda_launch(a.s.thresholds ? forward<T, D, true> : forward<T, D, false>, shape,
                       launch->stream, a);
}

attnd_status_t run(const attnd_plan_t *plan, const void *given, const attnd_launch_t *launch) {
    const auto *tensors = (const attnd_fmha_fwd_tensors_t *)given;
    TRY(with_type_and_dim(plan->problem.fmha, [&](auto type, auto dim) {
        return launch_forward<decltype(type), dim.value>(plan, tensors, launch);
    }));
    return fmha_write_probs(plan, tensors, launch);
}

} // namespace

const kernel_t fmha_fwd_sm90 = {"sm90_fmha_fwd", FAMILY_SM90, nullptr, fmha_plan_tiles_forward,
                                run};
