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

#define TMA_LOAD(rank)                                                                             \
    "cp.async.bulk.tensor." #rank                                                                  \
    "d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
#define TMA_MULTICAST(rank)                                                                        \
    "cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes"          \
    ".multicast::cluster.L2::cache_hint"
#define TMA_STORE(rank)                                                                            \
    "cp.async.bulk.tensor." #rank "d.global.shared::cta.bulk_group.L2::cache_hint"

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
    static_assert(Rank >= 2 && Rank <= 5);
    if constexpr (Rank == 2)
        asm volatile(TMA_LOAD(2) " [%0], [%1, {%4, %5}], [%2], %3;" ::"r"(to), "l"(map),
                     "r"(signal), "l"(policy), "r"(at[0]), "r"(at[1])
                     : "memory");
    else if constexpr (Rank == 3)
        asm volatile(TMA_LOAD(3) " [%0], [%1, {%4, %5, %6}], [%2], %3;" ::"r"(to), "l"(map),
                     "r"(signal), "l"(policy), "r"(at[0]), "r"(at[1]), "r"(at[2])
                     : "memory");
    else if constexpr (Rank == 4)
        asm volatile(TMA_LOAD(4) " [%0], [%1, {%4, %5, %6, %7}], [%2], %3;" ::"r"(to), "l"(map),
                     "r"(signal), "l"(policy), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
                     : "memory");
    else
        asm volatile(TMA_LOAD(5) " [%0], [%1, {%4, %5, %6, %7, %8}], [%2], %3;" ::"r"(to), "l"(map),
                     "r"(signal), "l"(policy), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
                     "r"(at[4])
                     : "memory");
}

/* Writes the same buffer, and signals the same barrier, in each block of the cluster whose rank's
 * bit is set in `blocks`. */
template <int Rank>
__device__ __forceinline__ void
tma_load_multicast(void *shared, const CUtensorMap *map, const int (&at)[Rank], mbarrier_t *barrier,
                   uint16_t blocks, l2_policy policy = L2_EVICT_NORMAL) {
    uint32_t to = shared_address(shared), signal = shared_address(barrier);
    static_assert(Rank >= 2 && Rank <= 5);
    if constexpr (Rank == 2)
        asm volatile(TMA_MULTICAST(2) " [%0], [%1, {%5, %6}], [%2], %3, %4;" ::"r"(to), "l"(map),
                     "r"(signal), "h"(blocks), "l"(policy), "r"(at[0]), "r"(at[1])
                     : "memory");
    else if constexpr (Rank == 3)
        asm volatile(TMA_MULTICAST(3) " [%0], [%1, {%5, %6, %7}], [%2], %3, %4;" ::"r"(to),
                     "l"(map), "r"(signal), "h"(blocks), "l"(policy), "r"(at[0]), "r"(at[1]),
                     "r"(at[2])
                     : "memory");
    else if constexpr (Rank == 4)
        asm volatile(TMA_MULTICAST(4) " [%0], [%1, {%5, %6, %7, %8}], [%2], %3, %4;" ::"r"(to),
                     "l"(map), "r"(signal), "h"(blocks), "l"(policy), "r"(at[0]), "r"(at[1]),
                     "r"(at[2]), "r"(at[3])
                     : "memory");
    else
        asm volatile(TMA_MULTICAST(5) " [%0], [%1, {%5, %6, %7, %8, %9}], [%2], %3, %4;" ::"r"(to),
                     "l"(map), "r"(signal), "h"(blocks), "l"(policy), "r"(at[0]), "r"(at[1]),
                     "r"(at[2]), "r"(at[3]), "r"(at[4])
                     : "memory");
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
    static_assert(Rank >= 2 && Rank <= 5);
    if constexpr (Rank == 2)
        asm volatile(TMA_STORE(2) " [%0, {%3, %4}], [%1], %2;" ::"l"(map), "r"(from), "l"(policy),
                     "r"(at[0]), "r"(at[1])
                     : "memory");
    else if constexpr (Rank == 3)
        asm volatile(TMA_STORE(3) " [%0, {%3, %4, %5}], [%1], %2;" ::"l"(map), "r"(from),
                     "l"(policy), "r"(at[0]), "r"(at[1]), "r"(at[2])
                     : "memory");
    else if constexpr (Rank == 4)
        asm volatile(TMA_STORE(4) " [%0, {%3, %4, %5, %6}], [%1], %2;" ::"l"(map), "r"(from),
                     "l"(policy), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
                     : "memory");
    else
        asm volatile(TMA_STORE(5) " [%0, {%3, %4, %5, %6, %7}], [%1], %2;" ::"l"(map), "r"(from),
                     "l"(policy), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4])
                     : "memory");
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
#undef TMA_MULTICAST
#undef TMA_STORE
