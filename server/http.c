#include "server/http.h"

#include <assert.h>
#include <ctype.h>
#include <strings.h>

static const char *const header_names[HEADER_COUNT] = {
    [HEADER_HOST] = "Host",
    [HEADER_ORIGIN] = "Origin",
    [HEADER_AUTHORIZATION] = "Authorization",
    [HEADER_EXPECT] = "Expect",
    [HEADER_JSON_BYTES] = "Inference-Header-Content-Length",
    [HEADER_CONTENT_ENCODING] = "Content-Encoding",
    [HEADER_TRANSFER_ENCODING] = "Transfer-Encoding",
};

/* ---- llhttp's callbacks ---- */

static http_parser_t *parser_of(llhttp_t *llhttp) {
    return CONTAINER_OF(llhttp, http_parser_t, llhttp);
}

static int on_message_begin(llhttp_t *llhttp) {
    http_parser_t *parser = parser_of(llhttp);
    text_clear(&parser->fields);
    memset(parser->header_at, 0, sizeof parser->header_at);
    return HPE_OK;
}

/* A fragment of the target, a name or a value. Trailers are ignored. */
static int on_fragment(llhttp_t *llhttp, const char *at, size_t bytes) {
    http_parser_t *parser = parser_of(llhttp);
    if (!parser->in_body)
        text_append(&parser->fields, at, bytes);
    return HPE_OK;
}

static int keep_field(llhttp_t *llhttp) {
    http_parser_t *parser = parser_of(llhttp);
    text_t *fields = &parser->fields;
    while (fields->length > parser->field_at && strchr(" \t", fields->data[fields->length - 1]))
        fields->length--;
    text_add_char(fields, '\0');
    parser->field_at = fields->length;
    return HPE_OK;
}

static int on_name_complete(llhttp_t *llhttp) {
    http_parser_t *parser = parser_of(llhttp);
    parser->field = HEADER_COUNT;
    if (parser->in_body || parser->fields.failed)
        return HPE_OK;
    const char *name = parser->fields.data + parser->field_at;
    for (header_t header = 0; header < HEADER_COUNT; header++)
        if ((*name | 0x20) == (*header_names[header] | 0x20) &&
            strcasecmp(name, header_names[header]) == 0)
            parser->field = header;
    parser->fields.length = parser->field_at;
    return HPE_OK;
}

static int on_value_complete(llhttp_t *llhttp) {
    http_parser_t *parser = parser_of(llhttp);
    if (parser->field == HEADER_COUNT) {
        parser->fields.length = parser->field_at;
        return HPE_OK;
    }
    if (parser->header_at[parser->field]) {
        parser->refusal =
            INVALID("the header %s appears twice; send it once", header_names[parser->field]);
        return -1;
    }
    parser->header_at[parser->field] = parser->field_at;
    return keep_field(llhttp);
}

static int on_headers_complete(llhttp_t *llhttp) {
    llhttp->upgrade = 0; /* a server may ignore an offer of another protocol */
    parser_of(llhttp)->event = PARSED_HEAD;
    return HPE_PAUSED;
}

static int on_body(llhttp_t *llhttp, const char *at, size_t bytes) {
    http_parser_t *parser = parser_of(llhttp);
    assert(bytes <= parser->room);
    if (parser->to) {
        if (parser->to != at)
            memcpy(parser->to, at, bytes);
        parser->to += bytes;
    }
    parser->room -= bytes;
    if (parser->body_left > 0)
        parser->body_left -= (int64_t)bytes;
    return HPE_OK;
}

/* Pauses, so that the next size is seen first by `feed`. */
static int on_chunk_complete(llhttp_t *llhttp) {
    parser_of(llhttp)->chunk_state = IN_CHUNK_SIZE;
    return parser_of(llhttp)->is_last_chunk ? HPE_OK : HPE_PAUSED;
}

static int on_chunk_header(llhttp_t *llhttp) {
    parser_of(llhttp)->is_last_chunk = llhttp->content_length == 0;
    return HPE_OK;
}

static int on_message_complete(llhttp_t *llhttp) {
    parser_of(llhttp)->event = PARSED_REQUEST;
    return HPE_PAUSED;
}

static const llhttp_settings_t settings = {
    .on_message_begin = on_message_begin,
    .on_url = on_fragment,
    .on_url_complete = keep_field,
    .on_header_field = on_fragment,
    .on_header_field_complete = on_name_complete,
    .on_header_value = on_fragment,
    .on_header_value_complete = on_value_complete,
    .on_headers_complete = on_headers_complete,
    .on_chunk_header = on_chunk_header,
    .on_body = on_body,
    .on_chunk_complete = on_chunk_complete,
    .on_message_complete = on_message_complete,
};

/* ---- Requests ---- */

void http_init(http_parser_t *parser) {
    *parser = (http_parser_t){.wants_body = true};
    llhttp_init(&parser->llhttp, HTTP_REQUEST, &settings);
}

void http_free(http_parser_t *parser) {
    text_free(&parser->fields);
}

bool http_in_request(const http_parser_t *parser) {
    return parser->in_body || parser->framing_bytes > 0;
}

static const char *header_value(const http_parser_t *parser, header_t header) {
    return parser->header_at[header] ? parser->fields.data + parser->header_at[header] : NULL;
}

static attnd_status_t allow_only(const http_parser_t *parser, header_t header, const char *wanted) {
    const char *value = header_value(parser, header);
    if (value && strcasecmp(value, wanted) != 0)
        return INVALID("%s is \"%.80s\"; use %s or leave it out", header_names[header], value,
                       wanted);
    return ATTND_OK;
}

/* A proxy may send "http://host/path", whose host overrides the header. */
static void split_absolute_target(request_head_t *head, char *target) {
    char *scheme_end = *target == '/' ? NULL : strstr(target, "://");
    if (!scheme_end)
        return;
    size_t host_bytes = strcspn(scheme_end + 3, "/?");
    head->target = scheme_end + 3 + host_bytes;
    head->host = memmove(target, scheme_end + 3, host_bytes);
    target[host_bytes] = '\0';
}

static attnd_status_t finish_head(http_parser_t *parser) {
    const llhttp_t *llhttp = &parser->llhttp;
    TRY(text_status(&parser->fields));
    assert(parser->fields.data); /* the target, at least */
    if (llhttp->http_major != 1)
        return INVALID("the version is HTTP/%d.%d; use HTTP/1.1", llhttp->http_major,
                       llhttp->http_minor);
    TRY(allow_only(parser, HEADER_CONTENT_ENCODING, "identity"));
    TRY(allow_only(parser, HEADER_TRANSFER_ENCODING, "chunked"));
    TRY(allow_only(parser, HEADER_EXPECT, "100-continue"));

    bool chunked = llhttp->flags & F_CHUNKED;
    uint64_t length = llhttp->content_length < INT64_MAX ? llhttp->content_length : INT64_MAX;
    request_head_t *head = &parser->head;
    *head = (request_head_t){
        .method = llhttp_method_name((llhttp_method_t)llhttp->method),
        .target = parser->fields.data,
        .host = header_value(parser, HEADER_HOST),
        .origin = header_value(parser, HEADER_ORIGIN),
        .authorization = header_value(parser, HEADER_AUTHORIZATION),
        .content_length = chunked ? -1 : (int64_t)length,
        .json_bytes = -1,
    };
    const char *json_bytes = header_value(parser, HEADER_JSON_BYTES);
    if (json_bytes && !parse_count(json_bytes, &head->json_bytes))
        return INVALID("%s is \"%.80s\"; use the number of bytes of JSON that start the body",
                       header_names[HEADER_JSON_BYTES], json_bytes);
    parser->is_http_1_0 = llhttp->http_minor == 0;
    if (!head->host && !parser->is_http_1_0)
        return INVALID("the header Host is missing; HTTP/1.1 requires it");
    if (chunked && parser->is_http_1_0)
        return INVALID("HTTP/1.0 has no chunked bodies; use Content-Length or HTTP/1.1");
    split_absolute_target(head, parser->fields.data);

    parser->expects_continue = parser->header_at[HEADER_EXPECT] && !parser->is_http_1_0;
    parser->keeps_alive = llhttp_should_keep_alive(llhttp);
    parser->wants_body = llhttp->method != HTTP_HEAD;
    parser->body_left = head->content_length;
    parser->chunk_state = chunked ? IN_CHUNK_SIZE : IN_CHUNK;
    return ATTND_OK;
}

/* A folded line would let a proxy and the daemon disagree on where the body ends. */
static attnd_status_t check_unfolded(http_parser_t *parser, const char *at, const char *end) {
    if (at == end)
        return ATTND_OK;
    bool folded = parser->last_byte == '\n' && (*at == ' ' || *at == '\t');
    parser->last_byte = end[-1];
    while (!folded && (at = memchr(at, '\n', (size_t)(end - at))) && ++at < end)
        folded = *at == ' ' || *at == '\t';
    return folded ? INVALID("a header line starts with a space; keep each header on one line")
                  : ATTND_OK;
}

/* llhttp stops at such a line feed, or just past it. */
static bool has_bare_line_feed(const http_parser_t *parser, const char *start, size_t bytes) {
    const char *stop = llhttp_get_error_pos(&parser->llhttp);
    for (const char *at = start; !parser->in_body && at < start + bytes && at <= stop; at++)
        if (*at == '\n' && (at == start ? parser->last_byte : at[-1]) != '\r')
            return true;
    return false;
}

static attnd_status_t execute(http_parser_t *parser, const char *start, size_t bytes,
                              size_t *used) {
    llhttp_errno_t error = llhttp_execute(&parser->llhttp, start, bytes);
    TRY(parser->refusal);
    if (error != HPE_OK && error != HPE_PAUSED)
        return INVALID("the request is not valid HTTP/1.1: %s",
                       has_bare_line_feed(parser, start, bytes)
                           ? "a line ends in LF alone; end each with CR LF"
                           : llhttp_get_error_reason(&parser->llhttp));
    *used = error == HPE_OK ? bytes : (size_t)(llhttp_get_error_pos(&parser->llhttp) - start);
    llhttp_resume(&parser->llhttp);
    return ATTND_OK;
}

/* llhttp gets the digits of a chunk's size and the end of its line, but not the extensions between
 * them, which mean nothing here. */
static size_t count_size_digits(const http_parser_t *parser, const char *at, size_t bytes) {
    size_t digits = 0;
    while (parser->chunk_state == IN_CHUNK_SIZE && digits < bytes &&
           isxdigit((unsigned char)at[digits]))
        digits++;
    return digits;
}

/* Passes over `bytes` of those extensions at most, and counts them in `used`. */
static attnd_status_t skip_extensions(http_parser_t *parser, const char *at, size_t bytes,
                                      size_t *used) {
    for (*used = 0; *used < bytes; ++*used) {
        char c = at[*used];
        if (c == '\r' && parser->chunk_state != BEFORE_EXTENSION) {
            parser->chunk_state = IN_CHUNK;
            break;
        }
        if (parser->chunk_state == IN_EXTENSION ? c == '\t' || !iscntrl((unsigned char)c)
                                                : c == ';')
            parser->chunk_state = IN_EXTENSION;
        else if (parser->chunk_state != IN_EXTENSION && (c == ' ' || c == '\t'))
            parser->chunk_state = BEFORE_EXTENSION;
        else
            return INVALID("the request is not valid HTTP/1.1: a chunk must start with its size in "
                           "hexadecimal, any extensions after ';', and CR LF");
    }
    return ATTND_OK;
}

/* Gives llhttp as much of `input` as cannot overflow `room` or the limit on headers. */
static attnd_status_t feed(http_parser_t *parser, iobuf_t *input) {
    const char *start = input->bytes ? input->data : "";
    size_t room = parser->room, used;
    size_t most = parser->in_body ? room : HTTP_MAX_HEAD_BYTES - parser->framing_bytes;
    size_t bytes = input->bytes < most ? input->bytes : most;
    bool in_size_line = parser->in_body && parser->chunk_state != IN_CHUNK;
    size_t digits = in_size_line ? count_size_digits(parser, start, bytes) : 0;
    parser->event = PARSED_INPUT;
    if (in_size_line && digits == 0)
        TRY(skip_extensions(parser, start, bytes, &used));
    else
        TRY(execute(parser, start, in_size_line ? digits : bytes, &used));
    *input = (iobuf_t){start + used, input->bytes - used};
    parser->framing_bytes = parser->room < room ? 0 : parser->framing_bytes + used;
    if (!parser->in_body)
        TRY(check_unfolded(parser, start, start + used));

    if (parser->event == PARSED_INPUT) {
        if (parser->framing_bytes < HTTP_MAX_HEAD_BYTES)
            return ATTND_OK;
        return FAIL(ATTND_TOO_LARGE, "%s exceed %d bytes; send less",
                    parser->in_body ? "the chunk extensions or trailers" : "the request's headers",
                    HTTP_MAX_HEAD_BYTES);
    }
    parser->framing_bytes = 0;
    parser->in_body = parser->event == PARSED_HEAD;
    if (parser->in_body)
        return finish_head(parser);
    parser->body_left = 0;
    parser->field_at = 0;
    parser->last_byte = '\0';
    return ATTND_OK;
}

http_event_t http_parse(http_parser_t *parser, iobuf_t *input) {
    do {
        parser->refusal = feed(parser, input);
        if (parser->refusal != ATTND_OK)
            return PARSED_ERROR;
        if (parser->event != PARSED_INPUT)
            return parser->event;
        if (parser->in_body && parser->room == 0)
            return PARSED_FULL;
    } while (input->bytes > 0);
    return PARSED_INPUT;
}

/* ---- Replies ---- */

/* The daemon never leaves the C locale, so the names are English. */
static const char *date_header(void) {
    static _Thread_local char line[48];
    static _Thread_local time_t formatted;
    time_t now = time(NULL);
    if (now != formatted)
        strftime(line, sizeof line, "\r\nDate: %a, %d %b %Y %H:%M:%S GMT",
                 gmtime_r(&now, &(struct tm){0}));
    formatted = now;
    return line;
}

iobuf_t http_format_head(const http_parser_t *parser, const reply_head_t *head, bool closing,
                         char storage[HTTP_REPLY_HEAD_BYTES]) {
    text_t text = text_within(storage, HTTP_REPLY_HEAD_BYTES);
    text_add(&text, "HTTP/1.1 ");
    text_add(&text, head->status);
    text_add(&text, date_header());
    text_add(&text, "\r\nContent-Type: ");
    text_add(&text, head->content_type);
    text_add(&text, "\r\nContent-Length: ");
    text_add_int(&text, (int64_t)head->content_length);
    if (head->json_bytes >= 0) {
        text_add(&text, "\r\nInference-Header-Content-Length: ");
        text_add_int(&text, head->json_bytes);
    }
    if (closing)
        text_add(&text, "\r\nConnection: close");
    else if (parser->is_http_1_0)
        text_add(&text, "\r\nConnection: keep-alive");
    text_add(&text, "\r\n");
    if (head->headers)
        text_add(&text, head->headers);
    text_add(&text, "\r\n");
    return (iobuf_t){storage, text.length};
}
