/* A fixture: the device, plan and memory of one case of a kernel test or a benchmark.
 *
 * The fixture owns everything that it hands out until fixture_clear, so a case needs no clean-up:
 *
 *     TRY(buffer_random(fixture, &q, ATTND_FP16, count, 1));
 *     TRY(buffer_poisoned(fixture, &o, ATTND_FP16, count));
 *     TRY(attnd_mla_plan(fixture->plan, &problem));
 *     TRY(fixture_load_plan(fixture));
 *     TRY(attnd_mla_run(fixture->plan, &tensors, &fixture->launch));
 *     TRY(buffer_fetch(&o));
 *
 * All device work goes to fixture->launch.stream. One thread uses a fixture. */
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
    bool isolated; /* until fixture_clear, fixture_load_plan leaves no memory beside any buffer */
    struct fixture_block *blocks;
} fixture_t;

/* `device` and `kernels` are those of attnd_device_open. fixture_close accepts a half-open fixture.
 */
attnd_status_t fixture_open(fixture_t *fixture, const char *device, const char *kernels);
void fixture_close(fixture_t *fixture);

/* Ends a case: frees its memory, resets the plan's options, and fails if the device did or if
 * anything wrote into a guard. */
attnd_status_t fixture_clear(fixture_t *fixture);

attnd_status_t fixture_wait(const fixture_t *fixture);

/* Gives fixture->launch a fresh copy of the plan's table and a poisoned workspace. */
attnd_status_t fixture_load_plan(fixture_t *fixture);

/* Zeroed host memory: `TRY(FIXTURE_ARRAY(fixture, lengths, batch_size));` */
attnd_status_t fixture_array(fixture_t *fixture, void *items, size_t count, size_t item_bytes);
#define FIXTURE_ARRAY(fixture, items, count)                                                       \
    fixture_array(fixture, &(items), (size_t)(count), sizeof *(items))

/* The `count` + 1 running sums of `lengths`, from 0. */
attnd_status_t fixture_indptr(fixture_t *fixture, const int32_t *lengths, int32_t count,
                              int32_t **indptr);

/* ---- Device buffers. Poison is the byte 0xFF: NaN in every floating type, -1 in integers. ---- */

typedef struct {
    fixture_t *fixture;
    attnd_dtype_t dtype;
    int64_t count;
    void *data; /* on the device, 256-byte aligned */
    void *host; /* NULL until buffer_fetch */
    uint64_t seed;
    float scale; /* 0 unless the buffer is random */
} buffer_t;

attnd_status_t buffer_poisoned(fixture_t *fixture, buffer_t *buffer, attnd_dtype_t dtype,
                               int64_t count);
attnd_status_t buffer_from(fixture_t *fixture, buffer_t *buffer, attnd_dtype_t dtype, int64_t count,
                           const void *values);
/* Near-normal values of deviation `scale`, made on the device. */
attnd_status_t buffer_random(fixture_t *fixture, buffer_t *buffer, attnd_dtype_t dtype,
                             int64_t count, float scale);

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
