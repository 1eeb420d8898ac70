#include "api/ops/mla_lists.h"

#include <inttypes.h>

/* The entries of these rows of a list must be -1, or less than `end`. */
static attnd_status_t check_entries(const char *name, const int32_t *list, int32_t width,
                                    int64_t first_row, int64_t end_row, int64_t end) {
    for (int64_t at = first_row * width; at < end_row * width; at++) {
        if (list[at] >= -1 && list[at] < end)
            continue;
        set_last_error("%s[%" PRId64 ", %" PRId64 "] is %d", name, at / width, at % width,
                       list[at]);
        if (end == 0)
            return INVALID("%s, but there is no key to name; use -1", attnd_last_error());
        return INVALID("%s; use 0 to %" PRId64 ", or -1 for none", attnd_last_error(), end - 1);
    }
    return ATTND_OK;
}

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
    return check_entries("extra_indices", call->args[EXTRA_INDICES].indices, problem->extra_topk, 0,
                         SIZE(call, TOKENS),
                         (int64_t)SIZE(call, EXTRA_PAGES) * problem->extra_page_size);
}

attnd_status_t plan_lists(batch_t *batch, const attnd_mla_problem_t *problem) {
    const attnd_paged_batch_t *paged = &batch->paged;
    const int32_t *joined = NULL;
    TRY(join_indices(batch, TOPK_INDICES, FOR_DEVICE, &joined));
    for (int32_t b = 0; b < paged->batch_size; b++)
        TRY(check_entries("topk_indices", joined, problem->topk, paged->qo_indptr[b],
                          paged->qo_indptr[b + 1], paged->kv_lens[b]));
    return problem->extra_topk ? join_indices(batch, EXTRA_INDICES, FOR_DEVICE, NULL) : ATTND_OK;
}
