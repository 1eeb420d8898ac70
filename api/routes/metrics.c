/* GET /metrics, in Prometheus's text format. Names of caches need no escaping as label values. */
#include "api/routes/routes.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

static void put_family(text_t *text, const char *name, const char *type, const char *help) {
    text_printf(text, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void put_gauge(text_t *text, const char *name, const char *help, size_t value) {
    put_family(text, name, "gauge", help);
    text_printf(text, "%s %zu\n", name, value);
}

/* ---- Requests ---- */

/* Successes are there from the start, so that a rate has a zero to rise from. */
static void put_outcomes(text_t *text, const char *name, const char *label, const char *value,
                         const int64_t outcomes[STATUS_COUNT]) {
    for (int status = 0; status < STATUS_COUNT; status++)
        if (outcomes[status] > 0 || status == ATTND_OK)
            text_printf(text, "%s{%s=\"%s\",code=\"%s\"} %" PRId64 "\n", name, label, value,
                        attnd_status_name(status), outcomes[status]);
}

static void put_requests(text_t *text, const api_t *api) {
    const telemetry_t *stats = &api->telemetry;
    const char *name = "attnd_requests_total";
    put_family(text, name, "counter", "Inference requests answered, by op and outcome.");
    for (int op = 0; op < NUM_OPS; op++)
        put_outcomes(text, name, "op", ops[op]->name, stats->ops[op].outcomes);

    name = "attnd_http_requests_total";
    put_family(text, name, "counter", "All requests answered, by route and outcome.");
    for (size_t i = 0; i <= api->num_routes; i++)
        put_outcomes(text, name, "route", i < api->num_routes ? api->routes[i].id : "none",
                     stats->outcomes[i]);
}

typedef struct {
    const char *name, *help;
    size_t offset; /* within op_stats_t */
    const int64_t *bounds;
    double per_unit;
} histogram_family_t;

static const histogram_family_t histogram_families[] = {
    {"attnd_queue_seconds", "How long requests waited for a worker.",
     offsetof(op_stats_t, queue_ns), time_bounds_ns, 1e9},
    {"attnd_compute_seconds", "How long each request's launch was on the device.",
     offsetof(op_stats_t, compute_ns), time_bounds_ns, 1e9},
    {"attnd_batch_requests", "How many requests shared each launch.",
     offsetof(op_stats_t, batch_requests), batch_bounds, 1},
};

static void put_histogram(text_t *text, const histogram_family_t *family, const char *op,
                          const histogram_t *histogram) {
    const char *name = family->name;
    int64_t within = 0;
    for (int i = 0; i < HISTOGRAM_BOUNDS; i++) {
        within += histogram->buckets[i];
        text_printf(text, "%s_bucket{op=\"%s\",le=\"%g\"} %" PRId64 "\n", name, op,
                    (double)family->bounds[i] / family->per_unit, within);
    }
    text_printf(text, "%s_bucket{op=\"%s\",le=\"+Inf\"} %" PRId64 "\n", name, op, histogram->count);
    text_printf(text, "%s_sum{op=\"%s\"} %.15g\n", name, op,
                (double)histogram->sum / family->per_unit);
    text_printf(text, "%s_count{op=\"%s\"} %" PRId64 "\n", name, op, histogram->count);
}

static void put_histograms(text_t *text, const telemetry_t *stats) {
    for (size_t i = 0; i < COUNT_OF(histogram_families); i++) {
        const histogram_family_t *family = &histogram_families[i];
        put_family(text, family->name, "histogram", family->help);
        for (int op = 0; op < NUM_OPS; op++)
            if (stats->ops[op].queue_ns.count > 0)
                put_histogram(text, family, ops[op]->name,
                              (const void *)((const char *)&stats->ops[op] + family->offset));
    }
}

/* ---- What the daemon holds ---- */

static void put_caches(text_t *text, const registry_t *caches) {
    static const struct {
        const char *name, *type, *help;
    } families[] = {
        {"attnd_cache_pages", "gauge", "A cache's pages."},
        {"attnd_cache_free_pages", "gauge", "A cache's pages that no sequence holds."},
        {"attnd_cache_sequences", "gauge", "A cache's sequences."},
        {"attnd_cache_bytes", "gauge", "A cache's device memory."},
        {"attnd_cache_expired_sequences_total", "counter", "Sequences that ttl_s has deleted."},
        {"attnd_prefix_asked_tokens_total", "counter",
         "Tokens that matches with a target asked for."},
    };
    for (size_t family = 0; family < COUNT_OF(families); family++) {
        put_family(text, families[family].name, families[family].type, families[family].help);
        for (size_t i = 0; i < caches->count; i++) {
            const cache_t *cache = caches->items[i];
            size_t values[] = {
                (size_t)cache->config.num_pages, (size_t)pages_unheld(&cache->kv.pool),
                cache->kv.sequences.count,       cache->bytes,
                (size_t)cache->num_expired,      (size_t)cache->asked_tokens};
            text_printf(text, "%s{cache=\"%s\"} %zu\n", families[family].name, cache->named.name,
                        values[family]);
        }
    }
}

static void put_tiers(text_t *text, const registry_t *caches) {
    static const char *const tiers[NUM_TIERS] = {"device", "host", "disk"};
    static const struct {
        const char *name, *type, *help;
    } families[] = {
        {"attnd_prefix_hit_tokens_total", "counter", "Tokens that matches with a target found."},
        {"attnd_prefix_used_bytes", "gauge", "Published pages."},
        {"attnd_prefix_limit_bytes", "gauge", "Room for pages."},
        {"attnd_prefix_evicted_pages_total", "counter", "Published pages that made room."},
        {"attnd_prefix_written_bytes_total", "counter", "Bytes copied down to a tier."},
        {"attnd_prefix_read_bytes_total", "counter", "Bytes copied from a tier to the device."},
    };
    for (size_t family = 0; family < COUNT_OF(families); family++) {
        put_family(text, families[family].name, families[family].type, families[family].help);
        for (size_t i = 0; i < caches->count * NUM_TIERS; i++) {
            const cache_t *cache = caches->items[i / NUM_TIERS];
            tier_usage_t usage = tiers_usage(cache, (tier_t)(i % NUM_TIERS));
            int64_t values[] = {cache->hit_tokens[i % NUM_TIERS],
                                usage.used_bytes,
                                usage.limit_bytes,
                                usage.evicted_pages,
                                usage.written_bytes,
                                usage.read_bytes};
            if (cache->kv.pool.entries && usage.limit_bytes)
                text_printf(text, "%s{cache=\"%s\",tier=\"%s\"} %" PRId64 "\n",
                            families[family].name, cache->named.name, tiers[i % NUM_TIERS],
                            values[family]);
        }
    }
}

static void put_holdings(text_t *text, const api_t *api) {
    const store_t *store = api->store;
    size_t tensor_bytes = 0;
    for (size_t i = 0; i < store->tensors.count; i++)
        tensor_bytes += ((const tensor_t *)store->tensors.items[i])->bytes;
    sched_load_t load = sched_load(api->sched);

    put_caches(text, &store->caches);
    put_tiers(text, &store->caches);
    put_gauge(text, "attnd_tensors", "Resident tensors.", store->tensors.count);
    put_gauge(text, "attnd_tensor_bytes", "The device memory of resident tensors.", tensor_bytes);
    put_gauge(text, "attnd_regions", "Registered shared-memory regions.", store->regions.count);
    put_gauge(text, "attnd_sequence_memory_used_bytes", "Host memory of sequences and page lists.",
              store->page_tables.used_bytes);
    put_gauge(text, "attnd_sequence_memory_limit_bytes", "--sequence-memory.",
              store->page_tables.limit_bytes);
    put_gauge(text, "attnd_memory_used_bytes", "Device memory in use.", memory_used(store->memory));
    put_gauge(text, "attnd_memory_limit_bytes", "--memory-limit.", memory_limit(store->memory));
    put_gauge(text, "attnd_inflight_bytes", "Bodies and replies held now.", api->inflight_bytes);
    put_gauge(text, "attnd_inflight_limit_bytes", "--max-inflight.",
              api->config.max_inflight_bytes);
    put_gauge(text, "attnd_waiting_jobs", "Jobs in the queue.", load.waiting);
    put_gauge(text, "attnd_running_jobs", "Jobs with a worker.", load.running);
    put_gauge(text, "attnd_connections", "Open connections.", (size_t)api->connections);
}

/* ---- The process ---- */

static void put_resident_memory(text_t *text) {
    size_t pages;
    FILE *file = fopen("/proc/self/statm", "re");
    if (file && fscanf(file, "%*s %zu", &pages) == 1) /* NOLINT(cert-err34-c): the kernel's own */
        put_gauge(text, "process_resident_memory_bytes", "Resident host memory.",
                  pages * (size_t)sysconf(_SC_PAGESIZE));
    if (file)
        fclose(file);
}

static void put_process(text_t *text, const api_t *api) {
    put_family(text, "attnd_build_info", "gauge", "The version, and the first kernel family.");
    text_printf(text, "attnd_build_info{version=\"%s\",kernels=\"%s\"} 1\n", attnd_version(),
                attnd_device_family(api->store->device));
    put_family(text, "process_start_time_seconds", "gauge", "When the daemon started.");
    text_printf(text, "process_start_time_seconds %.3f\n",
                (double)api->telemetry.started_unix_ms / 1000);

    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    put_family(text, "process_cpu_seconds_total", "counter", "CPU time of all threads.");
    text_printf(text, "process_cpu_seconds_total %.6f\n",
                (double)used.tv_sec + (double)used.tv_nsec / 1e9);
    put_resident_memory(text);
}

attnd_status_t route_metrics(request_t *r) {
    put_requests(&r->text, r->api);
    put_histograms(&r->text, &r->api->telemetry);
    put_holdings(&r->text, r->api);
    put_process(&r->text, r->api);
    return request_reply_as(r, "text/plain; version=0.0.4; charset=utf-8");
}
