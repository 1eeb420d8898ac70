/* moe: a mixture-of-experts feed-forward layer, from routing to the weighted sum. */
#include "kernels/moe/moe.h"
#include "api/ops/indices.h"
#include "kernels/gemm/gemm.h"

#include <float.h>
#include <inttypes.h>

enum {
    X,
    TOPK_IDS,
    TOPK_WEIGHTS,
    W_GATE_UP,
    W_DOWN,
    GATE_UP_SCALE,
    DOWN_SCALE,
    B_GATE_UP,
    B_DOWN,
    Y
};
enum { WEIGHT_FORMAT, GATE_INTERLEAVED, ALPHA, LIMIT, OFFSET, QUANTIZE_ACTIVATIONS, EXPERT_OFFSET };
enum { FORMAT_AUTO, FORMAT_MXFP4 };

#define DT_BYTES (DT(UINT8) | DT(INT8))
#define DT_EXPONENTS (DT(UINT8) | DT(FP8_E8M0))
#define DT_BLOCK_SCALES (DT(FP32) | DT(BF16))

typedef attnd_moe_problem_t problem_t;

static attnd_dtype_t dtype_of(const call_t *call, int slot) {
    return call->args[slot].type.dtype;
}

/* Where both are given. */
static attnd_status_t check_same_dtype(const call_t *call, int slot, int other) {
    if (!call_has(call, slot) || !call_has(call, other) ||
        dtype_of(call, slot) == dtype_of(call, other))
        return ATTND_OK;
    return INVALID("%s is %s, but %s is %s; use one type", slot_name(call, slot),
                   attnd_dtype_name(dtype_of(call, slot)), slot_name(call, other),
                   attnd_dtype_name(dtype_of(call, other)));
}

static attnd_status_t read_format(const call_t *call, problem_t *problem) {
    attnd_dtype_t dtype = dtype_of(call, W_GATE_UP);
    bool is_mxfp4 = call->parameters[WEIGHT_FORMAT].integer == FORMAT_MXFP4;
    if (is_mxfp4 != dtype_in(dtype, DT_BYTES))
        return INVALID(
            "w_gate_up is %s; weight_format mxfp4 goes with UINT8 weights, and only with those",
            attnd_dtype_name(dtype));
    problem->weight_format = is_mxfp4                  ? ATTND_WEIGHTS_MXFP4
                             : dtype == ATTND_FP8_E4M3 ? ATTND_WEIGHTS_FP8_BLOCK
                                                       : ATTND_WEIGHTS_PLAIN;
    if (problem->weight_format == ATTND_WEIGHTS_PLAIN)
        TRY(check_same_dtype(call, W_GATE_UP, X));
    problem->quantize_activations = call->parameters[QUANTIZE_ACTIVATIONS].flag;
    if (problem->quantize_activations && problem->weight_format != ATTND_WEIGHTS_FP8_BLOCK)
        return INVALID(
            "quantize_activations is set, but w_gate_up is %s; it needs FP8_E4M3 weights",
            attnd_dtype_name(dtype));
    return check_same_dtype(call, W_DOWN, W_GATE_UP);
}

/* The K of weights [E, N, K], or of MXFP4 bytes [E, N, K/2] or [E, N, K/32, 16]. */
static attnd_status_t read_depth(const call_t *call, int slot, const problem_t *problem,
                                 int64_t *depth) {
    const tensor_type_t *type = &call->args[slot].type;
    bool is_mxfp4 = problem->weight_format == ATTND_WEIGHTS_MXFP4;
    bool has_groups = is_mxfp4 && type->rank == 4 && type->sides[3] == GEMM_MXFP4_GROUP / 2;
    if (type->rank != 3 && !has_groups)
        return refuse_shape(call, slot, "use [experts, N, %s]",
                            is_mxfp4 ? "K/2] or [experts, N, K/32, 16" : "K");
    *depth = min64(type->sides[2], INT32_MAX) * (has_groups ? GEMM_MXFP4_GROUP : is_mxfp4 ? 2 : 1);
    return ATTND_OK;
}

static attnd_status_t read_sizes(const call_t *call, problem_t *problem) {
    const int64_t *gate_up = call->args[W_GATE_UP].type.sides,
                  *down = call->args[W_DOWN].type.sides;
    int64_t hidden = SIZE(call, HIDDEN), depth = 0, inner = 0;
    int multiple = moe_width_multiple(problem->weight_format);
    TRY(read_depth(call, W_GATE_UP, problem, &depth));
    TRY(read_depth(call, W_DOWN, problem, &inner));
    if (depth != hidden)
        return refuse_shape(call, W_GATE_UP,
                            "its rows must hold hidden = %" PRId64 " values, as in x", hidden);
    if (down[0] != gate_up[0] || down[1] != hidden)
        return refuse_shape(call, W_DOWN,
                            "use [experts, hidden, ...] with experts = %" PRId64
                            ", as in w_gate_up, and hidden = %" PRId64 ", as in x",
                            gate_up[0], hidden);
    if (gate_up[1] != 2 * inner)
        return refuse_shape(call, W_GATE_UP,
                            "use [experts, 2 intermediate, hidden] with intermediate = %" PRId64
                            ", as in w_down",
                            inner);
    if (down[0] == 0 || hidden == 0 || hidden % multiple || inner == 0 || inner % multiple)
        return refuse_shape(call, W_DOWN,
                            "use one or more experts, whose sides are positive multiples of %d",
                            multiple);
    if (SIZE(call, TOP_K) == 0)
        return refuse_shape(call, TOPK_IDS, "use a top_k of 1 or more");
    problem->top_k = SIZE(call, TOP_K);
    problem->num_experts = (int32_t)min64(down[0], INT32_MAX);
    problem->hidden_size = (int32_t)hidden;
    problem->intermediate_size = (int32_t)min64(inner, INT32_MAX);
    return ATTND_OK;
}

static attnd_status_t check_shape(const call_t *call, int slot, tensor_type_t wanted) {
    wanted.dtype = dtype_of(call, slot);
    if (!call_has(call, slot) || tensor_same_type(&call->args[slot].type, &wanted))
        return ATTND_OK;
    return refuse_shape(call, slot, "use %s for these weights", shape_text(&wanted).text);
}

static attnd_status_t check_scales(const call_t *call, int slot, const problem_t *problem,
                                   int64_t n, int64_t k) {
    const char *name = slot_name(call, slot);
    if (problem->weight_format == ATTND_WEIGHTS_PLAIN)
        return call_has(call, slot)
                   ? INVALID("%s is given, but the weights are not quantised", name)
                   : ATTND_OK;
    if (!call_has(call, slot))
        return INVALID("input %s is missing; quantised weights need their scales", name);
    bool is_mxfp4 = problem->weight_format == ATTND_WEIGHTS_MXFP4;
    if (!dtype_in(dtype_of(call, slot), is_mxfp4 ? DT_EXPONENTS : DT_BLOCK_SCALES))
        return INVALID("%s is %s; use %s", name, attnd_dtype_name(dtype_of(call, slot)),
                       is_mxfp4 ? "UINT8 or FP8_E8M0 for MXFP4" : "FP32 or BF16 for FP8 blocks");
    int64_t rows = is_mxfp4 ? n : ceil_div(n, GEMM_SCALE_BLOCK);
    int64_t columns = ceil_div(k, is_mxfp4 ? GEMM_MXFP4_GROUP : GEMM_SCALE_BLOCK);
    return check_shape(call, slot,
                       (tensor_type_t){.rank = 3, {problem->num_experts, rows, columns}});
}

static attnd_status_t read_scales_and_biases(const call_t *call, problem_t *problem) {
    int64_t experts = problem->num_experts, hidden = problem->hidden_size,
            inner = problem->intermediate_size;
    TRY(check_scales(call, GATE_UP_SCALE, problem, 2 * inner, hidden));
    TRY(check_scales(call, DOWN_SCALE, problem, hidden, inner));
    if (problem->weight_format == ATTND_WEIGHTS_FP8_BLOCK) {
        TRY(check_same_dtype(call, DOWN_SCALE, GATE_UP_SCALE));
        problem->scale_dtype = dtype_of(call, DOWN_SCALE);
    }
    TRY(check_shape(call, B_GATE_UP, (tensor_type_t){.rank = 2, {experts, 2 * inner}}));
    TRY(check_shape(call, B_DOWN, (tensor_type_t){.rank = 2, {experts, hidden}}));
    problem->bias_dtype = dtype_of(call, call_has(call, B_GATE_UP) ? B_GATE_UP : B_DOWN);
    return check_same_dtype(call, B_DOWN, B_GATE_UP);
}

static attnd_status_t check(call_t *call) {
    problem_t *problem = call->settings;
    const parameter_t *parameters = call->parameters;
    TRY(read_format(call, problem));
    TRY(read_sizes(call, problem));
    TRY(read_scales_and_biases(call, problem));
    TRY(check_indices(call, TOPK_IDS, -1,
                      parameters[EXPERT_OFFSET].is_given ? INT32_MAX : problem->num_experts - 1));

    problem->dtype = call->dtype;
    problem->gate_interleaved = parameters[GATE_INTERLEAVED].flag;
    problem->activation_alpha = parameters[ALPHA].real;
    problem->activation_limit = parameters[LIMIT].real;
    problem->activation_offset = parameters[OFFSET].real;
    problem->expert_offset = (int32_t)parameters[EXPERT_OFFSET].integer;
    call->job->flops = 6.0 * (double)call->args[TOPK_IDS].count * problem->hidden_size *
                       problem->intermediate_size;
    call->may_merge = call->args[W_GATE_UP].carrier == RESIDENT &&
                      call->args[W_DOWN].carrier == RESIDENT && !call->batch_invariant;
    return ATTND_OK;
}

static attnd_status_t plan(batch_t *batch) {
    problem_t problem = *(const problem_t *)batch_settings(batch);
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
        .w_gate_up_scale = batch->data[GATE_UP_SCALE],
        .w_down_scale = batch->data[DOWN_SCALE],
        .b_gate_up = batch->data[B_GATE_UP],
        .b_down = batch->data[B_DOWN],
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
        [W_GATE_UP] = {"w_gate_up", DT_HALF | DT(FP8_E4M3) | DT_BYTES, {EXPERTS, ANY, HIDDEN}, SHARED | ANY_RANK},
        [W_DOWN] = {"w_down", DT_HALF | DT(FP8_E4M3) | DT_BYTES, {EXPERTS, HIDDEN, INNER}, SHARED | ANY_RANK},
        [GATE_UP_SCALE] = {"w_gate_up_scale", DT_BLOCK_SCALES | DT_EXPONENTS, {ANY, ANY, ANY}, SHARED | OPTIONAL},
        [DOWN_SCALE] = {"w_down_scale", DT_BLOCK_SCALES | DT_EXPONENTS, {ANY, ANY, ANY}, SHARED | OPTIONAL},
        [B_GATE_UP] = {"b_gate_up", DT_HALF | DT(FP32), {ANY, ANY}, SHARED | OPTIONAL},
        [B_DOWN] = {"b_down", DT_HALF | DT(FP32), {ANY, ANY}, SHARED | OPTIONAL},
        [Y] = {"y", DT_HALF, {TOKENS, HIDDEN}, OUTPUT | MAIN_TYPE},
    },
    .parameters = {
        [WEIGHT_FORMAT] = {"weight_format", IS_CHOICE, .choices = CHOICES("auto", "mxfp4")},
        [GATE_INTERLEAVED] = {"gate_interleaved", .kind = IS_FLAG},
        [ALPHA] = {"activation_alpha", IS_REAL, FLT_MIN, FLT_MAX, .wanted = "a positive number"},
        [LIMIT] = {"activation_limit", IS_REAL, 0, FLT_MAX, .wanted = "a positive number, or 0 for none"},
        [OFFSET] = {"activation_offset", IS_REAL, -FLT_MAX, FLT_MAX, .wanted = "a finite number"},
        [QUANTIZE_ACTIVATIONS] = {"quantize_activations", .kind = IS_FLAG},
        [EXPERT_OFFSET] = {"expert_offset", IS_INTEGER, .low = 0, .high = 1 << 30},
    },
    .settings_bytes = sizeof(problem_t),
    .check = check,
    .runner = {.plan = plan, .run = run},
};
/* clang-format on */
