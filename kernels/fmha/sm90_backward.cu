/* The backward pass on Hopper for head size 64; fragments.cuh has the mathematics, and schedule.h
 * the table. A block takes a head's keys a tile at a time, and steps through the queries for each.
 * It alone adds to that head's dQ, in the order of the keys, so the result is deterministic.
 *
 * Step    128 keys x 64 queries, transposed: P^T and dS^T come out as operands for dV and dK.
 * Warps   0-1   describe the queries: lse, delta and dropout keys
 *         2     loads
 *         4-7   dQ += dS K, summed in shared memory or the workspace
 *         8-15  hold K, V, dK and dV of 16 keys each, and do the other four products
 * Shared  Three stages of Q, dO and (for the first keys) O; K twice, V once, dS twice; gradients on
 *         their way out; the first sums of dQ.
 * Sync    loader -> loaded -> describers -> q_ring -> key warps, which release it to the loader
 *         loader -> k_ring -> key warps, which signal v_free, and query warps, which release it
 *         key warps -> d_s_ring -> query warps */
#include "kernels/fmha/schedule.h"
#include "kernels/fmha/sm90.cuh"

namespace {

constexpr int D = 64, QUERIES = FMHA_STEP_QUERIES, KEYS = FMHA_STEP_KEYS;
constexpr int STAGES = 3;
constexpr int DESCRIBING_WARPS = QUERIES / 32, LOADING_WARP = DESCRIBING_WARPS;
constexpr int FIRST_QUERY_WARP = GROUP_WARPS, FIRST_KEY_WARP = 2 * GROUP_WARPS;
constexpr int KEY_WARPS = KEYS / WARP_ROWS, THREADS = 32 * (FIRST_KEY_WARP + KEY_WARPS);
constexpr int LOAD_REGISTERS = 40, QUERY_REGISTERS = 72, KEY_REGISTERS = 200;

/* A tile of dQ in FP32. Each thread of a warpgroup keeps its fragment in one column. */
struct query_sum {
    float4 quads[D / 8][GROUP_THREADS];
};

struct arguments {
    row_map<KEYS, D> kv;
    row_map<QUERIES, D> q, o, d_o;
    row_map<WARP_ROWS, D> d_qkv;
    fmha_scalars s;
    const fmha_task_t *tasks;
    int first_task;
    const float *lse;
    void *workspace;
};

struct stage {
    panel_tile<QUERIES, D> q, d_o, o;
};

struct shared_memory {
    stage stages[STAGES];
    panel_tile<KEYS, D> k[2], v;
    panel_tile<KEYS, QUERIES> d_s[2];
    panel_tile<WARP_ROWS, D> d_k[KEY_WARPS], d_v[KEY_WARPS], d_q[GROUP_WARPS];
    query_sum sums[FMHA_SHARED_SUMS];
    query_stats<QUERIES> stats[STAGES];
    uint32_t column_keys[KEYS / 2];
    barrier_ring<STAGES> q_ring;      /* full once described */
    barrier_ring<2> k_ring, d_s_ring; /* k_ring.full covers V too */
    mbarrier_t loaded[STAGES], v_free;
};

/* Calls visit(task, first key) for each tile of keys of the block's tasks. */
template <typename Visit>
__device__ __forceinline__ void for_each_key_tile(const arguments &a, Visit visit) {
    int index = a.first_task + blockIdx.x;
    do {
        const int4 *halves = (const int4 *)&a.tasks[index];
        int4 low = __ldg(halves), high = __ldg(halves + 1);
        fmha_task_t task = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
        if (task.next)
            prefetch_l1(&a.tasks[task.next]);
        for (int key = task.first_key; key < task.end_key; key += KEYS)
            visit(task, key);
        index = task.next;
    } while (index);
}

__device__ __forceinline__ int first_query(const arguments &a, int key) {
    return a.s.causal ? key : 0;
}

/* ---- The loader: one warp ---- */

__device__ __forceinline__ void load_keys(const arguments &a, shared_memory &shared,
                                          const fmha_task_t &task, int key, uint32_t tiles) {
    mbarrier_t *full = shared.k_ring.full_at(tiles);
    shared.k_ring.wait_empty(tiles);
    mbarrier_wait(&shared.v_free, tiles % 2 ^ 1);
    if (elect_one()) {
        mbarrier_expect(full, 2 * sizeof shared.v);
        a.kv.load(shared.k[tiles % 2], PART_K * a.s.num_heads + task.head, task.start + key,
                  task.length - key, full, L2_EVICT_FIRST);
        a.kv.load(shared.v, PART_V * a.s.num_heads + task.head, task.start + key, task.length - key,
                  full, L2_EVICT_FIRST);
    }
    uint64_t stream = dropout_stream(a.s.seed, task.sequence, task.head);
#pragma unroll 1
    for (int pair = lane_id(); pair < KEYS / 2; pair += 32)
        shared.column_keys[pair] = dropout_column_key(stream, key + 2 * pair);
    warp_arrive(full);
}

/* lse comes by cp.async ahead of the tiles: a later load would wait behind the next stages. */
__device__ __forceinline__ void load_queries(const arguments &a, shared_memory &shared,
                                             const fmha_task_t &task, int key, int query,
                                             ring_cursor<STAGES> ring) {
    stage &to = shared.stages[ring.stage];
    query_stats<QUERIES> &stats = shared.stats[ring.stage];
    mbarrier_t *loaded = &shared.loaded[ring.stage];
    int token = task.start + query, remaining = task.length - query;
    bool with_o = key == task.first_key;
    l2_policy policy = key + KEYS < task.length ? L2_EVICT_NORMAL : L2_EVICT_FIRST;
    shared.q_ring.wait_empty(ring);
#pragma unroll
    for (int row = threadIdx.x % 32; row < QUERIES; row += 32)
        if (row < remaining)
            cp_async_4(shared_address(&stats.log2_lse[stats.slot(row)]),
                       a.lse + ((token + row) * a.s.num_heads + task.head));
    mbarrier_arrive_after_cp_async(loaded);
    if (elect_one()) {
        mbarrier_arrive_expect(loaded, (with_o ? 3 : 2) * sizeof to.q);
        a.q.load(to.q, task.head, token, remaining, loaded, policy);
        a.d_o.load(to.d_o, task.head, token, remaining, loaded, policy);
        if (with_o)
            a.o.load(to.o, task.head, token, remaining, loaded, L2_EVICT_FIRST);
    }
}

__device__ __forceinline__ void load(const arguments &a, shared_memory &shared) {
    ring_cursor<STAGES> ring;
    uint32_t tiles = 0;
    for_each_key_tile(a, [&](const fmha_task_t &task, int key) {
        load_keys(a, shared, task, key, tiles++);
        for (int query = first_query(a, key); query < task.length; query += QUERIES) {
            load_queries(a, shared, task, key, query, ring);
            ring.advance();
        }
    });
}

/* ---- The describers: a thread for each query ---- */

template <typename T>
__device__ __forceinline__ float sum_row(const stage &from, int row) {
    float sum = 0;
#pragma unroll 2
    for (int chunk = 0; chunk < D / 8; chunk++)
        sum += dot_chunks<T>(load_shared_16(from.o.view().at(row, chunk)),
                             load_shared_16(from.d_o.view().at(row, chunk)));
    return sum;
}

/* A thread works out delta at a task's first keys, and reads it back at the others. The splits of
 * a head all write the same value. */
template <typename T, bool DROPS>
__device__ __forceinline__ void describe(const arguments &a, shared_memory &shared) {
    ring_cursor<STAGES> ring;
    int row = threadIdx.x, slot = query_stats<QUERIES>::slot(row);
    float *deltas = (float *)a.workspace;
    for_each_key_tile(a, [&](const fmha_task_t &task, int key) {
        uint64_t stream = dropout_stream(a.s.seed, task.sequence, task.head);
        bool is_first = key == task.first_key;
        for (int query = first_query(a, key); query < task.length; query += QUERIES) {
            bool exists = query + row < task.length;
            int index = (task.start + query + row) * a.s.num_heads + task.head;
            float delta = exists && !is_first ? deltas[index] : 0;
            uint32_t dropout_key = DROPS ? dropout_row_key(stream, query + row) : 0;
            mbarrier_wait(&shared.loaded[ring.stage], ring.parity);
            if (is_first) {
                delta = sum_row<T>(shared.stages[ring.stage], row) * a.s.keep_rate;
                if (exists && key + KEYS < task.end_key)
                    deltas[index] = delta;
            }
            query_stats<QUERIES> &stats = shared.stats[ring.stage];
            stats.set(row, exists ? lse_in_base_2(stats.log2_lse[slot]) : INFINITY, delta,
                      dropout_key);
            warp_arrive(shared.q_ring.full_at(ring));
            ring.advance();
        }
    });
}

/* ---- The key warps ---- */

constexpr int N = QUERIES / 2; /* a lane's scores */

/* What a warp knows of its 16 keys. */
struct key_state {
    uint32_t k[D / 4], v[D / 4], dropout_key;
    float scores[N], d_p[N];
    uint32_t kept[N / 2], d_s[N / 2];
    float d_k[D / 2], d_v[D / 2];
};

template <typename T, bool DROPS>
struct key_warp {
    const arguments &a;
    shared_memory &shared;
    int warp; /* among the key warps */
    ring_cursor<STAGES> ring;
    uint32_t tiles = 0, steps = 0;

    /* The key that this lane names to ldmatrix and stmatrix. */
    __device__ __forceinline__ int named_row() const {
        return key_of_row(threadIdx.x % 16);
    }

    __device__ __forceinline__ uint32_t operand_at(const panel_tile<KEYS, D> &tile, int i) const {
        return tile.fragment_at(warp * WARP_ROWS + named_row(), own_side(), i);
    }

    __device__ __forceinline__ void fetch_keys(key_state &x) {
        shared.k_ring.wait_full(tiles);
        x.dropout_key = shared.column_keys[warp * WARP_ROWS / 2 + threadIdx.x % 32 / 4];
#pragma unroll
        for (int i = 0; i < D / 16; i++) {
            ldmatrix_x4(x.k + 4 * i, operand_at(shared.k[tiles % 2], i));
            ldmatrix_x4(x.v + 4 * i, operand_at(shared.v, i));
        }
        wgmma_pin(x.k);
        wgmma_pin(x.v);
        warp_arrive(&shared.v_free);
        tiles++;
    }

    __device__ __forceinline__ void start_scores_and_d_p(key_state &x) {
        shared.q_ring.wait_full(ring);
        wgmma_fence();
        issue_abt<T>(x.scores, x.k, shared.stages[ring.stage].q);
        wgmma_commit();
        issue_abt<T>(x.d_p, x.v, shared.stages[ring.stage].d_o);
        wgmma_commit();
    }

    /* From the scores and dP, which are under way, to P Z and dS. */
    __device__ __forceinline__ void weigh(key_state &x, int first_key, int query, int length) {
        const query_stats<QUERIES> &stats = shared.stats[ring.stage];
        bool has_lowered = stats.has_lowered();
        wgmma_wait<1>();
        wgmma_pin(x.scores);
        float p[N];
#pragma unroll
        for (int i = 0; i < N; i++)
            p[i] = x.scores[i];
        recompute_probabilities(p, a.s.log2_scale, stats);
        wgmma_pin(p);
        wgmma_wait<0>();
        wgmma_pin(x.d_p);
        if (uniform(has_lowered) || first_key + WARP_ROWS > (a.s.causal ? query : length)) {
            limit_to_one(p);
            int own_key = first_key + key_of_row(threadIdx.x % 32 / 4), hidden[2];
#pragma unroll
            for (int row = 0; row < 2; row++)
                hidden[row] = own_key + row >= length ? QUERIES
                              : a.s.causal            ? own_key + row - query
                                                      : 0;
            zero_before(p, hidden);
        }
        differentiate<T, DROPS>(x.kept, x.d_s, p, x.d_p, stats, x.dropout_key, a.s.thresholds);
        wgmma_pin(x.kept);
        wgmma_pin(x.d_s);
    }

    __device__ __forceinline__ void start_gradients(key_state &x, bool is_first) {
        const stage &from = shared.stages[ring.stage];
        wgmma_pin(x.d_k);
        wgmma_pin(x.d_v);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < QUERIES / 16; i++) {
            wgmma<T, D, major::mn>(x.d_v, x.kept + 4 * i, row_steps(from.d_o)(i),
                                   i > 0 || !is_first);
            wgmma<T, D, major::mn>(x.d_k, x.d_s + 4 * i, row_steps(from.q)(i), i > 0 || !is_first);
        }
        wgmma_commit();
    }

    __device__ __forceinline__ void write_d_s(key_state &x) {
        shared.d_s_ring.wait_empty(steps);
#pragma unroll
        for (int i = 0; i < QUERIES / 16; i++)
            stmatrix_x4(operand_at(shared.d_s[steps % 2], i), x.d_s + 4 * i);
        fence_async_shared();
        warp_arrive(shared.d_s_ring.full_at(steps));
    }

    __device__ __forceinline__ void finish_gradients(key_state &x) {
        wgmma_wait<0>();
        wgmma_pin(x.d_k);
        wgmma_pin(x.d_v);
        wgmma_pin(x.kept);
        wgmma_pin(x.d_s);
        shared.q_ring.release(ring);
    }

    __device__ __forceinline__ void store(key_state &x, const fmha_task_t &task, int first_key) {
        int token = task.start + first_key, remaining = task.length - first_key;
        if (remaining <= 0)
            return;
        float factor = a.s.inverse_keep_rate;
        scale_rows(x.d_v, {factor, factor});
        scale_rows(x.d_k, {factor * a.s.sm_scale, factor * a.s.sm_scale});
        tma_store_wait_read();
        __syncwarp();
        store_fragment<T>(shared.d_v[warp], x.d_v, named_row(), own_side());
        store_fragment<T>(shared.d_k[warp], x.d_k, named_row(), own_side());
        warp_store([&] {
            a.d_qkv.store(shared.d_v[warp], 0, PART_V * a.s.num_heads + task.head, token,
                          remaining);
            a.d_qkv.store(shared.d_k[warp], 0, PART_K * a.s.num_heads + task.head, token,
                          remaining);
        });
    }

    __device__ __forceinline__ void sum_gradients(const fmha_task_t &task, int key) {
        int first_key = key + warp * WARP_ROWS, begin = first_query(a, key), query = begin;
        key_state x;
        fetch_keys(x);
        do {
            start_scores_and_d_p(x);
            weigh(x, first_key, query, task.length);
            start_gradients(x, query == begin);
            write_d_s(x);
            finish_gradients(x);
            ring.advance();
            steps++;
        } while ((query += QUERIES) < task.length);
        store(x, task, first_key);
    }
};

/* ---- The query warps ---- */

__device__ __forceinline__ void read_sum(float (&d_q)[D / 2], const query_sum &sum) {
#pragma unroll
    for (int i = 0; i < D / 8; i++)
        (float4 &)d_q[4 * i] = sum.quads[i][threadIdx.x % GROUP_THREADS];
}

__device__ __forceinline__ void write_sum(query_sum &sum, const float (&d_q)[D / 2]) {
#pragma unroll
    for (int i = 0; i < D / 8; i++)
        sum.quads[i][threadIdx.x % GROUP_THREADS] = {d_q[4 * i], d_q[4 * i + 1], d_q[4 * i + 2],
                                                     d_q[4 * i + 3]};
}

template <typename T>
struct query_warp {
    const arguments &a;
    shared_memory &shared;
    int warp; /* among the query warps */
    uint32_t tiles = 0, steps = 0;

    __device__ __forceinline__ void add_step(float (&d_q)[D / 2], bool is_first) {
        shared.d_s_ring.wait_full(steps);
        wgmma_pin(d_q);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < KEYS / 16; i++)
            wgmma<T, D, major::mn, major::mn>(d_q, row_steps(shared.d_s[steps % 2])(i),
                                              row_steps(shared.k[tiles % 2])(i),
                                              i > 0 || !is_first);
        wgmma_commit();
        wgmma_wait<0>();
        wgmma_pin(d_q);
        shared.d_s_ring.release(steps);
        steps++;
    }

    __device__ __forceinline__ void store(float (&d_q)[D / 2], const fmha_task_t &task, int query) {
        query += warp * WARP_ROWS;
        if (query >= task.length)
            return;
        float factor = a.s.sm_scale * a.s.inverse_keep_rate;
        scale_rows(d_q, {factor, factor});
        tma_store_wait_read();
        __syncwarp();
        store_fragment<T>(shared.d_q[warp], d_q, threadIdx.x % 16, own_side());
        warp_store([&] {
            a.d_qkv.store(shared.d_q[warp], 0, task.head, task.start + query, task.length - query);
        });
    }

    __device__ __forceinline__ void sum_gradients(const fmha_task_t &task, int key) {
        query_sum *sums = (query_sum *)a.workspace + task.sums;
        bool is_split = task.first_key > 0 || task.end_key < task.length;
        bool is_first = key == task.first_key;
        int begin = first_query(a, key);
        if (is_split && is_first) /* the merge reads all of a split's sums */
            for (int query = 0; query < begin; query += QUERIES)
                write_sum(sums[query / QUERIES], {});
        shared.k_ring.wait_full(tiles);
        for (int query = begin; query < task.length; query += QUERIES) {
            int index = query / QUERIES;
            bool in_shared = index < FMHA_SHARED_SUMS;
            bool is_final = key + KEYS >= task.end_key || (a.s.causal && query < key + KEYS);
            float d_q[D / 2];
            if (!is_first && in_shared)
                read_sum(d_q, shared.sums[index]);
            else if (!is_first)
                read_sum(d_q, sums[index]);
            add_step(d_q, is_first);
            if (is_final && !is_split)
                store(d_q, task, query);
            else if (in_shared && !is_final)
                write_sum(shared.sums[index], d_q);
            else
                write_sum(sums[index], d_q);
        }
        shared.k_ring.release(tiles);
        tiles++;
    }
};

__device__ __forceinline__ void init_barriers(shared_memory &shared) {
    for (mbarrier_t &loaded : shared.loaded)
        mbarrier_init(&loaded, 32 + 1);
    shared.q_ring.init(DESCRIBING_WARPS, KEY_WARPS);
    shared.k_ring.init(1, GROUP_WARPS);
    shared.d_s_ring.init(KEY_WARPS, GROUP_WARPS);
    mbarrier_init(&shared.v_free, KEY_WARPS);
    mbarrier_fence_init();
}

template <typename Role>
__device__ __forceinline__ void sum_gradients(Role role) {
    for_each_key_tile(role.a,
                      [&](const fmha_task_t &task, int key) { role.sum_gradients(task, key); });
    tma_store_wait_read();
}

template <typename T, bool DROPS>
__global__ void __launch_bounds__(THREADS, 1) backward(const __grid_constant__ arguments a) {
    auto &shared = dynamic_shared<shared_memory>();
    int warp = warp_index();
    if (warp == 0 && elect_one())
        init_barriers(shared);
    if (warp == LOADING_WARP && elect_one()) {
        prefetch_l1(&a.tasks[a.first_task + blockIdx.x]);
        tma_prefetch_map(&a.kv.map);
        tma_prefetch_map(&a.q.map);
        tma_prefetch_map(&a.d_o.map);
        tma_prefetch_map(&a.o.map);
    }
    __syncthreads();
    allow_next_kernel();
    if (warp >= FIRST_KEY_WARP) {
        warpgroup_grow_registers<KEY_REGISTERS>();
        sum_gradients(key_warp<T, DROPS>{a, shared, warp - FIRST_KEY_WARP});
    } else if (warp >= FIRST_QUERY_WARP) {
        warpgroup_shrink_registers<QUERY_REGISTERS>();
        sum_gradients(query_warp<T>{a, shared, warp - FIRST_QUERY_WARP});
    } else {
        warpgroup_shrink_registers<LOAD_REGISTERS>();
        if (warp < DESCRIBING_WARPS)
            describe<T, DROPS>(a, shared);
        else if (warp == LOADING_WARP)
            load(a, shared);
    }
}

/* ---- Adding up the splits of dQ. A warp takes two rows of a tile. ---- */

constexpr int MERGE_THREADS = 512, MERGE_REPEATS = sizeof(query_sum) / 16 / MERGE_THREADS;

template <typename T>
__global__ void __launch_bounds__(MERGE_THREADS)
    merge(const char *table, int slice, const query_sum *sums, T *d_qkv, fmha_scalars s) {
    fmha_slice_t header = ((const fmha_slice_t *)table)[slice];
    const auto *merges = (const fmha_merge_t *)(table + header.merges_offset) + header.first_merge;
    float factor = s.sm_scale * s.inverse_keep_rate;
    int lane = lane_id();
    for (int m = blockIdx.x; m < header.num_merges; m += gridDim.x) {
        fmha_merge_t task = merges[m];
        wait_for_previous_kernel();
        float4 totals[MERGE_REPEATS] = {};
#pragma unroll 4
        for (int split = 0; split < task.splits; split++) {
#pragma unroll
            for (int i = 0; i < MERGE_REPEATS; i++) {
                int quad = (threadIdx.x + i * MERGE_THREADS) / 32;
                float4 part = __ldcg(
                    &sums[task.sums + split * task.stride].quads[lane / 4][4 * quad + lane % 4]);
                totals[i] = {totals[i].x + part.x, totals[i].y + part.y, totals[i].z + part.z,
                             totals[i].w + part.w};
            }
        }
#pragma unroll
        for (int i = 0; i < MERGE_REPEATS; i++) {
            int quad = (threadIdx.x + i * MERGE_THREADS) / 32,
                row = quad / 8 * WARP_ROWS + quad % 8;
            auto store = [&](int at, float first, float second) {
                if (at < task.rows)
                    ((uint32_t *)(d_qkv + s.row(task.token + at, PART_Q, task.head) * D))[lane] =
                        pack_pair<T>(first * factor, second * factor);
            };
            store(row, totals[i].x, totals[i].y);
            store(row + 8, totals[i].z, totals[i].w);
        }
    }
    wait_for_previous_kernel(); /* what follows this launch may count on both having ended */
}

template <typename T>
attnd_status_t launch_slice(const attnd_plan_t *plan, arguments &a, int slice, T *d_qkv,
                            const attnd_launch_t *launch) {
    fmha_slice_t header = PLAN_TABLE(plan, fmha_slice_t, 0)[slice];
    int units = plan->device->num_units;
    bool replayable = plan->options.replayable;
    unsigned blocks = replayable ? units : header.num_blocks;
    unsigned merges = replayable ? 2 * units : header.num_merges;
    a.first_task = slice * units;
    if (blocks)
        TRY(cuda_launch(a.s.thresholds ? backward<T, true> : backward<T, false>,
                        {blocks, THREADS, sizeof(shared_memory)}, launch->stream, a));
    if (!merges)
        return ATTND_OK;
    launch_shape shape = {merges, MERGE_THREADS};
    shape.dependent = true;
    return cuda_launch(merge<T>, shape, launch->stream, (const char *)launch->table, slice,
                       (const query_sum *)launch->workspace, d_qkv, a.s);
}

attnd_status_t run(const attnd_plan_t *plan, const void *given, const attnd_launch_t *launch) {
    const auto *tensors = (const attnd_fmha_bwd_tensors_t *)given;
    const attnd_fmha_problem_t &problem = plan->problem.fmha;
    const auto *tasks = (const fmha_task_t *)((char *)launch->table + fmha_tasks_offset(plan));
    arguments a = {
        {}, {}, {}, {}, {}, fmha_scalars(problem), tasks, 0, tensors->lse, launch->workspace};
    TRY(a.kv.encode(tensors->qkv, PARTS * problem.num_heads));
    TRY(a.q.encode(tensors->qkv, PARTS * problem.num_heads));
    TRY(a.o.encode(tensors->o, problem.num_heads));
    TRY(a.d_o.encode(tensors->d_o, problem.num_heads));
    TRY(a.d_qkv.encode(tensors->d_qkv, PARTS * problem.num_heads));
    int end = launch->slice ? launch->slice : plan->info.num_slices;
    for (int slice = max(launch->slice - 1, 0); slice < end; slice++)
        TRY(problem.dtype == ATTND_FP16
                ? launch_slice(plan, a, slice, (half *)tensors->d_qkv, launch)
                : launch_slice(plan, a, slice, (bfloat16 *)tensors->d_qkv, launch));
    return ATTND_OK;
}

/* A slice of this kernel holds whole heads, and a batch-invariant head runs on one SM. The portable
 * kernel is slower, but can end a slice after any wave of tiles. */
bool covers(const attnd_plan_t *plan) {
    constexpr double LONGEST_SLICE_US = 10000;
    const attnd_plan_options_t &options = plan->options;
    if (plan->problem.fmha.head_dim != D)
        return false;
    if (options.slice_us == 0 || options.replayable)
        return true;
    double longest = fmha_longest(&plan->problem.fmha),
           us = fmha_estimate_us(plan, longest * longest, 5);
    return !options.batch_invariant && us <= fmax(options.slice_us, LONGEST_SLICE_US);
}

} // namespace

const kernel_t fmha_bwd_sm90 = {"sm90_fmha_bwd", FAMILY_SM90, covers, fmha_schedule, run};
