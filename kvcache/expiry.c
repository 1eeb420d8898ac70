#include "kvcache/expiry.h"

enum { MOST_AT_ONCE = 256, RETRY_NS = 1000000000 };

int64_t expiry_due_ns(const cache_t *cache, int64_t used_ns) {
    return cache->config.ttl_s > 0 ? used_ns + 1 + (int64_t)(cache->config.ttl_s * 1e9) : INT64_MAX;
}

static int64_t sweep_cache(cache_t *cache, int64_t now_ns, attnd_status_t (*before_write)(void *),
                           void *context) {
    kv_t *kv = &cache->kv;
    kv->now_ns = now_ns;
    for (int swept = 0; kv->by_use.first; swept++) {
        sequence_t *oldest = CONTAINER_OF(kv->by_use.first, sequence_t, by_use);
        int64_t due_ns = expiry_due_ns(cache, oldest->used_ns);
        if (due_ns > now_ns || swept == MOST_AT_ONCE)
            return due_ns;
        if (map_get(&cache->queues, oldest->id))
            kv_touch(kv, oldest); /* a sequence that a job waits for is not idle */
        else if (before_write && before_write(context) != ATTND_OK)
            return now_ns + RETRY_NS;
        else
            kv_delete(kv, oldest->id);
    }
    return INT64_MAX;
}

int64_t expiry_sweep(const registry_t *caches, int64_t now_ns,
                     attnd_status_t (*before_write)(void *), void *context) {
    int64_t next_ns = INT64_MAX;
    for (size_t i = 0; i < caches->count; i++)
        next_ns = min64(next_ns, sweep_cache(caches->items[i], now_ns, before_write, context));
    return next_ns;
}
