/* Training attention's public functions: checks, defaults and the choice of kernel. */
#include "kernels/fmha/fmha.h"

#include "kernels/common/check.h"

#include <math.h>

/* Keep every count of tiles times heads, and every row rounded up to a tile, in 32 bits. */
enum { MAX_HEADS = 1 << 14, MAX_ROWS = 1 << 30 };

static const kernel_t *const forward_kernels[] = {
#if ATTND_HAVE_SM90
    &fmha_fwd_sm90,
#endif
#if ATTND_HAVE_CUDA
    &fmha_fwd_portable,
#endif
    &fmha_fwd_cpu,
};

static const kernel_t *const backward_kernels[] = {
#if ATTND_HAVE_SM90
    &fmha_bwd_sm90,
#endif
#if ATTND_HAVE_CUDA
    &fmha_bwd_portable,
#endif
    &fmha_bwd_cpu,
};

static attnd_status_t keep_problem(attnd_plan_t *plan, const attnd_fmha_problem_t *given,
                                   size_t size) {
    attnd_fmha_problem_t *problem = &plan->problem.fmha;
    TRY(read_struct("problem", problem, sizeof *problem, given, size));
    TRY(check_dtype("dtype", problem->dtype, DT_HALF));
    TRY(check_range("num_heads", problem->num_heads, 1, MAX_HEADS));
    if (problem->head_dim != 32 && problem->head_dim != 64 && problem->head_dim != 128)
        return INVALID("head_dim is %d; use 32, 64 or 128", problem->head_dim);
    TRY(check_sm_scale(&problem->sm_scale, 1 / sqrtf((float)problem->head_dim)));
    if (!(problem->p_dropout >= 0 && problem->p_dropout < 1))
        return INVALID("p_dropout is %g; use at least 0 and less than 1", problem->p_dropout);
    TRY(check_indptr("cu_seqlens", problem->cu_seqlens, problem->batch_size));
    if (fmha_tokens(problem) > MAX_ROWS / problem->num_heads)
        return INVALID("cu_seqlens ends at %d; with %d heads use at most %d tokens",
                       fmha_tokens(problem), problem->num_heads, MAX_ROWS / problem->num_heads);
    return plan_keep(plan, &problem->cu_seqlens, (int64_t)problem->batch_size + 1);
}

/* A replayable run launches even for no tokens, since a later table may have some. */
static bool nothing_to_run(const attnd_plan_t *plan) {
    bool replayed = plan->options.replayable && device_is_gpu(plan->device);
    return fmha_tokens(&plan->problem.fmha) == 0 && !replayed;
}

attnd_status_t attnd_fmha_fwd_plan_sized(attnd_plan_t *plan, const attnd_fmha_problem_t *problem,
                                         size_t size) {
    TRY(plan_begin(plan, "fmha_fwd", problem));
    TRY(keep_problem(plan, problem, size));
    return plan_choose(plan, forward_kernels, COUNT_OF(forward_kernels));
}

attnd_status_t attnd_fmha_fwd_run_sized(const attnd_plan_t *plan,
                                        const attnd_fmha_fwd_tensors_t *tensors, size_t size,
                                        const attnd_launch_t *launch, size_t launch_size) {
    attnd_fmha_fwd_tensors_t checked;
    attnd_launch_t where;
    TRY(READ_STRUCT(&checked, tensors, size));
    TRY(plan_read_launch(plan, "fmha_fwd", &where, launch, launch_size));
    if (nothing_to_run(plan))
        return ATTND_OK;
    TRY(check_pointer("qkv", checked.qkv, 16, false));
    TRY(check_pointer("o", checked.o, 16, false));
    TRY(check_pointer("lse", checked.lse, sizeof(float), false));
    TRY(check_pointer("probs", checked.probs, 16, true));
    return plan->kernel->run(plan, &checked, &where);
}

attnd_status_t attnd_fmha_bwd_plan_sized(attnd_plan_t *plan, const attnd_fmha_problem_t *problem,
                                         size_t size) {
    TRY(plan_begin(plan, "fmha_bwd", problem));
    TRY(keep_problem(plan, problem, size));
    return plan_choose(plan, backward_kernels, COUNT_OF(backward_kernels));
}

attnd_status_t attnd_fmha_bwd_run_sized(const attnd_plan_t *plan,
                                        const attnd_fmha_bwd_tensors_t *tensors, size_t size,
                                        const attnd_launch_t *launch, size_t launch_size) {
    attnd_fmha_bwd_tensors_t checked;
    attnd_launch_t where;
    TRY(READ_STRUCT(&checked, tensors, size));
    TRY(plan_read_launch(plan, "fmha_bwd", &where, launch, launch_size));
    if (nothing_to_run(plan))
        return ATTND_OK;
    TRY(check_pointer("qkv", checked.qkv, 16, false));
    TRY(check_pointer("o", checked.o, 16, false));
    TRY(check_pointer("lse", checked.lse, sizeof(float), false));
    TRY(check_pointer("d_o", checked.d_o, 16, false));
    TRY(check_pointer("d_qkv", checked.d_qkv, 16, false));
    return plan->kernel->run(plan, &checked, &where);
}
