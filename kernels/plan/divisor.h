/* Division by a number that is known before the launch, in three instructions. */
#pragma once

#include "core/util.h"

typedef struct {
    uint32_t reciprocal, shift;
} divisor_t;

/* Dividing by 0 gives 0. */
static inline divisor_t divisor_of(uint32_t by) {
    divisor_t divisor = {0, 0};
    while (divisor.shift < 31 && (by == 0 || 1u << divisor.shift < by))
        divisor.shift++;
    divisor.reciprocal = by ? (uint32_t)((1ull << (32 + divisor.shift)) / by + 1) : 0;
    return divisor;
}

/* Exact for 0 <= n < 2^31. */
HOST_DEVICE int32_t divide(int32_t n, divisor_t by) {
#ifdef __CUDA_ARCH__
    uint32_t high = __umulhi((uint32_t)n, by.reciprocal);
#else
    uint32_t high = (uint32_t)((uint64_t)n * by.reciprocal >> 32);
#endif
    return (int32_t)((high + (uint32_t)n) >> by.shift);
}
