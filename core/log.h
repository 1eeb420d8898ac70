/* The daemon's log: one line for each event on standard error, as text or JSON. Any thread may
 * log. Control characters are escaped, so a message may quote what a client sent. */
#pragma once

#include "core/util.h"

BEGIN_C

typedef enum { LOG_DEBUG, LOG_INFO, LOG_WARNING, LOG_ERROR } log_level_t;
typedef enum { LOG_AS_TEXT, LOG_AS_JSON } log_format_t;

/* Call it before starting threads. Until then: LOG_INFO and up, as text. */
void log_configure(log_level_t lowest, log_format_t format);

bool log_enabled(log_level_t level);
void log_write(log_level_t level, const char *format, ...) PRINTF_LIKE(2, 3);

#define log_debug(...) log_write(LOG_DEBUG, __VA_ARGS__)
#define log_info(...) log_write(LOG_INFO, __VA_ARGS__)
#define log_warning(...) log_write(LOG_WARNING, __VA_ARGS__)
#define log_error(...) log_write(LOG_ERROR, __VA_ARGS__)

END_C
