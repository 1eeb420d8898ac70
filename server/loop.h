/* What the loop thread's parts share: the listeners, the connections and the policy of polling. */
#pragma once

#include "api/api.h"
#include "core/list.h"
#include "server/sender.h"

#include <stdatomic.h>
#include <uv.h>

/* One read. libuv makes at most 32 in a row, which bounds how long one connection holds the loop.
 */
enum { READ_BYTES = 64 * KIB };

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
    sender_t *sender;
    bool draining;
    /* Resumes the runnable connections, and takes in what other threads have finished. Returns the
     * nanoseconds after which it must run again, or -1. */
    int64_t (*poll)(struct loop *loop);

    list_t listeners, connections;
    list_t runnable; /* connections with work to do that no socket event will bring */
    int64_t max_connections;
    uint64_t next_sweep_ms;

    uv_idle_t poller;
    uv_timer_t alarm;
    uv_async_t waker;
    atomic_int polling;
    int events, earlier_events; /* in this iteration, and in the latest one that had any */
    int64_t poll_until_ns;

    char input[READ_BYTES];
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
