/* MLA's kernels, one for each family. `run` takes an attnd_mla_tensors_t. */
#pragma once

#include "kernels/common/lengths.h"
#include "kernels/common/plan.h"

BEGIN_C

extern const kernel_t mla_sm90, mla_portable, mla_cpu;

static inline int64_t mla_num_tokens(const attnd_mla_problem_t *problem) {
    return lengths_num_rows(problem->bounds, problem->batch.qo_indptr, problem->batch.batch_size);
}

static inline int32_t mla_rope_dim(const attnd_mla_problem_t *problem) {
    return problem->no_rope ? 0 : ATTND_MLA_ROPE_DIM;
}

END_C
