/* The daemon behind its sockets: the routes, and all that they work on. Loop thread only. */
#pragma once

#include "api/request/request.h"

/* Starts the workers, loads the weights and restores any saved state. What `config` points to must
 * outlive the API. */
attnd_status_t api_create(const api_config_t *config, api_t **api);

/* Only once api_is_idle. Accepts NULL. */
void api_destroy(api_t *api);

/* Continues the requests whose work is done; cheap when there are none. Returns the nanoseconds
 * after which it must be called again, or -1. */
int64_t api_poll(api_t *api);

/* ---- Stopping ---- */

/* Turns readiness off, and refuses the requests that arrive from now on. */
void api_drain(api_t *api);

/* Whether every request that arrived whole has been answered. */
bool api_is_drained(const api_t *api);

/* Whether every request has ended. */
bool api_is_idle(const api_t *api);

/* Saves the caches, if there is a state directory. Only once api_is_idle. */
attnd_status_t api_save(api_t *api);

/* NULL, or why the device is lost for good. By then api_poll has answered every request, but a
 * worker may hang, so the process must end without api_destroy. */
const char *api_fault(const api_t *api);
