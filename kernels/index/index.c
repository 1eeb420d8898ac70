/* The indexer's public functions: checks, defaults and the choice of kernel. */
#include "kernels/index/index.h"

typedef attnd_mla_index_problem_t problem_t;
typedef attnd_mla_index_tensors_t tensors_t;

static const kernel_t *const kernels[] = {
#if ATTND_HAVE_SM90
    &mla_index_sm90,
#endif
#if ATTND_HAVE_CUDA
    &mla_index_portable,
#endif
    &mla_index_cpu,
};

static attnd_status_t check_row_bytes(problem_t *p) {
    if (p->row_bytes == 0)
        return check_kv_dtype(&p->kv_dtype, p->dtype);
    if (p->row_bytes != p->head_dim + (int)sizeof(float))
        return INVALID("row_bytes is %d; use head_dim + 4, or 0", p->row_bytes);
    return check_kv_dtype(&p->kv_dtype, ATTND_FP8_E4M3);
}

attnd_status_t attnd_mla_index_plan_sized(attnd_plan_t *plan, const problem_t *problem,
                                          size_t size) {
    TRY(plan_begin(plan, "mla_index", problem));
    problem_t *kept = &plan->problem.index;
    TRY(READ_STRUCT(kept, problem, size));
    TRY(check_dtype("dtype", kept->dtype, DT_HALF | DT(FP8_E4M3)));
    TRY(check_range("num_heads", kept->num_heads, 1, ATTND_INDEX_MAX_HEADS));
    TRY(index_check_head_dim(kept->head_dim));
    TRY(check_range("topk", kept->topk, 1, ATTND_MLA_MAX_TOPK));
    TRY(check_row_bytes(kept));
    TRY(check_paged_batch(plan, &kept->batch, kept->bounds));
    return plan_choose(plan, kernels, COUNT_OF(kernels));
}

static attnd_status_t check_keys(const problem_t *p, tensors_t *t) {
    if (p->row_bytes && t->k.token_stride != 0 && t->k.token_stride != p->head_dim)
        return INVALID("k.token_stride must be 0 or head_dim with rows of %d bytes", p->row_bytes);
    if (p->row_bytes && t->k_scale != 0 && t->k_scale != 1)
        return INVALID("k_scale is %g, but rows of %d bytes hold their own scales", t->k_scale,
                       p->row_bytes);
    if (t->k.page_stride == 0)
        t->k.page_stride = (int64_t)p->batch.page_size * p->row_bytes;
    TRY(check_pool("k", &t->k, p->kv_dtype, t->num_pages, p->batch.page_size, 1, p->head_dim));
    TRY(check_kv_scale("k_scale", &t->k_scale, p->kv_dtype));
    TRY(check_device_lengths(&t->lengths, p->bounds, p->batch.batch_size, true));
    return check_kv_indices(&p->batch, p->bounds, t->kv_indices, t->num_pages);
}

attnd_status_t attnd_mla_index_run_sized(const attnd_plan_t *plan, const tensors_t *tensors,
                                         size_t size, const attnd_launch_t *launch,
                                         size_t launch_size) {
    tensors_t t;
    attnd_launch_t where;
    TRY(READ_STRUCT(&t, tensors, size));
    TRY(plan_read_launch(plan, "mla_index", &where, launch, launch_size));
    const problem_t *p = &plan->problem.index;
    int64_t tokens = index_num_tokens(p);
    TRY(check_rows("q", &t.q, p->dtype, tokens, p->num_heads, p->head_dim));
    TRY(check_pointer("weights", t.weights, sizeof *t.weights, tokens == 0));
    TRY(check_pointer("kv_last", t.kv_last, sizeof *t.kv_last, true));
    TRY(check_pointer("topk_indices", t.topk_indices, sizeof *t.topk_indices, tokens == 0));
    TRY(check_pointer("scores", t.scores, sizeof *t.scores, true));
    TRY(check_keys(p, &t));
    if (!lengths_on_device(p->bounds))
        t.lengths = lengths_of_batch(&p->batch);
    return plan->kernel->run(plan, &t, &where);
}
