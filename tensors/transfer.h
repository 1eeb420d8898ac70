/* Copies between the device and ordinary host memory, through a stream and a small pinned ring.
 * One thread at a time, never the running loop: each call returns when its bytes have arrived. */
#pragma once

#include "kernels/device/device.h"

/* The most that one copy moves, so that other streams' copies pass between two of them. */
#define TRANSFER_CHUNK_BYTES (4 * MIB)

typedef struct {
    const attnd_device_t *device;
    void *stream;
    char *ring; /* two chunks; NULL on the CPU */
} transfer_t;

/* `transfer_destroy` accepts what a failed `transfer_init` leaves, and all zeros. */
attnd_status_t transfer_init(transfer_t *transfer, const attnd_device_t *device, bool urgent);
void transfer_destroy(transfer_t *transfer);

attnd_status_t transfer_upload(transfer_t *transfer, void *to, const void *from, size_t bytes);
attnd_status_t transfer_download(transfer_t *transfer, void *to, const void *from, size_t bytes);

/* Waits for whatever else was put on the stream. */
attnd_status_t transfer_wait(transfer_t *transfer);

/* The same copies with any source or sink: `move` fills or drains `bytes` of host memory, which
 * stand `offset` bytes into the whole. */
typedef attnd_status_t (*transfer_move_t)(void *context, void *host, size_t offset, size_t bytes);
attnd_status_t transfer_in(transfer_t *transfer, void *to, size_t bytes, transfer_move_t move,
                           void *context);
attnd_status_t transfer_out(transfer_t *transfer, const void *from, size_t bytes,
                            transfer_move_t move, void *context);
