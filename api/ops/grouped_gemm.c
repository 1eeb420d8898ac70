/* grouped_gemm: each segment of rows times its own weight matrix. */
#include "api/ops/indices.h"
#include "kernels/gemm/gemm.h"

enum { X, W, SEG_INDPTR, WEIGHT_INDICES, X_SCALE, W_SCALE, Y };
enum { OUT_DATATYPE, W_LAYOUT, FAST_ACCUM };
enum { LAYOUT_NK, LAYOUT_KN };

typedef attnd_grouped_gemm_problem_t problem_t;

static attnd_status_t read_sizes(call_t *call, problem_t *problem) {
    const int64_t *w = call->args[W].type.sides;
    problem->w_is_kn = call->parameters[W_LAYOUT].integer == LAYOUT_KN;
    problem->num_weights = SIZE(call, EXPERTS);
    problem->n = (int32_t)w[problem->w_is_kn ? 2 : 1];
    problem->k = SIZE(call, HIDDEN);
    if (problem->w_is_kn && call->dtype == ATTND_FP8_E4M3)
        return INVALID("w_layout is kn, but w is FP8_E4M3; FP8 weights must be nk");
    if (w[problem->w_is_kn ? 1 : 2] != problem->k)
        return refuse_shape(call, W, "use %s with K = %d, as in x",
                            problem->w_is_kn ? "[G, K, N]" : "[G, N, K]", problem->k);
    int multiple = gemm_side_multiple(call->dtype);
    if (problem->n == 0 || problem->n % multiple || problem->k == 0 || problem->k % multiple)
        return refuse_shape(call, W, "N and K must be positive multiples of %d", multiple);
    return ATTND_OK;
}

static attnd_status_t check_segments(call_t *call) {
    TRY(count_sequences(call, SEG_INDPTR));
    TRY(check_split(call, SEG_INDPTR, X));
    int32_t segments = SIZE(call, SEQUENCES), weights = SIZE(call, EXPERTS);
    if (!call_has(call, WEIGHT_INDICES) && segments != weights)
        return INVALID("seg_indptr has %d segments and w has %d weights; pair them with "
                       "weight_indices",
                       segments, weights);
    if (!call_has(call, WEIGHT_INDICES))
        return default_indices(call, WEIGHT_INDICES, segments, 1);
    if (call->args[WEIGHT_INDICES].count != segments)
        return refuse_shape(call, WEIGHT_INDICES, "use [%d], one for each segment", segments);
    return check_indices(call, WEIGHT_INDICES, 0, weights - 1);
}

/* Tells from its shape what a scale covers. `shapes` are for a tensor, a row and a block. */
static attnd_status_t read_scaling(const call_t *call, int slot, const tensor_type_t shapes[3],
                                   attnd_scaling_t *scaling) {
    const tensor_type_t *type = &call->args[slot].type;
    if (!call_has(call, slot))
        return ATTND_OK;
    if (call->dtype != ATTND_FP8_E4M3)
        return INVALID("%s is given, but x and w are %s; only FP8_E4M3 is scaled",
                       slot_name(call, slot), attnd_dtype_name(call->dtype));
    for (int i = 0; i < 3; i++)
        if (tensor_same_type(type, &shapes[i]))
            *scaling = (attnd_scaling_t)(ATTND_SCALE_TENSOR + i);
    if (*scaling == ATTND_SCALE_NONE)
        return refuse_shape(call, slot, "use %s by tensor, %s by row or %s by block",
                            shape_text(&shapes[0]).text, shape_text(&shapes[1]).text,
                            shape_text(&shapes[2]).text);
    return ATTND_OK;
}

static attnd_status_t read_scalings(call_t *call, problem_t *problem) {
    int64_t m = SIZE(call, TOKENS), g = problem->num_weights, n = problem->n;
    int64_t n_blocks = ceil_div(n, GEMM_SCALE_BLOCK),
            k_blocks = ceil_div(problem->k, GEMM_SCALE_BLOCK);
    const tensor_type_t x_shapes[] = {
        {ATTND_FP32, 1, {1}}, {ATTND_FP32, 1, {m}}, {ATTND_FP32, 2, {m, k_blocks}}};
    const tensor_type_t w_shapes[] = {
        {ATTND_FP32, 1, {g}}, {ATTND_FP32, 2, {g, n}}, {ATTND_FP32, 3, {g, n_blocks, k_blocks}}};
    TRY(read_scaling(call, X_SCALE, x_shapes, &problem->x_scaling));
    call->job->operands[X_SCALE].is_shared = problem->x_scaling == ATTND_SCALE_TENSOR;
    return read_scaling(call, W_SCALE, w_shapes, &problem->w_scaling);
}

static attnd_status_t check(call_t *call) {
    problem_t *problem = call->settings;
    const parameter_t *out = &call->parameters[OUT_DATATYPE];
    problem->dtype = call->dtype;
    problem->fast_accum = call->parameters[FAST_ACCUM].flag;
    if (out->is_given)
        problem->out_dtype = dtype_parse(call->op->parameters[OUT_DATATYPE].choices[out->integer]);
    else
        problem->out_dtype = call->dtype == ATTND_FP8_E4M3 ? ATTND_BF16 : call->dtype;
    TRY(read_sizes(call, problem));
    TRY(check_segments(call));
    TRY(read_scalings(call, problem));

    call->args[Y].type.dtype = problem->out_dtype;
    call->args[Y].type.sides[1] = problem->n;
    call->job->flops = 2.0 * SIZE(call, TOKENS) * problem->n * problem->k;
    call->may_merge = call->args[W].carrier == RESIDENT && !call->batch_invariant;
    return ATTND_OK;
}

static attnd_status_t plan(batch_t *batch) {
    problem_t problem = *(const problem_t *)batch_settings(batch);
    problem.m = batch_total(batch, TOKENS);
    problem.num_segments = batch_total(batch, SEQUENCES);
    TRY(join_indices(batch, SEG_INDPTR, AS_INDPTR | FOR_DEVICE, &problem.expected_indptr));
    TRY(join_indices(batch, WEIGHT_INDICES, FOR_DEVICE, NULL));
    return attnd_grouped_gemm_plan(batch->plan, &problem);
}

static attnd_status_t run(batch_t *batch, const attnd_launch_t *launch) {
    attnd_grouped_gemm_tensors_t tensors = {
        .x = batch->data[X],
        .w = batch->data[W],
        .seg_indptr = batch->data[SEG_INDPTR],
        .weight_indices = batch->data[WEIGHT_INDICES],
        .x_scale = batch->data[X_SCALE],
        .w_scale = batch->data[W_SCALE],
        .y = batch->data[Y],
    };
    return attnd_grouped_gemm_run(batch->plan, &tensors, launch);
}

/* clang-format off */
const op_t op_grouped_gemm = {
    .name = "grouped_gemm",
    .tensors = {
        [X] = {"x", DT_HALF | DT(FP8_E4M3), {TOKENS, HIDDEN}, MAIN_TYPE},
        [W] = {"w", DT_HALF | DT(FP8_E4M3), {EXPERTS, ANY, ANY}, MAIN_TYPE | SHARED},
        [SEG_INDPTR] = {"seg_indptr", DT_INDEX, {ANY}, INDICES},
        [WEIGHT_INDICES] = {"weight_indices", DT_INDEX, {ANY}, INDICES | OPTIONAL},
        [X_SCALE] = {"x_scale", DT(FP32), .flags = OPTIONAL},
        [W_SCALE] = {"w_scale", DT(FP32), .flags = SHARED | OPTIONAL},
        [Y] = {"y", DT_HALF | DT(FP32), {TOKENS, ANY}, OUTPUT},
    },
    .parameters = {
        [OUT_DATATYPE] = {"out_datatype", IS_CHOICE, .choices = CHOICES("FP16", "BF16", "FP32")},
        [W_LAYOUT] = {"w_layout", IS_CHOICE, .choices = CHOICES("nk", "kn")},
        [FAST_ACCUM] = {"fast_accum", .kind = IS_FLAG},
    },
    .settings_bytes = sizeof(problem_t),
    .check = check,
    .runner = {.plan = plan, .run = run},
};
/* clang-format on */
