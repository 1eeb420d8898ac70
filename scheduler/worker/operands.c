#include "scheduler/worker/operands.h"

enum { MOST_DIRECT_BYTES = 32 << 10 };

attnd_status_t operands_prepare(const batch_t *batch) {
    for (int j = 0; j < batch->num_jobs; j++)
        for (int slot = 0; slot < MAX_OPERANDS; slot++) {
            operand_t *operand = &batch->jobs[j]->operands[slot];
            if (operand->place == PLACE_REGION)
                TRY(region_check(operand->region, operand->offset, operand->bytes));
            if (operand->place == PLACE_KEEP && !operand->tensor)
                TRY(tensor_create_result(batch->store->memory, operand->keep_name,
                                         operand->keep_type, &operand->tensor));
        }
    return ATTND_OK;
}

/* The operand's address if it is in the device's own memory. */
static char *local_address(const batch_t *batch, const operand_t *operand) {
    if (operand->place == PLACE_TENSOR || operand->place == PLACE_KEEP)
        return operand->tensor->block.data + operand->offset;
    if (operand->place == PLACE_REGION && operand->region->kind == REGION_CUDA)
        return operand->region->data + operand->offset;
    return operand->place == PLACE_HOST && !device_is_gpu(batch->device) ? operand->host : NULL;
}

char *operand_address(const batch_t *batch, const operand_t *operand) {
    if (operand->place == PLACE_HOST && buffer_is_pinned(batch->store->buffers, operand->host))
        return operand->host;
    if (operand->place == PLACE_REGION && operand->region->data)
        return operand->region->data + operand->offset;
    return local_address(batch, operand);
}

static int count_operands(const batch_t *batch, int slot) {
    return batch->jobs[0]->operands[slot].is_shared ? 1 : batch->num_jobs;
}

void *operands_in_place(const batch_t *batch, int slot, size_t *bytes) {
    int count = count_operands(batch, slot);
    *bytes = 0;
    for (int j = 0; j < count; j++)
        *bytes += batch->jobs[j]->operands[slot].bytes;
    if (count > 1)
        return NULL;
    /* A decode kernel can write a small result straight into the reply, which saves a launch. */
    const operand_t *operand = &batch->jobs[0]->operands[slot];
    bool goes_direct = batch->jobs[0]->cache && operand->is_output &&
                       operand->place == PLACE_HOST && operand->bytes <= MOST_DIRECT_BYTES;
    char *address = goes_direct ? operand_address(batch, operand) : local_address(batch, operand);
    return (uintptr_t)address % 16 == 0 ? address : NULL;
}

static attnd_status_t read_region(void *context, void *host, size_t offset, size_t bytes) {
    const operand_t *operand = context;
    return region_read(operand->region, NULL, operand->offset + offset, host, bytes);
}

static attnd_status_t write_region(void *context, void *host, size_t offset, size_t bytes) {
    const operand_t *operand = context;
    return region_write(operand->region, operand->offset + offset, host, bytes);
}

attnd_status_t operands_gather(const batch_t *batch, int slot) {
    char *to = batch->data[slot];
    for (int j = 0, count = count_operands(batch, slot); j < count; j++) {
        operand_t *operand = &batch->jobs[j]->operands[slot];
        const char *from = operand_address(batch, operand);
        if (from)
            TRY(transfer_gather(batch->transfer, to, from, operand->bytes));
        else if (operand->place == PLACE_HOST)
            TRY(transfer_gather_upload(batch->transfer, to, operand->host, operand->bytes));
        else
            TRY(transfer_in(batch->transfer, to, operand->bytes, read_region, operand));
        to += operand->bytes;
    }
    return ATTND_OK;
}

attnd_status_t operands_scatter(const batch_t *batch, int slot) {
    const char *from = batch->data[slot];
    for (int j = 0; j < batch->num_jobs; j++) {
        const operand_t *operand = &batch->jobs[j]->operands[slot];
        char *to = operand_address(batch, operand);
        if (to)
            TRY(transfer_gather(batch->transfer, to, from, operand->bytes));
        from += operand->bytes;
    }
    return ATTND_OK;
}

static attnd_status_t collect(const batch_t *batch, operand_t *operand, const char *from) {
    transfer_t *transfer = batch->transfer;
    bool is_region = operand->place == PLACE_REGION;
    if (operand->place == PLACE_DEVICE || operand_address(batch, operand))
        return is_region ? region_check(operand->region, operand->offset, operand->bytes)
                         : ATTND_OK;
    return is_region ? transfer_out(transfer, from, operand->bytes, write_region, operand)
                     : transfer_download(transfer, operand->host, from, operand->bytes);
}

void operands_collect(const batch_t *batch, int slot) {
    const char *from = batch->data[slot];
    for (int j = 0; j < batch->num_jobs; j++) {
        operand_t *operand = &batch->jobs[j]->operands[slot];
        job_fail(batch->jobs[j], collect(batch, operand, from));
        from += operand->bytes;
    }
}
