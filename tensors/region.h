/* A client's shared memory, registered under a name. Hold and release it as core/registry.h says.
 *
 * A client can shrink a system region at any moment, and touching the lost part would raise SIGBUS.
 * So the CPU goes through the file descriptor, and only the GPU's copy engine uses the mapping,
 * whose pages are pinned and outlive the shrinking. */
#pragma once

#include "tensors/memory.h"
#include "tensors/transfer.h"

#include <sys/types.h>

typedef enum { REGION_SYSTEM, REGION_CUDA } region_kind_t;

typedef struct region {
    RESOURCE_HEAD;
    region_kind_t kind;
    size_t bytes;
    char key[264]; /* system: as the client gave it */
    size_t offset; /* system: of the region within its file */
    int device_id; /* CUDA */
    pid_t owner;   /* the process whose end unregisters it, or 0 */
    /* The region's first byte as attnd_copy can address it: device memory, or the pinned mapping.
     * NULL for a system region that is not pinned. */
    char *data;
    int fd;
    void *mapping;
    size_t mapping_bytes;
} region_t;

/* Not on the loop thread. Each checks the name and everything else that the client said. */
attnd_status_t region_open_system(memory_t *memory, const char *name, const char *key,
                                  size_t offset, size_t bytes, region_t **region);
attnd_status_t region_open_cuda(memory_t *memory, const char *name, const void *handle,
                                int64_t device_id, size_t bytes, region_t **region);

/* Any thread. Whether the region has these bytes, and a system region's file still does too. */
attnd_status_t region_check(const region_t *region, size_t offset, size_t bytes);

/* Copies to host memory, or from it into a system region, after region_check. A system region
 * needs no `transfer`, so the loop may read a small part of one. */
attnd_status_t region_read(const region_t *region, transfer_t *transfer, size_t offset, void *to,
                           size_t bytes);
attnd_status_t region_write(const region_t *region, size_t offset, const void *from, size_t bytes);
