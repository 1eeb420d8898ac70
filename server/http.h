/* HTTP/1.1 framing, apart from any socket: bytes in, the parts of requests out, and reply heads.
 *
 * llhttp does the parsing. This adds what it leaves to its caller: size limits, whole header
 * values, the refusal of folded headers, which its older releases accept, and white space in chunk
 * extensions, which it refuses. */
#pragma once

#include "api/request/transport.h"
#include "core/text.h"

#include <llhttp.h>

enum { HTTP_MAX_HEAD_BYTES = 16 * KIB, HTTP_REPLY_HEAD_BYTES = 384 };

typedef enum {
    PARSED_INPUT,   /* all of it, with nothing to report */
    PARSED_HEAD,    /* `head` is ready */
    PARSED_FULL,    /* `room` is used up, and the body has not ended */
    PARSED_REQUEST, /* the next call starts another request */
    PARSED_ERROR,   /* see `refusal` and the thread's message; the parser is of no further use */
} http_event_t;

/* The headers that the daemon reads. */
typedef enum {
    HEADER_HOST,
    HEADER_ORIGIN,
    HEADER_AUTHORIZATION,
    HEADER_EXPECT,
    HEADER_JSON_BYTES,
    HEADER_CONTENT_ENCODING,
    HEADER_TRANSFER_ENCODING,
    HEADER_COUNT
} header_t;

typedef struct {
    /* Set by the caller: where body bytes go. They are dropped if `to` is NULL. */
    char *to;
    size_t room;

    /* Valid from PARSED_HEAD until the next request begins. */
    request_head_t head;
    bool expects_continue, keeps_alive, is_http_1_0, wants_body;
    int64_t body_left; /* -1 while a chunked body lasts */
    attnd_status_t refusal;

    llhttp_t llhttp;
    http_event_t event;
    bool in_body, is_last_chunk;
    enum { IN_CHUNK, IN_CHUNK_SIZE, BEFORE_EXTENSION, IN_EXTENSION } chunk_state;
    char last_byte;
    size_t framing_bytes;           /* since the request began, or since its latest body byte */
    text_t fields;                  /* the target and those headers' values, each terminated */
    size_t field_at;                /* where the name or value being read begins */
    header_t field;                 /* whose value it is, or HEADER_COUNT */
    size_t header_at[HEADER_COUNT]; /* 0 if absent */
} http_parser_t;

void http_init(http_parser_t *parser);
void http_free(http_parser_t *parser);

/* Consumes `input`, which may be empty, up to the next event. `input` may lie at `to` itself if it
 * is no longer than body_left. */
http_event_t http_parse(http_parser_t *parser, iobuf_t *input);

/* Whether any of a request has been consumed since the last PARSED_REQUEST. */
bool http_in_request(const http_parser_t *parser);

/* The status line and headers of a reply to the parser's request, in `storage`. */
iobuf_t http_format_head(const http_parser_t *parser, const reply_head_t *head, bool closing,
                         char storage[HTTP_REPLY_HEAD_BYTES]);
