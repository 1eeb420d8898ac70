/* MLA's public functions: checks, defaults and the choice of kernel. */
#include "kernels/mla/mla.h"

#include "kernels/common/check.h"

static const kernel_t *const kernels[] = {
#if ATTND_HAVE_SM90
    &mla_sm90,
#endif
#if ATTND_HAVE_CUDA
    &mla_portable,
#endif
    &mla_cpu,
};

attnd_status_t attnd_mla_plan_sized(attnd_plan_t *plan, const attnd_mla_problem_t *problem,
                                    size_t size) {
    TRY(plan_begin(plan, "mla", problem));
    attnd_mla_problem_t *kept = &plan->problem.mla;
    TRY(READ_STRUCT(kept, problem, size));
    TRY(check_dtype("dtype", kept->dtype, DT_HALF));
    TRY(check_range("num_heads", kept->num_heads, 1, ATTND_MLA_MAX_HEADS));
    TRY(check_sm_scale(&kept->sm_scale, 0));
    TRY(check_kv_dtype(&kept->kv_dtype, kept->dtype));
    if (kept->latent_dim == 0)
        kept->latent_dim = ATTND_MLA_LATENT_DIM;
    if (kept->latent_dim != 256 && kept->latent_dim != 512)
        return INVALID("latent_dim is %d; use 256 or 512", kept->latent_dim);
    TRY(check_paged_batch(plan, &kept->batch, kept->bounds));
    TRY(check_range("query tokens x num_heads", mla_num_tokens(kept) * kept->num_heads, 0,
                    INT32_MAX));
    return plan_choose(plan, kernels, COUNT_OF(kernels));
}

static attnd_status_t check_tensors(const attnd_mla_problem_t *problem, attnd_mla_tensors_t *t) {
    attnd_dtype_t dtype = problem->dtype, kv_dtype = problem->kv_dtype;
    int64_t tokens = mla_num_tokens(problem), heads = problem->num_heads;
    int64_t page_size = problem->batch.page_size, latent = problem->latent_dim;
    TRY(check_rows("q_nope", &t->q_nope, dtype, tokens, heads, latent));
    TRY(check_rows("o", &t->o, dtype, tokens, heads, latent));
    TRY(check_pool("ckv", &t->ckv, kv_dtype, t->num_pages, page_size, 1, latent));
    if (!problem->no_rope) {
        TRY(check_rows("q_pe", &t->q_pe, dtype, tokens, heads, ATTND_MLA_ROPE_DIM));
        TRY(check_pool("kpe", &t->kpe, kv_dtype, t->num_pages, page_size, 1, ATTND_MLA_ROPE_DIM));
    }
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
