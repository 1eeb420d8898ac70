/* What a route is, and how a method and a URL select one from a table. */
#pragma once

#include "api/request/transport.h"

/* One step of a route's handler; see request.h. */
typedef attnd_status_t (*step_t)(request_t *r);

/* Larger JSON is parsed on another thread. */
enum { MAX_JSON_ON_LOOP_BYTES = 8 * KIB };

typedef enum {
    BODY_NONE,
    BODY_JSON,    /* parsed into r->json */
    BODY_TENSORS, /* an inference request, gathered into r->body */
    BODY_STREAM,  /* left for request_read */
} body_t;

typedef struct {
    const char *method;
    /* Its variable parts are {op}, or the name of a {cache}, {tensor} or {region}, which become
     * r->name; and {id} or {lease}, which becomes r->seq_id. */
    const char *path;
    step_t step;
    /* Optional. Told on the owner loop of each further chunk of a large gathered body whose length
     * is known. r->body no longer moves. */
    step_t on_progress;
    const char *id; /* in the metrics, and the OpenAPI operationId */
    const char *summary;
    /* Schemas in components.json. Without `reply`, `reply_type` is the reply's content type. */
    const char *reply, *request, *reply_type;
    body_t body;
    const char *const *query; /* the accepted keys, then NULL */
    bool ignores_other_keys;  /* as it did before it took a query */
    bool takes_prompt;        /* may hold a long list, and no other request waits for its parse */
    bool is_public;           /* needs no key */
    bool is_probe;            /* answered even while the daemon stops or has too many connections */
    bool needs_shm, needs_unix;
} route_t;

enum { MAX_SEGMENTS = 8, MAX_QUERY_KEYS = 6, ALLOW_HEADER_BYTES = 48 };

typedef struct {
    const char *segments[MAX_SEGMENTS];
    size_t count; /* more than MAX_SEGMENTS matches nothing */
} path_t;

/* Splits and decodes a URL's path in place. */
attnd_status_t path_parse(char *text, path_t *path);

/* The first of `routes` that matches. With ATTND_METHOD_NOT_ALLOWED, `allow_header` is filled. */
attnd_status_t route_find(const route_t *routes, size_t count, const request_head_t *head,
                          const path_t *path, const route_t **route,
                          char allow_header[ALLOW_HEADER_BYTES]);

/* Checks the variable parts of a path that matches `route`. */
attnd_status_t route_read_variables(const route_t *route, const path_t *path, const char **name,
                                    int64_t *seq_id);

/* Decodes `query` in place, and puts each value at its key's place in route->query. */
attnd_status_t route_read_query(const route_t *route, char *query,
                                const char *values[MAX_QUERY_KEYS]);
