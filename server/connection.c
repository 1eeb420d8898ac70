#include "server/connection.h"

#include "api/request/errors.h"
#include "core/alloc.h"
#include "server/http.h"
#include "server/relay.h"

#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdalign.h>
#include <unistd.h>

enum {
    /* After an early reply, a body with this much left is skipped and the connection kept. */
    MAX_SKIPPED_BYTES = MIB,
    /* One read of a body into its place. libuv stops at the first short read, or after 32. */
    DIRECT_READ_BYTES = 512 * KIB,
    /* A Unix socket's buffer does not grow by itself, and a small one makes its ends wait for each
       other. */
    UNIX_SEND_BUFFER_BYTES = 2 * MIB,
    LINGER_MS = 5000,
    SPARE_TIMEOUT_MS = 1000,
    SWEPT_EACH_MS = 10, /* so timeouts cost the same with any number of connections */
};

typedef enum {
    AWAITING_HEAD,
    SERVING,   /* there is a request */
    SKIPPING,  /* the rest of a body whose request has been answered */
    LINGERING, /* closing a socket with unread input would destroy the reply, so drain it first */
    CLOSED,
} phase_t;

typedef struct {
    socket_t socket;
    loop_t *loop;
    link_t link, runnable_link;
    phase_t phase;
    session_t *session;
    request_t *request;
    const request_events_t *events;
    message_t message; /* takes the connection to a network loop, and back to be freed */
    bool via_loopback, is_spare, has_served, is_runnable;
    uint64_t waiting_since_ms;

    http_parser_t parser;
    text_t backlog; /* input that came before it was wanted; reading pauses until it is used up */
    size_t backlog_at;
    size_t asked_bytes; /* the request's read, or 0 */
    bool is_reading, body_ended, hung_up;

    uv_buf_t buffers[1 + REPLY_MAX_BUFS];
    pending_write_t pending;
    uv_write_t write;
    uv_shutdown_t shutdown;
    size_t unsent_bytes; /* when last seen */
    bool is_writing, is_with_sender, is_last_write, owes_written, closes_after_reply;
    bool has_begun_reply, has_sent_first_byte;
    int reply_fd; /* to be sent with the next byte, or -1 */
    char reply_head[HTTP_REPLY_HEAD_BYTES];
} connection_t;

static const transport_t transport;

static void restart_clock(connection_t *c) {
    c->waiting_since_ms = uv_now(&c->loop->uv);
}

static void make_runnable(connection_t *c) {
    if (!c->is_runnable)
        list_append(&c->loop->runnable, &c->runnable_link);
    c->is_runnable = true;
    loop_note_activity(c->loop);
}

/* ---- Closing ---- */

static void detach_request(connection_t *c) {
    request_t *r = c->request;
    c->request = NULL;
    if (r)
        c->events->detach(r);
}

/* On the owner loop. */
static void destroy(message_t *message) {
    connection_t *c = CONTAINER_OF(message, connection_t, message);
    session_release(c->session);
    c->loop->api->connections--;
    c->loop->num_assigned--;
    loop_note_activity(c->loop->owner);
    http_free(&c->parser);
    text_free(&c->backlog);
    mem_free(c);
}

static void on_closed(uv_handle_t *handle) {
    connection_t *c = handle->data;
    loop_t *loop = c->loop;
    detach_request(c);
    if (c->is_runnable)
        list_remove(&loop->runnable, &c->runnable_link);
    list_remove(&loop->connections, &c->link);
    if (loop == loop->owner)
        destroy(&c->message);
    else
        loop_post(loop->owner, &c->message, destroy);
}

static void close_connection(connection_t *c) {
    if (c->is_with_sender)
        uv_read_stop(&c->socket.stream); /* the descriptor stays until the sender is done */
    else if (c->phase != CLOSED)
        uv_close(&c->socket.handle, on_closed);
    c->phase = CLOSED;
}

static void close_gently(connection_t *c) {
    bool input_may_follow = !c->body_ended || c->parser.keeps_alive || c->backlog.length > 0;
    bool must_linger = input_may_follow || c->session->keep_open;
    if (c->hung_up || !must_linger || uv_shutdown(&c->shutdown, &c->socket.stream, NULL)) {
        close_connection(c);
        return;
    }
    c->phase = LINGERING;
    restart_clock(c);
    make_runnable(c);
}

/* ---- Writing ---- */

static void finish_reply(connection_t *c) {
    c->has_served = true;
    restart_clock(c);
    if (c->closes_after_reply || c->hung_up) {
        close_gently(c);
    } else {
        c->phase = c->body_ended ? AWAITING_HEAD : SKIPPING;
        c->parser.to = NULL;
        c->parser.room = SIZE_MAX;
        if (!c->is_reading)
            make_runnable(c);
    }
    detach_request(c);
}

static void finish_write(connection_t *c) {
    c->is_writing = false;
    if (c->is_last_write) {
        finish_reply(c);
    } else {
        c->owes_written = true;
        make_runnable(c);
    }
}

static void on_write(uv_write_t *write, int error) {
    connection_t *c = CONTAINER_OF(write, connection_t, write);
    if (error)
        close_connection(c);
    else if (c->phase != CLOSED)
        finish_write(c);
}

/* Most replies leave in one call; libuv queues what the socket did not take. */
static void send_the_rest(connection_t *c, ssize_t sent) {
    if (sent < 0 && sent != UV_EAGAIN) {
        close_connection(c);
        return;
    }
    uv_buf_t *buffers = c->buffers;
    unsigned count = c->pending.count;
    size_t done = sent < 0 ? 0 : (size_t)sent;
    for (; count > 0 && done >= buffers->len; buffers++, count--)
        done -= buffers->len;
    if (count == 0) {
        finish_write(c);
        return;
    }
    buffers->base += done;
    buffers->len -= done;
    if (uv_write(&c->write, &c->socket.stream, buffers, count, on_write))
        close_connection(c);
    c->unsent_bytes = uv_stream_get_write_queue_size(&c->socket.stream);
}

/* libuv passes only its own handles. If the socket is full, `expire` tries again. */
static void send_with_fd(connection_t *c) {
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {0};
    struct msghdr message = {.msg_iov = (struct iovec *)c->buffers,
                             .msg_iovlen = c->pending.count,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    *rights = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &c->reply_fd, sizeof(int));
    ssize_t sent = sendmsg(c->pending.fd, &message, MSG_NOSIGNAL);
    if (sent < 0 && errno != EPIPE && errno != ECONNRESET)
        return;
    c->reply_fd = -1;
    send_the_rest(c, sent < 0 ? UV_EPIPE : sent);
}

static void send_buffers(connection_t *c, unsigned count) {
    c->is_writing = true;
    restart_clock(c);
    c->pending.count = count;
    if (c->reply_fd >= 0) {
        send_with_fd(c);
        return;
    }
    c->is_with_sender =
        c->loop->sender && loop_is_busy(c->loop) && sender_post(c->loop->sender, &c->pending);
    if (!c->is_with_sender)
        send_the_rest(c, count ? uv_try_write(&c->socket.stream, c->buffers, count) : 0);
}

static void collect_writes(loop_t *loop) {
    for (pending_write_t *pending; loop->sender && (pending = sender_collect(loop->sender));) {
        connection_t *c = CONTAINER_OF(pending, connection_t, pending);
        c->is_with_sender = false;
        if (c->phase == CLOSED)
            uv_close(&c->socket.handle, on_closed);
        else
            send_the_rest(c, pending->result);
    }
}

static int64_t collect_finished(loop_t *loop) {
    collect_writes(loop);
    loop_deliver(loop);
    return loop == loop->owner ? api_poll(loop->api) : -1;
}

static bool can_serve_another(const connection_t *c) {
    const http_parser_t *parser = &c->parser;
    bool can_skip_body = !parser->expects_continue && parser->body_left >= 0 &&
                         parser->body_left <= MAX_SKIPPED_BYTES;
    return parser->keeps_alive && parser->refusal == ATTND_OK && !c->is_spare &&
           !c->loop->owner->draining && (c->body_ended || can_skip_body);
}

static uv_buf_t as_buffer(iobuf_t buf) {
    return (uv_buf_t){.base = (char *)buf.data, .len = buf.bytes};
}

static void write_reply(void *peer, const reply_head_t *head, const iobuf_t *bufs, size_t count,
                        bool last) {
    connection_t *c = peer;
    if (c->phase == CLOSED)
        return;
    uv_buf_t *buffers = c->buffers;
    unsigned used = 0;
    if (head) {
        c->closes_after_reply = !can_serve_another(c);
        c->has_begun_reply = true;
        c->reply_fd = head->has_fd ? head->fd : -1;
        iobuf_t text = http_format_head(&c->parser, head, c->closes_after_reply, c->reply_head);
        size_t sent = c->has_sent_first_byte;
        c->has_sent_first_byte = false;
        buffers[used++] = as_buffer((iobuf_t){c->reply_head + sent, text.bytes - sent});
    }
    for (size_t i = 0; i < count && c->parser.wants_body; i++)
        if (bufs[i].bytes > 0)
            buffers[used++] = as_buffer(bufs[i]);
    loop_note_activity(c->loop);
    c->is_last_write = last;
    if (last)
        c->asked_bytes = 0;
    send_buffers(c, used);
}

static void abort_reply(void *peer) {
    connection_t *c = peer;
    if (c->phase != SERVING || !c->session->keep_open) {
        close_connection(c);
        return;
    }
    c->closes_after_reply = c->is_last_write = true;
    c->asked_bytes = 0;
    if (!c->is_writing)
        finish_reply(c);
}

/* For a few bytes when nothing else is queued. */
static bool send_now(connection_t *c, const char *text) {
    uv_buf_t buffer = as_buffer((iobuf_t){text, strlen(text)});
    return uv_try_write(&c->socket.stream, &buffer, 1) == (int)buffer.len;
}

/* ---- Requests ---- */

static bool open_request(connection_t *c) {
    c->request = relay_open(c->loop, c->session, &transport, c, &c->events);
    c->phase = SERVING;
    c->has_begun_reply = false;
    if (!c->request) {
        send_now(c, reply_without_memory);
        close_gently(c);
    }
    return c->request != NULL;
}

/* Answers with the thread's error message, and closes. */
static void refuse(connection_t *c, attnd_status_t status) {
    c->parser.refusal = status;
    c->asked_bytes = 0;
    c->body_ended = false;
    if (c->phase == SKIPPING)
        close_gently(c);
    else if (c->phase == SERVING || open_request(c))
        c->events->refuse(c->request, status);
}

static void begin_request(connection_t *c, iobuf_t *input) {
    request_head_t *head = &c->parser.head;
    head->via_loopback = c->via_loopback;
    head->over_limit = c->is_spare;
    c->body_ended = head->content_length == 0 && http_parse(&c->parser, input) == PARSED_REQUEST;
    if (open_request(c))
        c->events->start(c->request, head);
}

static void finish_read(connection_t *c) {
    size_t bytes = c->asked_bytes - c->parser.room;
    c->asked_bytes = 0;
    c->events->on_read(c->request, bytes, c->body_ended);
}

/* Acts on `input` while it is wanted, but starts at most one request. */
static void advance(connection_t *c, iobuf_t *input) {
    bool may_begin = true;
    while (c->phase == SKIPPING || (c->phase == SERVING && c->asked_bytes > 0) ||
           (c->phase == AWAITING_HEAD && may_begin && input->bytes > 0)) {
        bool is_over = c->phase == SERVING && c->body_ended;
        switch (is_over ? PARSED_REQUEST : http_parse(&c->parser, input)) {
        case PARSED_INPUT:
            return;
        case PARSED_HEAD:
            may_begin = false;
            begin_request(c, input);
            break;
        case PARSED_FULL:
            finish_read(c);
            break;
        case PARSED_REQUEST:
            c->body_ended = true;
            if (c->phase == SERVING)
                finish_read(c);
            else
                c->phase = AWAITING_HEAD;
            break;
        case PARSED_ERROR:
            refuse(c, c->parser.refusal);
            return;
        }
    }
    if (c->phase == LINGERING)
        input->bytes = 0;
    if (c->phase == AWAITING_HEAD && input->bytes > 0)
        make_runnable(c);
}

static void read_body(void *peer, void *to, size_t bytes) {
    connection_t *c = peer;
    if (c->parser.refusal != ATTND_OK)
        return;
    c->parser.to = to;
    c->parser.room = c->asked_bytes = bytes;
    restart_clock(c);
    if (c->parser.expects_continue && !c->body_ended && c->phase != CLOSED) {
        c->parser.expects_continue = false;
        if (!send_now(c, "HTTP/1.1 100 Continue\r\n\r\n") && !c->session->keep_open)
            close_connection(c);
    }
    if (!c->is_reading || c->body_ended)
        make_runnable(c);
}

/* ---- The socket ---- */

/* Headers and small bodies arrive together in the loop's buffer, in one read. The rest of a body
 * is read straight into its place. */
static void on_alloc(uv_handle_t *handle, size_t suggested, uv_buf_t *buffer) {
    (void)suggested;
    connection_t *c = handle->data;
    int64_t direct = min64(min64((int64_t)c->parser.room, c->parser.body_left), DIRECT_READ_BYTES);
    if (c->asked_bytes > 0 && direct > 0)
        *buffer = as_buffer((iobuf_t){c->parser.to, (size_t)direct});
    else
        *buffer = as_buffer((iobuf_t){c->loop->input, READ_BYTES});
}

/* The end of input looks the same whether the client has left or, like nc, has only closed its
 * sending side and awaits the reply. Every reply starts with the same byte, so that goes ahead: the
 * host of a client that has left answers it with a reset. */
static void close_if_client_left(connection_t *c) {
    struct pollfd socket = {.fd = c->pending.fd, .events = POLLRDHUP};
    if (c->phase != SERVING || c->has_begun_reply || poll(&socket, 1, 0) <= 0)
        return;
    if (!c->has_sent_first_byte && !c->session->is_local) {
        c->has_sent_first_byte = send_now(c, "H");
        poll(&socket, 1, 0);
    }
    if (socket.revents & (POLLHUP | POLLERR))
        close_connection(c);
}

static void on_hangup(connection_t *c) {
    c->hung_up = true;
    if (c->phase != SERVING || !(c->body_ended || c->is_writing || c->parser.refusal != ATTND_OK))
        close_connection(c);
    else
        close_if_client_left(c);
}

static void keep_for_later(connection_t *c, iobuf_t input) {
    text_append(&c->backlog, input.data, input.bytes);
    uv_read_stop(&c->socket.stream);
    c->is_reading = false;
    if (c->backlog.failed && c->phase == SERVING)
        abort_reply(c);
    else if (c->backlog.failed)
        close_gently(c);
}

static void on_read(uv_stream_t *stream, ssize_t bytes, const uv_buf_t *buffer) {
    connection_t *c = stream->data;
    if (bytes == UV_EOF)
        on_hangup(c);
    else if (bytes < 0)
        close_connection(c);
    if (bytes <= 0)
        return;
    if (c->is_with_sender) /* the client has its reply, it seems */
        collect_writes(c->loop);
    bool is_mid_head = c->phase == AWAITING_HEAD && http_in_request(&c->parser);
    if (!is_mid_head && c->phase != LINGERING)
        restart_clock(c);
    iobuf_t input = {buffer->base, (size_t)bytes};
    advance(c, &input);
    if (input.bytes > 0 && c->phase != CLOSED)
        keep_for_later(c, input);
    collect_finished(c->loop);
    loop_note_activity(c->loop);
}

static void resume_reading(connection_t *c) {
    text_free(&c->backlog);
    c->backlog_at = 0;
    if (c->is_reading || c->phase == CLOSED)
        return;
    c->is_reading = true;
    if (uv_read_start(&c->socket.stream, on_alloc, on_read))
        close_connection(c);
}

static void resume(connection_t *c) {
    if (c->owes_written && c->phase == SERVING) {
        c->owes_written = false;
        c->events->on_written(c->request);
    }
    iobuf_t input = {c->backlog.data ? c->backlog.data + c->backlog_at : NULL,
                     c->backlog.length - c->backlog_at};
    advance(c, &input);
    c->backlog_at = c->backlog.length - input.bytes;
    if (input.bytes == 0)
        resume_reading(c);
}

int64_t connections_poll(loop_t *loop) {
    for (size_t due = loop->runnable.count; due > 0; due--) {
        connection_t *c = LIST_ITEM(list_shift(&loop->runnable), connection_t, runnable_link);
        c->is_runnable = false;
        resume(c);
    }
    return collect_finished(loop);
}

static attnd_status_t offload(void *peer, request_t *r) {
    return loop_offload(((connection_t *)peer)->loop, r);
}

static const transport_t transport = {
    .read = read_body, .write = write_reply, .abort = abort_reply, .offload = offload};

/* ---- Timeouts ---- */

/* How long the client may keep the connection waiting; -1 while the client waits for the daemon. */
static int64_t timeout_ms(const connection_t *c) {
    const loop_config_t *config = c->loop->config;
    if (c->phase == CLOSED || c->is_with_sender || c->session->keep_open ||
        (c->phase == SERVING && !c->asked_bytes && !c->is_writing))
        return -1;
    if (c->is_spare)
        return SPARE_TIMEOUT_MS;
    if (c->phase == LINGERING)
        return LINGER_MS;
    if (c->phase != AWAITING_HEAD)
        return config->transfer_timeout_ms;
    bool is_idle = c->has_served && !http_in_request(&c->parser);
    return is_idle ? config->idle_timeout_ms : config->header_timeout_ms;
}

static void expire(connection_t *c) {
    if (c->hung_up || (!c->is_reading && c->body_ended)) /* pipelined input hides its end */
        close_if_client_left(c);
    if (c->reply_fd >= 0 && c->phase == SERVING)
        send_with_fd(c);
    if (c->is_writing && uv_stream_get_write_queue_size(&c->socket.stream) < c->unsent_bytes) {
        c->unsent_bytes = uv_stream_get_write_queue_size(&c->socket.stream);
        restart_clock(c);
    }
    int64_t ms = timeout_ms(c);
    if (ms < 0 || uv_now(&c->loop->uv) < c->waiting_since_ms + (uint64_t)ms)
        return;
    if (c->phase == AWAITING_HEAD && http_in_request(&c->parser))
        refuse(c, FAIL(ATTND_REQUEST_TIMEOUT,
                       "the headers took over %" PRId64 " ms to arrive (--header-timeout)", ms));
    else if (c->phase == SERVING && !c->is_writing)
        refuse(c, FAIL(ATTND_REQUEST_TIMEOUT,
                       "the body stopped arriving for %" PRId64 " ms (--transfer-timeout)", ms));
    else
        close_connection(c);
}

void connections_expire(loop_t *loop) {
    if (uv_now(&loop->uv) < loop->next_sweep_ms)
        return;
    loop->next_sweep_ms = uv_now(&loop->uv) + loop->connections.count / SWEPT_EACH_MS;
    for (link_t *at = loop->connections.first; at; at = at->next)
        expire(CONTAINER_OF(at, connection_t, link));
}

void connections_close(loop_t *loop) {
    loop->is_closed = true;
    for (link_t *at = loop->connections.first; at; at = at->next)
        close_connection(CONTAINER_OF(at, connection_t, link));
}

/* ---- Accepting ---- */

static void init_socket(connection_t *c, loop_t *loop) {
    if (c->session->is_local)
        uv_pipe_init(&loop->uv, &c->socket.pipe, false);
    else
        uv_tcp_init(&loop->uv, &c->socket.tcp);
    c->socket.handle.data = c;
}

static void begin_serving(connection_t *c, bool has_socket) {
    list_append(&c->loop->connections, &c->link);
    restart_clock(c);
    if (!has_socket || c->loop->is_closed)
        close_connection(c);
    resume_reading(c);
}

/* libuv cannot move a handle between loops, so the socket is opened anew from its descriptor. */
static void reopen(message_t *message) {
    connection_t *c = CONTAINER_OF(message, connection_t, message);
    init_socket(c, c->loop);
    int error = c->session->is_local ? uv_pipe_open(&c->socket.pipe, c->pending.fd)
                                     : uv_tcp_open(&c->socket.tcp, c->pending.fd);
    if (error)
        close(c->pending.fd);
    begin_serving(c, !error);
}

static void on_left_owner(uv_handle_t *handle) {
    connection_t *c = handle->data;
    loop_post(c->loop, &c->message, reopen);
}

static loop_t *least_loaded(loop_t *owner) {
    loop_t *least = owner;
    for (link_t *at = owner->network_loops.first; at; at = at->next) {
        loop_t *loop = CONTAINER_OF(at, loop_t, link);
        least = least == owner || loop->num_assigned < least->num_assigned ? loop : least;
    }
    return least;
}

static bool take_socket(connection_t *c, uv_stream_t *listener) {
    struct ucred client;
    if (uv_accept(listener, &c->socket.stream) || uv_fileno(&c->socket.handle, &c->pending.fd))
        return false;
    if (!c->session->is_local)
        return uv_tcp_nodelay(&c->socket.tcp, true) == 0;
    uv_send_buffer_size(&c->socket.handle, &(int){UNIX_SEND_BUFFER_BYTES});
    if (getsockopt(c->pending.fd, SOL_SOCKET, SO_PEERCRED, &client, &(socklen_t){sizeof client}) ==
        0)
        c->session->pid = client.pid;
    return true;
}

bool connection_accept(loop_t *owner, uv_stream_t *listener, bool via_loopback) {
    int64_t others = owner->api->connections;
    if (others >= owner->max_connections + SPARE_CONNECTIONS)
        return false;
    connection_t *c = mem_zalloc(1, sizeof *c);
    if (!c || !(c->session = session_create(listener->type != UV_TCP, 0))) {
        mem_free(c);
        return false;
    }
    c->via_loopback = via_loopback;
    c->is_spare = others >= owner->max_connections;
    c->reply_fd = -1;
    c->pending.buffers = c->buffers;
    http_init(&c->parser);
    init_socket(c, owner);

    bool has_socket = take_socket(c, listener);
    int copy =
        has_socket && owner->network_loops.first ? fcntl(c->pending.fd, F_DUPFD_CLOEXEC, 0) : -1;
    c->loop = copy < 0 ? owner : least_loaded(owner);
    c->loop->num_assigned++;
    owner->api->connections++;
    if (copy < 0) {
        begin_serving(c, has_socket);
    } else {
        c->pending.fd = copy;
        uv_close(&c->socket.handle, on_left_owner);
    }
    return true;
}
