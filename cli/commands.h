/* The commands that look at a machine or a daemon. Each returns the exit status. */
#pragma once

#include "cli/settings.h"

/* Prints what was built in, and the device that `serve` would take. */
int print_info(const settings_t *settings);

/* Succeeds if the daemon at the first --listen address is ready. */
int check_health(const settings_t *settings);
