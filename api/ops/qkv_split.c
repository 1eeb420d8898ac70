/* qkv_split: a fused projection's rows into q, k and v, bit for bit. */
#include "api/ops/indices.h"

#include <inttypes.h>

enum { MIXED_QKV, Q, K, V };
enum { NUM_Q_HEADS, NUM_K_HEADS, NUM_V_HEADS, HEAD_Q, HEAD_K, HEAD_V, TRANSPOSED };
enum { MAX_WIDTH = 1 << 28 };

static attnd_status_t check(call_t *call) {
    static const axis_t axes[] = {HEADS, KV_HEADS, VALUE_HEADS, HEAD_DIM, KEY_DIM, VALUE_DIM};
    const parameter_t *given = call->parameters;
    for (int i = NUM_Q_HEADS; i <= HEAD_V; i++)
        SIZE(call, axes[i]) = (int32_t)given[i].integer;

    attnd_qkv_split_t *split = call->settings;
    split->dtype = call->dtype;
    split->q_width = given[NUM_Q_HEADS].integer * given[HEAD_Q].integer;
    split->k_width = given[NUM_K_HEADS].integer * given[HEAD_K].integer;
    split->v_width = given[NUM_V_HEADS].integer * given[HEAD_V].integer;
    int64_t width = split->q_width + split->k_width + split->v_width;
    const int64_t *sides = call->args[MIXED_QKV].type.sides;
    bool transposed = given[TRANSPOSED].flag;
    if (sides[!transposed] != width)
        return refuse_shape(call, MIXED_QKV,
                            "use %s with width = %" PRId64 ", the sum of the heads' sizes",
                            transposed ? "[width, tokens]" : "[tokens, width]", width);
    if (width > MAX_WIDTH)
        return refuse_shape(call, MIXED_QKV, "use a width of at most %d", MAX_WIDTH);
    SIZE(call, TOKENS) = (int32_t)sides[transposed];
    split->token_stride = transposed ? 1 : width;
    split->column_stride = transposed ? SIZE(call, TOKENS) : 1;
    call->may_merge = !transposed;
    return ATTND_OK;
}

static attnd_status_t run(batch_t *batch, const attnd_launch_t *launch) {
    attnd_qkv_split_t split = *(const attnd_qkv_split_t *)batch_settings(batch);
    int64_t first;
    split.num_tokens = batch_slice_rows(batch, launch, batch_total(batch, TOKENS), &first);
    int64_t skipped = first * (int64_t)dtype_size(split.dtype);
    split.mixed_qkv = (char *)batch->data[MIXED_QKV] + skipped * split.token_stride;
    split.q = (char *)batch->data[Q] + skipped * split.q_width;
    split.k = (char *)batch->data[K] + skipped * split.k_width;
    split.v = (char *)batch->data[V] + skipped * split.v_width;
    batch->kernel = device_is_gpu(batch->device) ? "portable_qkv_split" : "cpu_qkv_split";
    return attnd_qkv_split(batch->device, &split, launch->stream);
}

#define DT_SPLIT (DT_HALF | DT(FP32))

/* clang-format off */
const op_t op_qkv_split = {
    .name = "qkv_split",
    .tensors = {
        [MIXED_QKV] = {"mixed_qkv", DT_SPLIT, {ANY, ANY}, MAIN_TYPE},
        [Q] = {"q", DT_SPLIT, {1, TOKENS, HEADS, HEAD_DIM}, OUTPUT | MAIN_TYPE},
        [K] = {"k", DT_SPLIT, {1, TOKENS, KV_HEADS, KEY_DIM}, OUTPUT | MAIN_TYPE},
        [V] = {"v", DT_SPLIT, {1, TOKENS, VALUE_HEADS, VALUE_DIM}, OUTPUT | MAIN_TYPE},
    },
    .parameters = {
        [NUM_Q_HEADS] = {"num_q_heads", IS_INTEGER, 1, MAX_WIDTH, .is_required = true},
        [NUM_K_HEADS] = {"num_k_heads", IS_INTEGER, 1, MAX_WIDTH, .is_required = true},
        [NUM_V_HEADS] = {"num_v_heads", IS_INTEGER, 1, MAX_WIDTH, .is_required = true},
        [HEAD_Q] = {"head_q", IS_INTEGER, 1, MAX_WIDTH, .is_required = true},
        [HEAD_K] = {"head_k", IS_INTEGER, 1, MAX_WIDTH, .is_required = true},
        [HEAD_V] = {"head_v", IS_INTEGER, 1, MAX_WIDTH, .is_required = true},
        [TRANSPOSED] = {"transposed", .kind = IS_FLAG},
    },
    .settings_bytes = sizeof(attnd_qkv_split_t),
    .check = check,
    .runner = {.run = run, .slices_by_rows = true},
};
/* clang-format on */
