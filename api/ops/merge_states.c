/* merge_states: joins attention over parts of a context into attention over the whole. */
#include "api/ops/op.h"

enum { O_PARTS, LSE_PARTS, O, LSE };

static attnd_status_t check(call_t *call) {
    if (SIZE(call, HEAD_DIM) == 0 || SIZE(call, HEAD_DIM) % 8)
        return refuse_shape(call, O_PARTS, "use a head_dim that is a positive multiple of 8");
    *(attnd_dtype_t *)call->settings = call->dtype;
    call->job->flops = 2.0 * (double)call->args[O_PARTS].count;
    return ATTND_OK;
}

static attnd_status_t run(batch_t *batch, const attnd_launch_t *launch) {
    const job_t *job = batch->jobs[0];
    int64_t total = (int64_t)SIZE(job, TOKENS) * SIZE(job, HEADS), first;
    int64_t count = batch_slice_rows(batch, launch, total, &first);
    attnd_merge_states_t merge = {
        .dtype = *(const attnd_dtype_t *)job->settings,
        .num_parts = SIZE(job, PARTS),
        .num_rows = count,
        .head_dim = SIZE(job, HEAD_DIM),
        .o_parts = (uint16_t *)batch->data[O_PARTS] + first * SIZE(job, HEAD_DIM),
        .lse_parts = (float *)batch->data[LSE_PARTS] + first,
        .o = (uint16_t *)batch->data[O] + first * SIZE(job, HEAD_DIM),
        .lse = (float *)batch->data[LSE] + first,
        .part_rows = total,
    };
    batch->kernel = device_is_gpu(batch->device) ? "portable_merge_states" : "cpu_merge_states";
    return attnd_merge_states(batch->device, &merge, launch->stream);
}

/* clang-format off */
const op_t op_merge_states = {
    .name = "merge_states",
    .tensors = {
        [O_PARTS] = {"o_parts", DT_HALF, {PARTS, TOKENS, HEADS, HEAD_DIM}, MAIN_TYPE},
        [LSE_PARTS] = {"lse_parts", DT(FP32), {PARTS, TOKENS, HEADS}, 0},
        [O] = {"o", DT_HALF, {TOKENS, HEADS, HEAD_DIM}, OUTPUT | MAIN_TYPE},
        [LSE] = {"lse", DT(FP32), {TOKENS, HEADS}, OUTPUT},
    },
    .settings_bytes = sizeof(attnd_dtype_t),
    .check = check,
    .runner = {.run = run, .slices_by_rows = true},
};
/* clang-format on */
