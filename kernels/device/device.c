#include "kernels/device/backend.h"

#include "core/alloc.h"
#include "kernels/device/threads.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define TEXT_OF(...) #__VA_ARGS__
#define EXPANDED_TEXT_OF(...) TEXT_OF(__VA_ARGS__)

const char *device_build_description(void) {
#if ATTND_HAVE_SM90
    return "sm90, portable (sm " EXPANDED_TEXT_OF(ATTND_CUDA_ARCHS) "), cpu";
#elif ATTND_HAVE_CUDA
    return "portable (sm " EXPANDED_TEXT_OF(ATTND_CUDA_ARCHS) "), cpu";
#else
    return "cpu (built without CUDA)";
#endif
}

#if !ATTND_HAVE_CUDA
attnd_status_t cuda_open(attnd_device_t *device, int ordinal, bool portable_only) {
    (void)device, (void)ordinal, (void)portable_only;
    return FAIL(ATTND_DEVICE_ERROR, "this build has no CUDA kernels");
}
#endif

/* The N of "cuda:N", 0 for "cuda" and -1 for anything else. */
static int cuda_ordinal(const char *name) {
    if (strcasecmp(name, "cuda") == 0)
        return 0;
    if (strncasecmp(name, "cuda:", 5) != 0)
        return -1;
    size_t digits = strspn(name + 5, "0123456789");
    return digits >= 1 && digits <= 4 && !name[5 + digits] ? (int)strtol(name + 5, NULL, 10) : -1;
}

static attnd_status_t open_named(attnd_device_t *device, const char *name, bool portable_only) {
    if (strcasecmp(name, "cpu") == 0)
        return cpu_open(device);
    if (strcasecmp(name, "auto") == 0) {
        if (cuda_open(device, 0, portable_only) == ATTND_OK)
            return ATTND_OK;
        *device = (attnd_device_t){0};
        snprintf(device->why_cpu, sizeof device->why_cpu, "%.255s", attnd_last_error());
        return cpu_open(device);
    }
    if (cuda_ordinal(name) < 0)
        return INVALID("device is \"%.64s\"; use auto, cpu, cuda or cuda:N", name);
    return cuda_open(device, cuda_ordinal(name), portable_only);
}

attnd_status_t attnd_device_open(const char *name, const char *kernels, attnd_device_t **device) {
    if (!device)
        return INVALID("device is NULL");
    *device = NULL;
    bool portable_only = kernels && strcasecmp(kernels, "portable") == 0;
    if (kernels && !portable_only && strcasecmp(kernels, "auto") != 0)
        return INVALID("kernels is \"%.64s\"; use auto or portable", kernels);

    attnd_device_t *opened = mem_zalloc(1, sizeof *opened);
    if (!opened)
        return ATTND_OUT_OF_MEMORY;
    attnd_status_t status = open_named(opened, name ? name : "auto", portable_only);
    if (status == ATTND_OK)
        *device = opened;
    else
        mem_free(opened);
    return status;
}

void attnd_device_close(attnd_device_t *device) {
    if (device &&
        device->threads) /* a GPU's primary context may be the host program's, and stays */
        thread_pool_destroy(device->threads);
    mem_free(device);
}

const char *attnd_device_family(const attnd_device_t *device) {
    static const char *const names[] = {"sm90", "portable", "cpu"};
    return names[device->family];
}

attnd_status_t device_bind_thread(const attnd_device_t *device) {
    return device_is_gpu(device) ? device->backend->bind_thread(device) : ATTND_OK;
}

attnd_status_t device_memory(const attnd_device_t *device, size_t *free_bytes,
                             size_t *total_bytes) {
    return device->backend->memory(free_bytes, total_bytes);
}

attnd_status_t attnd_malloc(const attnd_device_t *device, size_t bytes, void **memory) {
    *memory = NULL;
    return device->backend->alloc(MEMORY_DEVICE, bytes ? bytes : 1, memory);
}

void attnd_free(const attnd_device_t *device, void *memory) {
    if (memory)
        device->backend->release(MEMORY_DEVICE, memory);
}

attnd_status_t device_alloc_pinned(const attnd_device_t *device, size_t bytes, void **memory) {
    *memory = NULL;
    return device->backend->alloc(MEMORY_PINNED, bytes ? bytes : 1, memory);
}

void device_free_pinned(const attnd_device_t *device, void *memory) {
    if (memory)
        device->backend->release(MEMORY_PINNED, memory);
}

attnd_status_t device_pin(const attnd_device_t *device, void *memory, size_t bytes) {
    return device_is_gpu(device) ? device->backend->pin(memory, bytes) : ATTND_OK;
}

void device_unpin(const attnd_device_t *device, void *memory) {
    device->backend->release(MEMORY_REGISTERED, memory);
}

attnd_status_t device_import(const attnd_device_t *device, const void *handle, void **memory,
                             size_t *bytes) {
    return device->backend->import(handle, memory, bytes);
}

void device_unimport(const attnd_device_t *device, void *memory) {
    device->backend->release(MEMORY_IMPORTED, memory);
}

attnd_status_t stream_create(const attnd_device_t *device, bool urgent, void **stream) {
    *stream = NULL;
    return device_is_gpu(device) ? device->backend->stream_create(urgent, stream) : ATTND_OK;
}

void stream_destroy(const attnd_device_t *device, void *stream) {
    if (stream)
        device->backend->stream_destroy(stream);
}

attnd_status_t stream_poll(const attnd_device_t *device, void *stream, bool *done) {
    *done = true;
    return device_is_gpu(device) ? device->backend->stream_poll(stream, done) : ATTND_OK;
}

attnd_status_t attnd_synchronize(const attnd_device_t *device, void *stream) {
    return device_is_gpu(device) ? device->backend->synchronize(stream) : ATTND_OK;
}

attnd_status_t attnd_copy(const attnd_device_t *device, void *to, const void *from, size_t bytes,
                          void *stream) {
    return bytes ? device->backend->copy(to, from, bytes, stream) : ATTND_OK;
}

attnd_status_t device_memset(const attnd_device_t *device, void *memory, int byte, size_t bytes,
                             void *stream) {
    return bytes ? device->backend->set(memory, byte, bytes, stream) : ATTND_OK;
}

attnd_status_t device_fill_normal(const attnd_device_t *device, void *memory, attnd_dtype_t dtype,
                                  int64_t count, uint64_t seed, float scale, void *stream) {
    if (count == 0)
        return ATTND_OK;
    return device->backend->fill_normal(device, memory, dtype, count, seed, scale, stream);
}

attnd_status_t device_copy_spans(const attnd_device_t *device, const span_t *spans, size_t count,
                                 size_t longest_bytes, void *stream) {
    return count ? device->backend->copy_spans(spans, count, longest_bytes, stream) : ATTND_OK;
}

attnd_status_t device_stream_read(const attnd_device_t *device, const void *memory, size_t bytes,
                                  void *stream) {
    return device->backend->stream_read(device, memory, bytes, stream);
}

attnd_status_t event_create(const attnd_device_t *device, event_t **event) {
    *event = NULL;
    return device->backend->event_create(event);
}

void event_destroy(const attnd_device_t *device, event_t *event) {
    if (event)
        device->backend->event_destroy(event);
}

attnd_status_t event_record(const attnd_device_t *device, event_t *event, void *stream) {
    return device->backend->event_record(event, stream);
}

attnd_status_t event_elapsed_us(const attnd_device_t *device, event_t *start, event_t *end,
                                double *us) {
    return device->backend->event_elapsed_us(start, end, us);
}

attnd_status_t graph_capture(const attnd_device_t *device, graph_work_t work, void *context,
                             void *stream, graph_t **graph) {
    *graph = NULL;
    return device->backend->graph_capture(work, context, stream, graph);
}

attnd_status_t graph_launch(const attnd_device_t *device, graph_t *graph, void *stream) {
    return device->backend->graph_launch(graph, stream);
}

void graph_destroy(const attnd_device_t *device, graph_t *graph) {
    if (graph)
        device->backend->graph_destroy(graph);
}
