#include "scheduler/worker/copies.h"

#include <string.h>

enum {
    MAX_SPANS = 16384,
    LONGEST_SPAN_BYTES = 1 << 20,
    BOUNCE_BYTES = 4 << 20,
};

attnd_status_t copy_batch_init(copy_batch_t *copies, const attnd_device_t *device, bool urgent) {
    *copies = (copy_batch_t){0};
    TRY(transfer_init(&copies->transfer, device, urgent));
    if (!device_is_gpu(device))
        return ATTND_OK;
    TRY(device_alloc_pinned(device, BOUNCE_BYTES + MAX_SPANS * sizeof(span_t),
                            (void **)&copies->bounce));
    copies->spans = (span_t *)(copies->bounce + BOUNCE_BYTES);
    return ATTND_OK;
}

void copy_batch_destroy(copy_batch_t *copies) {
    if (copies->bounce)
        device_free_pinned(copies->transfer.device, copies->bounce);
    transfer_destroy(&copies->transfer);
}

attnd_status_t copy_batch_launch(copy_batch_t *copies) {
    size_t first = copies->num_launched, longest_bytes = copies->longest_bytes;
    if (first == copies->num_spans)
        return ATTND_OK;
    copies->num_launched = copies->num_spans;
    copies->longest_bytes = 0;
    return device_copy_spans(copies->transfer.device, copies->spans + first,
                             copies->num_spans - first, longest_bytes, copies->transfer.stream);
}

attnd_status_t copy_batch_wait(copy_batch_t *copies) {
    copies->num_spans = copies->num_launched = copies->longest_bytes = copies->bounce_used = 0;
    return transfer_wait(&copies->transfer);
}

static attnd_status_t make_room(copy_batch_t *copies, size_t bounce_bytes) {
    if (copies->num_spans < MAX_SPANS && copies->bounce_used + bounce_bytes <= BOUNCE_BYTES)
        return ATTND_OK;
    TRY(copy_batch_launch(copies));
    return copy_batch_wait(copies);
}

static attnd_status_t copy_in_chunks(copy_batch_t *copies, char *to, const char *from,
                                     size_t bytes) {
    for (size_t at = 0; at < bytes; at += 2 * TRANSFER_CHUNK_BYTES)
        TRY(attnd_copy(copies->transfer.device, to + at, from + at,
                       (size_t)min64((int64_t)(bytes - at), 2 * TRANSFER_CHUNK_BYTES),
                       copies->transfer.stream));
    return ATTND_OK;
}

attnd_status_t copy_batch_add(copy_batch_t *copies, void *to, const void *from, size_t bytes) {
    if (!copies->spans || bytes == 0 || bytes > LONGEST_SPAN_BYTES)
        return copy_in_chunks(copies, to, from, bytes);
    TRY(make_room(copies, 0));
    copies->spans[copies->num_spans++] = (span_t){to, from, bytes};
    if (bytes > copies->longest_bytes)
        copies->longest_bytes = bytes;
    return ATTND_OK;
}

attnd_status_t copy_batch_upload(copy_batch_t *copies, void *to, const void *from, size_t bytes) {
    if (!copies->spans || bytes == 0 || bytes > LONGEST_SPAN_BYTES)
        return transfer_upload(&copies->transfer, to, from, bytes);
    size_t room = (size_t)round_up((int64_t)bytes, 16);
    TRY(make_room(copies, room));
    char *pinned = memcpy(copies->bounce + copies->bounce_used, from, bytes);
    copies->bounce_used += room;
    return copy_batch_add(copies, to, pinned, bytes);
}
