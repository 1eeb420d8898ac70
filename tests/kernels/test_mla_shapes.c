/* MLA on random shapes, with every option in any combination. */
#include "kernels/reference/mla.h"
#include "tests/support/kernel_test.h"

enum { MAX_BATCH = 6, MAX_KEYS = 1300 };

static mla_case_t random_case(bool device_lengths) {
    static int32_t q_lens[MAX_BATCH], kv_lens[MAX_BATCH];
    int32_t batch_size = test_between(1, MAX_BATCH), rows = TEST_ONE_OF(0, 0, 3);
    for (int32_t b = 0; b < batch_size; b++) {
        rows += q_lens[b] = b ? TEST_ONE_OF(0, 1, 1, 2, 5) : 1;
        kv_lens[b] = test_between(0, TEST_ONE_OF(4, 200, MAX_KEYS));
    }
    mla_case_t c = {
        .problem = {.dtype = TEST_ONE_OF(ATTND_FP16, ATTND_BF16),
                    .num_heads = TEST_ONE_OF(16, 64, 128, test_between(1, 128)),
                    .sm_scale = 0.072f,
                    .causal = test_between(0, 1),
                    .batch = {batch_size, TEST_ONE_OF(1, 16, 48, 64, 544, test_between(1, 100)),
                              .kv_lens = kv_lens},
                    .bounds = {device_lengths ? rows : 0, device_lengths ? MAX_KEYS : 0},
                    .kv_dtype = TEST_ONE_OF(ATTND_NO_DTYPE, ATTND_FP8_E4M3),
                    .latent_dim = TEST_ONE_OF(0, 256, 512),
                    .no_rope = !test_between(0, 2)},
        .q_lens = q_lens,
        .shuffled = true,
        .apart = test_between(0, 1),
        .with_sinks = test_between(0, 1),
        .strided = test_between(0, 1),
    };
    const attnd_mla_problem_t *p = &c.problem;
    test_case("%s over %s, %d heads, latent %d, no_rope %d, page %d, sinks %d, strided %d",
              attnd_dtype_name(p->dtype), attnd_dtype_name(p->kv_dtype), p->num_heads,
              p->latent_dim, p->no_rope, p->batch.page_size, c.with_sinks, c.strided);
    return c;
}

static void check_random_cases(bool device_lengths) {
    for (int i = 0; i < (test_large() ? 60 : 16); i++) {
        mla_case_t c = random_case(device_lengths);
        CHECK_OK(mla_case_make(test_fixture, &c));
        CHECK_OK(attnd_mla_plan(test_fixture->plan, &c.problem));
        CHECK_OK(fixture_load_plan(test_fixture));
        CHECK_OK(attnd_mla_run(test_fixture->plan, &c.tensors, &test_fixture->launch));
        CHECK_OK(buffer_poison(&c.o, 0, c.o.count));
        test_fixture->launch.reuse_table = true;
        CHECK_OK(attnd_mla_run(test_fixture->plan, &c.tensors, &test_fixture->launch));
        CHECK_OK(buffer_fetch(&c.o));
        CHECK_OK(buffer_fetch(&c.lse));
        CHECK_OK(mla_case_check(&c, 10, 5));
        int64_t rows = 0; /* those past them are padding */
        for (int32_t b = 0; b < c.problem.batch.batch_size; b++)
            rows += (int64_t)c.q_lens[b] * c.problem.num_heads;
        for (int64_t row = 0; row < c.lse.count; row++)
            CHECK_EQ(!isnan(buffer_at(&c.o, row * (c.o.count / c.lse.count))), row < rows);
        CHECK_OK(fixture_clear(test_fixture));
    }
}

TEST(any_mix_of_options_matches_the_reference) {
    check_random_cases(false);
}

TEST(lengths_on_the_device_match_the_reference) {
    check_random_cases(true);
}

static void fill(buffer_t *buffer, int64_t first, int64_t count, float value) {
    CHECK_OK(buffer_fetch(buffer));
    for (int64_t i = first; i < first + count; i++)
        dtype_store(buffer->dtype, buffer->host, i, value);
    CHECK_OK(buffer_push(buffer));
}

TEST(one_key_with_a_huge_score_gives_its_value) {
    static const float values[] = {30000, 35700, 133120, 174080};
    for (int i = 0; i < 12; i++) {
        int32_t q_len = 1, kv_len = (int32_t[]){1, 130, 3000}[i / 4];
        mla_case_t c = {.problem = {.dtype = i & 2 ? ATTND_BF16 : ATTND_FP16,
                                    .num_heads = 16,
                                    .sm_scale = 0.072f,
                                    .batch = {1, 16, .kv_lens = &kv_len}},
                        .q_lens = &q_len};
        test_case("%g among %d keys", values[i % 4], kv_len);
        CHECK_OK(mla_case_make(test_fixture, &c));
        fill(&c.q[0], 0, c.q[0].count, values[i % 4]);
        fill(&c.kv[0], page_table_slot(&c.table, 0, test_between(0, kv_len - 1)) * MLA_KEY_DIM,
             MLA_KEY_DIM, values[i % 4]);
        CHECK_OK(attnd_mla_plan(test_fixture->plan, &c.problem));
        CHECK_OK(fixture_load_plan(test_fixture));
        CHECK_OK(attnd_mla_run(test_fixture->plan, &c.tensors, &test_fixture->launch));
        CHECK_OK(mla_case_check(&c, 1, 5));
        CHECK_OK(fixture_clear(test_fixture));
    }
}

TEST(a_latent_of_another_size_is_refused) {
    mla_case_t c = random_case(true);
    c.problem.latent_dim = 128;
    CHECK_INVALID(attnd_mla_plan(test_fixture->plan, &c.problem), "latent_dim is 128");
}

int main(int argc, char **argv) {
    return run_kernel_tests(argc, argv);
}
