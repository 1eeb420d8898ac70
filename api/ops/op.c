#include "api/ops/op.h"

#include <string.h>

extern const op_t op_mla, op_paged_attention, op_kv_append, op_prefill, op_merge_states,
    op_grouped_gemm, op_moe, op_qkv_split, op_fmha_fwd, op_fmha_bwd;

const op_t *const ops[NUM_OPS] = {
    &op_mla, &op_paged_attention, &op_kv_append, &op_prefill,  &op_merge_states, &op_grouped_gemm,
    &op_moe, &op_qkv_split,       &op_fmha_fwd,  &op_fmha_bwd,
};

attnd_status_t op_find(const char *name, int *index) {
    for (*index = 0; *index < NUM_OPS; ++*index)
        if (strcmp(ops[*index]->name, name) == 0)
            return ATTND_OK;
    set_last_error("there is no model %s; use %s", name, ops[0]->name);
    for (int i = 1; i < NUM_OPS; i++)
        set_last_error("%s, %s", attnd_last_error(), ops[i]->name);
    return ATTND_NOT_FOUND;
}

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
