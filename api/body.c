/* Request bodies: read in pieces by the route, or gathered whole before it runs. */
#include "api/flight.h"
#include "api/routes/routes.h"

#include <inttypes.h>

enum {
    /* A body counts against --max-inflight as it arrives, in pieces that double from this size, so
     * a client cannot take the room of others merely by announcing a length. */
    FIRST_PIECE_BYTES = 256 * KIB,
    MAX_JSON_ON_LOOP_BYTES = 8 * KIB,
};

attnd_status_t exchange_read(exchange_t *x, void *to, size_t bytes, step_t next) {
    flight_t *flight = flight_of(x);
    flight->after_read = next;
    if (flight_is_open(flight))
        flight->transport->read(flight->peer, to, bytes);
    return ATTND_OK;
}

static attnd_status_t arrive(exchange_t *x) {
    flight_t *flight = flight_of(x);
    if (!flight->has_arrived && x->api->draining && !flight->route->is_probe)
        return FAIL(ATTND_OVERLOADED, "the daemon is stopping; try another, or again later");
    bool waits = !flight->has_arrived && !flight->route->is_probe;
    flight->has_arrived = true;
    if (waits && flight->route->body != BODY_TENSORS)
        return exchange_in_order(x, flight->after_read);
    return flight->after_read(x);
}

void exchange_on_read(exchange_t *x, size_t bytes, bool body_ended) {
    x->read_bytes = bytes;
    flight_run(x, body_ended ? arrive : flight_of(x)->after_read);
}

/* ---- Gathering ---- */

static attnd_status_t run_route(exchange_t *x) {
    x->arrived_ns = now_ns();
    exchange_leave_line(x);
    return flight_of(x)->route->step(x);
}

static attnd_status_t parse_json(exchange_t *x) {
    if (x->body_bytes == 0)
        return json_parse(&x->arena, "{}", 2, &x->json);
    return json_parse(&x->arena, x->body, x->body_bytes, &x->json);
}

static attnd_status_t finish_body(exchange_t *x) {
    if (flight_of(x)->route->body == BODY_JSON) {
        if (x->body_bytes > MAX_JSON_ON_LOOP_BYTES) {
            TRY(exchange_charge(x, x->body_bytes * JSON_TREE_GROWTH));
            exchange_hold_line(x);
            return exchange_offload(x, parse_json, run_route);
        }
        TRY(parse_json(x));
    } else if (x->json_bytes > (int64_t)x->body_bytes) {
        return INVALID("Inference-Header-Content-Length is %" PRId64 ", but the whole body has %zu "
                       "bytes; give the length of its JSON",
                       x->json_bytes, x->body_bytes);
    }
    return run_route(x);
}

/* The most that the body may have. One that is all JSON has the limit of JSON. */
static size_t body_limit(const exchange_t *x) {
    size_t limit = x->api->config.max_body_bytes;
    bool is_inference = flight_of(x)->route->body == BODY_TENSORS;
    return !is_inference || (x->json_bytes < 0 && limit > JSON_MAX_BYTES) ? JSON_MAX_BYTES : limit;
}

static attnd_status_t check_size(const exchange_t *x, size_t bytes) {
    size_t limit = body_limit(x);
    const char *or_more = x->content_length < 0 ? " or more" : "";
    if (bytes <= limit)
        return ATTND_OK;
    if (limit == JSON_MAX_BYTES && limit != x->api->config.max_body_bytes)
        return FAIL(ATTND_TOO_LARGE,
                    "the body has %zu bytes%s, and JSON may have %zu; send large tensors as binary "
                    "data",
                    bytes, or_more, limit);
    return FAIL(ATTND_TOO_LARGE,
                "the body has %zu bytes%s, and --max-body is %zu; send less at once, or make large "
                "tensors resident",
                bytes, or_more, limit);
}

/* Places the body so that its binary part is aligned. */
static attnd_status_t move_body(exchange_t *x, size_t capacity) {
    flight_t *flight = flight_of(x);
    buffers_t *pool = x->api->store->buffers;
    size_t padding = x->json_bytes > 0 ? (size_t)-x->json_bytes % BODY_ALIGNMENT : 0;
    char *buffer = buffer_take(pool, padding + capacity);
    if (!buffer)
        return ATTND_OUT_OF_MEMORY;
    if (x->body_bytes > 0)
        memcpy(buffer + padding, x->body, x->body_bytes);
    buffer_return(pool, flight->body_buffer);
    flight->body_buffer = buffer;
    flight->body_capacity = capacity;
    x->body = buffer + padding;
    return ATTND_OK;
}

static attnd_status_t gather(exchange_t *x) {
    flight_t *flight = flight_of(x);
    x->body_bytes += x->read_bytes;
    TRY(check_size(x, x->body_bytes));
    if (flight->has_arrived)
        return finish_body(x);

    /* A chunked body is read to one byte past the limit, to tell whether it passes it. */
    int64_t end = x->content_length < 0 ? (int64_t)body_limit(x) + 1 : x->content_length;
    int64_t first = min64(FIRST_PIECE_BYTES, (int64_t)x->api->config.max_inflight_bytes / 16 + 1);
    int64_t have = (int64_t)x->body_bytes, piece = min64(max64(have, first), end - have);
    TRY(exchange_charge(x, (size_t)piece));
    bool trusts_length = x->content_length >= 0 && have > 0;
    if ((size_t)(have + piece) > flight->body_capacity)
        TRY(move_body(x, (size_t)(trusts_length ? end : have + piece)));
    return exchange_read(x, x->body + have, (size_t)piece, gather);
}

static attnd_status_t begin_gathering(exchange_t *x) {
    if (x->json_bytes > JSON_MAX_BYTES)
        return FAIL(ATTND_TOO_LARGE,
                    "Inference-Header-Content-Length is %" PRId64 ", and JSON may have %d bytes; "
                    "send large tensors as binary data",
                    x->json_bytes, JSON_MAX_BYTES);
    if (x->content_length > 0) {
        TRY(check_size(x, (size_t)x->content_length));
        TRY(flight_check_room(flight_of(x), (size_t)x->content_length));
    }
    return gather(x);
}

/* ---- Routes that take no body. Proxies may still send an empty one in chunks. ---- */

static attnd_status_t run_if_empty(exchange_t *x) {
    return x->read_bytes ? INVALID("the request has a chunked body, and this route takes none")
                         : run_route(x);
}

static attnd_status_t expect_no_body(exchange_t *x) {
    if (x->content_length > 0)
        return INVALID("the request has a body of %" PRId64 " bytes, and this route takes none",
                       x->content_length);
    if (x->content_length == 0)
        return run_route(x);
    char *byte = arena_alloc(&x->arena, 1);
    return byte ? exchange_read(x, byte, 1, run_if_empty) : ATTND_OUT_OF_MEMORY;
}

attnd_status_t flight_receive(exchange_t *x) {
    static const step_t first_steps[] = {[BODY_NONE] = expect_no_body,
                                         [BODY_JSON] = begin_gathering,
                                         [BODY_TENSORS] = begin_gathering,
                                         [BODY_STREAM] = run_route};
    flight_t *flight = flight_of(x);
    flight->after_read = first_steps[flight->route->body];
    bool is_too_late = x->api->draining && !flight->route->is_probe;
    return x->content_length == 0 || is_too_late ? arrive(x) : flight->after_read(x);
}
