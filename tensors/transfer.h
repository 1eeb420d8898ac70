/* One thread's copies to, from and within the device, on a stream of its own. Not for the loop. */
#pragma once

#include "kernels/device/device.h"

/* The most that one copy moves, so that other streams' copies pass between two of them. */
#define TRANSFER_CHUNK_BYTES (4 * MIB)

typedef struct {
    const attnd_device_t *device;
    void *stream;
    /* Pinned memory; NULL on the CPU. */
    char *ring;    /* two chunks */
    char *bounce;  /* one chunk, for gathered uploads */
    span_t *spans; /* gathered copies; those from num_launched on are still to be launched */
    size_t bounce_used, num_spans, num_launched, longest_bytes;
} transfer_t;

/* `transfer_destroy` accepts what a failed `transfer_init` leaves, and all zeros. */
attnd_status_t transfer_init(transfer_t *transfer, const attnd_device_t *device, bool urgent);
void transfer_destroy(transfer_t *transfer);

/* ---- To and from ordinary host memory. Each call returns when its bytes have arrived. ---- */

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

/* ---- Gathered copies. Small ones share a launch, since a call for each tensor of 256 requests
 * would cost more than the kernel. No copy may write what another touches. ---- */

/* Between addresses that the device can reach. */
attnd_status_t transfer_gather(transfer_t *transfer, void *to, const void *from, size_t bytes);

/* From ordinary host memory, which is free again on return. */
attnd_status_t transfer_gather_upload(transfer_t *transfer, void *to, const void *from,
                                      size_t bytes);

/* Puts the copies so far on the stream. */
attnd_status_t transfer_launch(transfer_t *transfer);

/* Waits for the stream, and forgets any copies that were not launched. */
attnd_status_t transfer_finish(transfer_t *transfer);
