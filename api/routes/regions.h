/* Regions that are registered with `until_exit`. */
#pragma once

#include "api/request/context.h"

/* Unregisters those whose process has ended. Returns the nanoseconds until the next look, or -1. */
int64_t regions_poll(api_t *api);
