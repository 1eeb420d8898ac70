/* The table of routes, from which requests are dispatched and /openapi.json is written. */
#pragma once

#include "api/exchange.h"

typedef enum {
    BODY_NONE,
    BODY_JSON,    /* parsed into x->json */
    BODY_TENSORS, /* an inference request, gathered into x->body */
    BODY_STREAM,  /* left for exchange_read */
} body_t;

typedef struct route {
    const char *method;
    /* Its variable parts are {op}, or the name of a {cache}, {tensor} or {region}, which become
     * x->name; and {id}, which becomes x->seq_id. */
    const char *path;
    step_t step;
    const char *id; /* in the metrics, and the OpenAPI operationId */
    const char *summary;
    /* Schemas in components.json. Without `reply`, `reply_type` is the reply's content type. */
    const char *reply, *request, *reply_type;
    body_t body;
    const char *const *query; /* the accepted keys, then NULL */
    bool is_public;           /* needs no key */
    bool is_probe;            /* answered even while the daemon stops or has too many connections */
    bool needs_shm;
} route_t;

extern const route_t routes[];
extern const size_t num_routes;

/* The first steps, by file. */

/* about.c */
attnd_status_t route_server_metadata(exchange_t *x);
attnd_status_t route_live(exchange_t *x);
attnd_status_t route_ready(exchange_t *x);
attnd_status_t route_model_ready(exchange_t *x);
attnd_status_t route_repository_index(exchange_t *x);

/* caches.c */
attnd_status_t route_list_caches(exchange_t *x);
attnd_status_t route_create_cache(exchange_t *x);
attnd_status_t route_get_cache(exchange_t *x);
attnd_status_t route_delete_cache(exchange_t *x);

/* sequences.c */
attnd_status_t route_list_sequences(exchange_t *x);
attnd_status_t route_get_sequence(exchange_t *x);
attnd_status_t route_delete_sequence(exchange_t *x);
attnd_status_t route_fork_sequence(exchange_t *x);
attnd_status_t route_truncate_sequence(exchange_t *x);

/* tensors.c */
attnd_status_t route_list_tensors(exchange_t *x);
attnd_status_t route_put_tensor(exchange_t *x);
attnd_status_t route_get_tensor(exchange_t *x);
attnd_status_t route_delete_tensor(exchange_t *x);
attnd_status_t route_get_tensor_data(exchange_t *x);

/* sequence_file.c */
attnd_status_t route_export_sequence(exchange_t *x);
attnd_status_t route_import_sequence(exchange_t *x);

/* weights.c */
attnd_status_t route_upload_tensors(exchange_t *x);
attnd_status_t route_stack_tensors(exchange_t *x);

/* regions.c */
attnd_status_t route_register_system_region(exchange_t *x);
attnd_status_t route_unregister_system_regions(exchange_t *x);
attnd_status_t route_list_system_regions(exchange_t *x);
attnd_status_t route_register_cuda_region(exchange_t *x);
attnd_status_t route_unregister_cuda_regions(exchange_t *x);
attnd_status_t route_list_cuda_regions(exchange_t *x);

/* stats.c, metrics.c, trace.c and openapi.c */
attnd_status_t route_model_stats(exchange_t *x);
attnd_status_t route_metrics(exchange_t *x);
attnd_status_t route_trace(exchange_t *x);
attnd_status_t route_openapi(exchange_t *x);
