/* The kernel that merges the partial results of MLA's splits.
 *
 * Its blocks start as those of the attention kernel end, and find their work before they wait for
 * that kernel. Where the splits came first, they wait only for a count of the warps that wrote
 * them, and so run beside the blocks that are still busy. */
#include "kernels/mla/work.cuh"
#include "kernels/tile/merge.cuh"

namespace {

constexpr int WARPS = 8, BLOCKS_PER_SM = 3;
constexpr int MOST_MERGE_BLOCKS = 8; /* that share one mla_merge_t */

/* Each lane has up to SPLITS splits of CHUNKS chunks in flight; a chunk is eight columns of a row.
 * More splits are spread over several lanes. The order of a sum depends on their number alone. */
template <typename T, int SPLITS, int CHUNKS, typename Wait>
__device__ __forceinline__ void merge_share(const mla_params &p, const mla_merge_t &merge, int warp,
                                            int warps, Wait wait) {
    int ways_shift = merge.num_splits > SPLITS ? 32 - __clz((merge.num_splits - 1) / SPLITS) : 0;
    int lanes = 32 >> ways_shift, way = lane_id() >> (5 - ways_shift);
    uint32_t row_shift = 4 + p.latent_halves, lines = merge.num_rows << (row_shift - 3);
    int begin = lines * merge.split / merge.num_splits * 8;
    int end = lines * (merge.split + 1) / merge.num_splits * 8;

    for (int first = begin + warp * CHUNKS * lanes; first < end; first += warps * CHUNKS * lanes) {
        int own = first + (lane_id() & (lanes - 1));
        auto row_of = [&](int c) { return min(own + c * lanes, end - 1) >> row_shift; };
        auto column_of = [&](int c) { return 8 * ((own + c * lanes) & ((1 << row_shift) - 1)); };
        int from[SPLITS];
#pragma unroll
        for (int i = 0; i < SPLITS; i++)
            from[i] = mla_partial_of(&merge, min(way + (i << ways_shift), merge.num_splits - 1));
        wait();

        rounded_partial<T> splits[CHUNKS][SPLITS];
        float sinks[CHUNKS];
#pragma unroll
        for (int c = 0; c < CHUNKS; c++) {
            sinks[c] = p.sink_of(merge.first_row + row_of(c));
#pragma unroll
            for (int i = 0; i < SPLITS; i++) {
                if (way + (i << ways_shift) >= merge.num_splits)
                    continue;
                float2 statistics =
                    __ldcg((const float2 *)p.partials[from[i]].top_and_sum[row_of(c)]);
                splits[c][i] = {
                    __ldcg((const uint4 *)&p.partials[from[i]].o[row_of(c)][column_of(c)]),
                    statistics.x, statistics.y};
            }
        }
#pragma unroll
        for (int c = 0; c < CHUNKS; c++) {
            partial<8> merged;
            merged.add_splits<SPLITS>(SPLITS, [&](int i) { return splits[c][i]; });
            if (lanes < 32)
                merged.add_lanes(lanes);
            if (own + c * lanes >= end || way > 0)
                continue;
            float factor, lse;
            finish_row(true_max(merged.top, p.scale), merged.sum, sinks[c], factor, lse);
            auto pair = [&](int i) { return merged.pair<T>(i, factor * p.k_scale); };
            int row = merge.first_row + row_of(c);
            store_global_16(p.query_row(p.o, row) + column_of(c) * sizeof(T),
                            {pair(0), pair(2), pair(4), pair(6)});
            if (column_of(c) == 0)
                p.write_lse(row, merged.top, lse);
        }
    }
}

template <typename T>
__global__ void __launch_bounds__(WARPS * 32, BLOCKS_PER_SM)
    mla_merge_kernel(const __grid_constant__ mla_params p) {
    /* The attention kernel has waited for the table before it lets this one start. */
    mla_slice_t &slice = *p.slice;
    int count = slice.num_merges,
        sharing = min(max((int)gridDim.x / max(count, 1), 1), MOST_MERGE_BLOCKS);
    bool early = slice.merges_early, counted = false;
    allow_next_kernel();
    auto wait = [&] {
        if (!early)
            wait_for_previous_kernel();
        while (early && !counted && load_acquiring(&slice.warps_written) < WRITING_WARPS * count)
            __nanosleep(200);
        counted = true;
    };
    for (int i = blockIdx.x; i < count * sharing; i += gridDim.x) {
        mla_merge_t merge = mla_merges(&slice)[i / sharing];
        int warp = threadIdx.x / 32 * sharing + i % sharing;
        if (merge.num_splits == 2)
            merge_share<T, 2, 4>(p, merge, warp, sharing * WARPS, wait);
        else
            merge_share<T, 8, 1>(p, merge, warp, sharing * WARPS, wait);
    }
    /* One block outlasts the attention kernel, since what follows counts on both having ended. */
    __syncthreads();
    if (threadIdx.x == 0 &&
        (early ? arrives_last(&slice.blocks_merged, gridDim.x) : blockIdx.x == 0)) {
        wait_for_previous_kernel();
        if (early)
            slice.warps_written = 0;
    }
}

} // namespace

attnd_status_t mla_launch_merge(const attnd_plan_t *plan, const mla_slice_t &slice,
                                const mla_params &p, void *stream) {
    int64_t blocks = plan->device->num_units * BLOCKS_PER_SM;
    if (!mla_table_may_change(plan))
        blocks =
            min64(blocks, (int64_t)slice.num_merges *
                              min64(MOST_MERGE_BLOCKS, ceil_div(mla_merges(&slice)->num_rows, 8)));
    launch_shape shape = {dim3(blocks), WARPS * 32};
    shape.dependent = plan->device->compute_capability >= 90;
    bool fp16 = plan->problem.mla.dtype == ATTND_FP16;
    return cuda_launch(fp16 ? mla_merge_kernel<half> : mla_merge_kernel<bfloat16>, shape, stream,
                       p);
}
