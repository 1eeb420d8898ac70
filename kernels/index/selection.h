/* The k best of a stream of scores, in time linear in its length and memory linear in k.
 *
 * Candidates that beat the k-th best so far gather in a buffer. When that is full, a radix sort
 * keeps the best k. The sort is stable, so of equal scores the one offered first wins. */
#pragma once

#include "kernels/index/rank.h"

typedef struct {
    uint32_t rank; /* lower is better; see rank_of */
    int32_t position;
} candidate_t;

typedef struct {
    int32_t k, count;
    candidate_t *best, *spare; /* selection_capacity(k) each; selections may share a spare */
    uint32_t bar;              /* a candidate's rank must be below this */
} selection_t;

/* Room for enough newcomers to pay for a sort. */
static inline int32_t selection_capacity(int32_t k) {
    return k + (int32_t)max64(k, 256);
}

static inline selection_t selection_begin(int32_t k, candidate_t *best, candidate_t *spare) {
    return (selection_t){k, 0, best, spare, NO_RANK};
}

/* Leaves the best k, or all if there are fewer, in order. */
void selection_sort(selection_t *selection);

void selection_offer(selection_t *selection, candidate_t candidate);

/* Offers the scores of `count` positions from `first` on. */
void selection_offer_scores(selection_t *selection, const float *scores, int32_t first, int count);
