/* Pooled host memory for bodies and replies. Any thread.
 *
 * Small buffers are cut from one slab that was pinned at start, so the device reads and writes them
 * directly. Large ones, and any beyond the slab, are ordinary memory, of which a little is kept for
 * reuse. */
#pragma once

#include "kernels/device/device.h"

typedef struct buffers buffers_t;

attnd_status_t buffers_create(const attnd_device_t *device, buffers_t **buffers);
void buffers_destroy(buffers_t *buffers);

/* 256-byte aligned, and holding whatever its last user left. NULL when memory is short. */
void *buffer_take(buffers_t *buffers, size_t bytes);

/* Accepts NULL. */
void buffer_return(buffers_t *buffers, void *buffer);

/* Frees the ordinary memory that was kept for reuse. */
void buffers_trim(buffers_t *buffers);

bool buffer_is_pinned(const buffers_t *buffers, const void *address);
