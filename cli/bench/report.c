#include "cli/bench/report.h"

#include "core/text.h"

enum { LEAST_COLUMN_WIDTH = 8 };

/* Rates are those of the cold run. */
typedef struct {
    double tflop_per_s, gb_per_s, bandwidth_share;
} rates_t;

static rates_t rates_of(const report_t *report, const result_t *result) {
    double gb_per_s = result->cost.bytes / result->cold_us / 1e3;
    return (rates_t){result->cost.flop / result->cold_us / 1e6, gb_per_s,
                     gb_per_s / report->bandwidth_gb_per_s};
}

static int column_width(const flag_t *flag) {
    return (int)max64((int64_t)strlen(flag->name), LEAST_COLUMN_WIDTH);
}

static void table_begin(const report_t *report) {
    const suite_t *suite = report->settings->suite;
    printf("%s on %s, which reads %.0f GB/s. Medians of %d; rates are cold.\n", suite->name,
           report->device->name, report->bandwidth_gb_per_s, report->settings->repeats);
    for (size_t f = 0; f < suite->num_flags; f++)
        printf("%*s ", column_width(&suite->flags[f]), suite->flags[f].name);
    printf("   cold µs  in a row µs  TFLOP/s    GB/s  of peak  plan µs  kernel\n");
}

static void table_row(const report_t *report, const result_t *result) {
    const suite_t *suite = report->settings->suite;
    for (size_t f = 0; f < suite->num_flags; f++) {
        char text[FLAG_TEXT_BYTES];
        flag_format(&suite->flags[f], result->shape, text);
        printf("%*s ", column_width(&suite->flags[f]), text);
    }
    printf("%10.1f ", result->cold_us);
    if (result->back_to_back_us > 0)
        printf("%12.1f ", result->back_to_back_us);
    else
        printf("%12s ", "-");
    rates_t rates = rates_of(report, result);
    printf("%8.*f %7.*f %7.0f%% %8.1f  %s%s\n", rates.tflop_per_s < 10 ? 3 : 1, rates.tflop_per_s,
           rates.gb_per_s < 100 ? 1 : 0, rates.gb_per_s, 100 * rates.bandwidth_share,
           result->plan_us, result->kernel, result->correct ? "" : "  WRONG");
}

static void json_begin(const report_t *report) {
    char storage[6 * sizeof report->device->name + 3];
    text_t device = text_within(storage, sizeof storage);
    text_add_quoted(&device, report->device->name);
    printf("{\"suite\": \"%s\", \"version\": \"%s\", \"device\": %s", report->settings->suite->name,
           attnd_version(), storage);
    printf(", \"family\": \"%s\", \"bandwidth_gb_per_s\": %.1f, \"repeats\": %d, \"cases\": [",
           attnd_device_family(report->device), report->bandwidth_gb_per_s,
           report->settings->repeats);
}

static void json_row(const report_t *report, const result_t *result) {
    const suite_t *suite = report->settings->suite;
    printf("%s\n {\"shape\": {", report->rows ? "," : "");
    for (size_t f = 0; f < suite->num_flags; f++) {
        const flag_t *flag = &suite->flags[f];
        char text[FLAG_TEXT_BYTES];
        flag_format(flag, result->shape, text);
        const char *quote = flag->kind == FLAG_INT || flag->kind == FLAG_REAL ? "" : "\"";
        printf("%s\"%s\": %s%s%s", f ? ", " : "", flag->name, quote, text, quote);
    }
    printf("}, \"kernel\": \"%s\", \"correct\": %s, \"cold_us\": %.2f, ", result->kernel,
           result->correct ? "true" : "false", result->cold_us);
    if (result->back_to_back_us > 0)
        printf("\"back_to_back_us\": %.2f, ", result->back_to_back_us);
    rates_t rates = rates_of(report, result);
    printf("\"plan_us\": %.2f, \"flop\": %.0f, \"bytes\": %.0f, \"tflop_per_s\": %.4f, "
           "\"gb_per_s\": %.2f, \"bandwidth_share\": %.4f}",
           result->plan_us, result->cost.flop, result->cost.bytes, rates.tflop_per_s,
           rates.gb_per_s, rates.bandwidth_share);
}

void report_begin(const report_t *report) {
    if (report->settings->json)
        json_begin(report);
    else
        table_begin(report);
    fflush(stdout);
}

void report_result(report_t *report, const result_t *result) {
    if (report->settings->json)
        json_row(report, result);
    else
        table_row(report, result);
    report->rows++;
    fflush(stdout);
}

void report_end(const report_t *report) {
    if (report->settings->json)
        printf("\n]}\n");
}
