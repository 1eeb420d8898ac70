#include "api/ops/op.h"

int spec_rank(const tensor_spec_t *spec) {
    int rank = 0;
    while (rank < SPEC_MAX_RANK && spec->shape[rank])
        rank++;
    return rank;
}

void call_fill_job(const call_t *call) {
    job_t *job = call->job;
    job->op = &call->op->runner;
    job->sizes = call->sizes;
    job->settings = call->settings;
    job->settings_bytes = call->op->settings_bytes;
    job->may_merge = call->may_merge;
    job->batch_invariant = call->batch_invariant;
    for (int slot = 0; slot < MAX_OPERANDS; slot++) {
        job->operands[slot].indices = call->args[slot].indices;
        job->operands[slot].num_indices = call->args[slot].count;
    }
}
