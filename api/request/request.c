/* Opens a request, finds its route, runs its steps and ends it. stages.h has the whole order. */
#include "api/request/stages.h"
#include "core/alloc.h"
#include "core/log.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>

enum {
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

/* ======== Open and route ======== */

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
        request_run_step(r, request_receive);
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

/* ======== Handle ======== */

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

attnd_status_t request_handle(request_t *r) {
    if (r->route->body != BODY_TENSORS && !r->is_adopted)
        return request_on_owner(r, request_handle);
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

void request_run_step(request_t *r, step_t step) {
    r->holds++;
    attnd_status_t status = step(r);
    if (status != ATTND_OK) {
        request_leave_order(r);
        request_leave_cache_order(r);
        request_reply_with_error(r, status);
    }
    request_release_hold(r);
}

void request_suspend(request_t *r, void (*on_leave)(request_t *r)) {
    r->holds++;
    r->on_leave = on_leave;
}

void request_resume(request_t *r, step_t next) {
    r->on_leave = NULL;
    request_run_step(r, next);
    request_release_hold(r);
}

attnd_status_t request_offload(request_t *r, step_t work, step_t next) {
    if (!request_is_open(r))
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
    return request_is_open(r) ? r->after_work(r) : ATTND_OK;
}

void request_on_worked(request_t *r) {
    request_run_step(r, finish_work);
    request_release_hold(r);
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

attnd_status_t request_check_room(const request_t *r, size_t bytes, size_t held_bytes) {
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
        TRY(request_check_room(r, bytes, held));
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

/* ======== End ======== */

void request_detach(request_t *r) {
    r->is_detached = true;
    r->holds++;
    if (r->on_leave)
        r->on_leave(r);
    request_release_hold(r);
}

static void destroy(request_t *r) {
    buffer_return(r->api->store->buffers, r->body_buffer);
    arena_free(&r->arena);
    text_free(&r->text);
    mem_free(r);
}

static void end(request_t *r) {
    api_t *api = r->api;
    request_leave_order(r);
    request_leave_cache_order(r);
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

void request_release_hold(request_t *r) {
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
