/* A test rig: the device, plan and memory of one case of a kernel test or a benchmark.
 *
 * The rig owns everything that it hands out until rig_clear, so a case needs no clean-up:
 *
 *     TRY(buffer_random(rig, &q, ATTND_FP16, count, 1));
 *     TRY(buffer_poisoned(rig, &o, ATTND_FP16, count));
 *     TRY(attnd_mla_plan(rig->plan, &problem));
 *     TRY(rig_load_plan(rig));
 *     TRY(attnd_mla_run(rig->plan, &tensors, &rig->launch));
 *     TRY(buffer_fetch(&o));
 *
 * All device work goes to rig->launch.stream. One thread uses a rig. */
#pragma once

#include "core/dtype.h"
#include "kernels/device/device.h"
#include <attnd/attnd.h>

BEGIN_C

typedef struct {
    attnd_device_t *device;
    attnd_plan_t *plan;
    attnd_launch_t launch;
    uint64_t rng;       /* seeds random buffers and page tables */
    size_t guard_bytes; /* poison on both sides of each buffer; a multiple of 256 */
    bool isolated;      /* until rig_clear, rig_load_plan leaves no memory beside any buffer */
    struct rig_block *blocks;
} rig_t;

/* `device` and `kernels` are those of attnd_device_open. rig_close accepts a half-open rig. */
attnd_status_t rig_open(rig_t *rig, const char *device, const char *kernels);
void rig_close(rig_t *rig);

/* Ends a case: frees its memory, resets the plan's options, and fails if the device did or if
 * anything wrote into a guard. */
attnd_status_t rig_clear(rig_t *rig);

attnd_status_t rig_wait(const rig_t *rig);

/* Gives rig->launch a fresh copy of the plan's table and a poisoned workspace. */
attnd_status_t rig_load_plan(rig_t *rig);

/* Zeroed host memory: `TRY(RIG_ARRAY(rig, lengths, batch_size));` */
attnd_status_t rig_array(rig_t *rig, void *items, size_t count, size_t item_bytes);
#define RIG_ARRAY(rig, items, count) rig_array(rig, &(items), (size_t)(count), sizeof *(items))

/* The `count` + 1 running sums of `lengths`, from 0. */
attnd_status_t rig_indptr(rig_t *rig, const int32_t *lengths, int32_t count, int32_t **indptr);

/* ---- Device buffers. Poison is the byte 0xFF: NaN in every floating type, -1 in integers. ---- */

typedef struct {
    rig_t *rig;
    attnd_dtype_t dtype;
    int64_t count;
    void *data; /* on the device, 256-byte aligned */
    void *host; /* NULL until buffer_fetch */
    uint64_t seed;
    float scale; /* 0 unless the buffer is random */
} buffer_t;

attnd_status_t buffer_poisoned(rig_t *rig, buffer_t *buffer, attnd_dtype_t dtype, int64_t count);
attnd_status_t buffer_from(rig_t *rig, buffer_t *buffer, attnd_dtype_t dtype, int64_t count,
                           const void *values);
/* Near-normal values of deviation `scale`, made on the device. */
attnd_status_t buffer_random(rig_t *rig, buffer_t *buffer, attnd_dtype_t dtype, int64_t count,
                             float scale);

/* Poisons a range on the device, and in the host copy if there is one. */
attnd_status_t buffer_poison(buffer_t *buffer, int64_t first, int64_t count);

/* Waits for the stream and refreshes `host`; sends `host`, once edited, back to the device. */
attnd_status_t buffer_fetch(buffer_t *buffer);
attnd_status_t buffer_push(const buffer_t *buffer);

/* Reads floating-point elements from the host copy if there is one. Otherwise recomputes those of
 * a random buffer, and copies those of any other from the device, so that checking a few rows of
 * a huge tensor is cheap. What cannot be copied reads as NaN. */
void buffer_read(const buffer_t *buffer, int64_t first, int64_t count, double *values);

static inline double buffer_at(const buffer_t *buffer, int64_t index) {
    double value;
    buffer_read(buffer, index, 1, &value);
    return value;
}

/* The device address of an element. */
static inline void *buffer_address(const buffer_t *buffer, int64_t index) {
    return (char *)buffer->data + (size_t)index * dtype_size(buffer->dtype);
}

END_C
