/* Where the server meets the API: a connection opens an exchange for each request, and moves the
 * bytes that the exchange asks for. Everything here runs on the loop thread. */
#pragma once

#include "api/exchange.h"

/* The strings are NULL where a header is absent, and last only while exchange_start runs. */
typedef struct {
    const char *method, *target;
    const char *host, *origin, *authorization;
    int64_t content_length; /* -1 for a chunked body */
    int64_t json_bytes;     /* Inference-Header-Content-Length, or -1 */
    bool via_loopback;      /* it came to a TCP listener that only this machine can reach */
    bool over_limit;        /* its connection is one more than --max-connections allows */
} request_head_t;

typedef struct {
    const char *status; /* "200 OK" */
    const char *content_type;
    size_t content_length;
    int64_t json_bytes;  /* or -1 */
    const char *headers; /* further lines, each with its line end, or NULL */
} reply_head_t;

enum { REPLY_MAX_PIECES = 1 + EXCHANGE_MAX_PIECES };

/* What a connection does for its exchange. The answers never come before these calls return,
 * except that a last write may end in exchange_detach at once. */
typedef struct {
    /* Fills `to` with the body's next bytes, then calls exchange_on_read. */
    void (*read)(void *peer, void *to, size_t bytes);
    /* Sends `head`, if not NULL, and the pieces; then calls exchange_on_written, or after the
     * last write exchange_detach. A last write abandons any read. */
    void (*write)(void *peer, const reply_head_t *head, const piece_t *pieces, size_t count,
                  bool last);
    /* Closes the connection, then calls exchange_detach. */
    void (*abort)(void *peer);
    /* Calls exchange_work on another thread, then exchange_on_worked. `peer` is still attached. */
    attnd_status_t (*offload)(void *peer, exchange_t *x);
} transport_t;

/* NULL if memory is short: send this instead, and close. Otherwise follow it with exchange_start or
 * exchange_refuse. */
extern const char reply_without_memory[];
exchange_t *exchange_open(api_t *api, const transport_t *transport, void *peer);

/* Checks access, finds the route and runs it. */
void exchange_start(exchange_t *x, const request_head_t *head);

/* Replies with an error and the thread's message, whatever the route is doing. For
 * ATTND_TOO_LARGE before exchange_start, the headers are what is too large. */
void exchange_refuse(exchange_t *x, attnd_status_t status);

void exchange_on_read(exchange_t *x, size_t bytes, bool body_ended);
void exchange_on_written(exchange_t *x);
void exchange_work(exchange_t *x);
void exchange_on_worked(exchange_t *x);

/* The connection is done with the exchange, and no longer touches it or its buffers. Work that has
 * not started is dropped. */
void exchange_detach(exchange_t *x);
