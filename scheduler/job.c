#include "scheduler/job.h"

#include <stdio.h>

attnd_status_t job_add_sequences(job_t *job, cache_t *cache, int32_t count, arena_t *arena) {
    job->cache = cache;
    job->access.num_entries = count;
    job->access.entries = arena_zalloc(arena, (size_t)count, sizeof(kv_entry_t));
    job->queue_nodes = arena_zalloc(arena, (size_t)count, sizeof(queue_node_t));
    return job->access.entries && job->queue_nodes ? ATTND_OK : ATTND_OUT_OF_MEMORY;
}

void job_fail(job_t *job, attnd_status_t status) {
    if (status == ATTND_OK || job->status != ATTND_OK)
        return;
    job->status = status;
    snprintf(job->message, sizeof job->message, "%s", attnd_last_error());
}

attnd_status_t job_check_cancelled(const job_t *job) {
    return job->is_cancelled ? FAIL(ATTND_CONFLICT, "the client left before the request was done")
                             : ATTND_OK;
}

attnd_status_t job_blame(job_t *job, attnd_status_t status) {
    if (status == ATTND_ALREADY_EXISTS)
        job->access.entries[job->access.num_entries - 1].at_fault = true;
    if (status == ATTND_SEQUENCE_NOT_FOUND || status == ATTND_CONTEXT_GAP ||
        status == ATTND_FENCED || status == ATTND_LEASED || status == ATTND_CONFLICT)
        job->access.entries[0].at_fault = true;
    return status;
}
