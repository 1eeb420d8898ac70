/* Paged attention against its reference. */
#include "kernels/reference/prefill.h"
#include "tests/support/kernel_test.h"

#include <string.h>

enum { MAX_BATCH = 12, SAMPLES = 24 };

static const attnd_attention_t llama = {
    .dtype = ATTND_BF16, .num_q_heads = 32, .num_kv_heads = 8, .head_dim = 128, .causal = true};

static prefill_case_t case_of(attnd_attention_t attention, int32_t batch_size,
                              const int32_t *q_lens, const int32_t *kv_lens) {
    attention.head_dim_v = attention.head_dim;
    return (prefill_case_t){attention,
                            batch_size,
                            q_lens,
                            kv_lens,
                            .page_size = 16,
                            .with_lse = true,
                            .absolute_error = 1e-7};
}

static attnd_status_t run_case(void *context, void *stream) {
    (void)stream;
    return prefill_case_run(test_fixture, context);
}

static void plan_and_run(const prefill_case_t *c) {
    CHECK_OK(prefill_case_plan(test_fixture, c));
    CHECK_OK(fixture_load_plan(test_fixture));
    CHECK_OK(prefill_case_run(test_fixture, c));
}

static attnd_status_t run_with(const attnd_paged_attention_tensors_t *tensors) {
    return attnd_paged_attention_run(test_fixture->plan, tensors, &test_fixture->launch);
}

/* Outputs start as NaN, so this also finds any row that was skipped. */
static void check_result(prefill_case_t *c, int64_t samples) {
    CHECK_OK(buffer_fetch(&c->o));
    CHECK_OK(buffer_fetch(&c->lse));
    int64_t dim = c->attention.head_dim;
    for (int64_t i = 0; i < c->o.count;
         i += (i + 1) % (dim + c->padding) == dim ? c->padding + 1 : 1)
        CHECK_MSG(isfinite(dtype_load(c->o.dtype, c->o.host, i)), "o[%lld] is not finite",
                  (long long)i);
    CHECK_OK(prefill_case_check(c, samples));
}

static void check_case(prefill_case_t *c, int64_t samples) {
    CHECK_OK(prefill_case_make(test_fixture, c));
    plan_and_run(c);
    check_result(c, samples);
    CHECK_OK(fixture_clear(test_fixture));
}

/* Every parameter at random, over sequences of up to `max_q_len` and `max_kv_len` tokens. */
static prefill_case_t random_case(int32_t max_q_len, int32_t max_kv_len) {
    static int32_t q_lens[MAX_BATCH], kv_lens[MAX_BATCH];
    int32_t kv_heads = TEST_ONE_OF(1, 2, 3, 4, 8), batch_size = test_between(1, MAX_BATCH);
    int32_t group = TEST_ONE_OF(1, 2, 4, 4, 5, 7, 8, 16, kv_heads <= 2 ? 71 : 3);
    for (int32_t b = 0; b < batch_size; b++) {
        q_lens[b] = TEST_ONE_OF(1, 1, test_between(0, max_q_len));
        kv_lens[b] = test_between(0, TEST_ONE_OF(2, 70, max_kv_len, max_kv_len));
    }
    attnd_attention_t attention = {
        .dtype = TEST_ONE_OF(ATTND_FP16, ATTND_BF16),
        .num_q_heads = kv_heads * group,
        .num_kv_heads = kv_heads,
        .head_dim = TEST_ONE_OF(32, 64, 80, 96, 128, 256),
        .sm_scale = (float)TEST_ONE_OF(0, 0, 0, 1) / 2,
        .causal = TEST_ONE_OF(false, true, true),
        .window = TEST_ONE_OF(0, 0, 0, 1, test_between(2, max_kv_len)),
        .logits_soft_cap = (float)TEST_ONE_OF(0, 0, 0, 2, 50),
    };
    prefill_case_t c = case_of(attention, batch_size, q_lens, kv_lens);
    c.fp8 = TEST_ONE_OF(false, false, true);
    c.page_size = 1 << test_between(0, 8);
    c.with_sinks = TEST_ONE_OF(false, true);
    c.padding = TEST_ONE_OF(0, 16);
    test_case("%s over %s, heads %d/%d of %d, page %d, causal %d, window %d, cap %g, sinks %d",
              attnd_dtype_name(attention.dtype), c.fp8 ? "FP8" : "the same", attention.num_q_heads,
              kv_heads, attention.head_dim, c.page_size, attention.causal, attention.window,
              attention.logits_soft_cap, c.with_sinks);
    return c;
}

static void check_random_cases(int count, int32_t max_q_len, int32_t max_kv_len) {
    for (int i = 0; i < (test_large() ? count : count / 4); i++) {
        prefill_case_t c = random_case(max_q_len, test_large() ? max_kv_len : max_kv_len / 2);
        attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){
                                                     .batch_invariant = TEST_ONE_OF(0, 0, 0, 1),
                                                     .replayable = TEST_ONE_OF(0, 0, 0, 1),
                                                 });
        check_case(&c, SAMPLES);
    }
}

TEST(decode_matches_the_reference) {
    check_random_cases(60, 1, 1500);
}

TEST(a_few_query_tokens_match_the_reference) {
    check_random_cases(60, 9, 1500);
}

TEST(long_chunks_among_decode_rows_match_the_reference) {
    check_random_cases(48, 200, 700);
}

TEST(an_empty_batch_does_nothing) {
    prefill_case_t c = case_of(llama, 2, (int32_t[]){0, 0}, (int32_t[]){0, 40});
    check_case(&c, SAMPLES);
    c = case_of(llama, 0, NULL, NULL);
    check_case(&c, SAMPLES);
}

TEST(a_sink_counts_once_when_the_keys_are_split) {
    prefill_case_t c = case_of(llama, 1, (int32_t[]){1}, (int32_t[]){2048});
    c.with_sinks = true;
    CHECK_OK(prefill_case_make(test_fixture, &c));
    CHECK_OK(buffer_fetch(&c.sinks));
    for (int head = 0; head < llama.num_q_heads; head++)
        dtype_store(ATTND_FP32, c.sinks.host, head, 8); /* as heavy as all the keys together */
    CHECK_OK(buffer_push(&c.sinks));
    plan_and_run(&c);
    CHECK(!device_is_gpu(test_fixture->device) ||
          attnd_plan_info(test_fixture->plan)->workspace_bytes > 0);
    check_result(&c, 8);
}

TEST(one_kv_head_split_over_every_sm_matches_the_reference) {
    attnd_attention_t attention = {
        .dtype = ATTND_FP16, .num_q_heads = 6, .num_kv_heads = 1, .head_dim = 256};
    prefill_case_t c = case_of(attention, 2, (int32_t[]){1, 2}, (int32_t[]){5000, 7001});
    c.with_sinks = true;
    CHECK_OK(prefill_case_make(test_fixture, &c));
    plan_and_run(&c);
    CHECK_OK(buffer_poison(&c.o, 0, c.o.count)); /* the counters must serve a second run */
    CHECK_OK(prefill_case_run(test_fixture, &c));
    check_result(&c, 4);
}

TEST(a_short_chunk_over_a_long_context_matches_the_reference) {
    prefill_case_t c = case_of(llama, 1, (int32_t[]){29}, (int32_t[]){3000});
    check_case(&c, 16);
}

TEST(bf16_queries_beyond_the_range_of_fp16_read_fp8_pools) {
    for (int exponent = -40; exponent <= 40; exponent += 80) {
        prefill_case_t c = case_of(llama, 2, (int32_t[]){1, 40}, (int32_t[]){300, 90});
        c.fp8 = true;
        c.q_deviation = ldexpf(1, exponent);
        c.attention.sm_scale = ldexpf(0.1f, -exponent);
        check_case(&c, 400);
    }
}

/* ---- Plan options ---- */

/* Poisons the outputs and returns what they held. */
static prefill_case_t take_outputs(prefill_case_t *c) {
    prefill_case_t taken = *c;
    CHECK_OK(buffer_poisoned(test_fixture, &c->o, c->o.dtype, c->o.count));
    CHECK_OK(buffer_poisoned(test_fixture, &c->lse, ATTND_FP32, c->lse.count));
    return taken;
}

static void check_same_bits(prefill_case_t *got, prefill_case_t *want) {
    CHECK_OK(compare_bits("o", &got->o, &want->o));
    CHECK_OK(compare_bits("lse", &got->lse, &want->lse));
}

/* On a GPU the last tokens lie past 2^31 elements. */
TEST(strided_queries_and_outputs_give_the_same_bits) {
    enum { TOKENS = 41, ROW = 32 * 128 };
    int64_t stride = test_large() ? 1 << 26 : 3 * ROW;
    void *stream = test_fixture->launch.stream;
    prefill_case_t c = case_of(llama, 3, (int32_t[]){1, TOKENS - 3, 2}, (int32_t[]){200, 100, 700});
    attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){.batch_invariant = true});
    CHECK_OK(prefill_case_make(test_fixture, &c));
    plan_and_run(&c);
    prefill_case_t packed = take_outputs(&c);

    buffer_t both;
    CHECK_OK(buffer_poisoned(test_fixture, &both, llama.dtype, TOKENS * stride));
    for (int64_t t = 0; t < TOKENS; t++)
        CHECK_OK(attnd_copy(test_fixture->device, buffer_address(&both, t * stride),
                            buffer_address(&c.q, t * ROW), ROW * sizeof(uint16_t), stream));
    attnd_paged_attention_tensors_t strided = prefill_case_paged_tensors(&c);
    strided.q = (attnd_rows_t){.data = both.data, .token_stride = stride};
    strided.o = (attnd_rows_t){.data = buffer_address(&both, ROW), .token_stride = stride};
    CHECK_OK(run_with(&strided));
    for (int64_t t = 0; t < TOKENS; t++)
        CHECK_OK(attnd_copy(test_fixture->device, buffer_address(&c.o, t * ROW),
                            buffer_address(&both, t * stride + ROW), ROW * sizeof(uint16_t),
                            stream));
    check_same_bits(&c, &packed);
}

TEST(batch_invariant_sequences_have_the_same_bits_alone) {
    for (int i = 0; i < (test_large() ? 24 : 4); i++) {
        prefill_case_t c = random_case(TEST_ONE_OF(4, 100), test_large() ? 10000 : 2500);
        attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){.batch_invariant = true});
        CHECK_OK(prefill_case_make(test_fixture, &c));
        plan_and_run(&c);
        prefill_case_t together = take_outputs(&c);
        for (int32_t b = 0; b < c.batch_size; b++) {
            int64_t row = (int64_t)c.qo_indptr[b] * c.attention.num_q_heads;
            prefill_case_t alone = c;
            alone.batch_size = 1, alone.qo_indptr = (int32_t[]){0, c.q_lens[b]};
            alone.pages.starts += b, alone.kv_lens += b;
            alone.q.data = buffer_address(&c.q, row * (c.attention.head_dim + c.padding));
            alone.o.data = buffer_address(&c.o, row * (c.attention.head_dim + c.padding));
            alone.lse.data = buffer_address(&c.lse, row);
            plan_and_run(&alone);
        }
        check_same_bits(&c, &together);
        CHECK_OK(fixture_clear(test_fixture));
    }
}

TEST(running_again_in_slices_gives_the_same_bits) {
    prefill_case_t c = case_of(llama, 3, (int32_t[]){1, test_large() ? 3000 : 100, 2},
                               (int32_t[]){2500, test_large() ? 3000 : 100, 900});
    attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){.slice_us = 20});
    CHECK_OK(prefill_case_make(test_fixture, &c));
    plan_and_run(&c);
    prefill_case_t whole = take_outputs(&c);
    int32_t *slice = &test_fixture->launch.slice;
    for (*slice = 1; *slice <= attnd_plan_info(test_fixture->plan)->num_slices; ++*slice)
        CHECK_OK(prefill_case_run(test_fixture, &c));
    check_same_bits(&c, &whole);
    CHECK_OK(prefill_case_check(&c, 8));
}

/* The captured lengths need no tiles and no splits; the later ones need both. */
TEST(a_captured_run_serves_new_lengths) {
    enum {
        BATCH = 4,
        TOKENS = 160,
        KEYS = 2000,
        TABLE_BYTES = 1 << 20,
        WORKSPACE_BYTES = 20 << 20
    };
    prefill_case_t c =
        case_of(llama, BATCH, (int32_t[]){TOKENS, 0, 0, 0}, (int32_t[]){KEYS, KEYS, KEYS, KEYS});
    CHECK_OK(prefill_case_make(test_fixture, &c));
    buffer_t table, workspace;
    CHECK_OK(buffer_poisoned(test_fixture, &table, ATTND_UINT8, TABLE_BYTES));
    CHECK_OK(buffer_poisoned(test_fixture, &workspace, ATTND_UINT8, WORKSPACE_BYTES));
    test_fixture->launch.table = table.data;
    test_fixture->launch.workspace = workspace.data;
    attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){.replayable = true});

    int32_t qo_indptr[BATCH + 1] = {0, 1, 2, 3, 4}, kv_lens[BATCH] = {1, 1, 1, 1};
    c.qo_indptr = qo_indptr;
    c.kv_lens = kv_lens;
    CHECK_OK(prefill_case_plan(test_fixture, &c));
    graph_t *graph;
    void *stream = test_fixture->launch.stream;
    CHECK_OK(graph_capture(test_fixture->device, run_case, &c, stream, &graph));
    for (int replay = 0; replay < 6; replay++) {
        for (int b = 0; b < BATCH; b++) {
            qo_indptr[b + 1] = qo_indptr[b] + TEST_ONE_OF(0, 1, 1, 3, TOKENS / BATCH);
            kv_lens[b] = test_between(0, KEYS);
        }
        CHECK_OK(prefill_case_plan(test_fixture, &c));
        const attnd_plan_info_t *info = attnd_plan_info(test_fixture->plan);
        CHECK(info->table_bytes <= TABLE_BYTES && info->workspace_bytes <= WORKSPACE_BYTES);
        CHECK_OK(
            attnd_copy(test_fixture->device, table.data, info->table, info->table_bytes, stream));
        CHECK_OK(buffer_poison(&c.o, 0, c.o.count));
        CHECK_OK(graph_launch(test_fixture->device, graph, stream));
        CHECK_OK(prefill_case_check(&c, 24));
    }
    graph_destroy(test_fixture->device, graph);
}

/* ---- Large cases ---- */

TEST(more_than_65535_sequences) {
    enum { BATCH = 70000 };
    int32_t *q_lens, *kv_lens;
    test_needs_large();
    CHECK_OK(FIXTURE_ARRAY(test_fixture, q_lens, BATCH));
    CHECK_OK(FIXTURE_ARRAY(test_fixture, kv_lens, BATCH));
    for (int32_t b = 0; b < BATCH; b++) {
        q_lens[b] = b % 1000 == 999 ? 40 : 1;
        kv_lens[b] = test_between(0, 40);
    }
    attnd_attention_t attention = {
        .dtype = ATTND_FP16, .num_q_heads = 2, .num_kv_heads = 1, .head_dim = 64};
    prefill_case_t c = case_of(attention, BATCH, q_lens, kv_lens);
    c.page_size = 1;
    check_case(&c, 2000);
}

/* 2.6 billion elements in each pool. */
TEST(pools_past_2_to_the_31_elements) {
    test_needs_large();
    prefill_case_t c = case_of(llama, 3, (int32_t[]){1, 70, 2}, (int32_t[]){4000, 3000, 3000});
    c.padding = 255 * llama.head_dim;
    check_case(&c, 64);
}

TEST(an_fp8_context_of_131072_tokens) {
    test_needs_large();
    prefill_case_t c = case_of(llama, 2, (int32_t[]){1, 64}, (int32_t[]){131072, 131072});
    c.fp8 = true;
    check_case(&c, 2);
}

/* ---- Refusals ---- */

TEST(bad_arguments_are_named) {
    prefill_case_t good = case_of(llama, 1, (int32_t[]){1}, (int32_t[]){20}), c;
    CHECK_OK(prefill_case_make(test_fixture, &good));
    c = good, c.k.dtype = ATTND_FP16;
    CHECK_INVALID(prefill_case_plan(test_fixture, &c), "kv_dtype is FP16; use BF16 or FP8");
    c = good, c.page_size = 4097;
    CHECK_INVALID(prefill_case_plan(test_fixture, &c), "page_size is 4097");
    c = good, c.attention.head_dim_v = 520;
    CHECK_INVALID(prefill_case_plan(test_fixture, &c), "head_dim_v is 520");

    plan_and_run(&good);
    attnd_paged_attention_tensors_t tensors = prefill_case_paged_tensors(&good), bad;
    bad = tensors, bad.k_scale = 2;
    CHECK_INVALID(run_with(&bad), "k_scale is 2, but the pool is BF16");
    bad = tensors, bad.kv_indices = NULL;
    CHECK_INVALID(run_with(&bad), "kv_indices is NULL");
    bad = tensors, bad.v.token_stride = 1028;
    CHECK_INVALID(run_with(&bad), "v.token_stride is 1028");
}

int main(int argc, char **argv) {
    return run_kernel_tests(argc, argv);
}
