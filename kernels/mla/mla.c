/* MLA's public functions: checks, defaults and the choice of kernel. */
#include "kernels/mla/mla.h"

#include "kernels/common/check.h"

static const kernel_t *const kernels[] = {
    &mla_cpu,
};

attnd_status_t attnd_mla_plan(attnd_plan_t *plan, const attnd_mla_problem_t *problem) {
    TRY(plan_begin(plan, "mla", problem));
    attnd_mla_problem_t *kept = &plan->problem.mla;
    *kept = *problem;
    TRY(check_dtype("dtype", kept->dtype, DT_HALF));
    TRY(check_range("num_heads", kept->num_heads, 1, ATTND_MLA_MAX_HEADS));
    TRY(check_scale("sm_scale", &kept->sm_scale, 0));
    TRY(check_paged_batch(plan, &kept->batch));
    TRY(check_range("query tokens x num_heads", mla_num_tokens(kept) * kept->num_heads, 0,
                    INT32_MAX));
    return plan_choose(plan, kernels, COUNT_OF(kernels));
}

static attnd_status_t check_tensors(const attnd_mla_problem_t *problem, attnd_mla_tensors_t *t) {
    attnd_dtype_t dtype = problem->dtype;
    int64_t tokens = mla_num_tokens(problem), heads = problem->num_heads;
    int64_t page_size = problem->batch.page_size;
    TRY(check_rows("q_nope", &t->q_nope, dtype, tokens, heads, ATTND_MLA_LATENT_DIM));
    TRY(check_rows("q_pe", &t->q_pe, dtype, tokens, heads, ATTND_MLA_ROPE_DIM));
    TRY(check_rows("o", &t->o, dtype, tokens, heads, ATTND_MLA_LATENT_DIM));
    TRY(check_pool("ckv", &t->ckv, dtype, t->num_pages, page_size, 1, ATTND_MLA_LATENT_DIM));
    TRY(check_pool("kpe", &t->kpe, dtype, t->num_pages, page_size, 1, ATTND_MLA_ROPE_DIM));
    TRY(check_pointer("lse", t->lse, sizeof *t->lse, true));
    if (t->num_pages > 0 && t->kv_indices)
        return check_pointer("kv_indices", t->kv_indices, sizeof *t->kv_indices, false);
    for (int32_t b = 0; b < problem->batch.batch_size; b++)
        if (problem->batch.kv_lens[b] > 0)
            return INVALID("%s, but kv_lens[%d] is %d",
                           t->num_pages ? "kv_indices is NULL" : "num_pages is 0", b,
                           problem->batch.kv_lens[b]);
    return ATTND_OK;
}

attnd_status_t attnd_mla_run(const attnd_plan_t *plan, const attnd_mla_tensors_t *tensors,
                             const attnd_launch_t *launch) {
    TRY(plan_check_launch(plan, "mla", tensors, launch));
    attnd_mla_tensors_t checked = *tensors;
    TRY(check_tensors(&plan->problem.mla, &checked));
    return plan->kernel->run(plan, &checked, launch);
}
