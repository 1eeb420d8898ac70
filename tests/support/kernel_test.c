#include "tests/support/kernel_test.h"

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

static attnd_status_t open_family(const char *family) {
    TRY(fixture_open(test_fixture, strcmp(family, "cpu") == 0 ? "cpu" : "cuda",
                     strcmp(family, "portable") == 0 ? "portable" : "auto"));
    if (strcmp(attnd_device_family(test_fixture->device), family) != 0)
        return FAIL(ATTND_DEVICE_ERROR, "%s does not run it in this build",
                    test_fixture->device->name);
    return ATTND_OK;
}

int run_kernel_tests(int argc, char **argv) {
    const char *family = argc > 1 ? argv[1] : "";
    if (strcmp(family, "cpu") != 0 && strcmp(family, "sm90") != 0 &&
        strcmp(family, "portable") != 0) {
        fprintf(stderr, "usage: %s cpu|sm90|portable [--small] [--only NAME] [--seed N]\n",
                argv[0]);
        return 2;
    }
    int status = EXIT_SKIPPED;
    if (open_family(family) == ATTND_OK) {
        printf("%s on %s, ", family, test_fixture->device->name);
        test_around = with_fixture;
        status = run_tests(argc - 1, argv + 1);
    } else {
        printf("skipped the %s family: %s\n", family, attnd_last_error());
    }
    fixture_close(test_fixture);
    return status;
}
