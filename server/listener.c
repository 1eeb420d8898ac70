#include "server/listener.h"

#include "core/alloc.h"
#include "core/log.h"
#include "server/connection.h"

#include <grp.h>
#include <libgen.h>
#include <stdlib.h>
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

attnd_status_t socket_access_parse(const char *mode, const char *group, socket_access_t *access) {
    *access = (socket_access_t){.mode = group ? 0660 : -1, .group = -1};
    if (mode && ((access->mode = strtoll(mode, NULL, 8)) > 0777 || !(access->mode & 0222) ||
                 mode[strspn(mode, "01234567")]))
        return INVALID(
            "--socket-mode is \"%s\"; use an octal mode that lets someone write, such as 660",
            mode);
    const struct group *named = group ? getgrnam(group) : NULL;
    if (named)
        access->group = named->gr_gid;
    else if (group && (!parse_count(group, &access->group) || access->group >= UINT32_MAX))
        return INVALID("--socket-group is \"%s\"; use the name or number of a group", group);
    return ATTND_OK;
}

/* Before the socket listens, so that nobody else can connect meanwhile. */
static attnd_status_t grant_access(const char *path, socket_access_t access) {
    if (access.group >= 0 && lchown(path, (uid_t)-1, (gid_t)access.group) != 0)
        return FAIL(ATTND_IO_ERROR,
                    "cannot give %s to --socket-group: %s; the daemon's user must be in that group",
                    path, strerror(errno));
    if (access.mode >= 0 && chmod(path, (mode_t)access.mode) != 0)
        return FAIL(ATTND_IO_ERROR, "cannot give %s --socket-mode: %s", path, strerror(errno));
    return ATTND_OK;
}

attnd_status_t listener_open(loop_t *loop, const address_t *address, socket_access_t access) {
    listener_t *listener = mem_zalloc(1, sizeof *listener);
    if (!listener)
        return ATTND_OUT_OF_MEMORY;
    listener->loop = loop;
    listener->address = *address;
    list_append(&loop->listeners, &listener->link);
    int error = bind_socket(listener);
    listener->socket.handle.data = listener;
    if (!error && address_is_unix(address))
        TRY(grant_access(address->local.sun_path, access));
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
