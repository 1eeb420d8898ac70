/* A suite's results on standard output, as a table or as one JSON object. */
#pragma once

#include "cli/bench/cases.h"

typedef struct {
    const settings_t *settings;
    const attnd_device_t *device;
    double bandwidth_gb_per_s;
    int rows;
} report_t;

typedef struct {
    const void *shape;
    const char *kernel;
    bool correct;
    cost_t cost;
    double cold_us, back_to_back_us, plan_us; /* back_to_back_us is 0 if not measured */
} result_t;

void report_begin(const report_t *report);
void report_result(report_t *report, const result_t *result);
void report_end(const report_t *report);
