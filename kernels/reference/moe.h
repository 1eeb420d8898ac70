/* A mixture-of-experts layer on random data, and its definition in double precision. */
#pragma once

#include "kernels/reference/compare.h"

/* One of an expert's two matrices, for all experts. */
typedef struct {
    int64_t n, k;
    buffer_t w, scales, biases; /* MXFP4 codes are kept as random FP8 bytes */
} moe_matrix_t;

typedef struct {
    /* Given. */
    attnd_moe_problem_t problem;
    const int32_t *ids; /* [T, top_k] */
    bool has_biases;

    float *weights; /* NaN where the id is skipped */
    moe_matrix_t gate_up, down;
    buffer_t x, y;
    attnd_moe_tensors_t tensors;
} moe_case_t;

/* Gives the case gpt-oss's biases, interleaved gates and clamped activation. */
void moe_case_like_gpt_oss(moe_case_t *c);

/* Makes the tensors, scaled so that every step's values are near 1. */
attnd_status_t moe_case_make(fixture_t *fixture, moe_case_t *c);

/* Compares up to `token_samples` rows of y, each in a stretch of up to `columns` columns. It reads
 * the host's copy of any buffer that has one. */
attnd_status_t moe_case_check(moe_case_t *c, int64_t token_samples, int64_t columns);
