/* The CPU device's threads. */
#pragma once

#include "kernels/device/device.h"

BEGIN_C

enum { THREAD_SCRATCH_BYTES = 4 << 20 };

/* `scratch` is THREAD_SCRATCH_BYTES of the calling thread's own, 64-byte aligned. */
typedef void (*task_t)(void *context, int64_t index, void *scratch);

/* Runs task(context, i, ...) for each i below `count`, handing indices out in order to the
 * device's threads and the caller, and returns when all are done. Calls never overlap. */
void parallel_for(const attnd_device_t *device, int64_t count, task_t task, void *context);

attnd_status_t thread_pool_create(int num_threads, struct thread_pool **pool);
void thread_pool_destroy(struct thread_pool *pool);

END_C
