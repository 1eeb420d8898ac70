/* Division by a number that is known before the launch, such as a page size, in three instructions.
 */
#pragma once

#include <stdint.h>

/* Exact for dividends below 2^31. A divisor of 0 stands for one endless page. */
struct divider {
    uint32_t divisor = 1, reciprocal = 1, shift = 0;

    divider() = default;

    explicit divider(uint32_t by) : divisor(by) {
        while (shift < 31 && (by == 0 || 1u << shift < by))
            shift++;
        reciprocal = by ? (uint32_t)((1ull << (32 + shift)) / by + 1) : 0;
    }

    __device__ __forceinline__ uint32_t quotient(uint32_t n) const {
        return (__umulhi(n, reciprocal) + n) >> shift;
    }

    __device__ __forceinline__ uint32_t remainder(uint32_t n) const {
        return n - quotient(n) * divisor;
    }
};
