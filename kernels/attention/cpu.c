/* Prefill and paged attention on the CPU: two views of one core. */
#include "kernels/attention/cpu.h"

#include "kernels/simd/attention.h"

static attnd_status_t plan_prefill(attnd_plan_t *plan) {
    const attnd_prefill_problem_t *prefill = &plan->problem.prefill;
    cpu_attention_problem_t problem = {
        .attention = prefill->attention,
        .kv_dtype = prefill->attention.dtype,
        .batch = {.batch_size = prefill->batch_size,
                  .qo_indptr = prefill->qo_indptr,
                  .kv_starts = prefill->kv_indptr},
        .bounds = prefill->bounds,
    };
    return cpu_attention_plan(plan, &problem);
}

static attnd_status_t run_prefill(const attnd_plan_t *plan, const void *tensors,
                                  const attnd_launch_t *launch) {
    const attnd_prefill_tensors_t *t = tensors;
    cpu_attention_tensors_t views = {.q = t->q,
                                     .k = unpaged_pool(t->k),
                                     .v = unpaged_pool(t->v),
                                     .k_scale = 1,
                                     .v_scale = 1,
                                     .sinks = t->sinks,
                                     .o = t->o,
                                     .lse = t->lse,
                                     .lengths = t->lengths,
                                     .kv_first = t->kv_first,
                                     .kv_last = t->kv_last};
    cpu_attention_run(plan, &views, launch);
    return ATTND_OK;
}

static attnd_status_t plan_paged(attnd_plan_t *plan) {
    const attnd_paged_attention_problem_t *paged = &plan->problem.paged;
    cpu_attention_problem_t problem = {.attention = paged->attention,
                                       .kv_dtype = paged->kv_dtype,
                                       .batch = paged->batch,
                                       .bounds = paged->bounds};
    return cpu_attention_plan(plan, &problem);
}

static attnd_status_t run_paged(const attnd_plan_t *plan, const void *tensors,
                                const attnd_launch_t *launch) {
    const attnd_paged_attention_tensors_t *t = tensors;
    cpu_attention_tensors_t views = {.q = t->q,
                                     .k = t->k,
                                     .v = t->v,
                                     .kv_indices = t->kv_indices,
                                     .k_scale = t->k_scale,
                                     .v_scale = t->v_scale,
                                     .sinks = t->sinks,
                                     .o = t->o,
                                     .lse = t->lse,
                                     .lengths = t->lengths,
                                     .kv_first = t->kv_first,
                                     .kv_last = t->kv_last};
    cpu_attention_run(plan, &views, launch);
    return ATTND_OK;
}

const kernel_t prefill_cpu = {
    .name = "cpu_prefill", .family = FAMILY_CPU, .plan = plan_prefill, .run = run_prefill};
const kernel_t paged_attention_cpu = {
    .name = "cpu_paged_attention", .family = FAMILY_CPU, .plan = plan_paged, .run = run_paged};
