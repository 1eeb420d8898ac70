#include "scheduler/worker/executor.h"

#include "scheduler/worker/append.h"
#include "scheduler/worker/operands.h"

/* A batch in progress. */
typedef struct {
    batch_t batch;
    executor_t *executor;
    const job_t *first;
    kv_entry_t **entries; /* of all the jobs */
    int32_t num_entries;
    append_method_t append;
    bool has_uploaded_tables;
    block_t borrowed;
} run_t;

attnd_status_t executor_init(executor_t *executor, int index, bool is_urgent,
                             size_t workspace_bytes) {
    const store_t *store = executor->store;
    /* A table fills up before it is reused. On a CPU that is resident memory, so it is small. */
    size_t table_bytes = workspace_bytes / (device_is_gpu(store->device) ? 8 : 1024);
    TRY(transfer_init(&executor->transfer, store->device, is_urgent));
    TRY(tables_init(&executor->tables, store->memory, index, table_bytes));
    TRY(memory_alloc(store->memory, "a worker's workspace", workspace_bytes, &executor->workspace));
    return attnd_plan_create(store->device, &executor->plan);
}

void executor_destroy(executor_t *executor) {
    if (!executor->store)
        return;
    arena_free(&executor->scratch);
    attnd_plan_destroy(executor->plan);
    memory_free(executor->store->memory, &executor->workspace);
    tables_destroy(&executor->tables);
    transfer_destroy(&executor->transfer);
}

/* ---- Preparing: nothing here changes a sequence's rows ---- */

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
        TRY(tables_place(&run->executor->tables, run->entries, run->num_entries, kv_starts));

    const cache_t *cache = run->first->cache;
    batch->paged =
        (attnd_paged_batch_t){run->num_entries, cache->kv.page_size, qo_indptr, kv_starts, kv_lens};
    batch->num_pages = cache->config.num_pages;
    batch->kv_indices = (const int32_t *)run->executor->tables.block.data;
    for (int part = 0; part < cache->config.kind->num_parts; part++) {
        batch->pools[part] = cache_pool(cache, run->first->access.layer, part);
        batch->scales[part] = cache->config.scales[part][run->first->access.layer];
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
    if (total > run->executor->workspace.bytes) {
        TRY(memory_borrow(run->executor->store->memory, "the request", total, &run->borrowed));
        base = run->borrowed.data;
    }
    for (int slot = 0; slot < NUM_SECTIONS; slot++)
        if (run->batch.sections[slot].is_used)
            batch->data[slot] = base + run->batch.sections[slot].offset;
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
    if (!run->first->op->run)
        return ATTND_OK;
    run->has_uploaded_tables = true;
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

static attnd_status_t launch_slices(run_t *run) {
    executor_t *executor = run->executor;
    attnd_launch_t launch = {
        .stream = executor->transfer.stream,
        .table = run->batch.data[SECTION_TABLE],
        .workspace = run->batch.data[SECTION_WORKSPACE],
    };
    int32_t num_slices = attnd_plan_info(run->batch.plan)->num_slices;
    if (num_slices == 1)
        return run->first->op->run(&run->batch, &launch);
    for (launch.slice = 1; launch.slice <= num_slices; launch.slice++) {
        if (launch.slice > 1) {
            TRY(transfer_finish(&executor->transfer));
            executor->between_slices(executor);
        }
        TRY(run->first->op->run(&run->batch, &launch));
    }
    return ATTND_OK;
}

static bool is_copied_out(const run_t *run, int slot) {
    const operand_t *operand = &run->first->operands[slot];
    return run->batch.sections[slot].is_used && operand->place != PLACE_NONE && operand->is_output;
}

static attnd_status_t compute(run_t *run) {
    executor_t *executor = run->executor;
    TRY(append_rows(&run->batch, run->append));
    TRY(transfer_launch(&executor->transfer));
    for (int j = 0; j < run->batch.num_jobs; j++)
        run->batch.jobs[j]->took_effect = true;
    if (run->first->op->run)
        TRY(launch_slices(run));
    for (int slot = 0; slot < MAX_OPERANDS; slot++)
        if (is_copied_out(run, slot))
            TRY(operands_scatter(&run->batch, slot));
    TRY(transfer_launch(&executor->transfer));
    return transfer_finish(&executor->transfer);
}

static void finish(run_t *run, int64_t launched_ns) {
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
        job->launched_ns = launched_ns;
        job->computed_ns = computed_ns;
    }
}

/* Returns false if several jobs failed with no effect, so that each can be tried alone. */
static bool run_together(executor_t *executor, job_t **jobs, int num_jobs, int32_t slice_us) {
    run_t run = {
        .batch = {.jobs = jobs,
                  .num_jobs = num_jobs,
                  .device = executor->store->device,
                  .plan = executor->plan,
                  .store = executor->store,
                  .transfer = &executor->transfer,
                  .scratch = &executor->scratch},
        .executor = executor,
        .first = jobs[0],
    };
    attnd_status_t status = prepare(&run, slice_us);
    int64_t launched_ns = now_ns();
    if (status == ATTND_OK)
        status = compute(&run);
    bool is_settled = status == ATTND_OK || num_jobs == 1 || jobs[0]->took_effect;
    if (status == ATTND_OK) {
        finish(&run, launched_ns);
    } else {
        for (int j = 0; is_settled && j < num_jobs; j++)
            job_fail(jobs[j], status);
        transfer_finish(&executor->transfer);
        if (run.has_uploaded_tables)
            tables_forget(&executor->tables);
    }
    memory_return(executor->store->memory, &run.borrowed);
    arena_reset(&executor->scratch);
    return is_settled;
}

void executor_run(executor_t *executor, job_t **jobs, int num_jobs, int32_t slice_us) {
    if (!run_together(executor, jobs, num_jobs, slice_us))
        for (int j = 0; j < num_jobs; j++)
            run_together(executor, &jobs[j], 1, slice_us);
}
