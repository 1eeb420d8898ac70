/* A prefix cache's tiers below the device: pinned host memory, and then the disk. Loop thread,
 * unless a function says otherwise.
 *
 * Published pages are copied down in the background, so that evicting one costs nothing. A failure
 * of either tier only loses pages, and a match then misses them. */
#pragma once

#include "scheduler/scheduler.h"

/* What the tiers of all caches share. */
typedef struct {
    sched_t *sched;
    const char *spill_dir; /* or NULL */
    int lock_fd;
    size_t host_limit_bytes;
    atomic_size_t host_bytes; /* promised to caches */
} tiers_t;

/* Creates and locks `spill_dir`, if there is one, and gives the restored caches their tiers. A
 * `host_limit_bytes` of 0 is half of what is available. `tiers_close` accepts a failure's result.
 */
attnd_status_t tiers_open(tiers_t *tiers, sched_t *sched, const char *spill_dir,
                          size_t host_limit_bytes);
void tiers_close(tiers_t *tiers);

/* Not on the loop thread. Gives a new cache the tiers that its configuration asks for. */
attnd_status_t tiers_attach(tiers_t *tiers, cache_t *cache);

/* A cache with disk_bytes uses the disk once it is registered: call the first on the disk worker,
 * and then the second. If the files cannot be used, it logs that and goes on without them. */
void tiers_load_disk(cache_t *cache);
void tiers_use_disk(cache_t *cache);

/* The cache has left the registry: nothing more is copied down. Then remove its files, on the disk
 * worker. */
void tiers_abandon(cache_t *cache);
attnd_status_t tiers_remove_files(const tiers_t *tiers, const char *name);

/* The cache's page table and pools, for pages/prefix.h. */
prefix_t tiers_prefix(cache_t *cache, const page_key_t *keys, int32_t num_keys);

/* Starts copying dirty pages down. Call it after publishing. */
void tiers_write_behind(cache_t *cache);

/* Bringing a draft's pages back to the device. */
typedef struct {
    cache_t *cache;
    prefix_t prefix;
    page_range_t range;
    page_source_t *sources;
    sequence_t *draft;
    int32_t next;     /* in the draft's list */
    int32_t num_good; /* pages before the first that cannot be read; range.end at first */
} fetch_t;

/* A task's slice: copies some of the pages whose source is `tier`, from `next` on, and advances
 * that as far as `num_good`. */
attnd_status_t tiers_fetch(fetch_t *fetch, tier_t tier, transfer_t *transfer);

/* Forgets a damaged page, and lets go of the sources. */
void tiers_end_fetch(fetch_t *fetch);

typedef struct {
    int64_t used_bytes, limit_bytes, evicted_pages, written_bytes, read_bytes;
} tier_usage_t;
tier_usage_t tiers_usage(const cache_t *cache, tier_t tier);
