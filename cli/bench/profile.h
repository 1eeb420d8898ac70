/* `attnd profile`: records the inside of one launch as a Perfetto trace, and summarises it. */
#pragma once

/* argv[0] is "profile" and argv[1] the kernel's suite. Returns the exit status: 1 for a failure or
 * a wrong result, 2 for a bad command line. */
int profile_main(int argc, char **argv);
