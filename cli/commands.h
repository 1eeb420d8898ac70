/* The commands that run a daemon, or look at one or at its machine. */
#pragma once

#include "cli/flags/settings.h"

/* Runs the daemon until it is stopped. Writes its own error to the log. */
attnd_status_t serve(const settings_t *settings);

/* Prints what was built in, and the device that `serve` would take. */
attnd_status_t print_info(const settings_t *settings);

/* Succeeds if the daemon at the first --listen address is ready. */
attnd_status_t check_health(const settings_t *settings);
