/* The device layer's own kernels. */
#include "core/alloc.h"
#include "core/dtype.h"
#include "tests/support/kernel_test.h"

#include <string.h>

enum { NUM_SPANS = 300, ROOM = 40000, BYTES = NUM_SPANS * ROOM };

TEST(spans_copy_exactly_at_any_alignment) {
    const attnd_device_t *device = test_fixture->device;
    char *pinned, *local, *want = mem_zalloc(1, BYTES), *got = mem_alloc(BYTES);
    span_t *spans;
    CHECK(want && got);
    CHECK_OK(device_alloc_pinned(device, BYTES, (void **)&pinned));
    CHECK_OK(device_alloc_pinned(device, NUM_SPANS * sizeof *spans, (void **)&spans));
    CHECK_OK(attnd_malloc(device, BYTES, (void **)&local));
    CHECK_OK(device_memset(device, local, 0, BYTES, NULL));
    for (int i = 0; i < BYTES; i++)
        pinned[i] = (char)random_next(&test_rng);

    for (int i = 0; i < NUM_SPANS; i++) {
        int to = i * ROOM + i / 16 % 16, from = i * ROOM + i % 16;
        size_t bytes = (size_t)test_between(0, TEST_ONE_OF(80, ROOM - 16));
        spans[i] = (span_t){local + to, pinned + from, bytes};
        memcpy(want + to, pinned + from, bytes);
    }
    CHECK_OK(device_copy_spans(device, spans, 20, ROOM, NULL));
    CHECK_OK(device_copy_spans(device, spans + 20, NUM_SPANS - 20, ROOM, NULL));
    CHECK_OK(attnd_copy(device, got, local, BYTES, NULL));
    CHECK_OK(attnd_synchronize(device, NULL));
    CHECK(memcmp(got, want, BYTES) == 0);

    attnd_free(device, local);
    device_free_pinned(device, spans);
    device_free_pinned(device, pinned);
    mem_free(got);
    mem_free(want);
}

TEST(the_host_can_recompute_a_random_fill) {
    enum { COUNT = 200001 };
    static const attnd_dtype_t dtypes[] = {ATTND_FP16, ATTND_BF16, ATTND_FP32, ATTND_FP8_E4M3};
    static char got[4 * COUNT], want[4 * COUNT];
    const attnd_device_t *device = test_fixture->device;
    void *local;
    CHECK_OK(attnd_malloc(device, sizeof got, &local));
    for (size_t t = 0; t < COUNT_OF(dtypes); t++) {
        size_t bytes = COUNT * dtype_size(dtypes[t]);
        CHECK_OK(device_fill_normal(device, local, dtypes[t], COUNT, 7, 0.3f, NULL));
        CHECK_OK(attnd_copy(device, got, local, bytes, NULL));
        CHECK_OK(attnd_synchronize(device, NULL));
        for (int i = 0; i < COUNT; i++)
            dtype_store(dtypes[t], want, i, 0.3f * random_normal_at(7, i));
        CHECK(memcmp(got, want, bytes) == 0);
    }
    attnd_free(device, local);
}

int main(int argc, char **argv) {
    return run_kernel_tests(argc, argv);
}
