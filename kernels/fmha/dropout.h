/* The dropout mask, which every kernel family shares. It is part of the interface: a seed must give
 * the same mask in every release.
 *
 * Each head of each sequence has a SplitMix64 stream, which gives one key to every row and one to
 * every pair of neighbouring columns. The two halves of the 64-bit product of a row's and a pair's
 * keys, XORed, hold a 14-bit draw for each column of the pair. A score is dropped if its draw is
 * below the threshold.
 *
 * So the strong hash runs once a row or column, and a score costs half a multiplication. Nothing
 * depends on how a kernel tiles the scores, or on whether it transposes them. */
#pragma once

#include "core/random.h"

/* Draws of 14 bits meet any rate within 2^-15. They are also finite FP16 numbers in the same
 * order, which lets a GPU compare two at once. */
enum { DROPOUT_LEVELS = 1 << 14, DROPOUT_DRAW_BITS = 0x3FFF3FFF };

HOST_DEVICE uint32_t dropout_threshold(float p_dropout) {
    return (uint32_t)((double)p_dropout * DROPOUT_LEVELS + 0.5);
}

HOST_DEVICE uint64_t dropout_stream(uint64_t seed, int32_t sequence, int32_t head) {
    return mix64(random_next(&seed) + ((uint64_t)sequence << 32 | (uint32_t)head));
}

/* Odd, so that multiplying by it loses nothing. */
HOST_DEVICE uint32_t dropout_key(uint64_t stream, uint32_t index) {
    return (uint32_t)(mix64(stream + index * 0x9E3779B97F4A7C15u) >> 32) | 1;
}

HOST_DEVICE uint32_t dropout_row_key(uint64_t stream, int32_t row) {
    return dropout_key(stream, 2 * (uint32_t)row);
}

/* The same for columns 2n and 2n + 1. */
HOST_DEVICE uint32_t dropout_column_key(uint64_t stream, int32_t column) {
    return dropout_key(stream, (uint32_t)column | 1);
}

/* The even column's draw in the low half, and the odd column's in the high half. */
HOST_DEVICE uint32_t dropout_draws(uint32_t row_key, uint32_t column_key) {
#ifdef __CUDA_ARCH__ /* nvcc would widen a loop's constant key, and then multiply its zeros too */
    uint64_t product;
    asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(row_key), "r"(column_key));
#else
    uint64_t product = (uint64_t)row_key * column_key;
#endif
    return ((uint32_t)product ^ (uint32_t)(product >> 32)) & DROPOUT_DRAW_BITS;
}

HOST_DEVICE bool dropout_keeps(uint32_t draws, int32_t column, uint32_t threshold) {
    return (column % 2 ? draws >> 16 : draws & 0xFFFF) >= threshold;
}
