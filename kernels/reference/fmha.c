/* With Z the mask divided by the probability of keeping, and s the scale:
 *
 *   P = softmax(s Q K^T)    O = (P Z) V    dV = (P Z)^T dO
 *   dS = s P (Z dO V^T - rowsum(dO O))     dQ = dS K    dK = dS^T Q */
#include "kernels/reference/fmha.h"

#include "kernels/fmha/dropout.h"
#include "kernels/fmha/fmha.h"
#include "kernels/reference/compare.h"

#include <string.h>

enum { MAX_DIM = 128 };
enum { Q, K, V, PARTS };

/* A gradient suffers the rounding of dS or P, and its own, as O does. */
enum { GRADIENT_ROUNDINGS = ATTENTION_ROUNDINGS };

/* One head of one sequence. Matrices are [length, dim]. */
typedef struct {
    const fmha_case_t *c;
    int32_t sequence, head, length, dim;
    double *inputs[PARTS], *gradients[PARTS];
    double *p, *z; /* of the latest row, [longest] */
    comparison_t o, lse, probs;
} head_t;

attnd_status_t fmha_case_make(fixture_t *fixture, fmha_case_t *c, bool with_probs) {
    const attnd_fmha_problem_t *problem = &c->problem;
    int64_t rows = (int64_t)fmha_tokens(problem) * problem->num_heads;
    int64_t count = rows * problem->head_dim, longest = fmha_longest(problem);
    TRY(buffer_random(fixture, &c->qkv, problem->dtype, PARTS * count, 1));
    TRY(buffer_random(fixture, &c->d_o, problem->dtype, count, 1));
    TRY(buffer_poisoned(fixture, &c->o, problem->dtype, count));
    TRY(buffer_poisoned(fixture, &c->lse, ATTND_FP32, rows));
    if (with_probs)
        TRY(buffer_poisoned(fixture, &c->probs, problem->dtype,
                            longest * longest * problem->batch_size * problem->num_heads));
    return buffer_poisoned(fixture, &c->d_qkv, problem->dtype, PARTS * count);
}

attnd_status_t fmha_case_forward(const fixture_t *fixture, const fmha_case_t *c) {
    attnd_fmha_fwd_tensors_t tensors = {c->qkv.data, c->o.data, c->lse.data, c->probs.data};
    return attnd_fmha_fwd_run(fixture->plan, &tensors, &fixture->launch);
}

attnd_status_t fmha_case_backward(const fixture_t *fixture, const fmha_case_t *c) {
    attnd_fmha_bwd_tensors_t tensors = {c->qkv.data, c->o.data, c->lse.data, c->d_o.data,
                                        c->d_qkv.data};
    return attnd_fmha_bwd_run(fixture->plan, &tensors, &fixture->launch);
}

/* The index of a row in a tensor [T, parts, H]. */
static int64_t row_index(const head_t *h, int32_t row, int part, int parts) {
    int64_t token = h->c->problem.cu_seqlens[h->sequence] + row;
    return (token * parts + part) * h->c->problem.num_heads + h->head;
}

static double *row_of(const head_t *h, double *matrix, int32_t row) {
    return matrix + (int64_t)row * h->dim;
}

static double dot(const double *a, const double *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static void add_scaled(double *sum, double factor, const double *row, int32_t dim) {
    for (int32_t i = 0; i < dim; i++)
        sum[i] += factor * row[i];
}

static attnd_status_t head_create(head_t *h, const fmha_case_t *c) {
    double roundoff = unit_roundoff(c->problem.dtype);
    *h = (head_t){
        .c = c,
        .dim = c->problem.head_dim,
        /* Dropout may leave a row only probabilities that FP16 holds as subnormals. */
        .o = compare_rows("o", ATTENTION_ROUNDINGS * roundoff, 1e-6),
        .lse = compare_lse(),
        .probs = compare_rows("probs", 2 * roundoff, 1e-7),
    };
    int64_t longest = fmha_longest(&c->problem);
    for (int part = 0; part < PARTS; part++) {
        TRY(FIXTURE_ARRAY(c->qkv.fixture, h->inputs[part], longest * h->dim));
        TRY(FIXTURE_ARRAY(c->qkv.fixture, h->gradients[part], longest * h->dim));
    }
    TRY(FIXTURE_ARRAY(c->qkv.fixture, h->p, longest));
    return FIXTURE_ARRAY(c->qkv.fixture, h->z, longest);
}

static void head_load(head_t *h, int32_t sequence, int32_t head) {
    h->sequence = sequence;
    h->head = head;
    h->length = fmha_length(&h->c->problem, sequence);
    for (int part = 0; part < PARTS; part++) {
        memset(h->gradients[part], 0, (size_t)h->length * (size_t)h->dim * sizeof(double));
        for (int32_t row = 0; row < h->length; row++)
            buffer_read(&h->c->qkv, row_index(h, row, part, PARTS) * h->dim, h->dim,
                        row_of(h, h->inputs[part], row));
    }
}

static int32_t visible_keys(const head_t *h, int32_t row) {
    return h->c->problem.causal ? row + 1 : h->length;
}

/* Fills h->p, h->z and `o` for one row, and returns its lse. */
static double forward_row(head_t *h, int32_t row, double *o) {
    const attnd_fmha_problem_t *problem = &h->c->problem;
    int32_t keys = visible_keys(h, row);
    double largest = -INFINITY, sum = 0;
    for (int32_t j = 0; j < keys; j++) {
        h->p[j] = problem->sm_scale *
                  dot(row_of(h, h->inputs[Q], row), row_of(h, h->inputs[K], j), h->dim);
        largest = fmax(largest, h->p[j]);
    }
    for (int32_t j = 0; j < keys; j++)
        sum += h->p[j] = exp(h->p[j] - largest);

    uint64_t stream = dropout_stream(problem->seed, h->sequence, h->head);
    memset(o, 0, (size_t)h->dim * sizeof *o);
    for (int32_t j = 0; j < keys; j++) {
        uint32_t draws = dropout_draws(dropout_row_key(stream, row), dropout_column_key(stream, j));
        bool kept = dropout_keeps(draws, j, dropout_threshold(problem->p_dropout));
        h->z[j] = kept / (1.0 - problem->p_dropout);
        h->p[j] /= sum;
        add_scaled(o, h->p[j] * h->z[j], row_of(h, h->inputs[V], j), h->dim);
    }
    return largest + log(sum);
}

/* Adds the share of the row that forward_row just did to the gradients. O is an input here,
 * so it is the rounded one. */
static void backward_row(head_t *h, int32_t row) {
    double o[MAX_DIM], d_o[MAX_DIM];
    buffer_read(&h->c->o, row_index(h, row, 0, 1) * h->dim, h->dim, o);
    buffer_read(&h->c->d_o, row_index(h, row, 0, 1) * h->dim, h->dim, d_o);
    double row_sum = dot(d_o, o, h->dim);
    for (int32_t j = 0; j < visible_keys(h, row); j++) {
        double d_p = h->z[j] * dot(d_o, row_of(h, h->inputs[V], j), h->dim);
        double d_s = h->c->problem.sm_scale * h->p[j] * (d_p - row_sum);
        add_scaled(row_of(h, h->gradients[Q], row), d_s, row_of(h, h->inputs[K], j), h->dim);
        add_scaled(row_of(h, h->gradients[K], j), d_s, row_of(h, h->inputs[Q], row), h->dim);
        add_scaled(row_of(h, h->gradients[V], j), h->p[j] * h->z[j], d_o, h->dim);
    }
}

#define ROW_LABEL "sequence %d, head %d, row %d of %d", h->sequence, h->head, row, h->length

static void check_forward_row(head_t *h, int32_t row) {
    double o[MAX_DIM], lse = forward_row(h, row, o);
    compare_row(&h->o, &h->c->o, row_index(h, row, 0, 1) * h->dim, o, h->dim, ROW_LABEL);
    compare_row(&h->lse, &h->c->lse, row_index(h, row, 0, 1), &lse, 1, ROW_LABEL);
}

/* Overwrites h->p. A row past the sequence's end is all zeros. */
static void check_probs_row(head_t *h, int32_t row, int64_t longest) {
    int32_t keys = row < h->length ? visible_keys(h, row) : 0;
    for (int64_t j = 0; j < longest; j++)
        h->p[j] = j >= keys ? 0 : h->z[j] != 0 ? h->p[j] : -h->p[j];
    int64_t matrix = (int64_t)h->sequence * h->c->problem.num_heads + h->head;
    compare_row(&h->probs, &h->c->probs, (matrix * longest + row) * longest, h->p, longest,
                ROW_LABEL);
}

/* A gradient may be a small difference of large terms, so a row may also err in proportion to the
 * head's typical gradient. */
static attnd_status_t check_gradients(head_t *h) {
    static const char *const names[PARTS] = {"dq", "dk", "dv"};
    int64_t count = (int64_t)h->length * h->dim;
    double squares = 0, relative = GRADIENT_ROUNDINGS * unit_roundoff(h->c->problem.dtype);
    for (int part = 0; part < PARTS; part++)
        squares += dot(h->gradients[part], h->gradients[part], count);
    double typical = sqrt(squares / (double)max64(PARTS * count, 1));
    attnd_status_t status = ATTND_OK;
    for (int part = 0; part < PARTS; part++) {
        comparison_t gradient = compare_rows(names[part], relative, relative * typical / 4 + 1e-5);
        for (int32_t row = 0; row < h->length; row++)
            compare_row(&gradient, &h->c->d_qkv, row_index(h, row, part, PARTS) * h->dim,
                        row_of(h, h->gradients[part], row), h->dim, ROW_LABEL);
        if (compare_verdict(&gradient) != ATTND_OK)
            status = ATTND_DEVICE_ERROR;
    }
    return status;
}

static attnd_status_t forward_verdict(const head_t *h) {
    if (h->length > 0) {
        TRY(compare_verdict(&h->o));
        TRY(compare_verdict(&h->lse));
    }
    bool has_probs = h->c->probs.data && h->c->probs.count > 0;
    return has_probs ? compare_verdict(&h->probs) : ATTND_OK;
}

static attnd_status_t check_head(head_t *h, bool backward) {
    int32_t rows = h->c->probs.data ? fmha_longest(&h->c->problem) : h->length;
    for (int32_t row = 0; row < rows; row++) {
        if (row < h->length)
            check_forward_row(h, row);
        if (row < h->length && backward)
            backward_row(h, row);
        if (h->c->probs.data)
            check_probs_row(h, row, rows);
    }
    TRY(forward_verdict(h));
    return backward && h->length > 0 ? check_gradients(h) : ATTND_OK;
}

attnd_status_t fmha_case_check(fmha_case_t *c, bool backward, int64_t samples) {
    head_t h;
    TRY(head_create(&h, c));
    int64_t num_heads = c->problem.num_heads, count = c->problem.batch_size * num_heads;
    buffer_t *outputs[] = {&c->o, &c->lse, &c->probs, &c->d_qkv};
    for (size_t i = 0; i < COUNT_OF(outputs); i++)
        if (outputs[i]->data && (outputs[i]->host || count <= 16 * samples))
            TRY(buffer_fetch(outputs[i]));
    for (int64_t i = 0; i < min64(samples, count); i++) {
        int64_t index = sample_row(i, samples, count);
        head_load(&h, (int32_t)(index / num_heads), (int32_t)(index % num_heads));
        TRY(check_head(&h, backward));
    }
    return ATTND_OK;
}
