/* Device memory that another process can map, given a file descriptor: a sealed memfd on the CPU,
 * and CUDA virtual memory on a GPU. It stays valid there even if this process dies. */
#pragma once

#include "kernels/device/device.h"

BEGIN_C

enum { DEVICE_UUID_BYTES = 48 };

typedef struct {
    size_t granularity;           /* sizes are multiples of this; 0 if the device cannot share */
    char uuid[DEVICE_UUID_BYTES]; /* "cpu", or as nvidia-smi prints it */
} sharing_t;

sharing_t device_sharing(const attnd_device_t *device);

attnd_status_t device_alloc_shareable(const attnd_device_t *device, size_t bytes, void **memory,
                                      int *fd);
void device_free_shareable(const attnd_device_t *device, void *memory, size_t bytes, int fd);

/* Copies `count` strided rows between a GPU and pinned memory with a copy engine. Unlike a kernel,
 * that takes no time from another process on the GPU. */
attnd_status_t device_copy_rows(void *to, size_t to_stride, const void *from, size_t from_stride,
                                size_t row_bytes, size_t count, void *stream);

/* The CUDA side of the first three. */
sharing_t cuda_sharing(int ordinal);
attnd_status_t cuda_alloc_shareable(int ordinal, size_t bytes, void **memory, int *fd);
void cuda_free_shareable(void *memory, size_t bytes);

END_C
