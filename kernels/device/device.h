/* One interface over the CPU and a CUDA GPU, for everything in attnd that is not a kernel.
 * On the CPU, device memory is host memory, streams are NULL and work is done on return. */
#pragma once

#include "core/status.h"
#include <attnd/runtime.h>

BEGIN_C

/* In order of preference. */
typedef enum { FAMILY_SM90, FAMILY_PORTABLE, FAMILY_CPU } family_t;

/* The fields never change after opening. A planner's test may fill one in by hand. */
struct attnd_device {
    family_t family;        /* FAMILY_SM90 also runs portable kernels */
    int num_units;          /* SMs, or CPU threads */
    int ordinal;            /* -1 for the CPU */
    int compute_capability; /* 90 for Hopper */
    size_t shared_bytes;    /* the most that one block can have */
    size_t l2_bytes;
    double dram_bytes_per_us; /* a GPU's peak bandwidth */
    char name[128];
    char why_cpu[256];           /* set where "auto" found no GPU to use */
    struct thread_pool *threads; /* the CPU's */
    const struct backend *backend;
};

static inline bool device_is_gpu(const attnd_device_t *device) {
    return device->family != FAMILY_CPU;
}

/* The families and architectures in this build, as text. */
const char *device_build_description(void);

/* Makes the device current for this thread. Call it once on each thread that launches. */
attnd_status_t device_bind_thread(const attnd_device_t *device);

attnd_status_t device_memory(const attnd_device_t *device, size_t *free_bytes, size_t *total_bytes);

/* Host memory that the device can copy asynchronously, and address directly. */
attnd_status_t device_alloc_pinned(const attnd_device_t *device, size_t bytes, void **memory);
void device_free_pinned(const attnd_device_t *device, void *memory);

/* The same for memory that is already mapped. */
attnd_status_t device_pin(const attnd_device_t *device, void *memory, size_t bytes);
void device_unpin(const attnd_device_t *device, void *memory);

/* Another process's allocation, from its 64-byte CUDA IPC handle. */
enum { DEVICE_IPC_HANDLE_BYTES = 64 };
attnd_status_t device_import(const attnd_device_t *device, const void *handle, void **memory,
                             size_t *bytes);
void device_unimport(const attnd_device_t *device, void *memory);

attnd_status_t stream_create(const attnd_device_t *device, bool urgent, void **stream);
void stream_destroy(const attnd_device_t *device, void *stream);
attnd_status_t stream_poll(const attnd_device_t *device, void *stream, bool *done);

attnd_status_t device_memset(const attnd_device_t *device, void *memory, int byte, size_t bytes,
                             void *stream);

/* Element i becomes scale * random_normal_at(seed, i), in FP16, BF16, FP32 or FP8_E4M3. */
attnd_status_t device_fill_normal(const attnd_device_t *device, void *memory, attnd_dtype_t dtype,
                                  int64_t count, uint64_t seed, float scale, void *stream);

/* Many copies in one launch, at any alignment. `spans` is pinned, both ends of each are addressable
 * by the device, and none writes what another touches. `longest_bytes` sizes the launch. */
typedef struct {
    void *to;
    const void *from;
    size_t bytes;
} span_t;
attnd_status_t device_copy_spans(const attnd_device_t *device, const span_t *spans, size_t count,
                                 size_t longest_bytes, void *stream);

/* ---- Timing ---- */

typedef struct event event_t;
attnd_status_t event_create(const attnd_device_t *device, event_t **event);
void event_destroy(const attnd_device_t *device, event_t *event);
attnd_status_t event_record(const attnd_device_t *device, event_t *event, void *stream);
/* Both events must have completed. */
attnd_status_t event_elapsed_us(const attnd_device_t *device, event_t *start, event_t *end,
                                double *us);

/* Records what `work` launches on `stream`, to replay it as one launch. On the CPU a replay calls
 * `work`, so `context` must outlive the graph. */
typedef struct graph graph_t;
typedef attnd_status_t (*graph_work_t)(void *context, void *stream);
attnd_status_t graph_capture(const attnd_device_t *device, graph_work_t work, void *context,
                             void *stream, graph_t **graph);
attnd_status_t graph_launch(const attnd_device_t *device, graph_t *graph, void *stream);
void graph_destroy(const attnd_device_t *device, graph_t *graph);

/* Reads `bytes` (a multiple of 16) as fast as the device can, to measure its bandwidth. */
attnd_status_t device_stream_read(const attnd_device_t *device, const void *memory, size_t bytes,
                                  void *stream);

END_C
