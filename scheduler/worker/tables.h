/* A worker's copy of page lists in device memory, so that a launch uploads only what has changed.
 *
 * Lists are laid end to end with room to grow, and none is ever freed: when the table is full it
 * starts a new generation, which outdates every list at once. Each worker has a table of its own
 * and changes it between its own launches, so no launch ever sees its list move. */
#pragma once

#include "kvcache/pages/access.h"
#include "tensors/memory.h"
#include "tensors/transfer.h"

typedef struct {
    memory_t *memory;
    block_t block;
    int worker; /* indexes each sequence's `device_copies` */
    uint64_t generation;
    int64_t used; /* entries */
} tables_t;

attnd_status_t tables_init(tables_t *tables, memory_t *memory, int worker, size_t bytes);
void tables_destroy(tables_t *tables);

/* Gives each entry's list a place, and writes where it starts to `starts`. False if the table is
 * too small for them. */
bool tables_place(tables_t *tables, kv_entry_t *const *entries, int32_t count, int32_t *starts);

/* Brings those lists up to date. If the copies are then not launched, call tables_forget. */
attnd_status_t tables_upload(tables_t *tables, kv_entry_t *const *entries, int32_t count,
                             transfer_t *transfer);
void tables_forget(tables_t *tables);

/* For a batch that does without the table: writes the lists end to end to `lists`, unless it is
 * NULL, and where each starts to `starts`. Returns their total length. */
int64_t tables_pack(kv_entry_t *const *entries, int32_t count, int32_t *starts, int32_t *lists);
