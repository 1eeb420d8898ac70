/* MLA on Hopper for a decode step of up to 8 tokens of up to 16 heads, over 16-bit keys. Such a
 * step is mostly latency, so this is one launch that plans for itself and merges its own splits.
 *
 * Tile    16 query rows x 16 keys. A token has one or more clusters of 8 blocks.
 * Warps   0-3, the scorers: each keeps Q in registers, and computes P for every fourth tile.
 *         4-7, the accumulators: each keeps 128 columns of O += P V.
 *         8-11, the loaders, which then merge.
 * Shared  Q, a ring of eight tiles with their P, and 64 columns of O from each of the 8 blocks.
 * Sync    Copies signal ring.full, and accumulators ring.empty. A scorer signals `scored` to them
 *         and to the next scorer, which goes on with its softmax. Columns of O signal `gathered`
 *         as they arrive. Of a token's several clusters, the warp that comes last to a counter
 *         merges, so no cluster waits for another. */
#include "kernels/mla/scored_tiles.cuh"
#include "kernels/mla/sm90_few_tokens.cuh"
#include "kernels/ptx/tma.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/tile/merge.cuh"
#include "kernels/tile/ring.cuh"
#include "kernels/tile/tile.cuh"

namespace {

constexpr int ROWS = WARP_ROWS, THREADS = 3 * GROUP_THREADS;
constexpr int KEYS = 16, WARP_KEYS = KEYS / GROUP_WARPS, STAGES = 8;
constexpr int SCORER_REGISTERS = 216, OTHER_REGISTERS = 144;
constexpr int STEPS = (LATENT + ROPE) / 16, WARP_COLUMNS = LATENT / GROUP_WARPS;
constexpr int PITCH = 32 * STEPS + 16;          /* an odd number of chunks avoids bank conflicts */
constexpr int BLOCK_COLUMNS = LATENT / CLUSTER; /* that it merges */
static_assert(STAGES * WARP_KEYS == 32, "a loader's lanes hold the pages of the whole ring");
static_assert(ROWS * BLOCK_COLUMNS == 8 * GROUP_THREADS, "a loader merges one chunk");

/* Some columns of a block's result, as rounded_partial. A chunk is a lane's four pairs of one of
 * its two rows. */
struct sent_columns {
    uint4 chunks[BLOCK_COLUMNS / 32][2][32];
    float4 tops_and_sums[ROWS / 2];
};

struct shared_t {
    char keys[STAGES][KEYS][PITCH], q[ROWS][PITCH];
    scored_tiles<STAGES> scored;
    sent_columns received[CLUSTER];
    barrier_ring<STAGES> ring;
    mbarrier_t has_q, gathered;
};

using ring_t = ring_cursor<STAGES>;

/* A block's part of its cluster's result. The workspace has one for each block, and the table a
 * counter for each loading warp. */
struct block_partial {
    float4 values[2][GROUP_THREADS];
    float2 top_and_sum[GROUP_THREADS];
};

struct step_params {
    int32_t batch_size; /* with lengths on the device, and else 0 */
    uint32_t *counters;
    block_partial *partials;
    attnd_lengths_t lengths;
    token_work clusters[MAX_CLUSTERS]; /* with lengths on the host */
};

/* A block's share of its token's keys. */
struct work_t {
    token_work all;
    int key_begin, num_keys;
};

__device__ __forceinline__ work_t find_work(const mla_params &p, const step_params &step) {
    token_work all = step.batch_size ? share_on_device(step.lengths, step.batch_size, p.causal)
                                     : step.clusters[blockIdx.x / CLUSTER];
    int begin = min(((int)blockIdx.x - all.first_cluster * CLUSTER) * all.block_keys, all.num_keys);
    return {all, begin, min(all.block_keys, all.num_keys - begin)};
}

/* ---- Loading ---- */

/* Whole warp. Copies the N rows whose two parts the lanes from `first_lane` on point to. Those from
 * `count` on, and columns that the problem lacks, become zeros. */
template <int N>
__device__ __forceinline__ void copy_rows(const mla_params &p, char (*to)[PITCH],
                                          const char *latent, const char *rope, int first_lane,
                                          int count, l2_policy policy) {
    int lane = lane_id();
    auto of_row = [&](const char *part, int i) {
        return (const char *)__shfl_sync(ALL_LANES, (uint64_t)part, first_lane + i);
    };
    /* The shuffle hides the uniform term; see loader::address in sm90.cuh. */
    uint32_t own = __shfl_sync(ALL_LANES, shared_address(to) + 16 * lane, lane);
#pragma unroll
    for (int i = 0; i < N; i++) {
        const char *from = of_row(latent, i) + 16 * lane;
#pragma unroll
        for (int half = 0; half < 2; half++)
            cp_async_16(own + i * PITCH + half * 2 * HALF_COLUMNS, from + half * 2 * HALF_COLUMNS,
                        i < count && half < p.latent_halves, policy);
    }
#pragma unroll
    for (int i = 0; i < N; i += 4)
        cp_async_16(own + i * PITCH + lane / 8 * (PITCH - 2 * ROPE) + 2 * LATENT,
                    of_row(rope, i + lane / 8) + lane % 8 * 16, i + lane / 8 < count && p.has_rope,
                    policy);
}

__device__ __forceinline__ void load_queries(const mla_params &p, const work_t &work,
                                             shared_t &shared, int warp) {
    constexpr int N = ROWS / GROUP_WARPS;
    int head = warp * N + lane_id() % N;
    copy_rows<N>(p, &shared.q[warp * N], p.q[0].row(work.all.token, head),
                 p.q[1].row(work.all.token, head), 0, p.heads.divisor - warp * N, L2_EVICT_NORMAL);
    mbarrier_arrive_after_cp_async(&shared.has_q);
}

template <typename Recorder>
__device__ __forceinline__ void load_keys(const mla_params &p, const work_t &work, shared_t &shared,
                                          int warp, Recorder &trace) {
    int key =
        work.key_begin + lane_id() / WARP_KEYS * KEYS + warp * WARP_KEYS + lane_id() % WARP_KEYS;
    auto fetch_page = [&] {
        return key < work.key_begin + work.num_keys ? p.page_of(work.all.kv_start, key) : 0;
    };
    int page = fetch_page();
    const char *latent, *rope;
    ring_t at;
    for (int left = work.num_keys; left > 0; left -= KEYS, at.advance()) {
        if (at.stage == 0) {
            latent = p.key_row(0, page, key, false), rope = p.key_row(1, page, key, false);
            key += STAGES * KEYS;
            page = fetch_page();
        }
        shared.ring.wait_empty(at);
        trace.begin(EVENT_ISSUE_LOAD_KV);
        copy_rows<WARP_KEYS>(p, &shared.keys[at.stage][warp * WARP_KEYS], latent, rope,
                             at.stage * WARP_KEYS, left - warp * WARP_KEYS, L2_EVICT_FIRST);
        mbarrier_arrive_after_cp_async(shared.ring.full_at(at));
        trace.end(EVENT_ISSUE_LOAD_KV);
    }
}

/* ---- The products ---- */

template <typename T, typename Recorder>
__device__ __forceinline__ void score_keys(const mla_params &p, const work_t &work,
                                           shared_t &shared, int warp, Recorder &trace) {
    constexpr int CHAINS = 3; /* of products that do not wait for each other */
    int lane = lane_id();
    uint32_t q[STEPS][4];
    mbarrier_wait(&shared.has_q, 0);
#pragma unroll
    for (int step = 0; step < STEPS; step++)
        ldmatrix_x4(q[step], shared_address(&shared.q[lane % 16][32 * step + lane / 16 * 16]));
    for (int tile = warp; tile * KEYS < work.num_keys; tile += GROUP_WARPS) {
        ring_t at(tile);
        const char *row = shared.keys[at.stage][lane % 8 + lane / 16 * 8] + lane / 8 % 2 * 16;
        int left = work.num_keys - tile * KEYS;
        trace.begin(EVENT_WAIT_FULL);
        shared.ring.wait_full(at);
        trace.end(EVENT_WAIT_FULL);

        trace.begin(EVENT_GEMM_QK);
        float parts[CHAINS][KEYS / 2] = {}, s[KEYS / 2];
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            uint32_t k[4];
            ldmatrix_x4(k, shared_address(row + 32 * step));
            mma_16x8x16<T>(&parts[step % CHAINS][0], q[step], k[0], k[1]);
            mma_16x8x16<T>(&parts[step % CHAINS][4], q[step], k[2], k[3]);
        }
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++)
            s[i] = parts[0][i] + parts[1][i] + parts[2][i];
        trace.end(EVENT_GEMM_QK);

        trace.begin(EVENT_SOFTMAX_UPDATE);
        mask_scores_from(s, {left, left});
        shared.scored.add<T>(p, tile, s);
        trace.end(EVENT_SOFTMAX_UPDATE);
    }
}

/* Each store goes to one block as a whole. */
template <typename T>
__device__ __forceinline__ void send_columns(shared_t &shared, int warp,
                                             const online_softmax &softmax,
                                             const float (&o)[WARP_COLUMNS / 2]) {
    constexpr int OWNERS = WARP_COLUMNS / BLOCK_COLUMNS;
    int lane = lane_id();
    sent_columns &to = shared.received[blockIdx.x % CLUSTER];
    float sums[2] = {quad_sum(softmax.sum[0]), quad_sum(softmax.sum[1])};
#pragma unroll
    for (int h = 0; h < 2; h++) {
        float inverse = sums[h] == 0 ? 0 : fast_reciprocal(sums[h]);
#pragma unroll
        for (int column = 0; column < WARP_COLUMNS; column += 32) {
            auto pair = [&](int i) {
                const float *both = &o[column / 2 + 4 * i + 2 * h];
                return pack_pair<T>(both[0] * inverse, both[1] * inverse);
            };
            store_remote_16(&to.chunks[column % BLOCK_COLUMNS / 32][h][lane],
                            {pair(0), pair(1), pair(2), pair(3)}, &shared.gathered,
                            warp * OWNERS + column / BLOCK_COLUMNS);
        }
    }
    if (lane % 4 < OWNERS)
        store_remote_16(&to.tops_and_sums[lane / 4],
                        {__float_as_uint(softmax.max[0]), __float_as_uint(sums[0]),
                         __float_as_uint(softmax.max[1]), __float_as_uint(sums[1])},
                        &shared.gathered, warp * OWNERS + lane % 4);
}

template <typename T, typename Recorder>
__device__ __forceinline__ void accumulate(const work_t &work, shared_t &shared, int warp,
                                           Recorder &trace) {
    int lane = lane_id();
    online_softmax softmax;
    float o[WARP_COLUMNS / 2] = {};
    ring_t at;
    for (int key = 0; key < work.num_keys; key += KEYS, at.advance()) {
        const char *row =
            shared.keys[at.stage][lane % 16] + 2 * warp * WARP_COLUMNS + lane / 16 * 16;
        uint32_t v[WARP_COLUMNS / 16][4];
        trace.begin(EVENT_WAIT_PEER);
        shared.ring.wait_full(at);
#pragma unroll
        for (int i = 0; i < WARP_COLUMNS / 16; i++)
            ldmatrix_x4_trans(v[i], shared_address(row + 32 * i));
        shared.scored.wait(at);
        trace.end(EVENT_WAIT_PEER);

        trace.begin(EVENT_GEMM_PV);
        uint32_t a[4];
        shared.scored.take(at, key > 0, a, o);
        softmax = shared.scored.softmax_after(at);
#pragma unroll
        for (int i = 0; i < WARP_COLUMNS / 8; i++)
            mma_16x8x16<T>(&o[4 * i], a, v[i / 2][i % 2 * 2], v[i / 2][i % 2 * 2 + 1]);
        shared.ring.release(at);
        trace.end(EVENT_GEMM_PV);
    }
    trace.begin(EVENT_SPLIT_K);
    send_columns<T>(shared, warp, softmax, o);
    trace.end(EVENT_SPLIT_K);
}

/* ---- Merging ---- */

/* The block of the token's first cluster that merges the same columns as this one. */
__device__ __forceinline__ int first_merging_block(const work_t &work) {
    return work.all.first_cluster * CLUSTER + blockIdx.x % CLUSTER;
}

/* Whole warp. Leaves its result for the token's other clusters. True in the warp that comes last,
 * whose result is then that of them all. */
__device__ __forceinline__ bool merge_clusters(const step_params &step, const work_t &work,
                                               int warp, partial<8> &merged) {
    int own = threadIdx.x % GROUP_THREADS;
    int first_block = first_merging_block(work);
    block_partial &to = step.partials[blockIdx.x];
    const float *x = merged.values;
    to.values[0][own] = {x[0], x[1], x[2], x[3]};
    to.values[1][own] = {x[4], x[5], x[6], x[7]};
    to.top_and_sum[own] = {merged.top, merged.sum};
    __syncwarp();
    bool last = lane_id() == 0 && arrives_last(&step.counters[first_block * GROUP_WARPS + warp],
                                               work.all.num_clusters);
    __syncwarp();
    if (!__any_sync(ALL_LANES, last))
        return false;
    merged = {};
    merged.add_splits<8>(work.all.num_clusters, [&](int i) {
        const block_partial &from = step.partials[first_block + i * CLUSTER];
        float4 a = __ldcg(&from.values[0][own]), b = __ldcg(&from.values[1][own]);
        float2 statistics = __ldcg(&from.top_and_sum[own]);
        return partial<8>{{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}, statistics.x, statistics.y};
    });
    return true;
}

/* A warp takes 32 columns of eight rows. */
template <typename T>
__device__ __forceinline__ void write_output(const mla_params &p, const step_params &step,
                                             const work_t &work, shared_t &shared, int warp) {
    uint32_t lane = lane_id(), h = warp % 2, head = lane / 4 + 8 * h;
    uint32_t column = blockIdx.x % CLUSTER * BLOCK_COLUMNS + warp / 2 * 32 + lane % 4 * 8;
    float sink = p.sink_of(head);
    char *to = p.o.row(work.all.token, head) + column * sizeof(T);
    if (warp == 0 && lane == 0) {
        mbarrier_arrive_expect(&shared.gathered, sizeof shared.received);
        prefetch_l2(&step.counters[first_merging_block(work) * GROUP_WARPS]);
    }
    mbarrier_wait(&shared.gathered, 0);
    if (8 * h >= p.heads.divisor || uniform(column) >= p.latent_halves * HALF_COLUMNS)
        return;
    partial<8> merged;
    merged.add_splits<CLUSTER>(CLUSTER, [&](int i) {
        const sent_columns &from = shared.received[i];
        float2 statistics = ((const float2 *)&from.tops_and_sums[lane / 4])[h];
        return rounded_partial<T>{from.chunks[warp / 2][h][lane], statistics.x, statistics.y};
    });
    if (work.all.num_clusters > 1 && !merge_clusters(step, work, warp, merged))
        return;
    float factor, lse;
    finish_row(true_max(merged.top, p.scale), merged.sum, sink, factor, lse);
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        pairs[i] = merged.pair<T>(2 * i, factor);
    quad_transpose(pairs);
    if (head >= p.heads.divisor)
        return;
    store_global_16(to, {pairs[0], pairs[1], pairs[2], pairs[3]});
    if (column == 0)
        p.write_lse(work.all.token * p.heads.divisor + head, merged.top, lse);
}

template <typename T, bool PROFILE>
__global__ __launch_bounds__(THREADS,
                             1) void mla_few_tokens_kernel(const __grid_constant__ step_params step,
                                                           const __grid_constant__ mla_params p) {
    shared_t &shared = dynamic_shared<shared_t>();
    int warp = warp_index() % GROUP_WARPS, group = warp_index() / GROUP_WARPS;
    if (threadIdx.x < STAGES) {
        mbarrier_init(&shared.ring.full[threadIdx.x], GROUP_THREADS);
        mbarrier_init(&shared.ring.empty[threadIdx.x], GROUP_WARPS);
        shared.scored.init(threadIdx.x);
        if (threadIdx.x == 0) {
            mbarrier_init(&shared.has_q, GROUP_THREADS);
            mbarrier_init(&shared.gathered, 1);
        }
        mbarrier_fence_init();
    }
    follow_previous_kernel();
    work_t work = find_work(p, step);
    if (work.all.token == MLA_NONE)
        return;
    __syncthreads();
    cluster_arrive_relaxed();

    recorder<PROFILE> trace(p.profile);
    if (group == 0) {
        warpgroup_grow_registers<SCORER_REGISTERS>();
        cluster_wait();
        score_keys<T>(p, work, shared, warp, trace);
    } else if (group == 1) {
        trace.begin(EVENT_ISSUE_LOAD_Q);
        load_queries(p, work, shared, warp);
        trace.end(EVENT_ISSUE_LOAD_Q);
        warpgroup_shrink_registers<OTHER_REGISTERS>();
        cluster_wait(); /* every block's barriers exist */
        accumulate<T>(work, shared, warp, trace);
    } else {
        warpgroup_shrink_registers<OTHER_REGISTERS>();
        load_keys(p, work, shared, warp, trace);
        cluster_wait();
        trace.begin(EVENT_WRITE_O);
        write_output<T>(p, step, work, shared, warp);
        trace.end(EVENT_WRITE_O);
    }
    trace.close();
}

/* ---- The host ---- */

/* The clusters at work may be only half of the SMs, which in a long step load too slowly. */
constexpr int MOST_CLUSTER_KEYS = 4096;
constexpr int MOST_UNBOUNDED_TOKENS = 2; /* so few leave enough clusters to follow any lengths */

int32_t most_clusters(const attnd_plan_t *plan) {
    return min(plan->device->num_units / CLUSTER, MAX_CLUSTERS);
}

bool is_short(const attnd_mla_problem_t &problem, int num_clusters) {
    if (lengths_on_device(problem.bounds))
        return problem.bounds.max_rows <= MOST_UNBOUNDED_TOKENS ||
               problem.bounds.max_kv_len <=
                   MOST_CLUSTER_KEYS * (num_clusters / problem.bounds.max_rows);
    token_work clusters[MAX_CLUSTERS] = {};
    share_on_host(problem, num_clusters, clusters);
    for (const token_work &work : clusters)
        if (work.block_keys > MOST_CLUSTER_KEYS / CLUSTER)
            return false;
    return true;
}

/* Not where bits or launches must be the same for any lengths. */
bool covers(const attnd_plan_t *plan) {
    const attnd_mla_problem_t &problem = plan->problem.mla;
    int64_t tokens = mla_num_tokens(&problem), sequences = problem.batch.batch_size;
    return key_format_of(problem) == key_format::plain && !problem.topk &&
           problem.num_heads <= ROWS && !plan->options.batch_invariant &&
           !plan->options.replayable && tokens > 0 && tokens <= sequences &&
           sequences <= min(MAX_TOKENS, most_clusters(plan) / 2) &&
           is_short(problem, most_clusters(plan) - 1); /* most cards have a small GPC */
}

attnd_status_t plan_few_tokens(attnd_plan_t *plan) {
    size_t blocks = (size_t)most_clusters(plan) * CLUSTER, offset;
    plan_workspace_add(plan, blocks * sizeof(block_partial));
    return plan_table_add(plan, blocks * GROUP_WARPS * sizeof(uint32_t), &offset);
}

template <typename T>
auto choose_kernel(bool profile) {
    return profile ? mla_few_tokens_kernel<T, true> : mla_few_tokens_kernel<T, false>;
}

attnd_status_t run_few_tokens(const attnd_plan_t *plan, const void *tensors,
                              const attnd_launch_t *launch) {
    auto &t = *(const attnd_mla_tensors_t *)tensors;
    const attnd_mla_problem_t &problem = plan->problem.mla;
    auto kernel = problem.dtype == ATTND_FP16 ? choose_kernel<half>(launch->profile)
                                              : choose_kernel<bfloat16>(launch->profile);
    launch_shape shape = {CLUSTER, THREADS, sizeof(shared_t), CLUSTER, true};
    int resident = 0;
    TRY(cuda_count_resident_clusters((const void *)kernel, shape, &resident));
    int num_clusters = max(min(resident, most_clusters(plan)), (int)mla_num_tokens(&problem));
    shape.grid = num_clusters * CLUSTER;
    step_params step = {
        0, (uint32_t *)launch->table, (block_partial *)launch->workspace, t.lengths, {}};
    if (lengths_on_device(problem.bounds))
        step.batch_size = problem.batch.batch_size;
    else
        share_on_host(problem, num_clusters, step.clusters);
    return cuda_launch(kernel, shape, launch->stream, step, mla_make_params(plan, t, *launch));
}

} // namespace

const kernel_t mla_few_tokens = {"sm90_mla_few_tokens", FAMILY_SM90, covers, plan_few_tokens,
                                 run_few_tokens};
