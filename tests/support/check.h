/* Tests on cmocka that list themselves, have a seed, and can check a status with its message.
 *
 *     TEST(a_fork_shares_pages) {
 *         CHECK_OK(cache_fork(cache, "a", "b"));
 *         CHECK_EQ(free_pages(cache), 3);
 *     }
 *
 *     int main(int argc, char **argv) {
 *         return run_unit_tests(argc, argv);
 *     }
 *
 * Every test program takes --only NAME (a part of a name), --seed N, --small and --list. */
#pragma once

#include "core/status.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

#define TEST(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) {                                    \
        test_add(#name, name);                                                                     \
    }                                                                                              \
    static void name(void)

void test_add(const char *name, void (*body)(void));

/* Runs the tests in the order written, and returns the program's exit status. */
int run_unit_tests(int argc, char **argv);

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
void test_skip(const char *reason);

/* fail_msg never returns; abort() tells the static analyser so. */
#define CHECK_MSG(condition, ...)                                                                  \
    ({                                                                                             \
        if (!(condition)) {                                                                        \
            fail_msg(__VA_ARGS__);                                                                 \
            abort();                                                                               \
        }                                                                                          \
    })
#define CHECK(condition) CHECK_MSG(condition, "%s is false", #condition)
#define CHECK_EQ(got, want) assert_int_equal((int64_t)(got), (int64_t)(want))
#define CHECK_STR(got, want) assert_string_equal(got, want)

/* cmocka's assert_float_equal rounds to float, and accepts a NaN. */
#define CHECK_NEAR(got, want, tolerance)                                                           \
    ({                                                                                             \
        double got_ = (got), want_ = (want), tolerance_ = (tolerance);                             \
        CHECK_MSG(got_ == want_ || __builtin_fabs(got_ - want_) <= tolerance_,                     \
                  "%s is %.9g, not within %g of %.9g", #got, got_, tolerance_, want_);             \
    })

#define CHECK_CONTAINS(text, part)                                                                 \
    ({                                                                                             \
        const char *text_ = (text), *part_ = (part);                                               \
        CHECK_MSG(__builtin_strstr(text_, part_), "\"%s\" lacks \"%s\"", text_, part_);            \
    })

/* The call returns `status`, and attnd_last_error() contains `part`. */
#define CHECK_FAILS(call, status, part)                                                            \
    ({                                                                                             \
        attnd_status_t status_ = (call);                                                           \
        CHECK_MSG(status_ == (status), "%s gave %s; the last error is \"%s\"", #call,              \
                  attnd_status_name(status_), attnd_last_error());                                 \
        CHECK_CONTAINS(attnd_last_error(), part);                                                  \
    })
#define CHECK_INVALID(call, part) CHECK_FAILS(call, ATTND_INVALID_ARGUMENT, part)
#define CHECK_OK(call) CHECK_MSG((call) == ATTND_OK, "%s failed: %s", #call, attnd_last_error())
