/* The real scheduler, page table and executor under a fake clock, with workers that run when the
 * dice say.
 *
 * Each token's KV is a random number. The op hashes a sequence's tokens as the page table shows
 * them, and a model of plain arrays predicts each job's status and hashes. Frontends take leases,
 * write their pages at any moment, also once they have been replaced, and commit or die. */
#include "core/alloc.h"
#include "core/random.h"
#include "kernels/common/plan.h"
#include "kvcache/pages/lease.h"
#include "kvcache/pages/lifecycle.h"
#include "scheduler/scheduler.h"
#include "tests/support/check.h"

#include <string.h>

enum { NUM_CACHES = 2, NUM_IDS = 12, NUM_LAYERS = 2, NUM_PAGES = 40, HEAD_DIM = 32 };
enum { MAX_TOKENS = 48, MAX_ENTRIES = 3, MAX_ROWS = 6, MAX_PENDING = 24, MAX_QUEUE = 20 };
enum { SLOT_K, SLOT_V, SLOT_HASHES };
enum { NUM_FRONTENDS = 3, TTL_NS = 3000000, PATIENCE_STEPS = 3000 };

typedef enum { WRITE, READ, FORK, TRUNCATE, DELETE, CLAIM, LEASE, COMMIT, NUM_ACTIONS } action_t;

typedef struct {
    int cache, id;
    bool exists;
    int64_t epoch;
    struct frontend *holder;
    int32_t lengths[NUM_LAYERS];
    int64_t steps[NUM_LAYERS];
    uint64_t tokens[NUM_LAYERS][MAX_TOKENS];
    int64_t latest_serial, used_ns, named_ns;
    int num_pending;
} model_t;

typedef struct frontend {
    bool is_busy; /* with a job */
    int cache;
    lease_t *lease;
    bool has_copied;
    int32_t lengths[MAX_ENTRIES]; /* to commit */
    uint64_t tokens[MAX_ENTRIES][MAX_ROWS];
    /* Each sequence's page list as of this frontend's latest lease of it. */
    int32_t known[NUM_IDS][MAX_TOKENS], num_known[NUM_IDS];
} frontend_t;

typedef struct {
    job_t job;
    frontend_t *frontend;
    bool is_pending, is_cancelled, is_faulty;
    action_t action;
    int cache;
    int64_t serial, length, key;
    kv_entry_t entries[MAX_ENTRIES];
    queue_node_t queue_nodes[MAX_ENTRIES];
    uint64_t rows[KV_PARTS][MAX_ENTRIES * MAX_ROWS][HEAD_DIM / 4];
    uint64_t hashes[MAX_ENTRIES];
} request_t;

static struct {
    sched_t *sched;
    int num_workers;
    cache_t *caches[NUM_CACHES];
    model_t models[NUM_CACHES][NUM_IDS];
    frontend_t frontends[NUM_FRONTENDS];
    request_t requests[MAX_PENDING];
    int64_t now_ns, serial;
    bool starves_allocations;
    int64_t statuses[STATUS_COUNT], successes[NUM_ACTIONS], num_merged, num_copies, num_expired,
        num_slices, num_stopped, num_deaths, num_known;
} sim;

static int64_t roll(int64_t low, int64_t high) {
    return random_between(&test_rng, low, high);
}

/* ---- The op ---- */

static attnd_status_t plan_hashes(batch_t *batch) {
    for (int j = 0; j < batch->num_jobs; j++) {
        sim.num_copies += (int64_t)batch->jobs[j]->access.num_copies;
        if (((request_t *)batch->jobs[j])->is_faulty)
            return FAIL(ATTND_TOO_LARGE, "a faulty request");
    }
    /* A simulated worker pauses after every slice. */
    if (batch->jobs[0]->lane == LANE_BULK)
        batch->plan->info.num_slices = 3;
    return ATTND_OK;
}

static attnd_status_t run_hashes(batch_t *batch, const attnd_launch_t *launch) {
    sim.num_slices += launch->slice > 0;
    const attnd_paged_batch_t *paged = &batch->paged;
    for (int32_t b = 0; b < paged->batch_size; b++) {
        uint64_t hash = 0;
        bool has_rows = paged->qo_indptr[b + 1] > paged->qo_indptr[b];
        for (int32_t t = 0; has_rows && t < paged->kv_lens[b]; t++) {
            int32_t page = batch->kv_indices[paged->kv_starts[b] + t / paged->page_size];
            uint64_t parts[KV_PARTS];
            for (int p = 0; p < KV_PARTS; p++) {
                const attnd_pool_t *pool = &batch->pools[p];
                int64_t at = page * pool->page_stride + t % paged->page_size * pool->token_stride;
                memcpy(&parts[p], (const uint16_t *)pool->data + at, sizeof parts[p]);
            }
            CHECK_EQ(parts[PART_V], ~parts[PART_K]);
            hash = mix64(hash ^ parts[PART_K]);
        }
        ((uint64_t *)batch->data[SLOT_HASHES])[b] = hash;
    }
    return ATTND_OK;
}

/* ---- Frontends ---- */

static attnd_status_t take_lease(request_t *request) {
    frontend_t *frontend = request->frontend;
    kv_t *kv = &request->job.cache->kv;
    TRY(lease_take(kv, &request->job.access, 1 + (frontend - sim.frontends), &frontend->lease));
    frontend->has_copied = false;
    for (int i = 0; i < frontend->lease->num_entries; i++) {
        const lease_entry_t *entry = &frontend->lease->entries[i];
        int32_t *known = frontend->known[entry->id], *count = &frontend->num_known[entry->id];
        /* Otherwise a deletion may have made this another sequence, unknown to the model. */
        bool is_same = sim.models[frontend->cache][entry->id].num_pending == 1;
        for (int32_t at = 0; at < kv_pages_for(kv, entry->length); at++) {
            if (is_same && at < min64(*count, entry->num_unchanged)) {
                CHECK_EQ(known[at], lease_page(frontend->lease, entry, at));
                sim.num_known++;
            }
            known[at] = lease_page(frontend->lease, entry, at);
        }
        *count = kv_pages_for(kv, entry->length);
    }
    return ATTND_OK;
}

/* Fills every slot that the lease allows, with the frontend's tokens as far as they go. */
static void write_leased_pages(frontend_t *frontend) {
    const cache_t *cache = sim.caches[frontend->cache];
    int32_t page_size = cache->kv.page_size;
    for (int i = 0; i < frontend->lease->num_entries; i++) {
        const lease_entry_t *entry = &frontend->lease->entries[i];
        sequence_t own = {.pages = entry->pages};
        int32_t skipped = entry->start_pos % page_size;
        for (int layer = 0; layer < NUM_LAYERS; layer++) {
            if (entry->copy_from >= 0 && !frontend->has_copied)
                memmove(cache_page(cache, layer, entry->pages[0]),
                        cache_page(cache, layer, entry->copy_from), cache->page_bytes);
            for (int32_t t = 0; t + skipped < entry->num_pages * page_size; t++) {
                uint64_t token = frontend->tokens[i][t % MAX_ROWS];
                memcpy(cache_row(cache, &own, layer, PART_K, skipped + t), &token, sizeof token);
                token = ~token;
                memcpy(cache_row(cache, &own, layer, PART_V, skipped + t), &token, sizeof token);
            }
        }
    }
    frontend->has_copied = true;
}

static attnd_status_t apply_action(job_t *job) {
    request_t *request = (request_t *)job;
    frontend_t *frontend = request->frontend;
    kv_t *kv = &job->cache->kv;
    int64_t id = request->entries[0].id;
    switch (request->action) {
    case FORK:
        return kv_fork(kv, id, request->entries[1].id, request->length);
    case TRUNCATE:
        return kv_truncate(kv, id, request->length, -1);
    case CLAIM:
        return kv_claim(kv, id);
    case LEASE:
        return take_lease(request);
    case COMMIT:
        for (int i = 0; i < frontend->lease->num_entries; i++)
            if (frontend->lease->entries[i].is_claimed) {
                lease_abort(frontend->lease);
                frontend->lease = NULL;
                return FAIL(ATTND_FENCED, "claimed");
            }
        lease_commit(frontend->lease, frontend->lengths);
        frontend->lease = NULL;
        return ATTND_OK;
    default:
        return kv_delete(kv, id, -1);
    }
}

/* ---- The model ---- */

static model_t *model_of(const request_t *request, int entry) {
    return &sim.models[request->cache][request->entries[entry].id];
}

static int32_t longest(const model_t *model) {
    return (int32_t)max64(model->lengths[0], model->lengths[1]);
}

static attnd_status_t predict(const request_t *request) {
    const kv_access_t *access = &request->job.access;
    for (int i = 0; request->action == COMMIT && i < access->num_entries; i++)
        if (model_of(request, i)->holder != request->frontend)
            return ATTND_FENCED;
    if (request->action == COMMIT)
        return ATTND_OK;
    if (request->action >= FORK && request->action != LEASE) {
        if (!model_of(request, 0)->exists)
            return ATTND_SEQUENCE_NOT_FOUND;
        if (request->action == CLAIM)
            return ATTND_OK;
        if (model_of(request, 0)->holder)
            return ATTND_LEASED;
        if (request->action != DELETE && request->length > longest(model_of(request, 0)))
            return ATTND_CONTEXT_GAP;
        return request->action == FORK && model_of(request, 1)->exists ? ATTND_ALREADY_EXISTS
                                                                       : ATTND_OK;
    }
    bool is_missing = false, is_late = false, has_gap = false, is_fenced = false, is_leased = false;
    for (int i = 0; i < access->num_entries; i++) {
        const kv_entry_t *entry = &request->entries[i];
        const model_t *model = model_of(request, i);
        bool is_written = access->writes && entry->num_rows;
        is_missing |= !access->writes && !model->exists;
        is_fenced |= is_written && entry->epoch < model->epoch;
        is_leased |= is_written && model->holder;
        for (int layer = 0; layer < NUM_LAYERS && is_written; layer++)
            if (layer == access->layer || request->action == LEASE) {
                is_late |= entry->step >= 0 && entry->step < model->steps[layer];
                has_gap |= entry->start_pos > model->lengths[layer];
            }
    }
    return is_missing           ? ATTND_SEQUENCE_NOT_FOUND
           : is_fenced          ? ATTND_FENCED
           : is_leased          ? ATTND_LEASED
           : is_late            ? ATTND_STALE_STEP
           : has_gap            ? ATTND_CONTEXT_GAP
           : request->is_faulty ? ATTND_TOO_LARGE
                                : ATTND_OK;
}

static void forget(model_t *model) {
    model->exists = false;
    model->epoch = 0;
    for (int i = 0; i < NUM_FRONTENDS; i++)
        if (sim.frontends[i].cache == model->cache)
            sim.frontends[i].num_known[model->id] = 0;
    memset(model->lengths, 0, sizeof model->lengths);
    memset(model->steps, 0, sizeof model->steps);
}

static void release_sequences(const frontend_t *frontend) {
    for (model_t *model = sim.models[frontend->cache];
         model < sim.models[frontend->cache] + NUM_IDS; model++)
        if (model->holder == frontend) {
            model->holder = NULL;
            model->named_ns = sim.now_ns;
        }
}

static void model_lease(const request_t *request) {
    frontend_t *frontend = request->frontend;
    if (!frontend)
        return;
    for (int i = 0; i < request->job.access.num_entries; i++) {
        model_t *model = model_of(request, i);
        bool is_lease = request->action == LEASE;
        int32_t length = is_lease ? (int32_t)request->entries[i].start_pos : frontend->lengths[i];
        for (int layer = 0; layer < NUM_LAYERS; layer++) {
            for (int32_t t = model->lengths[layer]; t < length; t++)
                model->tokens[layer][t] = frontend->tokens[i][t - model->lengths[layer]];
            model->lengths[layer] = length;
        }
        model->epoch = model->exists ? model->epoch : request->entries[i].epoch;
        model->exists = true;
        model->holder = is_lease ? frontend : NULL;
        model->used_ns = request->job.finished_ns;
    }
}

static void model_lifecycle(const request_t *request) {
    model_t *model = model_of(request, 0);
    model->used_ns = request->job.finished_ns;
    if (request->action == DELETE) {
        forget(model);
        return;
    }
    if (request->action == CLAIM) {
        model->epoch++;
        model->holder = NULL;
        return;
    }
    if (request->action == FORK) {
        model_t *fork = model_of(request, 1);
        memcpy(fork->lengths, model->lengths, sizeof fork->lengths);
        memcpy(fork->tokens, model->tokens, sizeof fork->tokens);
        fork->exists = true;
        fork->used_ns = model->used_ns;
        model = fork;
    }
    for (int layer = 0; layer < NUM_LAYERS && request->length >= 0; layer++)
        model->lengths[layer] = (int32_t)min64(model->lengths[layer], request->length);
}

static void model_inference(const request_t *request) {
    const kv_access_t *access = &request->job.access;
    for (int i = 0, row = 0; i < access->num_entries; i++) {
        const kv_entry_t *entry = &request->entries[i];
        model_t *model = model_of(request, i);
        if (entry->num_rows == 0)
            continue;
        model->used_ns = request->job.finished_ns;
        if (access->writes) {
            model->epoch = model->exists ? model->epoch : entry->epoch;
            model->exists = true;
            model->lengths[access->layer] = (int32_t)entry->start_pos + entry->num_rows;
            model->steps[access->layer] = max64(model->steps[access->layer], entry->step);
            for (int t = 0; t < entry->num_rows; t++)
                model->tokens[access->layer][entry->start_pos + t] =
                    request->rows[PART_K][row++][0];
        }
        uint64_t hash = 0;
        for (int t = 0; t < model->lengths[access->layer]; t++)
            hash = mix64(hash ^ model->tokens[access->layer][t]);
        if (request->job.status == ATTND_OK)
            CHECK_EQ(request->hashes[i], hash);
    }
}

/* Refusals that the model cannot foresee. They too must leave no trace. */
static bool is_excused(const request_t *request) {
    const job_t *job = &request->job;
    return (job->status == ATTND_CONFLICT && request->is_cancelled) ||
           (job->status == ATTND_DEADLINE_EXCEEDED && job->timeout_us &&
            job->finished_ns > job->arrived_ns + 1000 * job->timeout_us) ||
           (job->status == ATTND_OUT_OF_PAGES &&
            (request->action == WRITE || request->action == LEASE)) ||
           (job->status == ATTND_OUT_OF_MEMORY && sim.starves_allocations);
}

static void on_done(job_t *job) {
    request_t *request = (request_t *)job;
    CHECK(request->is_pending);
    request->is_pending = false;
    sim.statuses[job->status]++;
    if (request->frontend)
        request->frontend->is_busy = false;
    for (int i = 0; i < job->access.num_entries; i++) {
        model_of(request, i)->num_pending--;
        model_of(request, i)->named_ns = job->finished_ns;
    }
    if (job->status == ATTND_CONFLICT && job->took_effect) { /* stopped between slices */
        sim.num_stopped++;
        model_inference(request);
    }
    if (is_excused(request))
        return;
    CHECK_EQ(job->status, predict(request));
    for (int i = 0; i < job->access.num_entries; i++) {
        CHECK_MSG(model_of(request, i)->latest_serial < request->serial, "a job overtook another");
        model_of(request, i)->latest_serial = request->serial;
    }
    if (request->action == COMMIT)
        release_sequences(request->frontend);
    if (job->status != ATTND_OK)
        return;
    sim.successes[request->action]++;
    sim.num_merged += job->batch_requests > 1;
    (request->action >= LEASE  ? model_lease
     : request->action >= FORK ? model_lifecycle
                               : model_inference)(request);
}

/* After a poll, a sequence that no job names is as the model has it, or has rightly expired. */
static void compare_idle_sequences(int c) {
    bool expires = sim.caches[c]->config.ttl_s > 0;
    for (int id = 0; id < NUM_IDS; id++) {
        model_t *model = &sim.models[c][id];
        const sequence_t *sequence = map_get(&sim.caches[c]->kv.sequences, id);
        if (model->num_pending)
            continue;
        if (model->exists && !sequence) {
            CHECK(expires && !model->holder && sim.now_ns - model->used_ns >= TTL_NS);
            sim.num_expired++;
            forget(model);
        }
        CHECK_EQ(sequence != NULL, model->exists);
        CHECK(!sequence || sequence->epoch == model->epoch);
        CHECK(!sequence || !expires || model->holder || sim.now_ns - model->named_ns <= TTL_NS + 1);
        for (int layer = 0; sequence && layer < NUM_LAYERS; layer++) {
            CHECK_EQ(sequence->layers[layer].length, model->lengths[layer]);
            CHECK_EQ(sequence->layers[layer].step, model->steps[layer]);
        }
    }
}

static void audit_pages(int c) {
    const kv_t *kv = &sim.caches[c]->kv;
    int32_t holders[NUM_PAGES] = {0}, unheld = 0;
    for (int id = 0; id < NUM_IDS; id++) {
        const sequence_t *sequence = map_get(&kv->sequences, id);
        if (!sequence)
            continue;
        CHECK_EQ(sequence->num_pages, ceil_div(longest(&sim.models[c][id]), kv->page_size));
        for (int32_t i = 0; i < sequence->num_pages; i++)
            holders[sequence->pages[i]]++;
    }
    for (const frontend_t *frontend = sim.frontends; frontend < sim.frontends + NUM_FRONTENDS;
         frontend++)
        for (int i = 0; frontend->cache == c && frontend->lease && i < frontend->lease->num_entries;
             i++)
            for (int32_t at = 0; at < frontend->lease->entries[i].num_pages; at++)
                holders[frontend->lease->entries[i].pages[at]]++;
    for (int page = 0; page < NUM_PAGES; page++) {
        CHECK_EQ(kv->pool.holders[page], holders[page]);
        unheld += holders[page] == 0;
    }
    CHECK_EQ(pages_free(&kv->pool), unheld);
    CHECK_EQ(kv->num_pending + sim.caches[c]->queues.count, 0);
}

/* ---- The dice ---- */

static void invent_inference(request_t *request) {
    static const op_runner_t hashing = {.plan = plan_hashes, .run = run_hashes};
    job_t *job = &request->job;
    size_t rows = 0;
    job->access.layer = (int32_t)roll(0, NUM_LAYERS - 1);
    for (int i = 0; i < job->access.num_entries; i++) {
        kv_entry_t *entry = &request->entries[i];
        const model_t *model = model_of(request, i);
        int64_t start = model->lengths[job->access.layer] + (roll(0, 4) ? 0 : roll(-9, 1));
        entry->num_rows = (int32_t)roll(0, MAX_ROWS);
        entry->start_pos = min64(max64(start, 0), MAX_TOKENS - entry->num_rows);
        entry->step = roll(0, 1) ? -1 : model->steps[job->access.layer] + roll(-1, 8);
        entry->epoch = max64(model->epoch + (roll(0, 19) ? 0 : roll(-1, 1)), 0);
        for (int t = 0; t < entry->num_rows; t++, rows++) {
            request->rows[PART_K][rows][0] = random_next(&test_rng);
            request->rows[PART_V][rows][0] = ~request->rows[PART_K][rows][0];
        }
    }
    for (int part = 0; part < KV_PARTS && request->action == WRITE; part++) {
        job->new_rows[part] = SLOT_K + part;
        job->operands[SLOT_K + part] = (operand_t){
            PLACE_HOST, .bytes = rows * sizeof request->rows[0][0], .host = request->rows[part]};
    }
    job->operands[SLOT_HASHES] =
        (operand_t){PLACE_HOST, .is_output = true, .host = request->hashes,
                    .bytes = (size_t)job->access.num_entries * sizeof(uint64_t)};
    job->op = &hashing;
    job->new_rows_dtype = ATTND_FP16;
    job->may_merge = true;
    job->settings = &request->key;
    job->settings_bytes = sizeof request->key;
    job->flops = roll(0, 15) ? 0 : 1e15; /* bulk */
    request->key = roll(0, 7) == 0;
    request->is_faulty = roll(0, 40) == 0;
}

/* A free frontend leases the request's sequences, or commits the lease that it has. */
static void invent_lease(request_t *request) {
    frontend_t *frontend = request->frontend;
    const lease_t *lease = frontend->lease;
    kv_access_t *access = &request->job.access;
    access->layer = KV_ALL_LAYERS;
    if (lease) {
        request->action = COMMIT;
        access->num_entries = lease->num_entries;
        write_leased_pages(frontend);
    }
    for (int i = 0; i < access->num_entries; i++) {
        kv_entry_t *entry = &request->entries[i];
        if (lease) {
            *entry = (kv_entry_t){.id = lease->entries[i].id};
            frontend->lengths[i] =
                (int32_t)roll(lease->entries[i].start_pos, lease->entries[i].length);
            continue;
        }
        const model_t *model = model_of(request, i);
        int64_t start =
            min64(model->lengths[0], model->lengths[1]) + (roll(0, 4) ? 0 : roll(-9, 1));
        entry->num_rows = (int32_t)roll(1, MAX_ROWS);
        entry->start_pos = min64(max64(start, 0), MAX_TOKENS - entry->num_rows);
        entry->step = -1;
        entry->epoch = model->epoch;
        for (int t = 0; t < MAX_ROWS; t++)
            frontend->tokens[i][t] = random_next(&test_rng);
    }
}

static void submit(request_t *request) {
    static const action_t actions[] = {WRITE,  WRITE,  WRITE, WRITE, WRITE, WRITE,
                                       WRITE,  READ,   FORK,  FORK,  FORK,  TRUNCATE,
                                       DELETE, DELETE, CLAIM, LEASE, LEASE, LEASE};
    request->action = actions[roll(0, COUNT_OF(actions) - 1)];
    request->frontend =
        request->action == LEASE ? &sim.frontends[roll(0, NUM_FRONTENDS - 1)] : NULL;
    if (request->frontend && request->frontend->is_busy)
        return;
    request->cache = request->frontend ? request->frontend->cache : (int)roll(0, NUM_CACHES - 1);
    request->serial = sim.serial;
    request->length = roll(request->action == FORK ? -8 : 0, 12);
    request->length = max64(request->length, -1);
    request->is_cancelled = request->is_faulty = false;
    int count = request->action == FORK                                        ? 2
                : (request->action > FORK && !request->frontend) || roll(0, 2) ? 1
                                                                               : MAX_ENTRIES;
    for (int64_t i = 0, id = roll(0, NUM_IDS - 1); i < count; i++, id += roll(1, NUM_IDS / 3))
        request->entries[i] = (kv_entry_t){.id = id % NUM_IDS};
    request->job = (job_t){
        .done = on_done,
        .apply = request->action >= FORK ? apply_action : NULL,
        .cache = sim.caches[request->cache],
        .access = {request->entries, count, .writes = request->action != READ},
        .queue_nodes = request->queue_nodes,
        .timeout_us = roll(0, 9) ? 0 : roll(1, 300),
    };
    if (request->action < FORK)
        invent_inference(request);
    if (request->frontend)
        invent_lease(request);

    bool is_full = sched_load(sim.sched).waiting >= MAX_QUEUE;
    attnd_status_t status = sched_submit(sim.sched, &request->job);
    if (status != ATTND_OUT_OF_MEMORY || !sim.starves_allocations)
        CHECK_EQ(status, is_full ? ATTND_OVERLOADED : ATTND_OK);
    sim.statuses[status] += status != ATTND_OK;
    request->is_pending = status == ATTND_OK;
    if (request->frontend)
        request->frontend->is_busy = request->is_pending;
    for (int i = 0; request->is_pending && i < request->job.access.num_entries; i++)
        model_of(request, i)->num_pending++;
}

static void kill_frontend(frontend_t *frontend) {
    frontend->lease->kv->now_ns = sim.now_ns;
    lease_abort(frontend->lease);
    frontend->lease = NULL;
    release_sequences(frontend);
    sim.num_deaths++;
}

/* The model is up to date only after a poll, so that is when frontends act. */
static void poll_and_compare(void) {
    sched_poll(sim.sched);
    frontend_t *frontend = &sim.frontends[roll(0, NUM_FRONTENDS - 1)];
    if (frontend->lease && !frontend->is_busy && roll(0, 1))
        (roll(0, 3) ? write_leased_pages : kill_frontend)(frontend);
    for (int c = 0; c < NUM_CACHES; c++)
        compare_idle_sequences(c);
}

static void drain(void) {
    for (sched_load_t load; load = sched_load(sim.sched), load.waiting + load.running;) {
        poll_and_compare();
        for (int worker = 0; worker <= sim.num_workers; worker++)
            sched_step(sim.sched, worker);
    }
    for (int c = 0; c < NUM_CACHES; c++)
        audit_pages(c);
}

/* Returns whether it submitted a job. */
static bool take_step(void) {
    sim.serial++;
    sim.now_ns += roll(0, 3000) ? roll(0, 5000) : roll(0, 2 * TTL_NS);
    if (sim.starves_allocations && !mem_failure_pending())
        mem_fail_nth(roll(1, 40));
    request_t *request = &sim.requests[roll(0, MAX_PENDING - 1)];
    CHECK_MSG(!request->is_pending || sim.serial - request->serial < PATIENCE_STEPS,
              "a job starves");

    /* The device is slow for a while, then fast, so that queues fill and empty. */
    int64_t die = roll(0, 99), device_share = sim.serial / 500 % 2 ? 8 : 45;
    if (die < device_share) {
        sched_step(sim.sched, (int)roll(0, sim.num_workers));
    } else if (die < device_share + 12) {
        poll_and_compare();
    } else if (!request->is_pending) {
        submit(request);
        return true;
    } else if (roll(0, 30) == 0) {
        request->is_cancelled = true;
        sched_cancel(sim.sched, &request->job);
    }
    if (roll(0, 2000) == 0)
        drain();
    return false;
}

static int64_t fake_clock(void *context) {
    (void)context;
    return sim.now_ns;
}

static void ignore_wake(void *context) {
    (void)context;
}

static void create_cache(int c, int64_t page_size, double ttl_s) {
    static cache_config_t config = {CACHE_GQA,
                                    ATTND_FP16,
                                    NUM_PAGES,
                                    .num_layers = NUM_LAYERS,
                                    .num_kv_heads = 1,
                                    .head_dim = HEAD_DIM,
                                    .head_dim_v = HEAD_DIM};
    config.page_size = page_size;
    config.ttl_s = ttl_s;
    for (int layer = 0; layer < NUM_LAYERS; layer++)
        config.scales[PART_K][layer] = config.scales[PART_V][layer] = 1;
    store_t *store = sched_store(sim.sched);
    CHECK_OK(cache_create(store->memory, &store->page_tables, c ? "expiring" : "lasting", &config,
                          &sim.caches[c]));
    CHECK_OK(registry_put(&store->caches, sim.caches[c]));
    named_release(sim.caches[c]);
}

static void simulate(int num_workers, int64_t num_jobs, bool starves_allocations) {
    memset(&sim, 0, sizeof sim);
    sim.num_workers = num_workers;
    int64_t blocks_before = mem_live_blocks();
    attnd_device_t *device;
    CHECK_OK(attnd_device_open("cpu", NULL, &device));
    /* So little memory that page tables keep filling up and starting over. */
    sched_config_t config = {device,
                             num_workers,
                             192 * KIB,
                             MAX_QUEUE,
                             .wake = ignore_wake,
                             .clock_ns = fake_clock,
                             .is_simulated = true};
    CHECK_OK(sched_create(&config, &sim.sched));
    create_cache(0, 2, 0);
    create_cache(1, 4, TTL_NS / 1e9);

    for (int c = 0; c < NUM_CACHES; c++)
        for (int id = 0; id < NUM_IDS; id++)
            sim.models[c][id] = (model_t){.cache = c, .id = id};
    for (int i = 0; i < NUM_FRONTENDS; i++)
        sim.frontends[i].cache = i % NUM_CACHES;
    sim.starves_allocations = starves_allocations;
    for (int64_t submitted = 0; submitted < (test_small ? num_jobs / 10 : num_jobs);)
        submitted += take_step();
    drain();
    for (int i = 0; i < NUM_FRONTENDS; i++)
        if (sim.frontends[i].lease)
            kill_frontend(&sim.frontends[i]);
    mem_fail_nth(0);
    sched_destroy(sim.sched);
    attnd_device_close(device);
    CHECK_EQ(mem_live_blocks(), blocks_before);

    /* The run must have met every kind of event. */
    static const attnd_status_t refusals[] = {ATTND_SEQUENCE_NOT_FOUND,
                                              ATTND_CONTEXT_GAP,
                                              ATTND_STALE_STEP,
                                              ATTND_ALREADY_EXISTS,
                                              ATTND_OUT_OF_PAGES,
                                              ATTND_OVERLOADED,
                                              ATTND_DEADLINE_EXCEEDED,
                                              ATTND_CONFLICT,
                                              ATTND_TOO_LARGE,
                                              ATTND_FENCED,
                                              ATTND_LEASED};
    for (size_t i = 0; i < COUNT_OF(refusals); i++)
        CHECK_MSG(sim.statuses[refusals[i]], "no job got %s", attnd_status_name(refusals[i]));
    for (int action = 0; action < NUM_ACTIONS; action++)
        CHECK(sim.successes[action] > 0);
    CHECK(sim.num_merged > 0 && sim.num_copies > 0 && sim.num_expired > 0);
    CHECK(sim.num_deaths > 0 && sim.num_known > 0);
    CHECK(sim.num_slices > 0 && (sim.num_stopped > 0 || test_small));
    CHECK_EQ(sim.statuses[ATTND_OUT_OF_MEMORY] > 0, starves_allocations);
}

TEST(a_million_jobs_match_the_model) {
    simulate(3, 1000000, false);
}

TEST(one_worker_serves_both_lanes) {
    simulate(1, 100000, false);
}

TEST(failed_allocations_leave_no_trace) {
    simulate(2, 100000, true);
}

int main(int argc, char **argv) {
    return run_unit_tests(argc, argv);
}
