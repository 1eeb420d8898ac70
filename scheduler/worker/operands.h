/* Brings the operands of a batch to the device, and takes its results away. Worker threads. */
#pragma once

#include "scheduler/batch.h"

/* Checks that regions still hold their operands, and creates the tensors that are to be kept. */
attnd_status_t operands_prepare(const batch_t *batch);

/* Where the kernel can use a slot as it is. Otherwise NULL, and `*bytes` is the room it needs. */
void *operands_in_place(const batch_t *batch, int slot, size_t *bytes);

/* Where the device can reach an operand, in its own or in pinned memory; NULL if it cannot. */
char *operand_address(const batch_t *batch, const operand_t *operand);

/* Copy a slot's operands, end to end, to or from batch->data[slot]. `operands_scatter` queues the
 * copies that can follow the kernel on its stream; `operands_collect` does the rest afterwards,
 * and fails only the jobs concerned. */
attnd_status_t operands_gather(const batch_t *batch, int slot);
attnd_status_t operands_scatter(const batch_t *batch, int slot);
void operands_collect(const batch_t *batch, int slot);
