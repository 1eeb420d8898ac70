/* How a launch should treat L2. */
#pragma once

#include "kernels/device/device.h"

/* Whether to mark `bytes` that are read once as evict-first. So marked, a short stream spares the
 * dirty lines in L2, whose write-back would delay it. A long one has them written back anyway, and
 * then more slowly. On an H100 the two meet near 190 MiB. */
static inline bool l2_evicts_stream_first(const attnd_device_t *device, double bytes) {
    return bytes <= 3.0 * (double)device->l2_bytes;
}
