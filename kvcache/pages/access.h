/* One request's reads or writes of a layer: all of them happen, or none.
 *
 * kv_reserve checks every entry and takes the pages. The device then copies the shared pages that
 * are about to be written, and writes the rows. kv_commit makes that visible; kv_abort, allowed
 * while no row has been written, leaves no trace.
 *
 * So that a huge batch does not stall the loop, each call handles one group of entries. Call
 * kv_reserve until `num_reserved` is `num_entries`, and kv_commit or kv_abort until it is 0. A
 * refusal leaves its own group unreserved, and the earlier ones for kv_abort. */
#pragma once

#include "kvcache/pages/kv.h"

enum { KV_GROUP_ENTRIES = 8192 };

typedef struct {
    /* Set by the caller. */
    int64_t id;
    int32_t num_rows; /* query rows, and new KV rows of a write */
    int64_t start_pos;
    int64_t step; /* -1 for none */
    int64_t epoch;
    /* Set by kv_reserve. */
    bool at_fault; /* this entry is a cause of the refusal */
    bool is_new;
    int32_t shortest_layer; /* of an access to all layers */
    int32_t length;         /* of the layer, once the write is done */
    int32_t num_pages;      /* that the sequence holds meanwhile */
    sequence_t *sequence;   /* NULL for a write of no rows to an unknown id */
} kv_entry_t;

typedef struct {
    const kv_entry_t *entry;
    int32_t index; /* in its sequence's page list, which now has `to` there */
    int32_t from, to;
} kv_copy_t;

typedef struct {
    /* Set by the caller. Ids are distinct. */
    kv_entry_t *entries;
    int32_t num_entries;
    int32_t layer; /* KV_ALL_LAYERS for a lease, which only kv_check takes */
    bool writes;
    int32_t window; /* a query reads at most this many tokens up to its own; 0 for all */
    /* Zero at first, and set by kv_reserve. */
    const kv_t *kv;
    int32_t num_reserved;
    kv_copy_t *copies;
    size_t num_copies, copy_capacity;
} kv_access_t;

/* Only the checks of kv_reserve, for one group at most. Sets each entry's `sequence`. */
attnd_status_t kv_check(kv_t *kv, kv_access_t *access);

attnd_status_t kv_reserve(kv_t *kv, kv_access_t *access);
void kv_commit(kv_t *kv, kv_access_t *access);
void kv_abort(kv_t *kv, kv_access_t *access);
