/* From a request's head to its route. */
#include "api/access.h"
#include "api/flight.h"
#include "api/routes/routes.h"
#include "core/log.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_SEGMENTS = 8 };

typedef struct {
    const char *segments[MAX_SEGMENTS];
    size_t count; /* more than MAX_SEGMENTS matches nothing */
} path_t;

/* Undoes percent-encoding, in place. */
static attnd_status_t decode(char *text) {
    char *to = strchr(text, '%');
    if (!to)
        return ATTND_OK;
    for (const char *from = to; *from; to++) {
        if (*from != '%') {
            *to = *from++;
            continue;
        }
        bool is_hex = isxdigit((unsigned char)from[1]) && isxdigit((unsigned char)from[2]);
        long byte = is_hex ? strtol((char[]){from[1], from[2], '\0'}, NULL, 16) : 0;
        if (byte == 0)
            return INVALID("the URL has \"%.3s\"; use an escape from %%01 to %%FF", from);
        *to = (char)byte;
        from += 3;
    }
    *to = '\0';
    return ATTND_OK;
}

/* Splitting comes before decoding, so %2F never separates. */
static attnd_status_t split_path(char *text, path_t *path) {
    path->count = 0;
    if (*text++ != '/')
        return ATTND_OK;
    for (; text && path->count < MAX_SEGMENTS; path->count++) {
        char *segment = strsep(&text, "/");
        TRY(decode(segment));
        path->segments[path->count] = segment;
    }
    path->count += text != NULL;
    return ATTND_OK;
}

/* The protocol lets a client name a model's version. Each op has one. */
static attnd_status_t drop_version(path_t *path) {
    const char **segments = path->segments;
    if (path->count < 5 || path->count > MAX_SEGMENTS || strcmp(segments[1], "models") != 0 ||
        strcmp(segments[3], "versions") != 0)
        return ATTND_OK;
    if (strcmp(segments[4], "1") != 0)
        return FAIL(ATTND_NOT_FOUND, "there is no version \"%.80s\"; use 1", segments[4]);
    path->count -= 2;
    memmove(segments + 3, segments + 5, (path->count - 3) * sizeof *segments);
    return ATTND_OK;
}

static bool matches(const char *pattern, const path_t *path) {
    for (size_t i = 0; i < path->count; i++) {
        if (i == MAX_SEGMENTS || *pattern++ != '/')
            return false;
        size_t length = strcspn(pattern, "/");
        const char *segment = path->segments[i];
        if (*pattern == '{' ? !*segment : strncmp(segment, pattern, length) != 0 || segment[length])
            return false;
        pattern += length;
    }
    return !*pattern;
}

static attnd_status_t find_route(flight_t *flight, const request_head_t *head, const path_t *path) {
    const char *method = strcmp(head->method, "HEAD") == 0 ? "GET" : head->method;
    for (const route_t *route = routes; route < routes + num_routes; route++) {
        if (strcmp(route->method, method) == 0 && matches(route->path, path)) {
            flight->route = route;
            return ATTND_OK;
        }
    }
    char allowed[32];
    text_t list = text_within(allowed, sizeof allowed);
    for (const route_t *route = routes; route < routes + num_routes; route++)
        if (matches(route->path, path) && !strstr(allowed, route->method))
            text_printf(&list, "%s%s%s", list.length ? ", " : "", route->method,
                        strcmp(route->method, "GET") == 0 ? ", HEAD" : "");
    if (list.length == 0)
        return FAIL(ATTND_NOT_FOUND, "there is no route %.*s; GET /openapi.json lists the routes",
                    (int)min64((int64_t)strcspn(head->target, "?"), 300), head->target);
    snprintf(flight->allow_header, sizeof flight->allow_header, "Allow: %s\r\n", allowed);
    return FAIL(ATTND_METHOD_NOT_ALLOWED, "the method is %s; this route takes %s", head->method,
                allowed);
}

static attnd_status_t take_variable(exchange_t *x, const char *variable, const char *value) {
    static const char *const nouns[] = {"cache", "tensor", "region"};
    if (strncmp(variable, "id}", 3) == 0) {
        if (parse_count(value, &x->seq_id) && x->seq_id <= KV_MAX_ID)
            return ATTND_OK;
        return INVALID("the sequence id is \"%.80s\"; use a whole number from 0 to %" PRId64, value,
                       KV_MAX_ID);
    }
    x->name = value;
    for (size_t i = 0; i < COUNT_OF(nouns); i++)
        if (strncmp(variable, nouns[i], strlen(nouns[i])) == 0)
            return check_name(nouns[i], value);
    return ATTND_OK;
}

static attnd_status_t take_variables(exchange_t *x, const char *pattern, const path_t *path) {
    for (size_t i = 0; i < path->count; i++, pattern += 1 + strcspn(pattern + 1, "/"))
        if (pattern[1] == '{')
            TRY(take_variable(x, pattern + 2, path->segments[i]));
    return ATTND_OK;
}

/* ---- The query ---- */

static int query_slot(const route_t *route, const char *key) {
    for (int i = 0; route->query && route->query[i] && i < MAX_QUERY_KEYS; i++)
        if (strcmp(route->query[i], key) == 0)
            return i;
    return -1;
}

static attnd_status_t refuse_query_key(const route_t *route, const char *key) {
    set_last_error("the query has the unknown parameter \"%.80s\"; this route takes %s", key,
                   route->query[0]);
    for (int i = 1; route->query[i]; i++)
        set_last_error("%s, %s", attnd_last_error(), route->query[i]);
    return ATTND_INVALID_ARGUMENT;
}

/* The protocol's clients may add a query to any request, so routes without one ignore it. */
static attnd_status_t take_query(flight_t *flight, char *query) {
    while (query && flight->route->query) {
        char *value = strsep(&query, "&"), *key = strsep(&value, "=");
        if (!*key && !value)
            continue;
        TRY(decode(key));
        int slot = query_slot(flight->route, key);
        if (slot < 0)
            return refuse_query_key(flight->route, key);
        if (flight->query[slot])
            return INVALID("the query has %s twice; give it once", key);
        if (value)
            TRY(decode(value));
        flight->query[slot] = value ? value : "";
    }
    return ATTND_OK;
}

const char *exchange_query(const exchange_t *x, const char *key) {
    int slot = query_slot(flight_of(x)->route, key);
    return slot < 0 ? NULL : flight_of(x)->query[slot];
}

attnd_status_t exchange_query_int(const exchange_t *x, const char *key, int64_t low, int64_t high,
                                  int64_t *value) {
    cJSON text = {.type = cJSON_String, .valuestring = (char *)exchange_query(x, key)};
    return text.valuestring ? json_as_int(&text, key, low, high, value) : ATTND_OK;
}

attnd_status_t exchange_query_number(const exchange_t *x, const char *key, double *value) {
    cJSON text = {.type = cJSON_String, .valuestring = (char *)exchange_query(x, key)};
    return text.valuestring ? json_as_number(&text, key, value) : ATTND_OK;
}

/* ---- The head ---- */

static attnd_status_t admit(const api_t *api, const route_t *route, const request_head_t *head) {
    if (api->has_failed && !route->is_probe)
        return FAIL(ATTND_DEVICE_ERROR, "%s", api_fault(api));
    if (head->over_limit && !route->is_probe)
        return FAIL(ATTND_OVERLOADED, "the daemon has as many connections as --max-connections "
                                      "allows; reuse one, or try again");
    if (route->needs_shm && !api->config.allow_shm)
        return FAIL(ATTND_FORBIDDEN, "shared memory is off; start the daemon with --allow-shm");
    return ATTND_OK;
}

static attnd_status_t route_request(flight_t *flight, const request_head_t *head) {
    exchange_t *x = &flight->x;
    if (log_enabled(LOG_DEBUG)) {
        flight->method = head->method;
        flight->target = arena_copy(&x->arena, head->target, strcspn(head->target, "?"));
    }
    char *query = arena_copy(&x->arena, head->target, strlen(head->target));
    if (!query)
        return ATTND_OUT_OF_MEMORY;
    path_t path;
    attnd_status_t routing = split_path(strsep(&query, "?"), &path);
    if (routing == ATTND_OK)
        routing = drop_version(&path);
    if (routing == ATTND_OK)
        routing = find_route(flight, head, &path);
    /* A stranger learns nothing, not even which routes exist. */
    TRY(access_check(&x->api->config, head, routing == ATTND_OK && flight->route->is_public));
    TRY(routing);
    TRY(admit(x->api, flight->route, head));
    TRY(take_variables(x, flight->route->path, &path));
    return take_query(flight, query);
}

void exchange_start(exchange_t *x, const request_head_t *head) {
    x->content_length = head->content_length;
    x->json_bytes = head->json_bytes;
    attnd_status_t status = route_request(flight_of(x), head);
    if (status == ATTND_OK)
        flight_run(x, flight_receive);
    else
        exchange_refuse(x, status);
}
