/* Devices, plans and launches: what all ops share.
 *
 * Most ops are two calls.
 *
 *   attnd_<op>_plan  Host work only. Checks a problem (types, sizes and lengths, in host memory,
 *                    all copied) and turns it into a table of balanced work.
 *   attnd_<op>_run   Launches on device pointers. It neither allocates nor synchronises, so it can
 *                    be captured in a CUDA graph. On the CPU it returns when the work is done.
 *
 * Between them the caller copies the plan's table to the device. One plan serves any number of
 * runs, such as the layers of a model.
 *
 * Initialise every struct: a zeroed field means its default, and later releases append fields.
 * Strides count elements, and 0 means packed. The last dimension of a tensor is always packed.
 * Pointers and strides must be multiples of 16 bytes unless an op says otherwise. Indices that live
 * in device memory are trusted. */
#ifndef ATTND_RUNTIME_H
#define ATTND_RUNTIME_H

#include <attnd/base.h>

/* ---- Devices. Any thread may use one. ---- */

typedef struct attnd_device attnd_device_t;

/* `name` is "auto" (or NULL), "cpu", "cuda" or "cuda:N"; `kernels` is "auto" (or NULL) or
 * "portable". A GPU must be the calling thread's current CUDA device during a run; opening it
 * makes it so for this thread. */
ATTND_API attnd_status_t attnd_device_open(const char *name, const char *kernels,
                                           attnd_device_t **device);
ATTND_API void attnd_device_close(attnd_device_t *device);

/* The first kernel family that the device tries: "sm90", "portable" or "cpu". */
ATTND_API const char *attnd_device_family(const attnd_device_t *device);

/* Conveniences for a program with no CUDA code of its own. A stream is a cudaStream_t, NULL for
 * the default stream and on the CPU. attnd_copy goes in any direction, in stream order. */
ATTND_API attnd_status_t attnd_malloc(const attnd_device_t *device, size_t bytes, void **memory);
ATTND_API void attnd_free(const attnd_device_t *device, void *memory);
ATTND_API attnd_status_t attnd_copy(const attnd_device_t *device, void *to, const void *from,
                                    size_t bytes, void *stream);
ATTND_API attnd_status_t attnd_synchronize(const attnd_device_t *device, void *stream);

/* ---- Plans. One thread at a time may use one; planning again reuses its memory. ---- */

typedef struct attnd_plan attnd_plan_t;

typedef struct attnd_plan_options {
    /* Attention: a sequence's bits do not depend on the other sequences of its batch. */
    bool batch_invariant;
    /* Attention: the launches depend on the problem's scalars alone, not on its arrays, so a
     * captured run serves new lengths once a new table is copied over the old one. The table and
     * workspace sizes of the newest plan must fit the captured buffers. */
    bool replayable;
    /* Cut long work into slices of about this many microseconds; 0 for one slice. */
    int32_t slice_us;
} attnd_plan_options_t;

typedef struct attnd_plan_info {
    const char *kernel;     /* starts with the family's name; static storage */
    const void *table;      /* host memory, valid until the next planning call */
    size_t table_bytes;     /* may be 0 */
    size_t workspace_bytes; /* may be 0 */
    int32_t num_slices;     /* at least 1 */
} attnd_plan_info_t;

ATTND_API attnd_status_t attnd_plan_create(const attnd_device_t *device, attnd_plan_t **plan);
ATTND_API void attnd_plan_destroy(attnd_plan_t *plan);

/* Empties the plan, and applies to every later planning call. */
ATTND_API void attnd_plan_configure_sized(attnd_plan_t *plan, const attnd_plan_options_t *options,
                                          size_t size);
static inline void attnd_plan_configure(attnd_plan_t *plan, const attnd_plan_options_t *options) {
    attnd_plan_configure_sized(plan, options, sizeof *options);
}

/* Describes the latest successful planning call. The plan owns the result. */
ATTND_API const attnd_plan_info_t *attnd_plan_info(const attnd_plan_t *plan);

typedef struct attnd_launch {
    void *stream;
    /* The plan's table in device memory, 256-byte aligned. It may hold counters, which a run
     * leaves as it found them, so runs that share a copy must not overlap. */
    void *table;
    /* Device memory of the plan's workspace_bytes, 256-byte aligned. It holds nothing between runs,
     * so the plans of one stream can share one. */
    void *workspace;
    /* 0 runs everything. Otherwise run slices 1 to num_slices in order, on the same workspace. */
    int32_t slice;
    /* If not NULL, zeroed device memory into which the profiling build of the kernel records its
     * events (the sm90 family's mla, prefill, grouped_gemm and gated_delta; others leave it 0). */
    void *profile;
    size_t profile_bytes;
    /* Lengths on the device: an earlier run, such as the previous layer's, has filled this copy of
     * the table from the same lengths and page table, so the planning kernel is left out. */
    bool reuse_table;
    uint8_t reserved[7];
} attnd_launch_t;

/* ---- Views of device memory. ---- */

/* [tokens, heads, dim] */
typedef struct attnd_rows {
    void *data;
    int64_t token_stride, head_stride;
} attnd_rows_t;

/* [pages, page_size, heads, dim]. Strides let one 576-wide pool serve as both of MLA's. */
typedef struct attnd_pool {
    void *data;
    int64_t page_stride, token_stride, head_stride;
} attnd_pool_t;

/* ---- The three signatures of ops. ----
 *
 * Each is an inline function over an exported <name>_sized, which it tells how large the caller's
 * structs are. The library takes fields that the caller lacks as zero, and refuses a call that sets
 * one that the library lacks. A struct that is nested in another never grows. */

#define ATTND_PLAN_FUNCTION(name, type)                                                            \
    ATTND_API attnd_status_t name##_sized(attnd_plan_t *plan, const type *problem, size_t size);   \
    static inline attnd_status_t name(attnd_plan_t *plan, const type *problem) {                   \
        return name##_sized(plan, problem, sizeof *problem);                                       \
    }                                                                                              \
    struct attnd_plan /* takes the semicolon */

#define ATTND_RUN_FUNCTION(name, type)                                                             \
    ATTND_API attnd_status_t name##_sized(const attnd_plan_t *plan, const type *tensors,           \
                                          size_t size, const attnd_launch_t *launch,               \
                                          size_t launch_size);                                     \
    static inline attnd_status_t name(const attnd_plan_t *plan, const type *tensors,               \
                                      const attnd_launch_t *launch) {                              \
        return name##_sized(plan, tensors, sizeof *tensors, launch, sizeof *launch);               \
    }                                                                                              \
    struct attnd_plan

/* For an op with no plan. */
#define ATTND_DIRECT_FUNCTION(name, type)                                                          \
    ATTND_API attnd_status_t name##_sized(const attnd_device_t *device, const type *arguments,     \
                                          size_t size, void *stream);                              \
    static inline attnd_status_t name(const attnd_device_t *device, const type *arguments,         \
                                      void *stream) {                                              \
        return name##_sized(device, arguments, sizeof *arguments, stream);                         \
    }                                                                                              \
    struct attnd_plan

#endif
