#include "cli/bench/bench.h"

#include "cli/bench/measure.h"
#include "cli/bench/report.h"

#include <string.h>

/* A wrong result is still timed, and reported as wrong. */
static attnd_status_t measure_case(stopwatch_t *watch, const settings_t *settings,
                                   result_t *result) {
    trial_t trial;
    TRY(trial_prepare(&trial, watch, settings->suite, result->shape));
    TRY(trial_run(&trial));
    result->kernel = trial.kernel;
    result->cost = trial.cost;
    result->correct = settings->suite->check(&watch->fixture, trial.state) == ATTND_OK;
    if (!result->correct)
        fprintf(stderr, "attnd bench: %s\n", attnd_last_error());
    TRY(measure_cold(&trial, settings->repeats, &result->cold_us));
    if (!settings->cold_only)
        TRY(measure_back_to_back(&trial, settings->repeats, &result->back_to_back_us));
    TRY(measure_planning(&trial, &result->plan_us));
    return fixture_clear(&watch->fixture);
}

static attnd_status_t run_cases(stopwatch_t *watch, const settings_t *settings,
                                const shapes_t *shapes) {
    report_t report = {.settings = settings, .device = watch->fixture.device};
    TRY(measure_bandwidth(watch, &report.bandwidth_gb_per_s));
    report_begin(&report);
    attnd_status_t status = ATTND_OK;
    int wrong = 0;
    for (size_t i = 0; i < shapes->count && status == ATTND_OK; i++) {
        result_t result = {.shape = shapes_at(shapes, i)};
        status = measure_case(watch, settings, &result);
        if (status == ATTND_OK)
            report_result(&report, &result);
        wrong += !result.correct;
    }
    report_end(&report);
    TRY(status);
    if (wrong)
        return FAIL(ATTND_DEVICE_ERROR, "%d of %zu cases gave wrong results", wrong, shapes->count);
    return ATTND_OK;
}

static attnd_status_t run_suite(const settings_t *settings) {
    stopwatch_t watch;
    shapes_t shapes = {0};
    attnd_status_t status = stopwatch_open(&watch, settings->device, settings->kernels);
    if (status == ATTND_OK)
        status = shapes_select(settings, device_is_gpu(watch.fixture.device), &shapes);
    if (status == ATTND_OK)
        status = run_cases(&watch, settings, &shapes);
    shapes_free(&shapes);
    stopwatch_close(&watch);
    return status;
}

const command_t bench_command = {"bench", "Check a kernel against its reference, then time it",
                                 BENCH, run_suite};

int suite_main(const command_t *command, int argc, char **argv) {
    for (const suite_t *const *suite = bench_suites; argc > 0 && *suite; suite++) {
        settings_t settings = {.suite = *suite,
                               .suite_flags = (*suite)->flags,
                               .num_suite_flags = (*suite)->num_flags};
        if (strcmp(argv[0], (*suite)->name) == 0)
            return command_main(command, &settings, argc, argv);
    }
    bool asked = argc > 0 && asks_for_help(argv[0]);
    FILE *out = asked ? stdout : stderr;
    if (argc > 0 && !asked)
        fprintf(out, "attnd %s: \"%s\" is no suite\n\n", command->name, argv[0]);
    fprintf(out, "usage: attnd %s SUITE [FLAGS]\n\n%s. The suites:\n", command->name,
            command->summary);
    for (const suite_t *const *suite = bench_suites; *suite; suite++)
        fprintf(out, "  %-10s %s\n", (*suite)->name, (*suite)->summary);
    fprintf(out, "\nattnd %s SUITE --help lists the flags.\n", command->name);
    return asked ? 0 : EXIT_USAGE;
}
