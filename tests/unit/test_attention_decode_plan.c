/* Properties of the decode planner, on seeded random batches. */
#include "core/alloc.h"
#include "core/random.h"
#include "kernels/attention/attention.h"
#include "kernels/attention/decode.h"
#include "tests/support/check.h"

#include <string.h>

enum { MAX_BATCH = 300, MAX_Q_LEN = 6, MAX_ITEMS = 1 << 16, ROUNDS = 300 };

static attnd_device_t gpu = {.family = FAMILY_PORTABLE, .num_units = 132};
static int32_t qo_indptr[MAX_BATCH + 1], kv_starts[MAX_BATCH], kv_lens[MAX_BATCH];
static attnd_paged_attention_problem_t problem;

/* A planned table, with its lists walked in order. kv_start names an item's sequence. */
static decode_plan_t decode;
static decode_item_t items[MAX_ITEMS];
static int32_t block_group_of[MAX_ITEMS], num_items;
static size_t workspace_bytes;

static int32_t between(int32_t low, int32_t high) {
    return (int32_t)random_between(&test_rng, low, high);
}

static void random_problem(int32_t max_q_len) {
    int32_t kv_heads = (int32_t[]){1, 2, 5, 8, 8, 32, 200}[between(0, 6)];
    int32_t batch_size = between(0, 1) ? between(0, 8) : between(0, MAX_BATCH);
    for (int32_t b = 0; b < batch_size; b++) {
        qo_indptr[b + 1] = qo_indptr[b] + (between(0, 1) ? 1 : between(0, max_q_len));
        kv_starts[b] = b;
        kv_lens[b] = between(0, 1 << between(0, 17));
    }
    problem = (attnd_paged_attention_problem_t){
        .attention = {.num_q_heads = kv_heads * (int32_t[]){1, 4, 7, 16, 71}[between(0, 4)],
                      .num_kv_heads = kv_heads,
                      .head_dim = 32 << between(0, 3),
                      .causal = between(0, 1),
                      .window = between(0, 3) ? 0 : between(1, 5000)},
        .kv_dtype = between(0, 1) ? ATTND_BF16 : ATTND_FP8_E4M3,
        .batch = {batch_size, 16, qo_indptr, kv_starts, kv_lens},
    };
}

static void even_problem(int32_t batch_size, int32_t kv_len) {
    for (int32_t b = 0; b < batch_size; b++)
        qo_indptr[b + 1] = b + 1, kv_starts[b] = b, kv_lens[b] = kv_len;
    problem = (attnd_paged_attention_problem_t){
        .attention = {.num_q_heads = 32, .num_kv_heads = 8, .head_dim = 128},
        .kv_dtype = ATTND_BF16,
        .batch = {batch_size, 16, qo_indptr, kv_starts, kv_lens},
    };
}

static attnd_status_t plan_into(attnd_plan_t *plan) {
    TRY(plan_begin(plan, "paged_attention", &problem));
    plan->problem.paged = problem;
    TRY(decode_reserve(plan, MAX_Q_LEN, &decode));
    return decode_plan(plan, MAX_Q_LEN, &decode);
}

static void plan_problem(attnd_plan_options_t options) {
    attnd_plan_t *plan;
    CHECK_OK(attnd_plan_create(&gpu, &plan));
    attnd_plan_configure(plan, &options);
    CHECK_OK(plan_into(plan));
    num_items = 0;
    for (int32_t block_group = 0; block_group < decode.num_block_groups; block_group++) {
        const decode_item_t *item = PLAN_TABLE(plan, decode_item_t, 0) + block_group;
        for (; item->num_rows; item = PLAN_TABLE(plan, decode_item_t, (size_t)item->next * 16)) {
            CHECK(num_items < MAX_ITEMS);
            block_group_of[num_items] = block_group;
            items[num_items++] = *item;
            if (!item->next)
                break;
        }
    }
    workspace_bytes = plan->info.workspace_bytes;
    attnd_plan_destroy(plan);
}

/* Checks the splits from `item` on. `partials` counts the workspace rows used so far. */
static void check_splits(const decode_item_t *item, uint32_t *partials) {
    const attnd_attention_t *a = &problem.attention;
    int32_t group = a->num_q_heads / a->num_kv_heads, kv_len = kv_lens[item->kv_start];
    int32_t last = item->position + (item->first_row + item->num_rows - 1) / group;
    int32_t key = keys_begin(a, item->position + item->first_row / group);
    for (int32_t i = 0; i < item->num_splits; key = item[i++].key_end) {
        CHECK_EQ(item[i].split, i);
        CHECK_EQ(item[i].key_begin, key);
        CHECK(item[i].key_end > key || item->num_splits == 1);
        CHECK(item[i].counters == item->counters && item[i].first_row == item->first_row);
        CHECK(item->num_splits == 1 || item[i].partials == *partials);
    }
    CHECK_EQ(key, keys_end(a, last, kv_len));
    *partials += item->num_splits > 1
                     ? (item->num_splits + decode_early_merges(item->num_splits)) * item->num_rows
                     : 0;
}

TEST(every_row_meets_each_of_its_keys_once) {
    for (int round = 0; round < ROUNDS; round++) {
        test_case("round %d", round);
        random_problem(MAX_Q_LEN + 2);
        plan_problem((attnd_plan_options_t){.batch_invariant = round % 3 == 1,
                                            .replayable = round % 4 == 1});
        const attnd_attention_t *a = &problem.attention;
        int32_t dim = decode_dim(a->head_dim), at = 0;
        uint32_t partials = 0;
        for (int32_t b = 0; b < problem.batch.batch_size; b++) {
            int32_t q_len = qo_indptr[b + 1] - qo_indptr[b], row = 0;
            int32_t rows = q_len > MAX_Q_LEN ? 0 : q_len * a->num_q_heads / a->num_kv_heads;
            for (; row < rows; row += items[at].num_rows, at += items[at].num_splits) {
                CHECK(at < num_items && items[at].kv_start == b && items[at].first_row == row);
                CHECK(decode_row_warps(items[at].num_rows) * decode.heads_per_block <=
                      DECODE_WARPS(dim));
                check_splits(&items[at], &partials);
            }
            CHECK_EQ(row, rows);
        }
        CHECK_EQ(at, num_items);
        CHECK_EQ(workspace_bytes,
                 sizeof(float) * partials * a->num_kv_heads * (dim + DECODE_PARTIAL_EXTRA));
    }
}

TEST(no_block_gets_much_more_than_an_sms_share) {
    const int64_t few_keys = 768; /* not worth another item */
    for (int round = 0; round < ROUNDS; round++) {
        int32_t batch_size = between(1, 1 << between(0, 8));
        even_problem(batch_size, between(32768 / batch_size + 512, 65536));
        int64_t total = 0, keys[132] = {0};
        for (int32_t b = 0; b < batch_size; b++)
            total += kv_lens[b] = b && round % 2 ? between(512, kv_lens[0]) : kv_lens[0];
        plan_problem((attnd_plan_options_t){0});
        for (int32_t i = 0; i < num_items; i++)
            keys[block_group_of[i]] += items[i].key_end - items[i].key_begin;
        test_case("round %d: %d sequences of up to %d", round, batch_size, kv_lens[0]);
        for (int32_t block_group = 0; block_group < decode.num_block_groups; block_group++)
            CHECK(keys[block_group] * decode.heads_per_block <=
                  total * 8 / gpu.num_units * 6 / 5 + few_keys);
    }
}

TEST(the_workspace_is_bounded_unless_batch_invariant) {
    for (int round = 0; round < ROUNDS; round++) {
        random_problem(MAX_Q_LEN);
        plan_problem((attnd_plan_options_t){.replayable = round % 2});
        int64_t blocks = max64(gpu.num_units, problem.attention.num_kv_heads);
        CHECK(workspace_bytes <= (size_t)blocks * 144 * KIB);
    }
}

TEST(sequences_that_nearly_fill_the_sms_are_not_split) {
    for (int32_t batch_size = 16; batch_size <= 256; batch_size *= 2) {
        even_problem(batch_size, 1024);
        plan_problem((attnd_plan_options_t){0});
        CHECK_EQ(num_items, batch_size);
    }
}

TEST(batch_invariant_splits_depend_on_the_sequence_alone) {
    static decode_item_t together[MAX_ITEMS];
    for (int round = 0; round < ROUNDS / 4; round++) {
        random_problem(MAX_Q_LEN);
        plan_problem((attnd_plan_options_t){.batch_invariant = true});
        memcpy(together, items, num_items * sizeof *items);
        int32_t heads = decode.heads_per_block, count = problem.batch.batch_size, at = 0;
        for (int32_t b = 0; b < count; b++) {
            problem.batch = (attnd_paged_batch_t){1, 16, qo_indptr + b, kv_starts + b, kv_lens + b};
            plan_problem((attnd_plan_options_t){.batch_invariant = true});
            CHECK_EQ(decode.heads_per_block, heads);
            for (int32_t i = 0; i < num_items; i++, at++)
                CHECK(items[i].key_end == together[at].key_end &&
                      items[i].num_rows == together[at].num_rows);
        }
    }
}

TEST(a_replayable_launch_does_not_depend_on_the_lengths) {
    for (int round = 0; round < ROUNDS / 4; round++) {
        random_problem(MAX_Q_LEN);
        plan_problem((attnd_plan_options_t){.replayable = true});
        decode_plan_t first = decode;
        for (int32_t b = 0; b < problem.batch.batch_size; b++)
            qo_indptr[b + 1] = b / 2, kv_lens[b] = between(0, 100);
        plan_problem((attnd_plan_options_t){.replayable = true});
        CHECK(first.num_block_groups == decode.num_block_groups &&
              first.evict_first == decode.evict_first);
        CHECK_EQ(decode.heads_per_block, first.heads_per_block);
    }
}

TEST(planning_survives_any_failed_allocation_and_needs_none_once_warm) {
    even_problem(MAX_BATCH, 5000);
    attnd_plan_t *plan;
    CHECK_OK(attnd_plan_create(&gpu, &plan));
    for (mem_fail_nth(2); plan_into(plan) != ATTND_OK; mem_fail_nth(2))
        CHECK(!mem_failure_pending());
    mem_fail_nth(1);
    CHECK_OK(plan_into(plan));
    mem_fail_nth(0);
    attnd_plan_destroy(plan);
}

int main(int argc, char **argv) {
    return run_unit_tests(argc, argv);
}
