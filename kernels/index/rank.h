/* A score's rank: a whole number that falls as the score rises. */
#pragma once

#include "core/util.h"

#include <string.h>

#define NO_RANK UINT32_MAX /* which no score has */

/* Turns a float's bits into its rank, and back. */
HOST_DEVICE uint32_t rank_flip(uint32_t bits) {
    return bits >> 31 ? bits : bits ^ INT32_MAX;
}

/* The two zeros have one rank, and NaN has the last. */
HOST_DEVICE uint32_t rank_of(float score) {
    uint32_t bits, infinity = 0x7F800000;
    memcpy(&bits, &score, sizeof bits);
    uint32_t size = bits & INT32_MAX;
    return size > infinity ? NO_RANK - 1 : rank_flip(size ? bits : 0);
}

HOST_DEVICE float score_of(uint32_t rank) {
    uint32_t bits = rank_flip(rank);
    float score;
    memcpy(&score, &bits, sizeof score);
    return score;
}
