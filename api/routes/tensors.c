/* The routes of single resident tensors. Their bytes stream through one buffer of fixed size. */
#include "api/routes/tensors.h"

#include "api/request/jobs.h"
#include "api/routes/routes.h"
#include "core/alloc.h"
#include "core/dtype.h"
#include "core/random.h"

#include <float.h>

typedef struct {
    tensor_t *tensor;
    size_t bytes, moved_bytes;
    char *buffer;
    size_t buffer_bytes, chunk_bytes;

    tensor_type_t type;
    bool is_random;
    int64_t seed;
    double scale;
    size_t filled_bytes;
} stream_t;

void json_put_tensor(text_t *text, const tensor_t *tensor) {
    json_begin_object(text, NULL);
    json_put_string(text, "name", tensor->named.name);
    json_put_string(text, "datatype", attnd_dtype_name(tensor->type.dtype));
    json_put_ints(text, "shape", tensor->type.sides, (size_t)tensor->type.rank);
    json_end_object(text);
}

void json_put_tensor_list(text_t *text, const tensor_set_t *tensors) {
    json_begin_object(text, NULL);
    json_begin_array(text, "tensors");
    for (size_t i = 0; i < tensors->count; i++)
        json_put_tensor(text, tensors->items[i]);
    json_end_array(text);
    json_end_object(text);
}

static attnd_status_t write_list(request_t *r) {
    json_put_tensor_list(&r->text, r->state);
    return ATTND_OK;
}

/* The list can be long, so the loop only takes hold of the tensors. */
attnd_status_t route_list_tensors(request_t *r) {
    const registry_t *tensors = &r->api->store->tensors;
    tensor_set_t *set = r->state = arena_zalloc(&r->arena, 1, sizeof *set);
    if (!set)
        return ATTND_OUT_OF_MEMORY;
    TRY(request_defer(r, tensor_set_release, set));
    TRY(mem_reserve(&set->items, &set->capacity, tensors->count, sizeof(tensor_t *)));
    for (; set->count < tensors->count; set->count++)
        set->items[set->count] = named_hold(tensors->items[set->count]);
    return request_offload(r, write_list, request_reply);
}

attnd_status_t route_get_tensor(request_t *r) {
    tensor_t *tensor;
    TRY(request_find_tensor(r, r->name, &tensor));
    json_put_tensor(&r->text, tensor);
    return request_reply(r);
}

attnd_status_t route_delete_tensor(request_t *r) {
    tensor_t *tensor;
    TRY(request_find_tensor(r, r->name, &tensor));
    registry_remove(&r->api->store->tensors, r->name);
    return request_reply_empty(r);
}

static attnd_status_t take_buffer(request_t *r, stream_t *stream, size_t wanted_bytes) {
    int64_t most = min64(TRANSFER_CHUNK_BYTES, (int64_t)r->api->config.max_inflight_bytes / 4 + 1);
    stream->buffer_bytes = (size_t)min64((int64_t)wanted_bytes, most);
    return request_buffer(r, stream->buffer_bytes, (void **)&stream->buffer);
}

/* ---- Downloading ---- */

static attnd_status_t fetch_chunk(request_t *r);

static attnd_status_t download(request_t *r, transfer_t *transfer) {
    const stream_t *stream = r->state;
    return transfer_download(transfer, stream->buffer,
                             stream->tensor->block.data + stream->moved_bytes, stream->chunk_bytes);
}

static attnd_status_t send_chunk(request_t *r) {
    stream_t *stream = r->state;
    stream->moved_bytes += stream->chunk_bytes;
    return request_write(r, stream->buffer, stream->chunk_bytes, fetch_chunk);
}

static attnd_status_t fetch_chunk(request_t *r) {
    stream_t *stream = r->state;
    stream->chunk_bytes = (size_t)min64((int64_t)stream->buffer_bytes,
                                        (int64_t)(stream->tensor->bytes - stream->moved_bytes));
    return request_task(r, download, send_chunk);
}

attnd_status_t route_get_tensor_data(request_t *r) {
    stream_t *stream = r->state = arena_zalloc(&r->arena, 1, sizeof *stream);
    if (!stream)
        return ATTND_OUT_OF_MEMORY;
    TRY(request_find_tensor(r, r->name, &stream->tensor));
    TRY(take_buffer(r, stream, stream->tensor->bytes));
    return request_begin_reply(r, CONTENT_BYTES, stream->tensor->bytes, fetch_chunk);
}

/* ---- The query of an upload ---- */

static attnd_status_t read_shape(request_t *r, tensor_type_t *type) {
    const char *shape = request_query(r, "shape");
    if (!shape)
        return INVALID("shape is missing; add it to the query, such as shape=8,4096,4096");
    char *rest = arena_copy(&r->arena, shape, strlen(shape));
    if (!rest)
        return ATTND_OUT_OF_MEMORY;
    while (*shape && rest) {
        int64_t *side = &type->sides[type->rank];
        if (type->rank++ == TENSOR_MAX_RANK || !parse_count(strsep(&rest, ","), side) ||
            *side > JSON_MAX_INT)
            return INVALID("shape is \"%.200s\"; use up to %d whole numbers, such as 8,4096,4096",
                           shape, TENSOR_MAX_RANK);
    }
    return ATTND_OK;
}

static attnd_status_t read_fill(const request_t *r, stream_t *stream) {
    const char *fill = request_query(r, "fill");
    if (!fill && (request_query(r, "seed") || request_query(r, "scale")))
        return INVALID("seed and scale are for random data; add fill=normal, or leave them out");
    if (!fill)
        return ATTND_OK;
    if (strcasecmp(fill, "normal") != 0)
        return INVALID("fill is \"%.80s\"; use normal", fill);
    if (!dtype_in(stream->type.dtype, DT_HALF | DT(FP32) | DT(FP8_E4M3)))
        return INVALID("datatype is %s; fill=normal takes FP16, BF16, FP32 or FP8_E4M3",
                       attnd_dtype_name(stream->type.dtype));
    stream->is_random = true;
    stream->scale = 1;
    TRY(request_query_int(r, "seed", 0, JSON_MAX_INT, &stream->seed));
    TRY(request_query_number(r, "scale", &stream->scale));
    if (stream->scale < 0 || stream->scale > FLT_MAX)
        return INVALID("scale is %g; use the standard deviation, from 0 to %g", stream->scale,
                       FLT_MAX);
    return ATTND_OK;
}

static attnd_status_t read_query(request_t *r, stream_t *stream) {
    tensor_type_t *type = &stream->type;
    const char *datatype = request_query(r, "datatype");
    if (!datatype)
        return INVALID("datatype is missing; add it to the query, such as datatype=BF16");
    type->dtype = dtype_parse(datatype);
    if (type->dtype == ATTND_NO_DTYPE)
        return INVALID("datatype is \"%.80s\"; use a type such as FP16, BF16, FP32, FP8_E4M3 or "
                       "INT32",
                       datatype);
    TRY(read_shape(r, type));
    if (!dtype_tensor_bytes(type->dtype, type->sides, type->rank, &stream->bytes))
        return INVALID("shape is \"%.200s\"; use one whose %s elements make a whole number of "
                       "bytes, below 2^62",
                       request_query(r, "shape"), datatype);
    return read_fill(r, stream);
}

/* ---- Uploading ---- */

static size_t expected_bytes(const stream_t *stream) {
    return stream->is_random ? 0 : stream->bytes;
}

static attnd_status_t refuse_length(const request_t *r, size_t bytes, const char *or_more) {
    const stream_t *stream = r->state;
    if (stream->is_random)
        return INVALID("the body has %zu bytes%s; with fill, send none", bytes, or_more);
    return INVALID("the body has %zu bytes%s, but shape %.200s of %s needs %zu", bytes, or_more,
                   request_query(r, "shape"), attnd_dtype_name(stream->type.dtype), stream->bytes);
}

/* Random data is made one slice at a time, and other tasks run in between. */
static attnd_status_t allocate(request_t *r, transfer_t *transfer) {
    stream_t *stream = r->state;
    if (stream->filled_bytes == 0)
        TRY(tensor_create(r->api->store->memory, r->name, &stream->type, &stream->tensor));
    if (!stream->is_random || stream->bytes == 0)
        return ATTND_OK;
    size_t done = stream->filled_bytes, size = dtype_size(stream->type.dtype);
    size_t slice_bytes = device_is_gpu(transfer->device) ? 256 * MIB : 2 * MIB;
    int64_t count = min64((int64_t)(stream->bytes - done), (int64_t)slice_bytes) / (int64_t)size;
    TRY(device_fill_normal(transfer->device, stream->tensor->block.data + done, stream->type.dtype,
                           count, random_seed_from((uint64_t)stream->seed, (int64_t)(done / size)),
                           (float)stream->scale, transfer->stream));
    stream->filled_bytes += slice_bytes;
    r->job.is_paused = stream->filled_bytes < stream->bytes;
    return transfer_wait(transfer);
}

static attnd_status_t upload(request_t *r, transfer_t *transfer) {
    stream_t *stream = r->state;
    char *to = stream->tensor->block.data + stream->moved_bytes;
    stream->moved_bytes += r->read_bytes;
    return transfer_upload(transfer, to, stream->buffer, r->read_bytes);
}

static attnd_status_t publish(request_t *r) {
    const stream_t *stream = r->state;
    json_put_tensor(&r->text, stream->tensor);
    TRY(text_status(&r->text));
    TRY(registry_put(&r->api->store->tensors, stream->tensor));
    return request_reply(r);
}

static attnd_status_t store_chunk(request_t *r);

static attnd_status_t read_chunk(request_t *r) {
    const stream_t *stream = r->state;
    return request_read(r, stream->buffer, stream->buffer_bytes, store_chunk);
}

static attnd_status_t store_chunk(request_t *r) {
    const stream_t *stream = r->state;
    size_t total = stream->moved_bytes + r->read_bytes;
    bool is_last = r->read_bytes < stream->buffer_bytes;
    if (total > expected_bytes(stream) || (is_last && total < expected_bytes(stream)))
        return refuse_length(r, total, is_last ? "" : " or more");
    if (r->read_bytes == 0)
        return publish(r);
    return request_task(r, upload, is_last ? publish : read_chunk);
}

static void release_stream(void *stream) {
    named_release(((stream_t *)stream)->tensor);
}

attnd_status_t route_put_tensor(request_t *r) {
    stream_t *stream = r->state = arena_zalloc(&r->arena, 1, sizeof *stream);
    if (!stream)
        return ATTND_OUT_OF_MEMORY;
    TRY(read_query(r, stream));
    if (r->content_length >= 0 && (size_t)r->content_length != expected_bytes(stream))
        return refuse_length(r, (size_t)r->content_length, "");
    TRY(take_buffer(r, stream, expected_bytes(stream) + 1));
    TRY(request_defer(r, release_stream, stream));
    return request_task(r, allocate, r->content_length == 0 ? publish : read_chunk);
}
