/* The table of routes, from which requests are dispatched and /openapi.json is written. */
#pragma once

#include "api/request/request.h"

extern const route_t routes[];
extern const size_t num_routes;

/* The first steps, by file. */

/* models.c */
attnd_status_t route_model_metadata(request_t *r);
attnd_status_t route_model_config(request_t *r);

/* about.c */
attnd_status_t route_server_metadata(request_t *r);
attnd_status_t route_live(request_t *r);
attnd_status_t route_ready(request_t *r);
attnd_status_t route_model_ready(request_t *r);
attnd_status_t route_repository_index(request_t *r);

/* caches.c */
attnd_status_t route_list_caches(request_t *r);
attnd_status_t route_create_cache(request_t *r);
attnd_status_t route_get_cache(request_t *r);
attnd_status_t route_delete_cache(request_t *r);

/* sequences.c */
attnd_status_t route_list_sequences(request_t *r);
attnd_status_t route_get_sequence(request_t *r);
attnd_status_t route_delete_sequence(request_t *r);
attnd_status_t route_fork_sequence(request_t *r);
attnd_status_t route_truncate_sequence(request_t *r);
attnd_status_t route_claim_sequence(request_t *r);

/* prefixes.c */
attnd_status_t route_publish_sequence(request_t *r);
attnd_status_t route_match_prefix(request_t *r);

/* leases.c */
attnd_status_t route_map_cache(request_t *r);
attnd_status_t route_take_lease(request_t *r);
attnd_status_t route_commit_lease(request_t *r);
attnd_status_t route_abort_lease(request_t *r);

/* tensors.c */
attnd_status_t route_list_tensors(request_t *r);
attnd_status_t route_put_tensor(request_t *r);
attnd_status_t route_get_tensor(request_t *r);
attnd_status_t route_delete_tensor(request_t *r);
attnd_status_t route_get_tensor_data(request_t *r);

/* sequence_file.c */
attnd_status_t route_export_sequence(request_t *r);
attnd_status_t route_import_sequence(request_t *r);

/* weights.c */
attnd_status_t route_upload_tensors(request_t *r);
attnd_status_t route_stack_tensors(request_t *r);

/* regions.c */
attnd_status_t route_register_system_region(request_t *r);
attnd_status_t route_unregister_regions(request_t *r);
attnd_status_t route_list_regions(request_t *r);
attnd_status_t route_register_cuda_region(request_t *r);

/* stats.c, metrics.c, trace.c and openapi.c */
attnd_status_t route_model_stats(request_t *r);
attnd_status_t route_metrics(request_t *r);
attnd_status_t route_trace(request_t *r);
attnd_status_t route_openapi(request_t *r);
