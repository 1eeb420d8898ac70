/* Which jobs run where, and with which others. Decisions only: nothing here has an effect beyond
 * the jobs and lists that it is given. */
#pragma once

#include "scheduler/batch.h"

typedef struct {
    double flops_per_ns, device_bytes_per_ns, link_bytes_per_ns;
    /* A batch stops growing at this cost. One batch of everything would leave the device idle while
     * the loop writes its replies and reads the next requests. A costlier job is bulk. */
    int64_t batch_ns;
    size_t batch_bytes; /* of joined operands */
} policy_t;

policy_t policy_for(const attnd_device_t *device, size_t workspace_bytes);

/* Sets the lane and the cost of a job that heads its queues. */
void policy_place(const policy_t *policy, job_t *job);

/* Moves the oldest job of `ready`, and others that can share its launch, to `jobs`. Returns how
 * many. The oldest always goes, so nothing starves, and it never waits for others to arrive. */
int policy_take_batch(const policy_t *policy, list_t *ready, job_t *jobs[MAX_BATCH_JOBS]);
