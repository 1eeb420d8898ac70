/* Replies: whole, streamed, or an error. */
#include "api/flight.h"
#include "api/routes/stats.h"
#include "core/log.h"

#include <assert.h>

const char reply_without_memory[] =
    "HTTP/1.1 507 Insufficient Storage\r\nContent-Type: " CONTENT_JSON "\r\n"
    "Content-Length: 60\r\nConnection: close\r\n\r\n"
    "{\"error\":\"the host is out of memory\",\"code\":\"out_of_memory\"}";

const char *status_line(attnd_status_t status) {
    switch (status) {
    case ATTND_OK:
        return "200 OK";
    case ATTND_INVALID_ARGUMENT:
        return "400 Bad Request";
    case ATTND_UNAUTHENTICATED:
        return "401 Unauthorized";
    case ATTND_FORBIDDEN:
        return "403 Forbidden";
    case ATTND_NOT_FOUND:
    case ATTND_SEQUENCE_NOT_FOUND:
        return "404 Not Found";
    case ATTND_METHOD_NOT_ALLOWED:
        return "405 Method Not Allowed";
    case ATTND_REQUEST_TIMEOUT:
        return "408 Request Timeout";
    case ATTND_CONTEXT_GAP:
    case ATTND_STALE_STEP:
    case ATTND_ALREADY_EXISTS:
    case ATTND_CONFLICT:
        return "409 Conflict";
    case ATTND_TOO_LARGE:
        return "413 Content Too Large";
    case ATTND_DEVICE_ERROR:
    case ATTND_IO_ERROR:
        break;
    case ATTND_OVERLOADED:
        return "503 Service Unavailable";
    case ATTND_DEADLINE_EXCEEDED:
        return "504 Gateway Timeout";
    case ATTND_OUT_OF_MEMORY:
    case ATTND_OUT_OF_PAGES:
        return "507 Insufficient Storage";
    }
    return "500 Internal Server Error";
}

static void note_outcome(const flight_t *flight, const reply_head_t *head, attnd_status_t status) {
    stats_count_request(&flight->x, flight->route, status);
    if (flight->target)
        log_debug("%s %s: %s%s%s", flight->method, flight->target, head->status, status ? ": " : "",
                  status ? attnd_last_error() : "");
}

static void send_piece(flight_t *flight, const reply_head_t *head, const piece_t *pieces,
                       size_t count) {
    if (head)
        flight->unsent_bytes = head->content_length;
    for (size_t i = 0; i < count; i++) {
        assert(pieces[i].bytes <= flight->unsent_bytes);
        flight->unsent_bytes -= pieces[i].bytes;
    }
    flight->reply = flight->unsent_bytes > 0 ? REPLY_STREAMING : REPLY_ENDED;
    flight->transport->write(flight->peer, head, pieces, count, flight->reply == REPLY_ENDED);
}

/* Sends the head, the exchange's text, and then `tail`. */
static attnd_status_t begin(exchange_t *x, reply_head_t *head, const piece_t *tail, size_t count) {
    flight_t *flight = flight_of(x);
    assert(count <= EXCHANGE_MAX_PIECES);
    if (!flight_is_open(flight))
        return ATTND_OK;
    TRY(text_status(&x->text));
    /* The work is done, so text that the route has not charged for is counted but never refused. */
    size_t uncharged = (size_t)max64((int64_t)x->text.length - (int64_t)flight->charged_bytes, 0);
    x->api->inflight_bytes += uncharged;
    flight->charged_bytes += uncharged;

    piece_t pieces[REPLY_MAX_PIECES] = {{x->text.data, x->text.length}};
    for (size_t i = 0; i < count; i++)
        pieces[1 + i] = tail[i];
    head->status = status_line(ATTND_OK);
    note_outcome(flight, head, ATTND_OK);
    send_piece(flight, head, pieces, 1 + count);
    return ATTND_OK;
}

attnd_status_t exchange_reply(exchange_t *x) {
    return exchange_reply_as(x, CONTENT_JSON);
}

attnd_status_t exchange_reply_as(exchange_t *x, const char *content_type) {
    return exchange_begin_reply(x, content_type, x->text.length, NULL);
}

attnd_status_t exchange_reply_tensors(exchange_t *x, const piece_t *tensors, size_t count) {
    reply_head_t head = {.content_type = CONTENT_BYTES,
                         .content_length = x->text.length,
                         .json_bytes = (int64_t)x->text.length};
    for (size_t i = 0; i < count; i++)
        head.content_length += tensors[i].bytes;
    return begin(x, &head, tensors, count);
}

attnd_status_t exchange_begin_reply(exchange_t *x, const char *content_type, size_t total_bytes,
                                    step_t next) {
    reply_head_t head = {
        .content_type = content_type, .content_length = total_bytes, .json_bytes = -1};
    flight_of(x)->after_write = next;
    return begin(x, &head, NULL, 0);
}

attnd_status_t exchange_write(exchange_t *x, const void *data, size_t bytes, step_t next) {
    flight_t *flight = flight_of(x);
    flight->after_write = next;
    if (flight_is_open(flight))
        send_piece(flight, NULL, &(piece_t){data, bytes}, 1);
    return ATTND_OK;
}

void exchange_on_written(exchange_t *x) {
    if (flight_is_open(flight_of(x)))
        flight_run(x, flight_of(x)->after_write);
}

attnd_status_t exchange_reply_empty(exchange_t *x) {
    text_add(&x->text, "{}");
    return exchange_reply(x);
}

/* ---- Errors ---- */

static void put_sequences_at_fault(text_t *text, const kv_access_t *access) {
    int32_t count = 0;
    for (int32_t i = 0; i < access->num_entries; i++) {
        if (!access->entries[i].at_fault)
            continue;
        if (count++ == 0)
            json_begin_array(text, "seq_ids");
        json_put_int(text, NULL, access->entries[i].id);
    }
    if (count > 0)
        json_end_array(text);
}

/* False if memory is short. */
static bool write_error(flight_t *flight, attnd_status_t status) {
    text_t *text = &flight->x.text;
    text_clear(text);
    json_begin_object(text, NULL);
    json_put_string(text, "error", attnd_last_error());
    json_put_string(text, "code", attnd_status_name(status));
    if (flight->has_failed_job)
        put_sequences_at_fault(text, &flight->job.access);
    json_end_object(text);
    return !text->failed;
}

static const char *error_headers(const flight_t *flight, attnd_status_t status) {
    return status == ATTND_OVERLOADED           ? "Retry-After: 1\r\n"
           : status == ATTND_UNAUTHENTICATED    ? "WWW-Authenticate: Bearer\r\n"
           : status == ATTND_METHOD_NOT_ALLOWED ? flight->allow_header
                                                : NULL;
}

void flight_fail(flight_t *flight, attnd_status_t status) {
    if (!flight_is_open(flight))
        return;
    /* Neither a reply in progress nor text that another thread may be writing can take an error. */
    if (flight->reply == REPLY_STREAMING || flight->work) {
        flight->reply = REPLY_ENDED;
        flight->transport->abort(flight->peer);
        return;
    }
    piece_t body;
    if (write_error(flight, status)) {
        body = (piece_t){flight->x.text.data, flight->x.text.length};
    } else {
        const char *json = strchr(reply_without_memory, '{');
        body = (piece_t){json, strlen(json)};
        status = ATTND_OUT_OF_MEMORY;
    }
    bool is_about_headers = status == ATTND_TOO_LARGE && !flight->route;
    reply_head_t head = {
        .status = is_about_headers ? "431 Request Header Fields Too Large" : status_line(status),
        .content_type = CONTENT_JSON,
        .content_length = body.bytes,
        .json_bytes = -1,
        .headers = error_headers(flight, status),
    };
    note_outcome(flight, &head, status);
    send_piece(flight, &head, &body, 1);
}
