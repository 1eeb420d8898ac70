#include "api/infer/indices.h"

#include "api/infer/arguments.h"

#include <inttypes.h>

enum { MAX_INDICES = 1 << 27 };

int64_t indices_count(const call_t *call) {
    int64_t count = 0;
    for (int slot = 0; slot < MAX_OPERANDS; slot++)
        count += is_index(call, slot) ? call->args[slot].count : 0;
    return count;
}

attnd_status_t indices_reserve(request_t *r, call_t *call) {
    for (int slot = 0; slot < MAX_OPERANDS; slot++) {
        argument_t *arg = &call->args[slot];
        if (!is_index(call, slot))
            continue;
        if (arg->count > MAX_INDICES)
            return refuse_shape(call, slot, "use at most %d indices", MAX_INDICES);
        size_t room =
            has_flag(call, slot, WIDE) ? (size_t)arg->count * sizeof(int64_t) : arg->bytes;
        if (arg->count > LOOP_INDICES)
            TRY(request_buffer(r, room, (void **)&arg->wide));
        else if (!(arg->wide = arena_alloc(&r->arena, room)))
            return ATTND_OUT_OF_MEMORY;
    }
    return ATTND_OK;
}

static bool is_on_device(const argument_t *arg) {
    return arg->carrier == RESIDENT ||
           (arg->carrier == IN_REGION && ((const region_t *)arg->object)->kind == REGION_CUDA);
}

bool indices_are_slow(const call_t *call) {
    for (int slot = 0; slot < MAX_OPERANDS; slot++)
        if (is_index(call, slot) &&
            (is_on_device(&call->args[slot]) || call->args[slot].count > LOOP_INDICES))
            return true;
    return false;
}

/* Gives the copy the width that the op reads. The room is that of the wider of the two. */
static attnd_status_t convert_indices(call_t *call, int slot) {
    argument_t *arg = &call->args[slot];
    char *room = (char *)arg->wide;
    if (has_flag(call, slot, WIDE) && arg->type.dtype == ATTND_INT32) {
        for (int64_t i = arg->count - 1; i >= 0; i--) {
            int32_t narrow;
            memcpy(&narrow, room + i * 4, sizeof narrow);
            arg->wide[i] = narrow;
        }
    } else if (!has_flag(call, slot, WIDE) && arg->type.dtype == ATTND_INT64) {
        for (int64_t i = 0; i < arg->count; i++) {
            int64_t wide;
            memcpy(&wide, room + i * 8, sizeof wide);
            if (wide < INT32_MIN || wide > INT32_MAX)
                return INVALID("%s[%" PRId64 "] is %" PRId64 "; use a number that fits 32 bits",
                               slot_name(call, slot), i, wide);
            arg->indices[i] = (int32_t)wide;
        }
    }
    return ATTND_OK;
}

attnd_status_t indices_copy(call_t *call, transfer_t *transfer) {
    for (int slot = 0; slot < MAX_OPERANDS; slot++) {
        argument_t *arg = &call->args[slot];
        if (!is_index(call, slot) || arg->bytes == 0)
            continue;
        if (arg->carrier == IN_REGION)
            TRY(region_read(arg->object, transfer, arg->region_offset, arg->wide, arg->bytes));
        else if (arg->carrier == RESIDENT)
            TRY(transfer_download(transfer, arg->wide, ((tensor_t *)arg->object)->block.data,
                                  arg->bytes));
        else
            memcpy(arg->wide, arg->host, arg->bytes);
        TRY(convert_indices(call, slot));
    }
    return ATTND_OK;
}
