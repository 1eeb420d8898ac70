/* What the API knows of a connection, and keeps for it from one request to the next. It lasts until
 * the connection has closed and its last request has ended. For the API's thread only, apart from
 * `keep_open`. */
#pragma once

#include "core/status.h"

#include <stdatomic.h>
#include <sys/types.h>

typedef struct {
    bool is_local; /* it came to a Unix socket */
    pid_t pid;     /* of a local client; 0 if that is in another PID namespace */
    /* While this is set, only the client or the daemon's stopping closes the connection. It has no
     * timeouts, and after an error the daemon closes only its own sending side. */
    atomic_bool keep_open;

    int holds;
    struct attachment *attachments;
} session_t;

/* The caller has the first hold. NULL if memory is short. */
session_t *session_create(bool is_local, pid_t pid);
session_t *session_hold(session_t *session);
void session_release(session_t *session);

/* Calls `close(object)` when the session ends. On failure it does not. */
attnd_status_t session_attach(session_t *session, void *object, void (*close)(void *object));

/* The latest object that was attached with this function, or NULL. */
void *session_find(const session_t *session, void (*close)(void *object));
