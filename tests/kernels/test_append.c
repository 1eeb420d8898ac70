/* kv_append writes exactly the right bits, and nothing else. */
#include "tests/support/kernel_test.h"

/* K or V. The pool's pages lie `layers` times their size apart. */
typedef struct {
    buffer_t rows, pool;
    int64_t width, page_stride;
    float scale;
} side_t;

typedef struct {
    attnd_kv_append_t append;
    int64_t *slots;
    side_t k, v;
} case_t;

static side_t make_side(const attnd_kv_append_t *a, int32_t dim, float scale, int64_t pages,
                        int64_t layers) {
    side_t side = {.width = (int64_t)a->num_heads * dim, .scale = scale};
    side.page_stride = layers * a->page_size * side.width;
    CHECK_OK(buffer_random(test_fixture, &side.rows, a->dtype, a->num_tokens * side.width, 3));
    CHECK_OK(buffer_poisoned(test_fixture, &side.pool, a->kv_dtype, pages * side.page_stride));
    return side;
}

/* Slots fall with random gaps, and some tokens have none. */
static case_t make_case(attnd_kv_append_t append, int64_t layers) {
    case_t c = {.append = append};
    test_case("%s to %s, %d tokens of %d x (%d + %d), page %d", attnd_dtype_name(append.dtype),
              attnd_dtype_name(append.kv_dtype), append.num_tokens, append.num_heads, append.k_dim,
              append.v_dim, append.page_size);
    int64_t used = 0;
    CHECK_OK(FIXTURE_ARRAY(test_fixture, c.slots, append.num_tokens));
    for (int32_t token = append.num_tokens; token-- > 0; used += test_between(1, 3))
        c.slots[token] = test_between(0, 9) ? used : -1;
    buffer_t slots;
    CHECK_OK(buffer_from(test_fixture, &slots, ATTND_INT64, append.num_tokens, c.slots));
    int64_t pages = ceil_div(used, append.page_size);
    c.k = make_side(&append, append.k_dim, append.k_scale, pages, layers);
    c.v = make_side(&append, append.v_dim, append.v_scale, pages, layers);
    c.append.slots = slots.data;
    c.append.k.data = c.k.rows.data;
    c.append.v.data = c.v.rows.data;
    c.append.k_pool = (attnd_pool_t){.data = c.k.pool.data, .page_stride = c.k.page_stride};
    c.append.v_pool = (attnd_pool_t){.data = c.v.pool.data, .page_stride = c.v.page_stride};
    return c;
}

static attnd_status_t run(const case_t *c) {
    return attnd_kv_append(test_fixture->device, &c->append, test_fixture->launch.stream);
}

/* Returns how many values should have been written. */
static int64_t check_rows(const case_t *c, const side_t *side) {
    int64_t written = 0, page_size = c->append.page_size;
    double *got;
    CHECK_OK(FIXTURE_ARRAY(test_fixture, got, side->width));
    for (int32_t token = 0; token < c->append.num_tokens; token++) {
        int64_t slot = c->slots[token];
        if (slot < 0)
            continue;
        buffer_read(&side->pool,
                    slot / page_size * side->page_stride + slot % page_size * side->width,
                    side->width, got);
        for (int64_t i = 0; i < side->width; i++, written++) {
            float want = (float)buffer_at(&side->rows, token * side->width + i);
            if (side->pool.dtype == ATTND_FP8_E4M3)
                want = fp8_to_float(float_to_fp8(want / side->scale));
            CHECK_NEAR(got[i], want, 0);
        }
    }
    return written;
}

static void check_pool(const case_t *c, side_t *side) {
    CHECK_OK(buffer_fetch(&side->pool));
    int64_t numbers = 0;
    for (int64_t i = 0; i < side->pool.count; i++)
        numbers += !isnan(dtype_load(side->pool.dtype, side->pool.host, i));
    CHECK_EQ(numbers, check_rows(c, side));
}

TEST(writes_each_token_to_its_slot_and_nothing_else) {
    for (int i = 0; i < 24; i++) {
        attnd_dtype_t dtype = TEST_ONE_OF(ATTND_FP16, ATTND_BF16);
        bool fp8 = i % 2;
        attnd_kv_append_t append = {
            .dtype = dtype,
            .kv_dtype = fp8 ? ATTND_FP8_E4M3 : dtype,
            .num_tokens = TEST_ONE_OF(0, 1, 7, 60),
            .num_heads = TEST_ONE_OF(1, 3, 8),
            .k_dim = TEST_ONE_OF(8, 72, 80, 128, 512),
            .v_dim = TEST_ONE_OF(0, 40, 64, 128),
            .page_size = TEST_ONE_OF(1, 5, 16, 48, 544),
            .k_scale = fp8 ? 0.011f : 1, /* one value in ten saturates */
            .v_scale = fp8 ? 70 : 1,     /* many become subnormal */
        };
        case_t c = make_case(append, test_between(1, 2));
        CHECK_OK(run(&c));
        check_pool(&c, &c.k);
        check_pool(&c, &c.v);
        CHECK_OK(fixture_clear(test_fixture));
    }
}

static const attnd_kv_append_t small = {
    .dtype = ATTND_BF16,
    .kv_dtype = ATTND_BF16,
    .num_tokens = 40,
    .num_heads = 8,
    .k_dim = 128,
    .v_dim = 16,
    .page_size = 4,
};

TEST(a_pool_past_2_to_the_31_elements) {
    test_needs_large();
    case_t c = make_case(small, 40000);
    CHECK(c.k.pool.count > 5 * (1LL << 29));
    CHECK_OK(run(&c));
    CHECK(check_rows(&c, &c.k) > 0);
}

TEST(bad_arguments_are_named) {
    case_t good = make_case(small, 1), c;
    c = good, c.append.kv_dtype = ATTND_FP16;
    CHECK_INVALID(run(&c), "kv_dtype is FP16");
    c = good, c.append.v_dim = 20;
    CHECK_INVALID(run(&c), "v_dim is 20");
    c = good, c.append.v_scale = 2;
    CHECK_INVALID(run(&c), "v_scale is 2, but the pool is BF16");
    c = good, c.append.k_pool.data = NULL;
    CHECK_INVALID(run(&c), "k_pool is NULL");
}

int main(int argc, char **argv) {
    return run_kernel_tests(argc, argv);
}
