/* The mixture-of-experts layer's public functions: checks and the choice of kernel. */
#include "kernels/moe/moe.h"

#include "kernels/common/check.h"
#include "kernels/gemm/gemm.h"

#include <math.h>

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

static attnd_status_t check_width(const char *name, int32_t width, attnd_weight_format_t format) {
    TRY(check_multiple(name, width, moe_width_multiple(format)));
    return check_range(name, width, 1, GEMM_MAX_EXTENT / 2);
}

static attnd_status_t check_types(attnd_moe_problem_t *p) {
    TRY(check_dtype("dtype", p->dtype, DT_HALF));
    TRY(check_range("weight_format", p->weight_format, ATTND_WEIGHTS_PLAIN, ATTND_WEIGHTS_MXFP4));
    p->bias_dtype = p->bias_dtype ? p->bias_dtype : p->dtype;
    TRY(check_dtype("bias_dtype", p->bias_dtype, DT_HALF | DT(FP32)));
    if (p->weight_format == ATTND_WEIGHTS_FP8_BLOCK) {
        p->scale_dtype = p->scale_dtype ? p->scale_dtype : ATTND_FP32;
        return check_dtype("scale_dtype", p->scale_dtype, DT(FP32) | DT(BF16));
    }
    if (p->scale_dtype || p->quantize_activations)
        return INVALID("%s is set, but the weights are not FP8 blocks",
                       p->scale_dtype ? "scale_dtype" : "quantize_activations");
    return ATTND_OK;
}

static attnd_status_t check_activation(attnd_moe_problem_t *p) {
    TRY(check_scale("activation_alpha", &p->activation_alpha, 1));
    if (!(p->activation_limit >= 0))
        return INVALID("activation_limit is %g; use a positive number, or 0 for none",
                       p->activation_limit);
    p->activation_limit = p->activation_limit > 0 ? p->activation_limit : INFINITY;
    if (!isfinite(p->activation_offset))
        return INVALID("activation_offset is %g; use a finite number", p->activation_offset);
    return ATTND_OK;
}

static attnd_status_t check_scales(const char *name, const void *scales,
                                   const attnd_moe_problem_t *p) {
    bool is_plain = p->weight_format == ATTND_WEIGHTS_PLAIN;
    if (scales && is_plain)
        return INVALID("%s is given, but the plan's weights are not quantised; set weight_format",
                       name);
    return check_pointer(name, scales, p->scale_dtype ? dtype_size(p->scale_dtype) : 1, is_plain);
}

attnd_status_t attnd_moe_plan_sized(attnd_plan_t *plan, const attnd_moe_problem_t *problem,
                                    size_t size) {
    TRY(plan_begin(plan, "moe", problem));
    attnd_moe_problem_t *kept = &plan->problem.moe;
    TRY(READ_STRUCT(kept, problem, size));
    TRY(check_types(kept));
    TRY(check_activation(kept));
    TRY(check_range("top_k", kept->top_k, 1, GEMM_MAX_EXTENT));
    TRY(check_range("num_tokens", kept->num_tokens, 0, GEMM_MAX_EXTENT / kept->top_k));
    TRY(check_range("num_experts", kept->num_experts, 1, MAX_EXPERTS));
    TRY(check_range("expert_offset", kept->expert_offset, 0, INT32_MAX - kept->num_experts));
    TRY(check_width("hidden_size", kept->hidden_size, kept->weight_format));
    TRY(check_width("intermediate_size", kept->intermediate_size, kept->weight_format));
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
    const attnd_moe_problem_t *problem = &plan->problem.moe;
    TRY(check_scales("w_gate_up_scale", checked.w_gate_up_scale, problem));
    TRY(check_scales("w_down_scale", checked.w_down_scale, problem));
    TRY(check_pointer("b_gate_up", checked.b_gate_up, dtype_size(problem->bias_dtype), true));
    TRY(check_pointer("b_down", checked.b_down, dtype_size(problem->bias_dtype), true));
    return plan->kernel->run(plan, &checked, &where);
}
