/* A cursor over JSON text, for inference requests and safetensors headers. It builds no tree and
 * allocates nothing. cJSON cannot serve there: it refuses NaN, rounds 64-bit seeds, and its tree of
 * a 100 MB header would take gigabytes.
 *
 * scan_open checks the whole text, so the other functions meet no syntax errors. A function that
 * reads a value moves past it; one that returns false stays on it, for scan_refuse to quote. Copy
 * the cursor to come back to a value later.
 *
 *     if (!scan_enter(&scan, SCAN_OBJECT))
 *         return scan_refuse(&scan, "an object", "parameters");
 *     while (scan_member(&scan, key, sizeof key))
 *         ... read or skip one value ...
 */
#pragma once

#include "json/json.h"

typedef struct {
    const char *at;
} scan_t;

/* By its first character. */
typedef enum { SCAN_OBJECT = '{', SCAN_ARRAY = '[' } scan_kind_t;

/* The text must be one object in UTF-8, perhaps after a byte-order mark. NaN and Infinity, which
 * Python writes, count as numbers. `what` names the text in messages. */
attnd_status_t scan_open(scan_t *scan, const char *what, const char *text, size_t bytes);

/* Steps into an object or an array. */
bool scan_enter(scan_t *scan, scan_kind_t kind);

/* Moves to the container's next value, or steps out of the container and returns false. */
bool scan_next(scan_t *scan);
bool scan_member(scan_t *scan, char *key, size_t capacity);

/* Decoded text is never longer than its JSON. What does not fit is cut short and ends in an
 * ellipsis, and a NUL becomes U+FFFD, so neither can pass for another name. */
bool scan_string(scan_t *scan, char *text, size_t capacity);

/* These also take a value in quotes, as protobuf and JavaScript write large numbers. */
bool scan_number(scan_t *scan, double *value);
bool scan_integer(scan_t *scan, int64_t *value); /* 2.0 and 1e3 are whole numbers */
bool scan_unsigned(scan_t *scan, uint64_t *value);
bool scan_bool(scan_t *scan, bool *value);

bool scan_null(scan_t *scan);

/* An array of at most `capacity` whole numbers, none negative, such as a shape. */
bool scan_sizes(scan_t *scan, int64_t *sizes, int capacity, int *count);

/* Passes over a value, and returns the length of its JSON. */
size_t scan_skip(scan_t *scan);

/* Fails with "<field> is <the value>; use <wanted>". */
attnd_status_t scan_refuse(const scan_t *scan, const char *wanted, const char *field, ...)
    PRINTF_LIKE(3, 4);
