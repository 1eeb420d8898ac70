/* The build defines BENCH_SUITES as X(name) for each suite that the program links. */
#include "cli/bench/suite.h"

#define X(name) extern const suite_t name##_suite;
BENCH_SUITES
#undef X

#define X(name) &name##_suite,
const suite_t *const bench_suites[] = {BENCH_SUITES NULL};
