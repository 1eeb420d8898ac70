#include "api/ops/attention.h"

attnd_status_t read_attention(const call_t *call, const parameter_t *parameters,
                              attnd_attention_t *attention) {
    int32_t heads = SIZE(call, HEADS), kv_heads = SIZE(call, KV_HEADS);
    int32_t dim = SIZE(call, HEAD_DIM), value_dim = SIZE(call, VALUE_DIM);
    if (heads == 0 || kv_heads == 0 || heads % kv_heads)
        return INVALID(
            "q has %d heads, and k has %d; use one or more query heads for each KV head, "
            "as many for each",
            heads, kv_heads);
    bool is_square = dim == 32 || dim == 64 || dim == 80 || dim == 96 || dim == 128 || dim == 256;
    if (is_square ? value_dim != dim : (dim != 192 || value_dim != 128))
        return INVALID(
            "the head size of q is %d, and that of v is %d; use 32, 64, 80, 96, 128 or 256 "
            "for both, or in prefill 192 with 128",
            dim, value_dim);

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
