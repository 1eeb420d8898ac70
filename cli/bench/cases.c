#include "cli/bench/cases.h"

#include "core/alloc.h"

#include <string.h>

enum { MAX_CASES = 100000 };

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

/* Adds a copy of `shape` for each value in the list; with `filter`, only if it had that value. */
static attnd_status_t add_variants(const flag_t *flag, const char *list, bool filter,
                                   const void *shape, shapes_t *shapes) {
    char name[FLAG_TEXT_BYTES], value[FLAG_TEXT_BYTES];
    flag_spell(flag, name);
    do {
        size_t length = strcspn(list, ",");
        snprintf(value, sizeof value, "%.*s", (int)length, list);
        list += length;
        shapes_add(shapes, shape);
        TRY(shapes->status);
        void *variant = shapes_at(shapes, shapes->count - 1);
        TRY(flag_set(flag, name, value, variant));
        if (filter && memcmp(variant, shape, shapes->shape_bytes) != 0)
            shapes->count--;
    } while (*list++);
    return ATTND_OK;
}

static attnd_status_t apply_flag(const flag_t *flag, const char *list, bool filter,
                                 shapes_t *shapes) {
    shapes_t before = *shapes;
    *shapes = (shapes_t){.shape_bytes = before.shape_bytes};
    attnd_status_t status = ATTND_OK;
    for (size_t i = 0; i < before.count && status == ATTND_OK; i++)
        status = add_variants(flag, list, filter, shapes_at(&before, i), shapes);
    shapes_free(&before);
    return status;
}

attnd_status_t shapes_select(const settings_t *settings, bool on_gpu, shapes_t *shapes) {
    const suite_t *suite = settings->suite;
    *shapes = (shapes_t){.shape_bytes = suite->shape_bytes};
    suite->list(shapes, on_gpu);
    TRY(shapes->status);
    bool first = true;
    for (size_t f = 0; f < suite->num_flags; f++) {
        if (!settings->suite_values[f])
            continue;
        if (first && !settings->all)
            shapes->count = 1;
        first = false;
        TRY(apply_flag(&suite->flags[f], settings->suite_values[f], settings->all, shapes));
    }
    if (shapes->count == 0)
        return INVALID("no standard case has those values; leave out --all to run them");
    return ATTND_OK;
}
