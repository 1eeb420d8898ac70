#include "storage/tiers.h"

#include "core/alloc.h"
#include "core/host.h"
#include "core/log.h"
#include "kvcache/keys.h"
#include "storage/page_file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    /* Host memory is pinned as it is first needed, this much at a time. A cache with a disk has at
     * least one such chunk, through which its pages pass. */
    CHUNK_BYTES = 64 << 20,
    /* One task moves this much, which takes about a millisecond over PCIe. */
    SLICE_BYTES = 32 << 20,
    SLICE_PAGES = 256,
};

/* The copying of dirty pages into one tier from the one above. */
typedef struct {
    job_t job;
    struct cache_tiers *owner;
    tier_t tier;
    bool is_running, has_failed;
    int32_t count, num_copied;
    int32_t from[SLICE_PAGES], to[SLICE_PAGES];
    page_entry_t entries[SLICE_PAGES];
} spill_t;

typedef struct cache_tiers {
    tiers_t *shared;
    cache_t *cache;
    size_t slot_bytes; /* a page in all layers */
    page_pool_t host, disk;
    page_pool_t *pools[NUM_TIERS]; /* the disk's is NULL unless its files are open */
    size_t host_bytes, index_bytes;
    int32_t slots_per_chunk;
    char **chunks;
    page_file_t file;
    char *read_buffer; /* pinned; the disk worker's */
    bool is_abandoned;
    spill_t spills[NUM_TIERS];
    int64_t pages_written[NUM_TIERS], pages_read[NUM_TIERS];
} cache_tiers_t;

static const attnd_device_t *device_of(const cache_tiers_t *tiers) {
    return memory_device(tiers->cache->resource.memory);
}

static char *host_slot(const cache_tiers_t *tiers, int32_t slot) {
    return tiers->chunks[slot / tiers->slots_per_chunk] +
           (size_t)(slot % tiers->slots_per_chunk) * tiers->slot_bytes;
}

static int32_t slice_pages(const cache_tiers_t *tiers) {
    return (int32_t)min64(ceil_div(SLICE_BYTES, (int64_t)tiers->slot_bytes), SLICE_PAGES);
}

/* ---- Creating and destroying ---- */

static void destroy(cache_tiers_t *tiers) {
    for (int64_t i = 0;
         tiers->chunks && i < ceil_div(tiers->host.num_pages, tiers->slots_per_chunk); i++)
        device_free_pinned(device_of(tiers), tiers->chunks[i]);
    device_free_pinned(device_of(tiers), tiers->read_buffer);
    mem_free((void *)tiers->chunks);
    page_file_close(&tiers->file);
    page_pool_destroy(&tiers->host);
    page_pool_destroy(&tiers->disk);
    kv_refund(&tiers->cache->kv, tiers->index_bytes);
    tiers->shared->host_bytes -= tiers->host_bytes;
    tiers->cache->tiers = NULL;
    mem_free(tiers);
}

static attnd_status_t create_pool(cache_tiers_t *tiers, page_pool_t *pool, const char *field,
                                  int64_t bytes, int64_t slots) {
    if (slots < 1 || slots > INT32_MAX)
        return INVALID("%s is %" PRId64
                       ", and a page of this cache takes %zu; use 0, or room for 1 to %d pages",
                       field, bytes, tiers->slot_bytes, INT32_MAX);
    size_t index_bytes = (size_t)slots * INDEX_BYTES_PER_PAGE;
    TRY(kv_charge(&tiers->cache->kv, index_bytes));
    tiers->index_bytes += index_bytes;
    TRY(page_pool_init(pool, (int32_t)slots));
    pool->keeps_published = true;
    return page_pool_add_index(pool);
}

static attnd_status_t create_host(cache_tiers_t *tiers) {
    const cache_config_t *config = &tiers->cache->config;
    int64_t slots = config->host_bytes / (int64_t)tiers->slot_bytes;
    tiers->slots_per_chunk = (int32_t)max64(CHUNK_BYTES / (int64_t)tiers->slot_bytes, 1);
    if (config->disk_bytes)
        slots = max64(slots, min64(tiers->slots_per_chunk, tiers->disk.num_pages));
    size_t bytes = (size_t)slots * tiers->slot_bytes, promised = tiers->shared->host_bytes,
           limit = tiers->shared->host_limit_bytes;
    if (promised + bytes > limit)
        return FAIL(ATTND_OUT_OF_MEMORY,
                    "the cache needs %zu bytes of host memory, and %zu are free under the limit of "
                    "%zu; lower host_bytes, or raise --host-limit",
                    bytes, limit - promised, limit);
    tiers->shared->host_bytes += tiers->host_bytes = bytes;
    TRY(create_pool(tiers, &tiers->host, "host_bytes", config->host_bytes, slots));
    tiers->chunks =
        (char **)mem_zalloc((size_t)ceil_div(slots, tiers->slots_per_chunk), sizeof(char *));
    return tiers->chunks ? ATTND_OK : ATTND_OUT_OF_MEMORY;
}

static attnd_status_t create_disk(cache_tiers_t *tiers) {
    int64_t bytes = tiers->cache->config.disk_bytes;
    if (!tiers->shared->spill_dir)
        return INVALID("disk_bytes needs a folder; start the daemon with --spill-dir");
    TRY(create_pool(tiers, &tiers->disk, "disk_bytes", bytes,
                    (bytes - PAGE_INDEX_HEADER_BYTES) /
                        (int64_t)(tiers->slot_bytes + PAGE_RECORD_BYTES)));
    tiers->file.slot_bytes = tiers->slot_bytes;
    tiers->file.identity = key_of_config(&tiers->cache->config);
    return device_alloc_pinned(device_of(tiers), tiers->slot_bytes, (void **)&tiers->read_buffer);
}

attnd_status_t tiers_attach(tiers_t *shared, cache_t *cache) {
    const cache_config_t *config = &cache->config;
    if (!config->host_bytes && !config->disk_bytes)
        return ATTND_OK;
    cache_tiers_t *tiers = cache->tiers = mem_zalloc(1, sizeof *tiers);
    if (!tiers)
        return ATTND_OUT_OF_MEMORY;
    cache->destroy_tiers = destroy;
    tiers->shared = shared;
    tiers->cache = cache;
    tiers->slot_bytes = cache->page_bytes * (size_t)config->num_layers;
    tiers->pools[TIER_DEVICE] = &cache->kv.pool;
    tiers->pools[TIER_HOST] = &tiers->host;
    tiers->file = (page_file_t){.pages_fd = -1, .index_fd = -1};
    attnd_status_t status = config->disk_bytes ? create_disk(tiers) : ATTND_OK;
    if (status == ATTND_OK)
        status = create_host(tiers);
    if (status != ATTND_OK)
        destroy(tiers);
    return status;
}

void tiers_load_disk(cache_t *cache) {
    cache_tiers_t *tiers = cache->tiers;
    const char *folder = tiers->shared->spill_dir, *name = cache->named.name;
    if (page_file_open(&tiers->file, folder, name, &tiers->disk) == ATTND_OK)
        return;
    log_warning("the cache %s goes without its disk: cannot use %s/%s.index and .pages: %s", name,
                folder, name, attnd_last_error());
    page_file_close(&tiers->file);
}

void tiers_use_disk(cache_t *cache) {
    if (cache->tiers->file.pages_fd >= 0)
        cache->tiers->pools[TIER_DISK] = &cache->tiers->disk;
}

void tiers_abandon(cache_t *cache) {
    if (cache->tiers)
        cache->tiers->is_abandoned = true;
}

attnd_status_t tiers_remove_files(const tiers_t *tiers, const char *name) {
    if (page_file_remove(tiers->spill_dir, name) == ATTND_OK)
        return ATTND_OK;
    return FAIL(ATTND_IO_ERROR, "the cache is deleted, but its files in %s are not: %s",
                tiers->spill_dir, attnd_last_error());
}

prefix_t tiers_prefix(cache_t *cache, const page_key_t *keys, int32_t num_keys) {
    prefix_t prefix = {&cache->kv, {&cache->kv.pool}, keys, num_keys};
    if (cache->tiers)
        memcpy((void *)prefix.pools, (void *)cache->tiers->pools, sizeof prefix.pools);
    return prefix;
}

/* ---- Copying down ---- */

static attnd_status_t pin_chunk(cache_tiers_t *tiers, int32_t slot) {
    int32_t chunk = slot / tiers->slots_per_chunk;
    if (tiers->chunks[chunk])
        return ATTND_OK;
    int64_t slots =
        min64(tiers->slots_per_chunk, tiers->host.num_pages - chunk * tiers->slots_per_chunk);
    return device_alloc_pinned(device_of(tiers), (size_t)slots * tiers->slot_bytes,
                               (void **)&tiers->chunks[chunk]);
}

static attnd_status_t copy_to_host(job_t *job, transfer_t *transfer) {
    spill_t *spill = job->context;
    attnd_status_t status = ATTND_OK;
    for (int32_t i = 0; i < spill->count && status == ATTND_OK; i++)
        if ((status = pin_chunk(spill->owner, spill->to[i])) == ATTND_OK)
            status = cache_copy_page(spill->owner->cache, transfer, spill->from[i],
                                     host_slot(spill->owner, spill->to[i]), false);
    TRY(transfer_wait(transfer));
    spill->num_copied = status == ATTND_OK ? spill->count : 0;
    return status;
}

static attnd_status_t copy_to_disk(job_t *job, transfer_t *transfer) {
    (void)transfer;
    spill_t *spill = job->context;
    for (int32_t i = 0; i < spill->count; spill->num_copied = ++i)
        TRY(page_file_write(&spill->owner->file, spill->to[i], &spill->entries[i],
                            host_slot(spill->owner, spill->from[i])));
    return ATTND_OK;
}

static void end_spill(spill_t *spill) {
    cache_tiers_t *tiers = spill->owner;
    page_pool_t *from = tiers->pools[spill->tier - 1], *to = tiers->pools[spill->tier];
    for (int32_t i = 0; i < spill->count; i++) {
        page_entry_t *entry = &spill->entries[i];
        entry->is_reused = from->entries[spill->from[i]].is_reused;
        if (i < spill->num_copied && page_publish(to, spill->to[i], entry) &&
            spill->tier == TIER_HOST && tiers->pools[TIER_DISK] &&
            page_find(&tiers->disk, &entry->key) < 0)
            page_make_dirty(to, spill->to[i]);
        page_drop(to, spill->to[i]);
        page_clean(from, spill->from[i]);
    }
    tiers->pages_written[spill->tier] += spill->num_copied;
    spill->is_running = false;
}

static void after_spill(job_t *job) {
    spill_t *spill = job->context;
    cache_t *cache = spill->owner->cache;
    if (job->status != ATTND_OK && !spill->has_failed)
        log_warning("the cache %s loses pages that it cannot copy to %s: %s", cache->named.name,
                    spill->tier == TIER_HOST ? "host memory" : "its disk", job->message);
    spill->has_failed |= job->status != ATTND_OK;
    end_spill(spill);
    tiers_write_behind(cache);
    sched_retry_for_pages(spill->owner->shared->sched);
    named_release(cache);
}

/* Gives up on the oldest dirty pages, which can then be evicted. */
static void skip_dirty(cache_tiers_t *tiers, page_pool_t *pool, int32_t most) {
    for (int32_t page; most-- > 0 && (page = page_next_dirty(pool)) >= 0;)
        page_clean(pool, page);
    sched_retry_for_pages(tiers->shared->sched);
}

/* Whether the tier can take a page. Host memory fills up with pages on their way to a slow disk,
 * and those are given up rather than keep a request waiting. */
static bool make_room(cache_tiers_t *tiers, tier_t tier) {
    page_pool_t *pool = tiers->pools[tier];
    if (tier == TIER_HOST && pages_free(pool) == 0 &&
        sched_lacks_pages(tiers->shared->sched, tiers->cache))
        skip_dirty(tiers, pool, slice_pages(tiers));
    return pages_free(pool) > 0;
}

static void start_spill(cache_tiers_t *tiers, tier_t tier) {
    spill_t *spill = &tiers->spills[tier];
    page_pool_t *from = tiers->pools[tier - 1], *to = tiers->pools[tier];
    if (spill->is_running || !from->dirty.first)
        return;
    if (tiers->is_abandoned || !make_room(tiers, tier)) {
        /* A copy to the disk that is under way will make room; pages that matches hold may not. */
        if (tiers->is_abandoned || tier == TIER_DISK || !tiers->spills[TIER_DISK].is_running)
            skip_dirty(tiers, from, INT32_MAX);
        return;
    }
    spill->owner = tiers;
    spill->tier = tier;
    spill->is_running = true;
    spill->num_copied = 0;
    for (spill->count = 0;
         spill->count < slice_pages(tiers) && from->dirty.first && pages_free(to) > 0;
         spill->count++) {
        spill->from[spill->count] = page_next_dirty(from);
        spill->entries[spill->count] = from->entries[spill->from[spill->count]];
        spill->to[spill->count] = page_take(to);
    }
    spill->job = (job_t){.done = after_spill,
                         .context = spill,
                         .task = tier == TIER_HOST ? copy_to_host : copy_to_disk,
                         .waits_for_disk = tier == TIER_DISK};
    if (sched_submit(tiers->shared->sched, &spill->job) == ATTND_OK)
        named_hold(tiers->cache);
    else
        end_spill(spill);
}

void tiers_write_behind(cache_t *cache) {
    for (tier_t tier = TIER_DISK; cache->tiers && tier > TIER_DEVICE; tier--)
        if (cache->tiers->pools[tier])
            start_spill(cache->tiers, tier);
}

/* ---- Copying back ---- */

static attnd_status_t fetch_from_disk(fetch_t *fetch, int32_t slot, transfer_t *transfer) {
    cache_tiers_t *tiers = fetch->cache->tiers;
    if (page_file_read(&tiers->file, slot, &fetch->prefix.keys[fetch->next], tiers->read_buffer) !=
        ATTND_OK) {
        log_warning("the cache %s misses a page on its disk: %s", fetch->cache->named.name,
                    attnd_last_error());
        fetch->num_good = fetch->next;
        return ATTND_OK;
    }
    TRY(cache_copy_page(fetch->cache, transfer, fetch->draft->pages[fetch->next],
                        tiers->read_buffer, true));
    return transfer_wait(transfer);
}

attnd_status_t tiers_fetch(fetch_t *fetch, tier_t tier, transfer_t *transfer) {
    const cache_tiers_t *tiers = fetch->cache->tiers;
    attnd_status_t status = ATTND_OK;
    for (int32_t left = 4 * slice_pages(tiers);
         left > 0 && status == ATTND_OK && fetch->next < fetch->num_good; fetch->next++) {
        page_source_t source = fetch->sources[fetch->next - fetch->range.first];
        if (source.tier != tier)
            continue;
        left--;
        status = tier == TIER_DISK
                     ? fetch_from_disk(fetch, source.page, transfer)
                     : cache_copy_page(fetch->cache, transfer, fetch->draft->pages[fetch->next],
                                       host_slot(tiers, source.page), true);
    }
    TRY(transfer_wait(transfer));
    return status;
}

void tiers_end_fetch(fetch_t *fetch) {
    cache_tiers_t *tiers = fetch->cache->tiers;
    if (!tiers)
        return;
    for (int32_t i = fetch->range.first; i < fetch->num_good; i++)
        tiers->pages_read[fetch->sources[i - fetch->range.first].tier]++;
    if (fetch->num_good < fetch->range.end) {
        int32_t damaged = fetch->sources[fetch->num_good - fetch->range.first].page;
        if (page_entry(&tiers->disk, damaged))
            page_unpublish(&tiers->disk, damaged);
    }
    prefix_release(&fetch->prefix, fetch->range, fetch->sources);
}

tier_usage_t tiers_usage(const cache_t *cache, tier_t tier) {
    const cache_tiers_t *tiers = cache->tiers;
    const page_pool_t *pool = tier == TIER_DEVICE ? &cache->kv.pool
                              : tiers             ? tiers->pools[tier]
                                                  : NULL;
    int64_t bytes = (int64_t)cache->page_bytes * cache->config.num_layers;
    if (!pool)
        return (tier_usage_t){0};
    bool is_lower = tier != TIER_DEVICE;
    return (tier_usage_t){(int64_t)pool->by_key.count * bytes, pool->num_pages * bytes,
                          pool->num_evicted, is_lower ? tiers->pages_written[tier] * bytes : 0,
                          is_lower ? tiers->pages_read[tier] * bytes : 0};
}

/* ---- Starting ---- */

/* Host memory did not outlive the last daemon, so pages that are not on the disk go down again. */
static void resume(tiers_t *shared, cache_t *cache) {
    if (tiers_attach(shared, cache) != ATTND_OK)
        log_warning("the cache %s goes without its tiers: %s", cache->named.name,
                    attnd_last_error());
    if (!cache->tiers)
        return;
    if (cache->config.disk_bytes) {
        tiers_load_disk(cache);
        tiers_use_disk(cache);
    }
    page_pool_t *pool = &cache->kv.pool;
    for (int32_t page = 0; page < pool->num_touched; page++)
        if (page_entry(pool, page) &&
            page_find(&cache->tiers->disk, &pool->entries[page].key) < 0) {
            page_share(pool, page);
            page_make_dirty(pool, page);
            page_drop(pool, page);
        }
}

/* The lock is on a file of its own, so that the folder may also be the state's. */
static attnd_status_t lock_folder(tiers_t *tiers) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/.spill.lock", tiers->spill_dir);
    if (mkdir(tiers->spill_dir, 0700) == 0 || errno == EEXIST)
        tiers->lock_fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (tiers->lock_fd < 0)
        return FAIL(ATTND_IO_ERROR, "cannot write in the spill folder %s: %s", tiers->spill_dir,
                    strerror(errno));
    if (flock(tiers->lock_fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return FAIL(ATTND_CONFLICT, "another attnd uses the spill folder %s; give each its own",
                    tiers->spill_dir);
    return ATTND_OK;
}

attnd_status_t tiers_open(tiers_t *tiers, sched_t *sched, const char *spill_dir,
                          size_t host_limit_bytes) {
    *tiers = (tiers_t){sched, spill_dir, -1,
                       .host_limit_bytes =
                           host_limit_bytes ? host_limit_bytes : host_available_bytes() / 2};
    if (spill_dir)
        TRY(lock_folder(tiers));
    const registry_t *caches = &sched_store(sched)->caches;
    for (size_t i = 0; i < caches->count; i++)
        resume(tiers, caches->items[i]);
    return ATTND_OK;
}

void tiers_close(tiers_t *tiers) {
    if (tiers->sched && tiers->lock_fd >= 0)
        close(tiers->lock_fd);
}
