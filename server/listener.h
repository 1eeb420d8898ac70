/* Listening sockets. */
#pragma once

#include "server/address.h"
#include "server/loop.h"

/* Claims the address. Clients wait in the kernel's backlog until the loop runs. */
attnd_status_t listener_open(loop_t *loop, const address_t *address);

/* Logs each listener's address, with the port that it was given. */
void listeners_announce(loop_t *loop);

/* Accepts connections for which there was no room when they came. */
void listeners_retry(loop_t *loop);

/* Also removes the files of Unix sockets. */
void listeners_close(loop_t *loop);
