#include "kernels/reference/moe.h"
#include "tests/support/kernel_test.h"

static void run(const moe_case_t *c) {
    CHECK_OK(attnd_moe_run(test_fixture->plan, &c->tensors, &test_fixture->launch));
}

/* Ids are drawn from `lowest` to `highest`, so they repeat within a token. A second run, on the
 * workspace as the first left it, must give the same bits. */
static void check_layer(attnd_moe_problem_t p, int32_t lowest, int32_t highest) {
    test_case("%s, %d tokens, top %d of %d experts, K %d, I %d, ids %d to %d",
              attnd_dtype_name(p.dtype), p.num_tokens, p.top_k, p.num_experts, p.hidden_size,
              p.intermediate_size, lowest, highest);
    int32_t *ids, slots = p.num_tokens * p.top_k;
    CHECK_OK(FIXTURE_ARRAY(test_fixture, ids, slots));
    for (int32_t i = 0; i < slots; i++)
        ids[i] = test_between(lowest, highest);
    moe_case_t c = {.problem = p, .ids = ids};
    buffer_t again;
    CHECK_OK(moe_case_make(test_fixture, &c));
    CHECK_OK(buffer_poisoned(test_fixture, &again, p.dtype, c.y.count));
    CHECK_OK(attnd_moe_plan(test_fixture->plan, &p));
    CHECK_OK(fixture_load_plan(test_fixture));
    run(&c);
    c.tensors.y = again.data;
    run(&c);
    CHECK_OK(compare_bits("y of a second run", &again, &c.y));
    int64_t token_work = 3 * (int64_t)p.hidden_size * p.intermediate_size * p.top_k;
    CHECK_OK(moe_case_check(&c, 2 + 3000000 / token_work, p.hidden_size));
    CHECK_OK(fixture_clear(test_fixture));
}

static attnd_moe_problem_t random_layer(int32_t num_tokens, int32_t num_experts) {
    return (attnd_moe_problem_t){.dtype = (attnd_dtype_t)TEST_ONE_OF(ATTND_FP16, ATTND_BF16),
                                 .num_tokens = num_tokens,
                                 .top_k = TEST_ONE_OF(1, 2, 3, 9),
                                 .num_experts = num_experts,
                                 .hidden_size = 16 * test_between(2, 17),
                                 .intermediate_size = 16 * test_between(1, 11)};
}

TEST(sums_the_chosen_experts_and_skips_the_others) {
    for (int i = 0; i < (test_large() ? 24 : 10); i++) {
        int32_t experts = TEST_ONE_OF(1, 2, 7, 40);
        check_layer(random_layer(TEST_ONE_OF(1, 19, 130, 400), experts), -(i % 2), experts - 1);
    }
}

TEST(gives_zeros_where_every_expert_is_elsewhere) {
    check_layer(random_layer(33, 4), -1, -1);
}

TEST(takes_every_token_to_one_expert) {
    check_layer(random_layer(600, 70), 41, 41);
}

TEST(takes_no_tokens) {
    check_layer(random_layer(0, 4), 0, 3);
}

TEST(takes_few_tokens_through_deep_experts) {
    check_layer((attnd_moe_problem_t){ATTND_BF16, 3, 2, 2, 2064, 48}, 0, 1);
    check_layer((attnd_moe_problem_t){ATTND_FP16, 3, 2, 2, 48, 2064}, 0, 1);
}

TEST(takes_many_tokens_and_experts) {
    test_needs_large();
    check_layer((attnd_moe_problem_t){ATTND_BF16, 30000, 8, 300, 256, 128}, -1, 299);
}

TEST(refuses_bad_problems) {
    attnd_plan_t *plan = test_fixture->plan;
    CHECK_INVALID(attnd_moe_plan(plan, &(attnd_moe_problem_t){ATTND_FP32, 1, 1, 1, 16, 16}),
                  "dtype is FP32");
    CHECK_INVALID(attnd_moe_plan(plan, &(attnd_moe_problem_t){ATTND_BF16, 1, 0, 1, 16, 16}),
                  "top_k is 0");
    CHECK_INVALID(attnd_moe_plan(plan, &(attnd_moe_problem_t){ATTND_BF16, 1, 1, 0, 16, 16}),
                  "num_experts is 0");
    CHECK_INVALID(attnd_moe_plan(plan, &(attnd_moe_problem_t){ATTND_BF16, 1, 1, 1, 16, 24}),
                  "intermediate_size is 24");
}

int main(int argc, char **argv) {
    return run_kernel_tests(argc, argv);
}
