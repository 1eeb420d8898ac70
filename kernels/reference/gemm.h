/* A grouped GEMM on random data, and its definition in double precision. */
#pragma once

#include "kernels/reference/compare.h"

typedef struct {
    /* Given. The problem's m and expected_indptr are filled in. */
    attnd_grouped_gemm_problem_t problem;
    const int32_t *lengths;        /* [num_segments] */
    const int32_t *weight_indices; /* optional */

    int32_t *indptr;
    buffer_t x, w, x_scale, w_scale, y;
    attnd_grouped_gemm_tensors_t tensors;
} gemm_case_t;

/* Makes the tensors, scaled so that y is near 1. */
attnd_status_t gemm_case_make(fixture_t *fixture, gemm_case_t *c);

/* Compares up to `row_samples` rows of y, each in up to `block_samples` blocks of 16 columns. */
attnd_status_t gemm_case_check(gemm_case_t *c, int64_t row_samples, int64_t block_samples);

/* Shares `total` among `count` lengths in a random order. The one of rank r gets a share in
 * proportion to 1 / r, and the last eighth get nothing. */
void zipf_lengths(uint64_t *rng, int32_t total, int32_t count, int32_t *lengths);

/* The product of `count` elements of a buffer, from `first` on, with `values`. */
double buffer_dot(const buffer_t *buffer, int64_t first, const double *values, int64_t count);
