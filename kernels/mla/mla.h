/* MLA's kernels. `run` takes an attnd_mla_tensors_t. With row_bytes, its `kpe` and `extra_kpe`
 * point at the rows' scales. */
#pragma once

#include "kernels/common/lengths.h"
#include "kernels/common/plan.h"

BEGIN_C

extern const kernel_t mla_few_heads, mla_few_rows, mla_few_tokens, mla_sm90, mla_portable;
extern const kernel_t mla_cpu, mla_cpu_lists;

/* Plans mla_cpu for `problem`, which need not be the plan's own. */
attnd_status_t mla_cpu_plan(attnd_plan_t *plan, const attnd_mla_problem_t *problem);

/* With a topk, a kernel's kv_indices name slots. Those of the extra pool have the sign bit. */
enum { MLA_EXTRA_SLOT = INT32_MIN };

/* The values of attnd_mla_problem_t.row_bytes, and where things lie in such rows. */
enum {
    MLA_SCALED_ROW = 656,
    MLA_SCALED_ROPE_AT = 16, /* counted from the scales, which follow the latent */
    MLA_SCALED_COLUMNS = 128,

    MLA_MIXED_ROW = 584,
    MLA_MIXED_FP8_COLUMNS = 448,
    MLA_MIXED_VALUE_BYTES = 576,
    MLA_MIXED_COLUMNS = 64,
};

static inline int64_t mla_num_tokens(const attnd_mla_problem_t *problem) {
    return lengths_num_rows(problem->bounds, problem->batch.qo_indptr, problem->batch.batch_size);
}

static inline int32_t mla_list_width(const attnd_mla_problem_t *problem) {
    return problem->topk + problem->extra_topk;
}

static inline int32_t mla_rope_dim(const attnd_mla_problem_t *problem) {
    return problem->no_rope ? 0 : ATTND_MLA_ROPE_DIM;
}

END_C
