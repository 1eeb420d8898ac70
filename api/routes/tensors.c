/* The routes of single resident tensors. Their bytes stream through one buffer of fixed size. */
#include "api/routes/tensors.h"

#include "api/context.h"
#include "api/routes/routes.h"
#include "core/dtype.h"

#include <float.h>

typedef struct {
    tensor_t *tensor;
    size_t bytes, moved_bytes;
    char *buffer;
    size_t buffer_bytes, piece_bytes;

    tensor_type_t type;
    bool is_random;
    int64_t seed;
    double scale;
} stream_t;

void json_put_tensor(text_t *text, const tensor_t *tensor) {
    json_begin_object(text, NULL);
    json_put_string(text, "name", tensor->named.name);
    json_put_string(text, "datatype", attnd_dtype_name(tensor->type.dtype));
    json_put_ints(text, "shape", tensor->type.sides, (size_t)tensor->type.rank);
    json_end_object(text);
}

attnd_status_t route_list_tensors(exchange_t *x) {
    const registry_t *tensors = &x->api->store->tensors;
    json_begin_object(&x->text, NULL);
    json_begin_array(&x->text, "tensors");
    for (size_t i = 0; i < tensors->count; i++)
        json_put_tensor(&x->text, tensors->items[i]);
    json_end_array(&x->text);
    json_end_object(&x->text);
    return exchange_reply(x);
}

attnd_status_t route_get_tensor(exchange_t *x) {
    tensor_t *tensor;
    TRY(exchange_find_tensor(x, x->name, &tensor));
    json_put_tensor(&x->text, tensor);
    return exchange_reply(x);
}

attnd_status_t route_delete_tensor(exchange_t *x) {
    tensor_t *tensor;
    TRY(exchange_find_tensor(x, x->name, &tensor));
    registry_remove(&x->api->store->tensors, x->name);
    return exchange_reply_empty(x);
}

static attnd_status_t take_buffer(exchange_t *x, stream_t *stream, size_t wanted_bytes) {
    int64_t most = min64(TRANSFER_CHUNK_BYTES, (int64_t)x->api->config.max_inflight_bytes / 4 + 1);
    stream->buffer_bytes = (size_t)min64((int64_t)wanted_bytes, most);
    return exchange_buffer(x, stream->buffer_bytes, (void **)&stream->buffer);
}

/* ---- Downloading ---- */

static attnd_status_t fetch_piece(exchange_t *x);

static attnd_status_t download(exchange_t *x, transfer_t *transfer) {
    const stream_t *stream = x->state;
    return transfer_download(transfer, stream->buffer,
                             stream->tensor->block.data + stream->moved_bytes, stream->piece_bytes);
}

static attnd_status_t send_piece(exchange_t *x) {
    stream_t *stream = x->state;
    stream->moved_bytes += stream->piece_bytes;
    return exchange_write(x, stream->buffer, stream->piece_bytes, fetch_piece);
}

static attnd_status_t fetch_piece(exchange_t *x) {
    stream_t *stream = x->state;
    stream->piece_bytes = (size_t)min64((int64_t)stream->buffer_bytes,
                                        (int64_t)(stream->tensor->bytes - stream->moved_bytes));
    return exchange_chore(x, download, send_piece);
}

attnd_status_t route_get_tensor_data(exchange_t *x) {
    stream_t *stream = x->state = arena_zalloc(&x->arena, 1, sizeof *stream);
    if (!stream)
        return ATTND_OUT_OF_MEMORY;
    TRY(exchange_find_tensor(x, x->name, &stream->tensor));
    TRY(take_buffer(x, stream, stream->tensor->bytes));
    return exchange_begin_reply(x, CONTENT_BYTES, stream->tensor->bytes, fetch_piece);
}

/* ---- The query of an upload ---- */

static attnd_status_t read_shape(exchange_t *x, tensor_type_t *type) {
    const char *shape = exchange_query(x, "shape");
    if (!shape)
        return INVALID("shape is missing; add it to the query, such as shape=8,4096,4096");
    char *rest = arena_copy(&x->arena, shape, strlen(shape));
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

static attnd_status_t read_fill(const exchange_t *x, stream_t *stream) {
    const char *fill = exchange_query(x, "fill");
    if (!fill && (exchange_query(x, "seed") || exchange_query(x, "scale")))
        return INVALID("seed and scale are for random data; add fill=normal, or leave them out");
    if (!fill)
        return ATTND_OK;
    if (strcmp(fill, "normal") != 0)
        return INVALID("fill is \"%.80s\"; use normal", fill);
    if (!dtype_in(stream->type.dtype, DT_HALF | DT(FP32) | DT(FP8_E4M3)))
        return INVALID("datatype is %s; fill=normal takes FP16, BF16, FP32 or FP8_E4M3",
                       attnd_dtype_name(stream->type.dtype));
    stream->is_random = true;
    stream->scale = 1;
    TRY(exchange_query_int(x, "seed", 0, JSON_MAX_INT, &stream->seed));
    TRY(exchange_query_number(x, "scale", &stream->scale));
    if (stream->scale < 0 || stream->scale > FLT_MAX)
        return INVALID("scale is %g; use the standard deviation, from 0 to %g", stream->scale,
                       FLT_MAX);
    return ATTND_OK;
}

static attnd_status_t read_query(exchange_t *x, stream_t *stream) {
    tensor_type_t *type = &stream->type;
    const char *datatype = exchange_query(x, "datatype");
    if (!datatype)
        return INVALID("datatype is missing; add it to the query, such as datatype=BF16");
    type->dtype = dtype_parse(datatype);
    if (type->dtype == ATTND_NO_DTYPE)
        return INVALID("datatype is \"%.80s\"; use a type such as FP16, BF16, FP32, FP8_E4M3 or "
                       "INT32",
                       datatype);
    TRY(read_shape(x, type));
    if (!dtype_tensor_bytes(type->dtype, type->sides, type->rank, &stream->bytes))
        return INVALID("shape is \"%.200s\"; use one whose %s elements make a whole number of "
                       "bytes, below 2^62",
                       exchange_query(x, "shape"), datatype);
    return read_fill(x, stream);
}

/* ---- Uploading ---- */

static size_t expected_bytes(const stream_t *stream) {
    return stream->is_random ? 0 : stream->bytes;
}

static attnd_status_t refuse_length(const exchange_t *x, size_t bytes, const char *or_more) {
    const stream_t *stream = x->state;
    if (stream->is_random)
        return INVALID("the body has %zu bytes%s; with fill, send none", bytes, or_more);
    return INVALID("the body has %zu bytes%s, but shape %.200s of %s needs %zu", bytes, or_more,
                   exchange_query(x, "shape"), attnd_dtype_name(stream->type.dtype), stream->bytes);
}

static attnd_status_t allocate(exchange_t *x, transfer_t *transfer) {
    stream_t *stream = x->state;
    TRY(tensor_create(x->api->store->memory, x->name, &stream->type, &stream->tensor));
    if (!stream->is_random || stream->bytes == 0)
        return ATTND_OK;
    TRY(device_fill_normal(transfer->device, stream->tensor->block.data, stream->type.dtype,
                           (int64_t)(stream->bytes / dtype_size(stream->type.dtype)),
                           (uint64_t)stream->seed, (float)stream->scale, transfer->stream));
    return transfer_wait(transfer);
}

static attnd_status_t upload(exchange_t *x, transfer_t *transfer) {
    stream_t *stream = x->state;
    char *to = stream->tensor->block.data + stream->moved_bytes;
    stream->moved_bytes += x->read_bytes;
    return transfer_upload(transfer, to, stream->buffer, x->read_bytes);
}

static attnd_status_t publish(exchange_t *x) {
    const stream_t *stream = x->state;
    json_put_tensor(&x->text, stream->tensor);
    TRY(text_status(&x->text));
    TRY(registry_put(&x->api->store->tensors, stream->tensor));
    return exchange_reply(x);
}

static attnd_status_t store_piece(exchange_t *x);

static attnd_status_t read_piece(exchange_t *x) {
    const stream_t *stream = x->state;
    return exchange_read(x, stream->buffer, stream->buffer_bytes, store_piece);
}

static attnd_status_t store_piece(exchange_t *x) {
    const stream_t *stream = x->state;
    size_t total = stream->moved_bytes + x->read_bytes;
    bool is_last = x->read_bytes < stream->buffer_bytes;
    if (total > expected_bytes(stream) || (is_last && total < expected_bytes(stream)))
        return refuse_length(x, total, is_last ? "" : " or more");
    if (x->read_bytes == 0)
        return publish(x);
    return exchange_chore(x, upload, is_last ? publish : read_piece);
}

static void release_stream(void *stream) {
    named_release(((stream_t *)stream)->tensor);
}

attnd_status_t route_put_tensor(exchange_t *x) {
    stream_t *stream = x->state = arena_zalloc(&x->arena, 1, sizeof *stream);
    if (!stream)
        return ATTND_OUT_OF_MEMORY;
    TRY(read_query(x, stream));
    if (x->content_length >= 0 && (size_t)x->content_length != expected_bytes(stream))
        return refuse_length(x, (size_t)x->content_length, "");
    TRY(take_buffer(x, stream, expected_bytes(stream) + 1));
    TRY(exchange_defer(x, release_stream, stream));
    return exchange_chore(x, allocate, x->content_length == 0 ? publish : read_piece);
}
