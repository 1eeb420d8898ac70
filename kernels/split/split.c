#include "kernels/split/split.h"

#include "kernels/common/check.h"

static attnd_status_t check_sizes(attnd_qkv_split_t *split) {
    TRY(check_dtype("dtype", split->dtype, DT_HALF | DT(FP32)));
    TRY(check_range("num_tokens", split->num_tokens, 0, INT32_MAX));
    TRY(check_range("q_width", split->q_width, 0, 1 << 28));
    TRY(check_range("k_width", split->k_width, 0, 1 << 28));
    TRY(check_range("v_width", split->v_width, 0, 1 << 28));
    int64_t width = split->q_width + split->k_width + split->v_width;
    if (split->token_stride == 0)
        split->token_stride = width;
    if (split->column_stride == 0)
        split->column_stride = 1;
    /* Any strides will do, negative ones too, so long as no offset overflows. */
    int64_t most = ((int64_t)1 << 59) / max64(split->num_tokens, 1);
    TRY(check_range("token_stride", split->token_stride, -most, most));
    most = ((int64_t)1 << 59) / max64(width, 1);
    return check_range("column_stride", split->column_stride, -most, most);
}

attnd_status_t attnd_qkv_split_sized(const attnd_device_t *device,
                                     const attnd_qkv_split_t *arguments, size_t size,
                                     void *stream) {
    if (!device)
        return INVALID("device is NULL");
    attnd_qkv_split_t checked;
    TRY(read_struct("split", &checked, sizeof checked, arguments, size));
    TRY(check_sizes(&checked));
    size_t element = dtype_size(checked.dtype);
    bool empty =
        checked.num_tokens == 0 || checked.q_width + checked.k_width + checked.v_width == 0;
    TRY(check_pointer("mixed_qkv", checked.mixed_qkv, element, empty));
    TRY(check_pointer("q", checked.q, element, empty || checked.q_width == 0));
    TRY(check_pointer("k", checked.k, element, empty || checked.k_width == 0));
    TRY(check_pointer("v", checked.v, element, empty || checked.v_width == 0));
    if (empty)
        return ATTND_OK;
#if ATTND_HAVE_CUDA
    if (device_is_gpu(device))
        return qkv_split_portable(&checked, stream);
#endif
    (void)stream;
    return qkv_split_cpu(device, &checked);
}
