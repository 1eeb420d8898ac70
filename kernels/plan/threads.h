/* For a planner that runs both on one host thread and on one block of a GPU. On the host, the block
 * is one warp of one lane. */
#pragma once

#include "core/util.h"

#ifdef __CUDA_ARCH__
#include "kernels/ptx/math.cuh"
#define THREADS_RANK ((int32_t)threadIdx.x)
#define THREADS_COUNT ((int32_t)blockDim.x)
#define THREADS_LANES 32
#define THREADS_FOR _Pragma("unroll 1") for
#else
#define THREADS_RANK 0
#define THREADS_COUNT 1
#define THREADS_LANES 1
#define THREADS_FOR for
#endif

/* Loops whose items are shared out over the block's threads, its warps, or a warp's lanes. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `i` is declared */
#define FOR_EACH_THREAD(i, count)                                                                  \
    THREADS_FOR (int32_t i = THREADS_RANK; i < (count); i += THREADS_COUNT)
#define FOR_EACH_WARP(i, count)                                                                    \
    THREADS_FOR (int32_t i = THREADS_RANK / THREADS_LANES; i < (count);                            \
                 i += THREADS_COUNT / THREADS_LANES)
#define FOR_EACH_LANE(i, count)                                                                    \
    THREADS_FOR (int32_t i = THREADS_RANK % THREADS_LANES; i < (count); i += THREADS_LANES)
/* NOLINTEND(bugprone-macro-parentheses) */

#ifdef __CUDA_ARCH__

static __device__ __forceinline__ int highest_bit(uint32_t x) {
    return 31 - __clz((int)x);
}

static __device__ __forceinline__ void threads_sync(void) {
    __syncthreads();
}

static __device__ __forceinline__ int32_t threads_add(int32_t *to, int32_t x) {
    return atomicAdd(to, x);
}

static __device__ __forceinline__ void threads_min(int32_t *to, int32_t x) {
    atomicMin(to, x);
}

static __device__ __forceinline__ void threads_max(int32_t *to, int32_t x) {
    atomicMax(to, x);
}

static __device__ __forceinline__ float lanes_add(float x) {
    return lanes_sum<1, 16>(x);
}

static __device__ __forceinline__ int32_t lanes_count(int32_t x, int32_t *total) {
    uint32_t upto = *total + warp_inclusive_sum(x);
    *total = __shfl_sync(ALL_LANES, upto, 31);
    return upto - x;
}

static __device__ __forceinline__ int lanes_argmin(const float *values, int count) {
    uint32_t bits = lane_id() < count ? __float_as_uint(values[lane_id()]) : ~0u;
    return __ffs(__ballot_sync(ALL_LANES, bits == __reduce_min_sync(ALL_LANES, bits))) - 1;
}

static __device__ __forceinline__ void threads_exclusive_sums(int32_t *values, int32_t count) {
    __shared__ uint32_t warp_sums[32];
    int each = (count + THREADS_COUNT - 1) / THREADS_COUNT, warp = THREADS_RANK / 32;
    int first = min(THREADS_RANK * each, count), end = min(first + each, count);
    uint32_t own = 0;
    THREADS_FOR (int i = first; i < end; i++)
        own += values[i];
    uint32_t upto = warp_inclusive_sum(own);
    if (lane_id() == 31)
        warp_sums[warp] = upto;
    __syncthreads();
    uint32_t sum =
        upto - own + __reduce_add_sync(ALL_LANES, lane_id() < warp ? warp_sums[lane_id()] : 0);
    THREADS_FOR (int i = first; i < end; i++) {
        uint32_t value = values[i];
        values[i] = sum;
        sum += value;
    }
    __syncthreads();
}

#else

/* For x > 0. */
static inline int highest_bit(uint32_t x) {
    return 31 - __builtin_clz(x);
}

/* A barrier of all threads. */
static inline void threads_sync(void) {
}

/* Atomic, and returns the old value. Sums wrap around. */
static inline int32_t threads_add(int32_t *to, int32_t x) {
    int32_t old = *to;
    *to = (int32_t)((uint32_t)old + (uint32_t)x);
    return old;
}

static inline void threads_min(int32_t *to, int32_t x) {
    *to = x < *to ? x : *to;
}

static inline void threads_max(int32_t *to, int32_t x) {
    *to = x > *to ? x : *to;
}

/* Whole warp. The sum over its lanes. */
static inline float lanes_add(float x) {
    return x;
}

/* Whole warp. Returns `*total` plus the x of the lanes before this one, and adds all to `*total`.
 */
static inline int32_t lanes_count(int32_t x, int32_t *total) {
    return threads_add(total, x);
}

/* Whole warp. The first place of the least of at most 32 values, none of them negative. */
static inline int lanes_argmin(const float *values, int count) {
    int best = 0;
    for (int i = 1; i < count; i++)
        best = values[i] < values[best] ? i : best;
    return best;
}

/* All threads. Replaces each value by the sum of those before it, and ends with a barrier. */
static inline void threads_exclusive_sums(int32_t *values, int32_t count) {
    int32_t sum = 0;
    for (int32_t i = 0; i < count; i++)
        values[i] = threads_add(&sum, values[i]);
}

#endif
