#include "scheduler/worker/append.h"

#include "scheduler/worker/operands.h"

enum { MOST_COPIED_ROWS = 512 };

static int32_t count_rows(const batch_t *batch) {
    return batch->paged.qo_indptr[batch->paged.batch_size];
}

static const operand_t *new_rows(const job_t *job, int part) {
    return &job->operands[job->new_rows[part]];
}

append_method_t append_method(const batch_t *batch) {
    const job_t *first = batch->jobs[0];
    if (!first->cache || !first->access.writes || count_rows(batch) == 0)
        return APPEND_NOTHING;
    if (first->cache->kv.has_checkpoints)
        return APPEND_BY_OP;
    if (first->new_rows_dtype != first->cache->config.dtype || count_rows(batch) > MOST_COPIED_ROWS)
        return APPEND_BY_KERNEL;
    for (int j = 0; j < batch->num_jobs; j++)
        for (int part = 0; part < batch->jobs[j]->cache->num_parts; part++)
            if (!operand_address(batch, new_rows(batch->jobs[j], part)))
                return APPEND_BY_KERNEL;
    return APPEND_BY_COPY;
}

attnd_status_t append_stage_slots(batch_t *batch) {
    int64_t *slots = batch_stage(batch, SECTION_SLOTS, (size_t)count_rows(batch) * sizeof *slots);
    if (!slots)
        return ATTND_OUT_OF_MEMORY;
    int64_t page_size = batch->paged.page_size;
    for (int j = 0; j < batch->num_jobs; j++)
        for (int32_t i = 0; i < batch->jobs[j]->access.num_entries; i++) {
            const kv_entry_t *entry = &batch->jobs[j]->access.entries[i];
            for (int32_t at = entry->length - entry->num_rows; at < entry->length; at++)
                *slots++ = entry->sequence->pages[at / page_size] * page_size + at % page_size;
        }
    return ATTND_OK;
}

static attnd_status_t copy_shared_pages(const job_t *job, transfer_t *transfer) {
    const cache_t *cache = job->cache;
    for (size_t i = 0; i < job->access.num_copies; i++)
        for (int32_t layer = 0; layer < cache->kv.num_layers; layer++)
            TRY(transfer_gather(transfer, cache_page(cache, layer, job->access.copies[i].to),
                                cache_page(cache, layer, job->access.copies[i].from),
                                cache->page_bytes));
    return ATTND_OK;
}

static attnd_status_t copy_rows(const job_t *job, int part, const char *from,
                                transfer_t *transfer) {
    size_t row_bytes = job->cache->parts[part].row_bytes;
    for (int32_t i = 0; i < job->access.num_entries; i++) {
        const kv_entry_t *entry = &job->access.entries[i];
        for (int32_t at = entry->length - entry->num_rows; at < entry->length; at++) {
            char *to = cache_row(job->cache, entry->sequence, job->access.layer, part, at);
            TRY(transfer_gather(transfer, to, from, row_bytes));
            from += row_bytes;
        }
    }
    return ATTND_OK;
}

static attnd_status_t launch_append(const batch_t *batch) {
    const job_t *first = batch->jobs[0];
    attnd_kv_append_t append = {
        .dtype = first->new_rows_dtype,
        .kv_dtype = first->cache->config.dtype,
        .num_tokens = count_rows(batch),
        .num_heads = first->cache->parts[PART_K].type.heads,
        .k_dim = first->cache->parts[PART_K].type.dim,
        .v_dim = first->cache->parts[PART_V].type.dim,
        .page_size = batch->paged.page_size,
        .k_scale = batch->scales[PART_K],
        .v_scale = batch->scales[PART_V],
        .slots = batch->data[SECTION_SLOTS],
        .k = {.data = batch->data[first->new_rows[PART_K]]},
        .v = {.data = batch->data[first->new_rows[PART_V]]},
        .k_pool = batch->pools[PART_K],
        .v_pool = batch->pools[PART_V],
    };
    return attnd_kv_append(batch->device, &append, batch->transfer->stream);
}

attnd_status_t append_rows(const batch_t *batch, append_method_t method) {
    transfer_t *transfer = batch->transfer;
    if (method == APPEND_NOTHING)
        return ATTND_OK;
    bool has_copies = false;
    for (int j = 0; j < batch->num_jobs; j++) {
        has_copies |= batch->jobs[j]->access.num_copies > 0;
        TRY(copy_shared_pages(batch->jobs[j], transfer));
    }
    if (has_copies || method == APPEND_BY_KERNEL)
        TRY(transfer_launch(transfer));
    if (method == APPEND_BY_KERNEL)
        return launch_append(batch);
    if (method == APPEND_BY_OP)
        return ATTND_OK;

    for (int j = 0; j < batch->num_jobs; j++)
        for (int part = 0; part < batch->jobs[j]->cache->num_parts; part++) {
            const job_t *job = batch->jobs[j];
            TRY(copy_rows(job, part, operand_address(batch, new_rows(job, part)), transfer));
        }
    return ATTND_OK;
}
