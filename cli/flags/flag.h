/* A flag: its name, the kind of its value, and the field of a struct that receives it. */
#pragma once

#include "core/dtype.h"
#include "core/status.h"

#include <stdio.h>

enum { MAX_REPEATS = 64, FLAG_TEXT_BYTES = 128 };

typedef struct {
    const char *items[MAX_REPEATS];
    size_t count;
} words_t;

typedef enum {
    FLAG_INT,      /* int */
    FLAG_REAL,     /* double */
    FLAG_DTYPE,    /* attnd_dtype_t */
    FLAG_CHOICE,   /* int: the place of the word in `argument` */
    FLAG_SWITCH,   /* int: 0 or 1 */
    FLAG_SIZE,     /* size_t: bytes */
    FLAG_DURATION, /* int64_t: milliseconds */
    FLAG_TEXT,     /* const char * */
    FLAG_WORDS,    /* words_t: one for each time that the flag is given */
} flag_kind_t;

typedef struct {
    const char *name; /* batch_size is --batch-size */
    size_t offset;
    flag_kind_t kind;
    const char *help;
    const char *argument; /* "PATH"; or the words of a choice, as in "even|ragged" */
    const char *preset;   /* the default, as a user would write it */
    double least, most;   /* of a number */
    uint32_t dtypes;      /* a set such as DT_HALF */
    unsigned commands;    /* those that take it, for a flag of settings.c */
} flag_t;

/* Writes `text`, which must outlive the struct, to the flag's field. `source` is the flag or
 * variable that an error should name. */
attnd_status_t flag_set(const flag_t *flag, const char *source, const char *text, void *fields);

/* The value of a number, data type, choice or switch, as the command line would give it. */
void flag_format(const flag_t *flag, const void *fields, char text[FLAG_TEXT_BYTES]);

/* "--batch-size" */
void flag_spell(const flag_t *flag, char name[FLAG_TEXT_BYTES]);

void flag_print_help(const flag_t *flag);
