#include "core/text.h"

#include "core/alloc.h"

#include <stdio.h>

enum { FIRST_CAPACITY = 512 };

bool text_reserve(text_t *text, size_t bytes) {
    size_t needed;
    if (text->failed || !checked_add(text->length + 1, bytes, &needed))
        text->failed = true;
    else if (text->is_borrowed)
        text->failed = needed > text->capacity;
    else
        text->failed = RESERVE(text->data, text->capacity,
                               needed < FIRST_CAPACITY ? FIRST_CAPACITY : needed) != ATTND_OK;
    return !text->failed;
}

void text_add_int(text_t *text, int64_t value) {
    char digits[20], *end = digits + sizeof digits, *first = end;
    uint64_t rest = value < 0 ? -(uint64_t)value : (uint64_t)value;
    do
        *--first = (char)('0' + rest % 10);
    while (rest /= 10);
    if (value < 0)
        *--first = '-';
    text_append(text, first, (size_t)(end - first));
}

void text_vprintf(text_t *text, const char *format, va_list args) {
    if (!text_reserve(text, 0))
        return;
    va_list again;
    va_copy(again, args);
    size_t room = text->capacity - text->length;
    size_t count = (size_t)vsnprintf(text->data + text->length, room, format, args);
    if (count >= room && text_reserve(text, count))
        vsnprintf(text->data + text->length, count + 1, format, again);
    va_end(again);
    if (!text->failed)
        text->length += count;
    text->data[text->length] = '\0';
}

void text_printf(text_t *text, const char *format, ...) {
    va_list args;
    va_start(args, format);
    text_vprintf(text, format, args);
    va_end(args);
}

static bool is_plain(char c) {
    return c >= ' ' && c < 0x7F && c != '"' && c != '\\';
}

/* Appends a character that is not plain, and returns how many bytes it took. */
static int add_special(text_t *text, const char *at) {
    int length = utf8_length(at, strnlen(at, 4));
    if (length > 1)
        text_append(text, at, (size_t)length);
    else if (length == 0)
        text_add(text, "\\ufffd");
    else if (*at == '"' || *at == '\\')
        text_printf(text, "\\%c", *at);
    else
        text_printf(text, "\\u%04x", *at);
    return length ? length : 1;
}

void text_add_quoted(text_t *text, const char *string) {
    text_add_char(text, '"');
    while (*string) {
        size_t plain = 0;
        while (is_plain(string[plain]))
            plain++;
        text_append(text, string, plain);
        string += plain;
        if (*string)
            string += add_special(text, string);
    }
    text_add_char(text, '"');
}

attnd_status_t text_status(const text_t *text) {
    if (text->failed)
        return FAIL(ATTND_OUT_OF_MEMORY, "the host has no memory for text of over %zu bytes",
                    text->length);
    return ATTND_OK;
}

void text_clear(text_t *text) {
    text->length = 0;
    text->failed = false;
    if (text->data)
        text->data[0] = '\0';
}

void text_free(text_t *text) {
    mem_free(text->data);
    *text = (text_t){0};
}

int utf8_length(const char *bytes, size_t available) {
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *at = (const unsigned char *)bytes;
    if (at[0] < 0x80)
        return 1;
    int length = at[0] >= 0xF8 ? 0 : at[0] >= 0xF0 ? 4 : at[0] >= 0xE0 ? 3 : at[0] >= 0xC0 ? 2 : 0;
    if (length == 0 || (size_t)length > available)
        return 0;
    uint32_t code = at[0] & (0x7Fu >> length);
    for (int i = 1; i < length; i++) {
        if ((at[i] & 0xC0) != 0x80)
            return 0;
        code = code << 6 | (at[i] & 0x3F);
    }
    bool surrogate = code >= 0xD800 && code <= 0xDFFF;
    return code < smallest[length] || code > 0x10FFFF || surrogate ? 0 : length;
}

bool parse_count(const char *digits, int64_t *value) {
    int64_t sum = 0;
    for (const char *at = digits; *at; at++)
        if (*at < '0' || *at > '9' || __builtin_mul_overflow(sum, 10, &sum) ||
            __builtin_add_overflow(sum, *at - '0', &sum))
            return false;
    *value = sum;
    return *digits != '\0';
}
