/* `attnd bench`: checks a kernel against its reference, then times it. */
#pragma once

/* argv[0] is "bench" and argv[1] the suite. Returns the exit status: 1 if a case failed or gave a
 * wrong result, 2 for a bad command line. */
int bench_main(int argc, char **argv);

/* The same, given the suite and only the arguments that follow its name. */
int bench_suite_main(const char *name, int argc, char **argv);
