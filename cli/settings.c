#include "cli/settings.h"

#include "core/text.h"
#include "scheduler/scheduler.h"

#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <strings.h>

typedef struct flag flag_t;

/* `source` is the flag or variable, as the user wrote it. */
typedef attnd_status_t (*setter_t)(const flag_t *flag, const char *source, const char *value,
                                   void *field);

struct flag {
    const char *name;
    const char *argument; /* NULL for a switch; for a choice, its words with '|' between them */
    setter_t set;
    size_t offset;
    const char *preset; /* the default, as a user would write it */
    const char *help;
    int64_t low, high; /* a count's range */
};

/* ---- Kinds of value ---- */

static attnd_status_t set_text(const flag_t *flag, const char *source, const char *value,
                               void *field) {
    if (!*value)
        return INVALID("%s is empty; give %s", source, flag->argument);
    *(const char **)field = value;
    return ATTND_OK;
}

static attnd_status_t add_word(const flag_t *flag, const char *source, const char *value,
                               void *field) {
    words_t *words = field;
    if (words->count == MAX_REPEATS)
        return INVALID("%s is given more than %d times", source, MAX_REPEATS);
    return set_text(flag, source, value, &words->items[words->count++]);
}

/* The place of `value` among "a|b|c", or -1. */
static int find_choice(const char *choices, const char *value) {
    for (int index = 0;; index++) {
        size_t length = strcspn(choices, "|");
        if (length == strlen(value) && strncasecmp(choices, value, length) == 0)
            return index;
        if (!choices[length])
            return -1;
        choices += length + 1;
    }
}

static attnd_status_t set_choice(const flag_t *flag, const char *source, const char *value,
                                 void *field) {
    int index = find_choice(flag->argument, value);
    if (index < 0)
        return INVALID("%s is \"%s\"; use one of %s", source, value, flag->argument);
    *(int *)field = index;
    return ATTND_OK;
}

static attnd_status_t set_switch(const flag_t *flag, const char *source, const char *value,
                                 void *field) {
    (void)flag;
    int index = find_choice("false|true|0|1|no|yes|off|on", value);
    if (index < 0)
        return INVALID("%s is \"%s\"; use true or false", source, value);
    *(bool *)field = index % 2;
    return ATTND_OK;
}

static attnd_status_t set_count(const flag_t *flag, const char *source, const char *value,
                                void *field) {
    int64_t *count = field;
    if (!parse_count(value, count) || *count < flag->low || *count > flag->high)
        return INVALID("%s is \"%s\"; use a whole number from %" PRId64 " to %" PRId64, source,
                       value, flag->low, flag->high);
    return ATTND_OK;
}

/* Reads a plain decimal number, such as 1.5, and returns what follows it. */
static const char *split_unit(const char *value, double *number) {
    char *end;
    *number = strtod(value, &end);
    if (end == value || end != value + strspn(value, "0123456789."))
        *number = NAN;
    return end;
}

static attnd_status_t set_size(const flag_t *flag, const char *source, const char *value,
                               void *field) {
    (void)flag;
    if (!parse_size(value, field))
        return INVALID("%s is \"%s\"; use a size above 0, such as 4096, 64K, 512MiB or 1.5G",
                       source, value);
    return ATTND_OK;
}

static attnd_status_t set_duration(const flag_t *flag, const char *source, const char *value,
                                   void *field) {
    (void)flag;
    static const double unit_ms[] = {1000, 1000, 1, 60000};
    double number;
    int unit = find_choice("|s|ms|m", split_unit(value, &number));
    double ms = unit < 0 ? NAN : number * unit_ms[unit];
    if (!(ms >= 1 && ms <= 1e12))
        return INVALID("%s is \"%s\"; use a time of 1ms or more, such as 30, 30s, 500ms or 5m",
                       source, value);
    *(int64_t *)field = llround(ms);
    return ATTND_OK;
}

/* ---- The flags ---- */

#define FLAG(flag, argument_, setter, field, preset_, ...)                                         \
    {                                                                                              \
        .name = (flag), .argument = (argument_), .set = (setter),                                  \
        .offset = offsetof(settings_t, field), .preset = (preset_), .help = __VA_ARGS__            \
    }

static const flag_t flags[] = {
    FLAG("listen", "HOST:PORT or unix:PATH", add_word, listen, "127.0.0.1:8000",
         "Where the daemon listens; port 0 takes a free one. Repeatable."),
    FLAG("device", "auto|cpu|cuda[:N]", set_text, device, "auto", "What to compute on."),
    FLAG("kernels", "auto|portable", set_text, kernels, "auto", "Which GPU kernels to prefer."),
    FLAG("workers", "N", set_count, workers, NULL, "Threads that launch work, with a stream each.",
         .low = 1, .high = MAX_WORKERS),
    FLAG("weights", "PATH", add_word, weights, NULL,
         "A .safetensors file, index or folder to make resident. Repeatable."),
    FLAG("stack-experts", "all|FIRST-LAST", set_text, stack_experts, NULL,
         "Load these experts of --weights as the stacks that moe reads."),
    FLAG("state-dir", "PATH", set_text, state_dir, NULL,
         "Save caches here on SIGTERM, and restore them at start."),
    FLAG("allow-shm", NULL, set_switch, allow_shm, NULL, "Let clients register shared memory."),
    FLAG("api-key-file", "PATH", set_text, api_key_file, NULL,
         "The key that clients send as \"Authorization: Bearer KEY\"."),
    FLAG("no-auth", NULL, set_switch, no_auth, NULL, "Listen beyond loopback without a key."),
    FLAG("allow-host", "NAME", add_word, allow_host, NULL,
         "A Host to accept on loopback without a key, beside localhost. Repeatable."),
    FLAG("memory-limit", "SIZE", set_size, memory_limit, NULL,
         "Device memory for caches, tensors and workspaces. Default: 90% of what is free."),
    FLAG("max-body", "SIZE", set_size, max_body, "1GiB", "One inference request, or its reply."),
    FLAG("max-inflight", "SIZE", set_size, max_inflight, "4GiB",
         "All bodies and replies held at once."),
    FLAG("max-queue", "N", set_count, max_queue, "4096", "Requests waiting for the device.",
         .low = 1, .high = 1 << 24),
    FLAG("max-connections", "N", set_count, max_connections, "10000", "Open connections.", .low = 1,
         .high = 1 << 24),
    FLAG("header-timeout", "TIME", set_duration, loop.header_timeout_ms, "30s",
         "For a request's headers to arrive."),
    FLAG("transfer-timeout", "TIME", set_duration, loop.transfer_timeout_ms, "30s",
         "Between bytes of a body or a reply."),
    FLAG("idle-timeout", "TIME", set_duration, loop.idle_timeout_ms, "300s",
         "Between the requests of a connection."),
    FLAG("drain-timeout", "TIME", set_duration, drain_timeout_ms, "30s",
         "For requests to finish after SIGTERM."),
    FLAG("launch-timeout", "TIME", set_duration, launch_timeout_ms, NULL,
         "For one launch to end, before the device counts as failed. Default: 60s on a GPU."),
    FLAG("poll-us", "N", set_count, loop.poll_us, "200",
         "Microseconds to keep polling after activity, before sleeping.", .high = 1000000),
    FLAG("log-level", "debug|info|warning|error", set_choice, log_level, "info",
         "The least that is logged; debug has a line for each request."),
    FLAG("log-format", "text|json", set_choice, log_format, "text", "How log lines are written."),
};

static bool is_accepted(const flag_t *flag, const char *const *accepted) {
    if (!accepted)
        return true;
    while (*accepted && strcmp(*accepted, flag->name) != 0)
        accepted++;
    return *accepted != NULL;
}

static attnd_status_t set(settings_t *settings, const flag_t *flag, const char *source,
                          const char *value) {
    return flag->set(flag, source, value, (char *)settings + flag->offset);
}

/* Consumes one flag and its value. */
static attnd_status_t take_argument(settings_t *settings, const char *const *accepted, char ***next,
                                    char **end, bool given[]) {
    const char *word = *(*next)++, *equals = strchr(word, '=');
    char source[64];
    snprintf(source, sizeof source, "%.*s", (int)strcspn(word, "="), word);
    for (const flag_t *flag = flags; flag < flags + COUNT_OF(flags); flag++) {
        if (strncmp(source, "--", 2) != 0 || strcmp(source + 2, flag->name) != 0 ||
            !is_accepted(flag, accepted))
            continue;
        given[flag - flags] = true;
        if (equals || !flag->argument)
            return set(settings, flag, source, equals ? equals + 1 : "true");
        if (*next == end || strncmp(**next, "--", 2) == 0)
            return INVALID("%s needs a value: %s", source, flag->argument);
        return set(settings, flag, source, *(*next)++);
    }
    return INVALID("%s is not a flag of this command; --help lists them", source);
}

/* An empty variable counts as unset. That of a repeatable flag has commas between its values. */
static attnd_status_t take_variable_or_preset(settings_t *settings, const flag_t *flag,
                                              bool use_variable) {
    char variable[64];
    snprintf(variable, sizeof variable, "ATTND_%s", flag->name);
    for (char *c = variable; *c; c++)
        *c = (char)(*c == '-' ? '_' : toupper(*c));
    const char *value = use_variable ? getenv(variable) : NULL;
    if (!value || !*value)
        return flag->preset ? set(settings, flag, flag->name, flag->preset) : ATTND_OK;
    if (flag->set != add_word)
        return set(settings, flag, variable, value);
    char *rest = arena_copy(&settings->arena, value, strlen(value));
    if (!rest)
        return ATTND_OUT_OF_MEMORY;
    while (rest)
        TRY(set(settings, flag, variable, strsep(&rest, ",")));
    return ATTND_OK;
}

attnd_status_t settings_parse(settings_t *settings, const char *const *accepted, int argc,
                              char **argv) {
    *settings = (settings_t){0};
    bool given[COUNT_OF(flags)] = {0};
    for (char **next = argv; next < argv + argc;)
        TRY(take_argument(settings, accepted, &next, argv + argc, given));
    for (size_t i = 0; i < COUNT_OF(flags); i++)
        if (!given[i])
            TRY(take_variable_or_preset(settings, &flags[i], is_accepted(&flags[i], accepted)));
    return ATTND_OK;
}

attnd_status_t settings_open_device(const settings_t *settings, attnd_device_t **device) {
    attnd_status_t status = attnd_device_open(settings->device, settings->kernels, device);
    if (status == ATTND_INVALID_ARGUMENT) /* the message starts with "device" or "kernels" */
        return INVALID("--%s", attnd_last_error());
    if (status != ATTND_OK)
        return FAIL(status, "cannot use --device %s: %s", settings->device, attnd_last_error());
    return ATTND_OK;
}

void settings_free(settings_t *settings) {
    arena_free(&settings->arena);
}

void settings_print_help(const char *const *accepted, FILE *out) {
    for (const flag_t *flag = flags; flag < flags + COUNT_OF(flags); flag++) {
        if (!is_accepted(flag, accepted))
            continue;
        fprintf(out, "  --%s%s%s\n      %s", flag->name, flag->argument ? " " : "",
                flag->argument ? flag->argument : "", flag->help);
        if (flag->preset)
            fprintf(out, " Default: %s.", flag->preset);
        fputc('\n', out);
    }
    fputs("\nEach flag is also an environment variable, such as ATTND_LISTEN for --listen, with\n"
          "commas between repeated values. The flag wins.\n",
          out);
}
