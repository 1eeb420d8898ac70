/* What makes attnd_faulty differ from attnd. The linker puts these wrappers round MLA's launch
 * and that of fill=normal.
 *
 * $FAIL_ALLOCATION makes that allocation of the process fail, counting from 1. Each line of
 * standard input is a command, answered on standard output with the number of launches that are
 * held:
 *
 *   hold     launches wait
 *   release  they go on
 *   break    they fail, and the device stays broken
 *   count    changes nothing
 *
 * A normal exit prints the blocks that leaked, and 1 if the failing allocation was never reached.
 */
#include "core/alloc.h"
#include "kernels/device/device.h"

#include <attnd/attnd.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
__typeof__(attnd_mla_run_sized) __real_attnd_mla_run_sized, __wrap_attnd_mla_run_sized;
__typeof__(attnd_synchronize) __real_attnd_synchronize, __wrap_attnd_synchronize;
__typeof__(device_fill_normal) __real_device_fill_normal, __wrap_device_fill_normal;

static atomic_bool is_holding, is_broken;
static atomic_int num_held;

static attnd_status_t broken_device(void) {
    return FAIL(ATTND_DEVICE_ERROR, "an injected fault");
}

static void wait_while_held(void) {
    num_held++;
    while (is_holding && !is_broken)
        usleep(500);
    num_held--;
}

attnd_status_t __wrap_device_fill_normal(const attnd_device_t *device, void *memory,
                                         attnd_dtype_t dtype, int64_t count, uint64_t seed,
                                         float scale, void *stream) {
    wait_while_held();
    return __real_device_fill_normal(device, memory, dtype, count, seed, scale, stream);
}

attnd_status_t __wrap_attnd_mla_run_sized(const attnd_plan_t *plan,
                                          const attnd_mla_tensors_t *tensors, size_t size,
                                          const attnd_launch_t *launch, size_t launch_size) {
    wait_while_held();
    return is_broken ? broken_device()
                     : __real_attnd_mla_run_sized(plan, tensors, size, launch, launch_size);
}

attnd_status_t __wrap_attnd_synchronize(const attnd_device_t *device, void *stream) {
    return is_broken ? broken_device() : __real_attnd_synchronize(device, stream);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* A command is known by its first letter. */
static void *obey(void *unused) {
    for (char line[16]; read(STDIN_FILENO, line, sizeof line) > 0;) {
        is_holding = line[0] == 'h' || (is_holding && line[0] != 'r');
        is_broken = is_broken || line[0] == 'b';
        dprintf(STDOUT_FILENO, "%d\n", num_held);
    }
    return unused;
}

__attribute__((constructor)) static void begin(void) {
    const char *nth = getenv("FAIL_ALLOCATION");
    mem_fail_nth(nth ? strtoll(nth, NULL, 10) : 0);
    pthread_t thread;
    if (pthread_create(&thread, NULL, obey, NULL) == 0)
        pthread_detach(thread);
}

__attribute__((destructor)) static void end(void) {
    dprintf(STDOUT_FILENO, "%" PRId64 " %d\n", mem_live_blocks(), mem_failure_pending());
}
