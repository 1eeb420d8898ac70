#include "scheduler/mover.h"

#include <string.h>

enum {
    MAX_SPANS = 16384,
    LONGEST_SPAN_BYTES = 1 << 20,
    BOUNCE_BYTES = 4 << 20,
};

attnd_status_t mover_init(mover_t *mover, const attnd_device_t *device, bool urgent) {
    *mover = (mover_t){0};
    TRY(transfer_init(&mover->transfer, device, urgent));
    if (!device_is_gpu(device))
        return ATTND_OK;
    TRY(device_alloc_pinned(device, BOUNCE_BYTES + MAX_SPANS * sizeof(span_t),
                            (void **)&mover->bounce));
    mover->spans = (span_t *)(mover->bounce + BOUNCE_BYTES);
    return ATTND_OK;
}

void mover_destroy(mover_t *mover) {
    if (mover->bounce)
        device_free_pinned(mover->transfer.device, mover->bounce);
    transfer_destroy(&mover->transfer);
}

attnd_status_t mover_launch(mover_t *mover) {
    size_t first = mover->num_launched, longest_bytes = mover->longest_bytes;
    if (first == mover->num_spans)
        return ATTND_OK;
    mover->num_launched = mover->num_spans;
    mover->longest_bytes = 0;
    return device_copy_spans(mover->transfer.device, mover->spans + first, mover->num_spans - first,
                             longest_bytes, mover->transfer.stream);
}

attnd_status_t mover_wait(mover_t *mover) {
    mover->num_spans = mover->num_launched = mover->longest_bytes = mover->bounce_used = 0;
    return transfer_wait(&mover->transfer);
}

static attnd_status_t make_room(mover_t *mover, size_t bounce_bytes) {
    if (mover->num_spans < MAX_SPANS && mover->bounce_used + bounce_bytes <= BOUNCE_BYTES)
        return ATTND_OK;
    TRY(mover_launch(mover));
    return mover_wait(mover);
}

static attnd_status_t copy_in_pieces(mover_t *mover, char *to, const char *from, size_t bytes) {
    for (size_t at = 0; at < bytes; at += 2 * TRANSFER_PIECE_BYTES)
        TRY(attnd_copy(mover->transfer.device, to + at, from + at,
                       (size_t)min64((int64_t)(bytes - at), 2 * TRANSFER_PIECE_BYTES),
                       mover->transfer.stream));
    return ATTND_OK;
}

attnd_status_t mover_copy(mover_t *mover, void *to, const void *from, size_t bytes) {
    if (!mover->spans || bytes == 0 || bytes > LONGEST_SPAN_BYTES)
        return copy_in_pieces(mover, to, from, bytes);
    TRY(make_room(mover, 0));
    mover->spans[mover->num_spans++] = (span_t){to, from, bytes};
    if (bytes > mover->longest_bytes)
        mover->longest_bytes = bytes;
    return ATTND_OK;
}

attnd_status_t mover_upload(mover_t *mover, void *to, const void *from, size_t bytes) {
    if (!mover->spans || bytes == 0 || bytes > LONGEST_SPAN_BYTES)
        return transfer_upload(&mover->transfer, to, from, bytes);
    size_t room = (size_t)round_up((int64_t)bytes, 16);
    TRY(make_room(mover, room));
    char *pinned = memcpy(mover->bounce + mover->bounce_used, from, bytes);
    mover->bounce_used += room;
    return mover_copy(mover, to, pinned, bytes);
}
