#include "kernels/reference/moe.h"
#include "cli/bench/suite.h"
#include "core/random.h"

typedef struct {
    int num_experts, top_k, hidden_size, intermediate_size, num_tokens;
    attnd_dtype_t dtype;
    attnd_weight_format_t weights;
    int quantize_activations;
} shape_t;

static const flag_t flags[] = {
    INT_FLAG(shape_t, num_experts, 1, 1 << 16, "experts"),
    INT_FLAG(shape_t, top_k, 1, 256, "experts of each token, chosen at random"),
    INT_FLAG(shape_t, hidden_size, 8, 1 << 20, "width of x and y"),
    INT_FLAG(shape_t, intermediate_size, 8, 1 << 20, "width of an expert's activations"),
    INT_FLAG(shape_t, num_tokens, 1, 1 << 20, "tokens"),
    DTYPE_FLAG(shape_t, dtype, DT_HALF, "type of x and y"),
    CHOICE_FLAG(shape_t, weights, "plain|fp8|mxfp4",
                "format of the weights; mxfp4 is gpt-oss's layer, with biases"),
    SWITCH_FLAG(shape_t, quantize_activations, "round x and the activations to FP8 too"),
};

static void list(shapes_t *shapes, bool on_gpu) {
    static const shape_t workloads[] = {
        {128, 8, 2048, 768, 64, .dtype = ATTND_BF16},
        {128, 8, 2048, 768, 4096, .dtype = ATTND_BF16},
        {8, 2, 4096, 14336, 64, .dtype = ATTND_BF16},
        {8, 2, 4096, 14336, 4096, .dtype = ATTND_BF16},
        {128, 4, 2880, 2880, 1, ATTND_BF16, .weights = ATTND_WEIGHTS_MXFP4},
        {128, 4, 2880, 2880, 64, ATTND_BF16, .weights = ATTND_WEIGHTS_MXFP4},
        {128, 4, 2880, 2880, 8192, ATTND_BF16, .weights = ATTND_WEIGHTS_MXFP4},
        {256, 8, 2048, 512, 1, ATTND_BF16, .weights = ATTND_WEIGHTS_FP8_BLOCK},
        {256, 8, 2048, 512, 64, ATTND_BF16, .weights = ATTND_WEIGHTS_FP8_BLOCK},
        {256, 8, 2048, 512, 8192, ATTND_BF16, .weights = ATTND_WEIGHTS_FP8_BLOCK},
        {256, 8, 2048, 512, 8192, ATTND_BF16, ATTND_WEIGHTS_FP8_BLOCK, true},
    };
    static const shape_t small[] = {
        {8, 2, 512, 768, 8, .dtype = ATTND_BF16},
        {8, 2, 512, 768, 256, .dtype = ATTND_BF16},
    };
    for (size_t i = 0; i < (on_gpu ? COUNT_OF(workloads) : COUNT_OF(small)); i++)
        shapes_add(shapes, on_gpu ? &workloads[i] : &small[i]);
}

/* Gives each token different experts, and counts those that any token has. */
static attnd_status_t route(fixture_t *fixture, const shape_t *shape, int32_t *ids, int *num_used) {
    int32_t *latest_token; /* of each expert, from 1 */
    TRY(FIXTURE_ARRAY(fixture, latest_token, shape->num_experts));
    for (int32_t token = 1; token <= shape->num_tokens; token++) {
        for (int chosen = 0; chosen < shape->top_k;) {
            int32_t expert = (int32_t)random_between(&fixture->rng, 0, shape->num_experts - 1);
            if (latest_token[expert] == token)
                continue;
            *num_used += latest_token[expert] == 0;
            latest_token[expert] = token;
            *ids++ = expert;
            chosen++;
        }
    }
    return ATTND_OK;
}

static attnd_status_t prepare(fixture_t *fixture, const void *given, void *state, cost_t *cost) {
    const shape_t *shape = given;
    if (shape->top_k > shape->num_experts)
        return INVALID("top_k is %d; use at most num_experts, which is %d", shape->top_k,
                       shape->num_experts);
    moe_case_t *c = state;
    int32_t *ids;
    int num_used = 0;
    TRY(FIXTURE_ARRAY(fixture, ids, (int64_t)shape->num_tokens * shape->top_k));
    TRY(route(fixture, shape, ids, &num_used));
    c->ids = ids;
    c->problem = (attnd_moe_problem_t){.dtype = shape->dtype,
                                       .num_tokens = shape->num_tokens,
                                       .top_k = shape->top_k,
                                       .num_experts = shape->num_experts,
                                       .hidden_size = shape->hidden_size,
                                       .intermediate_size = shape->intermediate_size,
                                       .weight_format = shape->weights,
                                       .quantize_activations = shape->quantize_activations};
    if (shape->weights == ATTND_WEIGHTS_MXFP4)
        moe_case_like_gpt_oss(c);
    static const double weight_bytes[] = {2, 1, 17.0 / 32};
    double expert_size = 3.0 * shape->hidden_size * shape->intermediate_size;
    cost->flop = 2 * expert_size * shape->num_tokens * shape->top_k;
    cost->bytes = num_used * expert_size * weight_bytes[shape->weights] +
                  4.0 * shape->num_tokens * shape->hidden_size;
    return moe_case_make(fixture, c);
}

static attnd_status_t plan(fixture_t *fixture, void *state) {
    const moe_case_t *c = state;
    return attnd_moe_plan(fixture->plan, &c->problem);
}

static attnd_status_t run(fixture_t *fixture, void *state) {
    const moe_case_t *c = state;
    return attnd_moe_run(fixture->plan, &c->tensors, &fixture->launch);
}

/* Few tokens are checked, because the reference reads the whole of each token's experts. */
static attnd_status_t check(fixture_t *fixture, void *state) {
    (void)fixture;
    return moe_case_check(state, 1, 128);
}

SUITE(moe, moe_case_t, plan, "Runs tokens through a mixture-of-experts layer.");
