#include "scheduler/worker/tables.h"

#include <string.h>

attnd_status_t tables_init(tables_t *tables, memory_t *memory, int worker, size_t bytes) {
    *tables = (tables_t){.memory = memory, .worker = worker, .generation = 1};
    return memory_alloc(memory, "a worker's page table", bytes, &tables->block);
}

void tables_destroy(tables_t *tables) {
    if (tables->memory)
        memory_free(tables->memory, &tables->block);
}

void tables_forget(tables_t *tables) {
    tables->generation++;
    tables->used = 0;
}

static bool is_read(const kv_entry_t *entry) {
    return entry->num_rows > 0 && entry->length > 0;
}

static int64_t room_for(const kv_entry_t *entry) {
    return round_up(entry->num_pages + entry->num_pages / 2 + 8, 4);
}

static bool has_place(const tables_t *tables, const kv_entry_t *entry) {
    const kv_device_copy_t *copy = &entry->sequence->device_copies[tables->worker];
    return copy->generation == tables->generation && copy->capacity >= entry->num_pages;
}

static bool has_room(const tables_t *tables, kv_entry_t *const *entries, int32_t count) {
    int64_t wanted = tables->used;
    for (int32_t i = 0; i < count; i++)
        if (is_read(entries[i]) && !has_place(tables, entries[i]))
            wanted += room_for(entries[i]);
    return wanted <= (int64_t)(tables->block.bytes / sizeof(int32_t));
}

bool tables_place(tables_t *tables, kv_entry_t *const *entries, int32_t count, int32_t *starts) {
    if (!has_room(tables, entries, count)) {
        tables_forget(tables);
        if (!has_room(tables, entries, count))
            return false;
    }
    for (int32_t i = 0; i < count; i++) {
        const kv_entry_t *entry = entries[i];
        starts[i] = 0;
        if (!is_read(entry))
            continue;
        kv_device_copy_t *copy = &entry->sequence->device_copies[tables->worker];
        if (!has_place(tables, entry)) {
            *copy = (kv_device_copy_t){tables->generation, (int32_t)tables->used,
                                       (int32_t)room_for(entry), .num_current = 0};
            tables->used += copy->capacity;
        }
        starts[i] = copy->start;
    }
    return true;
}

attnd_status_t tables_upload(tables_t *tables, kv_entry_t *const *entries, int32_t count,
                             transfer_t *transfer) {
    for (int32_t i = 0; i < count; i++) {
        const kv_entry_t *entry = entries[i];
        if (!is_read(entry))
            continue;
        kv_device_copy_t *copy = &entry->sequence->device_copies[tables->worker];
        int32_t first = copy->num_current;
        if (first >= entry->num_pages)
            continue;
        TRY(transfer_gather_upload(transfer, (int32_t *)tables->block.data + copy->start + first,
                                   entry->sequence->pages + first,
                                   (size_t)(entry->num_pages - first) * sizeof(int32_t)));
        copy->num_current = entry->num_pages;
    }
    return ATTND_OK;
}

int64_t tables_pack(kv_entry_t *const *entries, int32_t count, int32_t *starts, int32_t *lists) {
    int64_t total = 0;
    for (int32_t i = 0; i < count; i++) {
        int32_t num_pages = is_read(entries[i]) ? entries[i]->num_pages : 0;
        starts[i] = (int32_t)min64(total, INT32_MAX);
        if (lists && num_pages)
            memcpy(lists + total, entries[i]->sequence->pages, (size_t)num_pages * sizeof *lists);
        total += num_pages;
    }
    return total;
}
