#include "core/dtype.h"
#include "core/map.h"
#include "core/random.h"
#include "core/registry.h"
#include "tests/support/check.h"

#include <string.h>

/* Each finite value survives a round trip, and each midpoint goes to the even neighbour. */
static void check_rounding(attnd_dtype_t dtype, uint16_t largest, uint16_t sign) {
    for (uint16_t code = 0; code < largest; code++) {
        uint16_t next = code + 1, got = 0;
        float low = dtype_load(dtype, &code, 0), high = dtype_load(dtype, &next, 0);
        float middle = low + (high - low) / 2;
        const struct {
            float value;
            uint16_t want;
        } cases[] = {{low, code},
                     {-high, next | sign},
                     {nextafterf(middle, 0), code},
                     {nextafterf(middle, INFINITY), next},
                     {middle, code % 2 ? next : code}};
        CHECK(low < high);
        for (size_t i = 0; i < COUNT_OF(cases); i++) {
            dtype_store(dtype, &got, 0, cases[i].value);
            CHECK_EQ(got, cases[i].want);
        }
    }
}

TEST(narrowing_rounds_to_nearest_even) {
    check_rounding(ATTND_FP16, 0x7BFF, 0x8000);
    check_rounding(ATTND_BF16, 0x7F7F, 0x8000);
    check_rounding(ATTND_FP8_E4M3, 0x7E, 0x80);
    CHECK(fp16_to_float(0x3C00) == 1 && fp16_to_float(1) == 0x1p-24f && fp8_to_float(1) == 0x1p-9f);
}

TEST(fp16_overflows_and_fp8_saturates) {
    CHECK_EQ(float_to_fp16(65519), 0x7BFF);
    CHECK_EQ(float_to_fp16(65520), 0x7C00);
    CHECK_EQ(float_to_fp16(-1e30f), 0xFC00);
    CHECK(fp8_to_float(float_to_fp8(INFINITY)) == 448);
    CHECK(isnan(fp16_to_float(float_to_fp16(NAN))) && isnan(bf16_to_float(float_to_bf16(NAN))) &&
          isnan(fp8_to_float(float_to_fp8(NAN))));
}

TEST(tensor_sizes_never_wrap) {
    size_t bytes;
    CHECK(dtype_tensor_bytes(ATTND_FP4, (int64_t[]){3, 2}, 2, &bytes) && bytes == 3);
    CHECK(!dtype_tensor_bytes(ATTND_FP4, (int64_t[]){3}, 1, &bytes));
    CHECK(!dtype_tensor_bytes(ATTND_BF16, (int64_t[]){1ll << 32, 1ll << 32}, 2, &bytes));
    CHECK(!dtype_tensor_bytes(ATTND_BF16, (int64_t[]){0, 1ll << 32, 1ll << 32}, 3, &bytes));
}

TEST(a_map_agrees_with_an_array) {
    static char values[300];
    void *model[COUNT_OF(values)] = {0};
    map_t map = {0};
    for (int step = 0; step < 100000; step++) {
        int64_t key = random_between(&test_rng, 0, COUNT_OF(values) - 1);
        CHECK(map_get(&map, key) == model[key]);
        CHECK_OK(map_reserve(&map, map.count + 1));
        model[key] = random_next(&test_rng) % 2 ? &values[key] : NULL;
        if (model[key])
            map_put(&map, key, model[key]);
        else
            map_remove(&map, key);
    }
    map_destroy(&map);
}

static void mark_destroyed(named_t *object) {
    object->references = -1;
}

static bool has_even_name(void *object, void *context) {
    (void)context;
    return ((named_t *)object)->name[0] % 2 == 0;
}

TEST(many_objects_are_merged_in_order_for_every_choice_of_names) {
    enum { NAMES = 5 };
    for (unsigned sets = 0; sets < 1 << 2 * NAMES; sets++) {
        named_t old[NAMES], newer[NAMES];
        void *added[NAMES];
        size_t num_added = 0, at = 0;
        registry_t registry = {0};
        for (int i = 0; i < NAMES; i++) {
            named_init(&old[i], (char[]){(char)('a' + i), '\0'}, mark_destroyed);
            newer[i] = old[i];
            if (sets >> i & 1)
                CHECK_OK(registry_put(&registry, &old[i]));
            if (sets >> (NAMES + i) & 1)
                added[num_added++] = &newer[i];
        }
        CHECK_OK(registry_put_sorted(&registry, added, num_added));
        for (int i = 0; i < NAMES; i++) {
            named_t *wanted = sets >> (NAMES + i) & 1 ? &newer[i] : sets >> i & 1 ? &old[i] : NULL;
            CHECK(!wanted || registry.items[at++] == wanted);
            CHECK_EQ(old[i].references + newer[i].references, 2 + (wanted != NULL));
        }
        CHECK_EQ(registry.count, at);
        registry_remove_if(&registry, has_even_name, NULL);
        CHECK(!registry_find(&registry, "b") && old[1].references + newer[1].references == 2);
        CHECK_EQ(registry_find(&registry, "c") != NULL, (sets >> 2 | sets >> (NAMES + 2)) & 1);
        registry_destroy(&registry);
    }
}

TEST(a_replaced_object_lives_while_it_is_held) {
    named_t old, newer, other;
    registry_t registry = {0};
    named_init(&old, "b", mark_destroyed);
    named_init(&newer, "b", mark_destroyed);
    named_init(&other, "a", mark_destroyed);
    CHECK_OK(registry_put(&registry, &old));
    CHECK_OK(registry_put(&registry, &other));
    CHECK_OK(registry_put(&registry, &newer));
    CHECK(registry.count == 2 && registry.items[0] == &other);
    CHECK(registry_find(&registry, "b") == &newer && old.references == 1);
    named_release(&old);
    CHECK_EQ(old.references, -1);
    CHECK(registry_remove(&registry, "a") && !registry_remove(&registry, "a"));
    registry_destroy(&registry);
}

TEST(names_keep_to_their_alphabet) {
    char longest[NAME_MAX_LENGTH + 2] = "";
    memset(longest, 'x', NAME_MAX_LENGTH + 1);
    const char *bad[] = {"", ".a", "-a", "a/b", "a b", "caf\xC3\xA9", longest};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        CHECK_INVALID(check_name("cache", bad[i]), "cache name");
    CHECK_OK(check_name("cache", longest + 1));
    CHECK_OK(check_name("tensor", "_model.layers-0"));
}

int main(int argc, char **argv) {
    return run_unit_tests(argc, argv);
}
