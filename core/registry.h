/* Named objects with counted references, kept in order of name: caches, tensors and regions.
 *
 * Removing or replacing one drops only the registry's reference, so requests that hold theirs go on
 * seeing the old object. Counts are not atomic: one thread at a time has an object. */
#pragma once

#include "core/status.h"

enum { NAME_MAX_LENGTH = 200 };

/* The first member of each such object. */
typedef struct named {
    char name[NAME_MAX_LENGTH + 1];
    int references;
    void (*destroy)(struct named *object);
} named_t;

/* Names match [A-Za-z0-9_][A-Za-z0-9_.-]{0,199}. `what` is "cache", say. */
attnd_status_t check_name(const char *what, const char *name);

/* The caller holds the first reference. */
void named_init(named_t *object, const char *name, void (*destroy)(named_t *));

/* These take any object that starts with a named_t, or NULL. */
void *named_hold(void *object);
void named_release(void *object);

/* All zeros is an empty registry. */
typedef struct {
    void **items;
    size_t count, capacity;
} registry_t;

void registry_destroy(registry_t *registry);

/* A borrowed pointer, or NULL. */
void *registry_find(const registry_t *registry, const char *name);

/* Makes room for `extra` more objects, so that as many calls of registry_put cannot fail. */
attnd_status_t registry_reserve(registry_t *registry, size_t extra);

/* Takes a reference of its own, and replaces any object of the same name. */
attnd_status_t registry_put(registry_t *registry, void *object);

/* False if there is no such name. */
bool registry_remove(registry_t *registry, const char *name);

/* The same two for many objects, in time that is linear in the registry's size. `objects` are in
 * order of name, with no name twice; all are put, or none. */
attnd_status_t registry_put_sorted(registry_t *registry, void *const *objects, size_t count);
void registry_remove_if(registry_t *registry, bool (*test)(void *object, void *context),
                        void *context);
