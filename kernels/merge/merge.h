/* The kernels behind attnd_merge_states. `merge` is checked and holds at least one row. */
#pragma once

#include "kernels/device/device.h"
#include <attnd/attention.h>

BEGIN_C

attnd_status_t merge_portable(const attnd_merge_states_t *merge, void *stream);
attnd_status_t merge_cpu(const attnd_device_t *device, const attnd_merge_states_t *merge);

END_C
