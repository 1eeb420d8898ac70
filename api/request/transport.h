/* What a request needs of its connection. The server implements it, and so can a test. */
#pragma once

#include "core/status.h"

typedef struct request request_t;

typedef struct {
    const void *data;
    size_t bytes;
} iobuf_t;

enum { REPLY_MAX_TENSORS = 8, REPLY_MAX_BUFS = 1 + REPLY_MAX_TENSORS };

#define CONTENT_JSON "application/json"
#define CONTENT_BYTES "application/octet-stream"

/* The strings are NULL where a header is absent, and last only while request_start runs. */
typedef struct {
    const char *method, *target;
    const char *host, *origin, *authorization;
    int64_t content_length; /* -1 for a chunked body */
    int64_t json_bytes;     /* Inference-Header-Content-Length, or -1 */
    bool via_loopback;      /* it came to a TCP listener that only this machine can reach */
    bool over_limit;        /* its connection is one more than --max-connections allows */
} request_head_t;

typedef struct {
    const char *status; /* "200 OK" */
    const char *content_type;
    size_t content_length;
    int64_t json_bytes;  /* or -1 */
    const char *headers; /* further lines, each with its line end, or NULL */
    bool has_fd;         /* `fd` goes with the first byte, as SCM_RIGHTS */
    int fd;
} reply_head_t;

/* The connection never answers before these calls return, except that a last write or an abort may
 * end in request_detach at once. */
typedef struct {
    /* Fills `to` with the body's next bytes, then calls request_on_read. */
    void (*read)(void *peer, void *to, size_t bytes);
    /* Sends `head`, if not NULL, and the buffers; then calls request_on_written, or after the last
     * write request_detach. A last write abandons any read. */
    void (*write)(void *peer, const reply_head_t *head, const iobuf_t *bufs, size_t count,
                  bool last);
    /* Breaks the reply off, then calls request_detach. */
    void (*abort)(void *peer);
    /* Calls request_work on another thread, then request_on_worked. `peer` is still attached. */
    attnd_status_t (*offload)(void *peer, request_t *r);

    /* Only for a connection on another thread than the API's. On that thread, they call
     * request_write_encoded and request_recycle. */
    void (*encode)(void *peer);
    void (*recycle)(void *peer);
} transport_t;
