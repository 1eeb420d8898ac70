/* The vector routines, in every instruction set that this processor has, against plain C. */
#include "core/random.h"
#include "kernels/simd/simd.h"
#include "tests/support/check.h"

#include <stdio.h>
#include <string.h>

static const simd_t *simd;

/* A TEST whose body runs once for each set. */
#define SIMD_TEST(test)                                                                            \
    static void test##_in_one_set(void);                                                           \
    TEST(test) {                                                                                   \
        for (const simd_t *const *set = simd_sets; (simd = *set); set++) {                         \
            test_case("%s", simd->name);                                                           \
            if (simd->supported())                                                                 \
                test##_in_one_set();                                                               \
        }                                                                                          \
    }                                                                                              \
    static void test##_in_one_set(void)

enum { CODES = 1 << 16, SIDE = 128, AREA = SIDE * SIDE };
static const attnd_dtype_t small_types[] = {ATTND_FP16, ATTND_BF16, ATTND_FP8_E4M3};
static float a[AREA], b[AREA], c[AREA], before[AREA];

static void fill(float *values, float scale) {
    uint64_t seed = random_next(&test_rng);
    for (int i = 0; i < AREA; i++)
        values[i] = scale * random_normal_at(seed, i);
}

static bool same(float x, float y) {
    return isnan(x) ? isnan(y) : x == y && !signbit(x) == !signbit(y);
}

SIMD_TEST(every_code_widens_exactly) {
    static uint16_t codes[CODES];
    static float wide[CODES];
    for (int i = 0; i < CODES; i++)
        codes[i] = (uint16_t)i;
    for (size_t t = 0; t < COUNT_OF(small_types); t++) {
        simd->widen(wide, small_types[t], codes, 1, CODES - 3);
        for (int i = 0; i < CODES - 3; i++)
            CHECK_MSG(same(wide[i], dtype_load(small_types[t], codes, i)), "%s element %d gave %a",
                      attnd_dtype_name(small_types[t]), i, wide[i]);
    }
}

SIMD_TEST(narrowing_rounds_like_the_scalar_conversions) {
    static const uint32_t low_halves[] = {0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x8000, 0x8001};
    static float wide[CODES];
    static uint16_t got[CODES], want[CODES];
    for (size_t low = 0; low < COUNT_OF(low_halves); low++) {
        for (uint32_t i = 0; i < CODES; i++)
            memcpy(&wide[i], &(uint32_t){i << 16 | low_halves[low]}, sizeof *wide);
        for (size_t t = 0; t < COUNT_OF(small_types); t++) {
            attnd_dtype_t dtype = small_types[t];
            simd->narrow(got, dtype, wide, 1, CODES - 3);
            for (int i = 0; i < CODES - 3; i++) {
                dtype_store(dtype, want, i, wide[i]);
                CHECK_MSG(same(dtype_load(dtype, got, i), dtype_load(dtype, want, i)),
                          "%a became %s %a", wide[i], attnd_dtype_name(dtype),
                          dtype_load(dtype, got, i));
            }
        }
    }
}

static void check_product(const simd_matmul_t *p) {
    memcpy(before, c, sizeof c);
    simd->matmul(p);
    for (int64_t i = 0; i <= p->m; i++) {
        for (int64_t j = 0; j < SIDE; j++) {
            bool inside = i < p->m && j < p->n;
            double want = inside && !p->accumulate ? 0 : before[i * SIDE + j];
            for (int64_t k = 0; inside && k < p->k; k++)
                want += (double)a[i * p->a_row_stride + k * p->a_column_stride] * b[k * SIDE + j];
            CHECK_NEAR(c[i * SIDE + j], want, inside ? 1e-4 : 0); /* FP32 sums of 40 terms */
        }
    }
}

SIMD_TEST(products_are_right_in_every_tile_shape_and_write_nothing_else) {
    fill(a, 1);
    fill(b, 1);
    for (int m = 0; m <= 23; m++) {
        for (int n = SIMD_WIDTH; n <= SIDE; n += SIMD_WIDTH) {
            bool transposed = random_next(&test_rng) & 1;
            fill(c, 1);
            check_product(&(simd_matmul_t){.m = m,
                                           .n = n,
                                           .k = (int)random_between(&test_rng, 0, 40),
                                           .a = a,
                                           .b = b,
                                           .c = c,
                                           .a_row_stride = transposed ? 1 : SIDE,
                                           .a_column_stride = transposed ? SIDE : 1,
                                           .b_stride = SIDE,
                                           .c_stride = SIDE,
                                           .accumulate = random_next(&test_rng) & 1});
        }
    }
}

SIMD_TEST(dot_products_take_any_width) {
    fill(a, 1);
    fill(b, 1);
    double want = 0;
    for (int i = 0; i < 200; i++) {
        if (i % SIMD_WIDTH == 0)
            CHECK_NEAR(simd->dot(a, b, i), want, 1e-4);
        want += (double)a[i] * b[i];
    }
}

SIMD_TEST(transposition_follows_both_strides) {
    fill(a, 1);
    simd->transpose(b, 24, a, 50, 20, 44);
    for (int i = 0; i < 20; i++)
        for (int j = 0; j < 44; j++)
            CHECK(b[j * 24 + i] == a[i * 50 + j]);
}

SIMD_TEST(blending_reaches_the_last_element_and_no_further) {
    fill(a, 1);
    fill(b, 1);
    memcpy(before, a, sizeof a);
    simd->blend(a, 0.25f, b, -3, 37);
    for (int i = 0; i < 64; i++)
        CHECK_NEAR(a[i], i < 37 ? 0.25 * before[i] - 3.0 * b[i] : before[i], 2e-6);
}

SIMD_TEST(exp_is_accurate_and_keeps_special_values) {
    fill(a, 20);
    memcpy(a, (float[]){-INFINITY, NAN, 2, -1e30f}, 4 * sizeof *a);
    memcpy(before, a, sizeof a);
    for (int i = 0; i < AREA; i++)
        b[i] = (float)(i % 3);
    simd->exp(a, b, AREA);
    CHECK(a[0] == 0 && isnan(a[1]) && a[2] == 1 && a[3] == 0);
    for (int i = 4; i < AREA; i++) /* an FP32 argument near 70 is itself off by 4e-6 */
        CHECK_NEAR(a[i] / exp((double)before[i] - b[i]), 1, 1e-5);
}

SIMD_TEST(the_soft_cap_is_accurate_for_small_and_huge_caps) {
    static const float caps[] = {0.1f, 30, 1e3f, 1e8f};
    for (size_t i = 0; i < COUNT_OF(caps); i++) {
        fill(a, 20);
        memcpy(before, a, sizeof a);
        simd->soft_cap(a, caps[i], AREA);
        for (int j = 0; j < AREA; j++)
            CHECK_NEAR(a[j], caps[i] * tanh((double)before[j] / caps[i]), 3e-6 * fabsf(a[j]));
    }
}

SIMD_TEST(swiglu_holds_far_from_zero) {
    fill(a, 50);
    fill(b, 1);
    simd->swiglu(c, a, b, AREA);
    for (int i = 0; i < AREA; i++)
        CHECK_NEAR(c[i], a[i] / (1 + exp(-(double)a[i])) * b[i], 1e-5 * fabsf(c[i]) + 1e-30);
}

SIMD_TEST(a_running_softmax_equals_a_whole_one_despite_masked_blocks) {
    float max[SIDE], sum[SIDE] = {0}, rescale[SIDE];
    fill(a, 5);
    for (int j = 0; j < SIDE; j++) {
        max[j] = -INFINITY;
        for (int i = 0; i <= j; i++)
            a[i * SIDE + j] = -INFINITY;
    }
    memcpy(before, a, sizeof a);
    for (int64_t first = 0; first < SIDE; first += 32)
        simd->softmax_step(&(simd_softmax_t){max, sum, rescale}, a + first * SIDE, SIDE, 32, SIDE);
    for (int j = 0; j < SIDE; j++) {
        double want = 0;
        for (int i = 0; i < SIDE; i++)
            want += exp((double)before[i * SIDE + j]);
        CHECK_NEAR(sum[j] * exp((double)max[j]), want, 1e-5 * want);
    }
}

SIMD_TEST(sigmoid_and_softplus_hold_far_from_zero) {
    fill(before, 20);
    memcpy(a, before, sizeof a);
    memcpy(b, before, sizeof b);
    simd->sigmoid(a, 0.5f, -5, AREA);
    simd->softplus(b, -3, AREA);
    for (int i = 0; i < AREA; i++) {
        CHECK_NEAR(a[i], -5 / (1 + exp(-0.5 * before[i])), 1e-5 * fabsf(a[i]) + 1e-30);
        CHECK_NEAR(b[i], -3 * log1p(exp((double)before[i])), 1e-5 * fabsf(b[i]) + 1e-30);
    }
}

SIMD_TEST(a_convolution_runs_down_each_column) {
    enum { ROWS = 5 };
    fill(a, 1);
    fill(b, 1);
    simd->convolve_silu(c, a, b, ROWS, SIDE);
    for (int i = 0; i < ROWS * SIDE; i++) {
        double sum = 0;
        for (int tap = 0; tap < SIMD_CONV_TAPS; tap++)
            sum += (double)b[tap * SIDE + i % SIDE] * a[tap * SIDE + i];
        CHECK_NEAR(c[i], sum / (1 + exp(-sum)), 1e-5);
    }
}

SIMD_TEST(the_delta_rule_follows_its_definition_and_replays_bit_for_bit) {
    enum { TOKENS = 5, KEYS = 32, VALUES = 80, ROWS = TOKENS * KEYS };
    float decay[ROWS], u[TOKENS * VALUES], o[TOKENS * VALUES], beta[TOKENS] = {1, 0.5f, 0, 1, 0.1f};
    fill(a, 0.2f);
    fill(b, 1);
    fill(before, 1);
    for (int i = 0; i < ROWS; i++)
        decay[i] = 1 - (float)(i % 7) / 8;
    memcpy(u, b, sizeof u);
    memcpy(c, before, sizeof c);
    const float *q = a, *k = a + ROWS;
    simd_delta_t steps = {TOKENS, KEYS, VALUES, c, SIDE, q, k, decay, beta, u, o};
    simd->delta_rule(&steps);
    for (int j = 0; j < VALUES; j++) {
        double column[KEYS];
        for (int i = 0; i < KEYS; i++)
            column[i] = before[i * SIDE + j];
        for (int t = 0; t < TOKENS; t++) {
            double error = b[t * VALUES + j], output = 0;
            for (int i = 0; i < KEYS; i++)
                error -= (column[i] *= decay[t * KEYS + i]) * k[t * KEYS + i];
            for (int i = 0; i < KEYS; i++)
                output += (column[i] += k[t * KEYS + i] * (beta[t] * error)) * q[t * KEYS + i];
            CHECK_NEAR(o[t * VALUES + j], output, 1e-5);
        }
    }
    steps.q = NULL;
    steps.state = before;
    simd->delta_rule(&steps);
    for (int i = 0; i < AREA; i++)
        CHECK(same(before[i], c[i]));
}

int main(int argc, char **argv) {
    for (const simd_t *const *set = simd_sets; *set; set++)
        printf("%s: %s\n", (*set)->name, (*set)->supported() ? "tested" : "skipped on this CPU");
    return run_unit_tests(argc, argv);
}
