/* The daemon as a request sees it: its settings and its parts. api.h creates it. */
#pragma once

#include "api/request/access.h"
#include "api/request/route.h"
#include "api/telemetry/telemetry.h"
#include "scheduler/scheduler.h"
#include "storage/state_dir.h"

typedef struct {
    const attnd_device_t *device;
    int num_workers;           /* 0 for the default */
    size_t memory_limit_bytes; /* 0 for the default */
    size_t max_body_bytes, max_inflight_bytes, max_queue;
    int64_t poll_us, launch_timeout_ms;

    access_config_t access;
    bool allow_shm;

    const char *const *weights;
    size_t num_weights;
    const char *stack_experts; /* or NULL */
    const char *state_dir;     /* or NULL */

    /* Called on other threads when api_poll has something to do. */
    void (*wake)(void *context);
    void *context;
} api_config_t;

typedef struct {
    api_config_t config;
    const route_t *routes;
    size_t num_routes;
    sched_t *sched;
    store_t *store;
    state_dir_t *state_dir; /* or NULL */
    telemetry_t telemetry;
    request_t *tracing; /* the request that waits for a trace, or NULL */

    list_t requests, spare_requests;
    list_t arrival_order; /* see request.h */
    size_t inflight_bytes;
    int64_t connections;
    bool draining, has_failed;
} api_t;
