/* GET /openapi.json: the table of routes, with the schemas and parameters of components.json. */
#include "api/ops/op.h"
#include "api/request/jobs.h"
#include "api/routes/routes.h"

#include <stdio.h>

static const char components[] = {
#include "components.inc"
    '\0'};

static void put_reference(text_t *text, const char *key, const char *section, const char *name) {
    char reference[96];
    snprintf(reference, sizeof reference, "#/components/%s/%.*s", section, (int)strcspn(name, "}"),
             name);
    json_begin_object(text, key);
    json_put_string(text, "$ref", reference);
    json_end_object(text);
}

static void put_content(text_t *text, const char *type, const char *schema) {
    json_begin_object(text, type);
    put_reference(text, "schema", "schemas", schema);
    json_end_object(text);
}

static void put_op_parameter(text_t *text) {
    json_begin_object(text, NULL);
    json_put_string(text, "name", "op");
    json_put_string(text, "in", "path");
    json_put_bool(text, "required", true);
    json_begin_object(text, "schema");
    json_put_string(text, "type", "string");
    json_begin_array(text, "enum");
    for (int op = 0; op < NUM_OPS; op++)
        json_put_string(text, NULL, ops[op]->name);
    json_end_array(text);
    json_end_object(text);
    json_end_object(text);
}

static void put_parameters(text_t *text, const route_t *route) {
    json_begin_array(text, "parameters");
    for (const char *at = route->path; (at = strchr(at, '{')); at++) {
        if (strncmp(at, "{op}", 4) == 0)
            put_op_parameter(text);
        else
            put_reference(text, NULL, "parameters", at + 1);
    }
    for (const char *const *key = route->query; key && *key; key++)
        put_reference(text, NULL, "parameters", *key);
    if (route->body == BODY_TENSORS)
        put_reference(text, NULL, "parameters", "json_length");
    json_end_array(text);
}

static void put_request(text_t *text, const route_t *route) {
    json_begin_object(text, "requestBody");
    json_begin_object(text, "content");
    if (route->request)
        put_content(text, CONTENT_JSON, route->request);
    if (route->body != BODY_JSON)
        put_content(text, CONTENT_BYTES, "Bytes");
    json_end_object(text);
    json_end_object(text);
}

static void put_responses(text_t *text, const route_t *route) {
    json_begin_object(text, "responses");
    json_begin_object(text, "200");
    json_put_string(text, "description", "Success");
    json_begin_object(text, "content");
    if (route->reply)
        put_content(text, CONTENT_JSON, route->reply);
    if (route->reply_type)
        put_content(text, route->reply_type, "Bytes");
    json_end_object(text);
    json_end_object(text);
    put_reference(text, "4XX", "responses", "Error");
    put_reference(text, "5XX", "responses", "Error");
    json_end_object(text);
}

static void put_operation(text_t *text, const route_t *route) {
    char method[8] = "";
    for (size_t i = 0; route->method[i]; i++)
        method[i] = (char)(route->method[i] - 'A' + 'a');
    json_begin_object(text, method);
    json_put_string(text, "operationId", route->id);
    json_put_string(text, "summary", route->summary);
    if (route->is_public)
        json_put_raw(text, "security", "[]");
    put_parameters(text, route);
    if (route->body != BODY_NONE)
        put_request(text, route);
    put_responses(text, route);
    json_end_object(text);
}

/* The rows of one path are next to each other. */
static void put_paths(text_t *text, const route_t *table, size_t count) {
    json_begin_object(text, "paths");

    for (size_t i = 0; i < count;) {
        const char *path = table[i].path;
        json_begin_object(text, path);
        for (; i < count && strcmp(table[i].path, path) == 0; i++)
            put_operation(text, &table[i]);
        json_end_object(text);
    }
    json_end_object(text);
}

attnd_status_t route_openapi(request_t *r) {
    text_t *text = &r->text;
    json_begin_object(text, NULL);
    json_put_string(text, "openapi", "3.1.0");
    json_begin_object(text, "info");
    json_put_string(text, "title", "attnd");
    json_put_string(text, "version", attnd_version());
    json_put_string(text, "description",
                    "Attention and grouped GEMM over the Open Inference Protocol. Each op is a "
                    "model, and /versions/1 may follow its name in a path.");
    json_end_object(text);
    if (r->api->config.access.key)
        json_put_raw(text, "security", "[{\"key\":[]}]");
    put_paths(text, r->api->routes, r->api->num_routes);
    json_put_raw(text, "components", components);
    json_end_object(text);
    return request_reply(r);
}
