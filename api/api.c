#include "api/api.h"

#include "api/request/jobs.h"
#include "api/routes/regions.h"
#include "api/routes/routes.h"
#include "api/routes/trace.h"
#include "core/alloc.h"
#include "core/log.h"
#include "storage/weights.h"

#include <sodium.h>

static void wake(void *context) {
    api_t *api = context;
    api->config.sched.wake(api->config.sched.context);
}

static attnd_status_t remove_saved_state(void *api) {
    return state_dir_remove_restored(((api_t *)api)->state_dir);
}

static attnd_status_t start(api_t *api) {
    const api_config_t *config = &api->config;
    sched_config_t sched_config = config->sched;
    sched_config.context = api;
    sched_config.wake = wake;
    sched_config.remove_saved_state = remove_saved_state;
    sched_config.has_disk_worker = config->spill_dir != NULL;
    if (sodium_init() < 0) /* which picks the fastest hash for this CPU */
        return FAIL(ATTND_IO_ERROR, "libsodium cannot start");
    api->routes = routes;
    api->num_routes = num_routes;
    TRY(telemetry_init(&api->telemetry, num_routes));
    TRY(sched_create(&sched_config, &api->sched));
    api->store = sched_store(api->sched);
    if (config->allow_shm)
        memory_share_pools(api->store->memory);
    TRY(state_dir_open(config->state_dir, api->store, &api->state_dir));
    TRY(tiers_open(&api->tiers, api->sched, config->spill_dir, config->host_limit_bytes));
    TRY(weights_load(api->store, config->weights, config->num_weights, config->stack_experts));
    for (size_t i = 0; i < api->store->caches.count; i++)
        tiers_write_behind(api->store->caches.items[i]);
    return ATTND_OK;
}

attnd_status_t api_create(const api_config_t *config, api_t **result) {
    api_t *api = mem_zalloc(1, sizeof *api);
    if (!api)
        return ATTND_OUT_OF_MEMORY;
    api->config = *config;
    attnd_status_t status = start(api);
    if (status == ATTND_OK)
        *result = api;
    else
        api_destroy(api);
    return status;
}

void api_destroy(api_t *api) {
    if (!api)
        return;
    requests_free(&api->spare_requests);
    state_dir_close(api->state_dir);
    sched_destroy(api->sched);
    tiers_close(&api->tiers);
    telemetry_free(&api->telemetry);
    mem_free(api);
}

attnd_status_t api_save(api_t *api) {
    return state_dir_save(api->state_dir, api->store);
}

static void fail_every_request(api_t *api) {
    api->has_failed = true;
    log_error("%s", api_fault(api));
    for (link_t *link = api->requests.first, *next; link; link = next) {
        next = link->next;
        request_refuse(LIST_ITEM(link, request_t, link),
                       FAIL(ATTND_DEVICE_ERROR, "%s", api_fault(api)));
    }
}

/* Of two waits, each of which is -1 for never. */
static int64_t sooner(int64_t a_ns, int64_t b_ns) {
    return a_ns < 0 || b_ns < 0 ? max64(a_ns, b_ns) : min64(a_ns, b_ns);
}

int64_t api_poll(api_t *api) {
    int64_t regions_ns = regions_poll(api), sched_ns = sched_poll(api->sched);
    while (requests_advance(api))
        sched_ns = sched_poll(api->sched);
    int64_t trace_ns = trace_poll(api);
    if (!api->has_failed && api_fault(api))
        fail_every_request(api);
    return sooner(sched_ns, sooner(trace_ns, regions_ns));
}

const char *api_fault(const api_t *api) {
    return sched_fault(api->sched);
}

void api_drain(api_t *api) {
    api->draining = true;
}

bool api_is_drained(const api_t *api) {
    for (link_t *link = api->requests.first; link; link = link->next)
        if (LIST_ITEM(link, request_t, link)->has_arrived)
            return false;
    return true;
}

bool api_is_idle(const api_t *api) {
    return api->requests.count + sched_load(api->sched).waiting + sched_load(api->sched).running ==
           0;
}
