/* plan/divisor.h for kernels, with remainders. */
#pragma once

#include "kernels/plan/divisor.h"

/* Exact for dividends below 2^31. A divisor of 0 stands for one endless page. */
struct divider {
    uint32_t divisor = 1;
    divisor_t by = {1, 0};

    divider() = default;

    explicit divider(uint32_t divisor) : divisor(divisor), by(divisor_of(divisor)) {
    }

    __device__ __forceinline__ uint32_t quotient(uint32_t n) const {
        return divide(n, by);
    }

    __device__ __forceinline__ uint32_t remainder(uint32_t n) const {
        return n - quotient(n) * divisor;
    }
};
