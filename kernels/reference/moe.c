#include "kernels/reference/moe.h"

#include "core/random.h"
#include "kernels/reference/gemm.h"

#include <inttypes.h>
#include <string.h>

enum { FP8_BLOCK = 128, MXFP4_GROUP = 32 };

/* The activations, each expert's output and y are rounded, each for about half a roundoff in the
 * norm, and so are FP8 weights once they are scaled. The rest is room for rows whose terms cancel.
 */
enum { ROUNDINGS = 3, FP8_ROUNDINGS = 4 };

/* With FP8 activations, any small error moves a few of them to the neighbouring code. */
static const double QUANTIZED_TOLERANCE = 0.04;

void moe_case_like_gpt_oss(moe_case_t *c) {
    c->has_biases = c->problem.gate_interleaved = true;
    c->problem.activation_alpha = 1.702f;
    c->problem.activation_limit = 7;
    c->problem.activation_offset = 1;
}

static int64_t expert_of(const moe_case_t *c, int64_t slot) {
    int64_t expert = (int64_t)c->ids[slot] - c->problem.expert_offset;
    return expert < c->problem.num_experts ? expert : -1;
}

static attnd_status_t make_fp8_scales(fixture_t *fixture, const attnd_moe_problem_t *p,
                                      moe_matrix_t *m) {
    attnd_dtype_t dtype = p->scale_dtype ? p->scale_dtype : ATTND_FP32;
    int64_t count = p->num_experts * ceil_div(m->n, FP8_BLOCK) * ceil_div(m->k, FP8_BLOCK);
    TRY(buffer_poisoned(fixture, &m->scales, dtype, count));
    TRY(buffer_fetch(&m->scales));
    for (int64_t i = 0; i < count; i++)
        dtype_store(dtype, m->scales.host, i,
                    (float)random_between(&fixture->rng, 500, 1500) / 1000 / 50 /
                        sqrtf((float)m->k));
    return buffer_push(&m->scales);
}

static attnd_status_t make_mxfp4_scales(fixture_t *fixture, int64_t count, moe_matrix_t *m) {
    int least = 127 - (int)lround(log2(3 * sqrt((double)m->k))) - 2;
    TRY(buffer_poisoned(fixture, &m->scales, ATTND_UINT8, count));
    TRY(buffer_fetch(&m->scales));
    for (int64_t i = 0; i < count; i++)
        ((uint8_t *)m->scales.host)[i] = (uint8_t)(least + random_next(&fixture->rng) % 4);
    return buffer_push(&m->scales);
}

static attnd_status_t make_matrix(fixture_t *fixture, const moe_case_t *c, moe_matrix_t *m,
                                  int64_t n, int64_t k) {
    const attnd_moe_problem_t *p = &c->problem;
    int64_t count = p->num_experts * n * k;
    *m = (moe_matrix_t){.n = n, .k = k};
    if (c->has_biases)
        TRY(buffer_random(fixture, &m->biases, p->bias_dtype ? p->bias_dtype : p->dtype,
                          p->num_experts * n, 0.5f));
    if (p->weight_format == ATTND_WEIGHTS_PLAIN)
        return buffer_random(fixture, &m->w, p->dtype, count, 1 / sqrtf((float)k));
    if (p->weight_format == ATTND_WEIGHTS_FP8_BLOCK) {
        TRY(buffer_random(fixture, &m->w, ATTND_FP8_E4M3, count, 50));
        return make_fp8_scales(fixture, p, m);
    }
    TRY(buffer_random(fixture, &m->w, ATTND_FP8_E4M3, count / 2, 20));
    return make_mxfp4_scales(fixture, count / MXFP4_GROUP, m);
}

attnd_status_t moe_case_make(fixture_t *fixture, moe_case_t *c) {
    const attnd_moe_problem_t *p = &c->problem;
    int64_t slots = (int64_t)p->num_tokens * p->top_k,
            rows = (int64_t)p->num_tokens * p->hidden_size;
    TRY(FIXTURE_ARRAY(fixture, c->weights, slots));
    for (int64_t i = 0; i < slots; i++)
        c->weights[i] =
            expert_of(c, i) < 0 ? NAN : (float)random_between(&fixture->rng, 100, 1000) / 1000;
    buffer_t ids, weights;
    TRY(buffer_from(fixture, &ids, ATTND_INT32, slots, c->ids));
    TRY(buffer_from(fixture, &weights, ATTND_FP32, slots, c->weights));
    TRY(buffer_random(fixture, &c->x, p->dtype, rows, 1));
    TRY(make_matrix(fixture, c, &c->gate_up, 2L * p->intermediate_size, p->hidden_size));
    TRY(make_matrix(fixture, c, &c->down, p->hidden_size, p->intermediate_size));
    TRY(buffer_poisoned(fixture, &c->y, p->dtype, rows));
    c->tensors = (attnd_moe_tensors_t){.x = c->x.data,
                                       .topk_ids = ids.data,
                                       .topk_weights = weights.data,
                                       .w_gate_up = c->gate_up.w.data,
                                       .w_down = c->down.w.data,
                                       .y = c->y.data,
                                       .w_gate_up_scale = c->gate_up.scales.data,
                                       .w_down_scale = c->down.scales.data,
                                       .b_gate_up = c->gate_up.biases.data,
                                       .b_down = c->down.biases.data};
    return ATTND_OK;
}

/* One group of MXFP4 weights, from value `first` of all experts' on, times `x`. */
static double mxfp4_dot(const moe_matrix_t *m, int64_t first, const double *x) {
    static const double magnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    double bytes[MXFP4_GROUP / 2], sum = 0;
    buffer_read(&m->w, first / 2, COUNT_OF(bytes), bytes);
    for (int i = 0; i < MXFP4_GROUP; i++) {
        uint8_t byte = m->w.host ? ((const uint8_t *)m->w.host)[(first + i) / 2]
                                 : float_to_fp8((float)bytes[i / 2]);
        int code = byte >> i % 2 * 4 & 15;
        sum += (code & 8 ? -1 : 1) * magnitudes[code & 7] * x[i];
    }
    return ldexp(sum, ((const uint8_t *)m->scales.host)[first / MXFP4_GROUP] - 127);
}

/* A row of an expert's matrix times `x`, plus its bias. */
static double project(const moe_case_t *c, const moe_matrix_t *m, int64_t expert, int64_t row,
                      const double *x) {
    int64_t first = (expert * m->n + row) * m->k;
    double sum = c->has_biases ? buffer_at(&m->biases, expert * m->n + row) : 0;
    if (c->problem.weight_format == ATTND_WEIGHTS_PLAIN)
        return sum + buffer_dot(&m->w, first, x, m->k);
    if (c->problem.weight_format == ATTND_WEIGHTS_MXFP4) {
        for (int64_t k = 0; k < m->k; k += MXFP4_GROUP)
            sum += mxfp4_dot(m, first + k, x + k);
        return sum;
    }
    int64_t block =
        (expert * ceil_div(m->n, FP8_BLOCK) + row / FP8_BLOCK) * ceil_div(m->k, FP8_BLOCK);
    for (int64_t k = 0; k < m->k; k += FP8_BLOCK, block++)
        sum += buffer_at(&m->scales, block) *
               buffer_dot(&m->w, first + k, x + k, min64(FP8_BLOCK, m->k - k));
    return sum;
}

static void quantize_if_asked(const moe_case_t *c, double *values, int64_t count) {
    for (int64_t first = 0; c->problem.quantize_activations && first < count; first += FP8_BLOCK) {
        int64_t end = min64(first + FP8_BLOCK, count);
        double largest = 1e-10;
        for (int64_t i = first; i < end; i++)
            largest = fmax(largest, fabs(values[i]));
        float scale = (float)largest / 448; /* 16-bit values often tie, so round as FP32 does */
        for (int64_t i = first; i < end; i++)
            values[i] = (double)fp8_to_float(float_to_fp8((float)values[i] * (1 / scale))) * scale;
    }
}

static void activate(const moe_case_t *c, int64_t expert, const double *x, double *activations) {
    const attnd_moe_problem_t *p = &c->problem;
    int64_t inner = p->intermediate_size;
    double alpha = p->activation_alpha > 0 ? p->activation_alpha : 1;
    double limit = p->activation_limit > 0 ? p->activation_limit : INFINITY;
    for (int64_t i = 0; i < inner; i++) {
        double gate = project(c, &c->gate_up, expert, p->gate_interleaved ? 2 * i : i, x);
        double up = project(c, &c->gate_up, expert, p->gate_interleaved ? 2 * i + 1 : inner + i, x);
        gate = fmin(gate, limit);
        up = fmax(fmin(up, limit), -limit);
        activations[i] = gate / (1 + exp(-alpha * gate)) * (up + p->activation_offset);
    }
    quantize_if_asked(c, activations, inner);
}

static double tolerance(const attnd_moe_problem_t *p) {
    if (p->quantize_activations)
        return QUANTIZED_TOLERANCE;
    return (p->weight_format == ATTND_WEIGHTS_FP8_BLOCK ? FP8_ROUNDINGS : ROUNDINGS) *
           unit_roundoff(p->dtype);
}

attnd_status_t moe_case_check(moe_case_t *c, int64_t token_samples, int64_t columns) {
    const attnd_moe_problem_t *p = &c->problem;
    int64_t k = p->hidden_size;
    comparison_t y = compare_rows("y", tolerance(p), 0);
    columns = min64(columns, k);
    double *x, *activations, *want;
    TRY(FIXTURE_ARRAY(c->x.fixture, x, k));
    TRY(FIXTURE_ARRAY(c->x.fixture, activations, p->intermediate_size));
    TRY(FIXTURE_ARRAY(c->x.fixture, want, columns));
    for (int64_t i = 0; i < min64(token_samples, p->num_tokens); i++) {
        int64_t token = sample_row(i, token_samples, p->num_tokens);
        int64_t first = (int64_t)(mix64((uint64_t)i + 1) % (uint64_t)(k - columns + 1));
        buffer_read(&c->x, token * k, k, x);
        quantize_if_asked(c, x, k);
        memset(want, 0, (size_t)columns * sizeof *want);
        for (int64_t slot = token * p->top_k; slot < (token + 1) * p->top_k; slot++) {
            int64_t expert = expert_of(c, slot);
            if (expert < 0)
                continue;
            activate(c, expert, x, activations);
            for (int64_t j = 0; j < columns; j++)
                want[j] += c->weights[slot] * project(c, &c->down, expert, first + j, activations);
        }
        compare_row(&y, &c->y, token * k + first, want, columns, "token %" PRId64, token);
    }
    return p->num_tokens == 0 ? ATTND_OK : compare_verdict(&y);
}
