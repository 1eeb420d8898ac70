/* From text to a tree: a strict check of the grammar, then cJSON, then a search for repeated keys.
 */
#include "api/json.h"

#include <pthread.h>
#include <stdlib.h>

/* ---- The grammar ---- */

enum { MAX_NUMBER_BYTES = 63 }; /* what every cJSON reads in full */

typedef struct {
    const char *start, *at, *end;
} scanner_t;

static attnd_status_t expected(const scanner_t *s, const char *what) {
    if (s->at == s->end)
        return INVALID("the JSON ends after %td bytes, where %s should follow", s->at - s->start,
                       what);
    return INVALID("the JSON is not valid at byte %td, which should be %s", s->at - s->start, what);
}

static char peek(const scanner_t *s) {
    return (char)(s->at < s->end ? *s->at : '\0');
}

static bool take(scanner_t *s, char c) {
    bool found = peek(s) == c;
    s->at += found;
    return found;
}

static bool take_word(scanner_t *s, const char *word) {
    size_t length = strlen(word);
    bool found = (size_t)(s->end - s->at) >= length && memcmp(s->at, word, length) == 0;
    s->at += found ? length : 0;
    return found;
}

static bool take_digits(scanner_t *s) {
    const char *first = s->at;
    while (peek(s) >= '0' && peek(s) <= '9')
        s->at++;
    return s->at > first;
}

static void skip_space(scanner_t *s) {
    for (char c; (c = peek(s)) == ' ' || c == '\n' || c == '\r' || c == '\t';)
        s->at++;
}

static attnd_status_t scan_number(scanner_t *s) {
    const char *first = s->at;
    take(s, '-');
    if (!take(s, '0') && !take_digits(s))
        return expected(s, "a value");
    if (take(s, '.') && !take_digits(s))
        return expected(s, "a digit");
    if (take(s, 'e') || take(s, 'E')) {
        if (!take(s, '+'))
            take(s, '-');
        if (!take_digits(s))
            return expected(s, "a digit");
    }
    if (s->at - first > MAX_NUMBER_BYTES)
        return INVALID("the JSON has a number of %td characters at byte %td; use at most %d",
                       s->at - first, first - s->start, MAX_NUMBER_BYTES);
    return ATTND_OK;
}

/* The four digits after \u, or -1. */
static long take_code_unit(scanner_t *s) {
    char digits[5] = "";
    if (s->end - s->at < 4)
        return -1;
    memcpy(digits, s->at, 4);
    if (strspn(digits, "0123456789abcdefABCDEF") < 4)
        return -1;
    s->at += 4;
    return strtol(digits, NULL, 16);
}

static attnd_status_t scan_escape(scanner_t *s) {
    if (peek(s) && strchr("\"\\/bfnrt", peek(s))) {
        s->at++;
        return ATTND_OK;
    }
    const char *first = s->at;
    long unit = take(s, 'u') ? take_code_unit(s) : -1;
    bool valid = unit > 0 && (unit & 0xFC00) != 0xDC00;
    if (valid && (unit & 0xFC00) == 0xD800)
        valid = take_word(s, "\\u") && (take_code_unit(s) & 0xFC00) == 0xDC00;
    if (valid)
        return ATTND_OK;
    s->at = first;
    return expected(s, "the escape of a whole character other than \\u0000");
}

static attnd_status_t scan_string(scanner_t *s) {
    if (!take(s, '"'))
        return expected(s, "a string");
    while (!take(s, '"')) {
        unsigned char c = (unsigned char)peek(s);
        if (c < ' ')
            return expected(s, "a printable character or '\"'");
        int length = c < 0x80 ? 1 : utf8_length(s->at, (size_t)(s->end - s->at));
        if (length == 0)
            return expected(s, "UTF-8");
        s->at += length;
        if (c == '\\')
            TRY(scan_escape(s));
    }
    return ATTND_OK;
}

static attnd_status_t scan_value(scanner_t *s, int depth);

static attnd_status_t scan_members(scanner_t *s, char closer, int depth) {
    if (depth > JSON_MAX_DEPTH)
        return INVALID("the JSON nests deeper than %d levels", JSON_MAX_DEPTH);
    skip_space(s);
    if (take(s, closer))
        return ATTND_OK;
    do {
        if (closer == '}') {
            skip_space(s);
            TRY(scan_string(s));
            skip_space(s);
            if (!take(s, ':'))
                return expected(s, "':'");
        }
        TRY(scan_value(s, depth));
        skip_space(s);
    } while (take(s, ','));
    return take(s, closer) ? ATTND_OK : expected(s, closer == '}' ? "',' or '}'" : "',' or ']'");
}

static attnd_status_t scan_value(scanner_t *s, int depth) {
    skip_space(s);
    if (take(s, '{'))
        return scan_members(s, '}', depth + 1);
    if (take(s, '['))
        return scan_members(s, ']', depth + 1);
    if (peek(s) == '"')
        return scan_string(s);
    if (take_word(s, "true") || take_word(s, "false") || take_word(s, "null"))
        return ATTND_OK;
    return scan_number(s);
}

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

static void *allocate_node(size_t bytes) {
    return arena_alloc(parsing_into, bytes);
}

static void leave_node(void *node) {
    (void)node;
}

static void install_allocator(void) {
    cJSON_InitHooks(&(cJSON_Hooks){.malloc_fn = allocate_node, .free_fn = leave_node});
}

attnd_status_t json_parse(arena_t *arena, const char *text, size_t bytes, const cJSON **root) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (bytes == 0)
        return INVALID("the JSON is empty; send an object");
    scanner_t scanner = {.start = text, .at = text, .end = text + bytes};
    take_word(&scanner, "\xEF\xBB\xBF");
    const char *first = scanner.at;
    TRY(scan_value(&scanner, 0));
    skip_space(&scanner);
    if (scanner.at != scanner.end)
        return expected(&scanner, "its end");

    pthread_once(&once, install_allocator);
    parsing_into = arena;
    *root = cJSON_ParseWithLength(first, (size_t)(scanner.end - first));
    if (!*root)
        return FAIL(ATTND_OUT_OF_MEMORY, "the host has no memory to parse %zu bytes of JSON",
                    bytes);
    return check_tree(arena, *root);
}
