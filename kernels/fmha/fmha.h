/* The kernels behind attnd_fmha_fwd and attnd_fmha_bwd. A kernel's `run` is called only for a
 * problem with tokens. */
#pragma once

#include "kernels/common/plan.h"

BEGIN_C

extern const kernel_t fmha_fwd_sm90, fmha_fwd_portable, fmha_fwd_cpu;
extern const kernel_t fmha_bwd_sm90, fmha_bwd_portable, fmha_bwd_cpu;

static inline int32_t fmha_tokens(const attnd_fmha_problem_t *problem) {
    return problem->cu_seqlens[problem->batch_size];
}

static inline int32_t fmha_length(const attnd_fmha_problem_t *problem, int32_t sequence) {
    return problem->cu_seqlens[sequence + 1] - problem->cu_seqlens[sequence];
}

/* S of `probs`. */
static inline int32_t fmha_longest(const attnd_fmha_problem_t *problem) {
    int32_t longest = 0;
    for (int32_t b = 0; b < problem->batch_size; b++)
        longest = (int32_t)max64(longest, fmha_length(problem, b));
    return longest;
}

END_C
