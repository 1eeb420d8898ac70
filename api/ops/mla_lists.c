#include "api/ops/mla_lists.h"

#include "kernels/mla/check_lists.h"

#include <string.h>

static attnd_status_t check_extra_inputs(call_t *call, const attnd_mla_problem_t *problem) {
    for (int slot = EXTRA_CKV; slot <= EXTRA_KPE; slot++) {
        bool needed = call_has(call, EXTRA_INDICES) && (slot == EXTRA_CKV || !problem->no_rope);
        if (needed != call_has(call, slot))
            return needed ? INVALID("extra_indices needs the input %s", slot_name(call, slot))
                          : INVALID("%s is given without %s", slot_name(call, slot),
                                    call_has(call, EXTRA_INDICES) ? "q_pe" : "extra_indices");
        if (needed && call->args[slot].type.dtype != problem->kv_dtype)
            return INVALID("%s is %s; use %s, as the other keys do", slot_name(call, slot),
                           attnd_dtype_name(call->args[slot].type.dtype),
                           attnd_dtype_name(problem->kv_dtype));
        call->may_merge &= !needed || call->args[slot].carrier == RESIDENT;
    }
    return ATTND_OK;
}

attnd_status_t check_lists(call_t *call, attnd_mla_problem_t *problem) {
    for (int slot = TOPK_INDICES; slot <= EXTRA_INDICES; slot++) {
        int64_t width = call_has(call, slot) ? call->args[slot].type.sides[1] : 0;
        if (call_has(call, slot) && (width < 1 || width > ATTND_MLA_MAX_TOPK))
            return refuse_shape(call, slot, "use lists of 1 to %d entries", ATTND_MLA_MAX_TOPK);
        *(slot == TOPK_INDICES ? &problem->topk : &problem->extra_topk) = (int32_t)width;
    }
    TRY(check_extra_inputs(call, problem));
    if (!problem->extra_topk)
        return ATTND_OK;
    if (!problem->topk)
        return INVALID("extra_indices needs the input topk_indices");
    problem->extra_page_size = SIZE(call, EXTRA_PAGE_SLOTS);
    if (problem->extra_page_size < 1 || problem->extra_page_size > ATTND_MAX_PAGE_SIZE)
        return refuse_shape(call, EXTRA_CKV, "use a page size of 1 to %d", ATTND_MAX_PAGE_SIZE);
    return ATTND_OK;
}

/* Lists that are resident on a GPU are checked there, through the worker's pinned memory. */
static attnd_status_t find_bad_entries(batch_t *batch, bool is_resident, mla_list_check_t *lists,
                                       int32_t count) {
#if ATTND_HAVE_CUDA
    if (is_resident && device_is_gpu(batch->device)) {
        mla_list_check_t *pinned = (mla_list_check_t *)batch->transfer->ring;
        for (int64_t first = 0, some = 0; first < count; first += some) {
            some = min64(count - first, TRANSFER_CHUNK_BYTES / sizeof *lists);
            memcpy(pinned, lists + first, (size_t)some * sizeof *lists);
            TRY(mla_check_lists_on_gpu(pinned, (int32_t)some, batch->transfer->stream));
            TRY(transfer_wait(batch->transfer));
            memcpy(lists + first, pinned, (size_t)some * sizeof *lists);
        }
        return ATTND_OK;
    }
#endif
    (void)batch, (void)is_resident;
    for (mla_list_check_t *list = lists; list < lists + count; list++) {
        int32_t column = 0;
        while (column < list->width && mla_entry_is_good(list->entries[column], list->end))
            column++;
        list->column = column;
        list->entry = column < list->width ? list->entries[column] : 0;
    }
    return ATTND_OK;
}

static attnd_status_t refuse_entry(int slot, int32_t token, const mla_list_check_t *list) {
    set_last_error("%s[%d, %d] is %d", slot == TOPK_INDICES ? "topk_indices" : "extra_indices",
                   token, list->column, list->entry);
    if (list->end == 0)
        return INVALID("%s, but there is no key to name; use -1", attnd_last_error());
    return INVALID("%s; use 0 to %d, or -1 for none", attnd_last_error(), list->end - 1);
}

/* `lists` has each token's `end`. */
static attnd_status_t plan_list(batch_t *batch, int slot, int32_t width, mla_list_check_t *lists) {
    bool is_resident = batch->jobs[0]->operands[slot].place == PLACE_TENSOR;
    int32_t count = 0;
    for (int j = 0; j < batch->num_jobs; j++) {
        const operand_t *operand = &batch->jobs[j]->operands[slot];
        const int32_t *entries =
            is_resident ? (const int32_t *)operand->tensor->block.data : operand->indices;
        for (int64_t token = 0; token < SIZE(batch->jobs[j], TOKENS); token++, count++) {
            lists[count].entries = entries + token * width;
            lists[count].width = width;
        }
    }
    TRY(find_bad_entries(batch, is_resident, lists, count));
    for (int32_t token = 0; token < count; token++)
        if (lists[token].column < width)
            return refuse_entry(slot, token, &lists[token]);
    return is_resident ? ATTND_OK : join_indices(batch, slot, FOR_DEVICE, NULL);
}

attnd_status_t plan_lists(batch_t *batch, const attnd_mla_problem_t *problem) {
    const attnd_paged_batch_t *paged = &batch->paged;
    int32_t tokens = paged->qo_indptr[paged->batch_size];
    mla_list_check_t *lists = batch_scratch(batch, (size_t)tokens * sizeof *lists);
    if (!lists)
        return ATTND_OUT_OF_MEMORY;
    for (int32_t b = 0; b < paged->batch_size; b++)
        for (int32_t token = paged->qo_indptr[b]; token < paged->qo_indptr[b + 1]; token++)
            lists[token].end = paged->kv_lens[b];
    TRY(plan_list(batch, TOPK_INDICES, problem->topk, lists));
    if (!problem->extra_topk)
        return ATTND_OK;
    int64_t slots = (int64_t)SIZE(batch->jobs[0], EXTRA_PAGES) * problem->extra_page_size;
    for (int32_t token = 0; token < tokens; token++)
        lists[token].end = (int32_t)min64(slots, INT32_MAX);
    return plan_list(batch, EXTRA_INDICES, problem->extra_topk, lists);
}
