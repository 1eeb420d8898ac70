/* Checks and named tests.
 *
 *     TEST(a_fork_shares_pages) {
 *         CHECK_OK(cache_fork(cache, "a", "b"));
 *         CHECK_EQ(free_pages(cache), 3);
 *     }
 *
 *     int main(int argc, char **argv) {
 *         return run_tests(argc, argv);
 *     }
 *
 * Tests run in the order written. A failed check, in the test or in a function that it calls on
 * the same thread, prints its place and values and ends that test. Every test program takes
 * --only NAME (a part of a name), --seed N, --small and --list. */
#pragma once

#include "core/status.h"

BEGIN_C

#define TEST(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) {                                    \
        test_add(#name, name);                                                                     \
    }                                                                                              \
    static void name(void)

/* Returns the program's exit status, after the line "N passed, N failed". */
int run_tests(int argc, char **argv);

/* The state of a core/random.h stream. Each test starts it from the printed seed and its own name,
 * so --only repeats what a whole run did. */
extern uint64_t test_rng;

/* Set by --small: keep to sizes that suit a sanitizer. */
extern bool test_small;

/* If set, called in place of each test, to run it between a set-up and a tear-down. */
extern void (*test_around)(void (*body)(void));

/* Says which case the test is on. Printed only if a check then fails. */
void test_case(const char *format, ...) PRINTF_LIKE(1, 2);

/* Ends the test, visibly, as neither passed nor failed. */
__attribute__((noreturn)) void test_skip(const char *reason);

#define CHECK_MSG(condition, ...) ((condition) ? (void)0 : test_fail(HERE, __VA_ARGS__))
#define CHECK(condition) CHECK_MSG(condition, "%s is false", #condition)
#define CHECK_EQ(got, want) test_equal(HERE, #got, (int64_t)(got), (int64_t)(want))
#define CHECK_NEAR(got, want, tolerance) test_near(HERE, #got, got, want, tolerance)
#define CHECK_STR(got, want) test_text(HERE, #got, got, want, true)
#define CHECK_CONTAINS(got, part) test_text(HERE, #got, got, part, false)
#define CHECK_OK(call) test_status(HERE, #call, call, ATTND_OK, "")
/* The call returns `status`, and attnd_last_error() contains `part`. */
#define CHECK_FAILS(call, status, part) test_status(HERE, #call, call, status, part)
#define CHECK_INVALID(call, part) test_status(HERE, #call, call, ATTND_INVALID_ARGUMENT, part)

/* ---- Behind the macros ---- */

#define HERE __FILE__, __LINE__
void test_add(const char *name, void (*body)(void));
__attribute__((noreturn)) void test_fail(const char *file, int line, const char *format, ...)
    PRINTF_LIKE(3, 4);
void test_equal(const char *file, int line, const char *what, int64_t got, int64_t want);
void test_near(const char *file, int line, const char *what, double got, double want,
               double tolerance);
void test_text(const char *file, int line, const char *what, const char *got, const char *want,
               bool whole);
void test_status(const char *file, int line, const char *what, attnd_status_t got,
                 attnd_status_t want, const char *part);

END_C
