#include "cli/bench/bench.h"
#include "cli/bench/cases.h"
#include "cli/bench/measure.h"
#include "kernels/profile/decode.h"

#include <errno.h>
#include <string.h>

typedef struct {
    const settings_t *settings;
    size_t buffer_bytes;
    const char *path;
    stopwatch_t watch;
    shapes_t shapes;
    const char *kernel;
    double plain_us, profiled_us;
    text_t trace;
    profile_summary_t summary;
} profiler_t;

static attnd_status_t select_case(profiler_t *p) {
    TRY(shapes_select(p->settings, true, &p->shapes));
    for (size_t f = 0; f < p->settings->suite->num_flags; f++)
        if (p->settings->suite_values[f] && p->shapes.count > 1)
            return INVALID("the flags select %zu cases; give one value to each", p->shapes.count);
    return ATTND_OK;
}

/* ---- Recording ---- */

/* Every replay overwrites the records, so the trace is that of the last cold run. */
static attnd_status_t record(profiler_t *p) {
    TRY(stopwatch_open(&p->watch, p->settings->device, p->settings->kernels));
    fixture_t *fixture = &p->watch.fixture;
    if (fixture->device->family != FAMILY_SM90)
        return FAIL(
            ATTND_DEVICE_ERROR,
            "only sm90 kernels record events, and %s runs the %s family; use an H100 or H200",
            fixture->device->name, attnd_device_family(fixture->device));
    trial_t trial;
    buffer_t buffer;
    TRY(trial_prepare(&trial, &p->watch, p->settings->suite, shapes_at(&p->shapes, 0)));
    p->kernel = trial.kernel;
    TRY(buffer_poisoned(fixture, &buffer, ATTND_UINT8, (int64_t)p->buffer_bytes));
    TRY(device_memset(fixture->device, buffer.data, 0, p->buffer_bytes, fixture->launch.stream));

    fixture->launch.profile = buffer.data;
    fixture->launch.profile_bytes = p->buffer_bytes;
    TRY(trial_run(&trial));
    TRY(p->settings->suite->check(fixture, trial.state));
    TRY(measure_cold(&trial, p->settings->repeats, &p->profiled_us));
    TRY(buffer_fetch(&buffer));

    fixture->launch.profile = NULL;
    fixture->launch.profile_bytes = 0;
    TRY(trial_run(&trial));
    TRY(measure_cold(&trial, p->settings->repeats, &p->plain_us));

    TRY(profile_decode(buffer.host, p->buffer_bytes, p->kernel, &p->trace, &p->summary));
    if (p->summary.num_blocks == 0)
        return FAIL(ATTND_DEVICE_ERROR,
                    "%s recorded nothing in %zu bytes; use a larger --profiler-buffer-size, "
                    "or a case that an sm90 kernel covers",
                    p->kernel, p->buffer_bytes);
    return ATTND_OK;
}

static attnd_status_t write_trace(const profiler_t *p) {
    FILE *file = fopen(p->path, "wb");
    bool written = file && fwrite(p->trace.data, 1, p->trace.length, file) == p->trace.length;
    if (!file || fclose(file) != 0 || !written)
        return FAIL(ATTND_IO_ERROR, "cannot write %s: %s", p->path, strerror(errno));
    return ATTND_OK;
}

/* ---- The summary ---- */

static void print_case(const profiler_t *p) {
    const suite_t *suite = p->settings->suite;
    printf("%s on %s:", p->kernel, p->watch.fixture.device->name);
    for (size_t f = 0; f < suite->num_flags; f++) {
        char value[FLAG_TEXT_BYTES];
        flag_format(&suite->flags[f], shapes_at(&p->shapes, 0), value);
        printf("%s %s %s", f ? "," : "", suite->flags[f].name, value);
    }
    printf("\n");
}

static void print_group(const profile_group_t *group, int64_t index) {
    double blocks = (double)group->num_tracks;
    printf("\nwarp group %lld: %.2f us in the mean block\n  %-16s %8s %10s %10s %7s\n",
           (long long)index, group->ns / blocks / 1e3, "event", "count", "mean ns", "total us",
           "share");
    for (int event = 0; event < PROFILE_EVENT_COUNT; event++) {
        double count = (double)group->event_counts[event], ns = group->event_ns[event];
        if (count > 0)
            printf("  %-16s %8.1f %10.0f %10.2f %6.1f%%\n",
                   profile_event_name((profile_event_t)event), count / blocks, ns / count,
                   ns / blocks / 1e3, 100 * ns / group->ns);
    }
}

static void print_summary(const profiler_t *p) {
    const profile_summary_t *summary = &p->summary;
    print_case(p);
    for (int64_t i = 0; i < summary->num_groups; i++)
        if (summary->groups[i].num_tracks > 0)
            print_group(&summary->groups[i], i);
    printf("\n%lld blocks ran for %.1f us. Events may overlap, so shares need not add up.\n",
           (long long)summary->num_blocks, summary->span_ns / 1e3);
    printf("Overhead: %+.1f%% (a cold launch takes %.1f us, and %.1f us when profiled).\n",
           100 * (p->profiled_us / p->plain_us - 1), p->plain_us, p->profiled_us);
    if (summary->num_dropped > 0)
        printf(
            "The buffer was full: %lld records were dropped, and the tables cover the time before "
            "that.\n--profiler-buffer-size %lldK keeps them all.\n",
            (long long)summary->num_dropped,
            (long long)ceil_div((int64_t)summary->needed_bytes, KIB));
    printf("Wrote %lld records to %s; open it at ui.perfetto.dev.\n",
           (long long)summary->num_records, p->path);
}

static attnd_status_t profile(profiler_t *p) {
    const char *name = p->settings->suite->name;
    if (strcmp(name, "mla") != 0 && strcmp(name, "prefill") != 0 && strcmp(name, "gemm") != 0 &&
        strcmp(name, "delta") != 0)
        return INVALID("\"%s\" cannot be profiled; use mla, prefill, gemm or delta", name);
    TRY(select_case(p));
    TRY(record(p));
    TRY(write_trace(p));
    print_summary(p);
    return ATTND_OK;
}

static attnd_status_t run_profile(const settings_t *settings) {
    char usual_path[FLAG_TEXT_BYTES];
    snprintf(usual_path, sizeof usual_path, "%s.perfetto-trace", settings->suite->name);
    profiler_t p = {.settings = settings,
                    .buffer_bytes = settings->profiler_buffer_size,
                    .path = settings->output ? settings->output : usual_path};
    attnd_status_t status = profile(&p);
    text_free(&p.trace);
    shapes_free(&p.shapes);
    stopwatch_close(&p.watch);
    return status;
}

const command_t profile_command = {
    "profile", "Record an sm90 launch of mla, prefill, gemm or delta, for ui.perfetto.dev", PROFILE,
    run_profile};
