/* The indexer's scores on wgmma, for heads of up to 128 columns; see scores.cuh. */
#include "kernels/index/scores.cuh"
#include "kernels/tile/wgmma.cuh"

namespace {

constexpr int DIM = 128;

template <typename T>
struct group_product {
    using value_t = T;

    static __device__ __forceinline__ void publish_queries() {
        fence_async_shared();
    }

    static __device__ __forceinline__ void multiply(float (&products)[COLUMNS / 2],
                                                    uint32_t (&keys)[DIM / 4],
                                                    const panel_tile<COLUMNS, DIM> &q) {
        wgmma_pin(keys);
        wgmma_fence();
        issue_abt<T>(products, keys, q);
        wgmma_commit();
        wgmma_wait<0>();
        wgmma_pin(products);
    }
};

bool covers(const attnd_plan_t *plan) {
    return plan->problem.index.head_dim <= DIM;
}

attnd_status_t run_sm90(const attnd_plan_t *plan, const void *tensors,
                        const attnd_launch_t *launch) {
    return index_run_rounds(choose_scorer<group_product, DIM>(plan->problem.index), plan, tensors,
                            launch);
}

} // namespace

const kernel_t mla_index_sm90 = {"sm90_mla_index", FAMILY_SM90, covers, index_plan_rounds,
                                 run_sm90};
