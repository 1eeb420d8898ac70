/* From text to a tree: cJSON, and the refusal of what it would lose without a word. */
#include "json/json.h"

#include <ctype.h>
#include <pthread.h>
#include <stdlib.h>

/* ---- Repeated keys ---- */

static int compare_keys(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static attnd_status_t check_keys(arena_t *arena, const cJSON *object) {
    size_t count = (size_t)cJSON_GetArraySize(object);
    const char **keys = arena_alloc(arena, count * sizeof *keys), **key = keys;
    if (!keys)
        return ATTND_OUT_OF_MEMORY;
    for (const cJSON *member = object->child; member; member = member->next)
        *key++ = member->string;
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 1; i < count; i++)
        if (strcmp(keys[i - 1], keys[i]) == 0)
            return INVALID("the key \"%.200s\" appears twice in one JSON object; give it once",
                           keys[i]);
    return ATTND_OK;
}

static attnd_status_t check_tree(arena_t *arena, const cJSON *node, int depth) {
    if (depth == JSON_MAX_DEPTH)
        return INVALID("the body nests deeper than %d", JSON_MAX_DEPTH);
    if (node->type & cJSON_Object)
        TRY(check_keys(arena, node));
    for (const cJSON *member = node->child; member; member = member->next)
        if (member->child)
            TRY(check_tree(arena, member, depth + 1));
    return ATTND_OK;
}

/* ---- cJSON, whose allocator is one for the whole process ---- */

static _Thread_local arena_t *parsing_into;
static _Thread_local bool ran_out;

static void *allocate_node(size_t bytes) {
    void *node = arena_alloc(parsing_into, bytes);
    ran_out |= !node;
    return node;
}

static void leave_node(void *node) {
    (void)node;
}

static void install_allocator(void) {
    cJSON_InitHooks(&(cJSON_Hooks){.malloc_fn = allocate_node, .free_fn = leave_node});
}

static bool is_plain(char byte) {
    return ((signed char)byte > '"') & (byte != '\\');
}

/* Where a string's next quote, escape or character beyond ASCII is. The compiler vectorises the
 * test of a whole block. */
static size_t skip_plain(const char *text, size_t at, size_t bytes) {
    enum { BLOCK = 16 };
    for (; at + BLOCK <= bytes; at += BLOCK) {
        unsigned char plain = 0;
        for (size_t i = 0; i < BLOCK; i++)
            plain += is_plain(text[at + i]);
        if (plain < BLOCK)
            break;
    }
    while (at < bytes && is_plain(text[at]))
        at++;
    return at;
}

/* Refuses what cJSON would misread (010 as ten, a string as ending at \u0000) or be slow on. */
static attnd_status_t check_bytes(const char *text, size_t bytes, size_t max_values) {
    size_t commas = 0;
    bool in_string = false;
    for (size_t i = 0, length; (i = in_string ? skip_plain(text, i, bytes) : i) < bytes;
         i += length) {
        if (!(length = (size_t)utf8_length(text + i, bytes - i)))
            return INVALID("the body is not UTF-8 at byte %zu", i);
        if (text[i] == '\\' && bytes - i >= 6 && memcmp(text + i, "\\u0000", 6) == 0)
            return INVALID("the body has \\u0000, which no field may hold");
        length += text[i] == '\\' && i + 1 < bytes;
        in_string ^= text[i] == '"';
        commas += text[i] == ',';
        if (!in_string && i >= 2 && isdigit((unsigned char)text[i]) && text[i - 1] == '0' &&
            strchr(":,[ \t\r\n", text[i - 2]))
            return INVALID("the body has a number with a leading zero at byte %zu", i - 1);
    }
    if (commas >= max_values)
        return INVALID("the body has %zu values; this route takes at most %zu", commas + 1,
                       max_values);
    return ATTND_OK;
}

attnd_status_t json_parse(arena_t *arena, const char *text, size_t bytes, size_t max_values,
                          const cJSON **root) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    TRY(check_bytes(text, bytes, max_values));
    pthread_once(&once, install_allocator);
    parsing_into = arena;
    ran_out = false;
    const char *stop = text, *end = text + bytes;
    *root = cJSON_ParseWithLengthOpts(text, bytes, &stop, false);
    if (ran_out)
        return ATTND_OUT_OF_MEMORY;
    while (*root && stop < end && isspace((unsigned char)*stop))
        stop++;
    if (!*root || stop < end)
        return INVALID("the body is not valid JSON from byte %td on; use plain JSON, with no NaN, "
                       "comment or trailing comma",
                       stop - text);
    TRY(json_as_object(*root, "the body", NULL));
    return check_tree(arena, *root, 0);
}
