/* bench_<suite>: `attnd bench <suite>` as a program of its own, which builds one op's kernels. */
#include "cli/bench/bench.h"
#include "cli/bench/suite.h"

int main(int argc, char **argv) {
    return bench_suite_main(bench_suites[0]->name, argc - 1, argv + 1);
}
