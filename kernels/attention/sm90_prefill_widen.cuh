/* The four warps that widen FP8 keys and values for sm90_prefill.cuh.
 *
 * A step's FP8 rows land in the first panels of its stage, and each row is widened where it lies,
 * from its last columns to its first. */
#pragma once

#include "kernels/attention/sm90_prefill.cuh"

namespace prefill {

constexpr int WIDENING_WARPS = 2; /* for each of K and V */

/* Whole warp. Every WIDENING_WARPS-th block of eight rows, from block `first` on. Each eight lanes
 * take the same chunk of eight rows, which the swizzle spreads over all banks. */
template <int Keys, int Dim>
__device__ __forceinline__ void widen_stage(panel_tile<Keys, Dim> &stage, int first) {
    using stage_t = panel_tile<Keys, Dim>;
    constexpr int PANELS = stage_t::PANELS, ROW_STEP = 8 * WIDENING_WARPS;
    /* Four chunks in flight: of up to two panels, in as many blocks of rows as make them up. */
    constexpr int TOGETHER = PANELS % 2 ? 1 : 2, BLOCKS = Keys / ROW_STEP % 2 ? 1 : 2;
    auto view = stage.view();
    int chunk = lane_id() / 8;
#pragma unroll 1
    for (int row = 8 * first + lane_id() % 8; row < Keys; row += BLOCKS * ROW_STEP) {
#pragma unroll
        for (int panel = PANELS - TOGETHER; panel >= 0; panel -= TOGETHER) {
            uint4 bytes[BLOCKS * TOGETHER];
#pragma unroll
            for (int i = 0; i < BLOCKS * TOGETHER; i++)
                bytes[i] = load_shared_16(
                    view.at(row, chunk, i / TOGETHER * ROW_STEP, 4 * (panel + i % TOGETHER)));
            __syncwarp();
#pragma unroll
            for (int i = 0; i < BLOCKS * TOGETHER; i++) {
                int rows = i / TOGETHER * ROW_STEP, chunks = 8 * (panel + i % TOGETHER);
                store_shared_16(view.at(row, 2 * chunk, rows, chunks),
                                widen_fp8x8<half>(bytes[i].x, bytes[i].y));
                store_shared_16(view.at(row, 2 * chunk, rows, chunks + 1),
                                widen_fp8x8<half>(bytes[i].z, bytes[i].w));
            }
        }
    }
}

/* The stages of every tile's steps, and `extra` more after the last. */
template <typename C, typename Stage, int Stages>
__device__ __forceinline__ void widen_ring(shared_storage<C> &shared, Stage *stages,
                                           mbarrier_t *landed, barrier_ring<Stages> &ring,
                                           int first, int extra) {
    ring_cursor<Stages> at;
    for (uint32_t n = 0;; n++) {
        int num_steps = uniform(shared.await_tile(n).num_steps);
        for (int i = num_steps ? num_steps : n ? extra : 0; i > 0; i--, at.advance()) {
            mbarrier_wait(&landed[at.stage], at.parity);
            widen_stage(stages[at.stage], first);
            fence_async_shared();
            warp_arrive(ring.full_at(at));
        }
        if (num_steps == 0)
            return;
    }
}

template <typename C>
__device__ __forceinline__ void widen_k_or_v(shared_storage<C> &shared, int warp) {
    if (warp < WIDENING_WARPS)
        widen_ring(shared, shared.k, shared.k_landed, shared.k_ring, warp, 1);
    else
        widen_ring(shared, shared.v, shared.v_landed, shared.v_ring, warp - WIDENING_WARPS, 0);
}

} // namespace prefill
