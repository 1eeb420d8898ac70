#include "core/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char last_error[ERROR_MESSAGE_BYTES];

void set_last_error(const char *format, ...) {
    char message[ERROR_MESSAGE_BYTES] = "";
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    memcpy(last_error, message, sizeof message);
}

const char *attnd_last_error(void) {
    return last_error;
}

const char *attnd_status_name(attnd_status_t status) {
#define NAME(code, name) name,
    static const char *const names[] = {ATTND_STATUSES(NAME)};
    return (size_t)status < COUNT_OF(names) ? names[status] : "unknown";
}

const char *attnd_version(void) {
    return ATTND_VERSION;
}
