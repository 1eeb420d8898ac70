/* Hopper's tensor memory accelerator: copies between global and shared memory that one thread
 * issues (see elect_one) and the hardware completes.
 *
 * A tensor copy moves one box of a map from kernels/device/tensor_map.cuh, passed to the kernel as
 * a __grid_constant__ parameter. Coordinates count elements, innermost first:
 *
 *     tma_load(tile, &map, {column, row}, &full);
 *
 * Shared buffers are 128-byte aligned, and 1024-byte aligned for the 128-byte swizzle. A load
 * counts the whole box on its barrier, also where it is clipped and filled with zeros. */
#pragma once

#include "kernels/ptx/barrier.cuh"

#include <cuda.h>

/* How L2 keeps the lines that a copy touches: what createpolicy.fractional gives for all lines. */
enum l2_policy : uint64_t {
    L2_EVICT_NORMAL = 0x1000000000000000,
    L2_EVICT_FIRST = 0x12F0000000000000,
};

/* The instruction for `Rank` coordinates `at`, which stand between `before` and `after`. They are
 * operands 0 to 4, so the caller's own count from 5. */
#define TMA_ASM(rank, coordinates, before, after, ...)                                             \
    if constexpr (Rank == rank)                                                                    \
    asm volatile("cp.async.bulk.tensor." #rank "d" before "{" coordinates "}" after ::"r"(at[0]),  \
                 "r"(at[1]), "r"(at[2 % Rank]), "r"(at[3 % Rank]), "r"(at[4 % Rank]), __VA_ARGS__  \
                 : "memory")
#define TMA_COPY(...)                                                                              \
    static_assert(Rank >= 2 && Rank <= 5);                                                         \
    TMA_ASM(2, "%0, %1", __VA_ARGS__);                                                             \
    TMA_ASM(3, "%0, %1, %2", __VA_ARGS__);                                                         \
    TMA_ASM(4, "%0, %1, %2, %3", __VA_ARGS__);                                                     \
    TMA_ASM(5, "%0, %1, %2, %3, %4", __VA_ARGS__)
#define TMA_LOAD ".shared::cluster.global.mbarrier::complete_tx::bytes"

/* Brings the map itself into the descriptor cache, ahead of its first use. */
__device__ __forceinline__ void tma_prefetch_map(const CUtensorMap *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

/* ---- Loads, which complete on an mbarrier; see mbarrier_arrive_expect ---- */

template <int Rank>
__device__ __forceinline__ void tma_load(void *shared, const CUtensorMap *map,
                                         const int (&at)[Rank], mbarrier_t *barrier,
                                         l2_policy policy = L2_EVICT_NORMAL) {
    uint32_t to = shared_address(shared), signal = shared_address(barrier);
    TMA_COPY(TMA_LOAD ".L2::cache_hint [%5], [%6, ", "], [%7], %8;", "r"(to), "l"(map), "r"(signal),
             "l"(policy));
}

/* Writes the same buffer, and signals the same barrier, in each block of the cluster whose rank's
 * bit is set in `blocks`. */
template <int Rank>
__device__ __forceinline__ void
tma_load_multicast(void *shared, const CUtensorMap *map, const int (&at)[Rank], mbarrier_t *barrier,
                   uint16_t blocks, l2_policy policy = L2_EVICT_NORMAL) {
    uint32_t to = shared_address(shared), signal = shared_address(barrier);
    TMA_COPY(TMA_LOAD ".multicast::cluster.L2::cache_hint [%5], [%6, ", "], [%7], %8, %9;", "r"(to),
             "l"(map), "r"(signal), "h"(blocks), "l"(policy));
}

/* Contiguous bytes into L2, which nothing waits for. The address and size are multiples of 16. */
__device__ __forceinline__ void bulk_prefetch(const void *global, uint32_t bytes,
                                              l2_policy policy) {
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(global),
                 "r"(bytes), "l"(policy));
}

/* ---- Stores. The tile's writers call fence_async_shared and meet the issuer at a barrier. ---- */

/* Clipped at the tensor's edges only: a ragged tail would overwrite the next sequence. */
template <int Rank>
__device__ __forceinline__ void tma_store(const CUtensorMap *map, const int (&at)[Rank],
                                          const void *shared, l2_policy policy = L2_EVICT_NORMAL) {
    uint32_t from = shared_address(shared);
    TMA_COPY(".global.shared::cta.bulk_group.L2::cache_hint [%5, ", "], [%6], %7;", "l"(map),
             "r"(from), "l"(policy));
}

/* Closes a group of this thread's stores. */
__device__ __forceinline__ void tma_store_commit() {
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/* Waits until all but the newest `Pending` groups have read their shared buffers. A block must do
 * so before it reuses them or exits. */
template <int Pending = 0>
__device__ __forceinline__ void tma_store_wait_read() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

#undef TMA_LOAD
#undef TMA_COPY
#undef TMA_ASM
