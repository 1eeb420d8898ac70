/* Frees the sequences that have been idle for their cache's ttl_s. */
#pragma once

#include "kvcache/cache.h"

/* When a sequence of this cache that was last used at `used_ns` is due; INT64_MAX for never. */
int64_t expiry_due_ns(const cache_t *cache, int64_t used_ns);

/* Frees a bounded number, and returns when to call again. `before_write`, unless NULL, is asked
 * before each. */
int64_t expiry_sweep(const registry_t *caches, int64_t now_ns,
                     attnd_status_t (*before_write)(void *), void *context);
