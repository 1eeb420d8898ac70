/* One request, from its headers to its reply. One thread has it at a time: its connection's loop
 * while the body is gathered, and then the owner loop, which has the API. With --loops 1 they are
 * the same.
 *
 * A route's handler is a chain of steps. The first runs once the body has arrived, or, for a
 * BODY_STREAM route, once the headers have. Steps run on the owner loop, except that a BODY_TENSORS
 * route starts on the connection's, where it may only decode. A step that fails returns its status,
 * and the client gets that error with the thread's message. A step that succeeds ends by doing one
 * of these:
 *
 *   request_reply                the whole reply
 *   request_read, request_write  a chunk of a streamed body or reply, then the next step
 *   request_offload              slow work on another thread, then the next step
 *   request_submit (jobs.h)      a job for the scheduler, then the next step
 *   request_suspend              anything else, until request_resume
 *
 * The request ends when its reply is written or its client is gone, but never while it is
 * suspended or offloaded. Then its deferred calls run and its arena is emptied. Once the client is
 * gone, reads and writes do nothing and their next steps never run, so clean up by deferring. */
#pragma once

#include "api/request/context.h"
#include "api/request/session.h"
#include "json/json.h"

enum { BODY_ALIGNMENT = 256, LARGE_BODY_BYTES = 8 * MIB };

typedef attnd_status_t (*task_t)(request_t *r, transfer_t *transfer);

/* Appends to r->text, lists the binary tensors that follow it, and returns their number. */
typedef size_t (*encoder_t)(request_t *r, iobuf_t tensors[REPLY_MAX_TENSORS]);

struct request {
    api_t *api;
    session_t *session;

    /* ---- What the client sent ---- */

    const char *name;       /* the path's {name}, decoded and well formed, or NULL */
    int64_t seq_id;         /* the path's {id} */
    int64_t content_length; /* -1 for a chunked body */
    int64_t json_bytes;     /* Inference-Header-Content-Length, or -1 */
    int64_t arrived_ns;     /* when the handler's first step ran */
    const cJSON *json;      /* BODY_JSON: the parsed object, which is empty if the body is */
    /* BODY_TENSORS: the body, with its binary part aligned to BODY_ALIGNMENT. The JSON part is
     * within JSON_MAX_BYTES, and json_bytes within body_bytes. */
    char *body;
    size_t body_bytes;
    size_t read_bytes; /* what the latest request_read delivered */

    /* ---- The handler's ---- */

    void *state;
    void *progress; /* that of the route's on_progress */
    int op;         /* whose statistics count the request: an index into the table of ops, or -1 */
    arena_t arena;
    text_t text; /* the start of the reply */

    /* ---- Private to request/ ---- */

    link_t link; /* in the list of live, or of spare, requests */
    const transport_t *transport;
    void *peer;
    bool is_detached; /* the connection is done with the request */
    bool is_adopted;  /* by the owner loop */
    int holds;        /* steps that are running, and suspensions */
    struct deferred *deferred;
    size_t charged_bytes; /* against --max-inflight */

    const route_t *route;        /* NULL until found */
    const char *method, *target; /* kept only for the debug log */
    const char *query[MAX_QUERY_KEYS];
    char allow_header[ALLOW_HEADER_BYTES];
    char *body_buffer; /* `body` lies a little way into it */
    size_t body_buffer_bytes, body_capacity;
    bool has_arrived; /* with its last byte */
    bool is_in_order; /* it has a place in api->arrival_order */
    link_t order_link;
    list_t *cache_order; /* the list that has `cache_link`, or NULL */
    link_t cache_link;

    step_t after_adoption, after_wait, after_read, after_write, work, after_work, apply, after_job;
    task_t task;
    encoder_t encode;
    void (*on_leave)(request_t *r);
    attnd_status_t work_status;
    char *work_message;

    enum { REPLY_NOT_BEGUN, REPLY_STREAMING, REPLY_ENDED } reply;
    size_t unsent_bytes;
    bool has_failed_job;
    job_t job; /* last, since it is zeroed on its own */
};

/* ======== For the connection ======== */

/* NULL if memory is short. Otherwise follow it with request_start or request_refuse. */
request_t *request_open(api_t *api, session_t *session, const transport_t *transport, void *peer);

/* Checks access, finds the route, and sets the request on its way. */
void request_start(request_t *r, const request_head_t *head);

/* Replies with an error and the thread's message, whatever the handler is doing. For
 * ATTND_TOO_LARGE before request_start, the headers are what is too large. */
void request_refuse(request_t *r, attnd_status_t status);

/* The answers to transport_t's calls. */
void request_on_read(request_t *r, size_t bytes, bool body_ended);
void request_on_written(request_t *r);
void request_work(request_t *r);
void request_on_worked(request_t *r);

/* The connection is done with the request, and no longer touches it or its buffers. Work that has
 * not started is dropped. */
void request_detach(request_t *r);

/* ---- For a connection on another thread than the API's ---- */

/* The caller sets `peer`. After each request_start and request_on_read, it asks whether the request
 * needs the owner. If so, or before any other call, it has the owner's thread adopt the request. */
request_t *request_open_apart(api_t *api, list_t *spares, session_t *session,
                              const transport_t *transport);
bool request_needs_owner(const request_t *r);
void request_adopt(request_t *r);

/* The answers to transport_t's `encode` and `recycle`. */
void request_write_encoded(request_t *r, const transport_t *transport, void *peer);
void request_recycle(request_t *r, list_t *spares);

/* ======== For handlers ======== */

/* One of the query parameters that the route lists, decoded; NULL if it is absent. */
const char *request_query(const request_t *r, const char *key);

/* The same as a number. `value` is left alone if the parameter is absent. */
attnd_status_t request_query_int(const request_t *r, const char *key, int64_t low, int64_t high,
                                 int64_t *value);
attnd_status_t request_query_number(const request_t *r, const char *key, double *value);

/* Reads the next `bytes` (at least 1) of a streamed body into `to`. In `next`, r->read_bytes is
 * less only if the body has ended. `next` never runs before this returns. */
attnd_status_t request_read(request_t *r, void *to, size_t bytes, step_t next);

/* Runs `next` on the owner loop. request_in_order does so too. */
attnd_status_t request_on_owner(request_t *r, step_t next);

/* ---- The arrival order ----
 *
 * Most requests look their names up and join their sequences' queues as soon as they arrive. One
 * that needs another thread first keeps its place meanwhile: among all requests until it has looked
 * its names up, and from then on only among those on its cache. A handler's first step runs in
 * order, unless the route is BODY_TENSORS. A request that fails gives its places up. */

/* Takes a place behind earlier requests and ahead of later ones, for request_in_order to use. */
void request_join_order(request_t *r);

/* Runs `next` once no earlier request has a place, and gives up this one's. */
attnd_status_t request_in_order(request_t *r, step_t next);

/* The same two among the requests on one cache, which the request holds. */
void request_join_cache_order(request_t *r, cache_t *cache);
attnd_status_t request_in_cache_order(request_t *r, cache_t *cache, step_t next);

/* ---- Waiting ---- */

/* Keeps the request until the matching request_resume, which runs `next` even if the client is
 * gone. `on_leave`, if not NULL, is told when the client leaves before that, and may resume.
 * Suspensions may nest, and may overlap a read or a write. */
void request_suspend(request_t *r, void (*on_leave)(request_t *r));
void request_resume(request_t *r, step_t next);

/* Runs `work` on another thread, where it may use the request's fields but none of these calls.
 * Then `next` runs, unless `work` failed or the client is gone. */
attnd_status_t request_offload(request_t *r, step_t work, step_t next);

/* ---- Resources, which last until the request ends ---- */

/* Calls `release(object)` at the end, latest first. On failure it is called at once. */
attnd_status_t request_defer(request_t *r, void (*release)(void *object), void *object);

/* Counts memory against --max-inflight (ATTND_OVERLOADED). */
attnd_status_t request_charge(request_t *r, size_t bytes);

/* Host memory, aligned to BODY_ALIGNMENT and charged. It is pinned if it is small. */
attnd_status_t request_buffer(request_t *r, size_t bytes, void **memory);

/* ---- The reply, whose status is 200 ---- */

attnd_status_t request_reply(request_t *r);       /* r->text, which is JSON */
attnd_status_t request_reply_empty(request_t *r); /* {} */
attnd_status_t request_reply_as(request_t *r, const char *content_type);

/* r->text, and a file descriptor, which must stay open until the request ends. For a route that
 * `needs_unix`. */
attnd_status_t request_reply_with_fd(request_t *r, int fd);

/* JSON of up to `json_bytes` and then binary tensors, which `encode` gives on the connection's
 * loop. The tensors must stay until the request ends. */
attnd_status_t request_reply_encoded(request_t *r, size_t json_bytes, encoder_t encode);

/* Sends r->text as the start of a reply of `total_bytes` in all; request_write sends the rest.
 * `next` runs once the bytes have left, unless they completed the reply, and never before the call
 * returns. A step that fails in mid-reply closes the connection. */
attnd_status_t request_begin_reply(request_t *r, const char *content_type, size_t total_bytes,
                                   step_t next);
/* The same where r->text is the JSON that precedes binary tensors. */
attnd_status_t request_begin_tensor_reply(request_t *r, size_t tensor_bytes, step_t next);
attnd_status_t request_write(request_t *r, const void *data, size_t bytes, step_t next);

/* ======== For api.c ======== */

/* Continues the requests that have come to the front of the arrival order. False if none has. */
bool requests_advance(api_t *api);

void requests_free(list_t *spares);
