/* For a planner that runs both on one host thread and on one block of a GPU. On the host, the block
 * is one warp of one lane. */
#pragma once

#include "core/util.h"

#ifdef __CUDA_ARCH__
#include "kernels/ptx/barrier.cuh"
#include "kernels/ptx/math.cuh"
#define THREADS_RANK ((int32_t)threadIdx.x)
#define THREADS_COUNT ((int32_t)blockDim.x)
#define THREADS_LANES 32
#define THREADS_LANE ((int32_t)(threadIdx.x % 32))
#define THREADS_WARP (warp_index() & 31)
#define THREADS_WARPS ((int32_t)(blockDim.x / 32))
#define THREADS_FOR _Pragma("unroll 1") for
#else
#define THREADS_RANK 0
#define THREADS_COUNT 1
#define THREADS_LANES 1
#define THREADS_LANE 0
#define THREADS_WARP 0
#define THREADS_WARPS 1
#define THREADS_FOR for
#endif

/* Loops whose items are shared out over the block's threads, its warps, or a warp's lanes. */
/* NOLINTBEGIN(bugprone-macro-parentheses): `i` is declared */
#define FOR_EACH_THREAD(i, count)                                                                  \
    THREADS_FOR (int32_t i = THREADS_RANK; i < (count); i += THREADS_COUNT)
#define FOR_EACH_WARP(i, count)                                                                    \
    THREADS_FOR (int32_t i = THREADS_WARP; i < (count); i += THREADS_WARPS)
#define FOR_EACH_WARP_FROM_LAST(i, count) /* beside a loop that keeps only the first ones busy */  \
    THREADS_FOR (int32_t i = THREADS_WARPS - 1 - THREADS_WARP; i < (count); i += THREADS_WARPS)
#define FOR_EACH_LANE(i, count)                                                                    \
    THREADS_FOR (int32_t i = THREADS_LANE; i < (count); i += THREADS_LANES)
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

static __device__ __forceinline__ float rough_quotient(float x, float y) {
    return x * fast_reciprocal(y);
}

static __device__ __forceinline__ int32_t lanes_add(int32_t x) {
    return __reduce_add_sync(ALL_LANES, x);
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

/* To within a few units in the last place. */
static inline float rough_quotient(float x, float y) {
    return x / y;
}

/* Whole warp. The sum over its lanes. */
static inline int32_t lanes_add(int32_t x) {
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

#endif
