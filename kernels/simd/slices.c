#include "kernels/simd/slices.h"

#include <math.h>

enum { MULTIPLY_ADDS_PER_THREAD_US = 30000, LEAST_TASKS_PER_THREAD = 4, MOST_SLICES = 1 << 20 };

/* Beyond this, ending a slice soon matters more than keeping the threads evenly busy. */
enum { LONG_TASK_US = 10000 };

int32_t cpu_count_slices(const attnd_plan_t *plan, double multiply_adds) {
    if (plan->options.slice_us == 0)
        return 1;
    double us = multiply_adds / MULTIPLY_ADDS_PER_THREAD_US / plan->device->num_units;
    return (int32_t)fmax(1, fmin(ceil(us / plan->options.slice_us), MOST_SLICES));
}

void cpu_plan_slices(attnd_plan_t *plan, int64_t num_tasks, double multiply_adds) {
    int threads = plan->device->num_units;
    int64_t wanted = cpu_count_slices(plan, multiply_adds);
    double task_us = multiply_adds / MULTIPLY_ADDS_PER_THREAD_US / (double)max64(num_tasks, 1);
    int64_t possible = num_tasks / (task_us > LONG_TASK_US ? 1 : LEAST_TASKS_PER_THREAD) / threads;
    plan->info.num_slices = (int32_t)max64(1, min64(wanted, possible));
}

typedef struct {
    task_t task;
    void *context;
    int64_t first;
} slice_t;

static void run_task(void *context, int64_t index, void *scratch) {
    const slice_t *slice = context;
    slice->task(slice->context, slice->first + index, scratch);
}

bool cpu_run_slice(const attnd_plan_t *plan, const attnd_launch_t *launch, int64_t num_tasks,
                   task_t task, void *context) {
    int64_t number = max64(launch->slice, 1), slices = launch->slice ? plan->info.num_slices : 1;
    slice_t slice = {task, context, num_tasks * (number - 1) / slices};
    parallel_for(plan->device, num_tasks * number / slices - slice.first, run_task, &slice);
    return number == slices;
}
