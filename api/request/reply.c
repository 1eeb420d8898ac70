/* Sends a request's result or error. */
#include "api/request/errors.h"
#include "api/request/stages.h"
#include "core/log.h"

#include <assert.h>

static void report_outcome(const request_t *r, const char *status_line, attnd_status_t status) {
    api_t *api = r->api;
    size_t route = r->route ? (size_t)(r->route - api->routes) : api->num_routes;
    telemetry_on_reply(&api->telemetry, route, r->op, status, r->arrived_ns);
    if (r->target)
        log_debug("%s %s: %s%s%s", r->method, r->target, status_line, status ? ": " : "",
                  status ? attnd_last_error() : "");
}

static void send_buf(request_t *r, const reply_head_t *head, iobuf_t buf) {
    if (head)
        r->unsent_bytes = head->content_length;
    assert(buf.bytes <= r->unsent_bytes);
    r->unsent_bytes -= buf.bytes;
    r->reply = r->unsent_bytes > 0 ? REPLY_STREAMING : REPLY_ENDED;
    r->transport->write(r->peer, head, &buf, 1, r->reply == REPLY_ENDED);
}

/* Sends the head and the request's text. */
static attnd_status_t begin_reply(request_t *r, reply_head_t *head) {
    if (!request_is_open(r))
        return ATTND_OK;
    TRY(text_status(&r->text));
    /* The work is done, so text that the route has not charged for is counted but never refused. */
    size_t uncharged = (size_t)max64((int64_t)r->text.length - (int64_t)r->charged_bytes, 0);
    r->api->inflight_bytes += uncharged;
    r->charged_bytes += uncharged;

    head->status = error_status_line(ATTND_OK);
    report_outcome(r, head->status, ATTND_OK);
    send_buf(r, head, (iobuf_t){r->text.data, r->text.length});
    return ATTND_OK;
}

attnd_status_t request_reply(request_t *r) {
    return request_reply_as(r, CONTENT_JSON);
}

attnd_status_t request_reply_empty(request_t *r) {
    text_add(&r->text, "{}");
    return request_reply(r);
}

attnd_status_t request_reply_as(request_t *r, const char *content_type) {
    return request_begin_reply(r, content_type, r->text.length, NULL);
}

attnd_status_t request_reply_with_fd(request_t *r, int fd) {
    reply_head_t head = {.content_type = CONTENT_JSON,
                         .content_length = r->text.length,
                         .json_bytes = -1,
                         .has_fd = true,
                         .fd = fd};
    return begin_reply(r, &head);
}

attnd_status_t request_reply_encoded(request_t *r, size_t json_bytes, encoder_t encode) {
    if (!request_is_open(r))
        return ATTND_OK;
    text_reserve(&r->text, json_bytes);
    TRY(text_status(&r->text));
    report_outcome(r, error_status_line(ATTND_OK), ATTND_OK);
    r->reply = REPLY_ENDED;
    r->encode = encode;
    if (r->transport->encode)
        r->transport->encode(r->peer);
    else
        request_write_encoded(r, r->transport, r->peer);
    return ATTND_OK;
}

void request_write_encoded(request_t *r, const transport_t *transport, void *peer) {
    iobuf_t bufs[REPLY_MAX_BUFS];
    size_t num_tensors = r->encode(r, bufs + 1);
    assert(!r->text.failed && num_tensors <= REPLY_MAX_TENSORS);
    bufs[0] = (iobuf_t){r->text.data, r->text.length};
    reply_head_t head = {.status = error_status_line(ATTND_OK),
                         .content_type = num_tensors ? CONTENT_BYTES : CONTENT_JSON,
                         .json_bytes = num_tensors ? (int64_t)r->text.length : -1};
    for (size_t i = 0; i <= num_tensors; i++)
        head.content_length += bufs[i].bytes;
    transport->write(peer, &head, bufs, 1 + num_tensors, true);
}

attnd_status_t request_begin_reply(request_t *r, const char *content_type, size_t total_bytes,
                                   step_t next) {
    reply_head_t head = {
        .content_type = content_type, .content_length = total_bytes, .json_bytes = -1};
    r->after_write = next;
    return begin_reply(r, &head);
}

attnd_status_t request_begin_tensor_reply(request_t *r, size_t tensor_bytes, step_t next) {
    reply_head_t head = {.content_type = CONTENT_BYTES,
                         .content_length = r->text.length + tensor_bytes,
                         .json_bytes = (int64_t)r->text.length};
    r->after_write = next;
    return begin_reply(r, &head);
}

attnd_status_t request_write(request_t *r, const void *data, size_t bytes, step_t next) {
    r->after_write = next;
    if (request_is_open(r))
        send_buf(r, NULL, (iobuf_t){data, bytes});
    return ATTND_OK;
}

static const char *error_headers(const request_t *r, attnd_status_t status) {
    return status == ATTND_OVERLOADED           ? "Retry-After: 1\r\n"
           : status == ATTND_UNAUTHENTICATED    ? "WWW-Authenticate: Bearer\r\n"
           : status == ATTND_METHOD_NOT_ALLOWED ? r->allow_header
                                                : NULL;
}

static attnd_status_t fail_as_noted(request_t *r) {
    return FAIL(r->job.status, "%s", r->job.message);
}

void request_reply_with_error(request_t *r, attnd_status_t status) {
    if (!r->is_adopted) { /* the job is unused so far, and can carry the error to the owner */
        r->job.status = ATTND_OK;
        job_fail(&r->job, status);
        r->after_adoption = fail_as_noted;
        return;
    }
    if (!request_is_open(r))
        return;
    /* An error cannot follow part of a reply, nor use text that another thread may be writing. */
    if (r->reply == REPLY_STREAMING || r->work) {
        r->reply = REPLY_ENDED;
        r->transport->abort(r->peer);
        return;
    }
    error_write_json(&r->text, status, r->has_failed_job ? &r->job : NULL);
    iobuf_t body = {r->text.data, r->text.length};
    if (r->text.failed) {
        const char *json = strchr(reply_without_memory, '{');
        body = (iobuf_t){json, strlen(json)};
        status = ATTND_OUT_OF_MEMORY;
    }
    bool is_about_headers = status == ATTND_TOO_LARGE && !r->route;
    reply_head_t head = {
        .status =
            is_about_headers ? "431 Request Header Fields Too Large" : error_status_line(status),
        .content_type = CONTENT_JSON,
        .content_length = body.bytes,
        .json_bytes = -1,
        .headers = error_headers(r, status),
    };
    report_outcome(r, head.status, status);
    send_buf(r, &head, body);
}
