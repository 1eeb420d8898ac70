/* The ops that the daemon serves. */
#include "api/ops/op.h"

#include <string.h>

extern const op_t op_mla, op_paged_attention, op_kv_append, op_prefill, op_merge_states,
    op_grouped_gemm, op_moe, op_qkv_split, op_fmha_fwd, op_fmha_bwd, op_gated_delta, op_mla_index;

const op_t *const ops[NUM_OPS] = {
    &op_mla, &op_paged_attention, &op_kv_append, &op_prefill,  &op_merge_states, &op_grouped_gemm,
    &op_moe, &op_qkv_split,       &op_fmha_fwd,  &op_fmha_bwd, &op_gated_delta,  &op_mla_index,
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
