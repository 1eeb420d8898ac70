#include "api/routes/safetensors_stream.h"

static const size_t CHUNK_BYTES = TRANSFER_CHUNK_BYTES;

static size_t entry_end(const safetensors_entry_t *entry) {
    return entry->offset + entry->bytes;
}

/* Advances to the next chunk, and returns its size: 0 after the last. */
static size_t next_chunk(safetensors_stream_t *stream) {
    const safetensors_t *header = &stream->header;
    stream->chunk_start = stream->chunk_end;
    stream->chunk_end = header->data_bytes;
    if (header->data_bytes - stream->chunk_start > CHUNK_BYTES) {
        stream->chunk_end = stream->chunk_start + CHUNK_BYTES;
        const safetensors_entry_t *last = &header->entries[stream->chunk_entry];
        while (entry_end(last) <= stream->chunk_end)
            last++;
        if (stream->row_bytes)
            stream->chunk_end -=
                (stream->chunk_end - last->offset) % stream->row_bytes[last - header->entries];
    }
    return stream->chunk_end - stream->chunk_start;
}

static attnd_status_t move_chunk(request_t *r, transfer_t *transfer) {
    safetensors_stream_t *stream = r->state;
    for (size_t at = stream->chunk_start; at < stream->chunk_end;) {
        while (entry_end(&stream->header.entries[stream->chunk_entry]) <= at)
            stream->chunk_entry++;
        const safetensors_entry_t *entry = &stream->header.entries[stream->chunk_entry];
        stream_part_t part = {
            .entry = stream->chunk_entry,
            .offset = at - entry->offset,
            .bytes =
                (entry_end(entry) < stream->chunk_end ? entry_end(entry) : stream->chunk_end) - at,
            .host = stream->buffer + (at - stream->chunk_start),
        };
        TRY(stream->move(r, transfer, &part));
        at += part.bytes;
    }
    return ATTND_OK;
}

static attnd_status_t take_buffer(request_t *r, size_t bytes) {
    safetensors_stream_t *stream = r->state;
    stream->buffer_bytes = bytes;
    return request_buffer(r, bytes, (void **)&stream->buffer);
}

static attnd_status_t take_chunk_buffer(request_t *r) {
    size_t bytes = ((const safetensors_stream_t *)r->state)->header.data_bytes;
    return take_buffer(r, bytes < CHUNK_BYTES ? bytes : CHUNK_BYTES);
}

/* ---- Reading the header ---- */

static attnd_status_t header_cut_short(size_t has, size_t needs) {
    return INVALID("the safetensors file is cut short in its header: it has %zu of %zu bytes", has,
                   needs);
}

static attnd_status_t parse_header(request_t *r) {
    safetensors_stream_t *stream = r->state;
    TRY(safetensors_parse(&stream->header, stream->buffer, stream->buffer_bytes));
    if (r->content_length < 0)
        return ATTND_OK;
    size_t header_bytes = SAFETENSORS_PREFIX_BYTES + stream->buffer_bytes;
    return safetensors_check_data(&stream->header, (size_t)r->content_length - header_bytes);
}

static void free_header(void *header) {
    safetensors_free(header);
}

static attnd_status_t after_json(request_t *r) {
    safetensors_stream_t *stream = r->state;
    if (r->read_bytes < stream->buffer_bytes)
        return header_cut_short(r->read_bytes, stream->buffer_bytes);
    TRY(request_defer(r, free_header, &stream->header));
    return request_offload(r, parse_header, stream->next);
}

static attnd_status_t after_prefix(request_t *r) {
    safetensors_stream_t *stream = r->state;
    size_t bytes;
    if (r->read_bytes < sizeof stream->prefix)
        return INVALID("the body has %zu bytes; send a safetensors file", r->read_bytes);
    TRY(safetensors_json_bytes(stream->prefix, &bytes));
    if (r->content_length >= 0 && (size_t)r->content_length - sizeof stream->prefix < bytes)
        return header_cut_short((size_t)r->content_length - sizeof stream->prefix, bytes);
    TRY(take_buffer(r, bytes));
    return request_read(r, stream->buffer, bytes, after_json);
}

attnd_status_t stream_read_header(request_t *r, step_t next) {
    safetensors_stream_t *stream = r->state;
    stream->next = next;
    return request_read(r, stream->prefix, sizeof stream->prefix, after_prefix);
}

/* ---- Reading the data ---- */

static attnd_status_t read_chunk(request_t *r);

static attnd_status_t after_last_chunk(request_t *r) {
    const safetensors_stream_t *stream = r->state;
    return r->read_bytes ? INVALID("the file has bytes after its last tensor") : stream->next(r);
}

static attnd_status_t after_chunk(request_t *r) {
    const safetensors_stream_t *stream = r->state;
    if (stream->chunk_start + r->read_bytes < stream->chunk_end)
        return safetensors_check_data(&stream->header, stream->chunk_start + r->read_bytes);
    return request_task(r, move_chunk, read_chunk);
}

static attnd_status_t read_chunk(request_t *r) {
    safetensors_stream_t *stream = r->state;
    size_t bytes = next_chunk(stream);
    return bytes ? request_read(r, stream->buffer, bytes, after_chunk)
                 : request_read(r, stream->prefix, 1, after_last_chunk);
}

attnd_status_t stream_read_data(request_t *r, step_t next) {
    ((safetensors_stream_t *)r->state)->next = next;
    TRY(take_chunk_buffer(r));
    return read_chunk(r);
}

/* ---- Writing ---- */

static attnd_status_t fetch_chunk(request_t *r);

static attnd_status_t write_chunk(request_t *r) {
    const safetensors_stream_t *stream = r->state;
    return request_write(r, stream->buffer, stream->chunk_end - stream->chunk_start, fetch_chunk);
}

static attnd_status_t fetch_chunk(request_t *r) {
    next_chunk(r->state);
    return request_task(r, move_chunk, write_chunk);
}

attnd_status_t stream_write(request_t *r) {
    safetensors_stream_t *stream = r->state;
    TRY(safetensors_write(&stream->header, &r->text));
    TRY(take_chunk_buffer(r));
    return request_begin_reply(r, CONTENT_BYTES, r->text.length + stream->header.data_bytes,
                               fetch_chunk);
}
