/* The commands that run a suite's kernel: `attnd bench` and `attnd profile`. */
#pragma once

#include "cli/flags/settings.h"

extern const command_t bench_command, profile_command;

/* Runs one of them on the suite that argv[0] names. Returns the exit status: 1 if a case failed or
 * gave a wrong result, 2 for a bad command line. */
int suite_main(const command_t *command, int argc, char **argv);
