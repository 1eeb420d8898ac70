/* One request and its reply, as a route sees them. Everything here runs on the loop thread.
 *
 * A route is a chain of steps. The first runs once the body has arrived, or, where the route's row
 * says BODY_STREAM, once the headers have. A step that fails returns its status, and the client
 * gets that error with the thread's message. A step that succeeds ends by doing one of these:
 *
 *   exchange_reply                 the whole reply
 *   exchange_read, exchange_write  a piece of a streamed body or reply, then the next step
 *   exchange_offload               slow work on another thread, then the next step
 *   exchange_submit and its kin    a job for the scheduler (context.h), then the next step
 *   exchange_suspend               anything else, until exchange_resume
 *
 * The exchange ends when its reply is written or its client is gone, but never while it is
 * suspended or offloaded. Then its deferred calls run and its arena is emptied. Once the client is
 * gone, reads and writes do nothing and their next steps never run, so clean up by deferring. */
#pragma once

#include "api/json/json.h"

typedef struct api api_t;
typedef struct exchange exchange_t;
typedef attnd_status_t (*step_t)(exchange_t *x);

typedef struct {
    const void *data;
    size_t bytes;
} piece_t;

enum { EXCHANGE_MAX_PIECES = 8, BODY_ALIGNMENT = 256 };

#define CONTENT_JSON "application/json"
#define CONTENT_BYTES "application/octet-stream"

struct exchange {
    api_t *api;

    /* The request. */
    const char *name;       /* the path's {name}, decoded and well formed, or NULL */
    int64_t seq_id;         /* the path's {id} */
    int64_t content_length; /* -1 for a chunked body */
    int64_t json_bytes;     /* Inference-Header-Content-Length, or -1 */
    int64_t arrived_ns;     /* when the first step ran */
    /* BODY_JSON: the parsed object, which is empty if the body is. */
    const cJSON *json;
    /* BODY_TENSORS: the body, with its binary part aligned to BODY_ALIGNMENT. The JSON part is
     * within JSON_MAX_BYTES, and json_bytes within body_bytes. */
    char *body;
    size_t body_bytes;

    /* The route's. */
    void *state;
    int op; /* whose statistics count the request: an index into the table of ops, or -1 */
    arena_t arena;
    text_t text;       /* the start of the reply */
    size_t read_bytes; /* what the latest exchange_read delivered */
};

/* ---- The request ---- */

/* A query parameter, decoded, or NULL. The route's row lists those that are accepted. */
const char *exchange_query(const exchange_t *x, const char *key);

/* The same as a number. `value` is left alone if the parameter is absent. */
attnd_status_t exchange_query_int(const exchange_t *x, const char *key, int64_t low, int64_t high,
                                  int64_t *value);
attnd_status_t exchange_query_number(const exchange_t *x, const char *key, double *value);

/* Reads the next `bytes` (at least 1) of a streamed body into `to`. In `next`, x->read_bytes is
 * less only if the body has ended. `next` never runs before this returns. */
attnd_status_t exchange_read(exchange_t *x, void *to, size_t bytes, step_t next);

/* ---- The reply ---- */

/* Replies 200 with x->text, which is JSON. */
attnd_status_t exchange_reply(exchange_t *x);

/* Replies 200 with {}. */
attnd_status_t exchange_reply_empty(exchange_t *x);

/* Replies 200 with x->text, followed by binary tensors, which must stay until the exchange ends. */
attnd_status_t exchange_reply_tensors(exchange_t *x, const piece_t *tensors, size_t count);

/* Replies 200 with x->text, which is of another type. */
attnd_status_t exchange_reply_as(exchange_t *x, const char *content_type);

/* Sends x->text as the start of a reply of `total_bytes` in all; exchange_write sends the rest.
 * `next` runs once the bytes have left, unless they completed the reply, and never before the call
 * returns. A step that fails in mid-reply closes the connection. */
attnd_status_t exchange_begin_reply(exchange_t *x, const char *content_type, size_t total_bytes,
                                    step_t next);
attnd_status_t exchange_write(exchange_t *x, const void *data, size_t bytes, step_t next);

/* ---- Waiting ---- */

/* Keeps the exchange until the matching exchange_resume, which runs `next` even if the client is
 * gone. `on_leave`, if not NULL, is told when the client leaves before that, and may resume.
 * Suspensions may nest, and may overlap a read or a write. */
void exchange_suspend(exchange_t *x, void (*on_leave)(exchange_t *x));
void exchange_resume(exchange_t *x, step_t next);

/* Runs `work` on another thread, where it may use the exchange's fields but none of these calls.
 * Then `next` runs, unless `work` failed or the client is gone. */
attnd_status_t exchange_offload(exchange_t *x, step_t work, step_t next);

/* ---- The order of arrival. A route's first step runs in order, unless it is inference. ---- */

/* Takes a place behind earlier requests and ahead of later ones, for exchange_in_order to use. */
void exchange_join_line(exchange_t *x);

/* Runs `next` once every request that arrived earlier has left the line, and leaves it too. */
attnd_status_t exchange_in_order(exchange_t *x, step_t next);

/* In a step that runs in order: keeps later requests waiting until this one leaves, or fails. */
void exchange_hold_line(exchange_t *x);
void exchange_leave_line(exchange_t *x);

/* ---- Resources ---- */

/* Calls `release(object)` when the exchange ends, latest first. On failure it is called at once. */
attnd_status_t exchange_defer(exchange_t *x, void (*release)(void *object), void *object);

/* Counts memory against --max-inflight until the exchange ends (ATTND_OVERLOADED). */
attnd_status_t exchange_charge(exchange_t *x, size_t bytes);

/* Host memory until the exchange ends, aligned to BODY_ALIGNMENT and counted against
 * --max-inflight. It is pinned if it is small. */
attnd_status_t exchange_buffer(exchange_t *x, size_t bytes, void **memory);
