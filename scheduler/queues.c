#include "scheduler/queues.h"

#include <inttypes.h>

/* Returns the job behind, if that one has just reached the head of the queue. */
static job_t *leave_queue(job_t *job, int32_t i) {
    const queue_node_t *node = &job->queue_nodes[i];
    int64_t id = job->access.entries[i].id;
    if (node->ahead)
        node->ahead->behind = node->behind;
    if (node->behind)
        node->behind->ahead = node->ahead;
    else if (node->ahead)
        map_put(&job->cache->queues, id, node->ahead);
    else
        map_remove(&job->cache->queues, id);
    return node->behind && !node->ahead ? node->behind->job : NULL;
}

attnd_status_t queues_join(job_t *job) {
    if (!job->cache)
        return ATTND_OK;
    map_t *queues = &job->cache->queues;
    int64_t end = min64(job->num_joined + KV_GROUP_ENTRIES, job->access.num_entries);
    TRY(map_reserve(queues, queues->count + (size_t)(job->access.num_entries - job->num_joined)));
    for (int32_t i = job->num_joined; i < end; job->num_joined = ++i) {
        kv_entry_t *entry = &job->access.entries[i];
        queue_node_t *last = map_get(queues, entry->id);
        if (last && last->job == job) {
            entry->at_fault = true;
            return INVALID("seq_ids has %" PRId64 " twice; name each sequence once", entry->id);
        }
        job->queue_nodes[i] = (queue_node_t){job, .ahead = last};
        if (last) {
            last->behind = &job->queue_nodes[i];
            job->queues_to_wait++;
        }
        map_put(queues, entry->id, &job->queue_nodes[i]);
    }
    return ATTND_OK;
}

void queues_leave(job_t *job, void (*now_first)(void *context, job_t *job), void *context) {
    for (int i = 0; i < KV_GROUP_ENTRIES && job->num_joined > 0; i++) {
        job_t *next = leave_queue(job, --job->num_joined);
        if (next && --next->queues_to_wait == 0)
            now_first(context, next);
    }
    if (job->cache && job->num_joined == 0 && job->cache->num_joining == 0)
        map_shrink(&job->cache->queues, job->cache->queues.count);
}
