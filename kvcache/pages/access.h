/* One request's reads or writes of a layer: all of them happen, or none.
 *
 * kv_reserve checks every entry and takes the pages. The device then copies the shared pages that
 * are about to be written, and writes the rows. kv_commit makes that visible; kv_abort, allowed
 * while no row has been written, leaves no trace. */
#pragma once

#include "kvcache/pages/kv.h"

typedef struct {
    /* Set by the caller. */
    int64_t id;
    int32_t num_rows; /* query rows, and new KV rows of a write */
    int64_t start_pos;
    int64_t step; /* -1 for none */
    /* Set by kv_reserve. */
    bool at_fault; /* this entry is a cause of the refusal */
    bool is_new;
    int32_t length;       /* of the layer, once the write is done */
    int32_t num_pages;    /* that the sequence holds meanwhile */
    sequence_t *sequence; /* NULL for a write of no rows to an unknown id */
} kv_entry_t;

typedef struct {
    sequence_t *sequence;
    int32_t index; /* in its page list, which now has `to` there */
    int32_t from, to;
} kv_copy_t;

typedef struct {
    /* Set by the caller. Ids are distinct. */
    kv_entry_t *entries;
    int32_t num_entries;
    int32_t layer;
    bool writes;
    /* Set by kv_reserve. */
    kv_copy_t *copies;
    size_t num_copies;
} kv_access_t;

attnd_status_t kv_reserve(kv_t *kv, kv_access_t *access);
void kv_commit(kv_t *kv, kv_access_t *access);
void kv_abort(kv_t *kv, kv_access_t *access);
