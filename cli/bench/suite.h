/* A suite of `attnd bench`: cli/bench/suites/<name>.c ends with SUITE(<name>, ...).
 *
 * A suite describes its cases by a struct of its own, the shape, whose fields are its flags. For
 * each shape the harness calls prepare, plan, run and check, and then times `plan` and `run`. */
#pragma once

#include "cli/flags/flag.h"
#include "kernels/reference/compare.h"

/* A flag's field is a double for REAL_FLAG, and otherwise an int or an enum. The field's name is
 * also a column and a JSON key of the report. */
#define FLAG_FOR(shape, field, type, text, ...)                                                    \
    {                                                                                              \
        .name = #field, .offset = offsetof(shape, field), .kind = (type), .help = (text),          \
        __VA_ARGS__                                                                                \
    }
#define INT_FLAG(shape, name, low, high, help)                                                     \
    FLAG_FOR(shape, name, FLAG_INT, help, .least = (low), .most = (high))
#define REAL_FLAG(shape, name, low, high, help)                                                    \
    FLAG_FOR(shape, name, FLAG_REAL, help, .least = (low), .most = (high))
#define DTYPE_FLAG(shape, name, set, help) FLAG_FOR(shape, name, FLAG_DTYPE, help, .dtypes = (set))
#define CHOICE_FLAG(shape, name, list, help)                                                       \
    FLAG_FOR(shape, name, FLAG_CHOICE, help, .argument = (list))
#define SWITCH_FLAG(shape, name, help) FLAG_FOR(shape, name, FLAG_SWITCH, help, )

typedef struct shapes shapes_t;
void shapes_add(shapes_t *shapes, const void *shape);

/* What one run must compute and move, at the least. */
typedef struct {
    double flop, bytes;
} cost_t;

typedef struct suite {
    const char *name, *summary;
    const flag_t *flags;
    size_t num_flags;
    size_t shape_bytes, state_bytes;
    /* Adds the standard cases: the workloads on a GPU, and on the CPU a few whose run takes
     * milliseconds. The first gives the flags their defaults. */
    void (*list)(shapes_t *shapes, bool on_gpu);
    /* Makes the inputs and outputs. `state` starts zeroed; it and `shape` last for the case. */
    attnd_status_t (*prepare)(fixture_t *fixture, const void *shape, void *state, cost_t *cost);
    /* Only the planning call, into fixture->plan. NULL for an op with no plan. */
    attnd_status_t (*plan)(fixture_t *fixture, void *state);
    /* Only launches, with fixture->launch: it is captured in a graph. */
    attnd_status_t (*run)(fixture_t *fixture, void *state);
    /* Compares sampled rows with the reference, in tens of milliseconds. */
    attnd_status_t (*check)(fixture_t *fixture, void *state);
} suite_t;

/* Defines a suite from its file's `shape_t`, `flags`, `list`, `prepare`, `run` and `check`. */
#define SUITE(suite, state, planner, text)                                                         \
    const suite_t suite##_suite = {#suite,          text,          flags, COUNT_OF(flags),         \
                                   sizeof(shape_t), sizeof(state), list,  prepare,                 \
                                   planner,         run,           check}

/* The suites in this program, then NULL. */
extern const suite_t *const bench_suites[];
