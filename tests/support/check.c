#include "tests/support/check.h"

#include "core/random.h"

#include <assert.h>
#include <inttypes.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_TESTS = 512 };
typedef enum { PASSED, FAILED, SKIPPED, OUTCOMES } outcome_t;

typedef struct {
    const char *name;
    void (*body)(void);
} test_t;

uint64_t test_rng;
bool test_small;
void (*test_around)(void (*body)(void));

static test_t tests[MAX_TESTS];
static int num_tests;
static char current_case[512];
static _Thread_local jmp_buf escape;
static _Thread_local bool can_escape;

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

__attribute__((noreturn)) static void end_test(outcome_t outcome) {
    if (!can_escape) /* another thread, or no test at all */
        abort();
    longjmp(escape, (int)outcome);
}

void test_skip(const char *reason) {
    printf("  %s\n", reason);
    end_test(SKIPPED);
}

void test_fail(const char *file, int line, const char *format, ...) {
    va_list args;
    va_start(args, format);
    printf("  %s:%d: ", file, line);
    vprintf(format, args);
    va_end(args);
    printf(current_case[0] ? "\n  in the case: %s\n" : "%s\n", current_case);
    end_test(FAILED);
}

void test_equal(const char *file, int line, const char *what, int64_t got, int64_t want) {
    if (got != want)
        test_fail(file, line, "%s is %" PRId64 ", not %" PRId64, what, got, want);
}

void test_near(const char *file, int line, const char *what, double got, double want,
               double tolerance) {
    if (got != want && !(fabs(got - want) <= tolerance))
        test_fail(file, line, "%s is %.9g, not within %g of %.9g", what, got, tolerance, want);
}

void test_text(const char *file, int line, const char *what, const char *got, const char *want,
               bool whole) {
    if (!got || (whole ? strcmp(got, want) != 0 : !strstr(got, want)))
        test_fail(file, line, "%s is \"%s\"; it should %s \"%s\"", what, got ? got : "(NULL)",
                  whole ? "be" : "contain", want);
}

void test_status(const char *file, int line, const char *what, attnd_status_t got,
                 attnd_status_t want, const char *part) {
    if (got != want)
        test_fail(file, line, "%s gave %s, not %s: %s", what, attnd_status_name(got),
                  attnd_status_name(want), got == ATTND_OK ? "" : attnd_last_error());
    if (got != ATTND_OK)
        test_text(file, line, "the message", attnd_last_error(), part, false);
}

static outcome_t attempt(const test_t *test) {
    can_escape = true;
    switch (setjmp(escape)) {
    case 0:
        if (test_around)
            test_around(test->body);
        else
            test->body();
        return PASSED;
    case SKIPPED:
        return SKIPPED;
    default:
        return FAILED;
    }
}

static outcome_t run_test(const test_t *test, uint64_t seed) {
    static const char *const words[OUTCOMES] = {"ok  ", "FAIL", "skip"};
    test_rng = seed;
    for (const char *c = test->name; *c; c++)
        test_rng = mix64(test_rng + (uint8_t)*c);
    current_case[0] = '\0';
    int64_t start_ns = now_ns();
    outcome_t outcome = attempt(test);
    can_escape = false;
    printf("%s %s (%.2f s)\n", words[outcome], test->name, (double)(now_ns() - start_ns) / 1e9);
    return outcome;
}

int run_tests(int argc, char **argv) {
    const char *only = "";
    uint64_t seed = 1;
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--small") == 0) {
            test_small = true;
        } else if (strcmp(argv[i], "--only") == 0 && i + 1 < argc) {
            only = argv[++i];
        } else if (strcmp(argv[i], "--seed") == 0 && i + 1 < argc) {
            seed = strtoull(argv[++i], NULL, 0);
        } else if (strcmp(argv[i], "--list") == 0) {
            for (int t = 0; t < num_tests; t++)
                puts(tests[t].name);
            return 0;
        } else {
            fprintf(stderr, "%s is no flag; use --only NAME, --seed N, --small or --list\n",
                    argv[i]);
            return 2;
        }
    }

    printf("seed %" PRIu64 "\n", seed);
    int counts[OUTCOMES] = {0};
    for (int t = 0; t < num_tests; t++)
        if (strstr(tests[t].name, only))
            counts[run_test(&tests[t], seed)]++;
    if (counts[PASSED] + counts[FAILED] + counts[SKIPPED] == 0) {
        fprintf(stderr, "no test's name contains \"%s\"; see --list\n", only);
        return 2;
    }
    printf("%d passed, %d failed", counts[PASSED], counts[FAILED]);
    if (counts[SKIPPED])
        printf(", %d skipped", counts[SKIPPED]);
    printf("\n");
    return counts[FAILED] != 0;
}
