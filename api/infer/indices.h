/* The daemon's own copy of a call's index tensors, in the width that the op reads. */
#pragma once

#include "api/request/request.h"

/* The most that the loop copies and checks, and that a job in a merged batch has. */
enum { LOOP_INDICES = 16384 };

int64_t indices_count(const call_t *call);

/* Loop thread. Finds room for the copy. */
attnd_status_t indices_reserve(request_t *r, call_t *call);

/* Whether copying needs the task thread, because they are many or on the device. */
bool indices_are_slow(const call_t *call);

/* `transfer` may be NULL unless they are slow. */
attnd_status_t indices_copy(call_t *call, transfer_t *transfer);
