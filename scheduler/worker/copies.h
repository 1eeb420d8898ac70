/* A worker's copies. Small ones gather into one launch, since a call for each tensor of 256
 * requests would cost more than the kernel. Large ones go to the copy engine, and ordinary host
 * memory is staged in pinned memory. No copy may write what another touches. */
#pragma once

#include "tensors/transfer.h"

typedef struct {
    transfer_t transfer;
    span_t *spans; /* pinned; those from num_launched on are still to be launched */
    size_t num_spans, num_launched, longest_bytes;
    char *bounce; /* pinned */
    size_t bounce_used;
} copy_batch_t;

/* `copy_batch_destroy` accepts what a failed `copy_batch_init` leaves, and all zeros. */
attnd_status_t copy_batch_init(copy_batch_t *copies, const attnd_device_t *device, bool urgent);
void copy_batch_destroy(copy_batch_t *copies);

/* Between addresses that the device can reach. */
attnd_status_t copy_batch_add(copy_batch_t *copies, void *to, const void *from, size_t bytes);

/* From ordinary host memory, which is free again on return. */
attnd_status_t copy_batch_upload(copy_batch_t *copies, void *to, const void *from, size_t bytes);

/* Puts the copies so far on the stream. */
attnd_status_t copy_batch_launch(copy_batch_t *copies);

/* Waits for the stream, and forgets any copies that were not launched. */
attnd_status_t copy_batch_wait(copy_batch_t *copies);
