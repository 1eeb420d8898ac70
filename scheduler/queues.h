/* Each sequence's queue. A job joins all of its queues at once and runs when it heads them all, so
 * jobs on a sequence take effect in arrival order and no two can wait for each other. */
#pragma once

#include "scheduler/job.h"

/* Each call handles up to KV_GROUP_ENTRIES of the job's sequences, and updates job->num_joined. No
 * other job may join this cache's queues until the job has joined all of its own, or has failed. */

/* Counts in job->queues_to_wait. Refuses a repeated id; the job must then leave. */
attnd_status_t queues_join(job_t *job);

/* Calls `now_first` for each job that this puts at the head of all the queues that it has joined.
 */
void queues_leave(job_t *job, void (*now_first)(void *context, job_t *job), void *context);
