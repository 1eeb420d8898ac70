/* Seeded random numbers for test data and hashing. Not for secrets. */
#pragma once

#include "core/util.h"

#include <math.h>

/* The finaliser of SplitMix64: a bijection that spreads every input bit. */
HOST_DEVICE uint64_t mix64(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    x = (x ^ x >> 27) * 0x94D049BB133111EBu;
    return x ^ x >> 31;
}

/* The stream's state is one word; any seed will do. */
HOST_DEVICE uint64_t random_next(uint64_t *state) {
    return mix64(*state += 0x9E3779B97F4A7C15u);
}

/* From `low` to `high`, both included. */
HOST_DEVICE int64_t random_between(uint64_t *state, int64_t low, int64_t high) {
    return low + (int64_t)(random_next(state) % (uint64_t)(high - low + 1));
}

/* Element `index` of a near-normal stream (a sum of four uniform numbers; mean 0, deviation 1).
 * Host and device give the same bits, so a check can recompute any element of a huge tensor. */
HOST_DEVICE float random_normal_at(uint64_t seed, int64_t index) {
    uint64_t bits = mix64(mix64(seed) + (uint64_t)(index + 1) * 0x9E3779B97F4A7C15u);
    int sum = (int)((bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48));
    return (float)(sum - 2 * 0xFFFF) * (1.7320508f / 65536);
}

/* The seed whose stream is that of `seed` from element `first` on. It undoes mix64. */
static inline uint64_t random_seed_from(uint64_t seed, int64_t first) {
    uint64_t x = mix64(seed) + (uint64_t)first * 0x9E3779B97F4A7C15u;
    x = (x ^ x >> 31 ^ x >> 62) * 0x319642B2D24D8EC3u;
    x = (x ^ x >> 27 ^ x >> 54) * 0x96DE1B173F119089u;
    return x ^ x >> 30 ^ x >> 60;
}
