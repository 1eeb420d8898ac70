#include "server/listener.h"

#include "core/alloc.h"
#include "core/log.h"
#include "server/connection.h"

#include <libgen.h>
#include <sys/stat.h>
#include <unistd.h>

enum { BACKLOG = 4096, WARNING_INTERVAL_MS = 10000 };

typedef struct {
    socket_t socket;
    loop_t *loop;
    link_t link;
    address_t address;
    bool has_waiter; /* libuv holds a connection, and takes no more until it is accepted */
    uint64_t next_warning_ms;
} listener_t;

static void try_accept(listener_t *listener) {
    listener->has_waiter = !connection_accept(listener->loop, &listener->socket.stream,
                                              address_is_loopback(&listener->address));
}

static void on_connection(uv_stream_t *stream, int error) {
    listener_t *listener = stream->data;
    if (!error) {
        try_accept(listener);
    } else if (uv_now(stream->loop) >= listener->next_warning_ms) {
        listener->next_warning_ms = uv_now(stream->loop) + WARNING_INTERVAL_MS;
        log_warning("cannot accept a connection: %s", uv_strerror(error));
    }
}

/* A daemon that was killed leaves its socket's file behind. */
static void remove_if_abandoned(const address_t *address) {
    struct stat file;
    if (lstat(address->local.sun_path, &file) != 0 || !S_ISSOCK(file.st_mode))
        return;
    int fd = address_connect(address, 1);
    if (fd >= 0)
        close(fd);
    else if (errno == ECONNREFUSED)
        unlink(address->local.sun_path);
}

static bool lacks_folder(address_t address) {
    return access(dirname(address.local.sun_path), F_OK) != 0 && errno == ENOENT;
}

static int bind_socket(listener_t *listener) {
    socket_t *socket = &listener->socket;
    address_t *address = &listener->address;
    if (address_is_unix(address)) {
        remove_if_abandoned(address);
        uv_pipe_init(&listener->loop->uv, &socket->pipe, false);
        int error = uv_pipe_bind(&socket->pipe, address->local.sun_path);
        /* libuv reports a missing folder as Windows would. */
        return error == UV_EACCES && lacks_folder(*address) ? UV_ENOENT : error;
    }
    uv_tcp_init(&listener->loop->uv, &socket->tcp);
    int error = uv_tcp_bind(&socket->tcp, &address->any, 0), bytes = (int)address->bytes;
    return error ? error : uv_tcp_getsockname(&socket->tcp, &address->any, &bytes);
}

attnd_status_t listener_open(loop_t *loop, const address_t *address) {
    listener_t *listener = mem_zalloc(1, sizeof *listener);
    if (!listener)
        return ATTND_OUT_OF_MEMORY;
    listener->loop = loop;
    listener->address = *address;
    list_append(&loop->listeners, &listener->link);
    int error = bind_socket(listener);
    listener->socket.handle.data = listener;
    if (!error)
        error = uv_listen(&listener->socket.stream, BACKLOG, on_connection);
    if (!error)
        return ATTND_OK;
    char name[ADDRESS_TEXT_BYTES];
    address_format(address, name);
    return FAIL(ATTND_IO_ERROR, "cannot listen on %s: %s; choose another address with --listen",
                name, uv_strerror(error));
}

void listeners_announce(loop_t *loop) {
    for (link_t *at = loop->listeners.first; at; at = at->next) {
        char name[ADDRESS_TEXT_BYTES];
        address_format(&CONTAINER_OF(at, listener_t, link)->address, name);
        log_info("listening on %s", name);
    }
}

void listeners_retry(loop_t *loop) {
    for (link_t *at = loop->listeners.first; at; at = at->next)
        if (CONTAINER_OF(at, listener_t, link)->has_waiter)
            try_accept(CONTAINER_OF(at, listener_t, link));
}

static void on_closed(uv_handle_t *handle) {
    mem_free(handle->data);
}

void listeners_close(loop_t *loop) {
    while (loop->listeners.first) {
        listener_t *listener = LIST_ITEM(list_shift(&loop->listeners), listener_t, link);
        uv_close(&listener->socket.handle, on_closed);
    }
}
