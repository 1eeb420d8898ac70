/* A thread that makes a busy loop's writes. Sending a reply is a third of the loop's work for a
 * small request, and the only part that touches nothing shared. The functions are the loop's. */
#pragma once

#include "core/status.h"

#include <uv.h>

/* One write that does not block. The socket and the bytes must stay until it is collected. */
typedef struct {
    int fd;
    uv_buf_t *buffers;
    unsigned count;
    ssize_t result; /* the bytes sent, or a libuv error */
} pending_write_t;

typedef struct sender sender_t;

/* The thread calls `wake` when it has run out of writes, and spins for `poll_us` before sleeping.
 */
attnd_status_t sender_create(int64_t poll_us, void (*wake)(void *), void *context,
                             sender_t **sender);

/* Accepts NULL. */
void sender_destroy(sender_t *sender);

/* False if it is too far behind to take another. */
bool sender_post(sender_t *sender, pending_write_t *pending);

/* The oldest write that has its result, or NULL. */
pending_write_t *sender_collect(sender_t *sender);
