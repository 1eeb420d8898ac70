#include "core/log.h"

#include "core/text.h"

#include <stdio.h>

/* Escaping takes at most six bytes for one, so a line never outgrows its stack buffer, and the log
 * still works when memory has run out. */
enum { MESSAGE_BYTES = 1024, LINE_BYTES = 6 * MESSAGE_BYTES + 128 };

static log_level_t lowest_level = LOG_INFO;
static log_format_t line_format = LOG_AS_TEXT;

void log_configure(log_level_t lowest, log_format_t format) {
    lowest_level = lowest;
    line_format = format;
}

bool log_enabled(log_level_t level) {
    return level >= lowest_level;
}

static void add_printable(text_t *line, const char *message) {
    for (const unsigned char *at = (const unsigned char *)message; *at; at++) {
        if (*at < ' ' || *at == 0x7F)
            text_printf(line, "\\x%02x", *at);
        else
            text_add_char(line, (char)*at);
    }
}

void log_write(log_level_t level, const char *format, ...) {
    static const char *const level_names[] = {"debug", "info", "warning", "error"};
    if (!log_enabled(level))
        return;
    char message[MESSAGE_BYTES], storage[LINE_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);

    struct timespec now;
    char date[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(date, sizeof date, "%FT%T", gmtime_r(&now.tv_sec, &(struct tm){0}));
    bool is_json = line_format == LOG_AS_JSON;
    text_t line = text_within(storage, sizeof storage);
    text_printf(&line,
                is_json ? "{\"time\":\"%s.%03ldZ\",\"level\":\"%s\",\"message\":"
                        : "%s.%03ldZ %-7s ",
                date, now.tv_nsec / 1000000, level_names[level]);
    (is_json ? text_add_quoted : add_printable)(&line, message);
    text_add(&line, is_json ? "}\n" : "\n");
    fwrite(line.data, 1, line.length, stderr);
}
