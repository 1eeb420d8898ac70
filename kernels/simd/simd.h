/* The vector routines from which the cpu family is built. They compute in FP32, take any
 * alignment, and exist once for each instruction set (routines.h is their one source). */
#pragma once

#include "core/dtype.h"

/* A "width" below is a multiple of this; a "count" is any number. */
enum { SIMD_WIDTH = 16 };

/* C[m, n] = A[m, k] B[k, n], or += if `accumulate`. A is read one number at a time, so it may be
 * transposed by its strides. Each sum runs in the order of k, wherever its element lies in C. */
typedef struct {
    int m, n, k; /* n is a width */
    const float *a, *b;
    float *c;
    int64_t a_row_stride, a_column_stride, b_stride, c_stride;
    bool accumulate;
} simd_matmul_t;

/* The running softmax of each column of a matrix that arrives a block of rows at a time. */
typedef struct {
    float *max, *sum; /* start as -infinity and 0 */
    float *rescale;   /* the factor by which the latest block shrank earlier weights */
} simd_softmax_t;

enum { SIMD_CONV_TAPS = 4, SIMD_DELTA_MAX_KEYS = 256 };

/* For each token in turn: S = diag(decay) S, u = beta (v - S^T k), S = S + k u^T and o = S^T q.
 * Without q it replays: u is given, and only S is computed, with the same bits. */
typedef struct {
    int64_t tokens, keys, values; /* at least one token; the others are widths */
    float *state;                 /* [keys, values] */
    int64_t state_stride;
    const float *q, *k, *decay; /* [tokens, keys] */
    const float *beta;          /* [tokens] */
    float *u, *o;               /* [tokens, values]; u holds v at first */
} simd_delta_t;

typedef struct {
    const char *name;
    bool (*supported)(void);

    /* to = from * scale, for FP16, BF16, FP32 and FP8_E4M3, rounded as in core/dtype.h. */
    void (*widen)(float *to, attnd_dtype_t dtype, const void *from, float scale, int64_t count);
    void (*narrow)(void *to, attnd_dtype_t dtype, const float *from, float scale, int64_t count);

    /* to[j][i] = from[i][j]. Both sides are multiples of 4. */
    void (*transpose)(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                      int rows, int columns);
    void (*matmul)(const simd_matmul_t *product);
    float (*dot)(const float *a, const float *b, int64_t width);

    /* y = y * y_factor + x * x_factor */
    void (*blend)(float *y, float y_factor, const float *x, float x_factor, int64_t count);
    /* x = exp(x - shifts). Results below 1e-34 become 0. */
    void (*exp)(float *x, const float *shifts, int64_t width);
    /* x = cap * tanh(x / cap) */
    void (*soft_cap)(float *x, float cap, int64_t width);
    /* to = silu(gate) * up */
    void (*swiglu)(float *to, const float *gate, const float *up, int64_t width);
    /* Turns a block of scores into exp(score - max). A score of -infinity gets weight 0. */
    void (*softmax_step)(const simd_softmax_t *state, float *scores, int64_t stride, int rows,
                         int width);
    /* x = factor * sigmoid(rate * x) */
    void (*sigmoid)(float *x, float rate, float factor, int64_t width);
    /* x = factor * log(1 + exp(x)) */
    void (*softplus)(float *x, float factor, int64_t width);
    /* to[t] = silu(sum over i of taps[i] * x[t + i]), for packed rows of `width` */
    void (*convolve_silu)(float *to, const float *x, const float *taps, int rows, int64_t width);
    void (*delta_rule)(const simd_delta_t *steps);
} simd_t;

/* Every instruction set in this build, best first, ending in NULL. The last runs anywhere. */
extern const simd_t *const simd_sets[];

/* The best set that this processor supports. */
const simd_t *simd_best(void);

/* Starts loading a row that lies too far from the last for the processor to guess. */
static inline void simd_prefetch(const void *row, int64_t bytes) {
    enum { CACHE_LINE_BYTES = 64, INTO_L2 = 2 };
    for (int64_t byte = 0; byte < bytes; byte += CACHE_LINE_BYTES)
        __builtin_prefetch((const char *)row + byte, 0, INTO_L2);
}
