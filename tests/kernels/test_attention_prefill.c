/* Prefill, and the long chunks of paged attention, against the reference. */
#include "kernels/reference/prefill.h"
#include "tests/support/kernel_test.h"

#include <float.h>
#include <string.h>

static attnd_attention_t heads_of(int32_t q_heads, int32_t kv_heads, int32_t dim, bool causal) {
    return (attnd_attention_t){
        .dtype = TEST_ONE_OF(ATTND_FP16, ATTND_BF16),
        .num_q_heads = q_heads,
        .num_kv_heads = kv_heads,
        .head_dim = dim,
        .head_dim_v = dim == 192 ? 128 : dim,
        .causal = causal,
    };
}

static prefill_case_t case_of(attnd_attention_t attention, int32_t count, const int32_t *q_lens,
                              const int32_t *kv_lens) {
    return (prefill_case_t){attention, count, q_lens, kv_lens, .with_lse = true};
}

static void describe(const prefill_case_t *c) {
    const attnd_attention_t *a = &c->attention;
    test_case("%s, %d/%d heads of %d, causal %d, window %d, cap %g, sinks %d, page %d, padding %d, "
              "%d sequences from %d x %d",
              attnd_dtype_name(a->dtype), a->num_q_heads, a->num_kv_heads, a->head_dim, a->causal,
              a->window, a->logits_soft_cap, c->with_sinks, c->page_size, c->padding, c->batch_size,
              c->q_lens[0], c->kv_lens[0]);
}

static void make(prefill_case_t *c) {
    describe(c);
    CHECK_OK(prefill_case_make(test_fixture, c));
}

static void run(const prefill_case_t *c) {
    CHECK_OK(prefill_case_plan(test_fixture, c));
    CHECK_OK(fixture_load_plan(test_fixture));
    CHECK_OK(prefill_case_run(test_fixture, c));
}

/* No row may be left as poison, and the padding between rows must be. */
static void check_all_written(prefill_case_t *c) {
    CHECK_OK(buffer_fetch(&c->o));
    const uint16_t *bits = c->o.host;
    int64_t dim = c->attention.head_dim_v, stride = dim + c->padding;
    for (int64_t row = 0; row < c->o.count / stride; row++)
        for (int64_t d = 0; d < stride; d += 8)
            CHECK_MSG((bits[row * stride + d] == 0xFFFF) == (d >= dim), "o[%ld][%ld] is %#x",
                      (long)row, (long)d, bits[row * stride + d]);
}

static void verify(prefill_case_t *c, int64_t samples) {
    check_all_written(c);
    if (c->with_lse)
        CHECK_OK(buffer_fetch(&c->lse));
    CHECK_OK(prefill_case_check(c, samples));
}

static void make_run_and_verify(prefill_case_t c, int64_t samples) {
    make(&c);
    run(&c);
    verify(&c, samples);
    CHECK_OK(fixture_clear(test_fixture));
}

/* Moves the outputs to the result, and poisons new ones. */
static prefill_case_t set_outputs_aside(prefill_case_t *c) {
    prefill_case_t earlier = *c;
    CHECK_OK(buffer_poisoned(test_fixture, &c->o, c->o.dtype, c->o.count));
    CHECK_OK(buffer_poisoned(test_fixture, &c->lse, ATTND_FP32, c->lse.count));
    return earlier;
}

static void check_same_bits(prefill_case_t *got, prefill_case_t *want) {
    CHECK_OK(compare_bits("o", &got->o, &want->o));
    CHECK_OK(compare_bits("lse", &got->lse, &want->lse));
}

TEST(every_head_size_handles_ragged_edges) {
    static const int32_t dims[] = {128, 64, 192, 256, 32, 80, 96},
                         lengths[] = {512, 1, 0, 129, 127};
    for (size_t i = 0; i < 2 * COUNT_OF(dims); i++)
        make_run_and_verify(
            case_of(heads_of(2, 2, dims[i / 2], i % 2), COUNT_OF(lengths), lengths, lengths), 48);
}

TEST(every_page_size_gives_the_same_attention) {
    static const int32_t q_lens[] = {200, 131, 70}, kv_lens[] = {715, 131, 257};
    for (int32_t page_size = 1; page_size <= 256; page_size *= 2) {
        prefill_case_t c =
            case_of(heads_of(4, 2, TEST_ONE_OF(64, 80, 128, 256), true), 3, q_lens, kv_lens);
        c.page_size = page_size;
        make_run_and_verify(c, 32);
    }
}

TEST(seeded_shapes_match_the_reference) {
    for (int round = 0; round < (test_large() ? 100 : 20); round++) {
        int32_t q_lens[6], kv_lens[6], count = test_between(1, 6), kv_heads = test_between(1, 3);
        int32_t group = TEST_ONE_OF(1, 1, 1, 2, 3, 4, 5, 7, 8, 12, 16, 71, 128);
        int32_t longest = TEST_ONE_OF(40, 300, 900) * 4 / (group + 3) + 2;
        bool square = test_between(0, 1);
        for (int32_t b = 0; b < count; b++) {
            q_lens[b] = test_between(0, 7) ? test_between(1, longest) : 0;
            kv_lens[b] = square ? q_lens[b] : test_between(0, 7) ? test_between(1, 700) : 0;
        }
        int32_t dim = TEST_ONE_OF(32, 64, 64, 80, 96, 128, 128, 192, 256);
        prefill_case_t c = case_of(heads_of(group * kv_heads, kv_heads, dim, test_between(0, 1)),
                                   count, q_lens, kv_lens);
        c.attention.window = TEST_ONE_OF(0, 0, 0, 1, 100, 257, INT32_MAX);
        c.attention.logits_soft_cap = (float)TEST_ONE_OF(0, 0, 0, 2, 50);
        c.attention.sm_scale = (float)TEST_ONE_OF(0, 0, 1);
        c.page_size = dim == 192 || test_between(0, 1) ? 0 : 1 << test_between(0, 8);
        c.padding = TEST_ONE_OF(0, 0, 8);
        c.with_sinks = test_between(0, 2) == 0;
        c.with_lse = test_between(0, 3) > 0;
        make_run_and_verify(c, 32);
    }
}

TEST(tensors_need_no_memory_beside_them) {
    static const int32_t lengths[] = {100, 37};
    test_fixture->isolated = true;
    make_run_and_verify(case_of(heads_of(8, 8, 128, true), 2, lengths, lengths), 16);
}

TEST(caps_of_any_size_are_exact) {
    static const int32_t lengths[] = {150};
    static const float caps[] = {FLT_MAX, 1e15f, 1e6f, 1e3f, FLT_MIN, FLT_TRUE_MIN};
    for (size_t i = 0; i < COUNT_OF(caps); i++) {
        prefill_case_t c = case_of(heads_of(1, 1, 64, true), 1, lengths, lengths);
        c.attention.logits_soft_cap = caps[i];
        make_run_and_verify(c, 16);
    }
}

TEST(rows_without_keys_give_zeros_or_their_sink) {
    static const int32_t q_lens[] = {300, 5}, no_keys[] = {0, 0}, few_keys[] = {20, 0};
    for (int i = 0; i < 4; i++) {
        prefill_case_t c =
            case_of(heads_of(2, 1, 128, true), 2, q_lens, i / 2 ? few_keys : no_keys);
        c.with_sinks = i % 2;
        make_run_and_verify(c, 610);
    }
}

/* Keys are visited in one direction, and the maximum may lag, so slopes go both ways, from a
 * creep to leaps that overflow a float's exponent. */
TEST(scores_that_keep_growing_stay_exact) {
    static const int32_t q_len = 130, kv_len = 1500;
    static const float tops[] = {1, -1, 8, -8, 200, -200};
    for (size_t i = 0; i < 2 * COUNT_OF(tops); i++) {
        prefill_case_t c =
            case_of(heads_of(1, 1, TEST_ONE_OF(64, 128, 256), false), 1, &q_len, &kv_len);
        attnd_dtype_t dtype = c.attention.dtype = i % 2 ? ATTND_FP16 : ATTND_BF16;
        make(&c);
        CHECK_OK(buffer_fetch(&c.q));
        CHECK_OK(buffer_fetch(&c.k));
        /* Every third row keeps its random query, so that a warp's rows disagree. */
        for (int64_t at = 0; at < c.q.count; at++)
            if (at / c.attention.head_dim % 3)
                dtype_store(dtype, c.q.host, at, 1);
        for (int64_t at = 0; at < c.k.count; at++) {
            int64_t key = at / c.attention.head_dim;
            dtype_store(dtype, c.k.host, at, tops[i / 2] * (2 * (float)key / (float)kv_len - 1));
        }
        CHECK_OK(buffer_push(&c.q));
        CHECK_OK(buffer_push(&c.k));
        run(&c);
        verify(&c, 20);
        CHECK_OK(fixture_clear(test_fixture));
    }
}

/* Fails unless the sequence's output has the same bits in both cases. */
static void check_same_sequence(prefill_case_t *got, prefill_case_t *want, int32_t b) {
    CHECK_OK(buffer_fetch(&got->o));
    CHECK_OK(buffer_fetch(&want->o));
    size_t width = (size_t)got->attention.num_q_heads * got->attention.head_dim_v * 2;
    size_t first = got->qo_indptr[b] * width;
    CHECK(
        !memcmp((char *)got->o.host + first, (char *)want->o.host + first, got->q_lens[b] * width));
}

TEST(a_neighbours_nan_stays_with_the_neighbour) {
    static const int32_t lengths[] = {30, 150, 70}, dims[] = {64, 128, 192, 256};
    for (size_t i = 0; i < COUNT_OF(dims); i++) {
        prefill_case_t c = case_of(heads_of(2, 2, dims[i], i % 2), 3, lengths, lengths);
        make(&c);
        run(&c);
        prefill_case_t clean = set_outputs_aside(&c);
        buffer_t *inputs[] = {&c.q, &c.k, &c.v};
        for (size_t j = 0; j < COUNT_OF(inputs); j++) {
            int64_t width = inputs[j]->count / c.qo_indptr[3];
            CHECK_OK(buffer_poison(inputs[j], 0, lengths[0] * width));
            CHECK_OK(buffer_poison(inputs[j], c.qo_indptr[2] * width, lengths[2] * width));
        }
        run(&c);
        check_same_sequence(&c, &clean, 1);
        CHECK_OK(fixture_clear(test_fixture));
    }
}

/* One thread holds rows 0 and 8. Only row 0 meets a leap in its scores, at one end of the keys. */
TEST(a_nan_in_one_row_hides_no_overflow_in_another) {
    static const int32_t q_len = 16, kv_len = 512, dim = 128;
    for (int64_t leap = 0; leap < kv_len; leap += kv_len - 1) {
        prefill_case_t c = case_of(heads_of(1, 1, dim, false), 1, &q_len, &kv_len);
        c.attention.dtype = ATTND_FP16;
        make(&c);
        CHECK_OK(buffer_fetch(&c.q));
        CHECK_OK(buffer_fetch(&c.k));
        for (int64_t at = 0; at < c.q.count; at++)
            dtype_store(ATTND_FP16, c.q.host, at, at < dim ? 1 : at / dim == 8 ? NAN : 0);
        for (int64_t d = 0; d < dim; d++)
            dtype_store(ATTND_FP16, c.k.host, leap * dim + d, 3);
        CHECK_OK(buffer_push(&c.q));
        CHECK_OK(buffer_push(&c.k));
        run(&c);
        for (int64_t d = 0; d < dim; d++)
            CHECK_NEAR(buffer_at(&c.o, d), buffer_at(&c.v, leap * dim + d), 0.01);
        CHECK_OK(fixture_clear(test_fixture));
    }
}

TEST(a_sequence_has_the_same_bits_alone_and_in_a_batch) {
    static const int32_t q_lens[] = {300, 512, 512, 9}, kv_lens[] = {700, 2048, 1024, 9};
    for (int round = 0; round < 4; round++) {
        prefill_case_t c =
            case_of(heads_of(TEST_ONE_OF(1, 3, 4), 1, 128, round % 2), 4, q_lens, kv_lens);
        c.attention.sm_scale = 1;
        attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){.batch_invariant = true});
        make(&c);
        run(&c);
        prefill_case_t together = set_outputs_aside(&c);
        c.batch_size = 1;
        run(&c);
        check_same_sequence(&c, &together, 0);
        CHECK_OK(fixture_clear(test_fixture));
    }
}

TEST(slices_and_repeated_runs_give_the_same_bits) {
    int32_t length = test_large() ? 5000 : 600, lengths[] = {length / 3, length};
    for (int causal = 0; causal < 2; causal++) {
        prefill_case_t c = case_of(heads_of(8, 8, 64, causal), 2, lengths, lengths);
        attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){.slice_us = 10});
        make(&c);
        run(&c);
        verify(&c, 8);
        prefill_case_t whole = set_outputs_aside(&c);
        int32_t num_slices = attnd_plan_info(test_fixture->plan)->num_slices;
        CHECK(num_slices > 1 || !test_large());
        for (test_fixture->launch.slice = 1; test_fixture->launch.slice <= num_slices;
             test_fixture->launch.slice++)
            CHECK_OK(prefill_case_run(test_fixture, &c));
        test_fixture->launch.slice = 0;
        check_same_bits(&c, &whole);
        CHECK_OK(fixture_clear(test_fixture));
    }
}

static attnd_status_t run_captured(void *c, void *stream) {
    (void)stream;
    return prefill_case_run(test_fixture, c);
}

TEST(a_captured_run_serves_new_lengths) {
    static const int32_t lengths[] = {700, 0, 333}, short_indptr[] = {0, 0, 5, 5};
    prefill_case_t c = case_of(heads_of(6, 2, 128, true), 3, lengths, lengths);
    attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){.replayable = true});
    make(&c);
    CHECK_OK(attnd_prefill_plan(
        test_fixture->plan,
        &(attnd_prefill_problem_t){c.attention, 3, short_indptr, .kv_indptr = short_indptr}));
    CHECK_OK(fixture_load_plan(test_fixture));
    const attnd_plan_info_t *info = attnd_plan_info(test_fixture->plan);
    size_t table_bytes = info->table_bytes;
    const attnd_launch_t *launch = &test_fixture->launch;
    graph_t *graph;
    CHECK_OK(graph_capture(test_fixture->device, run_captured, &c, launch->stream, &graph));

    CHECK_OK(prefill_case_plan(test_fixture, &c));
    CHECK_EQ(info->table_bytes, table_bytes);
    CHECK_OK(
        attnd_copy(test_fixture->device, launch->table, info->table, table_bytes, launch->stream));
    CHECK_OK(graph_launch(test_fixture->device, graph, launch->stream));
    verify(&c, 64);
    graph_destroy(test_fixture->device, graph);
}

/* Enough tiles that every block crosses between many, of every length. */
TEST(long_batches_keep_every_block_in_step) {
    test_needs_large();
    static const int32_t dims[] = {64, 128, 192, 256};
    for (size_t round = 0; round < 4 * COUNT_OF(dims); round++) {
        int32_t lengths[24], dim = dims[round / 4];
        for (size_t b = 0; b < COUNT_OF(lengths); b++)
            lengths[b] =
                round % 2 ? test_between(1, 700) : 256 * test_between(1, 3) - test_between(0, 99);
        prefill_case_t c = case_of(heads_of(16, TEST_ONE_OF(4, 16), dim, round % 2),
                                   COUNT_OF(lengths), lengths, lengths);
        c.page_size = round / 2 % 2 && dim != 192 ? TEST_ONE_OF(2, 16, 16) : 0;
        make_run_and_verify(c, 64);
    }
}

TEST(more_than_65535_sequences) {
    test_needs_large();
    enum { COUNT = 70000 };
    int32_t *lengths;
    CHECK_OK(FIXTURE_ARRAY(test_fixture, lengths, COUNT));
    for (int32_t b = 0; b < COUNT; b++)
        lengths[b] = test_between(0, 5);
    make_run_and_verify(case_of(heads_of(2, 1, 64, true), COUNT, lengths, lengths), 2000);
}

TEST(tensors_past_2_to_the_31_elements) {
    test_needs_large();
    enum { COUNT = 2100, LENGTH = 256 };
    int32_t lengths[COUNT];
    for (int32_t b = 0; b < COUNT; b++)
        lengths[b] = LENGTH;
    static const int32_t page_sizes[] = {0, 4, 64};
    for (size_t i = 0; i < COUNT_OF(page_sizes); i++) {
        prefill_case_t c = case_of(heads_of(32, 32, 128, true), COUNT, lengths, lengths);
        c.page_size = page_sizes[i];
        make(&c);
        CHECK(c.k.count > (int64_t)1 << 31);
        run(&c);
        CHECK_OK(prefill_case_check(&c, 100));
        CHECK_OK(fixture_clear(test_fixture));
    }
}

TEST(bad_problems_are_refused_by_name) {
    static const int32_t indptr[] = {0, 4}, falling[] = {0, -1};
    const attnd_prefill_problem_t good = {heads_of(4, 2, 64, false), 1, indptr,
                                          .kv_indptr = indptr};
    attnd_prefill_problem_t bad;
#define REFUSED(change, message)                                                                   \
    (bad = good, bad.change, CHECK_INVALID(attnd_prefill_plan(test_fixture->plan, &bad), message))
    REFUSED(attention.dtype = ATTND_FP32, "dtype is FP32");
    REFUSED(attention.num_q_heads = 5, "num_q_heads is 5");
    REFUSED(attention.num_kv_heads = 0, "num_kv_heads is 0");
    REFUSED(attention.head_dim = 100, "head_dim is 100");
    REFUSED(attention.sm_scale = -1, "sm_scale is -1");
    REFUSED(attention.sm_scale = 3e38f, "sm_scale is 3e+38");
    REFUSED(attention.window = -2, "window is -2");
    REFUSED(attention.logits_soft_cap = NAN, "logits_soft_cap is nan");
    REFUSED(kv_indptr = falling, "kv_indptr[1] is -1");
    REFUSED(qo_indptr = NULL, "qo_indptr is NULL");
#undef REFUSED
    CHECK_OK(attnd_prefill_plan(test_fixture->plan, &good));
    CHECK_OK(fixture_load_plan(test_fixture));
    CHECK_INVALID(
        attnd_prefill_run(test_fixture->plan, &(attnd_prefill_tensors_t){0}, &test_fixture->launch),
        "q is NULL");
}

int main(int argc, char **argv) {
    return run_kernel_tests(argc, argv);
}
