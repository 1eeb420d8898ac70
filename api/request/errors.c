#include "api/request/errors.h"

#include "api/request/transport.h"
#include "json/json.h"

const char reply_without_memory[] =
    "HTTP/1.1 507 Insufficient Storage\r\nContent-Type: " CONTENT_JSON "\r\n"
    "Content-Length: 60\r\nConnection: close\r\n\r\n"
    "{\"error\":\"the host is out of memory\",\"code\":\"out_of_memory\"}";

const char *error_status_line(attnd_status_t status) {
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

void error_write_json(text_t *text, attnd_status_t status, const kv_access_t *access) {
    text_clear(text);
    json_begin_object(text, NULL);
    json_put_string(text, "error", attnd_last_error());
    json_put_string(text, "code", attnd_status_name(status));
    if (access)
        put_sequences_at_fault(text, access);
    json_end_object(text);
}
