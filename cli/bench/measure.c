#include "cli/bench/measure.h"

#include "core/alloc.h"

#include <stdlib.h>

enum { GPU_FLUSH_MIB = 512, CPU_FLUSH_MIB = 64, RUNS_IN_A_ROW = 10, PLANNING_REPEATS = 9 };

attnd_status_t stopwatch_open(stopwatch_t *watch, const char *device, const char *kernels) {
    *watch = (stopwatch_t){0};
    TRY(fixture_open(&watch->fixture, device, kernels));
    const attnd_device_t *opened = watch->fixture.device;
    watch->flush_bytes = (device_is_gpu(opened) ? GPU_FLUSH_MIB : CPU_FLUSH_MIB) * MIB;
    TRY(attnd_malloc(opened, watch->flush_bytes, &watch->flush));
    TRY(event_create(opened, &watch->start));
    return event_create(opened, &watch->end);
}

void stopwatch_close(stopwatch_t *watch) {
    if (watch->end)
        event_destroy(watch->fixture.device, watch->end);
    if (watch->start)
        event_destroy(watch->fixture.device, watch->start);
    if (watch->flush)
        attnd_free(watch->fixture.device, watch->flush);
    fixture_close(&watch->fixture);
}

static int compare_doubles(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double median(double *values, int count) {
    qsort(values, (size_t)count, sizeof *values, compare_doubles);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

/* The flush also keeps a GPU busy while the host queues the rest, so no launch gap is timed. */
static attnd_status_t time_replay(stopwatch_t *watch, graph_t *graph, double *us) {
    const attnd_device_t *device = watch->fixture.device;
    void *stream = watch->fixture.launch.stream;
    TRY(device_memset(device, watch->flush, 0, watch->flush_bytes, stream));
    TRY(event_record(device, watch->start, stream));
    TRY(graph_launch(device, graph, stream));
    TRY(event_record(device, watch->end, stream));
    TRY(fixture_wait(&watch->fixture));
    return event_elapsed_us(device, watch->start, watch->end, us);
}

static attnd_status_t time_work(stopwatch_t *watch, graph_work_t work, void *context, int repeats,
                                double *us) {
    double *samples = mem_zalloc((size_t)repeats, sizeof *samples);
    if (!samples)
        return ATTND_OUT_OF_MEMORY;
    graph_t *graph = NULL;
    attnd_status_t status =
        graph_capture(watch->fixture.device, work, context, watch->fixture.launch.stream, &graph);
    for (int i = 0; i < repeats && status == ATTND_OK; i++)
        status = time_replay(watch, graph, &samples[i]);
    *us = median(samples, repeats);
    if (graph)
        graph_destroy(watch->fixture.device, graph);
    mem_free(samples);
    return status;
}

static attnd_status_t read_in_a_row(void *context, void *stream) {
    const stopwatch_t *watch = context;
    for (int i = 0; i < RUNS_IN_A_ROW; i++)
        TRY(device_stream_read(watch->fixture.device, watch->flush, watch->flush_bytes, stream));
    return ATTND_OK;
}

attnd_status_t measure_bandwidth(stopwatch_t *watch, double *gb_per_s) {
    double us;
    TRY(time_work(watch, read_in_a_row, watch, 3, &us));
    *gb_per_s = (double)watch->flush_bytes * RUNS_IN_A_ROW / us / 1e3;
    return ATTND_OK;
}

attnd_status_t trial_prepare(trial_t *trial, stopwatch_t *watch, const suite_t *suite,
                             const void *shape) {
    fixture_t *fixture = &watch->fixture;
    *trial =
        (trial_t){.watch = watch, .suite = suite, .kernel = attnd_device_family(fixture->device)};
    fixture->rng = 1; /* a case has the same data alone as among others */
    TRY(fixture_array(fixture, (void *)&trial->state, 1, suite->state_bytes));
    TRY(suite->prepare(fixture, shape, trial->state, &trial->cost));
    if (!suite->plan)
        return ATTND_OK;
    TRY(suite->plan(fixture, trial->state));
    trial->kernel = attnd_plan_info(fixture->plan)->kernel;
    return fixture_load_plan(fixture);
}

static attnd_status_t run_once(void *context, void *stream) {
    const trial_t *trial = context;
    (void)stream; /* it is the fixture's */
    return trial->suite->run(&trial->watch->fixture, trial->state);
}

static attnd_status_t run_in_a_row(void *context, void *stream) {
    for (int i = 0; i < RUNS_IN_A_ROW; i++)
        TRY(run_once(context, stream));
    return ATTND_OK;
}

attnd_status_t trial_run(const trial_t *trial) {
    TRY(run_once((void *)trial, NULL));
    return fixture_wait(&trial->watch->fixture);
}

attnd_status_t measure_cold(const trial_t *trial, int repeats, double *us) {
    return time_work(trial->watch, run_once, (void *)trial, repeats, us);
}

attnd_status_t measure_back_to_back(const trial_t *trial, int repeats, double *us) {
    /* A third as many samples, since each holds ten runs. */
    TRY(time_work(trial->watch, run_in_a_row, (void *)trial, (int)ceil_div(repeats, 3), us));
    *us /= RUNS_IN_A_ROW;
    return ATTND_OK;
}

attnd_status_t measure_planning(const trial_t *trial, double *us) {
    double samples[PLANNING_REPEATS] = {0};
    for (int i = 0; i < PLANNING_REPEATS && trial->suite->plan; i++) {
        int64_t start_ns = now_ns();
        TRY(trial->suite->plan(&trial->watch->fixture, trial->state));
        samples[i] = (double)(now_ns() - start_ns) / 1e3;
    }
    *us = median(samples, PLANNING_REPEATS);
    return ATTND_OK;
}
