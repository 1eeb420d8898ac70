#include "scheduler/turns.h"

#include <inttypes.h>

/* Returns the job behind, if that one has just reached the head of the queue. */
static job_t *leave_queue(job_t *job, int32_t i) {
    const turn_t *turn = &job->turns[i];
    int64_t id = job->access.entries[i].id;
    if (turn->ahead)
        turn->ahead->behind = turn->behind;
    if (turn->behind)
        turn->behind->ahead = turn->ahead;
    else if (turn->ahead)
        map_put(&job->cache->queues, id, turn->ahead);
    else
        map_remove(&job->cache->queues, id);
    return turn->behind && !turn->ahead ? turn->behind->job : NULL;
}

attnd_status_t turns_join(job_t *job) {
    job->turns_to_wait = 0;
    if (!job->cache)
        return ATTND_OK;
    map_t *queues = &job->cache->queues;
    TRY(map_reserve(queues, queues->count + (size_t)job->access.num_entries));
    for (int32_t i = 0; i < job->access.num_entries; i++) {
        kv_entry_t *entry = &job->access.entries[i];
        turn_t *last = map_get(queues, entry->id);
        if (last && last->job == job) {
            while (i-- > 0)
                leave_queue(job, i);
            entry->at_fault = true;
            return INVALID("seq_ids has %" PRId64 " twice; name each sequence once", entry->id);
        }
        job->turns[i] = (turn_t){job, .ahead = last};
        if (last) {
            last->behind = &job->turns[i];
            job->turns_to_wait++;
        }
        map_put(queues, entry->id, &job->turns[i]);
    }
    return ATTND_OK;
}

void turns_leave(job_t *job, void (*now_first)(void *context, job_t *job), void *context) {
    for (int32_t i = 0; job->cache && i < job->access.num_entries; i++) {
        job_t *next = leave_queue(job, i);
        if (next && --next->turns_to_wait == 0)
            now_first(context, next);
    }
}
