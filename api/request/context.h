/* The daemon as a request sees it: its settings and its parts. api.h creates it. */
#pragma once

#include "api/request/access.h"
#include "api/request/route.h"
#include "api/telemetry/telemetry.h"
#include "scheduler/scheduler.h"
#include "storage/state_dir.h"
#include "storage/tiers.h"

#include <stdatomic.h>

typedef struct {
    sched_config_t sched; /* its `wake` is called when api_poll has something to do */
    size_t max_body_bytes, max_inflight_bytes;
    access_config_t access;
    bool allow_shm;

    const char *const *weights;
    size_t num_weights;
    const char *stack_experts; /* or NULL */
    const char *spill_dir;     /* or NULL */
    size_t host_limit_bytes;   /* 0 for the default */
    const char *state_dir;     /* or NULL */

} api_config_t;

typedef struct {
    api_config_t config;
    const route_t *routes;
    size_t num_routes;
    sched_t *sched;
    store_t *store;
    state_dir_t *state_dir; /* or NULL */
    tiers_t tiers;
    telemetry_t telemetry;
    request_t *tracing;      /* the request that waits for a trace, or NULL */
    int64_t region_sweep_ns; /* when regions_poll is next due; 0 for never */

    list_t requests, spare_requests;
    list_t arrival_order; /* see request.h */
    list_t unblocked;     /* requests whose wait among those on a cache is over */
    int64_t connections;
    size_t staged_bytes; /* device memory of infer/staging.h */

    /* Network loops use these too, with the settings, the routes and store->buffers. */
    atomic_size_t inflight_bytes;
    atomic_bool draining, has_failed;
} api_t;
