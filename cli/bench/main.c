/* bench_<suite>: `attnd bench <suite>` as a program of its own, which builds one op's kernels. */
#include "cli/bench/bench.h"
#include "cli/bench/suite.h"

int main(int argc, char **argv) {
    argv[0] = (char *)bench_suites[0]->name;
    return suite_main(&bench_command, argc, argv);
}
