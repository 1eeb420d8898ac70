/* The stages of a request, in order:
 *
 *   1. open      the connection has read the headers
 *   2. route     access is checked, and the URL selects a route
 *   3. receive   the body is gathered, unless the route streams it
 *   4. order     it moves to the owner loop, and waits for those that arrived earlier
 *   5. handle    the route's steps run, with waits between them
 *   6. reply     a result or an error is sent
 *   7. end       all that the request holds is released */
#include "api/request/request.h"

#include "api/request/errors.h"
#include "core/alloc.h"
#include "core/log.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>

enum {
    /* A body counts against --max-inflight as it arrives, in chunks that double from this size, so
     * a client cannot take the room of others merely by announcing a length. */
    FIRST_CHUNK_BYTES = 256 * KIB,
    /* Later requests wait for a parse, so most routes take only what the largest lease needs. */
    MAX_JSON_VALUES = 1 << 16,
    MAX_PROMPT_VALUES = (1 << 20) + 8, /* a list, and the other fields */
    /* Ended requests are kept with their memory, so that a steady load allocates nothing. */
    MAX_SPARES = 512,
    MAX_SPARE_BUFFER_BYTES = 16 * KIB,
    MAX_SPARE_BODIES = 64, /* since they are cut from the pinned slab */
};

typedef struct deferred {
    void (*release)(void *object);
    void *object;
    struct deferred *earlier;
} deferred_t;

static attnd_status_t receive(request_t *r);
static attnd_status_t arrive(request_t *r);
static attnd_status_t handle(request_t *r);
static void run_step(request_t *r, step_t step);
static attnd_status_t check_room(const request_t *r, size_t bytes, size_t held_bytes);
static void reply_with_error(request_t *r, attnd_status_t status);
static void release_hold(request_t *r);

/* Whether the client may still get a reply. */
static bool is_open(const request_t *r) {
    return !r->is_detached && r->reply != REPLY_ENDED;
}

/* ======== 1. Open ======== */

request_t *request_open_apart(api_t *api, list_t *spares, session_t *session,
                              const transport_t *transport) {
    request_t *r = LIST_ITEM(list_shift(spares), request_t, link);
    if (!r && !(r = mem_zalloc(1, sizeof *r)))
        return NULL;
    arena_t arena = r->arena;
    text_t text = r->text;
    char *body_buffer = r->body_buffer;
    size_t body_buffer_bytes = r->body_buffer_bytes;
    memset(r, 0, offsetof(request_t, job));
    r->api = api;
    r->session = session;
    r->op = -1;
    r->arena = arena;
    r->text = text;
    r->body_buffer = body_buffer;
    r->body_buffer_bytes = body_buffer_bytes;
    r->transport = transport;
    return r;
}

request_t *request_open(api_t *api, session_t *session, const transport_t *transport, void *peer) {
    request_t *r = request_open_apart(api, &api->spare_requests, session, transport);
    if (r) {
        r->peer = peer;
        request_adopt(r);
    }
    return r;
}

/* ======== 2. Route ======== */

static attnd_status_t admit(const request_t *r, const request_head_t *head) {
    const api_t *api = r->api;
    const route_t *route = r->route;
    if (api->has_failed && !route->is_probe)
        return FAIL(ATTND_DEVICE_ERROR, "%s", sched_fault(api->sched));
    if (head->over_limit && !route->is_probe)
        return FAIL(ATTND_OVERLOADED, "the daemon has as many connections as --max-connections "
                                      "allows; reuse one, or try again");
    if (route->needs_shm && !api->config.allow_shm)
        return FAIL(ATTND_FORBIDDEN, "shared memory is off; start the daemon with --allow-shm");
    if (route->needs_unix && !r->session->is_local)
        return FAIL(ATTND_FORBIDDEN, "this route needs a Unix socket; start the daemon with "
                                     "--listen unix:PATH, and connect to that");
    return ATTND_OK;
}

static attnd_status_t find_route(request_t *r, const request_head_t *head) {
    const api_t *api = r->api;
    char *query = arena_copy(&r->arena, head->target, strlen(head->target));
    if (!query)
        return ATTND_OUT_OF_MEMORY;
    path_t path;
    attnd_status_t routing = path_parse(strsep(&query, "?"), &path);
    if (routing == ATTND_OK)
        routing = route_find(api->routes, api->num_routes, head, &path, &r->route, r->allow_header);
    /* Access comes first, so that a client without the key cannot learn which routes exist. */
    TRY(access_check(&api->config.access, head, routing == ATTND_OK && r->route->is_public));
    TRY(routing);
    TRY(admit(r, head));
    TRY(route_read_variables(r->route, &path, &r->name, &r->seq_id));
    return route_read_query(r->route, query, r->query);
}

void request_start(request_t *r, const request_head_t *head) {
    r->content_length = head->content_length;
    r->json_bytes = head->json_bytes;
    if (log_enabled(LOG_DEBUG)) {
        r->method = head->method;
        r->target = arena_copy(&r->arena, head->target, strcspn(head->target, "?"));
    }
    attnd_status_t status = find_route(r, head);
    if (status == ATTND_OK)
        run_step(r, receive);
    else
        request_refuse(r, status);
}

const char *request_query(const request_t *r, const char *key) {
    return r->query[json_find_key(r->route->query, key)];
}

attnd_status_t request_query_int(const request_t *r, const char *key, int64_t low, int64_t high,
                                 int64_t *value) {
    cJSON text = {.type = cJSON_String, .valuestring = (char *)request_query(r, key)};
    return text.valuestring ? json_as_int(&text, key, low, high, value) : ATTND_OK;
}

attnd_status_t request_query_number(const request_t *r, const char *key, double *value) {
    cJSON text = {.type = cJSON_String, .valuestring = (char *)request_query(r, key)};
    return text.valuestring ? json_as_number(&text, key, value) : ATTND_OK;
}

/* ======== 3. Receive ======== */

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
        TRY(check_room(r, (size_t)r->content_length, r->api->inflight_bytes));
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

static attnd_status_t receive(request_t *r) {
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
    if (is_open(r))
        r->transport->read(r->peer, to, bytes);
    return ATTND_OK;
}

void request_on_read(request_t *r, size_t bytes, bool body_ended) {
    r->read_bytes = bytes;
    if (is_open(r))
        run_step(r, body_ended ? arrive : r->after_read);
}

/* ======== 4. Order ======== */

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

attnd_status_t request_on_owner(request_t *r, step_t next) {
    if (r->is_adopted)
        return next(r);
    r->after_adoption = next;
    return ATTND_OK;
}

bool request_needs_owner(const request_t *r) {
    return r->after_adoption != NULL;
}

void request_adopt(request_t *r) {
    r->is_adopted = true;
    session_hold(r->session);
    list_append(&r->api->requests, &r->link);
    if (r->after_adoption)
        run_step(r, r->after_adoption);
}

static request_t *first_in_order(const api_t *api) {
    return LIST_ITEM(api->arrival_order.first, request_t, order_link);
}

void request_join_order(request_t *r) {
    if (!r->is_in_order)
        list_append(&r->api->arrival_order, &r->order_link);
    r->is_in_order = true;
}

static void leave_order(request_t *r) {
    if (r->is_in_order)
        list_remove(&r->api->arrival_order, &r->order_link);
    r->is_in_order = false;
}

void request_join_cache_order(request_t *r, cache_t *cache) {
    if (!r->cache_order)
        list_append(&cache->arrival_order, &r->cache_link);
    r->cache_order = &cache->arrival_order;
}

static void leave_cache_order(request_t *r) {
    list_t *order = r->cache_order;
    if (!order)
        return;
    bool was_first = order->first == &r->cache_link;
    list_remove(order, &r->cache_link);
    r->cache_order = NULL;
    request_t *next = LIST_ITEM(order->first, request_t, cache_link);
    if (was_first && next && next->after_wait)
        list_append(&r->api->unblocked, &next->order_link);
}

static attnd_status_t stop_waiting(request_t *r) {
    step_t step = r->after_wait;
    r->after_wait = NULL;
    leave_order(r);
    leave_cache_order(r);
    return is_open(r) ? step(r) : ATTND_OK;
}

static attnd_status_t wait_in_order(request_t *r) {
    request_t *first = first_in_order(r->api);
    if (!first || first == r)
        return stop_waiting(r);
    request_join_order(r);
    request_suspend(r, NULL);
    return ATTND_OK;
}

attnd_status_t request_in_order(request_t *r, step_t next) {
    r->after_wait = next;
    return request_on_owner(r, wait_in_order);
}

attnd_status_t request_in_cache_order(request_t *r, cache_t *cache, step_t next) {
    const link_t *first = cache->arrival_order.first;
    if (!first || first == &r->cache_link) {
        leave_cache_order(r);
        return next(r);
    }
    r->after_wait = next;
    request_join_cache_order(r, cache);
    request_suspend(r, NULL);
    return ATTND_OK;
}

bool requests_advance(api_t *api) {
    for (bool has_moved = false;; has_moved = true) {
        request_t *r = LIST_ITEM(list_shift(&api->unblocked), request_t, order_link);
        if (!r && (!(r = first_in_order(api)) || !r->after_wait))
            return has_moved;
        request_resume(r, stop_waiting);
    }
}

/* ======== 5. Handle ======== */

static attnd_status_t parse_json(request_t *r) {
    size_t max_values = r->route->takes_prompt ? MAX_PROMPT_VALUES : MAX_JSON_VALUES;
    if (r->body_bytes == 0)
        return json_parse(&r->arena, "{}", 2, max_values, &r->json);
    return json_parse(&r->arena, r->body, r->body_bytes, max_values, &r->json);
}

static attnd_status_t run_handler(request_t *r) {
    r->arrived_ns = now_ns();
    leave_order(r);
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

/* Runs a step, and replies with its error. The request may have ended by the time this returns. */
static void run_step(request_t *r, step_t step) {
    r->holds++;
    attnd_status_t status = step(r);
    if (status != ATTND_OK) {
        leave_order(r);
        leave_cache_order(r);
        reply_with_error(r, status);
    }
    release_hold(r);
}

void request_suspend(request_t *r, void (*on_leave)(request_t *r)) {
    r->holds++;
    r->on_leave = on_leave;
}

void request_resume(request_t *r, step_t next) {
    r->on_leave = NULL;
    run_step(r, next);
    release_hold(r);
}

attnd_status_t request_offload(request_t *r, step_t work, step_t next) {
    if (!is_open(r))
        return ATTND_OK;
    if (!r->work_message && !(r->work_message = arena_alloc(&r->arena, ERROR_MESSAGE_BYTES)))
        return ATTND_OUT_OF_MEMORY;
    r->work = work;
    r->after_work = next;
    TRY(r->transport->offload(r->peer, r));
    r->holds++;
    return ATTND_OK;
}

void request_work(request_t *r) {
    r->work_status = r->work(r);
    if (r->work_status != ATTND_OK)
        snprintf(r->work_message, ERROR_MESSAGE_BYTES, "%s", attnd_last_error());
}

static attnd_status_t finish_work(request_t *r) {
    r->work = NULL;
    if (r->work_status != ATTND_OK)
        return FAIL(r->work_status, "%s", r->work_message);
    return is_open(r) ? r->after_work(r) : ATTND_OK;
}

void request_on_worked(request_t *r) {
    run_step(r, finish_work);
    release_hold(r);
}

attnd_status_t request_defer(request_t *r, void (*release)(void *object), void *object) {
    deferred_t *deferred = arena_alloc(&r->arena, sizeof *deferred);
    if (!deferred) {
        release(object);
        return ATTND_OUT_OF_MEMORY;
    }
    *deferred = (deferred_t){release, object, r->deferred};
    r->deferred = deferred;
    return ATTND_OK;
}

static attnd_status_t check_room(const request_t *r, size_t bytes, size_t held_bytes) {
    size_t limit = r->api->config.max_inflight_bytes;
    if (bytes > limit || r->charged_bytes > limit - bytes)
        return FAIL(ATTND_TOO_LARGE,
                    "the request and its reply need %zu bytes or more, and --max-inflight is %zu; "
                    "send less at once",
                    r->charged_bytes + bytes, limit);
    if (held_bytes > limit - bytes)
        return FAIL(ATTND_OVERLOADED,
                    "requests in flight hold %zu of the %zu bytes of --max-inflight, and this one "
                    "needs %zu more; try again",
                    held_bytes, limit, bytes);
    return ATTND_OK;
}

attnd_status_t request_charge(request_t *r, size_t bytes) {
    size_t held = r->api->inflight_bytes;
    do
        TRY(check_room(r, bytes, held));
    while (!atomic_compare_exchange_weak(&r->api->inflight_bytes, &held, held + bytes));
    r->charged_bytes += bytes;
    return ATTND_OK;
}

typedef struct {
    buffers_t *pool;
    void *memory;
} pooled_buffer_t;

static void return_buffer(void *object) {
    pooled_buffer_t *buffer = object;
    buffer_return(buffer->pool, buffer->memory);
}

attnd_status_t request_buffer(request_t *r, size_t bytes, void **memory) {
    buffers_t *pool = r->api->store->buffers;
    TRY(request_charge(r, bytes));
    pooled_buffer_t *buffer = arena_alloc(&r->arena, sizeof *buffer);
    if (!buffer || !(*memory = buffer_take(pool, bytes)))
        return ATTND_OUT_OF_MEMORY;
    *buffer = (pooled_buffer_t){pool, *memory};
    return request_defer(r, return_buffer, buffer);
}

/* ======== 6. Reply ======== */

static void report_outcome(const request_t *r, const char *status_line, attnd_status_t status) {
    api_t *api = r->api;
    size_t route = r->route ? (size_t)(r->route - api->routes) : api->num_routes;
    telemetry_on_reply(&api->telemetry, route, r->op, status, r->arrived_ns);
    if (r->target)
        log_debug("%s %s: %s%s%s", r->method, r->target, status_line, status ? ": " : "",
                  status ? attnd_last_error() : "");
}

static void send_buf(request_t *r, const reply_head_t *head, iobuf_t buf) {
    if (head)
        r->unsent_bytes = head->content_length;
    assert(buf.bytes <= r->unsent_bytes);
    r->unsent_bytes -= buf.bytes;
    r->reply = r->unsent_bytes > 0 ? REPLY_STREAMING : REPLY_ENDED;
    r->transport->write(r->peer, head, &buf, 1, r->reply == REPLY_ENDED);
}

/* Sends the head and the request's text. */
static attnd_status_t begin_reply(request_t *r, reply_head_t *head) {
    if (!is_open(r))
        return ATTND_OK;
    TRY(text_status(&r->text));
    /* The work is done, so text that the route has not charged for is counted but never refused. */
    size_t uncharged = (size_t)max64((int64_t)r->text.length - (int64_t)r->charged_bytes, 0);
    r->api->inflight_bytes += uncharged;
    r->charged_bytes += uncharged;

    head->status = error_status_line(ATTND_OK);
    report_outcome(r, head->status, ATTND_OK);
    send_buf(r, head, (iobuf_t){r->text.data, r->text.length});
    return ATTND_OK;
}

attnd_status_t request_reply(request_t *r) {
    return request_reply_as(r, CONTENT_JSON);
}

attnd_status_t request_reply_empty(request_t *r) {
    text_add(&r->text, "{}");
    return request_reply(r);
}

attnd_status_t request_reply_as(request_t *r, const char *content_type) {
    return request_begin_reply(r, content_type, r->text.length, NULL);
}

attnd_status_t request_reply_with_fd(request_t *r, int fd) {
    reply_head_t head = {.content_type = CONTENT_JSON,
                         .content_length = r->text.length,
                         .json_bytes = -1,
                         .has_fd = true,
                         .fd = fd};
    return begin_reply(r, &head);
}

attnd_status_t request_reply_encoded(request_t *r, size_t json_bytes, encoder_t encode) {
    if (!is_open(r))
        return ATTND_OK;
    text_reserve(&r->text, json_bytes);
    TRY(text_status(&r->text));
    report_outcome(r, error_status_line(ATTND_OK), ATTND_OK);
    r->reply = REPLY_ENDED;
    r->encode = encode;
    if (r->transport->encode)
        r->transport->encode(r->peer);
    else
        request_write_encoded(r, r->transport, r->peer);
    return ATTND_OK;
}

void request_write_encoded(request_t *r, const transport_t *transport, void *peer) {
    iobuf_t bufs[REPLY_MAX_BUFS];
    size_t num_tensors = r->encode(r, bufs + 1);
    assert(!r->text.failed && num_tensors <= REPLY_MAX_TENSORS);
    bufs[0] = (iobuf_t){r->text.data, r->text.length};
    reply_head_t head = {.status = error_status_line(ATTND_OK),
                         .content_type = num_tensors ? CONTENT_BYTES : CONTENT_JSON,
                         .json_bytes = num_tensors ? (int64_t)r->text.length : -1};
    for (size_t i = 0; i <= num_tensors; i++)
        head.content_length += bufs[i].bytes;
    transport->write(peer, &head, bufs, 1 + num_tensors, true);
}

attnd_status_t request_begin_reply(request_t *r, const char *content_type, size_t total_bytes,
                                   step_t next) {
    reply_head_t head = {
        .content_type = content_type, .content_length = total_bytes, .json_bytes = -1};
    r->after_write = next;
    return begin_reply(r, &head);
}

attnd_status_t request_begin_tensor_reply(request_t *r, size_t tensor_bytes, step_t next) {
    reply_head_t head = {.content_type = CONTENT_BYTES,
                         .content_length = r->text.length + tensor_bytes,
                         .json_bytes = (int64_t)r->text.length};
    r->after_write = next;
    return begin_reply(r, &head);
}

attnd_status_t request_write(request_t *r, const void *data, size_t bytes, step_t next) {
    r->after_write = next;
    if (is_open(r))
        send_buf(r, NULL, (iobuf_t){data, bytes});
    return ATTND_OK;
}

void request_on_written(request_t *r) {
    if (is_open(r))
        run_step(r, r->after_write);
}

static const char *error_headers(const request_t *r, attnd_status_t status) {
    return status == ATTND_OVERLOADED           ? "Retry-After: 1\r\n"
           : status == ATTND_UNAUTHENTICATED    ? "WWW-Authenticate: Bearer\r\n"
           : status == ATTND_METHOD_NOT_ALLOWED ? r->allow_header
                                                : NULL;
}

static attnd_status_t fail_as_noted(request_t *r) {
    return FAIL(r->job.status, "%s", r->job.message);
}

static void reply_with_error(request_t *r, attnd_status_t status) {
    if (!r->is_adopted) { /* the job is unused so far, and can carry the error to the owner */
        r->job.status = ATTND_OK;
        job_fail(&r->job, status);
        r->after_adoption = fail_as_noted;
        return;
    }
    if (!is_open(r))
        return;
    /* An error cannot follow part of a reply, nor use text that another thread may be writing. */
    if (r->reply == REPLY_STREAMING || r->work) {
        r->reply = REPLY_ENDED;
        r->transport->abort(r->peer);
        return;
    }
    error_write_json(&r->text, status, r->has_failed_job ? &r->job : NULL);
    iobuf_t body = {r->text.data, r->text.length};
    if (r->text.failed) {
        const char *json = strchr(reply_without_memory, '{');
        body = (iobuf_t){json, strlen(json)};
        status = ATTND_OUT_OF_MEMORY;
    }
    bool is_about_headers = status == ATTND_TOO_LARGE && !r->route;
    reply_head_t head = {
        .status =
            is_about_headers ? "431 Request Header Fields Too Large" : error_status_line(status),
        .content_type = CONTENT_JSON,
        .content_length = body.bytes,
        .json_bytes = -1,
        .headers = error_headers(r, status),
    };
    report_outcome(r, head.status, status);
    send_buf(r, &head, body);
}

void request_refuse(request_t *r, attnd_status_t status) {
    r->holds++;
    reply_with_error(r, status);
    release_hold(r);
}

/* ======== 7. End ======== */

void request_detach(request_t *r) {
    r->is_detached = true;
    r->holds++;
    if (r->on_leave)
        r->on_leave(r);
    release_hold(r);
}

static void destroy(request_t *r) {
    buffer_return(r->api->store->buffers, r->body_buffer);
    arena_free(&r->arena);
    text_free(&r->text);
    mem_free(r);
}

static void end(request_t *r) {
    api_t *api = r->api;
    leave_order(r);
    leave_cache_order(r);
    for (deferred_t *deferred = r->deferred; deferred; deferred = deferred->earlier)
        deferred->release(deferred->object);
    session_release(r->session);
    api->inflight_bytes -= r->charged_bytes;
    list_remove(&api->requests, &r->link);
    if (r->transport->recycle)
        r->transport->recycle(r->peer);
    else
        request_recycle(r, &api->spare_requests);
}

static void release_hold(request_t *r) {
    assert(r->holds > 0);
    if (--r->holds == 0 && r->is_detached)
        end(r);
}

void request_recycle(request_t *r, list_t *spares) {
    if (spares->count >= MAX_SPARES) {
        destroy(r);
        return;
    }
    if (r->body_buffer_bytes > MAX_SPARE_BUFFER_BYTES || spares->count >= MAX_SPARE_BODIES) {
        buffer_return(r->api->store->buffers, r->body_buffer);
        r->body_buffer = NULL;
        r->body_buffer_bytes = 0;
    }
    if (r->text.capacity > MAX_SPARE_BUFFER_BYTES)
        text_free(&r->text);
    text_clear(&r->text);
    arena_reset(&r->arena);
    list_prepend(spares, &r->link);
}

void requests_free(list_t *spares) {
    while (spares->first)
        destroy(LIST_ITEM(list_shift(spares), request_t, link));
}
