/* Reading and writing the JSON of management requests and replies. Any thread may use these.
 *
 * cJSON parses. The writer is our own, since cJSON prints large numbers inexactly. */
#pragma once

#include "core/arena.h"
#include "core/text.h"

#include <cjson/cJSON.h>

enum { JSON_MAX_BYTES = 8 * MIB, JSON_MAX_DEPTH = 32, JSON_TREE_GROWTH = 40 };

/* The largest whole number that JSON carries exactly. */
#define JSON_MAX_INT ((INT64_C(1) << 53) - 1)

/* ---- Reading ---- */

/* Parses one object, after any byte-order mark. Refuses invalid UTF-8, \u0000, a repeated key,
 * deep nesting and too many values. The tree lives in `arena`, at up to JSON_TREE_GROWTH times the
 * text's size. Walk it with cJSON_ArrayForEach, since indexing takes linear time. */
attnd_status_t json_parse(arena_t *arena, const char *text, size_t bytes, size_t max_values,
                          const cJSON **root);

/* The member of an object; NULL if it is absent or null. */
const cJSON *json_get(const cJSON *object, const char *key);

/* The string, or "" for a value that is missing or of another type. */
const char *json_text(const cJSON *value);

/* Each of these refuses a missing (NULL) value, or one of another type or out of range, with a
 * message that calls it `name`. Numbers and booleans may be spelt as strings, 2.0 is a whole
 * number, and json_as_number takes finite numbers only. */
attnd_status_t json_as_int(const cJSON *value, const char *name, int64_t low, int64_t high,
                           int64_t *result);
attnd_status_t json_as_number(const cJSON *value, const char *name, double *result);
attnd_status_t json_as_bool(const cJSON *value, const char *name, bool *result);
attnd_status_t json_as_string(const cJSON *value, const char *name, const char **result);
attnd_status_t json_as_array(const cJSON *value, const char *name);

/* Decodes a string of base64 into `arena`; line breaks and padding are optional. What is not base64
 * is refused as json_refuse does. */
attnd_status_t json_as_base64(arena_t *arena, const cJSON *value, const char *name,
                              const char *wanted, void **bytes, size_t *count);

/* Also refuses keys other than `keys`, a list that ends with NULL, unless that is NULL itself:
 * `json_as_object(body, "the body", JSON_KEYS("to", "length"))`. */
attnd_status_t json_as_object(const cJSON *value, const char *name, const char *const *keys);
#define JSON_KEYS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* The place of `key` in a list that ends with NULL, or -1. */
int json_find_key(const char *const *keys, const char *key);

/* Continues the thread's message with such a list, or with "none". */
attnd_status_t json_suggest_keys(const char *const *keys);

/* Fails with "<name> is <value, briefly>; use <wanted>". */
attnd_status_t json_refuse(const cJSON *value, const char *name, const char *wanted);

/* ---- Writing ---- */

/* Each appends one value, and a comma before it if one is due. `key` names a member of the open
 * object; it is NULL in an array and for the outermost value. */
void json_begin_object(text_t *text, const char *key);
void json_end_object(text_t *text);
void json_begin_array(text_t *text, const char *key);
void json_end_array(text_t *text);
void json_put_string(text_t *text, const char *key, const char *value);
void json_put_int(text_t *text, const char *key, int64_t value);
void json_put_ints(text_t *text, const char *key, const int64_t *values, size_t count);
void json_put_bool(text_t *text, const char *key, bool value);
void json_put_raw(text_t *text, const char *key, const char *json);

/* Enough digits to read back as the same float. Infinities are 1e999 and -1e999, NaN is null. */
void json_put_float(text_t *text, const char *key, float value);

void json_put_double(text_t *text, const char *key, double value); /* finite */

/* A time that was counted in nanoseconds, as microseconds with three decimals. */
void json_put_microseconds(text_t *text, const char *key, int64_t ns);
