/* fmha_fwd and fmha_bwd: attention for training, over packed QKV, with dropout. */
#include "api/ops/attention.h"
#include "api/ops/indices.h"

enum { QKV, CU_SEQLENS, O, LSE };
enum { PROBS = LSE + 1 };      /* forward */
enum { D_O = LSE + 1, D_QKV }; /* backward */
enum { SM_SCALE, CAUSAL, P_DROPOUT, SEED };

static attnd_status_t check(call_t *call) {
    const parameter_t *given = call->parameters;
    int32_t heads = SIZE(call, HEADS), dim = SIZE(call, HEAD_DIM);
    if (heads == 0 || (dim != 32 && dim != 64 && dim != 128))
        return refuse_shape(call, QKV, "use one or more heads of 32, 64 or 128");
    if (given[P_DROPOUT].real > 0 && !given[SEED].is_given)
        return INVALID("p_dropout is %g, so seed is required; give both passes the same one",
                       given[P_DROPOUT].real);
    TRY(count_sequences(call, CU_SEQLENS));
    TRY(check_split(call, CU_SEQLENS, QKV));

    const int32_t *bounds = call->args[CU_SEQLENS].indices;
    for (int32_t b = 0; b < SIZE(call, SEQUENCES); b++) {
        int32_t length = bounds[b + 1] - bounds[b];
        SIZE(call, LONGEST) = (int32_t)max64(SIZE(call, LONGEST), length);
        call->job->flops += 4.0 * heads * dim * length * length;
    }
    attnd_fmha_problem_t *problem = call->settings;
    problem->dtype = call->dtype;
    problem->num_heads = heads;
    problem->head_dim = dim;
    problem->sm_scale = given[SM_SCALE].real;
    problem->causal = given[CAUSAL].flag;
    problem->p_dropout = given[P_DROPOUT].real;
    problem->seed = given[SEED].bits;
    call->may_merge = problem->p_dropout == 0; /* the mask depends on a sequence's index */
    return ATTND_OK;
}

static attnd_status_t join_problem(batch_t *batch, attnd_fmha_problem_t *problem) {
    *problem = *(const attnd_fmha_problem_t *)batch_settings(batch);
    problem->batch_size = batch_total(batch, SEQUENCES);
    return join_indices(batch, CU_SEQLENS, AS_INDPTR, &problem->cu_seqlens);
}

/* clang-format off */
#define FMHA_INPUTS                                                                                \
    [QKV] = {"qkv", DT_HALF, {TOKENS, 3, HEADS, HEAD_DIM}, MAIN_TYPE},                             \
    [CU_SEQLENS] = {"cu_seqlens", DT_INDEX, {ANY}, INDICES}

#define FMHA_PARAMETERS                                                                            \
    [SM_SCALE] = SCALE_PARAMETER("sm_scale", false),                                               \
    [CAUSAL] = {"causal", .kind = IS_FLAG},                                                                \
    [P_DROPOUT] = {"p_dropout", IS_REAL, 0, 1 - FLT_EPSILON, .wanted = "0 or more, below 1"},      \
    [SEED] = {"seed", .kind = IS_UNSIGNED}
/* clang-format on */

/* ---- Forward ---- */

static attnd_status_t check_forward(call_t *call) {
    TRY(check(call));
    call->may_merge &= !call_has(call, PROBS);
    return ATTND_OK;
}

static attnd_status_t plan_forward(batch_t *batch) {
    attnd_fmha_problem_t problem;
    TRY(join_problem(batch, &problem));
    return attnd_fmha_fwd_plan(batch->plan, &problem);
}

static attnd_status_t run_forward(batch_t *batch, const attnd_launch_t *launch) {
    attnd_fmha_fwd_tensors_t tensors = {
        .qkv = batch->data[QKV],
        .o = batch->data[O],
        .lse = batch->data[LSE],
        .probs = batch->data[PROBS],
    };
    return attnd_fmha_fwd_run(batch->plan, &tensors, launch);
}

/* clang-format off */
const op_t op_fmha_fwd = {
    .name = "fmha_fwd",
    .tensors = {
        FMHA_INPUTS,
        [O] = {"o", DT_HALF, {TOKENS, HEADS, HEAD_DIM}, OUTPUT | MAIN_TYPE},
        [LSE] = {"lse", DT(FP32), {TOKENS, HEADS}, OUTPUT},
        [PROBS] = {"probs", DT_HALF, {SEQUENCES, HEADS, LONGEST, LONGEST}, OUTPUT | MAIN_TYPE | OPTIONAL},
    },
    .parameters = {FMHA_PARAMETERS},
    .settings_bytes = sizeof(attnd_fmha_problem_t),
    .check = check_forward,
    .runner = {.plan = plan_forward, .run = run_forward},
};
/* clang-format on */

/* ---- Backward ---- */

static attnd_status_t check_backward(call_t *call) {
    TRY(check(call));
    call->job->flops *= 2.5; /* five matrix products for the forward pass's two */
    return ATTND_OK;
}

static attnd_status_t plan_backward(batch_t *batch) {
    attnd_fmha_problem_t problem;
    TRY(join_problem(batch, &problem));
    return attnd_fmha_bwd_plan(batch->plan, &problem);
}

static attnd_status_t run_backward(batch_t *batch, const attnd_launch_t *launch) {
    attnd_fmha_bwd_tensors_t tensors = {
        .qkv = batch->data[QKV],
        .o = batch->data[O],
        .lse = batch->data[LSE],
        .d_o = batch->data[D_O],
        .d_qkv = batch->data[D_QKV],
    };
    return attnd_fmha_bwd_run(batch->plan, &tensors, launch);
}

/* clang-format off */
const op_t op_fmha_bwd = {
    .name = "fmha_bwd",
    .tensors = {
        FMHA_INPUTS,
        [O] = {"o", DT_HALF, {TOKENS, HEADS, HEAD_DIM}, MAIN_TYPE},
        [LSE] = {"lse", DT(FP32), {TOKENS, HEADS}, 0},
        [D_O] = {"do", DT_HALF, {TOKENS, HEADS, HEAD_DIM}, MAIN_TYPE},
        [D_QKV] = {"dqkv", DT_HALF, {TOKENS, 3, HEADS, HEAD_DIM}, OUTPUT | MAIN_TYPE},
    },
    .parameters = {FMHA_PARAMETERS},
    .settings_bytes = sizeof(attnd_fmha_problem_t),
    .check = check_backward,
    .runner = {.plan = plan_backward, .run = run_backward},
};
/* clang-format on */
