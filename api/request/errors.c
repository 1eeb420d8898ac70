#include "api/request/errors.h"

#include "api/request/transport.h"
#include "json/json.h"

const char reply_without_memory[] =
    "HTTP/1.1 507 Insufficient Storage\r\nContent-Type: " CONTENT_JSON "\r\n"
    "Content-Length: 60\r\nConnection: close\r\n\r\n"
    "{\"error\":\"the host is out of memory\",\"code\":\"out_of_memory\"}";

const char *error_status_line(attnd_status_t status) {
    static const char *const lines[STATUS_COUNT] = {
        [ATTND_OK] = "200 OK",
        [ATTND_INVALID_ARGUMENT] = "400 Bad Request",
        [ATTND_UNAUTHENTICATED] = "401 Unauthorized",
        [ATTND_FORBIDDEN] = "403 Forbidden",
        [ATTND_NOT_FOUND] = "404 Not Found",
        [ATTND_SEQUENCE_NOT_FOUND] = "404 Not Found",
        [ATTND_METHOD_NOT_ALLOWED] = "405 Method Not Allowed",
        [ATTND_REQUEST_TIMEOUT] = "408 Request Timeout",
        [ATTND_CONTEXT_GAP] = "409 Conflict",
        [ATTND_STALE_STEP] = "409 Conflict",
        [ATTND_ALREADY_EXISTS] = "409 Conflict",
        [ATTND_CONFLICT] = "409 Conflict",
        [ATTND_FENCED] = "409 Conflict",
        [ATTND_LEASED] = "409 Conflict",
        [ATTND_NOT_MAPPED] = "409 Conflict",
        [ATTND_TOO_LARGE] = "413 Content Too Large",
        [ATTND_OVERLOADED] = "503 Service Unavailable",
        [ATTND_DEADLINE_EXCEEDED] = "504 Gateway Timeout",
        [ATTND_OUT_OF_MEMORY] = "507 Insufficient Storage",
        [ATTND_OUT_OF_PAGES] = "507 Insufficient Storage",
    };
    return lines[status] ? lines[status] : "500 Internal Server Error";
}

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

void error_write_json(text_t *text, attnd_status_t status, const job_t *job) {
    text_clear(text);
    json_begin_object(text, NULL);
    json_put_string(text, "error", attnd_last_error());
    json_put_string(text, "code", attnd_status_name(status));
    if (job)
        put_sequences_at_fault(text, &job->access);
    if (job && status == ATTND_OUT_OF_PAGES) {
        json_put_int(text, "pages_needed", job->shortage.needed);
        json_put_int(text, "free_pages", job->shortage.free);
    }
    if (job && job->took_effect)
        json_put_bool(text, "committed", true);
    json_end_object(text);
}
