/* Paged attention's public functions: checks, defaults and the choice of kernel. */
#include "kernels/attention/cpu.h"
#include "kernels/attention/gpu.h"
#include "kernels/common/check.h"

#include <string.h>

#if ATTND_HAVE_CUDA

static attnd_status_t plan_gpu(attnd_plan_t *plan) {
    const attnd_paged_attention_problem_t *p = &plan->problem.paged;
    gpu_problem_t problem = {
        .attention = p->attention,
        .kv_dtype = p->kv_dtype,
        .page_size = p->batch.page_size,
        .batch_size = p->batch.batch_size,
        .lengths = lengths_of_batch(&p->batch),
        .bounds = p->bounds,
        /* With ranges, rows see different parts of a prefix. */
        .prefixes = p->kv_ranges ? NULL : p->shared_prefix,
        .finds_prefixes = !p->kv_ranges && p->find_shared_prefix,
    };
    return gpu_attention_plan(plan, &problem);
}

static attnd_status_t run_gpu(const attnd_plan_t *plan, const void *tensors,
                              const attnd_launch_t *launch) {
    const attnd_paged_attention_tensors_t *t = tensors;
    tile_tensors_t tiled = {
        .q = t->q,
        .o = t->o,
        .k = t->k,
        .v = t->v,
        .kv_indices = t->kv_indices,
        .k_scale = t->k_scale,
        .v_scale = t->v_scale,
        .kv_first = t->kv_first,
        .kv_last = t->kv_last,
        .sinks = t->sinks,
        .lse = t->lse,
    };
    return gpu_attention_run(plan, &tiled, &t->lengths, launch);
}

static const kernel_t paged_attention_gpu = {
    .family = FAMILY_PORTABLE, .plan = plan_gpu, .run = run_gpu};

#endif

static const kernel_t *const kernels[] = {
#if ATTND_HAVE_CUDA
    &paged_attention_gpu,
#endif
    &paged_attention_cpu,
};

/* ---- The public functions ---- */

static int64_t num_tokens(const attnd_paged_attention_problem_t *problem) {
    return lengths_num_rows(problem->bounds, problem->batch.qo_indptr, problem->batch.batch_size);
}

/* Checks the groups, and moves them into the plan. */
static attnd_status_t check_shared_prefix(attnd_plan_t *plan, attnd_paged_attention_problem_t *p) {
    const attnd_shared_prefix_t *prefix = p->shared_prefix;
    int32_t count = p->batch.batch_size;
    if (lengths_on_device(p->bounds) && prefix)
        return INVALID("shared_prefix needs lengths in host memory; use find_shared_prefix");
    if (!lengths_on_device(p->bounds) && p->find_shared_prefix)
        return INVALID("find_shared_prefix needs bounds; name the groups in shared_prefix");
    if (!prefix)
        return ATTND_OK;
    int32_t *first = plan_scratch(plan, 0, (size_t)count * sizeof *first); /* of each group */
    if (!first)
        return ATTND_OUT_OF_MEMORY;
    memset(first, -1, (size_t)count * sizeof *first);
    for (int32_t b = 0; b < count; b++) {
        int32_t group = prefix[b].group, length = prefix[b].length;
        if (group < 0)
            continue;
        if (group >= count)
            return INVALID("shared_prefix[%d].group is %d; use less than batch_size, which is %d",
                           b, group, count);
        if (length < 0 || length > p->batch.kv_lens[b])
            return INVALID("shared_prefix[%d].length is %d; use 0 to its kv_len, which is %d", b,
                           length, p->batch.kv_lens[b]);
        if (first[group] < 0)
            first[group] = b;
        if (length != prefix[first[group]].length)
            return INVALID("shared_prefix[%d].length is %d, but sequence %d of its group has %d", b,
                           length, first[group], prefix[first[group]].length);
    }
    const int32_t *pairs = &prefix->group;
    TRY(plan_keep(plan, &pairs, 2 * (int64_t)count));
    p->shared_prefix = (const attnd_shared_prefix_t *)pairs;
    return ATTND_OK;
}

attnd_status_t attnd_paged_attention_plan_sized(attnd_plan_t *plan,
                                                const attnd_paged_attention_problem_t *problem,
                                                size_t size) {
    TRY(plan_begin(plan, "paged_attention", problem));
    attnd_paged_attention_problem_t *kept = &plan->problem.paged;
    TRY(READ_STRUCT(kept, problem, size));
    TRY(check_attention(&kept->attention));
    TRY(check_kv_dtype(&kept->kv_dtype, kept->attention.dtype));
    TRY(check_paged_batch(plan, &kept->batch, kept->bounds));
    TRY(check_shared_prefix(plan, kept));
    TRY(check_range("query tokens x num_q_heads", num_tokens(kept) * kept->attention.num_q_heads, 0,
                    INT32_MAX));
    return plan_choose(plan, kernels, COUNT_OF(kernels));
}

static attnd_status_t check_tensors(const attnd_paged_attention_problem_t *problem,
                                    attnd_paged_attention_tensors_t *t) {
    const attnd_attention_t *a = &problem->attention;
    attnd_dtype_t kv_dtype = problem->kv_dtype;
    int64_t tokens = num_tokens(problem), page_size = problem->batch.page_size;
    TRY(check_rows("q", &t->q, a->dtype, tokens, a->num_q_heads, a->head_dim));
    TRY(check_rows("o", &t->o, a->dtype, tokens, a->num_q_heads, a->head_dim_v));
    TRY(check_pool("k", &t->k, kv_dtype, t->num_pages, page_size, a->num_kv_heads, a->head_dim));
    TRY(check_pool("v", &t->v, kv_dtype, t->num_pages, page_size, a->num_kv_heads, a->head_dim_v));
    TRY(check_kv_scale("k_scale", &t->k_scale, kv_dtype));
    TRY(check_kv_scale("v_scale", &t->v_scale, kv_dtype));
    TRY(check_pointer("sinks", t->sinks, sizeof *t->sinks, true));
    TRY(check_pointer("lse", t->lse, sizeof *t->lse, true));
    TRY(check_kv_ranges(problem->kv_ranges, t->kv_first, t->kv_last));
    TRY(check_device_lengths(&t->lengths, problem->bounds, problem->batch.batch_size, true));
    return check_kv_indices(&problem->batch, problem->bounds, t->kv_indices, t->num_pages);
}

attnd_status_t attnd_paged_attention_run_sized(const attnd_plan_t *plan,
                                               const attnd_paged_attention_tensors_t *tensors,
                                               size_t size, const attnd_launch_t *launch,
                                               size_t launch_size) {
    attnd_paged_attention_tensors_t checked;
    attnd_launch_t where;
    TRY(READ_STRUCT(&checked, tensors, size));
    TRY(plan_read_launch(plan, "paged_attention", &where, launch, launch_size));
    TRY(check_tensors(&plan->problem.paged, &checked));
    return plan->kernel->run(plan, &checked, &where);
}
