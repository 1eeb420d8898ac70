/* Client connections: each reads requests one at a time, and carries the bytes of its request. */
#pragma once

#include "server/loop.h"

/* Beyond --max-connections this many more are let in for one short request, so that they get a
 * 503 rather than silence, and health checks still pass. */
enum { SPARE_CONNECTIONS = 16 };

/* Takes the connection that waits on `listener`, for the loop that has the fewest. False if there
 * is no room for it yet. */
bool connection_accept(loop_t *owner, uv_stream_t *listener, bool via_loopback);

/* The loop's `poll`. */
int64_t connections_poll(loop_t *loop);

/* Enforces the timeouts. */
void connections_expire(loop_t *loop);

void connections_close(loop_t *loop);
