/* GET /v2/trace. */
#pragma once

#include "api/request/context.h"

/* Answers the request whose time is up. Returns the nanoseconds until it will be, or -1. */
int64_t trace_poll(api_t *api);
