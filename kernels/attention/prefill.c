/* Ragged prefill's public functions: checks, defaults and the choice of kernel. */
#include "kernels/attention/cpu.h"
#include "kernels/attention/gpu.h"
#include "kernels/common/check.h"

#if ATTND_HAVE_CUDA

static attnd_status_t plan_gpu(attnd_plan_t *plan) {
    const attnd_prefill_problem_t *p = &plan->problem.prefill;
    gpu_problem_t problem = {
        .attention = p->attention,
        .kv_dtype = p->attention.dtype,
        .batch_size = p->batch_size,
        .lengths = {.qo_indptr = p->qo_indptr, .kv_starts = p->kv_indptr},
        .bounds = p->bounds,
    };
    return gpu_attention_plan(plan, &problem);
}

static attnd_pool_t as_one_page(attnd_rows_t rows) {
    return (attnd_pool_t){rows.data, rows.token_stride, rows.token_stride, rows.head_stride};
}

static attnd_status_t run_gpu(const attnd_plan_t *plan, const void *tensors,
                              const attnd_launch_t *launch) {
    const attnd_prefill_tensors_t *dense = tensors;
    tile_tensors_t tiled = {
        .q = dense->q,
        .o = dense->o,
        .k = as_one_page(dense->k),
        .v = as_one_page(dense->v),
        .k_scale = 1,
        .v_scale = 1,
        .kv_first = dense->kv_first,
        .kv_last = dense->kv_last,
        .sinks = dense->sinks,
        .lse = dense->lse,
    };
    return gpu_attention_run(plan, &tiled, &dense->lengths, launch);
}

static const kernel_t prefill_gpu = {.family = FAMILY_PORTABLE, .plan = plan_gpu, .run = run_gpu};

#endif

static const kernel_t *const kernels[] = {
#if ATTND_HAVE_CUDA
    &prefill_gpu,
#endif
    &prefill_cpu,
};

/* ---- The public functions ---- */

static attnd_status_t keep_lengths(attnd_plan_t *plan, attnd_prefill_problem_t *problem) {
    int32_t count = problem->batch_size;
    TRY(check_indptr("qo_indptr", problem->qo_indptr, count));
    TRY(check_indptr("kv_indptr", problem->kv_indptr, count));
    for (int32_t b = 0; b < count; b++) {
        int32_t kv_len = problem->kv_indptr[b + 1] - problem->kv_indptr[b];
        if (kv_len > ATTENTION_MAX_KEYS)
            return INVALID("kv_indptr gives sequence %d %d keys; use at most %d", b, kv_len,
                           ATTENTION_MAX_KEYS);
    }
    TRY(plan_keep(plan, &problem->qo_indptr, (int64_t)count + 1));
    return plan_keep(plan, &problem->kv_indptr, (int64_t)count + 1);
}

static int64_t num_tokens(const attnd_prefill_problem_t *problem) {
    return lengths_num_rows(problem->bounds, problem->qo_indptr, problem->batch_size);
}

attnd_status_t attnd_prefill_plan_sized(attnd_plan_t *plan, const attnd_prefill_problem_t *problem,
                                        size_t size) {
    TRY(plan_begin(plan, "prefill", problem));
    attnd_prefill_problem_t *kept = &plan->problem.prefill;
    TRY(READ_STRUCT(kept, problem, size));
    TRY(check_attention(&kept->attention));
    TRY(check_bounds(kept->bounds, kept->batch_size, kept->qo_indptr || kept->kv_indptr));
    if (!lengths_on_device(kept->bounds))
        TRY(keep_lengths(plan, kept));
    TRY(check_range("query tokens x num_q_heads", num_tokens(kept) * kept->attention.num_q_heads, 0,
                    INT32_MAX));
    return plan_choose(plan, kernels, COUNT_OF(kernels));
}

static attnd_status_t check_tensors(const attnd_prefill_problem_t *problem,
                                    attnd_prefill_tensors_t *t) {
    const attnd_attention_t *a = &problem->attention;
    int64_t queries = num_tokens(problem);
    int64_t keys =
        problem->kv_indptr ? problem->kv_indptr[problem->batch_size] : problem->bounds.max_kv_len;
    TRY(check_rows("q", &t->q, a->dtype, queries, a->num_q_heads, a->head_dim));
    TRY(check_rows("k", &t->k, a->dtype, keys, a->num_kv_heads, a->head_dim));
    TRY(check_rows("v", &t->v, a->dtype, keys, a->num_kv_heads, a->head_dim_v));
    TRY(check_rows("o", &t->o, a->dtype, queries, a->num_q_heads, a->head_dim_v));
    TRY(check_kv_ranges(problem->kv_ranges, t->kv_first, t->kv_last));
    TRY(check_device_lengths(&t->lengths, problem->bounds, problem->batch_size, false));
    TRY(check_pointer("sinks", t->sinks, sizeof *t->sinks, true));
    return check_pointer("lse", t->lse, sizeof *t->lse, true);
}

attnd_status_t attnd_prefill_run_sized(const attnd_plan_t *plan,
                                       const attnd_prefill_tensors_t *tensors, size_t size,
                                       const attnd_launch_t *launch, size_t launch_size) {
    attnd_prefill_tensors_t checked;
    attnd_launch_t where;
    TRY(READ_STRUCT(&checked, tensors, size));
    TRY(plan_read_launch(plan, "prefill", &where, launch, launch_size));
    TRY(check_tensors(&plan->problem.prefill, &checked));
    return plan->kernel->run(plan, &checked, &where);
}
