/* Cutting a CPU kernel's tasks into slices, for attnd_plan_options_t.slice_us. */
#pragma once

#include "kernels/common/plan.h"
#include "kernels/device/threads.h"

/* How many slices the plan's options ask for, if the work could be cut anywhere. */
int32_t cpu_count_slices(const attnd_plan_t *plan, double multiply_adds);

/* Sets the plan's number of slices. Each keeps several tasks for every thread, or one if they are
 * long. */
void cpu_plan_slices(attnd_plan_t *plan, int64_t num_tasks, double multiply_adds);

/* parallel_for over the tasks of the launch's slice. Tells whether that was the last. */
bool cpu_run_slice(const attnd_plan_t *plan, const attnd_launch_t *launch, int64_t num_tasks,
                   task_t task, void *context);
