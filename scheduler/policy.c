#include "scheduler/policy.h"

#include <math.h>
#include <string.h>

enum {
    /* Joining copies operands that a lone job could use where they are. */
    MOST_JOINED_BYTES = 2 << 20,
    MOST_COMPARED_BYTES = 4096,
    MOST_JOBS_PASSED_OVER = 1024,
};

policy_t policy_for(const attnd_device_t *device, size_t workspace_bytes) {
    double units = device->num_units;
    policy_t gpu = {4000 * units, 22 * units, 20, .batch_ns = 600000};
    policy_t cpu = {50 * units, 4 * units, 8, .batch_ns = 20000000};
    policy_t policy = device_is_gpu(device) ? gpu : cpu;
    policy.batch_bytes = workspace_bytes / 4;
    return policy;
}

static bool crosses_link(const operand_t *operand) {
    return operand->place == PLACE_HOST ||
           (operand->place == PLACE_REGION && operand->region->kind == REGION_SYSTEM);
}

static double estimate_ns(const policy_t *policy, const job_t *job) {
    double flops = job->flops, tokens = 0, link_bytes = 0, device_bytes = 0;
    for (int32_t i = 0; job->cache && job->op->plan && i < job->access.num_entries; i++) {
        const kv_entry_t *entry = &job->access.entries[i];
        const sequence_t *sequence =
            job->access.writes ? NULL : map_get(&job->cache->kv.sequences, entry->id);
        int64_t length = sequence ? sequence->layers[job->access.layer].length
                                  : min64(entry->start_pos, KV_MAX_LENGTH) + entry->num_rows;
        int64_t reach = job->access.window ? (int64_t)job->access.window + entry->num_rows : length;
        if (job->cache->kv.has_checkpoints) /* it reads one page, and may write another */
            reach = 2 * (int64_t)job->cache->kv.page_size;
        flops += job->flops_per_pair * job_count_pairs(job, entry->num_rows, length);
        tokens += entry->num_rows ? (double)min64(length, reach) : 0;
    }
    for (const operand_t *operand = job->operands; operand < job->operands + MAX_OPERANDS;
         operand++) {
        if (crosses_link(operand))
            link_bytes += (double)operand->bytes;
        else if (!operand->is_shared) /* a shared one, such as a pool, may be read only in part */
            device_bytes += (double)operand->bytes;
    }
    if (job->cache)
        device_bytes += tokens * (double)job->cache->page_bytes / job->cache->kv.page_size;
    return fmax(flops / policy->flops_per_ns, device_bytes / policy->device_bytes_per_ns) +
           link_bytes / policy->link_bytes_per_ns;
}

void policy_place(const policy_t *policy, job_t *job) {
    if (!job->op) {
        job->lane = job->apply ? LANE_APPLY : job->waits_for_disk ? LANE_DISK : LANE_TASK;
        return;
    }
    if (job->access.num_entries > KV_GROUP_ENTRIES) {
        job->lane = job->access.num_reserved < job->access.num_entries ? LANE_RESERVE : LANE_BULK;
        return;
    }
    job->cost_ns = (int64_t)fmin(estimate_ns(policy, job), 1e15);
    job->lane = job->cost_ns > 2 * policy->batch_ns ? LANE_BULK : LANE_QUICK;
    job->joined_bytes = 0;
    for (int slot = 0; slot < MAX_OPERANDS; slot++)
        if (job->operands[slot].place != PLACE_NONE && !job->operands[slot].is_shared)
            job->joined_bytes += job->operands[slot].bytes;
}

static bool can_merge(const job_t *job) {
    return job->lane == LANE_QUICK && job->may_merge && job->joined_bytes <= MOST_JOINED_BYTES;
}

static bool operands_agree(const operand_t *a, const operand_t *b) {
    if (a->place == PLACE_NONE || b->place == PLACE_NONE)
        return a->place == b->place;
    if (!a->is_shared && !b->is_shared)
        return true;
    if (a->is_shared != b->is_shared || a->place != b->place || a->bytes != b->bytes)
        return false;
    if (a->place == PLACE_HOST)
        return a->bytes == 0 ||
               (a->bytes <= MOST_COMPARED_BYTES && memcmp(a->host, b->host, a->bytes) == 0);
    return a->place == PLACE_TENSOR
               ? a->tensor == b->tensor
               : a->place == PLACE_REGION && a->region == b->region && a->offset == b->offset;
}

static bool can_share_launch(const job_t *a, const job_t *b) {
    if (a->op != b->op || a->cache != b->cache || a->access.layer != b->access.layer ||
        a->access.writes != b->access.writes || a->new_rows_dtype != b->new_rows_dtype ||
        a->batch_invariant != b->batch_invariant || !can_merge(b) ||
        a->settings_bytes != b->settings_bytes ||
        memcmp(a->settings, b->settings, a->settings_bytes) != 0)
        return false;
    for (int slot = 0; slot < MAX_OPERANDS; slot++)
        if (!operands_agree(&a->operands[slot], &b->operands[slot]))
            return false;
    return true;
}

int policy_take_batch(const policy_t *policy, list_t *ready, job_t *jobs[MAX_BATCH_JOBS]) {
    job_t *first = jobs[0] = LIST_ITEM(list_shift(ready), job_t, link);
    if (!first || !can_merge(first))
        return first != NULL;

    int count = 1, passed_over = 0;
    int64_t cost_ns = first->cost_ns;
    size_t bytes = first->joined_bytes;
    for (link_t *link = ready->first; link && passed_over < MOST_JOBS_PASSED_OVER;) {
        job_t *job = CONTAINER_OF(link, job_t, link);
        link = link->next;
        if (!can_share_launch(first, job)) {
            passed_over++;
            continue;
        }
        cost_ns += job->cost_ns;
        bytes += job->joined_bytes;
        if (cost_ns > policy->batch_ns || bytes > policy->batch_bytes || count == MAX_BATCH_JOBS)
            break;
        list_remove(ready, &job->link);
        jobs[count++] = job;
    }
    return count;
}
