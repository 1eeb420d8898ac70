#include "tests/support/kernel_test.h"

#include <glob.h>
#include <stdio.h>
#include <string.h>

enum { EXIT_SKIPPED = 77 };

static fixture_t the_fixture;
fixture_t *const test_fixture = &the_fixture;

bool test_large(void) {
    return device_is_gpu(test_fixture->device) && !test_small;
}

void test_needs_large(void) {
    if (!test_large())
        test_skip("runs on a GPU, without --small");
}

static void with_fixture(void (*body)(void)) {
    (void)fixture_clear(test_fixture); /* what a failed test left */
    test_fixture->rng = mix64(test_rng);
    if (test_small)
        test_fixture->guard_bytes = 0;
    body();
    CHECK_OK(fixture_clear(test_fixture));
}

static bool is_gpu_required(void) {
    const char *value = getenv("ATTND_REQUIRE_GPU");
    return value && *value && strcmp(value, "0") != 0;
}

/* Asks the system and not CUDA, so that a GPU that fails to open does not count as absent. */
static bool has_gpu(void) {
    glob_t found;
    bool has_device_file = glob("/dev/nvidia[0-9]*", 0, NULL, &found) == 0;
    globfree(&found);
    return ATTND_HAVE_CUDA && has_device_file;
}

static int run_family(const char *family, int argc, char **argv) {
    bool is_cpu = strcmp(family, "cpu") == 0;
    const char *kernels = strcmp(family, "portable") == 0 ? "portable" : "auto";
    if (fixture_open(test_fixture, is_cpu ? "cpu" : "cuda", kernels) != ATTND_OK) {
        bool fails = is_cpu || is_gpu_required() || has_gpu();
        printf("%s the %s family: %s\n", fails ? "FAILED to open" : "skipped", family,
               attnd_last_error());
        return fails ? EXIT_FAILURE : EXIT_SKIPPED;
    }
    const attnd_device_t *device = test_fixture->device;
    if (strcmp(attnd_device_family(device), family) != 0) {
        printf("skipped the %s family: %s does not run it\n", family, device->name);
        return EXIT_SKIPPED;
    }
    printf("%s on %s, ", family, device->name);
    test_around = with_fixture;
    return run_unit_tests(argc, argv);
}

int run_kernel_tests(int argc, char **argv) {
    const char *family = argc > 1 ? argv[1] : "";
    if (strcmp(family, "cpu") != 0 && strcmp(family, "sm90") != 0 &&
        strcmp(family, "portable") != 0) {
        fprintf(stderr, "usage: %s cpu|sm90|portable [--small] [--only NAME] [--seed N]\n",
                argv[0]);
        return 2;
    }
    int status = run_family(family, argc - 1, argv + 1);
    fixture_close(test_fixture);
    return status;
}
