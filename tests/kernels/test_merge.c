/* merge_states against its reference. */
#include "kernels/reference/merge.h"
#include "tests/support/kernel_test.h"

enum { MAX_DIM = 512 };

typedef struct {
    attnd_merge_states_t merge;
    buffer_t o_parts, lse_parts, o, lse;
} case_t;

static case_t make_case(attnd_merge_states_t merge, float lse_deviation) {
    case_t c = {.merge = merge};
    int64_t rows = merge.num_rows, parts = merge.num_parts;
    test_case("%s, %d parts of %lld x %d", attnd_dtype_name(merge.dtype), merge.num_parts,
              (long long)rows, merge.head_dim);
    CHECK_OK(
        buffer_random(test_fixture, &c.o_parts, merge.dtype, parts * rows * merge.head_dim, 1));
    CHECK_OK(buffer_random(test_fixture, &c.lse_parts, ATTND_FP32, parts * rows, lse_deviation));
    CHECK_OK(buffer_poisoned(test_fixture, &c.o, merge.dtype, rows * merge.head_dim));
    CHECK_OK(buffer_poisoned(test_fixture, &c.lse, ATTND_FP32, rows));
    c.merge.o_parts = c.o_parts.data;
    c.merge.lse_parts = c.lse_parts.data;
    c.merge.o = c.o.data;
    c.merge.lse = c.lse.data;
    return c;
}

static attnd_status_t run(const case_t *c) {
    return attnd_merge_states(test_fixture->device, &c->merge, test_fixture->launch.stream);
}

static void check_case(case_t *c) {
    enum { SAMPLES = 64 };
    CHECK_OK(run(c));
    int32_t dim = c->merge.head_dim;
    comparison_t o = compare_rows("o", 1.1 * unit_roundoff(c->merge.dtype), 1e-6);
    comparison_t lse = compare_rows("lse", 1e-6, 1e-5);
    for (int64_t i = 0; i < min64(SAMPLES, c->merge.num_rows); i++) {
        int64_t row = sample_row(i, SAMPLES, c->merge.num_rows);
        double want[MAX_DIM],
            want_lse = reference_merge(&c->merge, &c->o_parts, &c->lse_parts, row, want);
        compare_row(&o, &c->o, row * dim, want, dim, "row %lld", (long long)row);
        compare_row(&lse, &c->lse, row, &want_lse, 1, "row %lld", (long long)row);
    }
    if (c->merge.num_rows > 0) {
        CHECK_OK(compare_verdict(&o));
        CHECK_OK(compare_verdict(&lse));
    }
    CHECK_OK(fixture_clear(test_fixture));
}

static case_t random_case(void) {
    attnd_merge_states_t merge = {
        .dtype = TEST_ONE_OF(ATTND_FP16, ATTND_BF16),
        .num_parts = TEST_ONE_OF(0, 1, 2, 2, 3, 9),
        .num_rows = test_between(0, 200),
        .head_dim = TEST_ONE_OF(8, 80, 128, MAX_DIM),
    };
    return make_case(merge, (float)TEST_ONE_OF(1, 1, 500));
}

TEST(matches_the_reference) {
    for (int i = 0; i < 16; i++) {
        case_t c = random_case();
        check_case(&c);
    }
}

TEST(a_part_with_an_infinite_lse_counts_for_nothing_even_if_it_holds_nan) {
    for (int i = 0; i < 12; i++) {
        case_t c = random_case();
        CHECK_OK(buffer_fetch(&c.lse_parts));
        for (int64_t at = 0; at < c.lse_parts.count; at += test_between(1, 3)) {
            dtype_store(ATTND_FP32, c.lse_parts.host, at, at % 2 ? INFINITY : -INFINITY);
            CHECK_OK(buffer_poison(&c.o_parts, at * c.merge.head_dim, c.merge.head_dim));
        }
        CHECK_OK(buffer_push(&c.lse_parts));
        check_case(&c);
    }
}

TEST(parts_past_2_to_the_31_elements) {
    test_needs_large();
    case_t c = make_case(
        (attnd_merge_states_t){
            .dtype = ATTND_BF16, .num_parts = 9, .num_rows = 1 << 21, .head_dim = 128},
        1);
    check_case(&c);
}

TEST(bad_arguments_are_named) {
    case_t good = make_case(
               (attnd_merge_states_t){
                   .dtype = ATTND_FP16, .num_parts = 2, .num_rows = 4, .head_dim = 64},
               1),
           c;
    c = good, c.merge.dtype = ATTND_FP32;
    CHECK_INVALID(run(&c), "dtype is FP32");
    c = good, c.merge.head_dim = 12;
    CHECK_INVALID(run(&c), "head_dim is 12");
    c = good, c.merge.num_rows = INT64_MAX;
    CHECK_INVALID(run(&c), "num_rows is");
    c = good, c.merge.lse_parts = NULL;
    CHECK_INVALID(run(&c), "lse_parts is NULL");
}

int main(int argc, char **argv) {
    return run_kernel_tests(argc, argv);
}
