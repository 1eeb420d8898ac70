#include "api/ops/indices.h"

#include "kernels/common/check.h"

#include <inttypes.h>

attnd_status_t check_indices(const call_t *call, int slot, int64_t low, int64_t high) {
    const argument_t *arg = &call->args[slot];
    bool is_wide = call->op->tensors[slot].flags & WIDE;
    for (int64_t i = 0; i < arg->count; i++) {
        int64_t value = is_wide ? arg->wide[i] : arg->indices[i];
        if (value < low || value > high)
            return INVALID("%s[%" PRId64 "] is %" PRId64 "; use %" PRId64 " to %" PRId64,
                           slot_name(call, slot), i, value, low, high);
    }
    return ATTND_OK;
}

attnd_status_t count_sequences(call_t *call, int indptr_slot) {
    int64_t count = call->args[indptr_slot].count - 1;
    if (count < 0 || count > MAX_BATCH_SIZE)
        return refuse_shape(call, indptr_slot, "use [batch + 1], for a batch of 0 to %d",
                            MAX_BATCH_SIZE);
    SIZE(call, SEQUENCES) = (int32_t)count;
    return ATTND_OK;
}

attnd_status_t check_split(const call_t *call, int indptr_slot, int rows_slot) {
    const argument_t *indptr = &call->args[indptr_slot];
    const char *name = slot_name(call, indptr_slot);
    int32_t count = SIZE(call, SEQUENCES);
    int64_t rows = call->args[rows_slot].type.sides[0];
    if (indptr->count != count + 1)
        return refuse_shape(call, indptr_slot, "use [%d], for a batch of %d", count + 1, count);
    TRY(check_indptr(name, indptr->indices, count));
    if (indptr->indices[count] != rows)
        return INVALID("%s ends at %d; it must end at %" PRId64 ", the length of %s", name,
                       indptr->indices[count], rows, slot_name(call, rows_slot));
    return ATTND_OK;
}

attnd_status_t default_indices(call_t *call, int slot, int32_t count, int32_t step) {
    argument_t *arg = &call->args[slot];
    arg->count = count;
    arg->indices = arena_alloc(call->arena, (size_t)count * sizeof *arg->indices);
    if (!arg->indices)
        return ATTND_OUT_OF_MEMORY;
    for (int32_t i = 0; i < count; i++)
        arg->indices[i] = i * step;
    return ATTND_OK;
}

int32_t batch_total(const batch_t *batch, axis_t axis) {
    int32_t total = 0;
    for (int j = 0; j < batch->num_jobs; j++)
        total += SIZE(batch->jobs[j], axis);
    return total;
}

attnd_status_t join_indices(batch_t *batch, int slot, unsigned how, const int32_t **joined) {
    size_t bytes = 0;
    for (int j = 0; j < batch->num_jobs; j++)
        bytes += (size_t)batch->jobs[j]->operands[slot].num_indices * sizeof(int32_t);
    int32_t *to = how & FOR_DEVICE ? batch_stage(batch, slot, bytes) : batch_scratch(batch, bytes);
    if (!to)
        return ATTND_OUT_OF_MEMORY;
    if (joined)
        *joined = to;
    for (int j = 0; j < batch->num_jobs; j++) {
        const operand_t *operand = &batch->jobs[j]->operands[slot];
        bool continues = how & AS_INDPTR && j > 0;
        int32_t base = continues ? to[-1] : 0;
        for (int64_t i = continues; i < operand->num_indices; i++)
            *to++ = base + operand->indices[i];
    }
    return ATTND_OK;
}
