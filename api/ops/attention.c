#include "api/ops/attention.h"

#include "api/ops/indices.h"
#include "kernels/common/check.h"

attnd_status_t read_attention(const call_t *call, const parameter_t *parameters,
                              attnd_attention_t *attention) {
    int32_t heads = SIZE(call, HEADS), kv_heads = SIZE(call, KV_HEADS);
    int32_t dim = SIZE(call, HEAD_DIM), value_dim = SIZE(call, VALUE_DIM);
    if (heads == 0 || kv_heads == 0 || heads % kv_heads)
        return INVALID(
            "q has %d heads, and k has %d; use one or more query heads for each KV head, "
            "as many for each",
            heads, kv_heads);
    TRY(check_head_dim("the head size of q", dim));
    TRY(check_head_dim("the head size of v", value_dim));

    attention->dtype = call->dtype;
    attention->num_q_heads = heads;
    attention->num_kv_heads = kv_heads;
    attention->head_dim = dim;
    attention->head_dim_v = value_dim;
    attention->sm_scale = parameters[AT_SM_SCALE].real;
    attention->causal = parameters[AT_CAUSAL].flag;
    attention->window = attention_window(parameters);
    attention->logits_soft_cap = parameters[AT_SOFT_CAP].real;
    return ATTND_OK;
}

ranges_t read_ranges(const call_t *call, int first_slot) {
    return (ranges_t){call_has(call, first_slot), call_has(call, first_slot + 1)};
}

attnd_status_t stage_ranges(batch_t *batch, int first_slot, ranges_t ranges, bool *kv_ranges) {
    *kv_ranges = ranges.has_first || ranges.has_last;
    if (ranges.has_first)
        TRY(join_indices(batch, first_slot, FOR_DEVICE, NULL));
    return ranges.has_last ? join_indices(batch, first_slot + 1, FOR_DEVICE, NULL) : ATTND_OK;
}
