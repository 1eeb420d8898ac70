/* The launch of a plan's slices, and the kernel that merges partial results. */
#include "kernels/mla/work.cuh"

namespace {

constexpr int MERGE_WARPS = 8, MERGE_BLOCKS_PER_SM = 3;
constexpr int LANE_COLUMNS = 8; /* 16 bytes */

/* A weighted sum of parts, as one lane's columns. Weights are relative to 2^reference. */
struct blend {
    float reference = -FLT_MAX, total = 0;
    float o[LANE_COLUMNS] = {};

    __device__ void raise(float next) {
        float factor = fast_exp2(reference - next);
        reference = next;
        total *= factor;
        for (float &value : o)
            value *= factor;
    }

    template <typename T>
    __device__ void add(uint4 part, float log2_sum) {
        float weight = fast_exp2(log2_sum - reference);
        total += weight;
        const uint32_t pairs[] = {part.x, part.y, part.z, part.w};
        for (int i = 0; i < 4; i++) {
            float2 values = unpack_pair<T>(pairs[i]);
            o[2 * i] += weight * values.x;
            o[2 * i + 1] += weight * values.y;
        }
    }

    /* Adds the sum of the lane whose number differs in `bit`. */
    __device__ void join(int bit) {
        raise(fmaxf(reference, __shfl_xor_sync(ALL_LANES, reference, bit)));
        total += __shfl_xor_sync(ALL_LANES, total, bit);
        for (float &value : o)
            value += __shfl_xor_sync(ALL_LANES, value, bit);
    }
};

template <typename T>
__device__ void merge_task(const mla_params &p, const mla_merge_t &merge, int task) {
    constexpr int BATCH = 8; /* parts in flight */
    int ways_shift = __ffs(merge.ways) - 1, lanes = 32 >> ways_shift;
    int way = lane_id() >> (5 - ways_shift), r = task >> (ways_shift + 1);
    int column = ((task & (2 * merge.ways - 1)) * lanes + (lane_id() & (lanes - 1))) * LANE_COLUMNS;

    blend sum;
    for (int first = way; first < merge.num_parts; first += BATCH * merge.ways) {
        uint4 parts[BATCH];
        float log2_sums[BATCH], greatest = sum.reference;
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            int part = first + i * merge.ways;
            const mla_partial_t *from =
                p.partials + merge.first_partial + part * merge.partial_stride;
            bool exists = part < merge.num_parts;
            parts[i] = exists ? __ldcg((const uint4 *)&from->o[r][column]) : uint4{};
            log2_sums[i] = exists ? __ldcg(&from->lse[r]) * LOG2_E : -INFINITY;
        }
        for (float log2_sum : log2_sums)
            greatest = fmaxf(greatest, log2_sum);
        sum.raise(greatest);
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (first + i * merge.ways < merge.num_parts)
                sum.add<T>(parts[i], log2_sums[i]);
    }
    for (int bit = lanes; bit < 32; bit *= 2)
        sum.join(bit);
    if (way > 0)
        return;

    float factor = sum.total == 0 ? 0 : fast_reciprocal(sum.total);
    auto pair = [&](int i) { return pack_pair<T>(sum.o[i] * factor, sum.o[i + 1] * factor); };
    store_global_16(p.query_row(p.o, merge.first_row + r) + column * sizeof(T),
                    {pair(0), pair(2), pair(4), pair(6)});
    if (p.lse && column == 0)
        p.lse[merge.first_row + r] = (sum.reference + fast_log2(sum.total)) * LN_2;
}

/* The merge that holds `task`, which is `from` or a later one. Whole warp. */
__device__ int find_merge(const mla_slice_t &slice, const mla_merge_t *merges, int from, int task) {
    for (;; from += 32) {
        int mine = min(from + lane_id(), slice.num_merges - 1);
        if (unsigned holders = __ballot_sync(ALL_LANES, task < merges[mine].task_end))
            return from + __ffs(holders) - 1;
    }
}

template <typename T>
__global__
__launch_bounds__(MERGE_WARPS * 32,
                  MERGE_BLOCKS_PER_SM) void mla_merge_kernel(const __grid_constant__ mla_params p) {
    /* The table is older than the attention kernel, so the search need not wait for that. */
    mla_slice_t slice = *p.slice;
    const mla_merge_t *merges = mla_merges(p.slice);
    int task = blockIdx.x * MERGE_WARPS + threadIdx.x / 32;
    int at = task < slice.num_tasks ? find_merge(slice, merges, 0, task) : 0;
    allow_next_kernel();
    wait_for_previous_kernel();
    for (; task < slice.num_tasks; task += gridDim.x * MERGE_WARPS) {
        at = find_merge(slice, merges, at, task);
        mla_merge_t merge = merges[at];
        merge_task<T>(p, merge, task - merge.task_begin);
    }
}

mla_view view_of(const attnd_rows_t &rows) {
    return {(char *)rows.data, 2 * rows.token_stride, 2 * rows.head_stride};
}

mla_view view_of(const attnd_pool_t &pool) {
    return {(char *)pool.data, 2 * pool.page_stride, 2 * pool.token_stride};
}

} // namespace

mla_params mla_make_params(const attnd_plan_t *plan, const attnd_mla_tensors_t &tensors,
                           const attnd_launch_t &launch) {
    const attnd_mla_problem_t &problem = plan->problem.mla;
    mla_params p = {};
    p.kv_indices = tensors.kv_indices;
    p.q_nope = view_of(tensors.q_nope);
    p.q_pe = view_of(tensors.q_pe);
    p.ckv = view_of(tensors.ckv);
    p.kpe = view_of(tensors.kpe);
    p.o = view_of(tensors.o);
    p.lse = tensors.lse;
    p.partials = (mla_partial_t *)launch.workspace;
    p.scale = problem.sm_scale * LOG2_E;
    p.num_heads = problem.num_heads;
    while (1u << p.heads_shift < p.num_heads)
        p.heads_shift++;
    p.heads_reciprocal = (uint32_t)((1ull << (32 + p.heads_shift)) / p.num_heads + 1);
    p.page_shift = __builtin_ctz(problem.batch.page_size);
    p.slot_mask = problem.batch.page_size - 1;
    p.causal = problem.causal;
    p.profile = {launch.profile, launch.profile_bytes};
    return p;
}

attnd_status_t mla_launch_merge(const attnd_plan_t *plan, const mla_slice_t &slice,
                                const mla_params &p, void *stream) {
    int64_t blocks = plan->device->num_units * MERGE_BLOCKS_PER_SM;
    if (!plan->options.replayable)
        blocks = min64(blocks, ceil_div(slice.num_tasks, MERGE_WARPS));
    if (blocks == 0)
        return ATTND_OK;
    launch_shape shape = {dim3(blocks), MERGE_WARPS * 32};
    shape.dependent = plan->device->compute_capability >= 90;
    bool fp16 = plan->problem.mla.dtype == ATTND_FP16;
    return cuda_launch(fp16 ? mla_merge_kernel<half> : mla_merge_kernel<bfloat16>, shape, stream,
                       p);
}
