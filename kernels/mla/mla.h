/* MLA's kernels, one for each family. `run` takes an attnd_mla_tensors_t. */
#pragma once

#include "kernels/common/plan.h"

BEGIN_C

extern const kernel_t mla_sm90, mla_portable, mla_cpu;

static inline int64_t mla_num_tokens(const attnd_mla_problem_t *problem) {
    return problem->batch.qo_indptr[problem->batch.batch_size];
}

END_C
