/* The CPU as a device: everything is done by the time its call returns. */
#include "kernels/device/backend.h"

#include "core/alloc.h"
#include "core/dtype.h"
#include "core/host.h"
#include "core/random.h"
#include "kernels/device/threads.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CHUNK_ITEMS = 1 << 17 };

struct event {
    int64_t at_ns;
};

struct graph {
    graph_work_t work;
    void *context;
};

static attnd_status_t memory(size_t *free_bytes, size_t *total_bytes) {
    *free_bytes = host_available_bytes();
    *total_bytes = host_total_bytes();
    return ATTND_OK;
}

static attnd_status_t alloc(memory_kind_t kind, size_t bytes, void **block) {
    (void)kind;
    *block = mem_aligned(bytes, 256);
    return *block ? ATTND_OK : ATTND_OUT_OF_MEMORY;
}

static attnd_status_t import(const void *handle, void **block, size_t *bytes) {
    (void)handle, (void)block, (void)bytes;
    return INVALID("CUDA shared memory needs a GPU, and the device is the CPU");
}

static void release(memory_kind_t kind, void *block) {
    if (kind != MEMORY_REGISTERED)
        mem_free(block);
}

static attnd_status_t copy(void *to, const void *from, size_t bytes, void *stream) {
    (void)stream;
    memcpy(to, from, bytes);
    return ATTND_OK;
}

static attnd_status_t set(void *block, int byte, size_t bytes, void *stream) {
    (void)stream;
    memset(block, byte, bytes);
    return ATTND_OK;
}

static attnd_status_t copy_spans(const span_t *spans, size_t count, size_t longest_bytes,
                                 void *stream) {
    (void)longest_bytes, (void)stream;
    for (size_t i = 0; i < count; i++)
        if (spans[i].bytes)
            memcpy(spans[i].to, spans[i].from, spans[i].bytes);
    return ATTND_OK;
}

typedef struct {
    void *block;
    attnd_dtype_t dtype;
    int64_t count;
    uint64_t seed;
    float scale;
} fill_t;

static void fill_chunk(void *context, int64_t chunk, void *scratch) {
    (void)scratch;
    const fill_t *fill = context;
    for (int64_t i = chunk * CHUNK_ITEMS; i < min64((chunk + 1) * CHUNK_ITEMS, fill->count); i++)
        dtype_store(fill->dtype, fill->block, i, fill->scale * random_normal_at(fill->seed, i));
}

static attnd_status_t fill_normal(const attnd_device_t *device, void *block, attnd_dtype_t dtype,
                                  int64_t count, uint64_t seed, float scale, void *stream) {
    (void)stream;
    fill_t fill = {block, dtype, count, seed, scale};
    parallel_for(device, ceil_div(count, CHUNK_ITEMS), fill_chunk, &fill);
    return ATTND_OK;
}

typedef struct {
    const uint64_t *words;
    int64_t count;
} read_t;

static void read_chunk(void *context, int64_t chunk, void *scratch) {
    const read_t *source = context;
    uint64_t even = 0, odd = 0;
    int64_t end = min64((chunk + 1) * CHUNK_ITEMS, source->count);
    for (int64_t i = chunk * CHUNK_ITEMS; i < end; i += 2) {
        even ^= source->words[i];
        odd ^= source->words[i + 1];
    }
    *(uint64_t *)scratch = even ^ odd;
}

static attnd_status_t stream_read(const attnd_device_t *device, const void *block, size_t bytes,
                                  void *stream) {
    (void)stream;
    read_t source = {block, (int64_t)(bytes / sizeof(uint64_t))};
    parallel_for(device, ceil_div(source.count, CHUNK_ITEMS), read_chunk, &source);
    return ATTND_OK;
}

static attnd_status_t create_event(event_t **event) {
    *event = mem_zalloc(1, sizeof **event);
    return *event ? ATTND_OK : ATTND_OUT_OF_MEMORY;
}

static void destroy_event(event_t *event) {
    mem_free(event);
}

static attnd_status_t record_event(event_t *event, void *stream) {
    (void)stream;
    event->at_ns = now_ns();
    return ATTND_OK;
}

static attnd_status_t elapsed_us(event_t *start, event_t *end, double *us) {
    *us = (double)(end->at_ns - start->at_ns) / 1e3;
    return ATTND_OK;
}

static attnd_status_t capture(graph_work_t work, void *context, void *stream, graph_t **graph) {
    (void)stream;
    *graph = mem_alloc(sizeof **graph);
    if (!*graph)
        return ATTND_OUT_OF_MEMORY;
    **graph = (graph_t){work, context};
    return ATTND_OK;
}

static attnd_status_t replay(graph_t *graph, void *stream) {
    return graph->work(graph->context, stream);
}

static void destroy_graph(graph_t *graph) {
    mem_free(graph);
}

static const backend_t backend = {
    .memory = memory,
    .alloc = alloc,
    .import = import,
    .release = release,
    .copy = copy,
    .set = set,
    .copy_spans = copy_spans,
    .fill_normal = fill_normal,
    .stream_read = stream_read,
    .event_create = create_event,
    .event_destroy = destroy_event,
    .event_record = record_event,
    .event_elapsed_us = elapsed_us,
    .graph_capture = capture,
    .graph_launch = replay,
    .graph_destroy = destroy_graph,
};

attnd_status_t cpu_open(attnd_device_t *device) {
    char line[256];
    const char *model = host_cpu_model(line);
    snprintf(device->name, sizeof device->name, "%.127s", *model ? model : "CPU");
    device->family = FAMILY_CPU;
    device->ordinal = -1;
    device->num_units = host_cpus();
    device->l2_bytes = (size_t)max64(sysconf(_SC_LEVEL2_CACHE_SIZE), 256 * KIB);
    device->backend = &backend;
    return thread_pool_create(device->num_units, &device->threads);
}
