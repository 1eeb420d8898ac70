/* Gathers a request's body, unless the route reads it in pieces, and calls the route. */
#include "api/request/stages.h"

#include <inttypes.h>

enum {
    /* A body counts against --max-inflight as it arrives, in chunks that double from this size, so
     * a client cannot take the room of others merely by announcing a length. */
    FIRST_CHUNK_BYTES = 256 * KIB,
    /* Later requests wait for a parse, so most routes take only what the largest lease needs. */
    MAX_JSON_VALUES = 1 << 16,
    MAX_PROMPT_VALUES = (1 << 20) + 8, /* a list, and the other fields */
};

static attnd_status_t parse_json(request_t *r) {
    size_t max_values = r->route->takes_prompt ? MAX_PROMPT_VALUES : MAX_JSON_VALUES;
    if (r->body_bytes == 0)
        return json_parse(&r->arena, "{}", 2, max_values, &r->json);
    return json_parse(&r->arena, r->body, r->body_bytes, max_values, &r->json);
}

static attnd_status_t run_handler(request_t *r) {
    r->arrived_ns = now_ns();
    request_leave_order(r);
    return r->route->step(r);
}

static attnd_status_t handle(request_t *r) {
    if (r->route->body != BODY_TENSORS && !r->is_adopted)
        return request_on_owner(r, handle);
    if (r->route->body == BODY_TENSORS && r->json_bytes > (int64_t)r->body_bytes)
        return INVALID("Inference-Header-Content-Length is %" PRId64 ", but the whole body has %zu "
                       "bytes; give the length of its JSON",
                       r->json_bytes, r->body_bytes);
    if (r->route->body == BODY_JSON && r->body_bytes > MAX_JSON_ON_LOOP_BYTES) {
        TRY(request_charge(r, r->body_bytes * JSON_TREE_GROWTH));
        if (!r->route->takes_prompt) {
            list_prepend(&r->api->arrival_order, &r->order_link); /* it was first, and stays so */
            r->is_in_order = true;
        }
        return request_offload(r, parse_json, run_handler);
    }
    if (r->route->body == BODY_JSON)
        TRY(parse_json(r));
    return run_handler(r);
}

/* A request arrives with its last byte. */
static attnd_status_t arrive(request_t *r) {
    bool is_ordered = !r->has_arrived && !r->route->is_probe;
    if (is_ordered && r->api->draining)
        return FAIL(ATTND_OVERLOADED, "the daemon is stopping; try another, or again later");
    r->has_arrived = true;
    if (is_ordered && r->route->body != BODY_TENSORS)
        return request_in_order(r, r->after_read);
    return r->after_read(r);
}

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
        return handle(r);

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
                         : handle(r);
}

/* A proxy may still send an empty body in chunks. */
static attnd_status_t expect_no_body(request_t *r) {
    if (r->content_length > 0)
        return INVALID("the request has a body of %" PRId64 " bytes, and this route takes none",
                       r->content_length);
    if (r->content_length == 0)
        return handle(r);
    char *byte = arena_alloc(&r->arena, 1);
    return byte ? request_read(r, byte, 1, handle_if_empty) : ATTND_OUT_OF_MEMORY;
}

attnd_status_t request_receive(request_t *r) {
    static const step_t first_steps[] = {[BODY_NONE] = expect_no_body,
                                         [BODY_JSON] = begin_gathering,
                                         [BODY_TENSORS] = begin_gathering,
                                         [BODY_STREAM] = handle};
    r->after_read = first_steps[r->route->body];
    bool is_too_late = r->api->draining && !r->route->is_probe;
    return r->content_length == 0 || is_too_late ? arrive(r) : r->after_read(r);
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
        request_run_step(r, body_ended ? arrive : r->after_read);
}
