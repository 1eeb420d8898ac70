/* The command line of a suite, and the cases that it selects. */
#pragma once

#include "cli/bench/suite.h"

#include <stdio.h>

enum { MAX_SUITE_FLAGS = 16, FLAG_TEXT_BYTES = 128 };

typedef struct {
    const suite_t *suite;
    const char *device, *kernels;
    int repeats;
    bool all, cold_only, json, help;
    const char *values[MAX_SUITE_FLAGS]; /* of each suite flag: a checked list "a,b,c", or NULL */
} options_t;

struct shapes {
    size_t shape_bytes, count, capacity;
    char *data;
    attnd_status_t status; /* of the first shapes_add that failed */
};

attnd_status_t suite_find(const char *name, const suite_t **suite);

/* `argv` holds only flags, and must outlive the options. */
attnd_status_t options_parse(options_t *options, const suite_t *suite, int argc, char **argv);

/* Prints a line of help for each of the suite's own flags. */
void suite_print_flags(const suite_t *suite, FILE *out);

/* The standard cases; or, given suite flags, every combination of their values; or, with --all
 * too, the standard cases that have those values. The caller frees `shapes`, also on failure. */
attnd_status_t options_select(const options_t *options, bool on_gpu, shapes_t *shapes);
void shapes_free(shapes_t *shapes);

static inline void *shapes_at(const shapes_t *shapes, size_t index) {
    return shapes->data + index * shapes->shape_bytes;
}

/* A field's value, as the command line would give it. */
void flag_format(const flag_t *flag, const void *shape, char text[FLAG_TEXT_BYTES]);
