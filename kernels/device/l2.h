/* How a launch should treat L2. */
#pragma once

#include "kernels/device/device.h"

/* The most bytes, read once, to mark as evict-first. The mark keeps a short read from
 * evicting dirty cache lines, whose write-back would delay it. A long read evicts them anyway, and
 * the mark then slows it. On an H100 the two break even near 190 MiB. */
static inline double l2_evict_first_bytes(const attnd_device_t *device) {
    return 3.0 * (double)device->l2_bytes;
}

static inline bool l2_evicts_stream_first(const attnd_device_t *device, double bytes) {
    return bytes <= l2_evict_first_bytes(device);
}
