/* A mixture-of-experts layer on random data, and its definition in double precision. */
#pragma once

#include "kernels/reference/compare.h"

typedef struct {
    /* Given. */
    attnd_moe_problem_t problem;
    const int32_t *ids; /* [T, top_k] */

    float *weights; /* NaN where the id is -1 */
    buffer_t x, w_gate_up, w_down, y;
    attnd_moe_tensors_t tensors;
} moe_case_t;

/* Makes the tensors, scaled so that every step's values are near 1. */
attnd_status_t moe_case_make(fixture_t *fixture, moe_case_t *c);

/* Compares up to `token_samples` rows of y, each in a stretch of up to `columns` columns. */
attnd_status_t moe_case_check(moe_case_t *c, int64_t token_samples, int64_t columns);
