#include "kernels/reference/split.h"
#include "cli/bench/suite.h"

typedef struct {
    int num_tokens, num_heads, head_dim;
    attnd_dtype_t dtype;
    int transposed;
} shape_t;

static const flag_t flags[] = {
    INT_FLAG(shape_t, num_tokens, 1, 1 << 24, "tokens"),
    INT_FLAG(shape_t, num_heads, 1, 1024, "heads in each of q, k and v"),
    INT_FLAG(shape_t, head_dim, 1, 4096, "head size"),
    DTYPE_FLAG(shape_t, dtype, DT_HALF | DT(FP32), "data type"),
    SWITCH_FLAG(shape_t, transposed, "the input is [width, tokens]"),
};

static void list(shapes_t *shapes, bool on_gpu) {
    static const attnd_dtype_t dtypes[] = {ATTND_BF16, ATTND_FP32};
    for (size_t i = 0; i < COUNT_OF(dtypes); i++)
        for (int transposed = 0; transposed < 2; transposed++)
            shapes_add(shapes, &(shape_t){on_gpu ? 8192 : 256, 16, 128, dtypes[i], transposed});
}

static attnd_status_t prepare(fixture_t *fixture, const void *given, void *state, cost_t *cost) {
    const shape_t *shape = given;
    split_case_t *c = state;
    int64_t width = (int64_t)shape->num_heads * shape->head_dim;
    c->split = (attnd_qkv_split_t){
        .dtype = shape->dtype,
        .num_tokens = shape->num_tokens,
        .q_width = width,
        .k_width = width,
        .v_width = width,
        .token_stride = shape->transposed ? 1 : 3 * width,
        .column_stride = shape->transposed ? shape->num_tokens : 1,
    };
    cost->bytes = 2.0 * shape->num_tokens * 3 * (double)width * (double)dtype_size(shape->dtype);
    return split_case_make(fixture, c, false);
}

static attnd_status_t run(fixture_t *fixture, void *state) {
    const split_case_t *c = state;
    return attnd_qkv_split(fixture->device, &c->split, fixture->launch.stream);
}

static attnd_status_t check(fixture_t *fixture, void *state) {
    (void)fixture;
    return split_case_check(state, 32);
}

SUITE(split, split_case_t, NULL, "Splits fused QKV rows into three tensors.");
