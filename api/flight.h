/* A request in flight: its exchange, and the side of it that routes do not see. */
#pragma once

#include "api/context.h"

enum { MAX_QUERY_KEYS = 6 };

typedef struct deferred {
    void (*release)(void *object);
    void *object;
    struct deferred *earlier;
} deferred_t;

typedef struct {
    exchange_t x;
    link_t link; /* in the API's list of live, or of spare, exchanges */
    const transport_t *transport;
    void *peer; /* NULL once the connection is done with it */
    int holds;  /* steps that are running, and suspensions */
    deferred_t *deferred;
    size_t charged_bytes; /* against --max-inflight */

    const struct route *route;   /* NULL until found */
    const char *method, *target; /* kept only for the debug log */
    const char *query[MAX_QUERY_KEYS];
    char *body_buffer; /* x.body lies a little way into it */
    size_t body_capacity;
    bool has_arrived; /* with its last byte */
    bool is_in_line;
    link_t line_link;

    enum { REPLY_NOT_BEGUN, REPLY_STREAMING, REPLY_ENDED } reply;
    size_t unsent_bytes;
    bool has_failed_job;
    char allow_header[48];

    step_t after_wait, after_read, after_write, work, after_work, apply, after_job;
    chore_t chore;
    void (*on_leave)(exchange_t *x);
    attnd_status_t work_status;
    char *work_message;

    job_t job; /* last, since it is zeroed on its own */
} flight_t;

static inline flight_t *flight_of(const exchange_t *x) {
    return CONTAINER_OF(x, flight_t, x);
}

/* Runs a step, and replies with its error. The exchange may have ended by the time this returns. */
void flight_run(exchange_t *x, step_t step);

/* Whether the client may still get a reply. */
bool flight_is_open(const flight_t *flight);

/* Refuses as exchange_charge would, and takes nothing. */
attnd_status_t flight_check_room(const flight_t *flight, size_t bytes);

/* "404 Not Found" */
const char *status_line(attnd_status_t status);

/* Sends the error, with the thread's message (reply.c). */
void flight_fail(flight_t *flight, attnd_status_t status);

/* The first step of a request whose route is known: gathers the body if the route wants that, and
 * runs the route (body.c). */
attnd_status_t flight_receive(exchange_t *x);

/* Continues the requests whose wait in the line is over, and returns whether there were any. */
bool line_advance(api_t *api);

void exchanges_free_spares(api_t *api);
