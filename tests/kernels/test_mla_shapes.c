/* MLA on random shapes, with every option in any combination. */
#include "kernels/reference/mla.h"
#include "tests/support/kernel_test.h"

enum { MAX_BATCH = 6, MAX_KEYS = 1300, FEW_TOKENS = 8 };

static mla_case_t random_case(bool device_lengths) {
    static int32_t q_lens[MAX_BATCH], kv_lens[MAX_BATCH];
    int32_t batch_size = test_between(1, MAX_BATCH), rows = TEST_ONE_OF(0, 0, 3);
    for (int32_t b = 0; b < batch_size; b++) {
        rows += q_lens[b] = b ? TEST_ONE_OF(0, 1, 1, 2, 5) : 1;
        kv_lens[b] = test_between(0, TEST_ONE_OF(4, 200, MAX_KEYS));
    }
    mla_case_t c = {
        .problem = {.dtype = TEST_ONE_OF(ATTND_FP16, ATTND_BF16),
                    .num_heads = TEST_ONE_OF(3, 8, 16, 64, 128, test_between(1, 128)),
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

static void use_engine_rows(mla_case_t *c) {
    attnd_mla_problem_t *p = &c->problem;
    p->row_bytes = TEST_ONE_OF(656, 584);
    p->dtype = ATTND_BF16;
    p->kv_dtype = TEST_ONE_OF(ATTND_NO_DTYPE, ATTND_FP8_E4M3);
    p->latent_dim = 512;
    p->no_rope = p->row_bytes == 584;
}

static void use_lists(mla_case_t *c) {
    attnd_mla_problem_t *p = &c->problem;
    p->topk = TEST_ONE_OF(1, 64, 200, 2051);
    p->extra_topk = TEST_ONE_OF(0, 0, 3, 128);
    p->extra_page_size = p->extra_topk ? TEST_ONE_OF(1, 6, 64) : 0;
    c->full_lists = !test_between(0, 3);
    if (test_between(0, 1))
        use_engine_rows(c);
    test_case("%d heads, rows of %d, lists of %d and %d", p->num_heads, p->row_bytes, p->topk,
              p->extra_topk);
}

static void use_few_heads(mla_case_t *c) {
    use_lists(c);
    use_engine_rows(c);
    c->problem.num_heads = TEST_ONE_OF(8, 16, test_between(1, 16));
    test_case("%d heads, rows of %d, lists of %d and %d", c->problem.num_heads,
              c->problem.row_bytes, c->problem.topk, c->problem.extra_topk);
}

/* No more tokens than sequences, although one sequence may have several. */
static void use_few_tokens(mla_case_t *c) {
    static int32_t q_lens[FEW_TOKENS], kv_lens[FEW_TOKENS];
    attnd_mla_problem_t *p = &c->problem;
    int32_t batch_size = test_between(1, FEW_TOKENS), longest = test_large() ? 6000 : 2500;
    for (int32_t b = 0; b < batch_size; b++) {
        q_lens[b] = 0;
        kv_lens[b] = test_between(0, TEST_ONE_OF(4, 300, 1000, longest));
    }
    for (int32_t left = TEST_ONE_OF(batch_size, test_between(1, batch_size)); left > 0; left--)
        q_lens[test_between(0, batch_size - 1)]++;
    c->q_lens = q_lens;
    p->batch.batch_size = batch_size;
    p->batch.kv_lens = kv_lens;
    p->num_heads = TEST_ONE_OF(8, 16, test_between(1, 16));
    p->kv_dtype = ATTND_NO_DTYPE;
    if (p->bounds.max_rows)
        p->bounds = (attnd_bounds_t){batch_size, longest};
    test_case("%d sequences, %d heads, latent %d", batch_size, p->num_heads, p->latent_dim);
}

/* `change` is optional. */
static void check_random_cases(bool device_lengths, void (*change)(mla_case_t *)) {
    for (int i = 0; i < (test_large() ? 60 : 16); i++) {
        mla_case_t c = random_case(device_lengths);
        if (change)
            change(&c);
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
    check_random_cases(false, NULL);
}

TEST(lengths_on_the_device_match_the_reference) {
    check_random_cases(true, NULL);
}

TEST(a_few_tokens_of_a_few_heads_match_the_reference) {
    check_random_cases(false, use_few_tokens);
    check_random_cases(true, use_few_tokens);
}

TEST(an_engines_fp8_rows_match_the_reference) {
    check_random_cases(false, use_engine_rows);
}

TEST(index_lists_match_the_reference) {
    check_random_cases(false, use_lists);
    check_random_cases(true, use_lists);
}

TEST(lists_of_fp8_rows_match_the_reference_for_a_few_heads) {
    check_random_cases(false, use_few_heads);
    check_random_cases(true, use_few_heads);
}

TEST(a_prefill_over_lists_runs_in_slices) {
    int32_t q_lens[] = {test_fixture->device->num_units + 40, 0, 33}, kv_lens[] = {900, 5, 33};
    mla_case_t c = {.problem = {.dtype = ATTND_BF16,
                                .num_heads = 8,
                                .sm_scale = 0.072f,
                                .causal = true,
                                .batch = {3, 16, .kv_lens = kv_lens},
                                .topk = 150},
                    .q_lens = q_lens,
                    .shuffled = true};
    CHECK_OK(mla_case_make(test_fixture, &c));
    attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){.slice_us = 1});
    CHECK_OK(attnd_mla_plan(test_fixture->plan, &c.problem));
    CHECK_OK(fixture_load_plan(test_fixture));
    attnd_launch_t launch = test_fixture->launch;
    int32_t num_slices = attnd_plan_info(test_fixture->plan)->num_slices;
    CHECK_EQ(num_slices, ceil_div(q_lens[0] + 33, test_fixture->device->num_units));
    for (launch.slice = 1; launch.slice <= num_slices; launch.slice++)
        CHECK_OK(attnd_mla_run(test_fixture->plan, &c.tensors, &launch));
    CHECK_OK(mla_case_check(&c, 1000, 2));
}

TEST(lists_beyond_the_workspace_still_run_as_one_slice) {
    int32_t length = device_is_gpu(test_fixture->device) ? 80 : 20;
    mla_case_t c = {.problem = {ATTND_FP16,
                                1,
                                0.072f,
                                true,
                                {1, 4, .kv_lens = &(int32_t){3}},
                                .latent_dim = 256,
                                .no_rope = true,
                                .topk = ATTND_MLA_MAX_TOPK},
                    .q_lens = &length};
    CHECK_OK(mla_case_make(test_fixture, &c));
    CHECK_OK(attnd_mla_plan(test_fixture->plan, &c.problem));
    CHECK_EQ(attnd_plan_info(test_fixture->plan)->num_slices, 1);
    CHECK_OK(fixture_load_plan(test_fixture));
    attnd_launch_t launch = test_fixture->launch;
    launch.slice = 1;
    CHECK_OK(attnd_mla_run(test_fixture->plan, &c.tensors, &launch));
    CHECK_OK(mla_case_check(&c, length, 1));
}

static mla_case_t listed_case(int32_t heads, const int32_t *q_lens, const int32_t *kv_lens) {
    return (mla_case_t){
        {ATTND_BF16, heads, 0.072f, true, {2, 16, .kv_lens = kv_lens}, .topk = 1500},
        q_lens,
        .shuffled = true};
}

TEST(batch_invariant_bits_of_a_list_do_not_depend_on_company) {
    for (int32_t heads = 8; heads <= 128; heads *= 16) {
        int32_t q_lens[] = {1, test_large() ? 150 : 3}, kv_lens[] = {900, 700};
        mla_case_t c = listed_case(heads, q_lens, kv_lens);
        c.full_lists = true;
        CHECK_OK(mla_case_make(test_fixture, &c));
        attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){.batch_invariant = true});
        buffer_t alone, among = c.o;
        among.count = (int64_t)heads * ATTND_MLA_LATENT_DIM;
        CHECK_OK(buffer_poisoned(test_fixture, &alone, ATTND_BF16, among.count));
        for (; c.problem.batch.batch_size > 0; c.problem.batch.batch_size--) {
            CHECK_OK(attnd_mla_plan(test_fixture->plan, &c.problem));
            CHECK_OK(fixture_load_plan(test_fixture));
            CHECK_OK(attnd_mla_run(test_fixture->plan, &c.tensors, &test_fixture->launch));
            CHECK_OK(mla_case_check(&c, 4, 2));
            c.tensors.o.data = alone.data;
        }
        CHECK_OK(compare_bits("o", &alone, &among));
        CHECK_OK(fixture_clear(test_fixture));
    }
}

TEST(lists_match_the_reference_around_whole_waves) {
    test_needs_large();
    int32_t units = test_fixture->device->num_units;
    const int32_t counts[] = {0, units / 2 + 3, units + 1, 2 * units - 5, 3000};
    for (size_t i = 0; i < 4 * COUNT_OF(counts); i++) {
        int32_t count = counts[i / 4], q_lens[] = {count / 3, count - count / 3};
        mla_case_t c = listed_case(i % 2 ? 8 : 128, q_lens, (int32_t[]){3000, 2500});
        bool is_padded = i & 2 && count > 0;
        test_case("%d tokens of %d heads, padded %d", count, c.problem.num_heads, is_padded);
        if (is_padded)
            c.problem.bounds = (attnd_bounds_t){count + 2, 3000};
        CHECK_OK(mla_case_make(test_fixture, &c));
        attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){.replayable = i % 4 == 1});
        CHECK_OK(attnd_mla_plan(test_fixture->plan, &c.problem));
        CHECK_OK(fixture_load_plan(test_fixture));
        CHECK_OK(attnd_mla_run(test_fixture->plan, &c.tensors, &test_fixture->launch));
        CHECK_OK(mla_case_check(&c, 4, 2));
        CHECK_OK(buffer_fetch(&c.lse));
        for (int64_t row = 0; row < c.lse.count; row++)
            CHECK_EQ(!isnan(buffer_at(&c.lse, row)), row < (int64_t)count * c.problem.num_heads);
        CHECK_OK(fixture_clear(test_fixture));
    }
}

/* The counts lead to clusters of every size. The first is also run in slices. */
TEST(lists_of_fp8_rows_match_the_reference_for_any_number_of_tokens) {
    test_needs_large();
    static const int32_t counts[] = {700, 1, 9, 16, 24, 32, 64, 70, 100, 140};
    for (size_t i = 0; i < 3 * COUNT_OF(counts); i++) {
        int32_t count = counts[i / 3], q_lens[] = {count / 3, count - count / 3};
        mla_case_t c = listed_case(TEST_ONE_OF(8, 16), q_lens, (int32_t[]){3000, 2500});
        use_engine_rows(&c);
        c.problem.topk = count > 100 ? 1500 : (int32_t[]){2048, 3073, 24576}[i % 3];
        c.full_lists = i % 2;
        test_case("%d tokens, lists of %d, rows of %d", count, c.problem.topk, c.problem.row_bytes);
        CHECK_OK(mla_case_make(test_fixture, &c));
        attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){.slice_us = i < 3});
        CHECK_OK(attnd_mla_plan(test_fixture->plan, &c.problem));
        CHECK_OK(fixture_load_plan(test_fixture));
        attnd_launch_t launch = test_fixture->launch;
        int32_t num_slices = attnd_plan_info(test_fixture->plan)->num_slices;
        CHECK_EQ(num_slices > 1, i < 3);
        for (launch.slice = 1; launch.slice <= num_slices; launch.slice++)
            CHECK_OK(attnd_mla_run(test_fixture->plan, &c.tensors, &launch));
        CHECK_OK(mla_case_check(&c, 4, 2));
        CHECK_OK(buffer_fetch(&c.lse));
        for (int64_t row = 0; row < c.lse.count; row++)
            CHECK(!isnan(buffer_at(&c.lse, row)));
        CHECK_OK(fixture_clear(test_fixture));
    }
}

#define REFUSED(change, message)                                                                   \
    (bad = c.problem, bad.change, CHECK_INVALID(attnd_mla_plan(test_fixture->plan, &bad), message))

TEST(bad_lists_and_rows_are_named) {
    int32_t length = 1;
    mla_case_t c = {.problem = {ATTND_BF16, 8, 1, .batch = {1, 1, .kv_lens = &length}, .topk = 4},
                    .q_lens = &length};
    CHECK_OK(mla_case_make(test_fixture, &c));
    attnd_mla_problem_t bad;
    REFUSED(topk = -1, "topk is -1");
    REFUSED(extra_topk = 4, "extra_page_size is 0");
    REFUSED(extra_page_size = 4, "a second pool needs its list");
    REFUSED(row_bytes = 576, "row_bytes is 576");
    REFUSED(row_bytes = 584, "no rotary part");
    CHECK_OK(attnd_mla_plan(test_fixture->plan, &c.problem));
    CHECK_OK(fixture_load_plan(test_fixture));
    c.tensors.extra_ckv = c.tensors.ckv;
    CHECK_INVALID(attnd_mla_run(test_fixture->plan, &c.tensors, &test_fixture->launch),
                  "a second pool is given");
    c.tensors.extra_indices = c.tensors.topk_indices;
    CHECK_INVALID(attnd_mla_run(test_fixture->plan, &c.tensors, &test_fixture->launch),
                  "extra_indices is given");
    c.tensors.topk_indices = NULL;
    CHECK_INVALID(attnd_mla_run(test_fixture->plan, &c.tensors, &test_fixture->launch),
                  "topk_indices");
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
