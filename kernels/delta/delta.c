/* The gated delta rule's public functions: checks and the choice of kernel. */
#include "kernels/delta/delta.h"

#include "kernels/common/check.h"

#include <inttypes.h>
#include <math.h>

typedef attnd_gated_delta_problem_t problem_t;
typedef attnd_gated_delta_tensors_t tensors_t;

static const kernel_t *const kernels[] = {
#if ATTND_HAVE_SM90
    &gated_delta_sm90,
#endif
#if ATTND_HAVE_CUDA
    &gated_delta_portable,
#endif
    &gated_delta_cpu,
};

/* ---- Problems ---- */

static attnd_status_t check_dim(const char *name, int64_t dim) {
    TRY(check_multiple(name, dim, 16));
    return check_range(name, dim, 16, ATTND_DELTA_MAX_HEAD_DIM);
}

attnd_status_t delta_check_heads(int64_t num_k_heads, int64_t num_v_heads, int64_t head_dim_k,
                                 int64_t head_dim_v) {
    TRY(check_range("num_v_heads", num_v_heads, 1, ATTND_DELTA_MAX_HEADS));
    if (num_k_heads < 1 || num_v_heads % num_k_heads)
        return INVALID("num_k_heads is %" PRId64 "; use a divisor of the %" PRId64 " value heads",
                       num_k_heads, num_v_heads);
    TRY(check_dim("head_dim_k", head_dim_k));
    return check_dim("head_dim_v", head_dim_v);
}

static attnd_status_t check_slot_batch(attnd_plan_t *plan, problem_t *p) {
    attnd_paged_batch_t *batch = &p->batch;
    batch->kv_starts = batch->kv_lens = NULL;
    TRY(check_bounds(p->bounds, batch->batch_size, batch->qo_indptr));
    if (lengths_on_device(p->bounds))
        return ATTND_OK;
    TRY(check_indptr("qo_indptr", batch->qo_indptr, batch->batch_size));
    return plan_keep(plan, &batch->qo_indptr, (int64_t)batch->batch_size + 1);
}

static attnd_status_t check_page_batch(attnd_plan_t *plan, problem_t *p) {
    const attnd_paged_batch_t *batch = &p->batch;
    if (batch->page_size != ATTND_DELTA_PAGE_SIZE)
        return INVALID("page_size is %d; use %d, or 0 for slots", batch->page_size,
                       ATTND_DELTA_PAGE_SIZE);
    TRY(check_paged_batch(plan, &p->batch, p->bounds));
    for (int32_t b = 0; batch->kv_lens && b < batch->batch_size; b++) {
        int32_t rows = batch->qo_indptr[b + 1] - batch->qo_indptr[b];
        if (batch->kv_lens[b] < rows)
            return INVALID("kv_lens[%d] is %d; it must count that sequence's %d new tokens too", b,
                           batch->kv_lens[b], rows);
    }
    return ATTND_OK;
}

attnd_status_t attnd_gated_delta_plan_sized(attnd_plan_t *plan, const problem_t *problem,
                                            size_t size) {
    TRY(plan_begin(plan, "gated_delta", problem));
    problem_t *kept = &plan->problem.delta;
    TRY(READ_STRUCT(kept, problem, size));
    kept->head_dim_v = kept->head_dim_v ? kept->head_dim_v : kept->head_dim_k;
    TRY(check_dtype("dtype", kept->dtype, DT_HALF));
    TRY(delta_check_heads(kept->num_k_heads, kept->num_v_heads, kept->head_dim_k,
                          kept->head_dim_v));
    if (!(kept->decay_lower_bound <= 0) || isinf(kept->decay_lower_bound))
        return INVALID("decay_lower_bound is %g; use a negative, finite number, or 0 for none",
                       kept->decay_lower_bound);
    TRY(kept->batch.page_size ? check_page_batch(plan, kept) : check_slot_batch(plan, kept));
    return plan_choose(plan, kernels, COUNT_OF(kernels));
}

/* ---- Tensors ---- */

/* Fills in the packed stride, which is also the least. */
static attnd_status_t check_strided(const char *name, attnd_strided_t *tensor, attnd_dtype_t dtype,
                                    int64_t packed, size_t alignment, bool may_be_null) {
    int64_t unit = (int64_t)(alignment / dtype_size(dtype));
    tensor->stride = tensor->stride ? tensor->stride : packed;
    if (tensor->stride < packed || tensor->stride % unit || tensor->stride > INT32_MAX)
        return INVALID("%s.stride is %" PRId64 "; use a multiple of %" PRId64 " from %" PRId64
                       " to %d",
                       name, tensor->stride, unit, packed, INT32_MAX);
    return check_pointer(name, tensor->data, alignment, may_be_null);
}

static attnd_status_t check_inputs(const problem_t *p, tensors_t *t) {
    int64_t rows = lengths_num_rows(p->bounds, p->batch.qo_indptr, p->batch.batch_size);
    int64_t heads = p->num_v_heads;
    size_t element = dtype_size(p->dtype);
    TRY(check_strided("mixed_qkv", &t->mixed_qkv, p->dtype, delta_channels(p), 16, rows == 0));
    TRY(check_strided("a", &t->a, p->dtype, heads * delta_decays(p), element, rows == 0));
    TRY(check_strided("b", &t->b, p->dtype, heads, element, rows == 0));
    TRY(check_pointer("conv_weight", t->conv_weight, 16, false));
    TRY(check_pointer("a_log", t->a_log, sizeof(float), false));
    TRY(check_pointer("dt_bias", t->dt_bias, sizeof(float), false));
    return check_rows("o", &t->o, p->dtype, rows, heads, p->head_dim_v);
}

static attnd_status_t check_slots(const problem_t *p, attnd_delta_slots_t *slots) {
    TRY(check_strided("state", &slots->state, ATTND_FP32, delta_state_size(p), 16, true));
    TRY(check_strided("conv_state", &slots->conv_state, p->dtype,
                      DELTA_CONV_ROWS * delta_channels(p), 16, true));
    TRY(check_pointer("indices", slots->indices, sizeof *slots->indices, true));
    if (!slots->state.data && !slots->conv_state.data)
        return ATTND_OK;
    return check_range("num_slots", slots->num_slots, slots->indices ? 1 : p->batch.batch_size,
                       INT32_MAX);
}

static attnd_status_t check_slot_tensors(const problem_t *p, tensors_t *t) {
    if (t->pages.state.data || t->kv_indices)
        return INVALID("pages are given, but the plan is for slots; plan with a page_size");
    if (check_slots(p, &t->initial) != ATTND_OK)
        return INVALID("initial.%s", attnd_last_error());
    if (check_slots(p, &t->final) != ATTND_OK)
        return INVALID("final.%s", attnd_last_error());
    if (lengths_on_device(p->bounds))
        return check_pointer("lengths.qo_indptr", t->lengths.qo_indptr, sizeof(int32_t), false);
    return check_device_lengths(&t->lengths, p->bounds, p->batch.batch_size, false);
}

static attnd_status_t check_pages(const problem_t *p, attnd_delta_pages_t *pages) {
    int64_t rows = ATTND_DELTA_PAGE_SIZE, channels = delta_channels(p);
    int64_t keys = (int64_t)p->num_k_heads * p->head_dim_k, heads = p->num_v_heads;
    bool empty = pages->num_pages == 0;
    TRY(check_range("num_pages", pages->num_pages, 0, INT32_MAX));
    TRY(check_strided("state", &pages->state, ATTND_FP32, delta_state_size(p), 16, empty));
    TRY(check_strided("conv_state", &pages->conv_state, p->dtype, DELTA_CONV_ROWS * channels, 16,
                      empty));
    TRY(check_strided("log_qkv", &pages->log_qkv, p->dtype, rows * channels, 16, empty));
    TRY(check_strided("log_k", &pages->log_k, ATTND_FP32, rows * keys, 16, empty));
    TRY(check_strided("log_u", &pages->log_u, ATTND_FP32, rows * heads * p->head_dim_v, 16, empty));
    return check_strided("log_g", &pages->log_g, ATTND_FP32, rows * heads * delta_decays(p), 16,
                         empty);
}

static attnd_status_t check_page_tensors(const problem_t *p, tensors_t *t) {
    if (t->initial.state.data || t->initial.conv_state.data || t->final.state.data ||
        t->final.conv_state.data)
        return INVALID("slots are given, but the plan is for pages; plan with a page_size of 0");
    if (check_pages(p, &t->pages) != ATTND_OK)
        return INVALID("pages.%s", attnd_last_error());
    TRY(check_kv_indices(&p->batch, p->bounds, t->kv_indices, t->pages.num_pages));
    return check_device_lengths(&t->lengths, p->bounds, p->batch.batch_size, true);
}

attnd_status_t attnd_gated_delta_run_sized(const attnd_plan_t *plan, const tensors_t *tensors,
                                           size_t size, const attnd_launch_t *launch,
                                           size_t launch_size) {
    tensors_t checked;
    attnd_launch_t where;
    TRY(READ_STRUCT(&checked, tensors, size));
    TRY(plan_read_launch(plan, "gated_delta", &where, launch, launch_size));
    const problem_t *p = &plan->problem.delta;
    if (p->batch.batch_size == 0)
        return ATTND_OK;
    TRY(check_inputs(p, &checked));
    TRY(p->batch.page_size ? check_page_tensors(p, &checked) : check_slot_tensors(p, &checked));
    if (!lengths_on_device(p->bounds))
        checked.lengths = lengths_of_batch(&p->batch);
    return plan->kernel->run(plan, &checked, &where);
}
