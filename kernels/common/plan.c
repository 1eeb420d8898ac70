#include "kernels/common/plan.h"

#include "core/alloc.h"

#include <assert.h>
#include <string.h>

attnd_status_t attnd_plan_create(const attnd_device_t *device, attnd_plan_t **plan) {
    if (!device || !plan)
        return INVALID("%s is NULL", device ? "plan" : "device");
    *plan = mem_zalloc(1, sizeof **plan);
    if (!*plan)
        return ATTND_OUT_OF_MEMORY;
    (*plan)->device = device;
    return ATTND_OK;
}

void attnd_plan_destroy(attnd_plan_t *plan) {
    if (!plan)
        return;
    mem_free(plan->table.data);
    for (int i = 0; i < PLAN_ARRAYS; i++)
        mem_free(plan->arrays[i].data);
    for (int i = 0; i < PLAN_SCRATCHES; i++)
        mem_free(plan->scratch[i].data);
    mem_free(plan);
}

attnd_status_t read_struct(const char *name, void *ours, size_t our_size, const void *theirs,
                           size_t size) {
    if (!theirs)
        return INVALID("%s is NULL", name);
    for (size_t i = our_size; i < size; i++)
        if (((const char *)theirs)[i])
            return INVALID("%s sets a field, at byte %zu, that attnd %s lacks; use a later library",
                           name, i, attnd_version());
    memset(ours, 0, our_size);
    memcpy(ours, theirs, size < our_size ? size : our_size);
    return ATTND_OK;
}

static void empty(attnd_plan_t *plan) {
    plan->kernel = NULL;
    plan->info = (attnd_plan_info_t){.num_slices = 1};
}

void attnd_plan_configure_sized(attnd_plan_t *plan, const attnd_plan_options_t *options,
                                size_t size) {
    empty(plan);
    plan->options = (attnd_plan_options_t){0};
    plan->unknown_option = options && READ_STRUCT(&plan->options, options, size) != ATTND_OK;
}

const attnd_plan_info_t *attnd_plan_info(const attnd_plan_t *plan) {
    return &plan->info;
}

attnd_status_t plan_begin(attnd_plan_t *plan, const char *op, const void *problem) {
    if (!plan || !problem)
        return INVALID("%s is NULL", plan ? "problem" : "plan");
    empty(plan);
    plan->op = op;
    plan->num_arrays = 0;
    memset(plan->state, 0, sizeof plan->state);
    if (plan->unknown_option)
        return INVALID("the plan has an option that attnd %s lacks; use a later library",
                       attnd_version());
    if (plan->options.slice_us < 0)
        return INVALID("slice_us is %d; use 0 or more", plan->options.slice_us);
    return ATTND_OK;
}

static attnd_status_t grow(plan_buffer_t *buffer, size_t bytes) {
    return RESERVE(buffer->data, buffer->capacity, bytes ? bytes : 1);
}

attnd_status_t plan_keep(attnd_plan_t *plan, const int32_t **array, int64_t count) {
    assert(plan->num_arrays < PLAN_ARRAYS);
    plan_buffer_t *copy = &plan->arrays[plan->num_arrays++];
    size_t bytes = (size_t)count * sizeof **array;
    TRY(grow(copy, bytes));
    if (bytes)
        memcpy(copy->data, *array, bytes);
    *array = (const int32_t *)copy->data;
    return ATTND_OK;
}

static bool device_runs(const attnd_device_t *device, family_t family) {
    return family == device->family || (family == FAMILY_PORTABLE && device_is_gpu(device));
}

attnd_status_t plan_choose(attnd_plan_t *plan, const kernel_t *const *kernels, size_t count) {
    for (size_t i = 0; i < count; i++) {
        const kernel_t *kernel = kernels[i];
        if (!device_runs(plan->device, kernel->family) || (kernel->covers && !kernel->covers(plan)))
            continue;
        plan->info.kernel = kernel->name;
        if (kernel->plan)
            TRY(kernel->plan(plan));
        plan->info.table = plan->table.data;
        plan->kernel = kernel;
        return ATTND_OK;
    }
    return INVALID("no %s kernel covers this %s problem", attnd_device_family(plan->device),
                   plan->op);
}

static attnd_status_t check_buffer(const char *name, const void *buffer, size_t bytes) {
    if (bytes && (!buffer || (uintptr_t)buffer % 256))
        return INVALID("launch.%s is %s; the plan needs %zu bytes there, 256-byte aligned", name,
                       buffer ? "misaligned" : "NULL", bytes);
    return ATTND_OK;
}

attnd_status_t plan_read_launch(const attnd_plan_t *plan, const char *op, attnd_launch_t *ours,
                                const attnd_launch_t *launch, size_t size) {
    if (!plan)
        return INVALID("plan is NULL");
    TRY(READ_STRUCT(ours, launch, size));
    if (!plan->kernel || strcmp(plan->op, op) != 0)
        return INVALID("the plan holds no %s problem; call attnd_%s_plan first", op, op);
    if (ours->slice < 0 || ours->slice > plan->info.num_slices)
        return INVALID("launch.slice is %d; use 0 for all, or 1 to %d", ours->slice,
                       plan->info.num_slices);
    TRY(check_buffer("table", ours->table, plan->info.table_bytes));
    return check_buffer("workspace", ours->workspace, plan->info.workspace_bytes);
}

attnd_status_t plan_table_add(attnd_plan_t *plan, size_t bytes, size_t *offset) {
    size_t end = plan->info.table_bytes;
    *offset = (size_t)round_up((int64_t)end, 16);
    TRY(grow(&plan->table, *offset + bytes));
    memset(plan->table.data + end, 0, *offset + bytes - end);
    plan->info.table_bytes = *offset + bytes;
    return ATTND_OK;
}

attnd_status_t plan_table_add_lengths(attnd_plan_t *plan, const attnd_paged_batch_t *batch) {
    size_t count = (size_t)batch->batch_size, offset = 0;
    TRY(plan_table_add(plan, (3 * count + 1) * sizeof(int32_t), &offset));
    assert(offset == 0);
    int32_t *to = PLAN_TABLE(plan, int32_t, offset);
    memcpy(to, batch->qo_indptr, (count + 1) * sizeof *to);
    if (count) {
        memcpy(to + count + 1, batch->kv_starts, count * sizeof *to);
        memcpy(to + 2 * count + 1, batch->kv_lens, count * sizeof *to);
    }
    return ATTND_OK;
}

size_t plan_workspace_add(attnd_plan_t *plan, size_t bytes) {
    size_t offset = (size_t)round_up((int64_t)plan->info.workspace_bytes, 256);
    plan->info.workspace_bytes = offset + bytes;
    return offset;
}

void *plan_scratch(attnd_plan_t *plan, int which, size_t bytes) {
    assert(which >= 0 && which < PLAN_SCRATCHES);
    return grow(&plan->scratch[which], bytes) == ATTND_OK ? plan->scratch[which].data : NULL;
}
