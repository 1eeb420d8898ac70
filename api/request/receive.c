/* Gathers a request's body within its limits, or lets the route read it in pieces. */
#include "api/request/stages.h"

#include <inttypes.h>

/* A body counts against --max-inflight as it arrives, in chunks that double from this size, so a
 * client cannot take the room of others merely by announcing a length. */
enum { FIRST_CHUNK_BYTES = 256 * KIB };

/* The most that the body may have. One that is all JSON has the limit of JSON. */
static size_t body_limit(const request_t *r) {
    size_t limit = r->api->config.max_body_bytes;
    bool is_inference = r->route->body == BODY_TENSORS;
    return !is_inference || (r->json_bytes < 0 && limit > JSON_MAX_BYTES) ? JSON_MAX_BYTES : limit;
}

static attnd_status_t check_body_size(const request_t *r, size_t bytes) {
    size_t limit = body_limit(r);
    const char *or_more = r->content_length < 0 ? " or more" : "";
    if (bytes <= limit)
        return ATTND_OK;
    if (limit == JSON_MAX_BYTES && limit != r->api->config.max_body_bytes)
        return FAIL(ATTND_TOO_LARGE,
                    "the body has %zu bytes%s, and JSON may have %zu; send large tensors as binary "
                    "data",
                    bytes, or_more, limit);
    return FAIL(ATTND_TOO_LARGE,
                "the body has %zu bytes%s, and --max-body is %zu; send less at once, or make large "
                "tensors resident",
                bytes, or_more, limit);
}

/* Moves the body to a larger buffer, placed so that its binary part is aligned. */
static attnd_status_t grow_body(request_t *r, size_t capacity) {
    size_t padding = r->json_bytes > 0 ? (size_t)-r->json_bytes % BODY_ALIGNMENT : 0;
    if (padding + capacity > r->body_buffer_bytes) {
        char *buffer = buffer_take(r->api->store->buffers, padding + capacity);
        if (!buffer)
            return ATTND_OUT_OF_MEMORY;
        if (r->body_bytes > 0)
            memcpy(buffer + padding, r->body, r->body_bytes);
        buffer_return(r->api->store->buffers, r->body_buffer);
        r->body_buffer = buffer;
        r->body_buffer_bytes = padding + capacity;
    }
    r->body_capacity = capacity;
    r->body = r->body_buffer + padding;
    return ATTND_OK;
}

static attnd_status_t gather(request_t *r) {
    bool reports_progress = r->route->on_progress && r->content_length >= LARGE_BODY_BYTES;
    if (reports_progress && !r->is_adopted)
        return request_on_owner(r, gather);
    r->body_bytes += r->read_bytes;
    TRY(check_body_size(r, r->body_bytes));
    if (r->has_arrived)
        return request_handle(r);

    /* A chunked body is read to one byte past the limit, to tell whether it passes it. */
    int64_t end = r->content_length < 0 ? (int64_t)body_limit(r) + 1 : r->content_length;
    int64_t first = min64(FIRST_CHUNK_BYTES, (int64_t)r->api->config.max_inflight_bytes / 16 + 1);
    int64_t have = (int64_t)r->body_bytes, chunk = min64(max64(have, first), end - have);
    chunk = reports_progress ? min64(chunk, TRANSFER_CHUNK_BYTES) : chunk;
    TRY(request_charge(r, (size_t)chunk));
    bool trusts_length = r->content_length >= 0 && have > 0;
    if ((size_t)(have + chunk) > r->body_capacity)
        TRY(grow_body(r, (size_t)(trusts_length ? end : have + chunk)));
    if (reports_progress && trusts_length)
        TRY(r->route->on_progress(r));
    return request_read(r, r->body + have, (size_t)chunk, gather);
}

static attnd_status_t begin_gathering(request_t *r) {
    if (r->json_bytes > JSON_MAX_BYTES)
        return FAIL(ATTND_TOO_LARGE,
                    "Inference-Header-Content-Length is %" PRId64 ", and JSON may have %d bytes; "
                    "send large tensors as binary data",
                    r->json_bytes, JSON_MAX_BYTES);
    if (r->content_length > 0) {
        TRY(check_body_size(r, (size_t)r->content_length));
        TRY(request_check_room(r, (size_t)r->content_length, r->api->inflight_bytes));
    }
    return gather(r);
}

static attnd_status_t handle_if_empty(request_t *r) {
    return r->read_bytes ? INVALID("the request has a chunked body, and this route takes none")
                         : request_handle(r);
}

/* A proxy may still send an empty body in chunks. */
static attnd_status_t expect_no_body(request_t *r) {
    if (r->content_length > 0)
        return INVALID("the request has a body of %" PRId64 " bytes, and this route takes none",
                       r->content_length);
    if (r->content_length == 0)
        return request_handle(r);
    char *byte = arena_alloc(&r->arena, 1);
    return byte ? request_read(r, byte, 1, handle_if_empty) : ATTND_OUT_OF_MEMORY;
}

attnd_status_t request_receive(request_t *r) {
    static const step_t first_steps[] = {[BODY_NONE] = expect_no_body,
                                         [BODY_JSON] = begin_gathering,
                                         [BODY_TENSORS] = begin_gathering,
                                         [BODY_STREAM] = request_handle};
    r->after_read = first_steps[r->route->body];
    bool is_too_late = r->api->draining && !r->route->is_probe;
    return r->content_length == 0 || is_too_late ? request_arrive(r) : r->after_read(r);
}

attnd_status_t request_read(request_t *r, void *to, size_t bytes, step_t next) {
    r->after_read = next;
    if (request_is_open(r))
        r->transport->read(r->peer, to, bytes);
    return ATTND_OK;
}

void request_on_read(request_t *r, size_t bytes, bool body_ended) {
    r->read_bytes = bytes;
    if (request_is_open(r))
        request_run_step(r, body_ended ? request_arrive : r->after_read);
}
