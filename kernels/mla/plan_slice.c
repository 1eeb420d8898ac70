/* Adding a slice to the table, for the planners of dense MLA and of index lists. */
#include "kernels/mla/mla.h"
#include "kernels/mla/schedule.h"

attnd_status_t mla_add_slice(attnd_plan_t *plan, const mla_batch_t *batch,
                             const mla_scratch_t *scratch, int32_t group_blocks, int32_t first,
                             int32_t count, size_t *offset, int64_t *partials) {
    TRY(plan_table_add(plan, mla_slice_bytes(batch, (int64_t)count * group_blocks), offset));
    mla_slice_t *slice = PLAN_TABLE(plan, mla_slice_t, *offset);
    mla_planner_t planner;
    mla_write_slice(batch, scratch, group_blocks, first, count, &planner, slice);
    plan->info.table_bytes = (size_t)((const char *)mla_next_slice(slice) - plan->table.data);
    for (const mla_merge_t *merge = mla_merges(slice);
         merge < mla_merges(slice) + slice->num_merges; merge++)
        *partials = max64(*partials, mla_partial_of(merge, merge->split) + 1);
    return ATTND_OK;
}
