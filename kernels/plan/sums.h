/* Running sums that may pass 32 bits, for the planners of threads.h, and searching in them. */
#pragma once

#include "kernels/plan/threads.h"

/* All threads. Replaces each value by the sum of those before it, sets values[count] to the sum of
 * all, and ends with a barrier. The values come from a FOR_EACH_THREAD, which needs none. */
HOST_DEVICE void sums_before(int64_t *values, int32_t count) {
    int64_t total = 0;
#ifdef __CUDA_ARCH__
    __shared__ int64_t warp_sums[32];
    int32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll 1
    for (int32_t first = 0; first <= count; first += blockDim.x) {
        int32_t i = first + threadIdx.x;
        int64_t own = i < count ? values[i] : 0, sum = own;
        for (int distance = 1; distance < 32; distance *= 2) {
            int64_t before = __shfl_up_sync(ALL_LANES, sum, distance);
            sum += lane >= distance ? before : 0;
        }
        if (count >= 32) {
            if (lane == 31)
                warp_sums[warp] = sum;
            __syncthreads();
            sum += total;
#pragma unroll 1
            for (int32_t w = 0; 32 * w < min((int32_t)blockDim.x, count - first); w++) {
                sum += w < warp ? warp_sums[w] : 0;
                total += warp_sums[w];
            }
        }
        if (i <= count)
            values[i] = sum - own;
        __syncthreads();
    }
#else
    for (int32_t i = 0; i < count; i++) {
        total += values[i];
        values[i] = total - values[i];
    }
    values[count] = total;
#endif
}

/* The last of `count` values that, under `mask`, is at most `wanted`. They never fall, and the
 * first is small enough. */
HOST_DEVICE int32_t sums_find(const int64_t *values, int32_t count, int64_t mask, int64_t wanted) {
    int32_t at = 0;
    for (uint32_t left = (uint32_t)count; left > 1; left -= left / 2)
        at += (values[at + left / 2] & mask) <= wanted ? (int32_t)(left / 2) : 0;
    return at;
}
