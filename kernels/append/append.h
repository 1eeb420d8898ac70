/* The kernels behind attnd_kv_append. `append` is checked, has its defaults filled in, and holds
 * at least one token. */
#pragma once

#include "kernels/device/device.h"
#include <attnd/movement.h>

BEGIN_C

attnd_status_t append_portable(const attnd_kv_append_t *append, void *stream);
attnd_status_t append_cpu(const attnd_device_t *device, const attnd_kv_append_t *append);

END_C
