/* The flags of `attnd serve`, from the environment and the command line. */
#pragma once

#include "core/arena.h"
#include "server/loop.h"

#include <attnd/runtime.h>
#include <stdio.h>

enum { MAX_REPEATS = 64 };

typedef struct {
    const char *items[MAX_REPEATS];
    size_t count;
} words_t;

typedef struct {
    words_t listen, weights, allow_host;
    const char *device, *kernels, *api_key_file, *stack_experts, *state_dir;
    bool allow_shm, no_auth;
    int64_t workers; /* 0 leaves the choice to the scheduler */
    int64_t max_queue, max_connections;
    size_t memory_limit; /* likewise */
    size_t max_body, max_inflight;
    int64_t drain_timeout_ms, launch_timeout_ms;
    loop_config_t loop;
    int log_level, log_format;
    arena_t arena;
} settings_t;

/* Applies the defaults, then the environment, then `argv`. `accepted` lists the only flags to
 * consider and ends with NULL; NULL accepts them all. Call settings_free even after a failure. */
attnd_status_t settings_parse(settings_t *settings, const char *const *accepted, int argc,
                              char **argv);
void settings_free(settings_t *settings);

/* Opens --device with --kernels. An error names the flag. */
attnd_status_t settings_open_device(const settings_t *settings, attnd_device_t **device);

void settings_print_help(const char *const *accepted, FILE *out);
