#include "kernels/reference/gemm.h"

#include "core/random.h"

#include <inttypes.h>

enum { SCALE_BLOCK = 128, COLUMN_BLOCK = 16 };

/* Where an element's scale lies. A block of x is one row high, and one of w SCALE_BLOCK rows. */
typedef struct {
    attnd_scaling_t scaling;
    int64_t rows, k, block_rows;
} scale_layout_t;

static scale_layout_t x_layout(const attnd_grouped_gemm_problem_t *problem) {
    return (scale_layout_t){problem->x_scaling, problem->m, problem->k, 1};
}

static scale_layout_t w_layout(const attnd_grouped_gemm_problem_t *problem) {
    return (scale_layout_t){problem->w_scaling, problem->n, problem->k, SCALE_BLOCK};
}

static int64_t scale_index(scale_layout_t layout, int64_t matrix, int64_t row, int64_t k) {
    if (layout.scaling == ATTND_SCALE_TENSOR)
        return matrix;
    if (layout.scaling == ATTND_SCALE_ROW)
        return matrix * layout.rows + row;
    int64_t block_row = matrix * ceil_div(layout.rows, layout.block_rows) + row / layout.block_rows;
    return block_row * ceil_div(layout.k, SCALE_BLOCK) + k / SCALE_BLOCK;
}

static attnd_status_t make_scales(fixture_t *fixture, buffer_t *scales, scale_layout_t layout,
                                  int64_t matrices, double typical) {
    *scales = (buffer_t){0};
    if (layout.scaling == ATTND_SCALE_NONE)
        return ATTND_OK;
    int64_t count = scale_index(layout, matrices, 0, 0);
    float *values;
    TRY(FIXTURE_ARRAY(fixture, values, count));
    for (int64_t i = 0; i < count; i++)
        values[i] = (float)(typical * (double)random_between(&fixture->rng, 500, 1500) / 1000);
    TRY(buffer_from(fixture, scales, ATTND_FP32, count, values));
    return buffer_fetch(scales);
}

attnd_status_t gemm_case_make(fixture_t *fixture, gemm_case_t *c) {
    attnd_grouped_gemm_problem_t *p = &c->problem;
    TRY(fixture_indptr(fixture, c->lengths, p->num_segments, &c->indptr));
    p->m = c->indptr[p->num_segments];
    p->expected_indptr = c->indptr;
    /* FP8 has too little range for its values to carry the 1 / sqrt(k). */
    double shrink = 1 / sqrt(p->k);
    float w_deviation = p->dtype == ATTND_FP8_E4M3 ? 1 : (float)shrink;
    TRY(buffer_random(fixture, &c->x, p->dtype, (int64_t)p->m * p->k, 1));
    TRY(buffer_random(fixture, &c->w, p->dtype, (int64_t)p->num_weights * p->n * p->k,
                      w_deviation));
    TRY(make_scales(fixture, &c->x_scale, x_layout(p), 1, 1));
    TRY(make_scales(fixture, &c->w_scale, w_layout(p), p->num_weights, shrink));
    TRY(buffer_poisoned(fixture, &c->y, p->out_dtype, (int64_t)p->m * p->n));
    buffer_t indptr, weight_indices = {0};
    TRY(buffer_from(fixture, &indptr, ATTND_INT32, p->num_segments + 1, c->indptr));
    if (c->weight_indices)
        TRY(buffer_from(fixture, &weight_indices, ATTND_INT32, p->num_segments, c->weight_indices));
    c->tensors = (attnd_grouped_gemm_tensors_t){.x = c->x.data,
                                                .w = c->w.data,
                                                .seg_indptr = indptr.data,
                                                .weight_indices = weight_indices.data,
                                                .x_scale = c->x_scale.data,
                                                .w_scale = c->w_scale.data,
                                                .y = c->y.data};
    return ATTND_OK;
}

double buffer_dot(const buffer_t *buffer, int64_t first, const double *values, int64_t count) {
    double stretch[256], sum = 0;
    for (int64_t done = 0; done < count; done += COUNT_OF(stretch)) {
        int64_t length = min64(COUNT_OF(stretch), count - done);
        buffer_read(buffer, first + done, length, stretch);
        for (int64_t i = 0; i < length; i++)
            sum += stretch[i] * values[done + i];
    }
    return sum;
}

static double scale_at(const buffer_t *scales, scale_layout_t layout, int64_t matrix, int64_t row,
                       int64_t k) {
    return layout.scaling ? buffer_at(scales, scale_index(layout, matrix, row, k)) : 1;
}

/* y[row, column], given the row of x. */
static double product(const gemm_case_t *c, const double *x, int64_t row, int64_t weight,
                      int64_t column) {
    const attnd_grouped_gemm_problem_t *p = &c->problem;
    double sum = 0;
    if (p->w_is_kn) {
        for (int64_t k = 0; k < p->k; k++)
            sum += x[k] * buffer_at(&c->w, (weight * p->k + k) * p->n + column);
        return sum;
    }
    for (int64_t k = 0; k < p->k; k += SCALE_BLOCK)
        sum += scale_at(&c->x_scale, x_layout(p), 0, row, k) *
               scale_at(&c->w_scale, w_layout(p), weight, column, k) *
               buffer_dot(&c->w, (weight * p->n + column) * p->k + k, x + k,
                          min64(SCALE_BLOCK, p->k - k));
    return sum;
}

/* Beside the output's rounding, a sum errs by more the longer it is. Tensor cores keep about 14
 * bits of an FP8 sum and truncate the rest: for 128 terms, or with fast_accum for all of them. */
static double tolerance(const attnd_grouped_gemm_problem_t *p) {
    double summing = 2e-6 + 1e-8 * p->k;
    if (p->dtype == ATTND_FP8_E4M3)
        summing = p->fast_accum ? 1e-3 + 2e-6 * p->k : 1e-3;
    return unit_roundoff(p->out_dtype) + summing;
}

attnd_status_t gemm_case_check(gemm_case_t *c, int64_t row_samples, int64_t block_samples) {
    const attnd_grouped_gemm_problem_t *p = &c->problem;
    comparison_t y = compare_rows("y", tolerance(p), 0);
    double *x, want[COLUMN_BLOCK];
    TRY(FIXTURE_ARRAY(c->x.fixture, x, p->k));
    int64_t width = min64(COLUMN_BLOCK, p->n), blocks = ceil_div(p->n, width), segment = 0;
    for (int64_t i = 0; i < min64(row_samples, p->m); i++) {
        int64_t row = sample_row(i, row_samples, p->m);
        while (row >= c->indptr[segment + 1])
            segment++;
        int64_t weight = c->weight_indices ? c->weight_indices[segment] : segment;
        buffer_read(&c->x, row * p->k, p->k, x);
        for (int64_t j = 0; j < min64(block_samples, blocks); j++) {
            int64_t column = (sample_row(j, block_samples, blocks) + 7 * i) % blocks * width;
            column = min64(column, p->n - width);
            for (int64_t at = 0; at < width; at++)
                want[at] = product(c, x, row, weight, column + at);
            compare_row(&y, &c->y, row * p->n + column, want, width,
                        "row %" PRId64 " (segment %" PRId64 "), column %" PRId64, row, segment,
                        column);
        }
    }
    return p->m == 0 ? ATTND_OK : compare_verdict(&y);
}

void zipf_lengths(uint64_t *rng, int32_t total, int32_t count, int32_t *lengths) {
    int32_t used = count - count / 8, left = total;
    double harmonic = 0;
    for (int32_t rank = 1; rank <= used; rank++)
        harmonic += 1.0 / rank;
    for (int32_t i = count - 1; i >= 0; i--) {
        lengths[i] = i == 0 ? left : i < used ? (int32_t)(total / harmonic / (i + 1)) : 0;
        left -= lengths[i];
    }
    for (int32_t i = count - 1; i > 0; i--) {
        int64_t other = random_between(rng, 0, i);
        int32_t length = lengths[i];
        lengths[i] = lengths[other];
        lengths[other] = length;
    }
}
