/* All that requests work on. The registries are the loop thread's to read and change. */
#pragma once

#include "kvcache/cache.h"
#include "tensors/buffers.h"
#include "tensors/region.h"
#include "tensors/tensor.h"

typedef struct {
    const attnd_device_t *device;
    memory_t *memory;
    buffers_t *buffers;
    kv_shared_t page_tables;
    registry_t caches, tensors, regions;
} store_t;
