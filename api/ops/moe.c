/* moe: a mixture-of-experts feed-forward layer, from routing to the weighted sum. */
#include "api/ops/indices.h"

enum { X, TOPK_IDS, TOPK_WEIGHTS, W_GATE_UP, W_DOWN, Y };

static attnd_status_t check(call_t *call) {
    attnd_moe_problem_t *problem = call->settings;
    int32_t hidden = SIZE(call, HIDDEN), inner = SIZE(call, INNER);
    if (call->args[W_GATE_UP].type.sides[1] != 2 * (int64_t)inner)
        return refuse_shape(call, W_GATE_UP,
                            "use [experts, 2 intermediate, hidden] with intermediate = %d, as in "
                            "w_down",
                            inner);
    if (SIZE(call, EXPERTS) == 0 || hidden == 0 || hidden % 16 || inner == 0 || inner % 16)
        return refuse_shape(call, W_DOWN,
                            "use one or more experts, whose sides are positive "
                            "multiples of 16");
    if (SIZE(call, TOP_K) == 0)
        return refuse_shape(call, TOPK_IDS, "use a top_k of 1 or more");
    TRY(check_indices(call, TOPK_IDS, -1, SIZE(call, EXPERTS) - 1));

    problem->dtype = call->dtype;
    problem->top_k = SIZE(call, TOP_K);
    problem->num_experts = SIZE(call, EXPERTS);
    problem->hidden_size = hidden;
    problem->intermediate_size = inner;
    call->job->flops = 6.0 * (double)call->args[TOPK_IDS].count * hidden * inner;
    call->may_merge = call->args[W_GATE_UP].carrier == RESIDENT &&
                      call->args[W_DOWN].carrier == RESIDENT && !call->batch_invariant;
    return ATTND_OK;
}

static attnd_status_t plan(batch_t *batch) {
    attnd_moe_problem_t problem = *(const attnd_moe_problem_t *)batch_settings(batch);
    problem.num_tokens = batch_total(batch, TOKENS);
    TRY(join_indices(batch, TOPK_IDS, FOR_DEVICE, NULL));
    return attnd_moe_plan(batch->plan, &problem);
}

static attnd_status_t run(batch_t *batch, const attnd_launch_t *launch) {
    attnd_moe_tensors_t tensors = {
        .x = batch->data[X],
        .topk_ids = batch->data[TOPK_IDS],
        .topk_weights = batch->data[TOPK_WEIGHTS],
        .w_gate_up = batch->data[W_GATE_UP],
        .w_down = batch->data[W_DOWN],
        .y = batch->data[Y],
    };
    return attnd_moe_run(batch->plan, &tensors, launch);
}

/* clang-format off */
const op_t op_moe = {
    .name = "moe",
    .tensors = {
        [X] = {"x", DT_HALF, {TOKENS, HIDDEN}, MAIN_TYPE},
        [TOPK_IDS] = {"topk_ids", DT_INDEX, {TOKENS, TOP_K}, INDICES},
        [TOPK_WEIGHTS] = {"topk_weights", DT(FP32), {TOKENS, TOP_K}, 0},
        [W_GATE_UP] = {"w_gate_up", DT_HALF, {EXPERTS, ANY, HIDDEN}, MAIN_TYPE | SHARED},
        [W_DOWN] = {"w_down", DT_HALF, {EXPERTS, HIDDEN, INNER}, MAIN_TYPE | SHARED},
        [Y] = {"y", DT_HALF, {TOKENS, HIDDEN}, OUTPUT | MAIN_TYPE},
    },
    .settings_bytes = sizeof(attnd_moe_problem_t),
    .check = check,
    .runner = {plan, run},
};
/* clang-format on */
