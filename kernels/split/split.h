/* The kernels behind attnd_qkv_split. Each gets checked arguments with both strides filled in, and
 * at least one element to move. */
#pragma once

#include "kernels/device/device.h"
#include <attnd/movement.h>

BEGIN_C

attnd_status_t qkv_split_cpu(const attnd_device_t *device, const attnd_qkv_split_t *split);
attnd_status_t qkv_split_portable(const attnd_qkv_split_t *split, void *stream);

END_C
