/* Listening sockets. */
#pragma once

#include "server/address.h"
#include "server/loop.h"

/* Who may use a Unix socket's file. -1 leaves each to the umask and the daemon's own group. */
typedef struct {
    int64_t mode, group;
} socket_access_t;

/* From --socket-mode and --socket-group, either of which may be NULL. */
attnd_status_t socket_access_parse(const char *mode, const char *group, socket_access_t *access);

/* Claims the address. Clients wait in the kernel's backlog until the loop runs. */
attnd_status_t listener_open(loop_t *loop, const address_t *address, socket_access_t access);

/* Logs each listener's address, with the port that it was given. */
void listeners_announce(loop_t *loop);

/* Accepts connections for which there was no room when they came. */
void listeners_retry(loop_t *loop);

/* Also removes the files of Unix sockets. */
void listeners_close(loop_t *loop);
