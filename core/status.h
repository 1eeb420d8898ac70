/* How functions fail: they return a status, and leave a message with the calling thread. */
#pragma once

#include "core/util.h"
#include <attnd/base.h>

BEGIN_C

#define COUNT_ONE(name, detail) +1 /* NOLINT(bugprone-macro-parentheses) */
enum { STATUS_COUNT = ATTND_STATUSES(COUNT_ONE), ERROR_MESSAGE_BYTES = 512 };

/* Sets what attnd_last_error() returns, which may itself be among the arguments. */
void set_last_error(const char *format, ...) PRINTF_LIKE(1, 2);

/* `return FAIL(ATTND_INVALID_ARGUMENT, "page_size is %d; use a power of two", size);` */
#define FAIL(status, ...) (set_last_error(__VA_ARGS__), (status))
#define INVALID(...) FAIL(ATTND_INVALID_ARGUMENT, __VA_ARGS__)

/* Returns from the caller if `call` fails. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        attnd_status_t tried_ = (call);                                                            \
        if (tried_ != ATTND_OK)                                                                    \
            return tried_;                                                                         \
    } while (0)

END_C
