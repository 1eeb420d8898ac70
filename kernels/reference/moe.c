#include "kernels/reference/moe.h"

#include "core/random.h"
#include "kernels/reference/gemm.h"

#include <inttypes.h>
#include <string.h>

/* The activations, each expert's output and y are rounded, each for about half a roundoff in the
 * norm. The rest is room for rows whose terms cancel. */
enum { ROUNDINGS = 3 };

attnd_status_t moe_case_make(fixture_t *fixture, moe_case_t *c) {
    const attnd_moe_problem_t *p = &c->problem;
    int64_t slots = (int64_t)p->num_tokens * p->top_k,
            rows = (int64_t)p->num_tokens * p->hidden_size;
    int64_t matrices = (int64_t)p->num_experts * p->hidden_size * p->intermediate_size;
    TRY(FIXTURE_ARRAY(fixture, c->weights, slots));
    for (int64_t i = 0; i < slots; i++)
        c->weights[i] =
            c->ids[i] < 0 ? NAN : (float)random_between(&fixture->rng, 100, 1000) / 1000;
    buffer_t ids, weights;
    TRY(buffer_from(fixture, &ids, ATTND_INT32, slots, c->ids));
    TRY(buffer_from(fixture, &weights, ATTND_FP32, slots, c->weights));
    TRY(buffer_random(fixture, &c->x, p->dtype, rows, 1));
    TRY(buffer_random(fixture, &c->w_gate_up, p->dtype, 2 * matrices,
                      1 / sqrtf((float)p->hidden_size)));
    TRY(buffer_random(fixture, &c->w_down, p->dtype, matrices,
                      1 / sqrtf((float)p->intermediate_size)));
    TRY(buffer_poisoned(fixture, &c->y, p->dtype, rows));
    c->tensors = (attnd_moe_tensors_t){.x = c->x.data,
                                       .topk_ids = ids.data,
                                       .topk_weights = weights.data,
                                       .w_gate_up = c->w_gate_up.data,
                                       .w_down = c->w_down.data,
                                       .y = c->y.data};
    return ATTND_OK;
}

static void activate(const moe_case_t *c, int64_t expert, const double *x, double *activations) {
    int64_t k = c->problem.hidden_size, inner = c->problem.intermediate_size;
    for (int64_t i = 0; i < inner; i++) {
        double gate = buffer_dot(&c->w_gate_up, (2 * expert * inner + i) * k, x, k);
        double up = buffer_dot(&c->w_gate_up, ((2 * expert + 1) * inner + i) * k, x, k);
        activations[i] = gate / (1 + exp(-gate)) * up;
    }
}

attnd_status_t moe_case_check(moe_case_t *c, int64_t token_samples, int64_t columns) {
    const attnd_moe_problem_t *p = &c->problem;
    int64_t k = p->hidden_size, inner = p->intermediate_size;
    comparison_t y = compare_rows("y", ROUNDINGS * unit_roundoff(p->dtype), 0);
    columns = min64(columns, k);
    double *x, *activations, *want;
    TRY(FIXTURE_ARRAY(c->x.fixture, x, k));
    TRY(FIXTURE_ARRAY(c->x.fixture, activations, inner));
    TRY(FIXTURE_ARRAY(c->x.fixture, want, columns));
    for (int64_t i = 0; i < min64(token_samples, p->num_tokens); i++) {
        int64_t token = sample_row(i, token_samples, p->num_tokens);
        int64_t first = (int64_t)(mix64((uint64_t)i + 1) % (uint64_t)(k - columns + 1));
        buffer_read(&c->x, token * k, k, x);
        memset(want, 0, (size_t)columns * sizeof *want);
        for (int64_t slot = token * p->top_k; slot < (token + 1) * p->top_k; slot++) {
            int64_t expert = c->ids[slot];
            if (expert < 0)
                continue;
            activate(c, expert, x, activations);
            for (int64_t j = 0; j < columns; j++)
                want[j] +=
                    c->weights[slot] *
                    buffer_dot(&c->w_down, (expert * k + first + j) * inner, activations, inner);
        }
        compare_row(&y, &c->y, token * k + first, want, columns, "token %" PRId64, token);
    }
    return p->num_tokens == 0 ? ATTND_OK : compare_verdict(&y);
}
