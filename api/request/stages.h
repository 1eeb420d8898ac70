/* What the stages of a request need of each other. Routes use request.h. In order:
 *
 *   open      request.c   the connection has read the headers
 *   route     request.c   access is checked, and the URL selects a route
 *   receive   receive.c   the body is gathered, unless the route streams it
 *   order     order.c     it moves to the owner loop, and waits for those that arrived earlier
 *   handle    steps.c     the route's steps run, with waits between them
 *   reply     reply.c     a result or an error is sent
 *   end       steps.c     all that the request holds is released */
#pragma once

#include "api/request/request.h"

/* Whether the client may still get a reply. */
static inline bool request_is_open(const request_t *r) {
    return !r->is_detached && r->reply != REPLY_ENDED;
}

attnd_status_t request_receive(request_t *r);

void request_leave_order(request_t *r);
void request_leave_cache_order(request_t *r);

/* Runs a step, and replies with its error. The request may have ended by the time this returns. */
void request_run_step(request_t *r, step_t step);

/* Whether --max-inflight has room for `bytes` beside the `held_bytes` that are taken. */
attnd_status_t request_check_room(const request_t *r, size_t bytes, size_t held_bytes);

void request_reply_with_error(request_t *r, attnd_status_t status);
