#include "kernels/reference/delta.h"
#include "cli/bench/suite.h"
#include "kernels/delta/delta.h"

typedef struct {
    int batch_size, seq_len, num_k_heads, num_v_heads, head_dim;
    attnd_dtype_t dtype;
    int per_channel, in_pages;
} shape_t;

static const flag_t flags[] = {
    INT_FLAG(shape_t, batch_size, 1, 1024, "sequences"),
    INT_FLAG(shape_t, seq_len, 1, 1 << 20, "new tokens in each"),
    INT_FLAG(shape_t, num_k_heads, 1, ATTND_DELTA_MAX_HEADS, "key heads"),
    INT_FLAG(shape_t, num_v_heads, 1, ATTND_DELTA_MAX_HEADS, "value heads"),
    INT_FLAG(shape_t, head_dim, 16, ATTND_DELTA_MAX_HEAD_DIM, "head size"),
    DTYPE_FLAG(shape_t, dtype, DT_HALF, "data type"),
    SWITCH_FLAG(shape_t, per_channel, "a decay for each key channel, as in KDA"),
    SWITCH_FLAG(shape_t, in_pages, "keep states in pages, as a cache does, and not in slots"),
};

static void list(shapes_t *shapes, bool on_gpu) {
    if (on_gpu) {
        const int shapes_of_gdn[][4] = {
            {1, 8192, 16, 32}, {1, 8192, 16, 16}, {8, 1024, 16, 32}, {8, 4096, 16, 64},
            {1, 32768, 2, 8},  {1, 512, 16, 32},  {1, 1, 16, 32},    {64, 1, 16, 32},
            {256, 1, 16, 32},  {64, 4, 16, 32},
        };
        for (size_t i = 0; i < COUNT_OF(shapes_of_gdn); i++) {
            const int *n = shapes_of_gdn[i];
            shapes_add(shapes, &(shape_t){n[0], n[1], n[2], n[3], 128, ATTND_BF16, false, false});
        }
        shapes_add(shapes, &(shape_t){1, 8192, 32, 32, 128, ATTND_BF16, true, false});
        for (int batch_size = 64; batch_size <= 256; batch_size *= 4)
            shapes_add(shapes, &(shape_t){batch_size, 1, 16, 32, 128, ATTND_BF16, false, true});
        return;
    }
    shapes_add(shapes, &(shape_t){1, 512, 16, 32, 128, ATTND_BF16, false, false});
    shapes_add(shapes, &(shape_t){1, 512, 32, 32, 128, ATTND_BF16, true, false});
    shapes_add(shapes, &(shape_t){1, 1, 16, 32, 128, ATTND_BF16, false, false});
    shapes_add(shapes, &(shape_t){16, 1, 16, 32, 128, ATTND_BF16, false, false});
}

static attnd_status_t prepare(fixture_t *fixture, const void *given, void *state, cost_t *cost) {
    const shape_t *shape = given;
    delta_case_t *c = state;
    int32_t *qo_indptr;
    TRY(delta_check_heads(shape->num_k_heads, shape->num_v_heads, shape->head_dim,
                          shape->head_dim));
    TRY(FIXTURE_ARRAY(fixture, qo_indptr, shape->batch_size + 1));
    for (int b = 0; b <= shape->batch_size; b++)
        qo_indptr[b] = b * shape->seq_len;
    c->problem = (attnd_gated_delta_problem_t){
        .dtype = shape->dtype,
        .num_k_heads = shape->num_k_heads,
        .num_v_heads = shape->num_v_heads,
        .head_dim_k = shape->head_dim,
        .head_dim_v = shape->head_dim,
        .batch = {.batch_size = shape->batch_size, .qo_indptr = qo_indptr},
        .decay_per_channel = shape->per_channel,
    };
    TRY(delta_case_make(fixture, c, true));
    /* Three products with S, and its decay. */
    cost->flop = 7.0 * qo_indptr[shape->batch_size] * (double)delta_state_size(&c->problem);
    cost->bytes =
        2.0 * (double)(c->mixed_qkv.count + c->a.count + c->b.count + c->o.count) +
        (shape->in_pages ? 1 : 2) * (double)(4 * c->state.count + 2 * c->conv_state.count);
    return shape->in_pages ? delta_case_move_to_pages(c) : ATTND_OK;
}

static attnd_status_t plan(fixture_t *fixture, void *state) {
    return attnd_gated_delta_plan(fixture->plan, &((delta_case_t *)state)->problem);
}

static attnd_status_t run(fixture_t *fixture, void *state) {
    return attnd_gated_delta_run(fixture->plan, &((delta_case_t *)state)->tensors,
                                 &fixture->launch);
}

static attnd_status_t check(fixture_t *fixture, void *state) {
    (void)fixture;
    return delta_case_check(state, 2);
}

SUITE(delta, delta_case_t, plan, "The gated delta rule, with its convolution.");
