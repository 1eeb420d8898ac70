/* The launch of a plan's slices, and the kernel that merges partial results. */
#include "kernels/mla/work.cuh"
#include "kernels/tile/merge.cuh"

namespace {

constexpr int MERGE_WARPS = 8, MERGE_BLOCKS_PER_SM = 3;
constexpr int LANE_COLUMNS = 8; /* 16 bytes */

template <typename T>
__device__ void merge_task(const mla_params &p, const mla_merge_t &merge, int task) {
    constexpr int BATCH = 8; /* splits in flight */
    int ways_shift = __ffs(merge.ways) - 1, lanes = 32 >> ways_shift;
    int way = lane_id() >> (5 - ways_shift), r = task >> (ways_shift + 1);
    int column = ((task & (2 * merge.ways - 1)) * lanes + (lane_id() & (lanes - 1))) * LANE_COLUMNS;

    partial<LANE_COLUMNS> merged;
    merged.add_splits<BATCH>((merge.num_splits - way + merge.ways - 1) >> ways_shift, [&](int i) {
        const mla_partial_t *from =
            p.partials + merge.first_partial + (way + i * merge.ways) * merge.partial_stride;
        return rounded_partial<T>{__ldcg((const uint4 *)&from->o[r][column]),
                                  __ldcg(&from->lse[r]) * LOG2_E};
    });
    for (int bit = lanes; bit < 32; bit *= 2)
        merged.add_lane(bit);
    if (way > 0)
        return;

    float factor, lse;
    finish_row(merged.top, merged.sum, -INFINITY, factor, lse);
    auto pair = [&](int i) { return merged.pair<T>(i, factor); };
    store_global_16(p.query_row(p.o, merge.first_row + r) + column * sizeof(T),
                    {pair(0), pair(2), pair(4), pair(6)});
    if (p.lse && column == 0)
        p.lse[merge.first_row + r] = lse;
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
