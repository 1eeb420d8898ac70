#include "tests/support/check.h"

#include "core/random.h"

#include <assert.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { MAX_TESTS = 512, EXIT_USAGE = 2 };

typedef struct {
    const char *name;
    void (*body)(void);
} test_t;

uint64_t test_rng;
bool test_small;
void (*test_around)(void (*body)(void));

static test_t tests[MAX_TESTS];
static int num_tests;
static uint64_t seed = 1;
static char current_case[512];

void test_add(const char *name, void (*body)(void)) {
    assert(num_tests < MAX_TESTS);
    tests[num_tests++] = (test_t){name, body};
}

void test_case(const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(current_case, sizeof current_case, format, args);
    va_end(args);
}

void test_skip(const char *reason) {
    current_case[0] = '\0';
    print_message("%s\n", reason);
    skip();
}

static void run_one(void **state) {
    const test_t *test = *state;
    test_rng = seed;
    for (const char *c = test->name; *c; c++)
        test_rng = mix64(test_rng + (uint8_t)*c);
    if (test_around)
        test_around(test->body);
    else
        test->body();
    current_case[0] = '\0';
}

static int name_failed_case(void **state) {
    (void)state;
    if (current_case[0])
        print_error("in the case: %s\n", current_case);
    current_case[0] = '\0';
    return 0;
}

int run_unit_tests(int argc, char **argv) {
    static const struct option options[] = {{"only", required_argument, NULL, 'o'},
                                            {"seed", required_argument, NULL, 's'},
                                            {"small", no_argument, NULL, 'm'},
                                            {"list", no_argument, NULL, 'l'},
                                            {0}};
    const char *only = "";
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        if (option == '?')
            return EXIT_USAGE;
        only = option == 'o' ? optarg : only;
        seed = option == 's' ? strtoull(optarg, NULL, 0) : seed;
        test_small |= option == 'm';
        if (option == 'l') {
            for (int t = 0; t < num_tests; t++)
                puts(tests[t].name);
            return EXIT_SUCCESS;
        }
    }

    static struct CMUnitTest chosen[MAX_TESTS];
    size_t count = 0;
    for (test_t *test = tests; test < tests + num_tests; test++)
        if (strstr(test->name, only))
            chosen[count++] =
                (struct CMUnitTest){test->name, run_one, NULL, name_failed_case, test};
    if (count == 0 || optind < argc) {
        fputs("the arguments select no test; use --only with a name from --list\n", stderr);
        return EXIT_USAGE;
    }
    print_message("seed %" PRIu64 "\n", seed);
    /* cmocka_run_group_tests, for an array whose length is known only now. */
    return _cmocka_run_group_tests(argv[0], chosen, count, NULL, NULL) != 0;
}
