/* Kernel tests: check.h's tests, run on the kernel family that the first argument names.
 *
 *     test_mla sm90 [--small] [--only NAME] [--seed N]
 *
 * The program exits with 77, saying why, where this machine or build lacks the family. It fails
 * instead if there is a GPU that does not open, or if there is none and ATTND_REQUIRE_GPU is 1. */
#pragma once

#include "core/random.h"
#include "kernels/reference/compare.h"
#include "kernels/reference/pages.h"
#include "tests/support/check.h"

/* Cleared after each test. A test of many cases ends each with
 * CHECK_OK(fixture_clear(test_fixture)). Buffers have guards, except with --small, where they would
 * hide stray accesses from a sanitizer.
 */
extern fixture_t *const test_fixture;

int run_kernel_tests(int argc, char **argv);

/* Whether large cases are affordable: on a GPU, without --small. */
bool test_large(void);

/* Skips the test unless test_large(). */
void test_needs_large(void);

/* From `low` to `high`, both included. */
static inline int32_t test_between(int32_t low, int32_t high) {
    return (int32_t)random_between(&test_rng, low, high);
}

/* One of the integers given: `TEST_ONE_OF(32, 64, 128)`. */
#define TEST_ONE_OF(...)                                                                           \
    ((int32_t[]){__VA_ARGS__}[test_between(0, (int32_t)COUNT_OF(((int32_t[]){__VA_ARGS__})) - 1)])
