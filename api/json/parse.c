/* From text to a tree: a strict check of the grammar, then cJSON, then a search for repeated keys.
 */
#include "api/json/json.h"
#include "api/json/scan.h"

#include <pthread.h>
#include <stdlib.h>

/* ---- Repeated keys ---- */

static int compare_keys(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static attnd_status_t refuse_repeat(const char *key) {
    return INVALID("the key \"%.200s\" appears twice in one JSON object; give it once", key);
}

static attnd_status_t check_keys(arena_t *arena, const cJSON *object) {
    enum { FEW = 16 };
    size_t count = 0;
    for (const cJSON *member = object->child; member; member = member->next)
        count++;
    if (count <= FEW) {
        for (const cJSON *a = object->child; a; a = a->next)
            for (const cJSON *b = a->next; b; b = b->next)
                if (a->string[0] == b->string[0] && strcmp(a->string, b->string) == 0)
                    return refuse_repeat(a->string);
        return ATTND_OK;
    }
    const char **keys = arena_alloc(arena, count * sizeof *keys), **key = keys;
    if (!keys)
        return ATTND_OUT_OF_MEMORY;
    for (const cJSON *member = object->child; member; member = member->next)
        *key++ = member->string;
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 1; i < count; i++)
        if (strcmp(keys[i - 1], keys[i]) == 0)
            return refuse_repeat(keys[i]);
    return ATTND_OK;
}

static attnd_status_t check_tree(arena_t *arena, const cJSON *node) {
    if (node->type & cJSON_Object)
        TRY(check_keys(arena, node));
    for (const cJSON *member = node->child; member; member = member->next)
        if (member->child)
            TRY(check_tree(arena, member));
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

/* cJSON is slow, and later requests wait for it. No route takes a tenth as many values. */
static attnd_status_t check_count(const char *text, size_t bytes) {
    enum { MAX_COMMAS = 32768 };
    size_t commas = 0;
    for (size_t i = 0; i < bytes; i++)
        commas += text[i] == ',';
    if (commas > MAX_COMMAS)
        return INVALID("the body has %zu commas; this route takes a few fields, and at most %d",
                       commas, MAX_COMMAS);
    return ATTND_OK;
}

attnd_status_t json_parse(arena_t *arena, const char *text, size_t bytes, const cJSON **root) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    scan_t scan;
    TRY(scan_open(&scan, "the body", text, bytes));
    if (memmem(text, bytes, "\\u0000", strlen("\\u0000")))
        return INVALID("the body has \\u0000, which no field may hold");
    TRY(check_count(text, bytes));

    pthread_once(&once, install_allocator);
    parsing_into = arena;
    ran_out = false;
    *root = cJSON_ParseWithLength(scan.at, (size_t)(text + bytes - scan.at));
    if (ran_out)
        return ATTND_OUT_OF_MEMORY;
    if (!*root)
        return INVALID(
            "the body has NaN, Infinity, an overlong number or half of a surrogate pair; "
            "use plain JSON");
    return check_tree(arena, *root);
}
