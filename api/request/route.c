#include "api/request/route.h"

#include "core/registry.h"
#include "kvcache/pages/kv.h"
#include "json/json.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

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

/* Splitting comes before decoding, so %2F never separates. */
attnd_status_t path_parse(char *text, path_t *path) {
    path->count = 0;
    if (*text++ != '/')
        return ATTND_OK;
    for (; text && path->count < MAX_SEGMENTS; path->count++) {
        char *segment = strsep(&text, "/");
        TRY(decode(segment));
        path->segments[path->count] = segment;
    }
    path->count += text != NULL;
    return drop_version(path);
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

attnd_status_t route_find(const route_t *routes, size_t count, const request_head_t *head,
                          const path_t *path, const route_t **found,
                          char allow_header[ALLOW_HEADER_BYTES]) {
    const char *method = strcmp(head->method, "HEAD") == 0 ? "GET" : head->method;
    for (const route_t *route = routes; route < routes + count; route++) {
        if (strcmp(route->method, method) == 0 && matches(route->path, path)) {
            *found = route;
            return ATTND_OK;
        }
    }
    char allowed[32];
    text_t list = text_within(allowed, sizeof allowed);
    for (const route_t *route = routes; route < routes + count; route++)
        if (matches(route->path, path) && !strstr(allowed, route->method))
            text_printf(&list, "%s%s%s", list.length ? ", " : "", route->method,
                        strcmp(route->method, "GET") == 0 ? ", HEAD" : "");
    if (list.length == 0)
        return FAIL(ATTND_NOT_FOUND, "there is no route %.*s; GET /openapi.json lists the routes",
                    (int)min64((int64_t)strcspn(head->target, "?"), 300), head->target);
    snprintf(allow_header, ALLOW_HEADER_BYTES, "Allow: %s\r\n", allowed);
    return FAIL(ATTND_METHOD_NOT_ALLOWED, "the method is %s; this route takes %s", head->method,
                allowed);
}

static attnd_status_t read_variable(const char *variable, const char *value, const char **name,
                                    int64_t *seq_id) {
    static const char *const nouns[] = {"cache", "tensor", "region"};
    bool is_lease = strncmp(variable, "lease}", 6) == 0;
    if (is_lease || strncmp(variable, "id}", 3) == 0) {
        if (parse_count(value, seq_id) && *seq_id <= KV_MAX_ID)
            return ATTND_OK;
        return INVALID("the %s id is \"%.80s\"; use a whole number from 0 to %" PRId64,
                       is_lease ? "lease" : "sequence", value, KV_MAX_ID);
    }
    *name = value;
    for (size_t i = 0; i < COUNT_OF(nouns); i++)
        if (strncmp(variable, nouns[i], strlen(nouns[i])) == 0)
            return check_name(nouns[i], value);
    return ATTND_OK;
}

attnd_status_t route_read_variables(const route_t *route, const path_t *path, const char **name,
                                    int64_t *seq_id) {
    const char *pattern = route->path;
    for (size_t i = 0; i < path->count; i++, pattern += 1 + strcspn(pattern + 1, "/"))
        if (pattern[1] == '{')
            TRY(read_variable(pattern + 2, path->segments[i], name, seq_id));
    return ATTND_OK;
}

/* ---- The query ---- */

/* The protocol's clients may add a query to any request, so routes without one ignore it. */
attnd_status_t route_read_query(const route_t *route, char *query,
                                const char *values[MAX_QUERY_KEYS]) {
    while (query && route->query) {
        char *value = strsep(&query, "&"), *key = strsep(&value, "=");
        if (!*key && !value)
            continue;
        attnd_status_t decoding = decode(key);
        int slot = json_find_key(route->query, key);
        if (slot < 0 && route->ignores_other_keys)
            continue;
        TRY(decoding);
        if (slot < 0) {
            set_last_error("the query has the unknown parameter \"%.80s\"; this route takes", key);
            return json_suggest_keys(route->query);
        }
        if (values[slot])
            return INVALID("the query has %s twice; give it once", key);
        if (value)
            TRY(decode(value));
        values[slot] = value ? value : "";
    }
    return ATTND_OK;
}
