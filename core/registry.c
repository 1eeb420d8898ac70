#include "core/registry.h"

#include "core/alloc.h"

#include <assert.h>
#include <string.h>

attnd_status_t check_name(const char *what, const char *name) {
    size_t length =
        strspn(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_.-");
    if (length == 0 || length > NAME_MAX_LENGTH || name[length] || strchr(".-", name[0]))
        return INVALID("the %s name \"%.210s\" is not allowed; use 1 to %d letters, digits, '_', "
                       "'.' and '-', not starting with '.' or '-'",
                       what, name, NAME_MAX_LENGTH);
    return ATTND_OK;
}

void named_init(named_t *object, const char *name, void (*destroy)(named_t *)) {
    size_t length = strlen(name);
    assert(length <= NAME_MAX_LENGTH);
    memcpy(object->name, name, length + 1);
    object->references = 1;
    object->destroy = destroy;
}

void *named_hold(void *object) {
    if (object)
        ((named_t *)object)->references++;
    return object;
}

void named_release(void *object) {
    named_t *named = object;
    if (named && --named->references == 0)
        named->destroy(named);
}

void registry_destroy(registry_t *registry) {
    for (size_t i = 0; i < registry->count; i++)
        named_release(registry->items[i]);
    mem_free(registry->items);
    *registry = (registry_t){0};
}

/* Finds where the name is, or where it would go. */
static bool locate(const registry_t *registry, const char *name, size_t *at) {
    size_t low = 0, high = registry->count;
    while (low < high) {
        *at = low + (high - low) / 2;
        int order = strcmp(name, ((const named_t *)registry->items[*at])->name);
        if (order == 0)
            return true;
        if (order < 0)
            high = *at;
        else
            low = *at + 1;
    }
    *at = low;
    return false;
}

void *registry_find(const registry_t *registry, const char *name) {
    size_t at;
    return locate(registry, name, &at) ? registry->items[at] : NULL;
}

attnd_status_t registry_reserve(registry_t *registry, size_t extra) {
    return RESERVE(registry->items, registry->capacity, registry->count + extra);
}

attnd_status_t registry_put(registry_t *registry, void *object) {
    size_t at;
    void *old = NULL;
    if (locate(registry, ((named_t *)object)->name, &at)) {
        old = registry->items[at];
    } else {
        TRY(registry_reserve(registry, 1));
        memmove(registry->items + at + 1, registry->items + at,
                (registry->count++ - at) * sizeof(void *));
    }
    registry->items[at] = named_hold(object);
    named_release(old);
    return ATTND_OK;
}

bool registry_remove(registry_t *registry, const char *name) {
    size_t at;
    if (!locate(registry, name, &at))
        return false;
    void *old = registry->items[at];
    memmove(registry->items + at, registry->items + at + 1,
            (--registry->count - at) * sizeof(void *));
    named_release(old);
    return true;
}

/* Merges from the back, into the reserved room. Each replacement leaves one place unused. */
attnd_status_t registry_put_sorted(registry_t *registry, void *const *objects, size_t count) {
    if (count == 0)
        return ATTND_OK;
    TRY(registry_reserve(registry, count));
    void **items = registry->items;
    size_t unmoved = registry->count, end = unmoved + count, to = end;
    while (count-- > 0) {
        size_t at;
        bool replaces =
            locate(&(registry_t){items, unmoved, 0}, ((named_t *)objects[count])->name, &at);
        size_t later = unmoved - at - replaces;
        named_hold(objects[count]);
        if (replaces)
            named_release(items[at]);
        to -= later;
        memmove(items + to, items + at + replaces, later * sizeof *items);
        items[--to] = objects[count];
        unmoved = at;
    }
    memmove(items + unmoved, items + to, (end - to) * sizeof *items);
    registry->count = unmoved + end - to;
    return ATTND_OK;
}

void registry_remove_if(registry_t *registry, bool (*test)(void *object, void *context),
                        void *context) {
    size_t kept = 0;
    for (size_t i = 0; i < registry->count; i++) {
        if (test(registry->items[i], context))
            named_release(registry->items[i]);
        else
            registry->items[kept++] = registry->items[i];
    }
    registry->count = kept;
}
