#include "kernels/reference/fmha.h"
#include "cli/bench/suite.h"
#include "core/random.h"

typedef struct {
    int backward;
    int batch_size, seq_len, num_heads, head_dim;
    attnd_dtype_t dtype;
    double p_dropout;
    int causal, ragged;
} shape_t;

typedef struct {
    fmha_case_t c;
    const shape_t *shape;
} state_t;

static const flag_t flags[] = {
    SWITCH_FLAG(shape_t, backward, "time the backward pass"),
    INT_FLAG(shape_t, batch_size, 1, 1 << 16, "sequences"),
    INT_FLAG(shape_t, seq_len, 1, 1 << 14, "tokens in each"),
    INT_FLAG(shape_t, num_heads, 1, 1024, "heads"),
    INT_FLAG(shape_t, head_dim, 32, 128, "head size, a power of two"),
    DTYPE_FLAG(shape_t, dtype, DT_HALF, "data type"),
    REAL_FLAG(shape_t, p_dropout, 0, 0.99, "share of the probabilities to drop"),
    SWITCH_FLAG(shape_t, causal, "hide later keys"),
    SWITCH_FLAG(shape_t, ragged, "draw lengths evenly from 1 to --seq-len"),
};

static void list(shapes_t *shapes, bool on_gpu) {
    static const int gpu_sizes[][2] = {{32, 128}, {32, 256}, {32, 384}, {32, 512}, {2, 512}};
    static const int cpu_sizes[][2] = {{2, 128}, {1, 256}};
    size_t count = on_gpu ? COUNT_OF(gpu_sizes) : COUNT_OF(cpu_sizes);
    for (int backward = 0; backward < 2; backward++) {
        for (size_t i = 0; i < count; i++) {
            const int *size = on_gpu ? gpu_sizes[i] : cpu_sizes[i];
            shapes_add(shapes, &(shape_t){backward, size[0], size[1], 16, 64, ATTND_FP16, 0.1,
                                          .causal = false});
        }
    }
}

/* The forward pass is two products and moves Q, K, V and O. The backward pass is five products,
 * and moves those and their gradients. */
static void add_cost(cost_t *cost, const shape_t *shape, double length) {
    double elements = length * shape->num_heads * shape->head_dim;
    cost->flop += (shape->backward ? 5 : 2) * (shape->causal ? 1 : 2) * length * elements;
    cost->bytes += (shape->backward ? 8 : 4) * elements * (double)dtype_size(shape->dtype);
}

static attnd_status_t prepare(fixture_t *fixture, const void *given, void *memory, cost_t *cost) {
    const shape_t *shape = given;
    state_t *state = memory;
    int32_t *lengths, *cu_seqlens;
    TRY(FIXTURE_ARRAY(fixture, lengths, shape->batch_size));
    for (int b = 0; b < shape->batch_size; b++) {
        lengths[b] = (int32_t)random_between(&fixture->rng, shape->ragged ? 1 : shape->seq_len,
                                             shape->seq_len);
        add_cost(cost, shape, lengths[b]);
    }
    TRY(fixture_indptr(fixture, lengths, shape->batch_size, &cu_seqlens));
    state->shape = shape;
    state->c.problem = (attnd_fmha_problem_t){
        .dtype = shape->dtype,
        .num_heads = shape->num_heads,
        .head_dim = shape->head_dim,
        .sm_scale = 1 / sqrtf((float)shape->head_dim),
        .causal = shape->causal,
        .p_dropout = (float)shape->p_dropout,
        .seed = random_next(&fixture->rng),
        .batch_size = shape->batch_size,
        .cu_seqlens = cu_seqlens,
    };
    TRY(attnd_fmha_fwd_plan(fixture->plan, &state->c.problem));
    TRY(fixture_load_plan(fixture));
    TRY(fmha_case_make(fixture, &state->c, false));
    return shape->backward ? fmha_case_forward(fixture, &state->c) : ATTND_OK;
}

static attnd_status_t plan(fixture_t *fixture, void *memory) {
    const state_t *state = memory;
    return state->shape->backward ? attnd_fmha_bwd_plan(fixture->plan, &state->c.problem)
                                  : attnd_fmha_fwd_plan(fixture->plan, &state->c.problem);
}

static attnd_status_t run(fixture_t *fixture, void *memory) {
    const state_t *state = memory;
    return state->shape->backward ? fmha_case_backward(fixture, &state->c)
                                  : fmha_case_forward(fixture, &state->c);
}

static attnd_status_t check(fixture_t *fixture, void *memory) {
    state_t *state = memory;
    (void)fixture;
    return fmha_case_check(&state->c, state->shape->backward, state->shape->seq_len > 512 ? 1 : 2);
}

SUITE(fmha, state_t, plan,
      "Training attention over packed QKV with dropout, forward and backward.");
