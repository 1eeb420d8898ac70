/* Joins a connection on a network loop to its request, once that has moved to the owner loop.
 *
 * A request starts on its connection's loop, and calls pass straight through. When it needs the
 * owner it is handed over for good, and from then on each call in either direction is a message. */
#pragma once

#include "server/loop.h"

/* What a connection tells its request. See request.h. */
typedef struct {
    void (*start)(request_t *r, const request_head_t *head);
    void (*refuse)(request_t *r, attnd_status_t status);
    void (*on_read)(request_t *r, size_t bytes, bool body_ended);
    void (*on_written)(request_t *r);
    void (*detach)(request_t *r);
} request_events_t;

/* As request_open, on any loop. The connection must then use `*events` alone. */
request_t *relay_open(loop_t *loop, session_t *session, const transport_t *transport, void *peer,
                      const request_events_t **events);
