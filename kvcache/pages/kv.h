/* The page table of one KV cache: which pages each sequence holds, and how long each of its layers
 * is. Nothing here touches device memory.
 *
 * These functions are for the loop thread, and the scheduler gives a sequence one operation at a
 * time. While a job runs, its worker reads its sequences' `pages` and writes `device_copies`. */
#pragma once

#include "core/list.h"
#include "core/map.h"
#include "kvcache/pages/pool.h"

#define KV_MAX_ID (((int64_t)1 << 53) - 1)
enum { KV_MAX_LENGTH = 1 << 30, KV_MAX_LAYERS = 1024, KV_MAX_DEVICE_COPIES = 8 };

/* Where one worker keeps a sequence's page list on the device. Changing a page lowers
 * `num_current`, so the worker uploads the list from there. */
typedef struct {
    uint64_t generation;
    int32_t start, capacity;
    int32_t num_current; /* this many leading entries are up to date */
} kv_device_copy_t;

typedef struct {
    int32_t length;
    int64_t step; /* the last one written; 0 at first */
} kv_layer_t;

/* Read-only outside this folder, but for `device_copies`. */
typedef struct sequence {
    int64_t id;
    int32_t *pages;
    int32_t num_pages; /* what the longest layer needs */
    size_t page_capacity;
    int64_t used_ns;
    link_t by_use;
    kv_device_copy_t device_copies[KV_MAX_DEVICE_COPIES];
    kv_layer_t layers[];
} sequence_t;

typedef struct {
    int32_t page_size, num_layers;
    int32_t max_cut_tokens; /* how far back from its end a layer can be cut */
    page_pool_t pool;
    map_t sequences;    /* id -> sequence_t */
    list_t by_use;      /* the longest idle first */
    size_t num_pending; /* sequences that writes in flight will create */
    int64_t now_ns;     /* the time of the latest operation, set by the owner */
} kv_t;

/* `kv_destroy` accepts what a failed `kv_init` leaves. */
attnd_status_t kv_init(kv_t *kv, int32_t num_pages, int32_t page_size, int32_t num_layers);
void kv_destroy(kv_t *kv);

attnd_status_t kv_find(const kv_t *kv, int64_t id, sequence_t **sequence);

/* The lowest ids above `after`, rising; returns how many, at most `limit`. */
size_t kv_list(const kv_t *kv, int64_t after, size_t limit, int64_t *ids);

/* Marks a sequence as used now. */
void kv_touch(kv_t *kv, sequence_t *sequence);

/* A `length` of -1 is the whole sequence. A fork's steps start again from 0. */
attnd_status_t kv_fork(kv_t *kv, int64_t id, int64_t to, int64_t length);
attnd_status_t kv_truncate(kv_t *kv, int64_t id, int64_t length);
attnd_status_t kv_delete(kv_t *kv, int64_t id);

/* ---- Sequences with no id, which hold pages for an export or an import in progress ---- */

/* Shares the pages of `id`, so its rows stay as they are now whatever happens to `id`. */
attnd_status_t kv_snapshot(kv_t *kv, int64_t id, sequence_t **snapshot);

/* Takes new pages for layers of these lengths, for the caller to fill. */
attnd_status_t kv_draft(kv_t *kv, const kv_layer_t *layers, sequence_t **draft);

/* Gives a draft its id, replacing any sequence that has it. On success the table owns it. */
attnd_status_t kv_install(kv_t *kv, sequence_t *draft, int64_t id);

/* Ends a snapshot or a draft. Accepts NULL. */
void kv_discard(kv_t *kv, sequence_t *sequence);

/* Adds a saved sequence to a table that has held nothing but such sequences. Across those calls,
 * pages must be numbered from 0 in order of first mention, and a number seen before is a shared
 * page. Anything else is refused. */
attnd_status_t kv_restore(kv_t *kv, int64_t id, const kv_layer_t *layers, const int32_t *pages,
                          int64_t num_pages);

/* ---- For the files of this folder ---- */

/* An empty sequence that the table does not list yet; NULL when memory is short. */
sequence_t *sequence_create(const kv_t *kv);

/* Makes room in the table for one more id, and lists a sequence there. */
attnd_status_t sequence_make_room(kv_t *kv);
void sequence_enter(kv_t *kv, sequence_t *sequence, int64_t id);

/* Refuses to cut a layer of `length` tokens back to `to` if the cache's kind cannot. */
attnd_status_t sequence_check_cut(const kv_t *kv, int64_t id, int32_t length, int64_t to);

/* Drops the pages that no layer reaches any more. */
void sequence_trim(kv_t *kv, sequence_t *sequence);

/* Notes that the page list has changed from `index` on. */
void sequence_changed_from(sequence_t *sequence, int32_t index);
