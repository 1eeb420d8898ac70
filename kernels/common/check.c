#include "kernels/common/check.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

enum { MAX_DEVICE_BATCH = 1 << 16 };

attnd_status_t check_dtype(const char *name, attnd_dtype_t dtype, uint32_t allowed) {
    if (dtype_in(dtype, allowed))
        return ATTND_OK;
    char list[256] = "";
    size_t at = 0;
    for (int i = 1; i < DTYPE_END && at < sizeof list; i++) {
        if (!(allowed >> i & 1))
            continue;
        const char *joint = at == 0 ? "" : allowed >> i == 1 ? " or " : ", ";
        at += (size_t)snprintf(list + at, sizeof list - at, "%s%s", joint,
                               attnd_dtype_name((attnd_dtype_t)i));
    }
    return INVALID("%s is %s; use %s", name, attnd_dtype_name(dtype), list);
}

attnd_status_t check_range(const char *name, int64_t value, int64_t least, int64_t most) {
    if (value < least || value > most)
        return INVALID("%s is %" PRId64 "; use %" PRId64 " to %" PRId64, name, value, least, most);
    return ATTND_OK;
}

attnd_status_t check_multiple(const char *name, int64_t value, int64_t factor) {
    if (value <= 0 || value % factor)
        return INVALID("%s is %" PRId64 "; use a positive multiple of %" PRId64, name, value,
                       factor);
    return ATTND_OK;
}

attnd_status_t check_page_size(int64_t page_size) {
    return check_range("page_size", page_size, 1, ATTND_MAX_PAGE_SIZE);
}

attnd_status_t check_head_dim(const char *name, int64_t dim) {
    if (dim < 8 || dim > ATTND_MAX_HEAD_DIM || dim % 8)
        return INVALID("%s is %" PRId64 "; use a multiple of 8 up to %d", name, dim,
                       ATTND_MAX_HEAD_DIM);
    return ATTND_OK;
}

attnd_status_t check_scale(const char *name, float *scale, float fallback) {
    if (*scale == 0)
        *scale = fallback;
    if (!(*scale > 0) || isinf(*scale))
        return INVALID("%s is %g; use a positive, finite number", name, *scale);
    return ATTND_OK;
}

attnd_status_t check_sm_scale(float *scale, float fallback) {
    TRY(check_scale("sm_scale", scale, fallback));
    if (*scale < SM_SCALE_MIN || *scale > SM_SCALE_MAX)
        return INVALID("sm_scale is %g; use %g to %g", *scale, SM_SCALE_MIN, SM_SCALE_MAX);
    return ATTND_OK;
}

attnd_status_t check_kv_dtype(attnd_dtype_t *kv_dtype, attnd_dtype_t dtype) {
    if (*kv_dtype == ATTND_NO_DTYPE)
        *kv_dtype = dtype;
    return check_dtype("kv_dtype", *kv_dtype, 1u << dtype | DT(FP8_E4M3));
}

attnd_status_t check_kv_scale(const char *name, float *scale, attnd_dtype_t kv_dtype) {
    TRY(check_scale(name, scale, 1));
    if (*scale != 1 && kv_dtype != ATTND_FP8_E4M3)
        return INVALID("%s is %g, but the pool is %s; only FP8_E4M3 pools are scaled", name, *scale,
                       attnd_dtype_name(kv_dtype));
    return ATTND_OK;
}

attnd_status_t check_indptr(const char *name, const int32_t *indptr, int32_t count) {
    TRY(check_range("batch_size", count, 0, INT32_MAX - 1));
    TRY(check_pointer(name, indptr, sizeof *indptr, false));
    if (indptr[0] != 0)
        return INVALID("%s[0] is %d; it must be 0", name, indptr[0]);
    for (int32_t i = 0; i < count; i++)
        if (indptr[i + 1] < indptr[i])
            return INVALID("%s[%d] is %d, after %d; it must never fall", name, i + 1, indptr[i + 1],
                           indptr[i]);
    return ATTND_OK;
}

attnd_status_t check_bounds(attnd_bounds_t bounds, int32_t batch_size, bool has_host_lengths) {
    if (bounds.max_rows == 0 && bounds.max_kv_len == 0)
        return ATTND_OK;
    TRY(check_range("bounds.max_rows", bounds.max_rows, 1, INT32_MAX));
    TRY(check_range("bounds.max_kv_len", bounds.max_kv_len, 0, ATTENTION_MAX_KEYS));
    if (has_host_lengths)
        return INVALID("the problem has both bounds and lengths in host memory; give only one");
    return check_range("batch_size", batch_size, 1, MAX_DEVICE_BATCH);
}

attnd_status_t check_device_lengths(const attnd_lengths_t *lengths, attnd_bounds_t bounds,
                                    int32_t batch_size, bool paged) {
    if (!lengths_on_device(bounds))
        return lengths->qo_indptr || lengths->kv_starts || lengths->kv_lens || lengths->table_stride
                   ? INVALID("lengths are given, but the plan has its own; plan with bounds")
                   : ATTND_OK;
    TRY(check_pointer("lengths.qo_indptr", lengths->qo_indptr, sizeof(int32_t), false));
    TRY(check_pointer("lengths.kv_starts", lengths->kv_starts, sizeof(int32_t), paged));
    TRY(check_pointer("lengths.kv_lens", lengths->kv_lens, sizeof(int32_t), !paged));
    if (lengths->kv_starts && lengths->table_stride)
        return INVALID("lengths has both kv_starts and a table_stride; give only one");
    if (lengths->kv_starts)
        return ATTND_OK;
    return check_range("lengths.table_stride", lengths->table_stride, 1, INT32_MAX / batch_size);
}

attnd_status_t check_paged_batch(attnd_plan_t *plan, attnd_paged_batch_t *batch,
                                 attnd_bounds_t bounds) {
    int32_t count = batch->batch_size;
    TRY(check_page_size(batch->page_size));
    TRY(check_bounds(bounds, count, batch->qo_indptr || batch->kv_starts || batch->kv_lens));
    if (lengths_on_device(bounds))
        return ATTND_OK;
    TRY(check_indptr("qo_indptr", batch->qo_indptr, count));
    TRY(check_pointer("kv_starts", batch->kv_starts, sizeof(int32_t), count == 0));
    TRY(check_pointer("kv_lens", batch->kv_lens, sizeof(int32_t), count == 0));
    for (int32_t b = 0; b < count; b++) {
        if (batch->kv_starts[b] < 0)
            return INVALID("kv_starts[%d] is %d; use 0 or more", b, batch->kv_starts[b]);
        if (batch->kv_lens[b] < 0 || batch->kv_lens[b] > ATTENTION_MAX_KEYS)
            return INVALID("kv_lens[%d] is %d; use 0 to %d", b, batch->kv_lens[b],
                           ATTENTION_MAX_KEYS);
    }
    TRY(plan_keep(plan, &batch->qo_indptr, (int64_t)count + 1));
    TRY(plan_keep(plan, &batch->kv_starts, count));
    return plan_keep(plan, &batch->kv_lens, count);
}

attnd_status_t check_kv_indices(const attnd_paged_batch_t *batch, attnd_bounds_t bounds,
                                const int32_t *kv_indices, int64_t num_pages) {
    if (num_pages > 0 && kv_indices)
        return check_pointer("kv_indices", kv_indices, sizeof *kv_indices, false);
    const char *lack = num_pages ? "kv_indices is NULL" : "num_pages is 0";
    if (bounds.max_kv_len > 0)
        return INVALID("%s, but bounds.max_kv_len is %d", lack, bounds.max_kv_len);
    for (int32_t b = 0; batch->kv_lens && b < batch->batch_size; b++)
        if (batch->kv_lens[b] > 0)
            return INVALID("%s, but kv_lens[%d] is %d", lack, b, batch->kv_lens[b]);
    return ATTND_OK;
}

attnd_status_t check_pointer(const char *name, const void *data, size_t alignment, bool empty) {
    if (!data && !empty)
        return INVALID("%s is NULL", name);
    if ((uintptr_t)data % alignment)
        return INVALID("%s is not aligned to %zu bytes", name, alignment);
    return ATTND_OK;
}

static attnd_status_t check_stride(const char *name, const char *axis, int64_t *stride,
                                   int64_t packed, int64_t unit) {
    if (*stride == 0)
        *stride = packed;
    if (*stride <= 0 || *stride % unit || *stride >= (int64_t)1 << 38)
        return INVALID("%s.%s_stride is %" PRId64 "; use a positive multiple of %" PRId64
                       " elements, below 2^38",
                       name, axis, *stride, unit);
    return ATTND_OK;
}

attnd_status_t check_rows(const char *name, attnd_rows_t *rows, attnd_dtype_t dtype,
                          int64_t num_tokens, int64_t num_heads, int64_t dim) {
    int64_t unit = 16 / (int64_t)dtype_size(dtype);
    TRY(check_stride(name, "head", &rows->head_stride, dim, unit));
    TRY(check_stride(name, "token", &rows->token_stride, num_heads * rows->head_stride, unit));
    return check_pointer(name, rows->data, 16, num_tokens == 0);
}

attnd_status_t check_pool(const char *name, attnd_pool_t *pool, attnd_dtype_t dtype,
                          int64_t num_pages, int64_t page_size, int64_t num_heads, int64_t dim) {
    TRY(check_range("num_pages", num_pages, 0, INT32_MAX));
    size_t alignment = (size_t)dim * dtype_size(dtype) % 16 ? 8 : 16;
    int64_t unit = (int64_t)(alignment / dtype_size(dtype));
    TRY(check_stride(name, "head", &pool->head_stride, dim, unit));
    TRY(check_stride(name, "token", &pool->token_stride, num_heads * pool->head_stride, unit));
    TRY(check_stride(name, "page", &pool->page_stride, page_size * pool->token_stride, unit));
    return check_pointer(name, pool->data, alignment, num_pages == 0);
}
