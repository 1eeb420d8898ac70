/* A growable string. A zeroed text_t is empty. Appending never reports failure: when memory runs
 * out the text stops growing and remembers, so that a writer checks once, at the end. */
#pragma once

#include "core/status.h"

#include <stdarg.h>
#include <string.h>

BEGIN_C

typedef struct {
    char *data; /* terminated, or NULL before the first append */
    size_t length, capacity;
    bool failed, is_borrowed;
} text_t;

/* An empty text in the caller's storage, which fails rather than grows. Do not free it. */
static inline text_t text_within(char *storage, size_t bytes) {
    storage[0] = '\0';
    return (text_t){.data = storage, .capacity = bytes, .is_borrowed = true};
}

/* Makes room for `bytes` more, and a terminator. */
bool text_reserve(text_t *text, size_t bytes);

static inline void text_append(text_t *text, const void *bytes, size_t count) {
    if (count >= text->capacity - text->length && !text_reserve(text, count))
        return;
    memcpy(text->data + text->length, bytes, count);
    text->length += count;
    text->data[text->length] = '\0';
}

static inline void text_add(text_t *text, const char *string) {
    text_append(text, string, strlen(string));
}

static inline void text_add_char(text_t *text, char c) {
    text_append(text, &c, 1);
}

void text_add_int(text_t *text, int64_t value);
void text_printf(text_t *text, const char *format, ...) PRINTF_LIKE(2, 3);
void text_vprintf(text_t *text, const char *format, va_list args) PRINTF_LIKE(2, 0);

/* Appends `string` as a JSON string. Bytes that are not UTF-8 become U+FFFD. */
void text_add_quoted(text_t *text, const char *string);

/* ATTND_OUT_OF_MEMORY if an append has been lost. */
attnd_status_t text_status(const text_t *text);

void text_clear(text_t *text); /* keeps the memory */
void text_free(text_t *text);

/* The bytes of the UTF-8 character that starts `bytes`, or 0 if they are not one. */
int utf8_length(const char *bytes, size_t available);

/* Reads all of `digits` as a decimal number from 0 to INT64_MAX. */
bool parse_count(const char *digits, int64_t *value);

END_C
