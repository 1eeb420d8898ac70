/* Copies of contiguous bytes by TMA, with no map and no swizzle. Hopper or later. */
#pragma once

#include "kernels/ptx/barrier.cuh"

/* Counts its bytes on the barrier. The addresses and the size are multiples of 16. Any lanes may
 * call, and take turns. */
__device__ __forceinline__ void bulk_copy(void *shared, const void *global, uint32_t bytes,
                                          mbarrier_t *barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];" ::"r"(shared_address(shared)),
                 "l"(global), "r"(bytes), "r"(shared_address(barrier))
                 : "memory");
}
