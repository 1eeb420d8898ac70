/* Argument checks that ops share. Each failure names the field, its value and what would work. */
#pragma once

#include "core/dtype.h"
#include "kernels/common/lengths.h"
#include "kernels/common/plan.h"

BEGIN_C

/* `allowed` is a set such as DT_HALF. */
attnd_status_t check_dtype(const char *name, attnd_dtype_t dtype, uint32_t allowed);
attnd_status_t check_range(const char *name, int64_t value, int64_t least, int64_t most);
attnd_status_t check_multiple(const char *name, int64_t value, int64_t factor); /* and positive */
attnd_status_t check_page_size(int64_t page_size);
attnd_status_t check_head_dim(const char *name, int64_t dim);

/* Finite and positive, after a 0 has become `fallback`. */
attnd_status_t check_scale(const char *name, float *scale, float fallback);

/* The same, within bounds that leave the kernels' products and quotients finite. */
#define SM_SCALE_MIN 1e-18f
#define SM_SCALE_MAX 1e18f
attnd_status_t check_sm_scale(float *scale, float fallback);

/* A pool's type: that of the rows (the default) or FP8_E4M3. Only FP8 takes a scale other than 1.
 */
attnd_status_t check_kv_dtype(attnd_dtype_t *kv_dtype, attnd_dtype_t dtype);
attnd_status_t check_kv_scale(const char *name, float *scale, attnd_dtype_t kv_dtype);

/* [count + 1] values that start at 0 and never fall. */
attnd_status_t check_indptr(const char *name, const int32_t *indptr, int32_t count);

/* `has_host_lengths` must be false if there are bounds. */
attnd_status_t check_bounds(attnd_bounds_t bounds, int32_t batch_size, bool has_host_lengths);

/* Checks the batch, and moves its arrays into the plan. */
attnd_status_t check_paged_batch(attnd_plan_t *plan, attnd_paged_batch_t *batch,
                                 attnd_bounds_t bounds);

/* A run gives lengths if, and only if, its problem has bounds. */
attnd_status_t check_device_lengths(const attnd_lengths_t *lengths, attnd_bounds_t bounds,
                                    int32_t batch_size, bool paged);

/* A batch that may have any KV needs pages and their indices. */
attnd_status_t check_kv_indices(const attnd_paged_batch_t *batch, attnd_bounds_t bounds,
                                const int32_t *kv_indices, int64_t num_pages);

/* Aligned, and not NULL unless the tensor is `empty` or optional. */
attnd_status_t check_pointer(const char *name, const void *data, size_t alignment, bool empty);

/* Fill in packed strides, then check the pointer and strides for 16-byte alignment, or 8 where
 * a head's own size is no multiple of 16. */
attnd_status_t check_rows(const char *name, attnd_rows_t *rows, attnd_dtype_t dtype,
                          int64_t num_tokens, int64_t num_heads, int64_t dim);
attnd_status_t check_pool(const char *name, attnd_pool_t *pool, attnd_dtype_t dtype,
                          int64_t num_pages, int64_t page_size, int64_t num_heads, int64_t dim);

END_C
