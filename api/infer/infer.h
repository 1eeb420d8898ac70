/* The inference route. */
#pragma once

#include "api/request/request.h"

attnd_status_t route_infer(request_t *r);
