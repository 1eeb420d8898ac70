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

attnd_status_t check_gpu_attention(const attnd_attention_t *a, int32_t page_size,
                                   attnd_bounds_t bounds, bool kv_ranges) {
    int32_t dim = a->head_dim, dim_v = a->head_dim_v;
    bool square = dim == 32 || dim == 64 || dim == 80 || dim == 96 || dim == 128 || dim == 256;
    if (!(dim == dim_v ? square : !page_size && dim == 192 && dim_v == 128))
        return INVALID("head_dim is %d and head_dim_v is %d; on a GPU use 32, 64, 80, 96, 128 or "
                       "256 for both, or in prefill 192 and 128",
                       dim, dim_v);
    if (page_size && (!is_power_of_two(page_size) || page_size > 256))
        return INVALID("page_size is %d; on a GPU use a power of two up to 256", page_size);
    if (kv_ranges || lengths_on_device(bounds))
        return INVALID("no GPU kernel takes %s", kv_ranges ? "kv_first or kv_last" : "bounds");
    return ATTND_OK;
}
