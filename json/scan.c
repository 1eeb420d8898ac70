#include "json/scan.h"

#include "core/text.h"

#include <ctype.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool is_space(char c) {
    return c == ' ' || c == '\n' || c == '\r' || c == '\t';
}

static bool is_digit(char c) {
    return c >= '0' && c <= '9';
}

static bool is_continuation(char c) {
    return (c & 0xC0) == 0x80;
}

/* The four hexadecimal digits of a \u escape, or -1. */
static int32_t hex4(const char *at) {
    int32_t value = 0;
    for (int i = 0; i < 4; i++) {
        if (!isxdigit((unsigned char)at[i]))
            return -1;
        value = value << 4 | (is_digit(at[i]) ? at[i] - '0' : (at[i] | 0x20) - 'a' + 10);
    }
    return value;
}

/* ---- Checking. Each function returns where its token ends, or NULL with the fault noted. ---- */

typedef struct {
    const char *end;
    const char *fault_at, *fault;
} checker_t;

static const char *fault(checker_t *checker, const char *at, const char *why) {
    checker->fault_at = at;
    checker->fault = at == checker->end ? "it ends too early" : why;
    return NULL;
}

static inline bool sees(const checker_t *checker, const char *at, char c) {
    return at < checker->end && *at == c;
}

static inline const char *check_spaces(const checker_t *checker, const char *at) {
    while (at < checker->end && is_space(*at))
        at++;
    return at;
}

static const char *check_escape(checker_t *checker, const char *at) {
    ptrdiff_t left = checker->end - at;
    if (left >= 2 && at[1] && strchr("\"\\/bfnrt", at[1]))
        return at + 2;
    int32_t code = left >= 6 && at[1] == 'u' ? hex4(at + 2) : -1;
    if (code < 0)
        return fault(checker, at, "a string has an unknown escape");
    if (code >> 11 != 0xD800 >> 11)
        return at + 6;
    if (code < 0xDC00 && left >= 12 && at[6] == '\\' && at[7] == 'u' &&
        (hex4(at + 8) & ~0x3FF) == 0xDC00)
        return at + 12;
    return fault(checker, at, "a string has half of a surrogate pair");
}

static const char *check_character(checker_t *checker, const char *at) {
    int length = utf8_length(at, (size_t)(checker->end - at));
    return length ? at + length : fault(checker, at, "a string is not UTF-8");
}

static const char *check_string(checker_t *checker, const char *at) {
    for (at++; at && at < checker->end;) {
        uint8_t c = (uint8_t)*at;
        if (c == '"')
            return at + 1;
        if (c < 0x20)
            return fault(checker, at, "a string has a control character");
        at = c == '\\'  ? check_escape(checker, at)
             : c < 0x80 ? at + 1
                        : check_character(checker, at);
    }
    return at ? fault(checker, at, NULL) : NULL;
}

static const char *check_digits(checker_t *checker, const char *at) {
    const char *first = at;
    while (at < checker->end && is_digit(*at))
        at++;
    return at > first ? at : fault(checker, at, "expected a digit");
}

static const char *check_word(checker_t *checker, const char *at) {
    static const char *const words[] = {"true", "false", "null", "NaN", "Infinity", "-Infinity"};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        size_t length = strlen(words[i]);
        if ((size_t)(checker->end - at) >= length && memcmp(at, words[i], length) == 0)
            return at + length;
    }
    return fault(checker, at, "expected a value");
}

static const char *check_scalar(checker_t *checker, const char *at) {
    const char *digits = at + sees(checker, at, '-');
    if (digits == checker->end || !is_digit(*digits))
        return check_word(checker, at);
    at = *digits == '0' ? digits + 1 : check_digits(checker, digits);
    if (sees(checker, at, '.'))
        at = check_digits(checker, at + 1);
    if (at && (sees(checker, at, 'e') || sees(checker, at, 'E'))) {
        bool has_sign = sees(checker, at + 1, '+') || sees(checker, at + 1, '-');
        at = check_digits(checker, at + 1 + has_sign);
    }
    return at;
}

static const char *check_key(checker_t *checker, const char *at) {
    if (!sees(checker, at, '"'))
        return fault(checker, at, "expected a key in double quotes");
    if (!(at = check_string(checker, at)))
        return NULL;
    at = check_spaces(checker, at);
    return sees(checker, at, ':') ? check_spaces(checker, at + 1)
                                  : fault(checker, at, "expected ':'");
}

/* NOLINTNEXTLINE(misc-no-recursion): bounded by JSON_MAX_DEPTH */
static const char *check_value(checker_t *checker, const char *at, int depth) {
    if (sees(checker, at, '"'))
        return check_string(checker, at);
    bool object = sees(checker, at, '{');
    if (!object && !sees(checker, at, '['))
        return check_scalar(checker, at);
    if (depth == JSON_MAX_DEPTH)
        return fault(checker, at, "it nests deeper than 32");
    char closer = object ? '}' : ']';
    at = check_spaces(checker, at + 1);
    if (sees(checker, at, closer))
        return at + 1;
    for (;;) {
        if (object && !(at = check_key(checker, at)))
            return NULL;
        if (!(at = check_value(checker, at, depth + 1)))
            return NULL;
        at = check_spaces(checker, at);
        if (sees(checker, at, closer))
            return at + 1;
        if (!sees(checker, at, ','))
            return fault(checker, at, object ? "expected ',' or '}'" : "expected ',' or ']'");
        at = check_spaces(checker, at + 1);
    }
}

attnd_status_t scan_open(scan_t *scan, const char *what, const char *text, size_t bytes) {
    if (bytes == 0)
        return INVALID("%s is empty; use a JSON object", what);
    checker_t checker = {.end = text + bytes};
    bool has_mark = bytes >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0;
    scan->at = check_spaces(&checker, has_mark ? text + 3 : text);
    const char *after = sees(&checker, scan->at, '{')
                            ? check_value(&checker, scan->at, 0)
                            : fault(&checker, scan->at, "expected '{' (in UTF-8, not UTF-16)");
    if (after) {
        after = check_spaces(&checker, after);
        if (after == checker.end)
            return ATTND_OK;
        fault(&checker, after, "more follows the closing '}'");
    }
    size_t line = 1;
    for (const char *at = text; at < checker.fault_at; at++)
        line += *at == '\n';
    return INVALID("%s is not a valid JSON object: %s at byte %td, on line %zu", what,
                   checker.fault, checker.fault_at - text, line);
}

/* ---- Reading. The closing brace of the text bounds every loop. ---- */

static inline const char *skip_spaces(const char *at) {
    while (is_space(*at))
        at++;
    return at;
}

bool scan_enter(scan_t *scan, scan_kind_t kind) {
    bool matches = *scan->at == (char)kind;
    scan->at += matches;
    return matches;
}

bool scan_next(scan_t *scan) {
    const char *at = skip_spaces(scan->at);
    bool closed = *at == '}' || *at == ']';
    scan->at = closed ? at + 1 : skip_spaces(at + (*at == ','));
    return !closed;
}

bool scan_member(scan_t *scan, char *key, size_t capacity) {
    if (!scan_next(scan))
        return false;
    scan_string(scan, key, capacity);
    scan->at = skip_spaces(skip_spaces(scan->at) + 1);
    return true;
}

/* Decodes the escape at `*at` into `out`, and returns its length in UTF-8. */
static size_t unescape(const char **at, char out[4]) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    char letter = (*at)[1];
    int32_t code = letter == 'u' ? hex4(*at + 2) : meanings[strchr(letters, letter) - letters];
    *at += letter == 'u' ? 6 : 2;
    if (code >> 10 == 0xD800 >> 10) {
        code = 0x10000 + ((code & 0x3FF) << 10) + (hex4(*at + 2) & 0x3FF);
        *at += 6;
    }
    code = code ? code : 0xFFFD;
    size_t length = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    for (size_t i = length - 1; i > 0; i--, code >>= 6)
        out[i] = (char)(0x80 | (code & 0x3F));
    out[0] = (char)(length == 1 ? code : 0xF00 >> length | code);
    return length;
}

/* Ends a full buffer with an ellipsis, between two characters. */
static void cut_short(char *text, size_t capacity) {
    static const char ellipsis[] = "\xE2\x80\xA6";
    size_t length = capacity - sizeof ellipsis;
    while (length > 0 && is_continuation(text[length]))
        length--;
    memcpy(text + length, ellipsis, sizeof ellipsis);
}

bool scan_string(scan_t *scan, char *text, size_t capacity) {
    if (*scan->at != '"')
        return false;
    const char *at = scan->at + 1;
    size_t length = 0;
    for (; *at != '"' && *at != '\\' && length < capacity; at++)
        text[length++] = *at;
    while (*at != '"') {
        char decoded[4] = {*at};
        size_t count = *at == '\\' ? unescape(&at, decoded) : (at++, 1);
        for (size_t i = 0; i < count && length < capacity; i++)
            text[length++] = decoded[i];
    }
    if (length == capacity)
        cut_short(text, capacity);
    else
        text[length] = '\0';
    scan->at = at + 1;
    return true;
}

static const char *skip_string(const char *at) {
    for (at++; *at != '"'; at++)
        at += *at == '\\';
    return at + 1;
}

/* Finds the text of the number or word at hand, which may stand in quotes. NULL if there is none.
 */
static const char *find_scalar(const scan_t *scan) {
    if (*scan->at != '"')
        return scan->at;
    checker_t checker = {.end = skip_string(scan->at) - 1};
    return check_scalar(&checker, scan->at + 1) == checker.end ? scan->at + 1 : NULL;
}

static bool move_past(scan_t *scan, const char *scalar_end) {
    scan->at = scalar_end + (*scan->at == '"');
    return true;
}

bool scan_number(scan_t *scan, double *value) {
    const char *at = find_scalar(scan);
    char *end;
    if (!at)
        return false;
    double number = strtod(at, &end);
    *value = end > at ? number : *value;
    return end > at && move_past(scan, end);
}

/* A long double holds every 64-bit integer exactly. */
static bool scan_whole(scan_t *scan, long double low, long double high, long double *value) {
    const char *at = find_scalar(scan);
    char *end;
    if (!at)
        return false;
    *value = strtold(at, &end);
    return end > at && *value == truncl(*value) && *value >= low && *value <= high &&
           move_past(scan, end);
}

/* A request has dozens of small numbers, and the loop's time for it is the daemon's limit. */
bool scan_integer(scan_t *scan, int64_t *value) {
    const char *at = scan->at;
    for (*value = 0; is_digit(*at) && at - scan->at < 18; at++)
        *value = *value * 10 + (*at - '0');
    if (*at == ',' || *at == ']' || *at == '}')
        return move_past(scan, at);

    long double whole;
    bool fits = scan_whole(scan, INT64_MIN, INT64_MAX, &whole);
    *value = fits ? (int64_t)whole : 0;
    return fits;
}

bool scan_unsigned(scan_t *scan, uint64_t *value) {
    long double whole;
    bool fits = scan_whole(scan, 0, UINT64_MAX, &whole);
    *value = fits ? (uint64_t)whole : 0;
    return fits;
}

bool scan_bool(scan_t *scan, bool *value) {
    static const char *const words[] = {"false", "true", "False", "True",
                                        NULL}; /* as Python prints */
    char word[8] = "";
    scan_t after = *scan;
    if (!scan_string(&after, word, sizeof word))
        memcpy(word, scan->at, (size_t)min64((int64_t)scan_skip(&after), sizeof word - 1));
    int found = json_find_key(words, word);
    *value = found % 2 == 1;
    *scan = found < 0 ? *scan : after;
    return found >= 0;
}

bool scan_null(scan_t *scan) {
    if (*scan->at != 'n')
        return false;
    scan->at += strlen("null");
    return true;
}

bool scan_sizes(scan_t *scan, int64_t *sizes, int capacity, int *count) {
    scan_t inside = *scan;
    if (!scan_enter(&inside, SCAN_ARRAY))
        return false;
    for (*count = 0; scan_next(&inside); ++*count)
        if (*count == capacity || !scan_integer(&inside, &sizes[*count]) || sizes[*count] < 0)
            return false;
    *scan = inside;
    return true;
}

size_t scan_skip(scan_t *scan) {
    const char *start = scan->at, *at = start;
    if (*at == '"' || *at == '{' || *at == '[') {
        int depth = 0;
        do {
            depth += (*at == '{' || *at == '[') - (*at == '}' || *at == ']');
            at = *at == '"' ? skip_string(at) : at + 1;
        } while (depth > 0);
    } else {
        while (*at && !is_space(*at) && *at != ',' && *at != '}' && *at != ']')
            at++;
    }
    scan->at = at;
    return (size_t)(at - start);
}

/* The value's JSON on one line, and cut short if need be. */
static void excerpt(const scan_t *scan, char *text, size_t capacity) {
    scan_t after = *scan;
    scan_skip(&after);
    size_t length = 0;
    for (const char *at = scan->at; at < after.at && length < capacity; at++) {
        if (*at == '\n' || *at == '\r')
            at = skip_spaces(at);
        text[length++] = *at;
    }
    if (length == capacity)
        cut_short(text, capacity);
    else
        text[length] = '\0';
}

attnd_status_t scan_refuse(const scan_t *scan, const char *wanted, const char *field, ...) {
    char name[ERROR_MESSAGE_BYTES / 2], value[64];
    va_list args;
    va_start(args, field);
    if (vsnprintf(name, sizeof name, field, args) >= (int)sizeof name)
        cut_short(name, sizeof name);
    va_end(args);
    excerpt(scan, value, sizeof value);
    return INVALID("%s is %s; use %s", name, value, wanted);
}
