#include "kvcache/expiry.h"

#include "kvcache/pages/lifecycle.h"

enum { MOST_AT_ONCE = 256 };

int64_t expiry_due_ns(const cache_t *cache, int64_t used_ns) {
    return cache->config.ttl_s > 0 ? used_ns + 1 + (int64_t)(cache->config.ttl_s * 1e9) : INT64_MAX;
}

attnd_status_t expiry_sweep(cache_t *cache, int64_t now_ns, int64_t *next_ns) {
    kv_t *kv = &cache->kv;
    kv->now_ns = now_ns;
    for (int swept = 0; kv->by_use.first; swept++) {
        sequence_t *oldest = CONTAINER_OF(kv->by_use.first, sequence_t, by_use);
        int64_t due_ns = expiry_due_ns(cache, oldest->used_ns);
        if (due_ns > now_ns || swept == MOST_AT_ONCE || cache->num_joining) {
            *next_ns = min64(*next_ns, due_ns);
            break;
        }
        if (oldest->lease || map_get(&cache->queues, oldest->id)) {
            kv_touch(kv, oldest); /* it is not idle */
        } else {
            TRY(kv_delete(kv, oldest->id, -1));
            cache->num_expired++;
        }
    }
    return ATTND_OK;
}
