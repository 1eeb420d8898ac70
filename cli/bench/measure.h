/* Timing by the device's own clock. Launches are replayed from a graph, so the host is not timed.
 *
 *   cold          Write 512 MiB to empty the GPU's L2, then time one run. The median counts.
 *   back to back  Time ten runs in a row, and divide by ten. */
#pragma once

#include "cli/bench/suite.h"

typedef struct {
    fixture_t fixture;
    void *flush; /* written to empty the caches, and read to measure bandwidth */
    size_t flush_bytes;
    event_t *start, *end;
} stopwatch_t;

/* One case of a suite, ready to run on the stopwatch's fixture until fixture_clear. */
typedef struct {
    stopwatch_t *watch;
    const suite_t *suite;
    void *state;
    cost_t cost;
    const char *kernel;
} trial_t;

/* stopwatch_close accepts a half-open stopwatch. */
attnd_status_t stopwatch_open(stopwatch_t *watch, const char *device, const char *kernels);
void stopwatch_close(stopwatch_t *watch);

/* Of a kernel that only reads. */
attnd_status_t measure_bandwidth(stopwatch_t *watch, double *gb_per_s);

/* Prepares and plans the case. `shape` must outlive the trial. */
attnd_status_t trial_prepare(trial_t *trial, stopwatch_t *watch, const suite_t *suite,
                             const void *shape);

/* Runs the case once with the fixture's launch as it stands, and waits. */
attnd_status_t trial_run(const trial_t *trial);

attnd_status_t measure_cold(const trial_t *trial, int repeats, double *us);
attnd_status_t measure_back_to_back(const trial_t *trial, int repeats, double *us);

/* Host time of planning again, with the plan's memory warm; 0 for an op with no plan. */
attnd_status_t measure_planning(const trial_t *trial, double *us);
