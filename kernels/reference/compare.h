/* Compares results with a reference row by row, so that one wrong row cannot hide in a tensor.
 *
 *     comparison_t o = compare_rows("o", ATTENTION_ROUNDINGS * unit_roundoff(dtype), 0);
 *     for (each row)
 *         compare_row(&o, &buffer, offset, want, dim, "token %d, head %d", token, head);
 *     return compare_verdict(&o);
 *
 * A row passes if |got - want| <= relative |want| + absolute sqrt(dim), in the Euclidean norm.
 * Equal infinities agree; a NaN never does. */
#pragma once

#include "kernels/reference/fixture.h"

BEGIN_C

/* The largest relative error of rounding once: 2^-11 for FP16, 2^-8 for BF16. */
double unit_roundoff(attnd_dtype_t dtype);

/* Attention rounds its probabilities and its output, and may round partial outputs between. Each
 * costs about half a roundoff in the norm; the rest is room for rows whose terms cancel. */
enum { ATTENTION_ROUNDINGS = 4 };

typedef struct {
    const char *name;
    double relative, absolute;
    int64_t rows, wrong;
    double worst; /* the largest error as a share of its allowance */
} comparison_t;

static inline comparison_t compare_rows(const char *name, double relative, double absolute) {
    return (comparison_t){.name = name, .relative = relative, .absolute = absolute};
}

/* For rows of one lse. The allowance covers a denominator summed from BF16 probabilities. */
static inline comparison_t compare_lse(void) {
    return compare_rows("lse", 1e-4, 4e-3);
}

/* Compares `dim` elements of `got` from `first` on. The first few wrong rows are described on
 * standard error, under the label that `format` gives. */
void compare_row(comparison_t *comparison, const buffer_t *got, int64_t first, const double *want,
                 int64_t dim, const char *format, ...) PRINTF_LIKE(6, 7);

/* ATTND_DEVICE_ERROR, with a summary, if any row was wrong or if none was compared. */
attnd_status_t compare_verdict(const comparison_t *comparison);

/* Fails unless two buffers hold the same bits on the device. Fetches both. */
attnd_status_t compare_bits(const char *name, buffer_t *got, buffer_t *want);

/* Sample `i` of `samples` among `count` rows: every row if there are no more than that, otherwise
 * the first, the last, and one from each stretch between.
 *
 *     for (int64_t i = 0; i < min64(samples, count); i++)
 *         check(sample_row(i, samples, count)); */
int64_t sample_row(int64_t i, int64_t samples, int64_t count);

END_C
