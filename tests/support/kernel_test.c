#include "tests/support/kernel_test.h"

#include <stdio.h>
#include <string.h>

enum { EXIT_SKIPPED = 77 };

static rig_t the_rig;
rig_t *const test_rig = &the_rig;

bool test_large(void) {
    return device_is_gpu(test_rig->device) && !test_small;
}

void test_needs_large(void) {
    if (!test_large())
        test_skip("runs on a GPU, without --small");
}

static void with_rig(void (*body)(void)) {
    (void)rig_clear(test_rig); /* what a failed test left */
    test_rig->rng = mix64(test_rng);
    if (test_small)
        test_rig->guard_bytes = 0;
    body();
    CHECK_OK(rig_clear(test_rig));
}

static attnd_status_t open_family(const char *family) {
    TRY(rig_open(test_rig, strcmp(family, "cpu") == 0 ? "cpu" : "cuda",
                 strcmp(family, "portable") == 0 ? "portable" : "auto"));
    if (strcmp(attnd_device_family(test_rig->device), family) != 0)
        return FAIL(ATTND_DEVICE_ERROR, "%s does not run it in this build", test_rig->device->name);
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
        printf("%s on %s, ", family, test_rig->device->name);
        test_around = with_rig;
        status = run_tests(argc - 1, argv + 1);
    } else {
        printf("skipped the %s family: %s\n", family, attnd_last_error());
    }
    rig_close(test_rig);
    return status;
}
