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

attnd_status_t attnd_moe_plan_sized(attnd_plan_t *plan, const attnd_moe_problem_t *problem,
                                    size_t size) {
    TRY(plan_begin(plan, "moe", problem));
    attnd_moe_problem_t *kept = &plan->problem.moe;
    TRY(READ_STRUCT(kept, problem, size));
    TRY(check_dtype("dtype", kept->dtype, DT_HALF));
    TRY(check_range("top_k", kept->top_k, 1, GEMM_MAX_EXTENT));
    TRY(check_range("num_tokens", kept->num_tokens, 0, GEMM_MAX_EXTENT / kept->top_k));
    TRY(check_range("num_experts", kept->num_experts, 1, MAX_EXPERTS));
    TRY(check_width("hidden_size", kept->hidden_size));
    TRY(check_width("intermediate_size", kept->intermediate_size));
    int64_t widest = max64(kept->hidden_size, 2 * (int64_t)kept->intermediate_size);
    TRY(check_range("num_tokens x top_k x the widest row",
                    (int64_t)kept->num_tokens * kept->top_k * widest, 0, GEMM_MAX_OUTPUTS));
    return plan_choose(plan, kernels, COUNT_OF(kernels));
}

attnd_status_t attnd_moe_run_sized(const attnd_plan_t *plan, const attnd_moe_tensors_t *tensors,
                                   size_t size, const attnd_launch_t *launch, size_t launch_size) {
    attnd_moe_tensors_t checked;
    attnd_launch_t where;
    TRY(READ_STRUCT(&checked, tensors, size));
    TRY(plan_read_launch(plan, "moe", &where, launch, launch_size));
    if (plan->problem.moe.num_tokens == 0)
        return ATTND_OK;
    TRY(check_pointer("x", checked.x, 16, false));
    TRY(check_pointer("topk_ids", checked.topk_ids, sizeof(int32_t), false));
    TRY(check_pointer("topk_weights", checked.topk_weights, sizeof(float), false));
    TRY(check_pointer("w_gate_up", checked.w_gate_up, 16, false));
    TRY(check_pointer("w_down", checked.w_down, 16, false));
    TRY(check_pointer("y", checked.y, 16, false));
    return plan->kernel->run(plan, &checked, &where);
}
