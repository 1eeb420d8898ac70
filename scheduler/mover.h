/* A worker's copies. Small ones gather into one launch, since a call for each tensor of 256
 * requests would cost more than the kernel. Large ones go to the copy engine, and ordinary host
 * memory crosses pinned memory on its way. No copy may write what another touches. */
#pragma once

#include "tensors/transfer.h"

typedef struct {
    transfer_t transfer;
    span_t *spans; /* pinned; those from num_launched on are still to be launched */
    size_t num_spans, num_launched, longest_bytes;
    char *bounce; /* pinned */
    size_t bounce_used;
} mover_t;

/* `mover_destroy` accepts what a failed `mover_init` leaves, and all zeros. */
attnd_status_t mover_init(mover_t *mover, const attnd_device_t *device, bool urgent);
void mover_destroy(mover_t *mover);

/* Between addresses that the device can reach. */
attnd_status_t mover_copy(mover_t *mover, void *to, const void *from, size_t bytes);

/* From ordinary host memory, which is free again on return. */
attnd_status_t mover_upload(mover_t *mover, void *to, const void *from, size_t bytes);

/* Puts the copies so far on the stream. */
attnd_status_t mover_launch(mover_t *mover);

/* Waits for the stream, and forgets any copies that were not launched. */
attnd_status_t mover_wait(mover_t *mover);
