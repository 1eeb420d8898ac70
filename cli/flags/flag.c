#include "cli/flags/flag.h"

#include "core/text.h"

#include <math.h>
#include <stdlib.h>
#include <strings.h>

/* The place of `word` among "a|b|c", or -1. */
static int find_choice(const char *choices, const char *word) {
    for (int index = 0;; index++) {
        size_t length = strcspn(choices, "|");
        if (length == strlen(word) && strncasecmp(choices, word, length) == 0)
            return index;
        if (!choices[length])
            return -1;
        choices += length + 1;
    }
}

static bool parse_number(const flag_t *flag, const char *text, void *field) {
    char *end;
    double number = flag->kind == FLAG_INT ? (double)strtoll(text, &end, 10) : strtod(text, &end);
    if (*end || !(number >= flag->least && number <= flag->most))
        return false;
    if (flag->kind == FLAG_INT)
        *(int *)field = (int)number;
    else
        *(double *)field = number;
    return true;
}

static bool parse_dtype(const flag_t *flag, const char *text, attnd_dtype_t *dtype) {
    *dtype = dtype_parse(strcasecmp(text, "FP8") == 0 ? "FP8_E4M3" : text);
    return dtype_in(*dtype, flag->dtypes);
}

/* Reads a plain decimal number, such as 1.5, and returns the place of its unit in `units`, or -1.
 */
static int parse_quantity(const char *text, const char *units, double *number) {
    char *end;
    *number = strtod(text, &end);
    bool is_plain = end == text + strspn(text, "0123456789.");
    return is_plain ? find_choice(units, end + strspn(end, " ")) : -1;
}

static bool parse_size(const char *text, size_t *bytes) {
    double number;
    int unit = parse_quantity(text, "|B|byte|bytes|K|KB|Ki|KiB|M|MB|Mi|MiB|G|GB|Gi|GiB|T|TB|Ti|TiB",
                              &number);
    number = ldexp(number, unit / 4 * 10);
    if (unit < 0 || !(number >= 1 && number <= 0x1p60))
        return false;
    *bytes = (size_t)number;
    return true;
}

static bool parse_duration(const char *text, int64_t *duration_ms) {
    static const double unit_ms[] = {1e3, 1, 1e3, 1e3, 60e3, 60e3, 3600e3, 86400e3};
    double number;
    int unit = parse_quantity(text, "|ms|s|sec|m|min|h|d", &number);
    if (unit < 0 || !(number * unit_ms[unit] >= 1 && number * unit_ms[unit] <= 1e12))
        return false;
    *duration_ms = llround(number * unit_ms[unit]);
    return true;
}

static bool parse(const flag_t *flag, const char *text, void *field) {
    switch (flag->kind) {
    case FLAG_INT:
    case FLAG_REAL:
        return parse_number(flag, text, field);
    case FLAG_DTYPE:
        return parse_dtype(flag, text, field);
    case FLAG_CHOICE:
        return (*(int *)field = find_choice(flag->argument, text)) >= 0;
    case FLAG_SWITCH:
        return (*(int *)field = find_choice("no|yes|false|true|0|1|off|on", text) % 2) >= 0;
    case FLAG_SIZE:
        return parse_size(text, field);
    case FLAG_DURATION:
        return parse_duration(text, field);
    case FLAG_TEXT:
        *(const char **)field = text;
        return true;
    case FLAG_WORDS:
        ((words_t *)field)->items[((words_t *)field)->count++] = text;
        return true;
    }
    return false;
}

/* What the flag accepts: "1 to 128", or "FP16 or BF16". */
static const char *describe(const flag_t *flag, char storage[FLAG_TEXT_BYTES]) {
    text_t text = text_within(storage, FLAG_TEXT_BYTES);
    switch (flag->kind) {
    case FLAG_INT:
    case FLAG_REAL:
        text_printf(&text, "%.10g to %.10g", flag->least, flag->most);
        return storage;
    case FLAG_DTYPE:
        for (attnd_dtype_t dtype = 0; (int)dtype < DTYPE_END; dtype++)
            if (dtype_in(dtype, flag->dtypes))
                text_printf(&text, "%s%s", text.length ? " or " : "", attnd_dtype_name(dtype));
        return storage;
    case FLAG_SWITCH:
        return "yes or no";
    case FLAG_SIZE:
        return "a size above 0, such as 4096, 64K, 512MiB or 1.5G";
    case FLAG_DURATION:
        return "a time of 1ms or more, such as 30, 30s, 500ms, 5m or 1h";
    default:
        return flag->argument;
    }
}

attnd_status_t flag_set(const flag_t *flag, const char *source, const char *text, void *fields) {
    char accepted[FLAG_TEXT_BYTES];
    void *field = (char *)fields + flag->offset;
    if (!*text)
        return INVALID("%s is empty; it needs a value: %s", source, describe(flag, accepted));
    if (flag->kind == FLAG_WORDS && ((words_t *)field)->count == MAX_REPEATS)
        return INVALID("%s is given more than %d times", source, MAX_REPEATS);
    if (!parse(flag, text, field))
        return INVALID("%s is \"%s\"; use %s%s", source, text, describe(flag, accepted),
                       flag->kind == FLAG_INT ? ", a whole number" : "");
    return ATTND_OK;
}

void flag_format(const flag_t *flag, const void *fields, char text[FLAG_TEXT_BYTES]) {
    const void *field = (const char *)fields + flag->offset;
    double value = flag->kind == FLAG_REAL ? *(const double *)field : *(const int *)field;
    if (flag->kind == FLAG_INT || flag->kind == FLAG_REAL) {
        snprintf(text, FLAG_TEXT_BYTES, "%.10g", value);
    } else if (flag->kind == FLAG_DTYPE) {
        snprintf(text, FLAG_TEXT_BYTES, "%s", attnd_dtype_name((attnd_dtype_t)value));
    } else {
        const char *word = flag->kind == FLAG_SWITCH ? "no|yes" : flag->argument;
        for (int i = 0; i < (int)value; i++)
            word += strcspn(word, "|") + 1;
        snprintf(text, FLAG_TEXT_BYTES, "%.*s", (int)strcspn(word, "|"), word);
    }
}

void flag_spell(const flag_t *flag, char name[FLAG_TEXT_BYTES]) {
    snprintf(name, FLAG_TEXT_BYTES, "--%s", flag->name);
    for (char *c = strchr(name, '_'); c; c = strchr(c, '_'))
        *c = '-';
}

void flag_print_help(const flag_t *flag) {
    static const char *const placeholders[FLAG_WORDS + 1] = {
        [FLAG_SWITCH] = "", [FLAG_SIZE] = "SIZE", [FLAG_DURATION] = "TIME"};
    char name[FLAG_TEXT_BYTES], accepted[FLAG_TEXT_BYTES];
    flag_spell(flag, name);
    const char *value =
        placeholders[flag->kind] ? placeholders[flag->kind] : describe(flag, accepted);
    printf("  %s%s%s\n      %s", name, *value ? " " : "", value, flag->help);
    printf(flag->preset ? " Default: %s.\n" : "\n", flag->preset);
}
