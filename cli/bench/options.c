#include "cli/bench/options.h"

#include "core/alloc.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { DEFAULT_REPEATS = 15, MAX_CASES = 100000 };

/* ---- Values. Every kind of field travels as a double. ---- */

static double flag_get(const flag_t *flag, const void *shape) {
    const void *field = (const char *)shape + flag->offset;
    return flag->kind == FLAG_REAL ? *(const double *)field : *(const int *)field;
}

static void flag_set(const flag_t *flag, void *shape, double value) {
    void *field = (char *)shape + flag->offset;
    if (flag->kind == FLAG_REAL)
        *(double *)field = value;
    else
        *(int *)field = (int)value;
}

/* Copies the item at the head of `*list` and steps past it; `*list` is NULL after the last. */
static void take_item(const char **list, const char *separator, char item[FLAG_TEXT_BYTES]) {
    size_t length = strcspn(*list, separator);
    snprintf(item, FLAG_TEXT_BYTES, "%.*s", (int)length, *list);
    *list = (*list)[length] ? *list + length + 1 : NULL;
}

/* The word for `value` of a FLAG_DTYPE or FLAG_CHOICE. False if the flag has no such value. */
static bool flag_word(const flag_t *flag, int value, char word[FLAG_TEXT_BYTES]) {
    if (flag->kind == FLAG_DTYPE) {
        snprintf(word, FLAG_TEXT_BYTES, "%s", attnd_dtype_name((attnd_dtype_t)value));
        return dtype_in((attnd_dtype_t)value, flag->dtypes);
    }
    const char *list = flag->choices;
    int taken = 0;
    for (; list && taken <= value; taken++)
        take_item(&list, "|", word);
    return taken == value + 1;
}

static bool is_number(const flag_t *flag) {
    return flag->kind == FLAG_INT || flag->kind == FLAG_REAL;
}

void flag_format(const flag_t *flag, const void *shape, char text[FLAG_TEXT_BYTES]) {
    if (is_number(flag))
        snprintf(text, FLAG_TEXT_BYTES, "%.10g", flag_get(flag, shape));
    else
        flag_word(flag, (int)flag_get(flag, shape), text);
}

static void flag_name(const flag_t *flag, char name[FLAG_TEXT_BYTES]) {
    snprintf(name, FLAG_TEXT_BYTES, "--%s", flag->field);
    for (char *c = strchr(name, '_'); c; c = strchr(c, '_'))
        *c = '-';
}

/* "1 to 128", or "FP16, BF16" */
static void flag_domain(const flag_t *flag, char text[FLAG_TEXT_BYTES]) {
    if (is_number(flag)) {
        snprintf(text, FLAG_TEXT_BYTES, "%.10g to %.10g", flag->least, flag->most);
        return;
    }
    char word[FLAG_TEXT_BYTES];
    for (int value = 0, at = 0; value < DTYPE_END && at < FLAG_TEXT_BYTES; value++)
        if (flag_word(flag, value, word))
            at +=
                snprintf(text + at, (size_t)(FLAG_TEXT_BYTES - at), "%s%s", at ? " or " : "", word);
}

static bool parse_item(const flag_t *flag, const char *item, double *value) {
    if (is_number(flag)) {
        char *end;
        *value = flag->kind == FLAG_INT ? (double)strtoll(item, &end, 10) : strtod(item, &end);
        return end != item && !*end && *value >= flag->least && *value <= flag->most;
    }
    char word[FLAG_TEXT_BYTES];
    if (flag->kind == FLAG_DTYPE && strcasecmp(item, "FP8") == 0)
        item = "FP8_E4M3";
    for (int i = 0; i < DTYPE_END; i++) {
        *value = i;
        if (flag_word(flag, i, word) && strcasecmp(word, item) == 0)
            return true;
    }
    return false;
}

static attnd_status_t take_value(const flag_t *flag, const char **list, double *value) {
    char item[FLAG_TEXT_BYTES], name[FLAG_TEXT_BYTES], domain[FLAG_TEXT_BYTES];
    take_item(list, ",", item);
    if (parse_item(flag, item, value))
        return ATTND_OK;
    flag_name(flag, name);
    flag_domain(flag, domain);
    return INVALID("%s is \"%s\"; use %s", name, item, domain);
}

/* ---- Parsing ---- */

attnd_status_t suite_find(const char *name, const suite_t **suite) {
    char known[256] = "";
    for (size_t i = 0, at = 0; bench_suites[i] && at < sizeof known; i++) {
        *suite = bench_suites[i];
        if (strcmp(name, (*suite)->name) == 0)
            return ATTND_OK;
        at +=
            (size_t)snprintf(known + at, sizeof known - at, "%s%s", i ? ", " : "", (*suite)->name);
    }
    return INVALID("\"%s\" is no suite; use one of %s", name, known);
}

static bool is_named(const char *argument, const char *name) {
    size_t length = strcspn(argument, "=");
    return strlen(name) == length && strncmp(argument, name, length) == 0;
}

static bool *find_switch(options_t *options, const char *argument) {
    if (strcmp(argument, "--all") == 0)
        return &options->all;
    if (strcmp(argument, "--cold-only") == 0)
        return &options->cold_only;
    if (strcmp(argument, "--json") == 0)
        return &options->json;
    return strcmp(argument, "--help") == 0 || strcmp(argument, "-h") == 0 ? &options->help : NULL;
}

static attnd_status_t parse_repeats(options_t *options, const char *value) {
    static const flag_t flag = INT_FLAG(options_t, repeats, 1, 10000, "");
    double repeats;
    if (!parse_item(&flag, value, &repeats))
        return INVALID("--repeats is \"%s\"; use 1 to %.0f", value, flag.most);
    options->repeats = (int)repeats;
    return ATTND_OK;
}

/* `value` is NULL where the command line gives none, which for a yes-or-no flag means yes. */
static attnd_status_t parse_flag(options_t *options, const char *argument, const char *value) {
    for (size_t f = 0; f < options->suite->num_flags; f++) {
        const flag_t *flag = &options->suite->flags[f];
        char name[FLAG_TEXT_BYTES];
        flag_name(flag, name);
        if (!is_named(argument, name))
            continue;
        bool is_switch = flag->choices && strcmp(flag->choices, "no|yes") == 0;
        options->values[f] = value ? value : is_switch ? "yes" : "";
        double ignored;
        for (const char *list = options->values[f]; list;)
            TRY(take_value(flag, &list, &ignored));
        return ATTND_OK;
    }
    value = value ? value : "";
    if (is_named(argument, "--repeats"))
        return parse_repeats(options, value);
    if (is_named(argument, "--device"))
        options->device = value;
    else if (is_named(argument, "--kernels"))
        options->kernels = value;
    else
        return INVALID("%s is no flag of the %s suite; see --help", argument, options->suite->name);
    return ATTND_OK;
}

attnd_status_t options_parse(options_t *options, const suite_t *suite, int argc, char **argv) {
    assert(suite->num_flags <= MAX_SUITE_FLAGS);
    *options = (options_t){
        .suite = suite, .device = "auto", .kernels = "auto", .repeats = DEFAULT_REPEATS};
    for (int i = 0; i < argc; i++) {
        const char *argument = argv[i], *value = strchr(argument, '=');
        bool *on = find_switch(options, argument);
        if (on) {
            *on = true;
            continue;
        }
        if (value)
            value++;
        else if (i + 1 < argc && strncmp(argv[i + 1], "--", 2) != 0)
            value = argv[++i];
        TRY(parse_flag(options, argument, value));
    }
    return ATTND_OK;
}

void suite_print_flags(const suite_t *suite, FILE *out) {
    for (size_t f = 0; f < suite->num_flags; f++) {
        char name[FLAG_TEXT_BYTES], domain[FLAG_TEXT_BYTES];
        flag_name(&suite->flags[f], name);
        flag_domain(&suite->flags[f], domain);
        fprintf(out, "  %-20s %s: %s\n", name, suite->flags[f].help, domain);
    }
}

/* ---- Selecting cases ---- */

void shapes_add(shapes_t *shapes, const void *shape) {
    if (shapes->status == ATTND_OK && shapes->count == MAX_CASES)
        shapes->status = INVALID("the flags select more than %d cases", MAX_CASES);
    if (shapes->status == ATTND_OK)
        shapes->status = mem_reserve((void *)&shapes->data, &shapes->capacity, shapes->count + 1,
                                     shapes->shape_bytes);
    if (shapes->status == ATTND_OK)
        memcpy(shapes_at(shapes, shapes->count++), shape, shapes->shape_bytes);
}

void shapes_free(shapes_t *shapes) {
    mem_free(shapes->data);
    *shapes = (shapes_t){0};
}

/* Replaces each shape by one for each value in `values`; `filter` keeps those that had it. */
static attnd_status_t apply_flag(const flag_t *flag, const char *values, bool filter,
                                 shapes_t *shapes) {
    shapes_t result = {.shape_bytes = shapes->shape_bytes};
    for (size_t i = 0; i < shapes->count; i++) {
        void *shape = shapes_at(shapes, i);
        double value;
        for (const char *list = values; list && take_value(flag, &list, &value) == ATTND_OK;) {
            if (filter && flag_get(flag, shape) != value)
                continue;
            flag_set(flag, shape, value);
            shapes_add(&result, shape);
        }
    }
    shapes_free(shapes);
    *shapes = result;
    return shapes->status;
}

attnd_status_t options_select(const options_t *options, bool on_gpu, shapes_t *shapes) {
    const suite_t *suite = options->suite;
    *shapes = (shapes_t){.shape_bytes = suite->shape_bytes};
    suite->list(shapes, on_gpu);
    TRY(shapes->status);
    bool first = true;
    for (size_t f = 0; f < suite->num_flags; f++) {
        if (!options->values[f])
            continue;
        if (first && !options->all)
            shapes->count = 1;
        first = false;
        TRY(apply_flag(&suite->flags[f], options->values[f], options->all, shapes));
    }
    if (shapes->count == 0)
        return INVALID("no standard case has those values; leave out --all to run them");
    return ATTND_OK;
}
