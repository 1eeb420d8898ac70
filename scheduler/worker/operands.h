/* Brings the operands of a batch to the device, and takes its results away. Worker threads. */
#pragma once

#include "scheduler/batch.h"
#include "scheduler/worker/copies.h"
#include "tensors/buffers.h"

/* Checks that regions still hold their operands, and creates the tensors that are to be kept. */
attnd_status_t operands_prepare(const batch_t *batch, memory_t *memory);

/* Loop thread: lets go of those tensors, once they are in the registry or the job has failed. */
void operands_release_kept(job_t *job);

/* Where the kernel can use a slot as it is. Otherwise NULL, and `*bytes` is the room it needs. */
void *operands_in_place(const batch_t *batch, int slot, const buffers_t *buffers, size_t *bytes);

/* Where the device can reach an operand, in its own or in pinned memory; NULL if it cannot. */
char *operand_address(const batch_t *batch, const operand_t *operand, const buffers_t *buffers);

/* Copy a slot's operands, end to end, to or from batch->data[slot]. `operands_scatter` queues the
 * copies that can follow the kernel on its stream; `operands_collect` does the rest afterwards,
 * and fails only the jobs concerned. */
attnd_status_t operands_gather(const batch_t *batch, int slot, const buffers_t *buffers,
                               copy_batch_t *copies);
attnd_status_t operands_scatter(const batch_t *batch, int slot, const buffers_t *buffers,
                                copy_batch_t *copies);
void operands_collect(const batch_t *batch, int slot, const buffers_t *buffers,
                      copy_batch_t *copies);
