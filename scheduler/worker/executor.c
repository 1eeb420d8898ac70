#include "scheduler/worker/executor.h"

#include "core/alloc.h"
#include "scheduler/worker/append.h"
#include "scheduler/worker/operands.h"

enum { MAX_PAUSED = 16, MAX_ROW_SLICES = 1 << 16 };

/* A batch in progress. */
typedef struct run {
    batch_t batch;
    executor_t *executor;
    const job_t *first;
    arena_t scratch;
    kv_entry_t **entries; /* of all the jobs */
    int32_t num_entries, slices_done;
    append_method_t append;
    bool uses_tables;
    block_t borrowed;
    int64_t launched_ns;
} run_t;

static void destroy_run(run_t *run) {
    if (!run)
        return;
    arena_free(&run->scratch);
    attnd_plan_destroy(run->batch.plan);
    mem_free(run);
}

static attnd_status_t ensure_spare(executor_t *executor) {
    if (!executor->spare && !(executor->spare = mem_zalloc(1, sizeof(run_t))))
        return ATTND_OUT_OF_MEMORY;
    attnd_plan_t **plan = &executor->spare->batch.plan;
    return *plan ? ATTND_OK : attnd_plan_create(executor->store->device, plan);
}

attnd_status_t executor_init(executor_t *executor, int index, bool is_urgent,
                             size_t workspace_bytes) {
    const store_t *store = executor->store;
    /* A table fills up before it is reused. On a CPU that is resident memory, so it is small. */
    size_t table_bytes = workspace_bytes / (device_is_gpu(store->device) ? 8 : 1024);
    TRY(transfer_init(&executor->transfer, store->device, is_urgent));
    TRY(tables_init(&executor->tables, store->memory, index, table_bytes));
    TRY(memory_alloc(store->memory, "a worker's workspace", workspace_bytes, &executor->workspace));
    return ensure_spare(executor);
}

void executor_destroy(executor_t *executor) {
    if (!executor->store)
        return;
    destroy_run(executor->spare);
    memory_free(executor->store->memory, &executor->workspace);
    tables_destroy(&executor->tables);
    transfer_destroy(&executor->transfer);
}

/* ---- Preparing: nothing here changes a sequence's rows ---- */

/* The worker's table serves quick batches. A long job cannot count on it across a pause, so its
 * lists, like any that do not fit, are staged with its other inputs and freed with them. */
static attnd_status_t place_page_lists(run_t *run, int32_t *starts) {
    tables_t *tables = &run->executor->tables;
    run->batch.kv_indices = (const int32_t *)tables->block.data;
    run->uses_tables = run->first->lane == LANE_QUICK &&
                       tables_place(tables, run->entries, run->num_entries, starts);
    if (run->uses_tables)
        return ATTND_OK;
    int64_t total = tables_pack(run->entries, run->num_entries, starts, NULL);
    if (total > INT32_MAX)
        return FAIL(ATTND_TOO_LARGE, "seq_ids reach too many pages for one launch; send fewer");
    int32_t *lists = batch_stage(&run->batch, SECTION_PAGE_LISTS, (size_t)total * sizeof *lists);
    if (!lists)
        return ATTND_OUT_OF_MEMORY;
    tables_pack(run->entries, run->num_entries, starts, lists);
    return ATTND_OK;
}

static attnd_status_t describe_sequences(run_t *run) {
    batch_t *batch = &run->batch;
    size_t count = 0;
    for (int j = 0; j < batch->num_jobs; j++)
        count += (size_t)batch->jobs[j]->access.num_entries;
    run->entries = batch_scratch(batch, count * sizeof *run->entries);
    int32_t *qo_indptr = batch_scratch(batch, (3 * count + 1) * sizeof *qo_indptr);
    if (!run->entries || !qo_indptr)
        return ATTND_OUT_OF_MEMORY;

    int32_t *kv_lens = qo_indptr + count + 1, *kv_starts = kv_lens + count;
    int32_t num_rows = qo_indptr[0] = 0;
    for (int j = 0; j < batch->num_jobs; j++)
        for (int32_t i = 0; i < batch->jobs[j]->access.num_entries; i++) {
            kv_entry_t *entry = run->entries[run->num_entries] = &batch->jobs[j]->access.entries[i];
            kv_lens[run->num_entries] = entry->length;
            kv_starts[run->num_entries] = 0;
            qo_indptr[++run->num_entries] = num_rows += entry->num_rows;
        }
    if (run->first->op->run)
        TRY(place_page_lists(run, kv_starts));

    const cache_t *cache = run->first->cache;
    batch->paged =
        (attnd_paged_batch_t){run->num_entries, cache->kv.page_size, qo_indptr, kv_starts, kv_lens};
    batch->num_pages = cache->config.num_pages;
    for (int part = 0; part < cache->num_parts; part++)
        batch->pools[part] = cache_pool(cache, run->first->access.layer, part);
    int num_scales = cache->config.kind->num_scales;
    for (int part = 0; num_scales > 0 && part < min64(cache->num_parts, KV_PARTS); part++) {
        int64_t scale = min64(part, num_scales - 1);
        batch->scales[part] = cache->config.scales[scale][run->first->access.layer];
    }
    return ATTND_OK;
}

static attnd_status_t plan(run_t *run, int32_t slice_us) {
    batch_t *batch = &run->batch;
    attnd_plan_options_t options = {.batch_invariant = run->first->batch_invariant,
                                    .slice_us = slice_us};
    attnd_plan_configure(batch->plan, &options);
    if (run->first->op->plan)
        TRY(run->first->op->plan(batch));
    const attnd_plan_info_t *info = attnd_plan_info(batch->plan);
    run->batch.sections[SECTION_TABLE] =
        (section_t){true, .bytes = info->table_bytes, .contents = info->table};
    run->batch.sections[SECTION_WORKSPACE] = (section_t){true, .bytes = info->workspace_bytes};
    batch->num_slices = info->num_slices;
    if (run->first->op->slices_by_rows && slice_us)
        batch->num_slices =
            (int32_t)min64(run->first->cost_ns / 1000 / slice_us + 1, MAX_ROW_SLICES);
    if (!batch->kernel)
        batch->kernel = info->kernel;
    return ATTND_OK;
}

static attnd_status_t lay_out(run_t *run) {
    batch_t *batch = &run->batch;
    for (int slot = 0; slot < MAX_OPERANDS; slot++) {
        section_t *section = &run->batch.sections[slot];
        const int *new_rows = run->first->new_rows;
        if (run->append == APPEND_BY_COPY && (slot == new_rows[PART_K] || slot == new_rows[PART_V]))
            continue;
        if (!section->is_used && run->first->operands[slot].place != PLACE_NONE) {
            batch->data[slot] = operands_in_place(batch, slot, &section->bytes);
            section->is_used = !batch->data[slot];
        }
    }
    size_t total = 0;
    for (section_t *section = run->batch.sections; section < run->batch.sections + NUM_SECTIONS;
         section++) {
        section->offset = total;
        size_t bytes = (size_t)min64((int64_t)section->bytes, (int64_t)1 << 56);
        total += section->is_used ? (size_t)round_up((int64_t)bytes, 256) : 0;
    }
    char *base = run->executor->workspace.data;
    if (total > run->executor->workspace.bytes || run->executor->workspace_holder) {
        TRY(memory_borrow(run->executor->store->memory, "the request", total, &run->borrowed));
        base = run->borrowed.data;
    } else {
        run->executor->workspace_holder = run;
    }
    for (int slot = 0; slot < NUM_SECTIONS; slot++)
        if (run->batch.sections[slot].is_used)
            batch->data[slot] = base + run->batch.sections[slot].offset;
    if (batch->sections[SECTION_PAGE_LISTS].is_used)
        batch->kv_indices = batch->data[SECTION_PAGE_LISTS];
    return ATTND_OK;
}

static attnd_status_t copy_in(run_t *run) {
    executor_t *executor = run->executor;
    transfer_t *transfer = &executor->transfer;
    for (int i = 0; i < NUM_SECTIONS; i++) {
        const section_t *section = &run->batch.sections[i];
        if (section->contents)
            TRY(transfer_gather_upload(transfer, run->batch.data[i], section->contents,
                                       section->bytes));
        else if (i < MAX_OPERANDS && section->is_used && !run->first->operands[i].is_output)
            TRY(operands_gather(&run->batch, i));
    }
    if (!run->uses_tables)
        return ATTND_OK;
    return tables_upload(&executor->tables, run->entries, run->num_entries, transfer);
}

static attnd_status_t prepare(run_t *run, int32_t slice_us) {
    if (run->first->cache)
        TRY(describe_sequences(run));
    run->append = append_method(&run->batch);
    if (run->append == APPEND_BY_KERNEL)
        TRY(append_stage_slots(&run->batch));
    TRY(plan(run, slice_us));
    TRY(operands_prepare(&run->batch));
    TRY(lay_out(run));
    return copy_in(run);
}

/* ---- Computing ---- */

static attnd_status_t write_rows(run_t *run) {
    run->launched_ns = now_ns();
    TRY(append_rows(&run->batch, run->append));
    TRY(transfer_launch(run->batch.transfer));
    for (int j = 0; j < run->batch.num_jobs; j++)
        run->batch.jobs[j]->took_effect = true;
    return ATTND_OK;
}

/* Returns with slices left if the quantum has run out. */
static attnd_status_t launch_slices(run_t *run) {
    executor_t *executor = run->executor;
    batch_t *batch = &run->batch;
    attnd_launch_t launch = {
        .stream = executor->transfer.stream,
        .table = batch->data[SECTION_TABLE],
        .workspace = batch->data[SECTION_WORKSPACE],
    };
    if (batch->num_slices == 1)
        return run->first->op->run ? run->first->op->run(batch, &launch) : ATTND_OK;
    for (int64_t pause_ns = now_ns() + executor->quantum_ns;;) {
        if (run->append != APPEND_BY_OP)
            TRY(job_check_cancelled(run->first));
        launch.slice = ++run->slices_done;
        TRY(run->first->op->run(batch, &launch));
        if (launch.slice == batch->num_slices)
            return ATTND_OK;
        TRY(transfer_finish(batch->transfer));
        executor->between_slices(executor);
        if (now_ns() >= pause_ns) {
            batch->jobs[0]->is_paused = true;
            return ATTND_OK;
        }
    }
}

static bool is_copied_out(const run_t *run, int slot) {
    const operand_t *operand = &run->first->operands[slot];
    return run->batch.sections[slot].is_used && operand->place != PLACE_NONE && operand->is_output;
}

static attnd_status_t compute(run_t *run) {
    TRY(launch_slices(run));
    if (run->first->is_paused)
        return ATTND_OK;
    for (int slot = 0; slot < MAX_OPERANDS; slot++)
        if (is_copied_out(run, slot))
            TRY(operands_scatter(&run->batch, slot));
    TRY(transfer_launch(run->batch.transfer));
    return transfer_finish(run->batch.transfer);
}

static void finish(run_t *run) {
    const batch_t *batch = &run->batch;
    int64_t computed_ns = now_ns();
    for (int slot = 0; slot < MAX_OPERANDS; slot++)
        if (is_copied_out(run, slot))
            operands_collect(batch, slot);
    for (int j = 0; j < batch->num_jobs; j++) {
        job_t *job = batch->jobs[j];
        job->kernel = batch->kernel;
        job->batch_requests = batch->num_jobs;
        job->leads_batch = j == 0;
        job->launched_ns = run->launched_ns;
        job->computed_ns = computed_ns;
    }
}

static void end_run(run_t *run, attnd_status_t status) {
    executor_t *executor = run->executor;
    if (status == ATTND_OK) {
        finish(run);
    } else {
        transfer_finish(&executor->transfer);
        if (run->uses_tables)
            tables_forget(&executor->tables);
    }
    memory_return(executor->store->memory, &run->borrowed);
    if (executor->workspace_holder == run)
        executor->workspace_holder = NULL;
    arena_reset(&run->scratch);
    destroy_run(executor->spare);
    executor->spare = run;
}

static attnd_status_t begin_run(executor_t *executor, job_t **jobs, int num_jobs, run_t **result) {
    if (jobs[0]->lane == LANE_BULK && executor->num_paused == MAX_PAUSED)
        return ATTND_OUT_OF_MEMORY;
    TRY(ensure_spare(executor));
    run_t *run = *result = executor->spare;
    executor->spare = NULL;
    *run = (run_t){
        .batch = {.jobs = jobs,
                  .num_jobs = num_jobs,
                  .device = executor->store->device,
                  .plan = run->batch.plan,
                  .store = executor->store,
                  .transfer = &executor->transfer,
                  .scratch = &run->scratch},
        .executor = executor,
        .first = jobs[0],
        .scratch = run->scratch,
    };
    TRY(prepare(run, jobs[0]->lane == LANE_BULK ? SLICE_US : 0));
    return write_rows(run);
}

/* Returns false if several jobs failed with no effect, so that each can be tried alone. */
static bool run_together(executor_t *executor, job_t **jobs, int num_jobs) {
    job_t *first = jobs[0];
    run_t *run = first->run;
    first->run = NULL;
    executor->num_paused -= run != NULL;
    attnd_status_t status = run ? ATTND_OK : begin_run(executor, jobs, num_jobs, &run);
    if (status == ATTND_OK)
        status = compute(run);
    if (first->is_paused) {
        first->run = run;
        executor->num_paused++;
        return true;
    }
    bool is_settled = status == ATTND_OK || num_jobs == 1 || first->took_effect;
    first->must_wait = is_settled && status == ATTND_OUT_OF_MEMORY && !first->took_effect &&
                       executor->num_paused > 0;
    for (int j = 0; is_settled && !first->must_wait && j < num_jobs; j++)
        job_fail(jobs[j], status);
    if (run)
        end_run(run, status);
    return is_settled;
}

void executor_run(executor_t *executor, job_t **jobs, int num_jobs) {
    if (!run_together(executor, jobs, num_jobs))
        for (int j = 0; j < num_jobs; j++)
            run_together(executor, &jobs[j], 1);
}
