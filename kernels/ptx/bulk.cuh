/* Copies of contiguous bytes by TMA, with no map and no swizzle. Hopper or later. */
#pragma once

#include "kernels/ptx/tma.cuh"

/* Counts its bytes on the barrier. The addresses and the size are multiples of 16. Any lanes may
 * call, and take turns. */
__device__ __forceinline__ void bulk_copy(void *shared, const void *global, uint32_t bytes,
                                          mbarrier_t *barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(shared_address(shared)),
                 "l"(global), "r"(bytes), "r"(shared_address(barrier))
                 : "memory");
}

__device__ __forceinline__ void bulk_copy(void *shared, const void *global, uint32_t bytes,
                                          mbarrier_t *barrier, l2_policy policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared)),
                 "l"(global), "r"(bytes), "r"(shared_address(barrier)), "l"(policy)
                 : "memory");
}

/* To the same place in block `rank` of the cluster, counting the bytes on that block's barrier. */
__device__ __forceinline__ void bulk_copy_remote(const void *shared, uint32_t bytes,
                                                 mbarrier_t *barrier, uint32_t rank) {
    asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(cluster_address(shared, rank)),
                 "r"(shared_address(shared)), "r"(bytes), "r"(cluster_address(barrier, rank))
                 : "memory");
}
