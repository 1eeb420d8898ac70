/* --loops: threads that take the connections off the owner loop. For the owner's thread. */
#pragma once

#include "server/loop.h"

/* Starts `count` network loops, once the owner has its API. */
attnd_status_t network_start(loop_t *owner, int count);

/* Closes every connection, the owner's own too. Call it once. */
void network_close_connections(loop_t *owner);

/* Once every connection and request has ended; also after a failed start. */
void network_stop(loop_t *owner);
