/* A case of training attention, and the definition of both passes. */
#pragma once

#include "kernels/reference/fixture.h"

typedef struct {
    attnd_fmha_problem_t problem; /* set by the caller, with any `sm_scale` but 0 */
    buffer_t qkv, d_o;
    buffer_t o, lse, probs, d_qkv;
} fmha_case_t;

/* Makes random inputs and poisoned outputs; `probs` only if asked. */
attnd_status_t fmha_case_make(fixture_t *fixture, fmha_case_t *c, bool with_probs);

/* Launch with the fixture's plan. The backward pass reads the case's `o` and `lse`. */
attnd_status_t fmha_case_forward(const fixture_t *fixture, const fmha_case_t *c);
attnd_status_t fmha_case_backward(const fixture_t *fixture, const fmha_case_t *c);

/* Compares every row of up to `samples` of the batch's heads: `o`, `lse`, `probs` if the case has
 * them, and the gradients if `backward`. A head costs the square of its length. */
attnd_status_t fmha_case_check(fmha_case_t *c, bool backward, int64_t samples);
