/* `attnd serve`: from the first listener to the last saved cache. */
#pragma once

#include "cli/settings.h"

enum { EXIT_USAGE = 2 };

/* Returns the exit status. */
int serve(const settings_t *settings);
