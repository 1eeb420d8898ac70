/* kv_append's public function: checks, defaults and the choice of kernel. */
#include "kernels/append/append.h"

#include "kernels/common/check.h"

enum { MAX_HEADS = 1 << 16, MAX_DIM = 1 << 12 };

static attnd_status_t check_dim(const char *name, int32_t dim) {
    TRY(check_multiple(name, dim, 8));
    return check_range(name, dim, 8, MAX_DIM);
}

static attnd_status_t check_append(attnd_kv_append_t *a) {
    TRY(check_dtype("dtype", a->dtype, DT_HALF));
    TRY(check_kv_dtype(&a->kv_dtype, a->dtype));
    TRY(check_range("num_tokens", a->num_tokens, 0, INT32_MAX));
    TRY(check_range("num_heads", a->num_heads, 1, MAX_HEADS));
    TRY(check_dim("k_dim", a->k_dim));
    TRY(check_page_size(a->page_size));
    TRY(check_kv_scale("k_scale", &a->k_scale, a->kv_dtype));
    TRY(check_kv_scale("v_scale", &a->v_scale, a->kv_dtype));
    TRY(check_pointer("slots", a->slots, sizeof *a->slots, a->num_tokens == 0));
    TRY(check_rows("k", &a->k, a->dtype, a->num_tokens, a->num_heads, a->k_dim));
    int64_t pages = a->num_tokens > 0; /* at least */
    TRY(check_pool("k_pool", &a->k_pool, a->kv_dtype, pages, a->page_size, a->num_heads, a->k_dim));
    if (a->v_dim == 0)
        return ATTND_OK;
    TRY(check_dim("v_dim", a->v_dim));
    TRY(check_rows("v", &a->v, a->dtype, a->num_tokens, a->num_heads, a->v_dim));
    return check_pool("v_pool", &a->v_pool, a->kv_dtype, pages, a->page_size, a->num_heads,
                      a->v_dim);
}

attnd_status_t attnd_kv_append_sized(const attnd_device_t *device,
                                     const attnd_kv_append_t *arguments, size_t size,
                                     void *stream) {
    if (!device)
        return INVALID("device is NULL");
    attnd_kv_append_t checked;
    TRY(read_struct("append", &checked, sizeof checked, arguments, size));
    TRY(check_append(&checked));
    if (checked.num_tokens == 0)
        return ATTND_OK;
#if ATTND_HAVE_CUDA
    if (device_is_gpu(device))
        return append_portable(&checked, stream);
#endif
    (void)stream;
    return append_cpu(device, &checked);
}
