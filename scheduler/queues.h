/* Each sequence's queue. A job joins all of its queues at once and runs when it heads them all, so
 * jobs on a sequence take effect in arrival order and no two can wait for each other. */
#pragma once

#include "scheduler/job.h"

/* Sets job->queues_to_wait. Refuses a repeated id, and then joins nothing. */
attnd_status_t queues_join(job_t *job);

/* Calls `now_first` for each job that this puts at the head of all its queues. */
void queues_leave(job_t *job, void (*now_first)(void *context, job_t *job), void *context);
