/* The grouped GEMM's public functions: checks, defaults and the choice of kernel. */
#include "kernels/gemm/gemm.h"

#include "kernels/common/check.h"

static const kernel_t *const kernels[] = {
#if ATTND_HAVE_SM90
    &gemm_sm90,
#endif
#if ATTND_HAVE_CUDA
    &gemm_portable,
#endif
    &gemm_cpu,
};

static attnd_status_t check_scaling(const char *name, attnd_scaling_t scaling,
                                    attnd_dtype_t dtype) {
    TRY(check_range(name, scaling, ATTND_SCALE_NONE, ATTND_SCALE_BLOCK));
    if (scaling != ATTND_SCALE_NONE && dtype != ATTND_FP8_E4M3)
        return INVALID("%s is set, but dtype is %s; only FP8_E4M3 operands are scaled", name,
                       attnd_dtype_name(dtype));
    return ATTND_OK;
}

static attnd_status_t check_types(attnd_grouped_gemm_problem_t *problem) {
    TRY(check_dtype("dtype", problem->dtype, DT_HALF | DT(FP8_E4M3)));
    bool is_fp8 = problem->dtype == ATTND_FP8_E4M3;
    if (problem->out_dtype == ATTND_NO_DTYPE)
        problem->out_dtype = is_fp8 ? ATTND_BF16 : problem->dtype;
    TRY(check_dtype("out_dtype", problem->out_dtype, DT_HALF | DT(FP32)));
    if (is_fp8 && problem->w_is_kn)
        return INVALID("w_is_kn is set, but dtype is FP8_E4M3; lay FP8 weights out as [G, N, K]");
    TRY(check_scaling("x_scaling", problem->x_scaling, problem->dtype));
    return check_scaling("w_scaling", problem->w_scaling, problem->dtype);
}

static attnd_status_t check_sizes(const attnd_grouped_gemm_problem_t *problem) {
    TRY(check_range("m", problem->m, 0, GEMM_MAX_EXTENT));
    int multiple = gemm_side_multiple(problem->dtype);
    TRY(check_multiple("n", problem->n, multiple));
    TRY(check_multiple("k", problem->k, multiple));
    TRY(check_range("n", problem->n, multiple, GEMM_MAX_EXTENT));
    TRY(check_range("k", problem->k, multiple, GEMM_MAX_EXTENT));
    TRY(check_range("m x n", (int64_t)problem->m * problem->n, 0, GEMM_MAX_OUTPUTS));
    TRY(check_range("num_segments", problem->num_segments, problem->m > 0, GEMM_MAX_EXTENT));
    return check_range("num_weights", problem->num_weights, problem->m > 0, GEMM_MAX_EXTENT);
}

static attnd_status_t keep_expected(attnd_plan_t *plan, attnd_grouped_gemm_problem_t *problem) {
    if (!problem->expected_indptr)
        return ATTND_OK;
    int32_t count = problem->num_segments;
    TRY(check_indptr("expected_indptr", problem->expected_indptr, count));
    if (problem->expected_indptr[count] != problem->m)
        return INVALID("expected_indptr ends at %d; it must end at m, which is %d",
                       problem->expected_indptr[count], problem->m);
    return plan_keep(plan, &problem->expected_indptr, count + 1);
}

attnd_status_t attnd_grouped_gemm_plan_sized(attnd_plan_t *plan,
                                             const attnd_grouped_gemm_problem_t *problem,
                                             size_t size) {
    TRY(plan_begin(plan, "grouped_gemm", problem));
    attnd_grouped_gemm_problem_t *kept = &plan->problem.gemm;
    TRY(READ_STRUCT(kept, problem, size));
    TRY(check_types(kept));
    TRY(check_sizes(kept));
    TRY(keep_expected(plan, kept));
    return plan_choose(plan, kernels, COUNT_OF(kernels));
}

static attnd_status_t check_scales(const char *name, const float *scales, attnd_scaling_t scaling) {
    if (scales && scaling == ATTND_SCALE_NONE)
        return INVALID("%s is given, but the plan has no scaling for it; plan with one", name);
    return check_pointer(name, scales, sizeof *scales, scaling == ATTND_SCALE_NONE);
}

static attnd_status_t check_tensors(const attnd_grouped_gemm_problem_t *problem,
                                    const attnd_grouped_gemm_tensors_t *t) {
    TRY(check_pointer("x", t->x, 16, false));
    TRY(check_pointer("w", t->w, 16, false));
    TRY(check_pointer("y", t->y, 16, false));
    TRY(check_pointer("seg_indptr", t->seg_indptr, sizeof(int32_t), false));
    TRY(check_pointer("weight_indices", t->weight_indices, sizeof(int32_t), true));
    if (!t->weight_indices && problem->num_segments > problem->num_weights)
        return INVALID("weight_indices is NULL, but %d segments share %d weights; give it",
                       problem->num_segments, problem->num_weights);
    TRY(check_scales("x_scale", t->x_scale, problem->x_scaling));
    return check_scales("w_scale", t->w_scale, problem->w_scaling);
}

attnd_status_t attnd_grouped_gemm_run_sized(const attnd_plan_t *plan,
                                            const attnd_grouped_gemm_tensors_t *tensors,
                                            size_t size, const attnd_launch_t *launch,
                                            size_t launch_size) {
    attnd_grouped_gemm_tensors_t checked;
    attnd_launch_t where;
    TRY(READ_STRUCT(&checked, tensors, size));
    TRY(plan_read_launch(plan, "grouped_gemm", &where, launch, launch_size));
    if (plan->problem.gemm.m == 0)
        return ATTND_OK;
    TRY(check_tensors(&plan->problem.gemm, &checked));
    return plan->kernel->run(plan, &checked, &where);
}
