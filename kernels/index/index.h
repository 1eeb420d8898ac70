/* The indexer's kernels. `run` takes an attnd_mla_index_tensors_t, with its lengths filled in. */
#pragma once

#include "kernels/common/check.h"

BEGIN_C

extern const kernel_t mla_index_sm90, mla_index_portable, mla_index_cpu;

static inline attnd_status_t index_check_head_dim(int64_t head_dim) {
    TRY(check_multiple("head_dim", head_dim, 16));
    return check_range("head_dim", head_dim, 16, ATTND_INDEX_MAX_HEAD_DIM);
}

static inline int64_t index_num_tokens(const attnd_mla_index_problem_t *problem) {
    return lengths_num_rows(problem->bounds, problem->batch.qo_indptr, problem->batch.batch_size);
}

/* The most keys that a sequence has, or may have. */
static inline int64_t index_longest(const attnd_mla_index_problem_t *problem) {
    int64_t longest = problem->bounds.max_kv_len;
    for (int32_t b = 0; problem->batch.kv_lens && b < problem->batch.batch_size; b++)
        longest = max64(longest, problem->batch.kv_lens[b]);
    return longest;
}

END_C
