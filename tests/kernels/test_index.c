/* Sparse MLA's indexer. */
#include "kernels/reference/index.h"
#include "tests/support/kernel_test.h"

#include <string.h>

enum { MAX_BATCH = 4, MAX_Q_LEN = 19, MAX_KEYS = 700 };

static void run_slices(index_case_t *c, int32_t slice_us) {
    attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){.slice_us = slice_us});
    CHECK_OK(attnd_mla_index_plan(test_fixture->plan, &c->problem));
    CHECK_OK(fixture_load_plan(test_fixture));
    attnd_launch_t launch = test_fixture->launch;
    for (launch.slice = 1; launch.slice <= attnd_plan_info(test_fixture->plan)->num_slices;
         launch.slice++)
        CHECK_OK(attnd_mla_index_run(test_fixture->plan, &c->tensors, &launch));
}

static index_case_t random_case(bool whole_numbers) {
    static int32_t q_lens[MAX_BATCH], kv_lens[MAX_BATCH], kv_last[MAX_BATCH * MAX_Q_LEN + 3];
    int32_t batch_size = test_between(1, MAX_BATCH), rows = TEST_ONE_OF(0, 3);
    for (int32_t b = 0; b < batch_size; b++) {
        rows += q_lens[b] = b ? TEST_ONE_OF(0, 1, 2, MAX_Q_LEN) : TEST_ONE_OF(1, MAX_Q_LEN);
        kv_lens[b] = test_between(0, TEST_ONE_OF(4, 130, MAX_KEYS, MAX_KEYS));
    }
    for (size_t i = 0; i < COUNT_OF(kv_last); i++)
        kv_last[i] = TEST_ONE_OF(INT32_MIN, INT32_MAX, 63, test_between(-1, MAX_KEYS));
    int32_t dim = TEST_ONE_OF(16, 48, 128, 256), on_device = test_between(0, 1);
    index_case_t c = {
        .problem = {.dtype = TEST_ONE_OF(ATTND_FP16, ATTND_BF16, ATTND_FP8_E4M3),
                    .kv_dtype = TEST_ONE_OF(ATTND_NO_DTYPE, ATTND_FP8_E4M3),
                    .num_heads = TEST_ONE_OF(1, 2, 32, 64, test_between(1, 128)),
                    .head_dim = dim,
                    .topk = TEST_ONE_OF(1, 7, 64, 300, 2048),
                    .row_bytes = TEST_ONE_OF(0, 0, dim + 4),
                    .batch = {batch_size, TEST_ONE_OF(1, 16, 64, test_between(1, 100)),
                              .kv_lens = kv_lens},
                    .bounds = {on_device * rows, on_device * TEST_ONE_OF(MAX_KEYS, 1 << 16)},
                    .causal = test_between(0, 1)},
        .q_lens = q_lens,
        .kv_last = test_between(0, 2) ? NULL : kv_last,
        .whole_numbers = whole_numbers,
    };
    const attnd_mla_index_problem_t *p = &c.problem;
    test_case("%s over %s, %d heads of %d, top %d, rows of %d, page %d, bounds %d",
              attnd_dtype_name(p->dtype), attnd_dtype_name(p->kv_dtype), p->num_heads, dim, p->topk,
              p->row_bytes, p->batch.page_size, on_device);
    return c;
}

static void check_random_cases(bool whole_numbers) {
    for (int i = 0; i < 40; i++) {
        index_case_t c = random_case(whole_numbers);
        CHECK_OK(index_case_make(test_fixture, &c));
        run_slices(&c, i % 2);
        CHECK_OK(index_case_check(&c, 8));
        int64_t real = (int64_t)c.lengths.qo_indptr[c.problem.batch.batch_size] * c.problem.topk;
        for (int64_t at = 0; at < c.scores.count; at++)
            CHECK_EQ(isnan(buffer_at(&c.scores, at)) != 0, at >= real);
        CHECK_OK(fixture_clear(test_fixture));
    }
}

TEST(any_mix_of_options_matches_the_reference) {
    check_random_cases(false);
}

TEST(ties_go_to_the_lower_position) {
    check_random_cases(true);
}

TEST(ties_hold_across_the_splits_of_a_long_context) {
    static const int32_t topks[] = {1, 2048, 9000, ATTND_MLA_MAX_TOPK};
    for (size_t i = 0; i < COUNT_OF(topks); i++) {
        int32_t q_lens[] = {3, 1, 2}, kv_lens[] = {topks[i] > 9000 ? 270000 : 40000, 5, 9000};
        index_case_t c = {
            {ATTND_BF16, 0, 2, 16, topks[i], 0, {3, 64, .kv_lens = kv_lens}, .causal = true},
            q_lens,
            .whole_numbers = true};
        test_case("top %d", topks[i]);
        CHECK_OK(index_case_make(test_fixture, &c));
        run_slices(&c, (int32_t)i % 2);
        CHECK(attnd_plan_info(test_fixture->plan)->workspace_bytes > 0);
        CHECK_OK(index_case_check(&c, 6));
        CHECK_OK(fixture_clear(test_fixture));
    }
}

TEST(a_long_prompt_goes_in_rounds) {
    test_needs_large();
    int32_t q_lens[] = {701, 0, 1, 650}, kv_lens[] = {3000, 9, 5000, 650};
    index_case_t c = {
        {ATTND_FP8_E4M3, 0, 40, 128, 2048, 132, {4, 64, .kv_lens = kv_lens}, .causal = true},
        .q_lens = q_lens};
    CHECK_OK(index_case_make(test_fixture, &c));
    run_slices(&c, 0);
    CHECK_OK(index_case_check(&c, 10));
    for (int64_t at = 0; at < c.scores.count; at++)
        CHECK(!isnan(buffer_at(&c.scores, at)));
}

TEST(a_token_has_the_same_bits_in_a_prompt_and_alone) {
    enum { TOKENS = 21, TOPK = 100 };
    int32_t q_len = TOKENS, kv_len = 9000;
    index_case_t c = {{ATTND_BF16, 0, 8, 32, TOPK, 0, {1, 16, .kv_lens = &kv_len}, .causal = true},
                      .q_lens = &q_len};
    CHECK_OK(index_case_make(test_fixture, &c));
    run_slices(&c, 0);
    CHECK_OK(index_case_check(&c, 2));
    for (int64_t token = 0; token < TOKENS; token += 5) {
        index_case_t alone = c;
        alone.problem.batch.qo_indptr = (int32_t[]){0, 1};
        alone.problem.batch.kv_lens = &(int32_t){kv_len - TOKENS + 1 + (int32_t)token};
        alone.tensors.q.data = buffer_address(&c.q, token * 8 * 32);
        alone.tensors.weights += token * 8;
        run_slices(&alone, 0);
        buffer_t scores = c.scores, list = c.topk_indices;
        scores.host = list.host = NULL;
        CHECK_OK(buffer_fetch(&scores));
        CHECK_OK(buffer_fetch(&list));
        CHECK(memcmp(scores.host, (char *)c.scores.host + token * TOPK * 4, TOPK * 4L) == 0);
        CHECK(memcmp(list.host, (int32_t *)c.topk_indices.host + token * TOPK, TOPK * 4L) == 0);
    }
}

TEST(infinite_scores_keep_their_place_and_nan_comes_last) {
    static const float keys[] = {NAN, -INFINITY, 0, INFINITY, 2, -3};
    static const int32_t want[] = {3, 4, 2, 5, 1, 0, -1};
    int32_t q_len = 1, kv_len = COUNT_OF(keys);
    index_case_t c = {{ATTND_BF16, 0, 2, 16, COUNT_OF(want), .batch = {1, 16, .kv_lens = &kv_len}},
                      .q_lens = &q_len};
    CHECK_OK(index_case_make(test_fixture, &c));
    buffer_t *inputs[] = {&c.q, &c.weights, &c.k};
    for (size_t i = 0; i < COUNT_OF(inputs); i++) {
        CHECK_OK(buffer_fetch(inputs[i]));
        memset(inputs[i]->host, 0, (size_t)inputs[i]->count * dtype_size(inputs[i]->dtype));
    }
    for (int64_t h = 0; h < 2; h++) { /* so the score is the key's first value */
        dtype_store(ATTND_BF16, c.q.host, h * 16, h ? -1 : 1);
        dtype_store(ATTND_FP32, c.weights.host, h, h ? -1 : 1);
    }
    for (int32_t at = 0; at < kv_len; at++)
        dtype_store(ATTND_BF16, c.k.host, page_table_slot(&c.table, 0, at) * 16, keys[at]);
    for (size_t i = 0; i < COUNT_OF(inputs); i++)
        CHECK_OK(buffer_push(inputs[i]));
    run_slices(&c, 0);
    CHECK_OK(buffer_fetch(&c.topk_indices));
    CHECK(memcmp(c.topk_indices.host, want, sizeof want) == 0);
    CHECK(buffer_at(&c.scores, 0) == INFINITY && isnan(buffer_at(&c.scores, 5)));
}

#define REFUSED(change, message)                                                                   \
    (bad = c.problem, bad.change,                                                                  \
     CHECK_INVALID(attnd_mla_index_plan(test_fixture->plan, &bad), message))
#define RUN_REFUSED(change, message)                                                               \
    (tensors = c.tensors, tensors.change,                                                          \
     CHECK_INVALID(attnd_mla_index_run(test_fixture->plan, &tensors, &test_fixture->launch),       \
                   message))

TEST(bad_arguments_are_named) {
    int32_t length = 1;
    index_case_t c = {{ATTND_BF16, 0, 2, 16, 4, 20, .batch = {1, 4, .kv_lens = &length}},
                      .q_lens = &length};
    CHECK_OK(index_case_make(test_fixture, &c));
    attnd_mla_index_problem_t bad;
    REFUSED(topk = 0, "topk is 0");
    REFUSED(num_heads = 129, "num_heads is 129");
    REFUSED(head_dim = 24, "head_dim is 24");
    REFUSED(row_bytes = 132, "row_bytes is 132");
    REFUSED(kv_dtype = ATTND_BF16, "kv_dtype is BF16");
    run_slices(&c, 0);
    attnd_mla_index_tensors_t tensors;
    RUN_REFUSED(weights = NULL, "weights is NULL");
    RUN_REFUSED(topk_indices = NULL, "topk_indices is NULL");
    RUN_REFUSED(k_scale = 2, "their own scales");
    RUN_REFUSED(k.token_stride = 32, "k.token_stride");
}

int main(int argc, char **argv) {
    return run_kernel_tests(argc, argv);
}
