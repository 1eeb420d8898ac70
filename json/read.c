/* Typed values out of a parsed tree. */
#include "json/json.h"

#include <inttypes.h>
#include <math.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>

const cJSON *json_get(const cJSON *object, const char *key) {
    if (!object || !cJSON_IsObject(object))
        return NULL;
    const cJSON *member = object->child;
    while (member && strcmp(member->string, key) != 0)
        member = member->next;
    return cJSON_IsNull(member) ? NULL : member;
}

const char *json_text(const cJSON *value) {
    return value && cJSON_IsString(value) ? value->valuestring : "";
}

attnd_status_t json_refuse(const cJSON *value, const char *name, const char *wanted) {
    if (!value)
        return INVALID("%s is missing; use %s", name, wanted);
    if (cJSON_IsNumber(value))
        return INVALID("%s is %.16g; use %s", name, value->valuedouble, wanted);
    if (cJSON_IsString(value))
        return INVALID("%s is \"%.80s\"; use %s", name, value->valuestring, wanted);
    const char *found = cJSON_IsObject(value)  ? "an object"
                        : cJSON_IsArray(value) ? "an array"
                        : cJSON_IsTrue(value)  ? "true"
                        : cJSON_IsFalse(value) ? "false"
                                               : "null";
    return INVALID("%s is %s; use %s", name, found, wanted);
}

/* NaN unless `value` is a number or a string that spells one in decimal. */
static double number_of(const cJSON *value) {
    if (value && cJSON_IsNumber(value))
        return value->valuedouble;
    const char *digits = json_text(value);
    char *end;
    double number = strtod(digits, &end);
    return end > digits && !*end && !digits[strspn(digits, "0123456789+-.eE")] ? number : NAN;
}

attnd_status_t json_as_int(const cJSON *value, const char *name, int64_t low, int64_t high,
                           int64_t *result) {
    low = max64(low, -JSON_MAX_INT);
    high = min64(high, JSON_MAX_INT);
    double number = number_of(value);
    if (number >= (double)low && number <= (double)high && (double)(int64_t)number == number) {
        *result = (int64_t)number;
        return ATTND_OK;
    }
    char wanted[80];
    snprintf(wanted, sizeof wanted, "a whole number from %" PRId64 " to %" PRId64, low, high);
    json_refuse(value, name, wanted);
    return ATTND_INVALID_ARGUMENT;
}

attnd_status_t json_as_number(const cJSON *value, const char *name, double *result) {
    *result = number_of(value);
    return isfinite(*result) ? ATTND_OK : json_refuse(value, name, "a finite number");
}

attnd_status_t json_as_bool(const cJSON *value, const char *name, bool *result) {
    const char *word = json_text(value);
    *result = cJSON_IsTrue(value) || strcmp(word, "true") == 0;
    if (*result || cJSON_IsFalse(value) || strcmp(word, "false") == 0)
        return ATTND_OK;
    return json_refuse(value, name, "true or false");
}

attnd_status_t json_as_string(const cJSON *value, const char *name, const char **result) {
    *result = json_text(value);
    return cJSON_IsString(value) ? ATTND_OK : json_refuse(value, name, "a string");
}

/* OpenSSL decodes ten times as fast as libsodium, but takes only whole groups of four digits. */
attnd_status_t json_as_base64(arena_t *arena, const cJSON *value, const char *name,
                              const char *wanted, void **bytes, size_t *count) {
    static const char ignored[] = " \t\r\n";
    const char *text = json_text(value);
    size_t room = strlen(text) + 4, length = 0;
    unsigned char *digits = arena_alloc(arena, room);
    if (!digits || !(*bytes = arena_alloc(arena, room)))
        return ATTND_OUT_OF_MEMORY;
    for (size_t run; (run = strcspn(text += strspn(text, ignored), ignored)); text += run) {
        memcpy(digits + length, text, run);
        length += run;
    }
    while (length && digits[length - 1] == '=')
        length--;
    memset(digits + length, '=', 3);
    *count = length * 3 / 4;
    int groups = (int)(length + 3) / 4;
    if (!cJSON_IsString(value) || length % 4 == 1 || memchr(digits, '=', length) ||
        EVP_DecodeBlock(*bytes, digits, 4 * groups) < (int)*count)
        return json_refuse(value, name, wanted);
    return ATTND_OK;
}

attnd_status_t json_as_array(const cJSON *value, const char *name) {
    return cJSON_IsArray(value) ? ATTND_OK : json_refuse(value, name, "an array");
}

int json_find_key(const char *const *keys, const char *key) {
    for (int i = 0; keys[i]; i++)
        if (*keys[i] == *key && strcmp(keys[i], key) == 0)
            return i;
    return -1;
}

attnd_status_t json_suggest_keys(const char *const *keys) {
    for (size_t i = 0; keys[i]; i++)
        set_last_error("%s%s %s", attnd_last_error(), i ? "," : "", keys[i]);
    return INVALID("%s%s", attnd_last_error(), keys[0] ? "" : " none");
}

attnd_status_t json_as_object(const cJSON *value, const char *name, const char *const *keys) {
    if (!value || !cJSON_IsObject(value))
        return json_refuse(value, name, "an object");
    for (const cJSON *member = value->child; member && keys; member = member->next) {
        if (json_find_key(keys, member->string) < 0) {
            set_last_error("%s has the unknown field \"%.80s\"; it takes", name, member->string);
            return json_suggest_keys(keys);
        }
    }
    return ATTND_OK;
}
