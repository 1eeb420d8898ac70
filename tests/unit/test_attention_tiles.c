/* The tile planner, on seeded batches and a kernel that only notes what it was asked to run. */
#include "core/alloc.h"
#include "core/random.h"
#include "kernels/attention/tiles.h"
#include "tests/support/check.h"

#include <string.h>

enum { MAX_SEQUENCES = 40, MAX_TOKENS = 1500, MAX_HEADS = 42, ROWS = 128, KEYS = 96 };

static const attnd_device_t device = {
    .family = FAMILY_SM90, .num_units = 132, .l2_bytes = 50 << 20};
static tile_args_t launched;

static tile_shape_t choose_shape(const attnd_plan_t *plan, const tile_batch_t *batch) {
    int32_t heads = tiles_choose_heads(plan, batch, ROWS);
    return (tile_shape_t){ROWS / heads, heads, KEYS};
}

static attnd_status_t note_launch(const attnd_plan_t *plan, const tile_plan_t *tiles,
                                  const tile_args_t *args, const attnd_launch_t *launch) {
    (void)plan, (void)tiles, (void)launch;
    launched = *args;
    return ATTND_OK;
}

static const tile_kernel_t kernel = {
    .shape = choose_shape, .rows_per_unit = ROWS, .flop_per_us = 5e6, .launch = note_launch};

typedef struct {
    int32_t qo_indptr[MAX_SEQUENCES + 1], kv_indptr[MAX_SEQUENCES + 1];
    tile_batch_t batch;
    attnd_plan_t *plan;
    tile_plan_t tiles;
} fixture_t;

static int32_t between(int32_t low, int32_t high) {
    return (int32_t)random_between(&test_rng, low, high);
}

static void start(fixture_t *f, int32_t q_heads, int32_t kv_heads, bool causal) {
    *f = (fixture_t){.batch = {
                         .attention = {ATTND_BF16, q_heads, kv_heads, 128, 128, .causal = causal},
                         .kv_dtype = ATTND_BF16,
                         .qo_indptr = f->qo_indptr,
                         .kv_starts = f->kv_indptr,
                     }};
    CHECK_OK(attnd_plan_create(&device, &f->plan));
}

static void add(fixture_t *f, int32_t q_len, int32_t kv_len) {
    int32_t b = f->batch.batch_size++;
    f->qo_indptr[b + 1] = f->qo_indptr[b] + q_len;
    f->kv_indptr[b + 1] = f->kv_indptr[b] + kv_len;
}

static void plan(fixture_t *f) {
    CHECK_OK(plan_begin(f->plan, "prefill", f));
    CHECK_OK(tiles_plan_with(f->plan, &f->batch, &kernel, &f->tiles));
}

/* Leaves the slice's arguments in `launched`, with the host's copy of the table. */
static void launch(const fixture_t *f, int32_t slice) {
    launched = (tile_args_t){0};
    attnd_launch_t on_host = {.table = f->plan->table.data, .slice = slice};
    CHECK_OK(tiles_run(f->plan, &f->tiles, &(tile_tensors_t){0}, &on_host));
}

static tile_t launched_tile(int32_t index, int32_t *cursor) {
    return tile_find(&launched.attention, &launched.shape, launched.table, index, cursor);
}

/* Its steps hold every key that a row sees, and the first and the last each hold one. */
static void check_steps(const attnd_attention_t *attention, const tile_t *tile) {
    int32_t begin = keys_begin(attention, tile->position);
    int32_t end = keys_end(attention, tile->position + tile->num_tokens - 1, tile->kv_len);
    CHECK_EQ(tile->first_step, begin / KEYS);
    CHECK_EQ(tile->first_step + tile->num_steps, max64(ceil_div(end, KEYS), 1));
}

static void check_rows_are_covered_once(const fixture_t *f) {
    static uint8_t visits[MAX_SEQUENCES * MAX_TOKENS][MAX_HEADS];
    const attnd_attention_t *attention = &f->batch.attention;
    int32_t group = attention->num_q_heads / attention->num_kv_heads, heads = f->tiles.shape.heads;
    memset(visits, 0, sizeof visits);
    for (int32_t slice = 1; slice <= f->tiles.num_slices; slice++) {
        launch(f, slice);
        for (int32_t i = launched.first_tile, cursor = 0; i < launched.end_tile; i++) {
            tile_t tile = launched_tile(i, &cursor), afresh = launched_tile(i, &(int32_t){0});
            CHECK(!memcmp(&tile, &afresh, sizeof tile));
            CHECK_EQ(tile.head / group, (tile.head + heads - 1) / group);
            check_steps(attention, &tile);
            for (int32_t row = 0; row < tile.num_tokens * heads; row++)
                visits[tile.q_start + row / heads][tile.head + row % heads]++;
        }
    }
    for (int32_t b = 0; b < f->batch.batch_size; b++)
        for (int32_t token = f->qo_indptr[b]; token < f->qo_indptr[b + 1]; token++)
            for (int32_t head = 0; head < attention->num_q_heads; head++)
                CHECK_EQ(visits[token][head],
                         f->qo_indptr[b + 1] - f->qo_indptr[b] >= f->batch.min_q_len);
}

TEST(the_slices_together_cover_every_row_once) {
    for (int round = 0; round < 200; round++) {
        fixture_t f;
        int32_t kv_heads = between(1, 7), longest = between(0, 1) ? 30 : MAX_TOKENS;
        start(&f, kv_heads * between(1, 6), kv_heads, between(0, 1));
        f.batch.attention.window = between(0, 1) * between(1, 500);
        f.batch.min_q_len = between(0, 1) * between(1, 20);
        for (int32_t count = between(0, MAX_SEQUENCES); count > 0; count--)
            add(&f, between(0, longest), between(0, 1 << between(0, 16)));
        f.plan->options.slice_us = between(0, 1) * between(1, 1000);
        test_case("round %d", round);
        plan(&f);
        check_rows_are_covered_once(&f);
        attnd_plan_destroy(f.plan);
    }
}

/* Hands tiles to the worker that is free first, as the kernels do, and counts steps. */
static double simulate(int32_t workers, double *ideal) {
    int64_t busy[132] = {0}, total = 0, longest = 0;
    for (int32_t i = launched.first_tile, cursor = 0; i < launched.end_tile; i++) {
        int32_t first_free = 0, steps = launched_tile(i, &cursor).num_steps;
        for (int32_t w = 1; w < workers; w++)
            first_free = busy[w] < busy[first_free] ? w : first_free;
        total += steps;
        longest = max64(longest, busy[first_free] += steps);
    }
    *ideal = (double)total / workers;
    return (double)longest;
}

TEST(workers_finish_together_on_a_ragged_batch) {
    fixture_t f;
    start(&f, 32, 8, true);
    for (int b = 0; b < 12; b++) {
        int32_t length = between(1, 1 << between(6, 13));
        add(&f, length, length);
    }
    add(&f, 8192, 8192);
    plan(&f);
    launch(&f, 0);
    double ideal, steps = simulate(device.num_units, &ideal);
    CHECK_NEAR(steps / ideal, 1, 0.04);
    attnd_plan_destroy(f.plan);
}

TEST(one_long_sequence_is_cut_into_slices_of_about_the_time_asked) {
    fixture_t f;
    start(&f, 32, 8, true);
    add(&f, 32768, 32768);
    f.plan->options.slice_us = 1000;
    plan(&f);
    double step_us = 2.0 * ROWS * KEYS * 256 / kernel.flop_per_us, total = 0, total_ideal = 0;
    for (int32_t slice = 1; slice <= f.tiles.num_slices; slice++) {
        launch(&f, slice);
        double ideal, steps = simulate(device.num_units, &ideal);
        CHECK(steps * step_us < 1400);
        total += steps;
        total_ideal += ideal;
    }
    CHECK(total * step_us / f.tiles.num_slices > 700);
    CHECK_NEAR(total / total_ideal, 1, 0.1);
    attnd_plan_destroy(f.plan);
}

TEST(an_odd_group_is_packed_only_for_short_chunks) {
    static const int32_t q_lens[] = {20, 4096}, heads[] = {5, 1};
    for (size_t i = 0; i < COUNT_OF(q_lens); i++) {
        fixture_t f;
        start(&f, 40, 8, false);
        add(&f, q_lens[i], 4096);
        plan(&f);
        CHECK_EQ(f.tiles.shape.heads, heads[i]);
        attnd_plan_destroy(f.plan);
    }
}

TEST(planning_again_allocates_nothing) {
    fixture_t f;
    start(&f, 32, 8, true);
    add(&f, 20000, 20000);
    f.plan->options.slice_us = 1000;
    plan(&f);
    mem_fail_nth(1);
    plan(&f);
    CHECK(mem_failure_pending());
    mem_fail_nth(0);
    attnd_plan_destroy(f.plan);
}

int main(int argc, char **argv) {
    return run_unit_tests(argc, argv);
}
