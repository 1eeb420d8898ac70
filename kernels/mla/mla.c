/* MLA's public functions: checks, defaults and the choice of kernel. */
#include "kernels/mla/mla.h"

#include "kernels/common/check.h"

static const kernel_t *const kernels[] = {
#if ATTND_HAVE_SM90
    &mla_few_heads,
#endif
#if ATTND_HAVE_CUDA
    &mla_few_rows,
#endif
#if ATTND_HAVE_SM90
    &mla_few_tokens, &mla_sm90,
#endif
#if ATTND_HAVE_CUDA
    &mla_portable,
#endif
    &mla_cpu_lists,  &mla_cpu,
};

static attnd_status_t check_row_bytes(attnd_mla_problem_t *p) {
    if (p->row_bytes == 0)
        return check_kv_dtype(&p->kv_dtype, p->dtype);
    if (p->row_bytes != MLA_SCALED_ROW && p->row_bytes != MLA_MIXED_ROW)
        return INVALID("row_bytes is %d; use 656, 584 or 0", p->row_bytes);
    bool no_rope = p->row_bytes == MLA_MIXED_ROW;
    if (p->dtype != ATTND_BF16 || p->latent_dim != ATTND_MLA_LATENT_DIM || p->no_rope != no_rope)
        return INVALID(
            "rows of %d bytes need BF16 queries with a latent_dim of 512 and %s rotary part",
            p->row_bytes, no_rope ? "no" : "a");
    p->kv_dtype = p->kv_dtype ? p->kv_dtype : ATTND_FP8_E4M3;
    return check_dtype("kv_dtype", p->kv_dtype, DT(FP8_E4M3));
}

static attnd_status_t check_topk(const attnd_mla_problem_t *p) {
    TRY(check_range("topk", p->topk, 0, ATTND_MLA_MAX_TOPK));
    TRY(check_range("extra_topk", p->extra_topk, 0, ATTND_MLA_MAX_TOPK));
    if (p->extra_topk && !p->topk)
        return INVALID("extra_topk is %d, but topk is 0; a second list needs a first",
                       p->extra_topk);
    if (p->extra_page_size && !p->extra_topk)
        return INVALID("extra_page_size is %d, but extra_topk is 0; a second pool needs its list",
                       p->extra_page_size);
    return check_range("extra_page_size", p->extra_page_size, p->extra_topk > 0,
                       ATTND_MAX_PAGE_SIZE);
}

attnd_status_t attnd_mla_plan_sized(attnd_plan_t *plan, const attnd_mla_problem_t *problem,
                                    size_t size) {
    TRY(plan_begin(plan, "mla", problem));
    attnd_mla_problem_t *kept = &plan->problem.mla;
    TRY(READ_STRUCT(kept, problem, size));
    TRY(check_dtype("dtype", kept->dtype, DT_HALF));
    TRY(check_range("num_heads", kept->num_heads, 1, ATTND_MLA_MAX_HEADS));
    TRY(check_sm_scale(&kept->sm_scale, 0));
    if (kept->latent_dim == 0)
        kept->latent_dim = ATTND_MLA_LATENT_DIM;
    if (kept->latent_dim != 256 && kept->latent_dim != 512)
        return INVALID("latent_dim is %d; use 256 or 512", kept->latent_dim);
    TRY(check_row_bytes(kept));
    TRY(check_topk(kept));
    TRY(check_paged_batch(plan, &kept->batch, kept->bounds));
    TRY(check_range("query tokens x num_heads", mla_num_tokens(kept) * kept->num_heads, 0,
                    INT32_MAX));
    return plan_choose(plan, kernels, COUNT_OF(kernels));
}

/* `names` are those of the two pools. */
static attnd_status_t check_pools(const attnd_mla_problem_t *problem, const char *const names[2],
                                  attnd_pool_t *ckv, attnd_pool_t *kpe, int64_t num_pages,
                                  int64_t page_size) {
    attnd_dtype_t dtype = problem->kv_dtype;
    if (problem->topk && num_pages > INT32_MAX / page_size)
        return INVALID("%s has more than %d slots, which no index list can name", names[0],
                       INT32_MAX);
    if (problem->row_bytes == 0) {
        TRY(check_pool(names[0], ckv, dtype, num_pages, page_size, 1, problem->latent_dim));
        if (!problem->no_rope)
            return check_pool(names[1], kpe, dtype, num_pages, page_size, 1, ATTND_MLA_ROPE_DIM);
        *kpe = *ckv; /* which is not read, but has an address for every row */
        return ATTND_OK;
    }
    bool mixed = problem->row_bytes == MLA_MIXED_ROW;
    if (mixed && ckv->token_stride != 0 && ckv->token_stride != MLA_MIXED_VALUE_BYTES)
        return INVALID("%s.token_stride must be 0 or 576 with rows of 584 bytes", names[0]);
    if (mixed && ckv->page_stride == 0)
        ckv->page_stride = page_size * MLA_MIXED_ROW;
    TRY(check_pool(names[0], ckv, dtype, num_pages, page_size, 1,
                   mixed ? MLA_MIXED_VALUE_BYTES : MLA_SCALED_ROW));
    int64_t scales_at = mixed ? page_size * MLA_MIXED_VALUE_BYTES : ATTND_MLA_LATENT_DIM;
    *kpe = *ckv;
    kpe->data = ckv->data ? (char *)ckv->data + scales_at : NULL;
    kpe->token_stride = mixed ? MLA_MIXED_ROW - MLA_MIXED_VALUE_BYTES : ckv->token_stride;
    return ATTND_OK;
}

static attnd_status_t check_list(const char *name, const int32_t *list, const char *size_name,
                                 int32_t size, int64_t tokens) {
    if (list && !size)
        return INVALID("%s is given, but the plan's %s is 0", name, size_name);
    return check_pointer(name, list, sizeof *list, size * tokens == 0);
}

static attnd_status_t check_tensors(const attnd_mla_problem_t *problem, attnd_mla_tensors_t *t) {
    attnd_dtype_t dtype = problem->dtype, kv_dtype = problem->kv_dtype;
    int64_t tokens = mla_num_tokens(problem), heads = problem->num_heads;
    int64_t page_size = problem->batch.page_size, latent = problem->latent_dim;
    TRY(check_rows("q_nope", &t->q_nope, dtype, tokens, heads, latent));
    TRY(check_rows("o", &t->o, dtype, tokens, heads, latent));
    if (!problem->no_rope)
        TRY(check_rows("q_pe", &t->q_pe, dtype, tokens, heads, ATTND_MLA_ROPE_DIM));
    TRY(check_pools(problem, (const char *[]){"ckv", "kpe"}, &t->ckv, &t->kpe, t->num_pages,
                    page_size));
    TRY(check_list("topk_indices", t->topk_indices, "topk", problem->topk, tokens));
    TRY(check_list("extra_indices", t->extra_indices, "extra_topk", problem->extra_topk, tokens));
    if (t->max_scores && !problem->topk)
        return INVALID("max_scores is given, but the plan's topk is 0");
    TRY(check_pointer("max_scores", t->max_scores, sizeof *t->max_scores, true));
    if (problem->extra_topk)
        TRY(check_pools(problem, (const char *[]){"extra_ckv", "extra_kpe"}, &t->extra_ckv,
                        &t->extra_kpe, t->extra_num_pages, problem->extra_page_size));
    else if (t->extra_ckv.data || t->extra_kpe.data || t->extra_num_pages)
        return INVALID("a second pool is given, but the plan's extra_topk is 0");
    if (problem->row_bytes && t->k_scale != 0 && t->k_scale != 1)
        return INVALID("k_scale is %g, but rows of %d bytes hold their own scales", t->k_scale,
                       problem->row_bytes);
    TRY(check_kv_scale("k_scale", &t->k_scale, kv_dtype));
    TRY(check_pointer("sinks", t->sinks, sizeof *t->sinks, true));
    TRY(check_pointer("lse", t->lse, sizeof *t->lse, true));
    TRY(check_device_lengths(&t->lengths, problem->bounds, problem->batch.batch_size, true));
    return check_kv_indices(&problem->batch, problem->bounds, t->kv_indices, t->num_pages);
}

attnd_status_t attnd_mla_run_sized(const attnd_plan_t *plan, const attnd_mla_tensors_t *tensors,
                                   size_t size, const attnd_launch_t *launch, size_t launch_size) {
    attnd_mla_tensors_t checked;
    attnd_launch_t where;
    TRY(READ_STRUCT(&checked, tensors, size));
    TRY(plan_read_launch(plan, "mla", &where, launch, launch_size));
    TRY(check_tensors(&plan->problem.mla, &checked));
    return plan->kernel->run(plan, &checked, &where);
}
