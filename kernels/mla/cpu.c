/* MLA on the CPU: attention with one KV head, whose values are its keys less the rotary part. */
#include "kernels/mla/mla.h"
#include "kernels/simd/attention.h"
#include "kernels/simd/simd.h"

#include <math.h>
#include <string.h>

attnd_status_t mla_cpu_plan(attnd_plan_t *plan, const attnd_mla_problem_t *mla) {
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

static attnd_status_t plan_mla(attnd_plan_t *plan) {
    return mla_cpu_plan(plan, &plan->problem.mla);
}

static void read_row(const attnd_mla_problem_t *p, const uint8_t *ckv, const uint8_t *kpe,
                     float k_scale, float *to) {
    const simd_t *simd = simd_best();
    if (p->row_bytes == MLA_SCALED_ROW) {
        float scales[ATTND_MLA_LATENT_DIM / MLA_SCALED_COLUMNS];
        memcpy(scales, kpe, sizeof scales);
        for (int at = 0; at < ATTND_MLA_LATENT_DIM; at += MLA_SCALED_COLUMNS)
            simd->widen(to + at, ATTND_FP8_E4M3, ckv + at, scales[at / MLA_SCALED_COLUMNS],
                        MLA_SCALED_COLUMNS);
        uint16_t rounded[ATTND_MLA_LATENT_DIM];
        simd->narrow(rounded, ATTND_BF16, to, 1, ATTND_MLA_LATENT_DIM);
        simd->widen(to, ATTND_BF16, rounded, 1, ATTND_MLA_LATENT_DIM);
        simd->widen(to + ATTND_MLA_LATENT_DIM, ATTND_BF16, kpe + MLA_SCALED_ROPE_AT, 1,
                    ATTND_MLA_ROPE_DIM);
    } else if (p->row_bytes == MLA_MIXED_ROW) {
        for (int at = 0; at < MLA_MIXED_FP8_COLUMNS; at += MLA_MIXED_COLUMNS)
            simd->widen(to + at, ATTND_FP8_E4M3, ckv + at,
                        ldexpf(1, kpe[at / MLA_MIXED_COLUMNS] - 127), MLA_MIXED_COLUMNS);
        simd->widen(to + MLA_MIXED_FP8_COLUMNS, ATTND_BF16, ckv + MLA_MIXED_FP8_COLUMNS, 1,
                    MLA_MIXED_COLUMNS);
    } else {
        simd->widen(to, p->kv_dtype, ckv, k_scale, p->latent_dim);
        if (!p->no_rope)
            simd->widen(to + p->latent_dim, p->kv_dtype, kpe, k_scale, ATTND_MLA_ROPE_DIM);
    }
}

static const uint8_t *row_in(const attnd_pool_t *pool, attnd_dtype_t dtype, int64_t page,
                             int64_t place) {
    size_t offset = (size_t)(page * pool->page_stride + place * pool->token_stride);
    return (const uint8_t *)pool->data + offset * dtype_size(dtype);
}

/* For index lists and an engine's rows. */
static void read_key(const attnd_plan_t *plan, const void *tensors, int32_t kv_start, int32_t key,
                     float *to) {
    const attnd_mla_problem_t *p = &plan->problem.mla;
    const attnd_mla_tensors_t *t = tensors;
    int32_t index = t->kv_indices[(int64_t)kv_start + (p->topk ? key : key / p->batch.page_size)];
    bool extra = p->topk && index & MLA_EXTRA_SLOT;
    int32_t size = extra ? p->extra_page_size : p->batch.page_size, slot = index & ~MLA_EXTRA_SLOT;
    int32_t page = p->topk ? slot / size : index, place = (p->topk ? slot : key) % size;
    const uint8_t *ckv = row_in(extra ? &t->extra_ckv : &t->ckv, p->kv_dtype, page, place);
    const uint8_t *kpe = row_in(extra ? &t->extra_kpe : &t->kpe, p->kv_dtype, page, place);
    read_row(p, ckv, kpe, t->k_scale, to);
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
                                     .max_scores = t->max_scores,
                                     .lengths = t->lengths,
                                     .context = t};
    if (plan->problem.mla.topk || plan->problem.mla.row_bytes)
        views.read_key = read_key;
    cpu_attention_run(plan, &views, launch);
    return ATTND_OK;
}

const kernel_t mla_cpu = {
    .name = "cpu_mla", .family = FAMILY_CPU, .plan = plan_mla, .run = run_mla};
