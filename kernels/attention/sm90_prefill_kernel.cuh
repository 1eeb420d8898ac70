/* The kernel of sm90_prefill.cuh: sets up the barriers, and gives each warp its role. */
#pragma once

#include "kernels/attention/sm90_prefill_compute.cuh"
#include "kernels/attention/sm90_prefill_load.cuh"

namespace prefill {

constexpr int LOAD_REGISTERS = 40, WORKER_REGISTERS = 232;

template <typename C>
__device__ __forceinline__ void init_barriers(const params &p, shared_storage<C> &shared) {
    int fillers = p.copy_rows >= MIN_TMA_ROWS ? 1 : 32,
        readers = p.blocks * GROUPS * GROUP_THREADS / 32;
    shared.k_ring.init(fillers, readers);
    shared.v_ring.init(fillers, readers);
    for (int i = 0; i < TILE_SLOTS; i++)
        mbarrier_init(&shared.tile_full[i], 1);
    for (int i = 0; i < GROUPS; i++) {
        mbarrier_init(&shared.rows_full[i], 1);
        mbarrier_init(&shared.rows_done[i], GROUP_THREADS / 32);
    }
    mbarrier_fence_init();
}

template <typename T, typename C, bool Profile>
__global__ __launch_bounds__(THREADS, 1) void kernel(const __grid_constant__ params p) {
    auto &shared = dynamic_shared<shared_storage<C>>();
    int warp = warp_index();
    if (threadIdx.x == 0)
        init_barriers(p, shared);
    if (warp == 1 && lane_id() < 4)
        tma_prefetch_map(&p.q + lane_id());
    cluster_sync();

    recorder<Profile> trace(p.profile);
    if (warp < 4) {
        warpgroup_shrink_registers<LOAD_REGISTERS>();
        if (warp == 0 && cluster_rank() == 0)
            claim_tiles_and_load_k(p, shared, trace);
        else if (warp == 1 && (int)cluster_rank() == p.blocks - 1)
            load_v(p, shared);
        else if (warp >= 2 && elect_one())
            load_q_and_store_o(p, shared, warp - 2);
    } else {
        warpgroup_grow_registers<WORKER_REGISTERS>();
        group_worker<T, C, recorder<Profile>>(p, shared, trace, warp - 4).run();
    }
    trace.close();
    /* A block's barriers must outlive the other block's last arrival. */
    if (p.blocks == 2)
        cluster_sync();
}

template <typename T, bool Profile>
entry entry_for(int head_dim) {
    return with_config(head_dim, [](auto config) {
        using C = decltype(config);
        return entry{kernel<T, C, Profile>, sizeof(shared_storage<C>)};
    });
}

} // namespace prefill
