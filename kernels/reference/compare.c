#include "kernels/reference/compare.h"

#include "core/random.h"

#include <assert.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum { DESCRIBED_ROWS = 6, SHOWN_VALUES = 4, CHUNK = 1024 };

double unit_roundoff(attnd_dtype_t dtype) {
    switch (dtype) {
    case ATTND_FP8_E4M3:
        return 0x1p-4;
    case ATTND_BF16:
        return 0x1p-8;
    case ATTND_FP16:
        return 0x1p-11;
    default:
        return 0x1p-24;
    }
}

static double difference(double got, double want) {
    return got == want ? 0 : fabs(got - want);
}

/* Says which columns are far off, and shows the first of them. */
static void describe_columns(const buffer_t *got, int64_t first, const double *want, int64_t dim,
                             double allowed) {
    int64_t count = 0, last = 0;
    for (int64_t at = 0; at < dim; at += CHUNK) {
        double values[CHUNK];
        buffer_read(got, first + at, min64(dim - at, CHUNK), values);
        for (int64_t i = at; i < min64(dim, at + CHUNK); i++) {
            if (difference(values[i - at], want[i]) <= allowed)
                continue;
            if (count++ < SHOWN_VALUES)
                fprintf(stderr, " [%" PRId64 "] %.5g for %.5g,", i, values[i - at], want[i]);
            last = i;
        }
    }
    fprintf(stderr, " %" PRId64 " of %" PRId64 " columns off, the last [%" PRId64 "]\n", count, dim,
            last);
}

void compare_row(comparison_t *comparison, const buffer_t *got, int64_t first, const double *want,
                 int64_t dim, const char *format, ...) {
    double error = 0, size = 0;
    for (int64_t at = 0; at < dim; at += CHUNK) {
        double values[CHUNK];
        buffer_read(got, first + at, min64(dim - at, CHUNK), values);
        for (int64_t i = at; i < min64(dim, at + CHUNK); i++) {
            double off = difference(values[i - at], want[i]);
            error += off * off;
            size += isinf(want[i]) ? 0 : want[i] * want[i];
        }
    }
    error = sqrt(error);
    double allowed = comparison->relative * sqrt(size) + comparison->absolute * sqrt((double)dim);
    comparison->rows++;
    if (error != 0)
        comparison->worst = fmax(comparison->worst, isnan(error) ? INFINITY : error / allowed);
    if (error <= allowed || comparison->wrong++ >= DESCRIBED_ROWS)
        return;

    va_list args;
    va_start(args, format);
    fprintf(stderr, "  %s, ", comparison->name);
    vfprintf(stderr, format, args);
    va_end(args);
    fprintf(stderr, ": error %.3g, allowed %.3g;", error, allowed);
    describe_columns(got, first, want, dim, allowed / sqrt((double)dim));
}

attnd_status_t compare_verdict(const comparison_t *comparison) {
    if (comparison->rows == 0)
        return FAIL(ATTND_DEVICE_ERROR, "no row of %s was compared", comparison->name);
    if (comparison->wrong == 0)
        return ATTND_OK;
    return FAIL(ATTND_DEVICE_ERROR,
                "%s is wrong in %" PRId64 " of %" PRId64 " rows, by up to %.3g times the allowance",
                comparison->name, comparison->wrong, comparison->rows, comparison->worst);
}

attnd_status_t compare_bits(const char *name, buffer_t *got, buffer_t *want) {
    assert(got->dtype == want->dtype && got->count == want->count);
    TRY(buffer_fetch(got));
    TRY(buffer_fetch(want));
    size_t size = dtype_size(got->dtype), at = 0;
    const char *left = got->host, *right = want->host;
    if (memcmp(left, right, (size_t)got->count * size) == 0)
        return ATTND_OK;
    while (left[at] == right[at])
        at++;
    return FAIL(ATTND_DEVICE_ERROR, "%s first differs at element %zu of %" PRId64, name, at / size,
                got->count);
}

int64_t sample_row(int64_t i, int64_t samples, int64_t count) {
    if (count <= samples || i == 0)
        return i;
    if (i == samples - 1)
        return count - 1;
    int64_t stretch = count / samples;
    return (int64_t)((double)i / (double)samples * (double)count) +
           (int64_t)(mix64((uint64_t)i) % (uint64_t)stretch);
}
