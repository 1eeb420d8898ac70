/* A random case of the indexer, and its check against the definition in double precision. */
#pragma once

#include "kernels/reference/compare.h"
#include "kernels/reference/pages.h"

typedef struct {
    /* Set by the caller. The problem's batch needs no qo_indptr or kv_starts. */
    attnd_mla_index_problem_t problem;
    const int32_t *q_lens;
    const int32_t *kv_last; /* optional, host */
    /* The inputs are small whole numbers, so that FP32 scores are exact and many are equal. */
    bool whole_numbers;

    attnd_lengths_t lengths; /* in host memory */
    page_table_t table;
    buffer_t q, weights, k, key_scales, topk_indices, scores;
    attnd_mla_index_tensors_t tensors;
} index_case_t;

attnd_status_t index_case_make(fixture_t *fixture, index_case_t *c);

/* Checks the lists of up to `num_tokens` tokens: each entry has its key's score, within FP32
 * rounding; they are in order; and no key that is left out is better than the last. With
 * whole_numbers nothing is allowed for rounding, so only one list passes. */
attnd_status_t index_case_check(index_case_t *c, int64_t num_tokens);
