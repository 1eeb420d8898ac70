/* What a command is asked to do, from its command line and the environment. */
#pragma once

#include "cli/flags/flag.h"
#include "core/arena.h"

#include <attnd/runtime.h>

enum { MAX_SUITE_FLAGS = 24, EXIT_USAGE = 2 };

/* The commands, as members of a set. */
enum { SERVE = 1, INFO = 2, HEALTH = 4, BENCH = 8, PROFILE = 16 };

typedef struct {
    const char *device, *kernels;

    /* serve */
    words_t listen, weights, allow_host;
    const char *api_key_file, *stack_experts, *state_dir, *spill_dir, *socket_mode, *socket_group;
    int allow_shm, no_auth;
    int workers; /* 0 leaves the choice to the scheduler */
    int max_queue, max_connections, poll_us, loops;
    size_t memory_limit; /* likewise */
    size_t host_limit, sequence_memory, max_body, max_inflight;
    int64_t header_timeout_ms, transfer_timeout_ms, idle_timeout_ms, drain_timeout_ms,
        launch_timeout_ms;
    int log_level, log_format;

    /* bench and profile */
    int all, repeats, cold_only, json;
    size_t profiler_buffer_size;
    const char *output;
    const struct suite *suite;
    const flag_t *suite_flags;
    size_t num_suite_flags;
    const char *suite_values[MAX_SUITE_FLAGS]; /* of each: an unchecked list "a,b,c", or NULL */

    arena_t arena;
} settings_t;

typedef struct {
    const char *name, *summary;
    unsigned id;
    attnd_status_t (*run)(const settings_t *settings);
} command_t;

/* Reads the flags that follow argv[0] into `settings`, which is zero apart from the suite, then
 * runs the command or prints its help. Returns the exit status. */
int command_main(const command_t *command, settings_t *settings, int argc, char **argv);

bool asks_for_help(const char *word);

/* Opens --device with --kernels. An error names the flag. */
attnd_status_t settings_open_device(const settings_t *settings, attnd_device_t **device);
