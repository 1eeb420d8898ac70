/* An event loop, and what the parts on its thread share.
 *
 * The owner loop has the listeners and the API: the queues, page tables and registries. It also
 * serves the connections, unless there are network loops (network.h). */
#pragma once

#include "api/api.h"
#include "core/list.h"
#include "server/sender.h"

#include <stdatomic.h>
#include <uv.h>

enum {
    READ_BYTES = 64 * KIB, /* of one read into the loop's own buffer */
    TICK_MS = 100,         /* how often timeouts are checked */

};

/* A call on another loop's thread. It is part of the object that it concerns. */
typedef struct message {
    struct message *next;
    void (*deliver)(struct message *message);
} message_t;

/* A socket of either kind. */
typedef union {
    uv_handle_t handle;
    uv_stream_t stream;
    uv_tcp_t tcp;
    uv_pipe_t pipe;
} socket_t;

typedef struct {
    int64_t poll_us;
    int64_t header_timeout_ms, transfer_timeout_ms, idle_timeout_ms;
} loop_config_t;

typedef struct loop {
    uv_loop_t uv;
    const loop_config_t *config;
    api_t *api;
    sender_t *sender;   /* or NULL */
    struct loop *owner; /* the loop itself, unless it is a network loop */
    /* Resumes the runnable connections, and takes in what other threads have finished. Returns the
     * nanoseconds after which it must run again, or -1. */
    int64_t (*poll)(struct loop *loop);

    list_t connections, spare_requests;
    list_t runnable; /* connections with work to do that no socket event will bring */
    uint64_t next_sweep_ms;
    bool is_closed; /* to further connections */

    /* The owner's. */
    list_t listeners, network_loops;
    int64_t max_connections;
    atomic_bool draining;

    /* The owner's record of a network loop. */
    link_t link;
    int64_t num_assigned;

    uv_idle_t poller;
    uv_timer_t alarm;
    uv_async_t waker;

    int events, earlier_events; /* in this iteration, and in the latest one that had any */
    int64_t poll_until_ns;

    char input[READ_BYTES];

    /* What other threads touch, away from the cache lines above. */
    atomic_int polling;
    _Atomic(message_t *) inbox; /* the latest first */
} loop_t;

attnd_status_t loop_init(loop_t *loop, const loop_config_t *config, int64_t (*poll)(loop_t *loop));

/* Closes the handles that are left, and waits for them. */
void loop_close(loop_t *loop);

/* Keeps the loop polling for --poll-us more: waking a sleeper costs as much as a short request. */
void loop_note_activity(loop_t *loop);

/* Whether requests are waiting for the loop, so that it gains by handing work to another thread. */
bool loop_is_busy(const loop_t *loop);

/* From any thread: has the loop poll soon. */
void loop_wake(void *loop);

/* From any thread: has the loop call `deliver`. One thread's messages arrive in their order. */
void loop_post(loop_t *loop, message_t *message, void (*deliver)(message_t *message));

/* Delivers the messages that have come. */
void loop_deliver(loop_t *loop);

/* For transport_t: calls request_work on libuv's pool, and then request_on_worked on this loop. */
attnd_status_t loop_offload(loop_t *loop, request_t *r);
