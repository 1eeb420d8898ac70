/* The books of one paged KV cache: which sequence holds which pages, and how far each of its layers
 * reaches. No device memory is touched here. Loop thread only; the scheduler sees to it that a
 * sequence has one operation at a time. */
#pragma once

#include "core/list.h"
#include "core/map.h"
#include "kvcache/pages.h"

#define KV_MAX_ID (((int64_t)1 << 53) - 1)
enum { KV_MAX_LENGTH = 1 << 30, KV_MAX_LAYERS = 1024, KV_MAX_MIRRORS = 8 };

/* Where a copy of a sequence's page list is kept elsewhere. The books only lower `num_current`. */
typedef struct {
    uint64_t generation;
    int32_t start, capacity;
    int32_t num_current; /* this many leading entries are up to date */
} kv_mirror_t;

typedef struct {
    int32_t length;
    int64_t step; /* the last one written; 0 at first */
} kv_layer_t;

/* Read-only outside this folder. */
typedef struct sequence {
    int64_t id;
    int32_t *pages;
    int32_t num_pages; /* what the longest layer needs */
    size_t page_capacity;
    int64_t used_ns;
    link_t by_use;
    kv_mirror_t mirrors[KV_MAX_MIRRORS];
    kv_layer_t layers[];
} sequence_t;

typedef struct {
    int32_t page_size, num_layers;
    page_pool_t pool;
    map_t sequences;   /* id -> sequence_t */
    list_t by_use;     /* the longest idle first */
    size_t num_unborn; /* sequences that writes in flight will create */
    int64_t now_ns;    /* the time of the latest operation, set by the owner */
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

/* Gives a draft its id, replacing any sequence that has it. On success the books own it. */
attnd_status_t kv_publish(kv_t *kv, sequence_t *draft, int64_t id);

/* Ends a snapshot or a draft. Accepts NULL. */
void kv_discard(kv_t *kv, sequence_t *sequence);

/* Adds a saved sequence to books that have held nothing but such sequences. Across those calls,
 * pages must be numbered from 0 in order of first mention, and a number seen before is a shared
 * page. Anything else is refused. */
attnd_status_t kv_restore(kv_t *kv, int64_t id, const kv_layer_t *layers, const int32_t *pages,
                          int64_t num_pages);
