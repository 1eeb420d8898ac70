#include "kernels/reference/delta.h"

#include "kernels/delta/delta.h"
#include "kernels/reference/compare.h"

#include <inttypes.h>
#include <math.h>

enum { TAPS = ATTND_DELTA_CONV_SIZE, MAX_DIM = ATTND_DELTA_MAX_HEAD_DIM };

/* The cpu family computes in FP32 and rounds only its output, which costs one roundoff at most.
 * FP32's own error is relative to the terms of a sum, so it also shows where they cancel. */
#define FP32_RELATIVE 2e-5
#define FP32_ABSOLUTE 1e-7

attnd_status_t delta_case_make(fixture_t *fixture, delta_case_t *c, bool has_initial) {
    const attnd_gated_delta_problem_t *p = &c->problem;
    int64_t batch = p->batch.batch_size, tokens = p->batch.qo_indptr[batch];
    int64_t heads = p->num_v_heads, decays = heads * delta_decays(p), channels = delta_channels(p);
    int64_t states = batch * delta_state_size(p), conv_states = batch * DELTA_CONV_ROWS * channels;
    TRY(buffer_random(fixture, &c->mixed_qkv, p->dtype, tokens * channels, 1));
    TRY(buffer_random(fixture, &c->a, p->dtype, tokens * decays, 1));
    TRY(buffer_random(fixture, &c->b, p->dtype, tokens * heads, 1));
    TRY(buffer_random(fixture, &c->conv_weight, p->dtype, channels * TAPS, 0.5f));
    TRY(buffer_random(fixture, &c->a_log, ATTND_FP32, heads, 2));
    TRY(buffer_random(fixture, &c->dt_bias, ATTND_FP32, decays, 3));
    TRY(buffer_poisoned(fixture, &c->o, p->dtype, tokens * heads * p->head_dim_v));
    TRY(buffer_poisoned(fixture, &c->final_state, ATTND_FP32, states));
    TRY(buffer_poisoned(fixture, &c->final_conv_state, p->dtype, conv_states));
    c->state = c->conv_state = (buffer_t){0};
    if (has_initial) {
        TRY(buffer_random(fixture, &c->state, ATTND_FP32, states, 0.3f));
        TRY(buffer_random(fixture, &c->conv_state, p->dtype, conv_states, 1));
    }
    c->tensors = (attnd_gated_delta_tensors_t){
        .mixed_qkv.data = c->mixed_qkv.data,
        .a.data = c->a.data,
        .b.data = c->b.data,
        .conv_weight = c->conv_weight.data,
        .a_log = c->a_log.data,
        .dt_bias = c->dt_bias.data,
        .o.data = c->o.data,
        .initial = {{c->state.data, 0}, {c->conv_state.data, 0}, batch, NULL},
        .final = {{c->final_state.data, 0}, {c->final_conv_state.data, 0}, batch, NULL},
    };
    return ATTND_OK;
}

/* Channels of a sequence's row of mixed_qkv, from token -3 on. */
static void read_input(const delta_case_t *c, int64_t b, int64_t token, int64_t channel,
                       int64_t count, double *values) {
    int64_t channels = delta_channels(&c->problem), row = c->problem.batch.qo_indptr[b] + token;
    if (token >= 0)
        buffer_read(&c->mixed_qkv, row * channels + channel, count, values);
    else if (c->conv_state.data)
        buffer_read(&c->conv_state, ((b + 1) * DELTA_CONV_ROWS + token) * channels + channel, count,
                    values);
    else
        for (int64_t i = 0; i < count; i++)
            values[i] = 0;
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

/* One head of q, k or v, and the rows that its convolution has in view. */
typedef struct {
    int64_t channel, dim;
    double weights[MAX_DIM * TAPS], rows[TAPS][MAX_DIM], values[MAX_DIM];
} part_t;

static void part_begin(const delta_case_t *c, int64_t b, part_t *part) {
    buffer_read(&c->conv_weight, part->channel * TAPS, part->dim * TAPS, part->weights);
    for (int64_t token = -DELTA_CONV_ROWS; token < 0; token++)
        read_input(c, b, token, part->channel, part->dim, part->rows[token + TAPS]);
}

static void convolve(const delta_case_t *c, int64_t b, int64_t token, part_t *part) {
    read_input(c, b, token, part->channel, part->dim, part->rows[token % TAPS]);
    for (int64_t i = 0; i < part->dim; i++) {
        double sum = 0;
        for (int64_t tap = 0; tap < TAPS; tap++)
            sum += part->weights[i * TAPS + tap] * part->rows[(token + 1 + tap) % TAPS][i];
        part->values[i] = sum * sigmoid(sum);
    }
}

static void normalise(part_t *part, double scale) {
    double sum = 1e-6;
    for (int64_t i = 0; i < part->dim; i++)
        sum += part->values[i] * part->values[i];
    for (int64_t i = 0; i < part->dim; i++)
        part->values[i] *= scale / sqrt(sum);
}

static void decay_state(const delta_case_t *c, int64_t row, int64_t head, double *state) {
    const attnd_gated_delta_problem_t *p = &c->problem;
    int64_t decays = delta_decays(p), each = p->head_dim_k / decays * p->head_dim_v;
    double rate = exp(buffer_at(&c->a_log, head));
    for (int64_t i = 0; i < decays; i++) {
        double x = buffer_at(&c->a, (row * p->num_v_heads + head) * decays + i) +
                   buffer_at(&c->dt_bias, head * decays + i);
        double decay = exp(p->decay_lower_bound < 0 ? p->decay_lower_bound * sigmoid(rate * x)
                                                    : -rate * (x > 40 ? x : log1p(exp(x))));
        for (int64_t j = 0; j < each; j++)
            state[i * each + j] *= decay;
    }
}

/* to = S^T x */
static void read_state(const double *state, const part_t *x, int64_t dv, double *to) {
    for (int64_t j = 0; j < dv; j++)
        to[j] = 0;
    for (int64_t i = 0; i < x->dim; i++)
        for (int64_t j = 0; j < dv; j++)
            to[j] += state[i * dv + j] * x->values[i];
}

static void check_head(const delta_case_t *c, int64_t b, int64_t head, double *state,
                       comparison_t *outputs, comparison_t *states) {
    const attnd_gated_delta_problem_t *p = &c->problem;
    int64_t dk = p->head_dim_k, dv = p->head_dim_v, heads = p->num_v_heads;
    int64_t key_head = head / (heads / p->num_k_heads), keys = p->num_k_heads * dk;
    int64_t state_at = (b * heads + head) * dk * dv;
    part_t q = {.channel = key_head * dk, .dim = dk}, k = {.channel = keys + q.channel, .dim = dk};
    part_t v = {.channel = 2 * keys + head * dv, .dim = dv}, *parts[] = {&q, &k, &v};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        part_begin(c, b, parts[i]);
    for (int64_t i = 0; i < dk * dv; i++)
        state[i] = c->state.data ? buffer_at(&c->state, state_at + i) : 0;

    const int32_t *indptr = p->batch.qo_indptr;
    for (int64_t token = 0, row = indptr[b]; row < indptr[b + 1]; token++, row++) {
        double read[MAX_DIM], beta = sigmoid(buffer_at(&c->b, row * heads + head));
        for (size_t i = 0; i < COUNT_OF(parts); i++)
            convolve(c, b, token, parts[i]);
        normalise(&q, 1 / sqrt((double)dk));
        normalise(&k, 1);
        decay_state(c, row, head, state);
        read_state(state, &k, dv, read);
        for (int64_t i = 0; i < dk; i++)
            for (int64_t j = 0; j < dv; j++)
                state[i * dv + j] += k.values[i] * beta * (v.values[j] - read[j]);
        read_state(state, &q, dv, read);
        compare_row(outputs, &c->o, (row * heads + head) * dv, read, dv,
                    "sequence %" PRId64 ", head %" PRId64 ", token %" PRId64, b, head, token);
    }
    compare_row(states, &c->final_state, state_at, state, dk * dv,
                "sequence %" PRId64 ", head %" PRId64, b, head);
}

static void check_conv_state(const delta_case_t *c, int64_t b, double *row, comparison_t *rows) {
    const int32_t *indptr = c->problem.batch.qo_indptr;
    int64_t channels = delta_channels(&c->problem);
    for (int64_t i = 0; i < DELTA_CONV_ROWS; i++) {
        read_input(c, b, indptr[b + 1] - indptr[b] - DELTA_CONV_ROWS + i, 0, channels, row);
        compare_row(rows, &c->final_conv_state, (b * DELTA_CONV_ROWS + i) * channels, row, channels,
                    "sequence %" PRId64 ", row %" PRId64, b, i);
    }
}

attnd_status_t delta_case_check(delta_case_t *c, int64_t samples) {
    const attnd_gated_delta_problem_t *p = &c->problem;
    comparison_t outputs =
        compare_rows("o", unit_roundoff(p->dtype) + FP32_RELATIVE, FP32_ABSOLUTE);
    comparison_t states = compare_rows("final state", FP32_RELATIVE, 0);
    comparison_t conv_states = compare_rows("final conv_state", 0, 0);
    double *state, *row;
    TRY(FIXTURE_ARRAY(c->o.fixture, state, p->head_dim_k * p->head_dim_v));
    TRY(FIXTURE_ARRAY(c->o.fixture, row, delta_channels(p)));
    TRY(buffer_fetch(&c->o));
    TRY(buffer_fetch(&c->final_state));
    TRY(buffer_fetch(&c->final_conv_state));
    int64_t count = (int64_t)p->batch.batch_size * p->num_v_heads;
    for (int64_t i = 0; i < min64(samples, count); i++) {
        int64_t pair = sample_row(i, samples, count), b = pair / p->num_v_heads;
        check_head(c, b, pair % p->num_v_heads, state, &outputs, &states);
        check_conv_state(c, b, row, &conv_states);
    }
    TRY(compare_verdict(&outputs));
    TRY(compare_verdict(&states));
    return compare_verdict(&conv_states);
}
