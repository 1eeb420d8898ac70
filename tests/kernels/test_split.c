#include "kernels/reference/split.h"
#include "tests/support/kernel_test.h"

#include <inttypes.h>

static void check_split(attnd_qkv_split_t split, int64_t misalignment) {
    test_case("%s, %" PRId64 " x (%" PRId64 " + %" PRId64 " + %" PRId64 "), strides %" PRId64
              " and %" PRId64 ", misaligned by %" PRId64,
              attnd_dtype_name(split.dtype), split.num_tokens, split.q_width, split.k_width,
              split.v_width, split.token_stride, split.column_stride, misalignment);
    split_case_t c = {.split = split, .misalignment = misalignment};
    bool huge = split.num_tokens > 1 << 16;
    CHECK_OK(split_case_make(test_fixture, &c, !huge));
    CHECK_OK(attnd_qkv_split(test_fixture->device, &c.split, test_fixture->launch.stream));
    CHECK_OK(split_case_check(&c, huge ? 16 : split.num_tokens));
    CHECK_OK(fixture_clear(test_fixture));
}

/* Sizes are multiples of `unit`, and rows are padded by `padding` elements. */
static attnd_qkv_split_t random_split(int64_t unit, bool transposed, int64_t padding) {
    attnd_qkv_split_t split = {
        .dtype = (attnd_dtype_t)TEST_ONE_OF(ATTND_FP16, ATTND_BF16, ATTND_FP32),
        .num_tokens = round_up(test_between(1, 150), transposed ? unit : 1),
        .q_width = round_up(test_between(1, 200), unit),
        .k_width = round_up(test_between(0, 200), unit),
        .v_width = round_up(test_between(0, 600), unit),
    };
    int64_t width = split.q_width + split.k_width + split.v_width;
    split.token_stride = transposed ? 1 : width + padding;
    split.column_stride = transposed ? split.num_tokens + padding : 1;
    return split;
}

TEST(moves_every_bit_of_aligned_rows) {
    for (int i = 0; i < 16; i++)
        check_split(random_split(TEST_ONE_OF(8, 64), i % 2, TEST_ONE_OF(0, 8)), 0);
}

TEST(takes_any_sizes_and_alignment) {
    for (int i = 0; i < 16; i++)
        check_split(random_split(TEST_ONE_OF(1, 8), i % 2, test_between(0, 3)), test_between(0, 3));
}

TEST(takes_any_strides) {
    for (int i = 0; i < 12; i++) {
        attnd_qkv_split_t split = random_split(TEST_ONE_OF(1, 8), i % 2, 0);
        int64_t step = test_between(1, 3);
        split.token_stride *= step * TEST_ONE_OF(1, -1);
        split.column_stride *= step * TEST_ONE_OF(1, -1);
        check_split(split, 0);
    }
}

TEST(reaches_past_2_to_the_32_bytes) {
    test_needs_large();
    attnd_qkv_split_t split = {ATTND_BF16,           1 << 20,           128, 128, 2048,
                               .token_stride = 2304, .column_stride = 1};
    check_split(split, 0);
    split.token_stride = 1;
    split.column_stride = split.num_tokens;
    check_split(split, 0);
}

TEST(nothing_to_move_needs_no_tensors) {
    attnd_qkv_split_t split = {.dtype = ATTND_FP16, .q_width = 8, .k_width = 8, .v_width = 8};
    CHECK_OK(attnd_qkv_split(test_fixture->device, &split, NULL));
}

TEST(refuses_bad_arguments_by_name) {
    float data[8];
    const attnd_qkv_split_t good = {ATTND_FP32, 1, 1,        1,        1,       data,
                                    0,          0, data + 3, data + 4, data + 5};
    attnd_qkv_split_t split = good;
    split.dtype = ATTND_INT32;
    CHECK_INVALID(attnd_qkv_split(test_fixture->device, &split, NULL), "dtype is INT32");
    split = good;
    split.k_width = -1;
    CHECK_INVALID(attnd_qkv_split(test_fixture->device, &split, NULL), "k_width is -1");
    split = good;
    split.token_stride = INT64_MAX;
    CHECK_INVALID(attnd_qkv_split(test_fixture->device, &split, NULL), "token_stride");
    split = good;
    split.v = NULL;
    CHECK_INVALID(attnd_qkv_split(test_fixture->device, &split, NULL), "v is NULL");
    split = good;
    split.q = (char *)data + 2;
    CHECK_INVALID(attnd_qkv_split(test_fixture->device, &split, NULL), "q is not aligned");
}

int main(int argc, char **argv) {
    return run_kernel_tests(argc, argv);
}
