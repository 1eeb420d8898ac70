/* Frees the sequences that have been idle for their cache's ttl_s. */
#pragma once

#include "kvcache/cache.h"

/* When a sequence of this cache that was last used at `used_ns` is due; INT64_MAX for never. */
int64_t expiry_due_ns(const cache_t *cache, int64_t used_ns);

/* Frees a bounded number, and lowers `*next_ns` to when to call again. It fails only as
 * kv_may_change does. */
attnd_status_t expiry_sweep(cache_t *cache, int64_t now_ns, int64_t *next_ns);
