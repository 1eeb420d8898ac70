/* What differs between the CPU and CUDA. device.h documents each entry. The CPU has no streams,
 * and nothing to bind or pin, so it leaves those NULL. */
#pragma once

#include "kernels/device/device.h"

BEGIN_C

typedef enum { MEMORY_DEVICE, MEMORY_PINNED, MEMORY_REGISTERED, MEMORY_IMPORTED } memory_kind_t;

typedef struct backend {
    attnd_status_t (*bind_thread)(const attnd_device_t *device);
    attnd_status_t (*memory)(size_t *free_bytes, size_t *total_bytes);

    attnd_status_t (*alloc)(memory_kind_t kind, size_t bytes, void **memory);
    attnd_status_t (*pin)(void *memory, size_t bytes);
    attnd_status_t (*import)(const void *handle, void **memory, size_t *bytes);
    void (*release)(memory_kind_t kind, void *memory);

    attnd_status_t (*stream_create)(bool urgent, void **stream);
    void (*stream_destroy)(void *stream);
    attnd_status_t (*stream_poll)(void *stream, bool *done);
    attnd_status_t (*synchronize)(void *stream);

    attnd_status_t (*copy)(void *to, const void *from, size_t bytes, void *stream);
    attnd_status_t (*set)(void *memory, int byte, size_t bytes, void *stream);
    attnd_status_t (*copy_spans)(const span_t *spans, size_t count, size_t longest_bytes,
                                 void *stream);
    attnd_status_t (*fill_normal)(const attnd_device_t *device, void *memory, attnd_dtype_t dtype,
                                  int64_t count, uint64_t seed, float scale, void *stream);
    attnd_status_t (*stream_read)(const attnd_device_t *device, const void *memory, size_t bytes,
                                  void *stream);

    attnd_status_t (*event_create)(event_t **event);
    void (*event_destroy)(event_t *event);
    attnd_status_t (*event_record)(event_t *event, void *stream);
    attnd_status_t (*event_elapsed_us)(event_t *start, event_t *end, double *us);

    attnd_status_t (*graph_capture)(graph_work_t work, void *context, void *stream,
                                    graph_t **graph);
    attnd_status_t (*graph_launch)(graph_t *graph, void *stream);
    void (*graph_destroy)(graph_t *graph);
} backend_t;

/* Each fills in a zeroed device. */
attnd_status_t cpu_open(attnd_device_t *device);
attnd_status_t cuda_open(attnd_device_t *device, int ordinal, bool portable_only);

/* The kernels behind the CUDA backend. */
attnd_status_t cuda_copy_spans(const span_t *spans, size_t count, size_t longest_bytes,
                               void *stream);
attnd_status_t cuda_fill_normal(const attnd_device_t *device, void *memory, attnd_dtype_t dtype,
                                int64_t count, uint64_t seed, float scale, void *stream);
attnd_status_t cuda_stream_read(const attnd_device_t *device, const void *memory, size_t bytes,
                                void *stream);
/* Fails where the build has no code for the current GPU. */
attnd_status_t cuda_probe_kernels(void);

END_C
