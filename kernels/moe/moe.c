/* The mixture-of-experts layer's public functions: checks and the choice of kernel. */
#include "kernels/moe/moe.h"

#include "kernels/common/check.h"
#include "kernels/gemm/gemm.h"

enum { MAX_EXPERTS = 1 << 16 };

static const kernel_t *const kernels[] = {
#if ATTND_HAVE_SM90
    &moe_sm90,
#endif
#if ATTND_HAVE_CUDA
    &moe_portable,
#endif
    &moe_cpu,
};

static attnd_status_t check_width(const char *name, int32_t width) {
    TRY(check_multiple(name, width, 16));
    return check_range(name, width, 16, GEMM_MAX_EXTENT / 2);
}

attnd_status_t attnd_moe_plan(attnd_plan_t *plan, const attnd_moe_problem_t *problem) {
    TRY(plan_begin(plan, "moe", problem));
    TRY(check_dtype("dtype", problem->dtype, DT_HALF));
    TRY(check_range("top_k", problem->top_k, 1, GEMM_MAX_EXTENT));
    TRY(check_range("num_tokens", problem->num_tokens, 0, GEMM_MAX_EXTENT / problem->top_k));
    TRY(check_range("num_experts", problem->num_experts, 1, MAX_EXPERTS));
    TRY(check_width("hidden_size", problem->hidden_size));
    TRY(check_width("intermediate_size", problem->intermediate_size));
    int64_t widest = max64(problem->hidden_size, 2 * (int64_t)problem->intermediate_size);
    TRY(check_range("num_tokens x top_k x the widest row",
                    (int64_t)problem->num_tokens * problem->top_k * widest, 0, GEMM_MAX_OUTPUTS));
    plan->problem.moe = *problem;
    return plan_choose(plan, kernels, COUNT_OF(kernels));
}

attnd_status_t attnd_moe_run(const attnd_plan_t *plan, const attnd_moe_tensors_t *tensors,
                             const attnd_launch_t *launch) {
    TRY(plan_check_launch(plan, "moe", tensors, launch));
    if (plan->problem.moe.num_tokens == 0)
        return ATTND_OK;
    TRY(check_pointer("x", tensors->x, 16, false));
    TRY(check_pointer("topk_ids", tensors->topk_ids, sizeof(int32_t), false));
    TRY(check_pointer("topk_weights", tensors->topk_weights, sizeof(float), false));
    TRY(check_pointer("w_gate_up", tensors->w_gate_up, 16, false));
    TRY(check_pointer("w_down", tensors->w_down, 16, false));
    TRY(check_pointer("y", tensors->y, 16, false));
    return plan->kernel->run(plan, tensors, launch);
}
