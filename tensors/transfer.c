#include "tensors/transfer.h"

#include <string.h>

enum { MAX_SPANS = 16384, LONGEST_SPAN_BYTES = 1 << 20 };

attnd_status_t transfer_init(transfer_t *transfer, const attnd_device_t *device, bool urgent) {
    *transfer = (transfer_t){.device = device};
    if (!device_is_gpu(device))
        return ATTND_OK;
    TRY(stream_create(device, urgent, &transfer->stream));
    TRY(device_alloc_pinned(device, 3 * TRANSFER_CHUNK_BYTES + MAX_SPANS * sizeof(span_t),
                            (void **)&transfer->ring));
    transfer->bounce = transfer->ring + 2 * TRANSFER_CHUNK_BYTES;
    transfer->spans = (span_t *)(transfer->bounce + TRANSFER_CHUNK_BYTES);
    return ATTND_OK;
}

void transfer_destroy(transfer_t *transfer) {
    if (!transfer->device)
        return;
    device_free_pinned(transfer->device, transfer->ring);
    stream_destroy(transfer->device, transfer->stream);
    *transfer = (transfer_t){0};
}

attnd_status_t transfer_wait(transfer_t *transfer) {
    return attnd_synchronize(transfer->device, transfer->stream);
}

/* Chunks alternate between the ring's halves: the CPU works on one while the device copies the
 * other. */
static char *half_for(const transfer_t *transfer, size_t offset) {
    return transfer->ring + offset % (2 * TRANSFER_CHUNK_BYTES);
}

static size_t chunk_at(size_t offset, size_t bytes) {
    return (size_t)min64((int64_t)(bytes - offset), TRANSFER_CHUNK_BYTES);
}

attnd_status_t transfer_in(transfer_t *transfer, void *to, size_t bytes, transfer_move_t move,
                           void *context) {
    if (!transfer->ring)
        return bytes ? move(context, to, 0, bytes) : ATTND_OK;
    for (size_t at = 0; at < bytes; at += TRANSFER_CHUNK_BYTES) {
        attnd_status_t moved = move(context, half_for(transfer, at), at, chunk_at(at, bytes));
        TRY(transfer_wait(transfer));
        TRY(moved);
        TRY(attnd_copy(transfer->device, (char *)to + at, half_for(transfer, at),
                       chunk_at(at, bytes), transfer->stream));
    }
    return transfer_wait(transfer);
}

attnd_status_t transfer_out(transfer_t *transfer, const void *from, size_t bytes,
                            transfer_move_t move, void *context) {
    if (!transfer->ring)
        return bytes ? move(context, (void *)from, 0, bytes) : ATTND_OK;
    for (size_t at = 0; at < bytes + TRANSFER_CHUNK_BYTES; at += TRANSFER_CHUNK_BYTES) {
        if (at < bytes)
            TRY(attnd_copy(transfer->device, half_for(transfer, at), (const char *)from + at,
                           chunk_at(at, bytes), transfer->stream));
        size_t last = at - TRANSFER_CHUNK_BYTES;
        attnd_status_t moved =
            at ? move(context, half_for(transfer, last), last, chunk_at(last, bytes)) : ATTND_OK;
        TRY(transfer_wait(transfer));
        TRY(moved);
    }
    return ATTND_OK;
}

static attnd_status_t read_memory(void *source, void *host, size_t offset, size_t bytes) {
    memcpy(host, (const char *)source + offset, bytes);
    return ATTND_OK;
}

static attnd_status_t write_memory(void *target, void *host, size_t offset, size_t bytes) {
    memcpy((char *)target + offset, host, bytes);
    return ATTND_OK;
}

attnd_status_t transfer_upload(transfer_t *transfer, void *to, const void *from, size_t bytes) {
    return transfer_in(transfer, to, bytes, read_memory, (void *)from);
}

attnd_status_t transfer_download(transfer_t *transfer, void *to, const void *from, size_t bytes) {
    return transfer_out(transfer, from, bytes, write_memory, to);
}

/* ---- Gathered copies ---- */

attnd_status_t transfer_launch(transfer_t *transfer) {
    size_t first = transfer->num_launched, longest_bytes = transfer->longest_bytes;
    if (first == transfer->num_spans)
        return ATTND_OK;
    transfer->num_launched = transfer->num_spans;
    transfer->longest_bytes = 0;
    return device_copy_spans(transfer->device, transfer->spans + first, transfer->num_spans - first,
                             longest_bytes, transfer->stream);
}

attnd_status_t transfer_finish(transfer_t *transfer) {
    transfer->num_spans = transfer->num_launched = transfer->longest_bytes = transfer->bounce_used =
        0;
    return transfer_wait(transfer);
}

static attnd_status_t make_room(transfer_t *transfer, size_t bounce_bytes) {
    if (transfer->num_spans < MAX_SPANS &&
        transfer->bounce_used + bounce_bytes <= TRANSFER_CHUNK_BYTES)
        return ATTND_OK;
    TRY(transfer_launch(transfer));
    return transfer_finish(transfer);
}

static attnd_status_t copy_in_chunks(transfer_t *transfer, char *to, const char *from,
                                     size_t bytes) {
    for (size_t at = 0; at < bytes; at += 2 * TRANSFER_CHUNK_BYTES)
        TRY(attnd_copy(transfer->device, to + at, from + at,
                       (size_t)min64((int64_t)(bytes - at), 2 * TRANSFER_CHUNK_BYTES),
                       transfer->stream));
    return ATTND_OK;
}

attnd_status_t transfer_gather(transfer_t *transfer, void *to, const void *from, size_t bytes) {
    if (!transfer->spans || bytes == 0 || bytes > LONGEST_SPAN_BYTES)
        return copy_in_chunks(transfer, to, from, bytes);
    TRY(make_room(transfer, 0));
    transfer->spans[transfer->num_spans++] = (span_t){to, from, bytes};
    if (bytes > transfer->longest_bytes)
        transfer->longest_bytes = bytes;
    return ATTND_OK;
}

attnd_status_t transfer_gather_upload(transfer_t *transfer, void *to, const void *from,
                                      size_t bytes) {
    if (!transfer->spans || bytes == 0 || bytes > LONGEST_SPAN_BYTES)
        return transfer_upload(transfer, to, from, bytes);
    size_t room = (size_t)round_up((int64_t)bytes, 16);
    TRY(make_room(transfer, room));
    char *pinned = memcpy(transfer->bounce + transfer->bounce_used, from, bytes);
    transfer->bounce_used += room;
    return transfer_gather(transfer, to, pinned, bytes);
}
