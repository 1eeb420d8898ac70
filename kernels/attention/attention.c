#include "kernels/attention/attention.h"

#include "kernels/common/check.h"

#include <math.h>

/* Kernels divide sm_scale by the cap. Beyond that scale's bounds, a cap leaves scores as they are
 * or makes them all equal, so moving it changes no result. */
static attnd_status_t check_soft_cap(float *cap) {
    if (!(*cap >= 0) || isinf(*cap))
        return INVALID("logits_soft_cap is %g; use a positive, finite number, or 0 for none", *cap);
    *cap = *cap == 0 || *cap > SM_SCALE_MAX ? 0 : fmaxf(*cap, SM_SCALE_MIN);
    return ATTND_OK;
}

attnd_status_t check_attention(attnd_attention_t *attention) {
    TRY(check_dtype("dtype", attention->dtype, DT_HALF));
    TRY(check_range("num_q_heads", attention->num_q_heads, 1, ATTENTION_MAX_HEADS));
    TRY(check_range("num_kv_heads", attention->num_kv_heads, 1, ATTENTION_MAX_HEADS));
    if (attention->num_q_heads % attention->num_kv_heads)
        return INVALID("num_q_heads is %d; use a multiple of num_kv_heads, which is %d",
                       attention->num_q_heads, attention->num_kv_heads);
    if (attention->head_dim_v == 0)
        attention->head_dim_v = attention->head_dim;
    TRY(check_head_dim("head_dim", attention->head_dim));
    TRY(check_head_dim("head_dim_v", attention->head_dim_v));
    TRY(check_sm_scale(&attention->sm_scale, 1 / sqrtf((float)attention->head_dim)));
    TRY(check_range("window", attention->window, 0, INT32_MAX));
    return check_soft_cap(&attention->logits_soft_cap);
}

attnd_status_t check_kv_ranges(bool planned, const int32_t *kv_first, const int32_t *kv_last) {
    if (!planned && (kv_first || kv_last))
        return INVALID("%s is given, but the problem did not set kv_ranges",
                       kv_first ? "kv_first" : "kv_last");
    TRY(check_pointer("kv_first", kv_first, sizeof *kv_first, true));
    return check_pointer("kv_last", kv_last, sizeof *kv_last, true);
}
