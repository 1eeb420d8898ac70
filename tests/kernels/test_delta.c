#include "kernels/delta/delta.h"
#include "kernels/reference/delta.h"
#include "tests/support/kernel_test.h"

#include <string.h>

typedef attnd_gated_delta_problem_t problem_t;
typedef attnd_gated_delta_tensors_t tensors_t;

enum { PAGE = ATTND_DELTA_PAGE_SIZE, MAX_BATCH = 8 };

static void needs_cpu(void) {
    if (device_is_gpu(test_fixture->device))
        test_skip("gated_delta has no GPU kernel");
}

static problem_t random_problem(void) {
    int32_t key_heads = test_between(1, 2);
    return (problem_t){
        .dtype = (attnd_dtype_t)TEST_ONE_OF(ATTND_FP16, ATTND_BF16),
        .num_k_heads = key_heads,
        .num_v_heads = key_heads * test_between(1, 3),
        .head_dim_k = TEST_ONE_OF(16, 32, 48),
        .head_dim_v = TEST_ONE_OF(16, 32, 80),
        .decay_lower_bound = (float)TEST_ONE_OF(0, 0, -5),
        .decay_per_channel = test_between(0, 1),
    };
}

static void make(delta_case_t *c, problem_t p, const int32_t *lengths, int32_t count,
                 bool has_initial) {
    needs_cpu();
    test_case("%s, %d and %d heads of %d and %d, %d decays above %g, %d sequences from %d tokens",
              attnd_dtype_name(p.dtype), p.num_k_heads, p.num_v_heads, p.head_dim_k, p.head_dim_v,
              (int)delta_decays(&p), p.decay_lower_bound, count, lengths[0]);
    int32_t *indptr;
    CHECK_OK(fixture_indptr(test_fixture, lengths, count, &indptr));
    c->problem = p;
    c->problem.batch = (attnd_paged_batch_t){.batch_size = count, .qo_indptr = indptr};
    CHECK_OK(delta_case_make(test_fixture, c, has_initial));
}

/* Returns the number of slices. */
static int32_t run(const problem_t *problem, const tensors_t *tensors, int32_t slice_us) {
    attnd_plan_configure(test_fixture->plan, &(attnd_plan_options_t){.slice_us = slice_us});
    CHECK_OK(attnd_gated_delta_plan(test_fixture->plan, problem));
    CHECK_OK(fixture_load_plan(test_fixture));
    attnd_launch_t launch = test_fixture->launch;
    int32_t slices = attnd_plan_info(test_fixture->plan)->num_slices;
    for (launch.slice = 1; launch.slice <= slices; launch.slice++)
        CHECK_OK(attnd_gated_delta_run(test_fixture->plan, tensors, &launch));
    return slices;
}

static void run_and_check(delta_case_t *c) {
    run(&c->problem, &c->tensors, 0);
    CHECK_OK(delta_case_check(c, INT64_MAX));
}

static void fill(buffer_t *buffer, float value) {
    CHECK_OK(buffer_fetch(buffer));
    for (int64_t i = 0; i < buffer->count; i++)
        dtype_store(buffer->dtype, buffer->host, i, value);
    CHECK_OK(buffer_push(buffer));
}

static buffer_t poisoned(attnd_dtype_t dtype, int64_t count) {
    buffer_t buffer;
    CHECK_OK(buffer_poisoned(test_fixture, &buffer, dtype, count));
    return buffer;
}

static const int32_t *on_device(const int32_t *values, int64_t count) {
    buffer_t buffer;
    CHECK_OK(buffer_from(test_fixture, &buffer, ATTND_INT32, count, values));
    return buffer.data;
}

/* The case's inputs from row `row` on, with the output going to `o`, and no states. */
static tensors_t from_row(const delta_case_t *c, const buffer_t *o, int64_t row) {
    const problem_t *p = &c->problem;
    tensors_t t = c->tensors;
    t.mixed_qkv.data = buffer_address(&c->mixed_qkv, row * delta_channels(p));
    t.a.data = buffer_address(&c->a, row * p->num_v_heads * delta_decays(p));
    t.b.data = buffer_address(&c->b, row * p->num_v_heads);
    t.o.data = buffer_address(o, row * p->num_v_heads * p->head_dim_v);
    t.initial = t.final = (attnd_delta_slots_t){0};
    return t;
}

/* ---- Against the definition ---- */

TEST(matches_the_recurrence_at_awkward_lengths) {
    for (int i = 0; i < 12; i++) {
        delta_case_t c;
        make(&c, random_problem(), (int32_t[]){1, 0, 2, 3, 63, 64, 65, 0}, 8, i % 2);
        run_and_check(&c);
        CHECK_OK(fixture_clear(test_fixture));
    }
}

TEST(takes_the_heads_of_real_models_and_the_largest) {
    const int32_t dims[][2] = {{128, 128}, {256, 256}, {64, 240}};
    for (size_t i = 0; i < 2 * COUNT_OF(dims); i++) {
        problem_t p = {
            ATTND_BF16, 1, 2, dims[i / 2][0], dims[i / 2][1], .decay_per_channel = i % 2};
        delta_case_t c;
        make(&c, p, (int32_t[]){35, 1}, 2, true);
        run_and_check(&c);
        CHECK_OK(fixture_clear(test_fixture));
    }
}

/* Sets every g to about -strength. */
static void set_decay(delta_case_t *c, float strength) {
    c->problem.decay_lower_bound = 0;
    fill(&c->a, 0);
    fill(&c->a_log, 0);
    fill(&c->dt_bias, strength > 0 ? strength : -1000);
}

TEST(holds_with_no_decay_and_with_nearly_all) {
    for (int i = 0; i < 8; i++) {
        delta_case_t c;
        make(&c, random_problem(), (int32_t[]){130, 2}, 2, true);
        set_decay(&c, i % 2 ? 20 : 0);
        run_and_check(&c);
        CHECK_OK(fixture_clear(test_fixture));
    }
}

TEST(holds_when_one_key_is_overwritten_again_and_again) {
    for (int i = 0; i < 4; i++) {
        delta_case_t c;
        make(&c, random_problem(), (int32_t[]){200}, 1, true);
        set_decay(&c, 0);
        fill(&c.b, 12);
        CHECK_OK(buffer_fetch(&c.mixed_qkv));
        int64_t keys = (int64_t)c.problem.num_k_heads * c.problem.head_dim_k;
        uint16_t *first = (uint16_t *)c.mixed_qkv.host + keys;
        for (int64_t row = 1; row < 200; row++)
            memcpy(first + row * delta_channels(&c.problem), first, (size_t)keys * sizeof *first);
        CHECK_OK(buffer_push(&c.mixed_qkv));
        run_and_check(&c);
        CHECK_OK(fixture_clear(test_fixture));
    }
}

TEST(does_not_drift_over_131072_tokens_without_decay) {
    delta_case_t c;
    make(&c, (problem_t){ATTND_FP16, 1, 1, 16, .head_dim_v = 16}, (int32_t[]){131072}, 1, true);
    set_decay(&c, 0);
    fill(&c.b, -8); /* so that the state remembers tens of thousands of tokens */
    run_and_check(&c);
}

TEST(nan_stays_in_its_sequence) {
    delta_case_t c;
    make(&c, random_problem(), (int32_t[]){20, 5, 20}, 3, true);
    const problem_t *p = &c.problem;
    int64_t channels = delta_channels(p), states = delta_state_size(p);
    int64_t width = (int64_t)p->num_v_heads * p->head_dim_v;
    run_and_check(&c);
    buffer_t clean_o = c.o, clean_state = c.final_state;
    c.o = poisoned(p->dtype, clean_o.count);
    c.final_state = poisoned(ATTND_FP32, clean_state.count);
    c.tensors.o.data = c.o.data;
    c.tensors.final.state.data = c.final_state.data;
    CHECK_OK(buffer_poison(&c.mixed_qkv, 22 * channels, 3 * channels));
    run(p, &c.tensors, 1);
    for (int64_t i = 0; i < c.o.count; i++)
        CHECK(i / width >= 22 && i / width < 25 ? isnan(buffer_at(&c.o, i))
                                                : buffer_at(&c.o, i) == buffer_at(&clean_o, i));
    for (int64_t i = 0; i < c.final_state.count; i++)
        CHECK(i / states == 1 ? isnan(buffer_at(&c.final_state, i))
                              : buffer_at(&c.final_state, i) == buffer_at(&clean_state, i));
}

/* ---- However the work is cut, the bits are the same ---- */

TEST(slices_and_lengths_on_the_device_change_no_bit) {
    for (int i = 0; i < 8; i++) {
        int32_t lengths[MAX_BATCH];
        for (int b = 0; b < MAX_BATCH; b++)
            lengths[b] = b == 3 ? 300 : TEST_ONE_OF(0, 1, 2, 40);
        delta_case_t c;
        make(&c, random_problem(), lengths, MAX_BATCH, true);
        run_and_check(&c);
        buffer_t o = poisoned(c.o.dtype, c.o.count);
        problem_t p = c.problem;
        tensors_t t = c.tensors;
        t.o.data = o.data;
        t.final = t.initial;
        if (i % 2) {
            t.lengths.qo_indptr = on_device(p.batch.qo_indptr, MAX_BATCH + 1);
            p.bounds.max_rows = TEST_ONE_OF(600, 60000);
            p.batch.qo_indptr = NULL;
        }
        int32_t slices = run(&p, &t, 1);
        CHECK(slices > 1 || test_fixture->device->num_units > 8);
        CHECK_OK(compare_bits("o", &o, &c.o));
        CHECK_OK(compare_bits("state", &c.state, &c.final_state));
        CHECK_OK(compare_bits("conv_state", &c.conv_state, &c.final_conv_state));
        CHECK_OK(fixture_clear(test_fixture));
    }
}

TEST(many_empty_sequences_change_no_bit) {
    enum { COUNT = 400 };
    int32_t lengths[COUNT] = {[3] = 1, [4] = 70, [200] = 2, [COUNT - 2] = 40};
    delta_case_t c;
    make(&c, random_problem(), lengths, COUNT, true);
    run_and_check(&c);
    for (int32_t slice_us = 0; slice_us < 2; slice_us++) {
        buffer_t o = poisoned(c.o.dtype, c.o.count);
        tensors_t t = from_row(&c, &o, 0);
        t.initial = c.tensors.initial;
        run(&c.problem, &t, slice_us);
        CHECK_OK(compare_bits("o", &o, &c.o));
    }
}

TEST(a_sequence_in_a_slot_may_be_cut_anywhere) {
    enum { LENGTH = 120, SLOTS = 3, PADDING = 8 };
    for (int i = 0; i < 8; i++) {
        delta_case_t c;
        make(&c, random_problem(), (int32_t[]){LENGTH}, 1, false);
        run_and_check(&c);
        problem_t p = c.problem;
        int64_t states = c.final_state.count, stride = states + PADDING;
        buffer_t o = poisoned(p.dtype, c.o.count), state = poisoned(ATTND_FP32, SLOTS * stride);
        buffer_t conv_state = poisoned(p.dtype, SLOTS * c.final_conv_state.count);
        int32_t slot = -1;
        for (int32_t row = 0, count; row < LENGTH; row += count) {
            count = (int32_t)min64(TEST_ONE_OF(0, 1, 1, 2, 3, 17, 40), LENGTH - row);
            tensors_t t = from_row(&c, &o, row);
            t.initial = (attnd_delta_slots_t){
                {state.data, stride}, {conv_state.data, 0}, SLOTS, on_device(&slot, 1)};
            slot = test_between(0, SLOTS - 1);
            t.final = t.initial;
            t.final.indices = on_device(&slot, 1);
            p.batch.qo_indptr = (int32_t[]){0, count};
            run(&p, &t, 0);
        }
        CHECK_OK(compare_bits("o", &o, &c.o));
        for (int64_t j = 0; j < states; j++)
            CHECK(buffer_at(&state, slot * stride + j) == buffer_at(&c.final_state, j));
        CHECK_OK(fixture_clear(test_fixture));
    }
}

static attnd_delta_pages_t make_pages(const problem_t *p, int64_t count) {
    int64_t channels = delta_channels(p), rows = count * PAGE;
    return (attnd_delta_pages_t){
        .state.data = poisoned(ATTND_FP32, count * delta_state_size(p)).data,
        .conv_state.data = poisoned(p->dtype, count * DELTA_CONV_ROWS * channels).data,
        .log_qkv.data = poisoned(p->dtype, rows * channels).data,
        .log_k.data = poisoned(ATTND_FP32, rows * p->num_k_heads * p->head_dim_k).data,
        .log_u.data = poisoned(ATTND_FP32, rows * p->num_v_heads * p->head_dim_v).data,
        .log_g.data = poisoned(ATTND_FP32, rows * p->num_v_heads * delta_decays(p)).data,
        .num_pages = count,
    };
}

/* Each step first runs other tokens, as rejected drafts, and lists only the pages at its ends. */
TEST(a_sequence_in_pages_may_be_cut_anywhere_and_go_back) {
    enum { LENGTH = 240, NUM_PAGES = LENGTH / PAGE };
    for (int i = 0; i < 8; i++) {
        delta_case_t c;
        make(&c, random_problem(), (int32_t[]){LENGTH}, 1, false);
        run_and_check(&c);
        buffer_t o = poisoned(c.o.dtype, c.o.count), ignored = poisoned(c.o.dtype, c.o.count);
        attnd_delta_pages_t pages = make_pages(&c.problem, NUM_PAGES);
        for (int32_t row = 0, count; row < LENGTH; row += count) {
            count = (int32_t)min64(TEST_ONE_OF(1, 1, 2, 3, 15, 16, 17, 70), LENGTH - row);
            int32_t list[NUM_PAGES], end = row + count;
            for (int32_t page = 0; page < NUM_PAGES; page++) {
                bool is_listed = page == (row - 1) / PAGE || page == (end - 1) / PAGE;
                list[page] = is_listed ? NUM_PAGES - 1 - page : -1;
            }
            for (int is_draft = 1; is_draft >= 0; is_draft--) {
                tensors_t t = is_draft ? from_row(&c, &ignored, test_between(0, LENGTH - count))
                                       : from_row(&c, &o, row);
                t.pages = pages;
                t.kv_indices = on_device(list, NUM_PAGES);
                problem_t p = c.problem;
                int32_t indptr[] = {0, 0, count}, starts[] = {0, 0}, lengths[] = {5, end};
                p.batch = (attnd_paged_batch_t){2, PAGE, indptr, starts, lengths};
                if (i % 2) {
                    p.batch = (attnd_paged_batch_t){.batch_size = 2, .page_size = PAGE};
                    p.bounds = (attnd_bounds_t){LENGTH, LENGTH};
                    t.lengths = (attnd_lengths_t){on_device(indptr, 3), on_device(starts, 2),
                                                  on_device(lengths, 2), 0};
                }
                run(&p, &t, test_between(0, 1));
            }
        }
        CHECK_OK(compare_bits("o", &o, &c.o));
        CHECK_OK(fixture_clear(test_fixture));
    }
}

/* ---- Refusals ---- */

static const int32_t one_token[] = {0, 1};
static const problem_t good = {ATTND_BF16, 2, 4, 16, 16, .batch = {1, .qo_indptr = one_token}};

TEST(a_gpu_refuses_the_op_by_name) {
    attnd_device_t gpu = {.family = FAMILY_SM90, .num_units = 132};
    attnd_plan_t *plan;
    CHECK_OK(attnd_plan_create(device_is_gpu(test_fixture->device) ? test_fixture->device : &gpu,
                               &plan));
    CHECK_INVALID(attnd_gated_delta_plan(plan, &good), "gated_delta has no GPU kernel");
    attnd_plan_destroy(plan);
}

#define REFUSES_PROBLEM(field, value, part)                                                        \
    ({                                                                                             \
        problem_t bad = good;                                                                      \
        bad.field = value;                                                                         \
        CHECK_INVALID(attnd_gated_delta_plan(test_fixture->plan, &bad), part);                     \
    })

TEST(refuses_bad_problems_by_name) {
    REFUSES_PROBLEM(dtype, ATTND_FP32, "dtype is FP32");
    REFUSES_PROBLEM(num_k_heads, 3, "num_k_heads is 3");
    REFUSES_PROBLEM(num_k_heads, 0, "num_k_heads is 0");
    REFUSES_PROBLEM(num_v_heads, 258, "num_v_heads is 258");
    REFUSES_PROBLEM(head_dim_k, 24, "head_dim_k is 24");
    REFUSES_PROBLEM(head_dim_v, 272, "head_dim_v is 272");
    REFUSES_PROBLEM(decay_lower_bound, 5, "decay_lower_bound is 5");
    REFUSES_PROBLEM(batch.page_size, 32, "page_size is 32");
    REFUSES_PROBLEM(batch.qo_indptr, NULL, "qo_indptr is NULL");
    REFUSES_PROBLEM(bounds.max_rows, 4, "both bounds and lengths");
    REFUSES_PROBLEM(batch, ((attnd_paged_batch_t){1, PAGE, one_token, one_token, one_token}),
                    "kv_lens[0] is 0");
}

#define REFUSES_TENSORS(field, value, part)                                                        \
    ({                                                                                             \
        tensors_t bad = c.tensors;                                                                 \
        bad.field = value;                                                                         \
        CHECK_INVALID(attnd_gated_delta_run(test_fixture->plan, &bad, &test_fixture->launch),      \
                      part);                                                                       \
    })

TEST(refuses_bad_tensors_by_name) {
    delta_case_t c;
    make(&c, good, (int32_t[]){1}, 1, true);
    run_and_check(&c);
    REFUSES_TENSORS(mixed_qkv.stride, 64, "mixed_qkv.stride is 64");
    REFUSES_TENSORS(a_log, NULL, "a_log is NULL");
    REFUSES_TENSORS(initial.num_slots, 0, "initial.num_slots is 0");
    REFUSES_TENSORS(final.state.data, buffer_address(&c.state, 1), "final.state is not aligned");
    REFUSES_TENSORS(kv_indices, one_token, "the plan is for slots");
    REFUSES_TENSORS(lengths.qo_indptr, one_token, "plan with bounds");
    c.problem.batch = (attnd_paged_batch_t){1, PAGE, one_token, one_token, one_token + 1};
    CHECK_OK(attnd_gated_delta_plan(test_fixture->plan, &c.problem));
    REFUSES_TENSORS(kv_indices, one_token, "the plan is for pages");
    c.tensors = from_row(&c, &c.o, 0);
    c.tensors.pages = make_pages(&c.problem, 1);
    REFUSES_TENSORS(pages.log_u.data, NULL, "pages.log_u is NULL");
    REFUSES_TENSORS(kv_indices, NULL, "kv_indices is NULL");
}

int main(int argc, char **argv) {
    return run_kernel_tests(argc, argv);
}
