/* A safetensors file that passes between a connection and the device in chunks, so that its size
 * does not bear on host memory. The stream is the first member of the request's state. */
#pragma once

#include "api/request/jobs.h"
#include "storage/safetensors.h"

/* Some of one tensor's bytes. */
typedef struct {
    size_t entry; /* the tensor's place in the header */
    size_t offset, bytes;
    char *host;
} stream_part_t;

typedef struct {
    safetensors_t header;
    /* Task thread. Takes a part from `host`, or puts it there. */
    attnd_status_t (*move)(request_t *r, transfer_t *transfer, const stream_part_t *part);
    /* Optional, for each entry: parts are whole rows of this size, which is 1 MiB at most. */
    size_t *row_bytes;

    /* The stream's own. */
    step_t next;
    char *buffer;
    size_t buffer_bytes;
    size_t chunk_entry, chunk_start, chunk_end;
    uint8_t prefix[SAFETENSORS_PREFIX_BYTES];
} safetensors_stream_t;

/* Reads the header of the body, and checks it against any Content-Length. */
attnd_status_t stream_read_header(request_t *r, step_t next);

/* Moves the rest of the body. `next` runs only if it has ended where its header said. */
attnd_status_t stream_read_data(request_t *r, step_t next);

/* Replies with a file of the tensors that the route has listed in the header. */
attnd_status_t stream_write(request_t *r);
