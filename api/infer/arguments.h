/* Where a call's tensors are: from the names in the request to the job's operands. Loop thread. */
#pragma once

#include "api/request/request.h"

static inline bool has_flag(const call_t *call, int slot, unsigned flag) {
    return call->op->tensors[slot].flags & flag;
}

static inline bool is_input(const call_t *call, int slot) {
    return call_has(call, slot) && !has_flag(call, slot, OUTPUT);
}

static inline bool is_index(const call_t *call, int slot) {
    return call_has(call, slot) && has_flag(call, slot, INDICES) &&
           !call_reads_in_place(call, slot);
}

/* Finds the cache, the resident tensors and the regions, and holds them until the request ends. */
attnd_status_t arguments_look_up(request_t *r, call_t *call);

/* Once the op has checked the call: shapes the outputs, finds them room, and fills in the job's
 * operands. */
attnd_status_t arguments_place(request_t *r, call_t *call);
