/* The mixture-of-experts layer's kernels, one for each family. The plan's problem has its defaults
 * filled in, with an infinite activation_limit for none. `run` takes an attnd_moe_tensors_t of at
 * least one token. */
#pragma once

#include "kernels/common/plan.h"

BEGIN_C

extern const kernel_t moe_sm90, moe_portable, moe_cpu;

/* What K and I are multiples of, so that a row of weights is a multiple of 16 bytes. */
static inline int moe_width_multiple(attnd_weight_format_t format) {
    return format == ATTND_WEIGHTS_MXFP4 ? 32 : format == ATTND_WEIGHTS_FP8_BLOCK ? 16 : 8;
}

/* An id's place among the layer's experts, or -1 if it is to be skipped. */
HOST_DEVICE int32_t moe_local_expert(const attnd_moe_problem_t *problem, int32_t id) {
    uint32_t expert = (uint32_t)id - (uint32_t)problem->expert_offset;
    return expert < (uint32_t)problem->num_experts ? (int32_t)expert : -1;
}

/* The scale of FP8 activations whose largest magnitude is `largest`, as engines compute it. */
HOST_DEVICE float moe_activation_scale(float largest) {
    return (largest > 1e-10f ? largest : 1e-10f) / 448;
}

END_C
