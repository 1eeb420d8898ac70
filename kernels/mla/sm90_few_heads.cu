/* MLA on Hopper over index lists, for up to 16 heads and an engine's FP8 rows: a tensor-parallel
 * shard of a sparse model. It is one launch, which looks its lists up and merges its own splits.
 *
 * Tile    16 heads x 16 keys. A token has a cluster of up to 8 blocks, and two blocks share an SM.
 * Warps   0-3, the loaders: each copies four keys of every tile.
 *         4-7, the scorers: each computes P for every fourth tile.
 *         8-11, the accumulators: each keeps 128 columns of O += P V.
 * Scales  Keys are widened without them. They go into the sums of Q K^T, and into P.
 * Shared  The block's slots, Q, and a ring of tiles with their P. The ring ends up holding O.
 * Sync    Copies signal ring.full, and accumulators ring.empty; scored_tiles.cuh has the rest. The
 *         cluster meets before and after its blocks read each other's O. */
#include "kernels/device/l2.h"
#include "kernels/mla/pack_list.cuh"
#include "kernels/mla/sm90_few_heads.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/tile/merge.cuh"

#include <cooperative_groups.h>

namespace {

constexpr int WARP_PANELS = PANELS / GROUP_WARPS; /* of an accumulator */
constexpr int WARPS = 3 * GROUP_WARPS, THREADS = 32 * WARPS, BLOCKS_PER_SM = 2;
constexpr int REGISTERS = 80, LOADER_REGISTERS = 40, SCORER_REGISTERS = 88;
constexpr int ACCUMULATOR_REGISTERS = 3 * REGISTERS - LOADER_REGISTERS - SCORER_REGISTERS;
constexpr int MOST_CLUSTER_BLOCKS = 8;
constexpr int LANE_ENTRIES = 3; /* with which a pair of blocks packs a usual list in one round */

struct list_params : mla_lists {
    int32_t first_token, cluster_blocks;
    l2_policy policy;
};

/* ---- The products ---- */

/* scores += Q K^T over a step, for the first eight keys and for the second. */
template <typename T>
__device__ __forceinline__ void add_step(float (&scores)[KEYS / 2], const uint32_t *queries,
                                         const uint32_t *first, const uint32_t *second) {
    uint4 q = *(const uint4 *)queries;
    uint32_t a[4] = {q.x, q.y, q.z, q.w};
    mma_16x8x16<T>(&scores[0], a, first[0], first[1]);
    mma_16x8x16<T>(&scores[4], a, second[0], second[1]);
}

template <key_format F, typename Recorder>
__device__ __forceinline__ void score_keys(const mla_params &p, int num_keys, shared_t &shared,
                                           int warp, Recorder &trace) {
    using L = row_layout<F>;
    int lane = lane_id();
    for (int tile = warp; tile * KEYS < num_keys; tile += GROUP_WARPS) {
        ring_t at(tile);
        uint32_t keys = shared_address(shared.keys[at.stage]);
        uint32_t matrices = keys + lane % 8 * PITCH + lane / 8 * 16;
        float s[KEYS / 2] = {};
        trace.begin(EVENT_WAIT_FULL);
        shared.ring.wait_full(at);
        trace.end(EVENT_WAIT_FULL);

        trace.begin(EVENT_GEMM_QK);
#pragma unroll L::MIXED ? 1 : PANELS /* seven sets of sums at once would spill */
        for (int first = 0; first < L::FP8_PANELS; first += L::SCALED_PANELS) {
            float unscaled[KEYS / 2] = {}, scales[4];
#pragma unroll
            for (int panel = first; panel < first + L::SCALED_PANELS; panel++) {
                uint32_t words[4], k[2][2 * PANEL_STEPS];
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    ldmatrix_x4(words, matrices + 8 * i * PITCH + panel * PANEL);
                    key_widener<half, key_format::fp8>()(k[i], words);
                }
#pragma unroll
                for (int step = 0; step < PANEL_STEPS; step++)
                    add_step<half>(unscaled, shared.q[panel][step][lane], &k[0][2 * step],
                                   &k[1][2 * step]);
            }
            L::read_scales(keys, first, scales);
#pragma unroll
            for (int i = 0; i < KEYS / 2; i++)
                s[i] = fmaf(unscaled[i], scales[i / 4 * 2 + i % 2], s[i]);
        }
        scale_rows(s, {shared.q_scales[lane / 4], shared.q_scales[lane / 4 + 8]});
#pragma unroll
        for (int step = 0; step < PANEL_STEPS; step += 2) {
            uint32_t k[2][4];
#pragma unroll
            for (int i = 0; i < 2; i++)
                ldmatrix_x4(k[i], matrices + 8 * i * PITCH + L::BF16_AT + 32 * step);
#pragma unroll
            for (int i = 0; i < 2; i++)
                add_step<bfloat16>(s, shared.q[L::FP8_PANELS][step + i][lane], &k[0][2 * i],
                                   &k[1][2 * i]);
        }
        trace.end(EVENT_GEMM_QK);

        trace.begin(EVENT_SOFTMAX_UPDATE);
        int left = num_keys - tile * KEYS;
        mask_scores_from(s, {left, left});
        shared.scored.add<bfloat16>(p, tile, s);
        trace.end(EVENT_SOFTMAX_UPDATE);
    }
}

/* A thread's share of a panel of 16 keys, transposed. */
struct value_panel {
    uint32_t words[4 * PANEL_STEPS];
    float scales[4];

    template <key_format F>
    __device__ __forceinline__ void read(uint32_t keys, int panel, bool is_fp8) {
        uint32_t matrices = keys + lane_id() % 16 * PITCH + lane_id() / 16 * 16;
#pragma unroll
        for (int i = 0; i < (is_fp8 ? PANEL_STEPS / 2 : PANEL_STEPS); i++)
            ldmatrix_x4_trans(&words[4 * i], matrices + panel * PANEL + 32 * i);
        if (is_fp8)
            row_layout<F>::read_scales(keys, panel, scales);
    }

    /* Register `i` of a B operand. An FP8 word has two columns of two keys, so of a step's two
     * products the first takes the even columns, and the second the odd ones. */
    __device__ __forceinline__ uint32_t operand(int product, int i, bool is_fp8) const {
        if (!is_fp8)
            return words[2 * product + i];
        uint32_t pair = fp8_in_bf16(words[product / 2 * 2 + i], product % 2, product % 2 + 2);
        return multiply_pairs<bfloat16>(pair, FP8_GAIN_PAIR);
    }
};

/* A key's scale goes into its weights, which are fewer than its values. */
__device__ __forceinline__ void scale_weights(uint32_t (&scaled)[4], const uint32_t (&weights)[4],
                                              const float (&scales)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float2 pair = unpack_pair<bfloat16>(weights[i]);
        scaled[i] = pack_pair<bfloat16>(pair.x * scales[i / 2 * 2], pair.y * scales[i / 2 * 2 + 1]);
    }
}

__device__ __forceinline__ void leave_statistics(int num_keys, shared_t &shared) {
    online_softmax softmax;
    if (num_keys > 0)
        softmax = shared.scored.softmax_after((num_keys - 1) / KEYS);
#pragma unroll
    for (int h = 0; h < 2; h++) {
        float sum = quad_sum(softmax.sum[h]);
        if (lane_id() % 4 == 0)
            shared.tops_and_sums[lane_id() / 4 + 8 * h] = {softmax.max[h], sum};
    }
}

/* Undoes value_panel's order of columns. */
__device__ __forceinline__ void leave_panel(shared_t &shared, int panel, bool is_fp8,
                                            const float *o) {
#pragma unroll
    for (int i = 0; i < 2 * PANEL_STEPS; i++) {
        int step = i / 2, h = i % 2, quad_lane = lane_id() % 4;
        const float *first = &o[8 * step + 2 * h], *second = first + 4;
        float *to = &shared.o[lane_id() / 4 + 8 * h][panel * PANEL + 16 * step];
        if (is_fp8) {
            ((float4 *)to)[quad_lane] = {first[0], second[0], first[1], second[1]};
        } else {
            ((float2 *)to)[quad_lane] = {first[0], first[1]};
            ((float2 *)to)[quad_lane + 4] = {second[0], second[1]};
        }
    }
}

/* Leaves the block's result in shared memory, as a `partial`. */
template <key_format F, int FP8_PANELS, typename Recorder>
__device__ __forceinline__ void accumulate(int num_keys, shared_t &shared, int warp,
                                           Recorder &trace) {
    using L = row_layout<F>;
    auto is_fp8 = [](int i) { return i < FP8_PANELS; };
    float o[WARP_PANELS * PANEL / 2] = {};
    ring_t at;
    for (int key = 0; key < num_keys; key += KEYS, at.advance()) {
        uint32_t weights[4], scaled[4];
        value_panel values[WARP_PANELS];
        trace.begin(EVENT_WAIT_PEER);
        shared.ring.wait_full(at);
#pragma unroll
        for (int i = 0; i < WARP_PANELS; i++)
            values[i].read<F>(shared_address(shared.keys[at.stage]), warp * WARP_PANELS + i,
                              is_fp8(i));
        shared.scored.wait(at);
        trace.end(EVENT_WAIT_PEER);

        trace.begin(EVENT_GEMM_PV);
        shared.scored.take(at, true, weights, o);
        shared.ring.release(at);
#pragma unroll
        for (int i = 0; i < WARP_PANELS; i++) {
            if (is_fp8(i) && i % L::SCALED_PANELS == 0)
                scale_weights(scaled, weights, values[i].scales);
#pragma unroll
            for (int j = 0; j < PANEL / 8; j++)
                mma_16x8x16<bfloat16>(&o[i * PANEL / 2 + 4 * j], is_fp8(i) ? scaled : weights,
                                      values[i].operand(j, 0, is_fp8(i)),
                                      values[i].operand(j, 1, is_fp8(i)));
        }
        trace.end(EVENT_GEMM_PV);
    }
    named_barrier_sync(ACCUMULATORS_BARRIER, GROUP_THREADS);
#pragma unroll
    for (int i = 0; i < WARP_PANELS; i++)
        leave_panel(shared, warp * WARP_PANELS + i, is_fp8(i), &o[i * PANEL / 2]);
    if (warp == 0)
        leave_statistics(num_keys, shared);
}

/* ---- Merging ---- */

/* Whole cluster. A thread takes four columns of a head from every block. */
__device__ __forceinline__ void write_output(const mla_params &p, int token, uint32_t blocks,
                                             shared_t &shared) {
    for (uint32_t i = threadIdx.x / 32 * blocks + cluster_rank(); i < p.heads.divisor * 4;
         i += WARPS * blocks) {
        uint32_t head = i / 4, column = i % 4 * 128 + lane_id() * 4;
        float sink = p.sink_of(head), factor, lse;
        partial<4> merged;
        merged.add_splits<4>(blocks, [&](int rank) {
            const shared_t &from =
                *cooperative_groups::cluster_group::map_shared_rank(&shared, rank);
            float4 x = *(const float4 *)&from.o[head][column];
            float2 statistics = from.tops_and_sums[head];
            return partial<4>{{x.x, x.y, x.z, x.w}, statistics.x, statistics.y};
        });
        finish_row(true_max(merged.top, p.scale), merged.sum, sink, factor, lse);
        *(uint2 *)(p.o.row(token, head) + column * sizeof(bfloat16)) = {
            merged.pair<bfloat16>(0, factor), merged.pair<bfloat16>(2, factor)};
        if (column == 0)
            p.write_lse(token * p.heads.divisor + head, merged.top, lse);
    }
}

template <key_format F, bool PROFILE>
__global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void mla_few_heads_kernel(
    const __grid_constant__ list_params lists, const __grid_constant__ mla_params p) {
    /* Through uniform(), or the compiler would ask the hardware for it again for every tile. */
    uint32_t base = uniform(shared_address(&dynamic_shared<shared_t>()));
    auto &shared = *(shared_t *)__cvta_shared_to_generic(base);
    int warp = warp_index();
    if (warp < STAGES && elect_one()) {
        mbarrier_init(&shared.ring.full[warp], KEYS);
        mbarrier_init(&shared.ring.empty[warp], GROUP_WARPS);
        shared.scored.init(warp);
        mbarrier_fence_init();
    }
    follow_previous_kernel();
    int token = lists.first_token + cluster_index();
    uint32_t head = threadIdx.x / 16, line = threadIdx.x % 16; /* of Q */
    if (head < p.heads.divisor && line <= row_layout<F>::FP8_PANELS)
        prefetch_l2(p.q[line / PANELS].row(token, head) + line % PANELS * 2 * PANEL);
    int num_keys = uniform(pack_list<WARPS, LANE_ENTRIES>(lists, token, shared.slots,
                                                          cluster_rank(), lists.cluster_blocks));
    if (num_keys == MLA_NONE)
        return;

    recorder<PROFILE> trace(p.profile);
    if (warp < GROUP_WARPS) {
        warpgroup_shrink_registers<LOADER_REGISTERS>();
        load_keys<F>(p, lists.policy, num_keys, shared, warp, trace);
        named_barrier_sync(BLOCK_BARRIER, THREADS); /* the others have returned their registers */
        warpgroup_grow_registers<REGISTERS>();
    } else if (warp < 2 * GROUP_WARPS) {
        warpgroup_grow_registers<SCORER_REGISTERS>();
        load_queries<F>(p, token, shared, warp % GROUP_WARPS);
        score_keys<F>(p, num_keys, shared, warp % GROUP_WARPS, trace);
        warpgroup_shrink_registers<REGISTERS>();
        named_barrier_sync(BLOCK_BARRIER, THREADS);
    } else {
        warpgroup_grow_registers<ACCUMULATOR_REGISTERS>();
        if (row_layout<F>::MIXED && warp == WARPS - 1)
            accumulate<F, WARP_PANELS - 1>(num_keys, shared, GROUP_WARPS - 1, trace);
        else
            accumulate<F, WARP_PANELS>(num_keys, shared, warp % GROUP_WARPS, trace);
        warpgroup_shrink_registers<REGISTERS>();
        named_barrier_sync(BLOCK_BARRIER, THREADS);
    }
    trace.begin(EVENT_WRITE_O);
    cluster_sync();
    write_output(p, token, lists.cluster_blocks, shared);
    cluster_arrive_relaxed(); /* a block must outlive the others' reads */
    cluster_wait();
    trace.end(EVENT_WRITE_O);
    trace.close();
}

/* ---- The host ---- */

/* An SM takes KEY_NS for a key, and a block's start and end as long as END_KEYS of them. */
constexpr int KEY_NS = 20, END_KEYS = 300;
constexpr int MOST_LONE_SLOTS = 320; /* of a block, if half of the SMs have none */

/* Whole waves, or all the tokens. */
int64_t slice_tokens(const attnd_plan_t *plan) {
    int64_t tokens = mla_num_tokens(&plan->problem.mla);
    int64_t wave_ns = BLOCKS_PER_SM * KEY_NS * (int64_t)mla_list_width(&plan->problem.mla);
    int64_t waves = ceil_div(plan->options.slice_us * 1000L, wave_ns);
    return waves ? min64(waves * BLOCKS_PER_SM * plan->device->num_units, tokens) : tokens;
}

/* The size that ends the busiest SM soonest, if all lists are full. */
int choose_cluster_blocks(const attnd_plan_t *plan, int64_t tokens) {
    int width = mla_list_width(&plan->problem.mla), units = plan->device->num_units, best = 0;
    int64_t least = INT64_MAX;
    for (int blocks : {1, 2, 3, 4, 6, MOST_CLUSTER_BLOCKS}) {
        /* Larger clusters than pairs leave part of each GPC empty. */
        int64_t each = ceil_div(tokens * blocks, blocks > 2 ? max(units * 7 / 8, 1) : units);
        int64_t keys = round_up(ceil_div(width, blocks), 32);
        int64_t cost = each * keys + ceil_div(each, BLOCKS_PER_SM) * END_KEYS;
        if (keys <= MOST_SLOTS && cost < least)
            least = cost, best = blocks;
    }
    return best;
}

/* Not where bits or launches must be the same for any number of tokens, nor where a few clusters
 * would take long lists while most SMs idle. */
bool covers(const attnd_plan_t *plan) {
    const attnd_mla_problem_t &problem = plan->problem.mla;
    int64_t tokens = mla_num_tokens(&problem);
    bool fills_gpu = 2 * tokens * MOST_CLUSTER_BLOCKS >= plan->device->num_units;
    return problem.topk && problem.row_bytes && problem.num_heads <= ROWS && tokens > 0 &&
           mla_list_width(&problem) <=
               MOST_CLUSTER_BLOCKS * (fills_gpu ? MOST_SLOTS : MOST_LONE_SLOTS) &&
           !plan->options.batch_invariant && !plan->options.replayable;
}

attnd_status_t plan_few_heads(attnd_plan_t *plan) {
    const attnd_mla_problem_t &problem = plan->problem.mla;
    plan->info.num_slices = (int32_t)ceil_div(mla_num_tokens(&problem), slice_tokens(plan));
    return lengths_on_device(problem.bounds) ? ATTND_OK
                                             : plan_table_add_lengths(plan, &problem.batch);
}

template <key_format F>
auto choose_kernel(bool profile) {
    return profile ? mla_few_heads_kernel<F, true> : mla_few_heads_kernel<F, false>;
}

attnd_status_t run_few_heads(const attnd_plan_t *plan, const void *tensors,
                             const attnd_launch_t *launch) {
    auto &t = *(const attnd_mla_tensors_t *)tensors;
    const attnd_mla_problem_t &problem = plan->problem.mla;
    int64_t tokens = mla_num_tokens(&problem), of_slice = slice_tokens(plan);
    int64_t first = max(launch->slice - 1, 0) * of_slice;
    int64_t count = launch->slice ? min64(tokens - first, of_slice) : tokens;
    int blocks = choose_cluster_blocks(plan, of_slice);
    double bytes = (double)tokens * mla_list_width(&problem) * problem.row_bytes;
    /* The tokens of a prompt share their keys in L2. */
    bool streams =
        tokens <= 4L * problem.batch.batch_size && l2_evicts_stream_first(plan->device, bytes);
    list_params lists = {mla_describe_lists(problem, t, *launch), (int32_t)first, blocks,
                         streams ? L2_EVICT_FIRST : L2_EVICT_NORMAL};
    auto kernel = problem.row_bytes == MLA_MIXED_ROW
                      ? choose_kernel<key_format::mixed>(launch->profile)
                      : choose_kernel<key_format::scaled>(launch->profile);
    return cuda_launch(kernel, {dim3(count * blocks), THREADS, sizeof(shared_t), blocks, true},
                       launch->stream, lists, mla_make_params(plan, t, *launch));
}

} // namespace

const kernel_t mla_few_heads = {"sm90_mla_few_heads", FAMILY_SM90, covers, plan_few_heads,
                                run_few_heads};
