#include "core/alloc.h"
#include "core/random.h"
#include "tensors/buffers.h"
#include "tensors/region.h"
#include "tensors/tensor.h"
#include "tests/support/check.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

static attnd_device_t *device;
static memory_t *memory;

static void with_memory(void (*body)(void)) {
    int64_t blocks = mem_live_blocks();
    CHECK_OK(attnd_device_open("cpu", NULL, &device));
    CHECK_OK(memory_create(device, 10 * MIB, &memory));
    body();
    memory_destroy(memory);
    attnd_device_close(device);
    CHECK_EQ(mem_live_blocks(), blocks);
}

TEST(a_released_tensor_makes_room_for_the_next_at_once) {
    tensor_type_t type = {ATTND_UINT8, 1, {6 * MIB}};
    tensor_t *first, *second;
    CHECK_OK(tensor_create(memory, "first", &type, &first));
    CHECK_FAILS(tensor_create(memory, "second", &type, &second), ATTND_OUT_OF_MEMORY,
                "tensor second needs 6291456 bytes of device memory, and 4194304 are free");
    named_release(first);
    CHECK_OK(tensor_create(memory, "second", &type, &second));
    named_release(second);
}

TEST(a_spare_is_reused_and_gives_way) {
    block_t block;
    CHECK_OK(memory_borrow(memory, "a", 8 * MIB, &block));
    char *data = block.data;
    memory_return(memory, &block);
    CHECK_EQ(memory_used(memory), 0);
    CHECK_OK(memory_borrow(memory, "b", 7 * MIB, &block));
    CHECK(block.data == data);
    memory_return(memory, &block);

    int64_t blocks = mem_live_blocks();
    CHECK_OK(memory_alloc(memory, "c", 9 * MIB, &block));
    CHECK_EQ(mem_live_blocks(), blocks);
    memory_free(memory, &block);
}

TEST(buffers_never_overlap_and_the_slab_becomes_whole_again) {
    buffers_t *buffers;
    CHECK_OK(buffers_create(device, &buffers));
    struct {
        char *data;
        size_t bytes;
    } held[300] = {0};
    for (int step = 0; step < 20000; step++) {
        int64_t at = random_between(&test_rng, 0, COUNT_OF(held) - 1);
        buffer_return(buffers, held[at].data);
        size_t bytes = (size_t)random_between(&test_rng, 0, 64 << random_between(&test_rng, 0, 17));
        char *data = buffer_take(buffers, bytes);
        held[at].data = NULL;
        CHECK(data && (uintptr_t)data % 256 == 0);
        for (size_t i = 0; i < COUNT_OF(held); i++)
            CHECK(!held[i].data || (uintptr_t)held[i].data + held[i].bytes <= (uintptr_t)data ||
                  (uintptr_t)data + bytes <= (uintptr_t)held[i].data);
        held[at].data = data;
        held[at].bytes = bytes;
    }
    for (size_t i = 0; i < COUNT_OF(held); i++)
        buffer_return(buffers, held[i].data);
    for (int i = 0; i < 32; i++)
        CHECK(buffer_is_pinned(buffers, buffer_take(buffers, 4 * MIB)));
    buffers_destroy(buffers);
}

TEST(a_region_that_shrinks_is_an_error_and_not_a_signal) {
    char key[64], text[6] = "";
    snprintf(key, sizeof key, "/attnd-test-%d", getpid());
    int fd = shm_open(key, O_RDWR | O_CREAT | O_EXCL, 0600);
    CHECK(fd >= 0 && ftruncate(fd, 9000) == 0 && pwrite(fd, "hello", 5, 4101) == 5);
    region_t *region;
    attnd_status_t too_long = region_open_system(memory, "r", key, 100, 8901, &region);
    attnd_status_t opened = region_open_system(memory, "r", key, 100, 8900, &region);
    shm_unlink(key);
    CHECK(too_long == ATTND_INVALID_ARGUMENT && opened == ATTND_OK);

    CHECK_OK(region_read(region, NULL, 4001, text, 5));
    CHECK_STR(text, "hello");
    CHECK_INVALID(region_check(region, SIZE_MAX, 2), "reach past");
    CHECK(ftruncate(fd, 4096) == 0);
    CHECK_INVALID(region_read(region, NULL, 4001, text, 5), "shrunk");
    CHECK_INVALID(region_write(region, 4001, text, 5), "shrunk");
    CHECK_EQ(lseek(fd, 0, SEEK_END), 4096);
    close(fd);
    named_release(region);
}

TEST(a_key_is_one_path_component) {
    const char *keys[] = {"", "/", "..", "/a/b", "//../etc"};
    region_t *region;
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        CHECK_INVALID(region_open_system(memory, "r", keys[i], 0, 1, &region), "one file name");
}

int main(int argc, char **argv) {
    test_around = with_memory;
    return run_unit_tests(argc, argv);
}
