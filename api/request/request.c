/* Opens a request and finds its route. stages.h says what follows. */
#include "api/request/stages.h"
#include "core/alloc.h"
#include "core/log.h"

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
