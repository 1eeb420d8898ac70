#include "json/json.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static void begin_value(text_t *text, const char *key) {
    char last = (char)(text->length ? text->data[text->length - 1] : '[');
    if (last != '[' && last != '{')
        text_add_char(text, ',');
    if (key) {
        text_add_quoted(text, key);
        text_add_char(text, ':');
    }
}

void json_begin_object(text_t *text, const char *key) {
    begin_value(text, key);
    text_add_char(text, '{');
}

void json_end_object(text_t *text) {
    text_add_char(text, '}');
}

void json_begin_array(text_t *text, const char *key) {
    begin_value(text, key);
    text_add_char(text, '[');
}

void json_end_array(text_t *text) {
    text_add_char(text, ']');
}

void json_put_string(text_t *text, const char *key, const char *value) {
    begin_value(text, key);
    text_add_quoted(text, value);
}

void json_put_int(text_t *text, const char *key, int64_t value) {
    begin_value(text, key);
    text_add_int(text, value);
}

void json_put_ints(text_t *text, const char *key, const int64_t *values, size_t count) {
    json_begin_array(text, key);
    for (size_t i = 0; i < count; i++)
        json_put_int(text, NULL, values[i]);
    json_end_array(text);
}

void json_put_bool(text_t *text, const char *key, bool value) {
    json_put_raw(text, key, value ? "true" : "false");
}

void json_put_raw(text_t *text, const char *key, const char *json) {
    begin_value(text, key);
    text_add(text, json);
}

void json_put_float(text_t *text, const char *key, float value) {
    if (!isfinite(value)) {
        json_put_raw(text, key, isnan(value) ? "null" : value > 0 ? "1e999" : "-1e999");
        return;
    }
    char digits[32];
    snprintf(digits, sizeof digits, "%.*g", FLT_DIG + 1, value);
    if (strtof(digits, NULL) != value)
        snprintf(digits, sizeof digits, "%.*g", FLT_DECIMAL_DIG, value);
    json_put_raw(text, key, value == 0 && signbit(value) ? "-0.0" : digits);
}

void json_put_double(text_t *text, const char *key, double value) {
    char digits[32];
    snprintf(digits, sizeof digits, "%.*g", DBL_DIG, value);
    if (strtod(digits, NULL) != value)
        snprintf(digits, sizeof digits, "%.*g", DBL_DECIMAL_DIG, value);
    json_put_raw(text, key, digits);
}

void json_put_microseconds(text_t *text, const char *key, int64_t ns) {
    ns = max64(ns, 0);
    json_put_int(text, key, ns / 1000);
    const char decimals[] = {'.', (char)('0' + ns / 100 % 10), (char)('0' + ns / 10 % 10),
                             (char)('0' + ns % 10)};
    text_append(text, decimals, sizeof decimals);
}
