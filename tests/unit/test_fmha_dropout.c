/* The mask against what independent draws would give. Bounds are in standard deviations, set so
 * that a perfect generator would fail about once in a million runs. */
#include "kernels/fmha/dropout.h"
#include "tests/support/check.h"

enum { SIDE = 512, WORDS = SIDE / 64 };

/* A set bit is a drop. */
typedef struct {
    uint64_t rows[SIDE][WORDS];
} mask_t;

static void make_mask(mask_t *mask, uint64_t stream, float p_dropout, bool transposed) {
    uint32_t column_keys[SIDE], threshold = dropout_threshold(p_dropout);
    for (int32_t column = 0; column < SIDE; column++)
        column_keys[column] = dropout_column_key(stream, column);
    *mask = (mask_t){0};
    for (int32_t row = 0; row < SIDE; row++) {
        uint32_t row_key = dropout_row_key(stream, row);
        for (int32_t column = 0; column < SIDE; column++) {
            uint64_t drop =
                !dropout_keeps(dropout_draws(row_key, column_keys[column]), column, threshold);
            int32_t major = transposed ? column : row, minor = transposed ? row : column;
            mask->rows[major][minor / 64] |= drop << minor % 64;
        }
    }
}

static int drops_in_both(const uint64_t *a, const uint64_t *b) {
    int count = 0;
    for (int i = 0; i < WORDS; i++)
        count += __builtin_popcountll(a[i] & b[i]);
    return count;
}

static int disagreements(const uint64_t *a, const uint64_t *b) {
    return drops_in_both(a, a) + drops_in_both(b, b) - 2 * drops_in_both(a, b);
}

static double deviations(double count, double trials, double rate) {
    return (count - trials * rate) / sqrt(trials * rate * (1 - rate));
}

static uint64_t any_stream(void) {
    return dropout_stream(random_next(&test_rng), 0, 0);
}

TEST(the_threshold_meets_any_rate) {
    for (int i = 0; i < 100000; i++) {
        float rate = (float)i / 100000;
        CHECK_NEAR((double)dropout_threshold(rate) / DROPOUT_LEVELS, rate, 4e-5);
    }
}

TEST(drops_come_at_the_rate_asked_for) {
    const float rates[] = {0.001f, 0.1f, 0.5f, 0.95f};
    enum { MASKS = 100 };
    for (size_t r = 0; r < COUNT_OF(rates); r++) {
        double drops = 0, rate = (double)dropout_threshold(rates[r]) / DROPOUT_LEVELS;
        for (int i = 0; i < MASKS; i++) {
            mask_t mask;
            make_mask(&mask, any_stream(), rates[r], false);
            for (int row = 0; row < SIDE; row++)
                drops += drops_in_both(mask.rows[row], mask.rows[row]);
        }
        CHECK_NEAR(deviations(drops, (double)MASKS * SIDE * SIDE, rate), 0, 5);
    }
}

/* Each line's drops, and each two lines' disagreements, are binomial: neither the spread nor the
 * worst case may stand out. The second covers every rectangle of four scores. */
TEST(rows_and_columns_are_independent) {
    enum { MASKS = 16, PAIRS = SIDE * (SIDE - 1) / 2 };
    double line_squares = 0, pair_squares = 0;
    for (int i = 0; i < MASKS; i++) {
        mask_t mask;
        make_mask(&mask, any_stream(), 0.5f, i % 2);
        for (int a = 0; a < SIDE; a++) {
            double line = deviations(drops_in_both(mask.rows[a], mask.rows[a]), SIDE, 0.5);
            CHECK_NEAR(line, 0, 6.5);
            line_squares += line * line;
            for (int b = 0; b < a; b++) {
                double pair = deviations(disagreements(mask.rows[a], mask.rows[b]), SIDE, 0.5);
                CHECK_NEAR(pair, 0, 7.5);
                pair_squares += pair * pair;
            }
        }
    }
    CHECK_NEAR(line_squares / (MASKS * SIDE), 1, 5 * sqrt(2.0 / (MASKS * SIDE)));
    CHECK_NEAR(pair_squares / (MASKS * PAIRS), 1, 5 * sqrt(2.0 / (MASKS * PAIRS)));
}

TEST(the_two_draws_of_a_product_are_independent) {
    enum { MASKS = 100 };
    double both = 0, rate = (double)dropout_threshold(0.1f) / DROPOUT_LEVELS;
    for (int i = 0; i < MASKS; i++) {
        mask_t columns;
        make_mask(&columns, any_stream(), 0.1f, true);
        for (int column = 0; column < SIDE; column += 2)
            both += drops_in_both(columns.rows[column], columns.rows[column + 1]);
    }
    CHECK_NEAR(deviations(both, (double)MASKS * SIDE * SIDE / 2, rate * rate), 0, 5);
}

TEST(neighbouring_seeds_sequences_and_heads_are_independent) {
    enum { MASKS = 27 };
    static mask_t masks[MASKS];
    for (int i = 0; i < MASKS; i++) {
        make_mask(&masks[i], dropout_stream((uint64_t)i / 9, i / 3 % 3, i % 3), 0.5f, false);
        for (int other = 0; other < i; other++) {
            double count = 0;
            for (int row = 0; row < SIDE; row++)
                count += disagreements(masks[i].rows[row], masks[other].rows[row]);
            CHECK_NEAR(deviations(count, SIDE * SIDE, 0.5), 0, 6);
        }
    }
}

TEST(a_seed_gives_the_same_mask_in_every_release) {
    uint64_t stream = dropout_stream(2024, 3, 5);
    CHECK_EQ(dropout_draws(dropout_row_key(stream, 7), dropout_column_key(stream, 11)), 0x1C3D1593);
}

int main(int argc, char **argv) {
    return run_unit_tests(argc, argv);
}
