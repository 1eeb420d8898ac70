#include "kernels/reference/fmha.h"
#include "tests/support/kernel_test.h"

#include <string.h>

enum { MAX_BATCH = 300, EVERY_HEAD = 1 << 20 };

static fmha_case_t describe(const int32_t *lengths, int32_t batch_size, int32_t num_heads,
                            int32_t head_dim, float p_dropout, bool causal) {
    int32_t *cu_seqlens;
    CHECK_OK(fixture_indptr(test_fixture, lengths, batch_size, &cu_seqlens));
    attnd_dtype_t dtype = (attnd_dtype_t)TEST_ONE_OF(ATTND_FP16, ATTND_BF16);
    test_case("%s, %d sequences from %d tokens, %d heads of %d, dropout %g%s",
              attnd_dtype_name(dtype), batch_size, batch_size ? lengths[0] : 0, num_heads, head_dim,
              p_dropout, causal ? ", causal" : "");
    return (fmha_case_t){.problem = {dtype, num_heads, head_dim, 1 / sqrtf((float)head_dim), causal,
                                     p_dropout, random_next(&test_rng), batch_size, cu_seqlens}};
}

static fmha_case_t describe_random(int32_t batch_size, int32_t longest, int32_t head_dim) {
    int32_t lengths[MAX_BATCH];
    for (int32_t b = 0; b < batch_size; b++)
        lengths[b] = test_between(0, 5) ? test_between(1, longest) : test_between(0, 2);
    return describe(lengths, batch_size, test_between(1, 3), head_dim,
                    (float)TEST_ONE_OF(0, 10, 50) / 100, test_between(0, 1));
}

static void run_slices(const fmha_case_t *c,
                       attnd_status_t (*run)(const fixture_t *, const fmha_case_t *)) {
    CHECK_OK(fixture_load_plan(test_fixture));
    int32_t slices = attnd_plan_info(test_fixture->plan)->num_slices;
    for (int32_t slice = 1; slice <= slices; slice++) {
        test_fixture->launch.slice = slices > 1 ? slice : 0;
        CHECK_OK(run(test_fixture, c));
    }
}

static void run_both_passes(const fmha_case_t *c) {
    CHECK_OK(attnd_fmha_fwd_plan(test_fixture->plan, &c->problem));
    run_slices(c, fmha_case_forward);
    CHECK_OK(attnd_fmha_bwd_plan(test_fixture->plan, &c->problem));
    run_slices(c, fmha_case_backward);
}

static void check_case(fmha_case_t c, bool with_probs, int64_t samples) {
    CHECK_OK(fmha_case_make(test_fixture, &c, with_probs));
    run_both_passes(&c);
    CHECK_OK(fmha_case_check(&c, true, samples));
    CHECK_OK(fixture_clear(test_fixture));
}

/* The same inputs, with fresh outputs. */
static fmha_case_t twin_of(const fmha_case_t *c) {
    fmha_case_t twin = {.problem = c->problem};
    CHECK_OK(fmha_case_make(test_fixture, &twin, false));
    twin.qkv = c->qkv;
    twin.d_o = c->d_o;
    return twin;
}

static void check_same_bits(fmha_case_t *got, fmha_case_t *want) {
    CHECK_OK(compare_bits("o", &got->o, &want->o));
    CHECK_OK(compare_bits("lse", &got->lse, &want->lse));
    CHECK_OK(compare_bits("d_qkv", &got->d_qkv, &want->d_qkv));
}

TEST(gradients_at_whole_tiles) {
    for (int32_t length = 128; length <= (test_small ? 256 : 512); length += 128)
        check_case(describe((int32_t[]){length, length}, 2, 2, 64, 0.1f, false), false, 2);
}

TEST(gradients_and_probs_at_uneven_lengths) {
    for (int i = 0; i < (test_small ? 6 : 18); i++)
        check_case(describe_random(test_between(1, 4), test_small ? 200 : 330, 32 << i % 3), i % 2,
                   4);
}

TEST(lengths_beside_tile_edges) {
    const int32_t lengths[] = {1, 2, 0, 63, 64, 65, 127, 129, 193};
    for (int i = 0; i < 6; i++)
        check_case(describe(lengths, COUNT_OF(lengths), 1, 32 << i % 3, 0.1f, i % 2), false,
                   EVERY_HEAD);
}

TEST(tensors_need_no_memory_beside_them) {
    test_fixture->isolated = true;
    check_case(describe((int32_t[]){100, 37}, 2, 16, 64, 0.1f, false), false, 2);
}

TEST(a_full_gpu_of_uneven_sequences) {
    test_needs_large();
    for (int i = 0; i < 6; i++)
        check_case(describe_random(MAX_BATCH, 640, i < 4 ? 64 : 32 << i % 2 * 2), false, 6);
}

TEST(long_sequences) {
    test_needs_large();
    check_case(describe((int32_t[]){1500, 40}, 2, 3, 64, 0.1f, true), false, 2);
    check_case(describe((int32_t[]){1100}, 1, 264, 64, 0.1f, false), false, 2);
    check_case(describe((int32_t[]){1030}, 1, 2, 128, 0.1f, true), false, 1);
}

TEST(tensors_past_2_to_the_32_bytes) {
    test_needs_large();
    int32_t lengths[MAX_BATCH];
    for (int b = 0; b < MAX_BATCH; b++)
        lengths[b] = 150;
    check_case(describe(lengths, MAX_BATCH, 256, 64, 0.1f, false), false, 3);
}

/* Keys that grow along the sequence keep raising each row's maximum, by little or by a lot. */
TEST(scores_far_apart) {
    for (int i = 0; i < 4; i++) {
        fmha_case_t c = describe((int32_t[]){400}, 1, 1, i % 2 ? 64 : 128, 0, false);
        CHECK_OK(fmha_case_make(test_fixture, &c, false));
        CHECK_OK(buffer_fetch(&c.qkv));
        int64_t dim = c.problem.head_dim;
        for (int64_t token = 0; token < 400; token++) {
            float key = (float)(token - 600) * (i < 2 ? 0.1f : 4);
            dtype_store(c.qkv.dtype, c.qkv.host, token * 3 * dim, token % 5 ? 8 : -8);
            dtype_store(c.qkv.dtype, c.qkv.host, (token * 3 + 1) * dim, key);
        }
        CHECK_OK(buffer_push(&c.qkv));
        CHECK_OK(attnd_fmha_fwd_plan(test_fixture->plan, &c.problem));
        run_slices(&c, fmha_case_forward);
        CHECK_OK(fmha_case_check(&c, false, EVERY_HEAD));
    }
}

/* Every query gives all its weight to one key, whose value is then its output. Only that key gets a
 * gradient of V: the sum of dO. */
TEST(a_huge_score_selects_its_key) {
    enum { TOKENS = 200, CHOSEN = 150, OTHER = 20 };
    for (int i = 0; i < 12; i++) {
        int64_t dim = 32 << i % 3;
        fmha_case_t c = describe((int32_t[]){TOKENS}, 1, 1, (int32_t)dim, 0, false);
        c.problem.dtype = i % 2 ? ATTND_FP16 : ATTND_BF16;
        float huge = i >= 6 ? 300 : i % 2 ? 30000 : 133120;
        CHECK_OK(fmha_case_make(test_fixture, &c, true));
        CHECK_OK(buffer_fetch(&c.qkv));
        for (int64_t token = 0; token < TOKENS; token++) {
            float key = token == CHOSEN ? huge : token == OTHER ? 0.9f * huge : 0;
            for (int64_t d = 0; d < dim; d++) {
                dtype_store(c.qkv.dtype, c.qkv.host, token * 3 * dim + d,
                            huge * (1 - (float)token / 512));
                dtype_store(c.qkv.dtype, c.qkv.host, (token * 3 + 1) * dim + d, key);
            }
        }
        CHECK_OK(buffer_push(&c.qkv));
        run_both_passes(&c);
        buffer_t *outputs[] = {&c.o, &c.probs, &c.d_qkv};
        for (size_t j = 0; j < COUNT_OF(outputs); j++)
            CHECK_OK(buffer_fetch(outputs[j]));
        for (int64_t d = 0; d < dim; d++) {
            double value = buffer_at(&c.qkv, (CHOSEN * 3 + 2) * dim + d), sum = 0;
            for (int64_t token = 0; token < TOKENS; token++) {
                CHECK_NEAR(buffer_at(&c.o, token * dim + d), value, fabs(value) / 64);
                CHECK_NEAR(buffer_at(&c.probs, token * TOKENS + CHOSEN), 1, 0.01);
                sum += buffer_at(&c.d_o, token * dim + d);
            }
            CHECK_NEAR(buffer_at(&c.d_qkv, (CHOSEN * 3 + 2) * dim + d), sum, 0.25);
            CHECK_NEAR(buffer_at(&c.d_qkv, (OTHER * 3 + 2) * dim + d), 0, 0);
        }
        CHECK_OK(fixture_clear(test_fixture));
    }
}

TEST(nan_in_one_sequence_stays_there) {
    for (int32_t dim = 32; dim <= 128; dim *= 2) {
        fmha_case_t c = describe((int32_t[]){70, 90, 33}, 3, 1, dim, 0.1f, false);
        CHECK_OK(fmha_case_make(test_fixture, &c, false));
        CHECK_OK(buffer_poison(&c.qkv, 70L * 3 * dim, 90L * 3 * dim));
        CHECK_OK(buffer_poison(&c.d_o, 70L * dim, 90L * dim));
        run_both_passes(&c);
        CHECK_OK(fmha_case_check(&c, true, 2)); /* the first head and the last */
    }
}

TEST(runs_repeat_bit_for_bit) {
    for (int i = 0; i < 2; i++) {
        fmha_case_t c = describe_random(test_large() && i ? 100 : 3, test_small ? 300 : 700, 64);
        CHECK_OK(fmha_case_make(test_fixture, &c, false));
        fmha_case_t again = twin_of(&c);
        run_both_passes(&c);
        run_both_passes(&again);
        check_same_bits(&again, &c);
    }
}

TEST(slices_add_up_to_the_whole) {
    attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){.slice_us = 1});
    const int32_t lengths[] = {300, 20, 140};
    fmha_case_t c = describe(lengths, 3, test_large() ? 200 : 2, 64, 0.1f, false);
    CHECK_OK(attnd_fmha_bwd_plan(test_fixture->plan, &c.problem));
    CHECK(!test_large() || attnd_plan_info(test_fixture->plan)->num_slices > 1);
    check_case(c, true, 6);
}

TEST(one_long_head_is_cut_into_slices) {
    attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){.slice_us = 1000});
    for (int32_t dim = 64; dim <= 128; dim *= 2) {
        fmha_case_t c = describe((int32_t[]){1 << 20, 3}, 2, 1, dim, 0.1f, dim == 128);
        CHECK_OK(attnd_fmha_fwd_plan(test_fixture->plan, &c.problem));
        int64_t cpu_rounds = (1 << 20) / 256 / test_fixture->device->num_units;
        CHECK(attnd_plan_info(test_fixture->plan)->num_slices >=
              (device_is_gpu(test_fixture->device) ? 16 : cpu_rounds));
        CHECK_OK(attnd_fmha_bwd_plan(test_fixture->plan, &c.problem));
        CHECK(attnd_plan_info(test_fixture->plan)->num_slices >= 16);
    }
}

TEST(slices_within_a_head_give_the_bits_of_the_whole) {
    int num_units = test_fixture->device->num_units;
    for (int causal = 0; causal < 2; causal++) {
        fmha_case_t c = describe((int32_t[]){1300, 0, 50, 400}, 4, 2, 32, 0.1f, causal);
        CHECK_OK(fmha_case_make(test_fixture, &c, true));
        fmha_case_t sliced = twin_of(&c);
        CHECK_OK(buffer_poisoned(test_fixture, &sliced.probs, c.probs.dtype, c.probs.count));
        run_both_passes(&c);
        attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){.slice_us = 5});
        if (device_is_gpu(test_fixture->device))
            test_fixture->device->num_units = 2;
        run_both_passes(&sliced);
        test_fixture->device->num_units = num_units;
        CHECK(attnd_plan_info(test_fixture->plan)->num_slices > 4);
        check_same_bits(&sliced, &c);
        CHECK_OK(compare_bits("probs", &sliced.probs, &c.probs));
        CHECK_OK(fixture_clear(test_fixture));
    }
}

TEST(a_batch_invariant_sequence_ignores_its_neighbours) {
    attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){.batch_invariant = true});
    int32_t lengths[40] = {300};
    for (size_t b = 1; b < COUNT_OF(lengths); b++)
        lengths[b] = test_large() ? 400 : 3;
    fmha_case_t batch = describe(lengths, COUNT_OF(lengths), 4, 64, 0.1f, false);
    CHECK_OK(fmha_case_make(test_fixture, &batch, false));
    fmha_case_t alone = twin_of(&batch);
    alone.problem.batch_size = 1;
    run_both_passes(&batch);
    run_both_passes(&alone);
    CHECK_OK(buffer_fetch(&batch.d_qkv));
    CHECK_OK(buffer_fetch(&alone.d_qkv));
    CHECK(memcmp(batch.d_qkv.host, alone.d_qkv.host, sizeof(uint16_t) * 300 * 3 * 4 * 64) == 0);
}

static attnd_status_t launch_forward(void *c, void *stream) {
    (void)stream;
    return fmha_case_forward(test_fixture, c);
}

static attnd_status_t launch_backward(void *c, void *stream) {
    (void)stream;
    return fmha_case_backward(test_fixture, c);
}

/* Captures a pass for `captured`, and replays it with the table of the case's own lengths. */
static void replay(fmha_case_t *c, const attnd_fmha_problem_t *captured,
                   attnd_status_t (*plan)(attnd_plan_t *, const attnd_fmha_problem_t *),
                   graph_work_t launch) {
    const attnd_plan_info_t *info = attnd_plan_info(test_fixture->plan);
    buffer_t table, workspace;
    CHECK_OK(buffer_poisoned(test_fixture, &table, ATTND_UINT8, MIB));
    CHECK_OK(buffer_poisoned(test_fixture, &workspace, ATTND_UINT8, 64 * MIB));
    test_fixture->launch.table = table.data;
    test_fixture->launch.workspace = workspace.data;
    void *stream = test_fixture->launch.stream;
    graph_t *graph;
    CHECK_OK(plan(test_fixture->plan, captured));
    CHECK_OK(graph_capture(test_fixture->device, launch, c, stream, &graph));
    CHECK_OK(plan(test_fixture->plan, &c->problem));
    CHECK(info->table_bytes <= MIB && info->workspace_bytes <= 64 * MIB);
    if (info->table_bytes)
        CHECK_OK(
            attnd_copy(test_fixture->device, table.data, info->table, info->table_bytes, stream));
    CHECK_OK(graph_launch(test_fixture->device, graph, stream));
    CHECK_OK(fixture_wait(test_fixture));
    graph_destroy(test_fixture->device, graph);
}

TEST(a_captured_run_serves_new_lengths) {
    attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){.replayable = true});
    fmha_case_t c = describe((int32_t[]){290, 0, 77}, 3, 2, 64, 0.1f, true);
    CHECK_OK(fmha_case_make(test_fixture, &c, true));
    attnd_fmha_problem_t captured = c.problem;
    captured.cu_seqlens = (int32_t[]){0, 5, 9, 10};
    replay(&c, &captured, attnd_fmha_fwd_plan, launch_forward);
    replay(&c, &captured, attnd_fmha_bwd_plan, launch_backward);
    CHECK_OK(fmha_case_check(&c, true, EVERY_HEAD));
}

TEST(no_tokens_need_no_tensors) {
    for (int32_t batch_size = 0; batch_size < 3; batch_size++) {
        fmha_case_t c = describe((int32_t[]){0, 0}, batch_size, 2, 64, 0.1f, false);
        run_both_passes(&c);
    }
}

TEST(refuses_bad_arguments_by_name) {
    fmha_case_t c = describe((int32_t[]){4, 4}, 2, 2, 64, 0.1f, false);
    attnd_fmha_problem_t problem = c.problem;
    problem.head_dim = 96;
    CHECK_INVALID(attnd_fmha_fwd_plan(test_fixture->plan, &problem), "head_dim is 96");
    problem = c.problem;
    problem.p_dropout = 1;
    CHECK_INVALID(attnd_fmha_bwd_plan(test_fixture->plan, &problem), "p_dropout is 1");
    problem.p_dropout = NAN;
    CHECK_INVALID(attnd_fmha_fwd_plan(test_fixture->plan, &problem), "p_dropout is nan");
    problem = c.problem;
    problem.cu_seqlens = (int32_t[]){0, 5, 4};
    CHECK_INVALID(attnd_fmha_fwd_plan(test_fixture->plan, &problem), "cu_seqlens[2] is 4");
    problem.cu_seqlens = (int32_t[]){0, 5, INT32_MAX};
    CHECK_INVALID(attnd_fmha_fwd_plan(test_fixture->plan, &problem), "cu_seqlens ends at");

    CHECK_OK(attnd_fmha_fwd_plan(test_fixture->plan, &c.problem));
    CHECK_OK(fixture_load_plan(test_fixture));
    CHECK_INVALID(fmha_case_forward(test_fixture, &c), "qkv is NULL");
    CHECK_INVALID(fmha_case_backward(test_fixture, &c), "attnd_fmha_bwd_plan");
}

int main(int argc, char **argv) {
    return run_kernel_tests(argc, argv);
}
