/* The inside of a plan, for the ops that fill it.
 *
 * An op's public functions check their arguments, fill in defaults and pick a row from the op's
 * table of kernels. That kernel's planner then writes the table and sizes the workspace. */
#pragma once

#include "kernels/device/device.h"
#include <attnd/attnd.h>

BEGIN_C

/* One row of an op's table of kernels. */
typedef struct kernel {
    const char *name; /* a planner may refine it in plan->info.kernel */
    family_t family;
    bool (*covers)(const attnd_plan_t *plan); /* NULL: every valid problem */
    attnd_status_t (*plan)(attnd_plan_t *plan);
    /* `tensors` is the op's struct, checked, with every stride filled in. */
    attnd_status_t (*run)(const attnd_plan_t *plan, const void *tensors,
                          const attnd_launch_t *launch);
} kernel_t;

typedef struct {
    char *data;
    size_t capacity;
} plan_buffer_t;

enum { PLAN_ARRAYS = 4, PLAN_SCRATCHES = 4, PLAN_STATE_BYTES = 1024 };

struct attnd_plan {
    const attnd_device_t *device;
    attnd_plan_options_t options;
    bool unknown_option; /* a newer caller set one, so planning fails */
    attnd_plan_info_t info;
    char later_info[128]; /* stays zero, for the fields that a newer caller reads past `info` */
    const char *op;
    const kernel_t *kernel; /* NULL until planning succeeds */
    /* With defaults filled in, and arrays that point into `arrays`. */
    union {
        attnd_mla_problem_t mla;
        attnd_mla_index_problem_t index;
        attnd_prefill_problem_t prefill;
        attnd_paged_attention_problem_t paged;
        attnd_grouped_gemm_problem_t gemm;
        attnd_moe_problem_t moe;
        attnd_fmha_problem_t fmha;
        attnd_gated_delta_problem_t delta;
    } problem;
    /* What a kernel's planner tells its launcher; zeroed before planning. See PLAN_STATE. */
    max_align_t state[PLAN_STATE_BYTES / sizeof(max_align_t)];
    int num_arrays;
    plan_buffer_t table, arrays[PLAN_ARRAYS], scratch[PLAN_SCRATCHES];
};

static inline void *plan_state(const attnd_plan_t *plan) {
    return (void *)plan->state;
}

#define PLAN_STATE(plan, type)                                                                     \
    ((type *)plan_state(plan) + 0 * sizeof(char[sizeof(type) <= PLAN_STATE_BYTES ? 1 : -1]))

/* ---- For an op's public functions ---- */

/* Copies a caller's struct of `size` bytes into ours, which may be larger or smaller. */
attnd_status_t read_struct(const char *name, void *ours, size_t our_size, const void *theirs,
                           size_t size);
#define READ_STRUCT(ours, theirs, size) read_struct(#theirs, ours, sizeof *(ours), theirs, size)

/* Forgets the previous problem. `op` is a string constant. */
attnd_status_t plan_begin(attnd_plan_t *plan, const char *op, const void *problem);

/* Copies `count` values into the plan and points `*array` at the copy. */
attnd_status_t plan_keep(attnd_plan_t *plan, const int32_t **array, int64_t count);

/* Plans with the first of `kernels` that the device runs and that covers the problem. */
attnd_status_t plan_choose(attnd_plan_t *plan, const kernel_t *const *kernels, size_t count);

/* Checks that the plan is `op`'s and that `launch` has what the plan asked for, and copies it. */
attnd_status_t plan_read_launch(const attnd_plan_t *plan, const char *op, attnd_launch_t *ours,
                                const attnd_launch_t *launch, size_t size);

/* ---- For planners ---- */

/* Appends `bytes` zeroed bytes to the table at a 16-byte boundary. Moves the table, so keep
 * offsets, not pointers. */
attnd_status_t plan_table_add(attnd_plan_t *plan, size_t bytes, size_t *offset);
#define PLAN_TABLE(plan, type, offset) ((type *)((plan)->table.data + (offset)))

/* Starts the table with a batch's host lengths, for a kernel that reads them as lengths_in_table.
 */
attnd_status_t plan_table_add_lengths(attnd_plan_t *plan, const attnd_paged_batch_t *batch);

/* Adds `bytes` to the workspace at a 256-byte boundary, and returns their offset. */
size_t plan_workspace_add(attnd_plan_t *plan, size_t bytes);

/* Host memory that the plan keeps between calls; its contents survive growth. NULL when memory is
 * short. */
void *plan_scratch(attnd_plan_t *plan, int which, size_t bytes);

END_C
