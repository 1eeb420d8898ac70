#include "cli/bench/bench.h"

#include "cli/bench/measure.h"
#include "cli/bench/report.h"

#include <string.h>

enum { EXIT_FAILED = 1, EXIT_USAGE = 2 };

static void print_suites(FILE *out) {
    fprintf(out, "usage: attnd bench SUITE [FLAGS]\n\n"
                 "Checks a kernel against its reference, then times it. The suites:\n");
    for (size_t i = 0; bench_suites[i]; i++)
        fprintf(out, "  %-10s %s\n", bench_suites[i]->name, bench_suites[i]->summary);
    fprintf(out, "\nattnd bench SUITE --help lists a suite's flags.\n");
}

static void print_help(const suite_t *suite) {
    printf("usage: attnd bench %s [FLAGS]\n\n%s\n\n"
           "With none of the flags below, runs the standard cases (small ones on the CPU). With\n"
           "any, runs the first of those changed as they say; a list such as 1,2,4 runs each.\n",
           suite->name, suite->summary);
    suite_print_flags(suite, stdout);
    printf("\nFor every suite:\n"
           "  --all                run the standard cases that match the flags above\n"
           "  --device             auto, cpu or cuda[:N]\n"
           "  --kernels            auto or portable\n"
           "  --repeats            timings to take the median of (15)\n"
           "  --cold-only          leave out the timing of ten runs in a row\n"
           "  --json               print one JSON object\n");
}

static int complain(attnd_status_t status) {
    fprintf(stderr, "attnd bench: %s\n", attnd_last_error());
    return status == ATTND_INVALID_ARGUMENT ? EXIT_USAGE : EXIT_FAILED;
}

/* A wrong result is still timed, and reported as wrong. */
static attnd_status_t measure_case(stopwatch_t *watch, const options_t *options, result_t *result) {
    trial_t trial;
    TRY(trial_prepare(&trial, watch, options->suite, result->shape));
    TRY(trial_run(&trial));
    result->kernel = trial.kernel;
    result->cost = trial.cost;
    result->correct = options->suite->check(&watch->fixture, trial.state) == ATTND_OK;
    if (!result->correct)
        complain(ATTND_DEVICE_ERROR);
    TRY(measure_cold(&trial, options->repeats, &result->cold_us));
    if (!options->cold_only)
        TRY(measure_back_to_back(&trial, options->repeats, &result->back_to_back_us));
    TRY(measure_planning(&trial, &result->plan_us));
    return fixture_clear(&watch->fixture);
}

static attnd_status_t run_cases(stopwatch_t *watch, const options_t *options,
                                const shapes_t *shapes) {
    report_t report = {.options = options, .device = watch->fixture.device};
    TRY(measure_bandwidth(watch, &report.bandwidth_gb_per_s));
    report_begin(&report);
    attnd_status_t status = ATTND_OK;
    int wrong = 0;
    for (size_t i = 0; i < shapes->count && status == ATTND_OK; i++) {
        result_t result = {.shape = shapes_at(shapes, i)};
        status = measure_case(watch, options, &result);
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

static attnd_status_t run_suite(const options_t *options) {
    stopwatch_t watch;
    shapes_t shapes = {0};
    attnd_status_t status = stopwatch_open(&watch, options->device, options->kernels);
    if (status == ATTND_OK)
        status = options_select(options, device_is_gpu(watch.fixture.device), &shapes);
    if (status == ATTND_OK)
        status = run_cases(&watch, options, &shapes);
    shapes_free(&shapes);
    stopwatch_close(&watch);
    return status;
}

int bench_suite_main(const char *name, int argc, char **argv) {
    const suite_t *suite = NULL;
    options_t options;
    if (suite_find(name, &suite) != ATTND_OK ||
        options_parse(&options, suite, argc, argv) != ATTND_OK)
        return complain(ATTND_INVALID_ARGUMENT);
    if (options.help) {
        print_help(suite);
        return 0;
    }
    attnd_status_t status = run_suite(&options);
    return status == ATTND_OK ? 0 : complain(status);
}

int bench_main(int argc, char **argv) {
    bool asked = argc > 1 && (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0);
    if (argc < 2 || asked) {
        print_suites(asked ? stdout : stderr);
        return asked ? 0 : EXIT_USAGE;
    }
    return bench_suite_main(argv[1], argc - 2, argv + 2);
}
