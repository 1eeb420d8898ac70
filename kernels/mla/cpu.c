/* MLA on the CPU: attention with one KV head, whose values are its keys less the rotary part. */
#include "kernels/mla/mla.h"
#include "kernels/simd/attention.h"

static attnd_status_t plan_mla(attnd_plan_t *plan) {
    const attnd_mla_problem_t *mla = &plan->problem.mla;
    cpu_attention_problem_t problem = {
        .attention = {.dtype = mla->dtype,
                      .num_q_heads = mla->num_heads,
                      .num_kv_heads = 1,
                      .head_dim = mla->latent_dim,
                      .head_dim_v = mla->latent_dim,
                      .sm_scale = mla->sm_scale,
                      .causal = mla->causal},
        .kv_dtype = mla->kv_dtype,
        .rope_dim = mla_rope_dim(mla),
        .values_are_keys = true,
        .batch = mla->batch,
        .bounds = mla->bounds,
    };
    return cpu_attention_plan(plan, &problem);
}

static attnd_status_t run_mla(const attnd_plan_t *plan, const void *tensors,
                              const attnd_launch_t *launch) {
    const attnd_mla_tensors_t *t = tensors;
    cpu_attention_tensors_t views = {.q = t->q_nope,
                                     .q_rope = t->q_pe,
                                     .k = t->ckv,
                                     .k_rope = t->kpe,
                                     .kv_indices = t->kv_indices,
                                     .k_scale = t->k_scale,
                                     .sinks = t->sinks,
                                     .o = t->o,
                                     .lse = t->lse,
                                     .lengths = t->lengths};
    cpu_attention_run(plan, &views, launch);
    return ATTND_OK;
}

const kernel_t mla_cpu = {
    .name = "cpu_mla", .family = FAMILY_CPU, .plan = plan_mla, .run = run_mla};
