/* The indexer's scores on mma.sync; see scores.cuh. */
#include "kernels/index/scores.cuh"
#include "kernels/tile/mma.cuh"

namespace {

template <typename T>
struct warp_product {
    using value_t = T;

    static __device__ __forceinline__ void publish_queries() {
    }

    template <int DIM>
    static __device__ __forceinline__ void multiply(float (&products)[COLUMNS / 2],
                                                    const uint32_t (&keys)[DIM / 4],
                                                    const panel_tile<COLUMNS, DIM> &q) {
#pragma unroll
        for (float &product : products)
            product = 0;
#pragma unroll
        for (int step = 0; step < DIM / 16; step++)
            multiply_rows<T>(products, &keys[4 * step], q.view(), step);
    }
};

attnd_status_t run_portable(const attnd_plan_t *plan, const void *tensors,
                            const attnd_launch_t *launch) {
    const attnd_mla_index_problem_t &problem = plan->problem.index;
    return index_run_rounds(problem.head_dim <= 128
                                ? choose_scorer<warp_product, 128>(problem)
                                : choose_scorer<warp_product, ATTND_INDEX_MAX_HEAD_DIM>(problem),
                            plan, tensors, launch);
}

} // namespace

const kernel_t mla_index_portable = {"portable_mla_index", FAMILY_PORTABLE, nullptr,
                                     index_plan_rounds, run_portable};
