/* The cases of a suite that a command line selects. */
#pragma once

#include "cli/bench/suite.h"
#include "cli/flags/settings.h"

struct shapes {
    size_t shape_bytes, count, capacity;
    char *data;
    attnd_status_t status; /* of the first shapes_add that failed */
};

/* The standard cases; or, given suite flags, every combination of their values; or, with --all
 * too, the standard cases that have those values. The caller frees `shapes`, also on failure. */
attnd_status_t shapes_select(const settings_t *settings, bool on_gpu, shapes_t *shapes);
void shapes_free(shapes_t *shapes);

static inline void *shapes_at(const shapes_t *shapes, size_t index) {
    return shapes->data + index * shapes->shape_bytes;
}
