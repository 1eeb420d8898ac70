/* An op's one description, and a call of it.
 *
 * The description drives decoding, the checks of types and shapes, the model's metadata and the
 * reply. The op's own code adds the rules that a table cannot hold, and plans and runs a batch. */
#pragma once

#include "core/arena.h"
#include "core/dtype.h"
#include "scheduler/batch.h"

typedef struct call call_t;

/* ---- Descriptions ---- */

/* A side of a shape is a positive constant, ANY, or one of these axes, which has the same size
 * wherever it occurs in a call. */
#define AXES(X)                                                                                    \
    X(TOKENS, "tokens")                                                                            \
    X(KV_TOKENS, "kv_tokens")                                                                      \
    X(SEQUENCES, "batch")                                                                          \
    X(LONGEST, "longest")                                                                          \
    X(HEADS, "heads")                                                                              \
    X(KV_HEADS, "kv_heads")                                                                        \
    X(VALUE_HEADS, "v_heads")                                                                      \
    X(HEAD_DIM, "head_dim")                                                                        \
    X(KEY_DIM, "head_dim_k")                                                                       \
    X(VALUE_DIM, "head_dim_v")                                                                     \
    X(LATENT_DIM, "latent_dim")                                                                    \
    X(ROPE_DIM, "rope_dim")                                                                        \
    X(PAGES, "pages")                                                                              \
    X(PAGE_SLOTS, "page_size")                                                                     \
    X(PARTS, "parts")                                                                              \
    X(EXPERTS, "experts")                                                                          \
    X(TOP_K, "top_k")                                                                              \
    X(EXTRA_TOP_K, "extra_top_k")                                                                  \
    X(EXTRA_PAGES, "extra_pages")                                                                  \
    X(EXTRA_PAGE_SLOTS, "extra_page_size")                                                         \
    X(HIDDEN, "hidden")                                                                            \
    X(INNER, "intermediate")                                                                       \
    X(CHANNELS, "channels")

#define AXIS_ENUMERATOR(axis, name) axis,
enum { NUM_AXES = 0 AXES(COUNT_ONE) };
typedef enum { ANY = -1 - NUM_AXES, AXES(AXIS_ENUMERATOR) } axis_t;

enum {
    OPTIONAL = 1 << 0,   /* an input that may be absent; an output that is computed on request */
    OUTPUT = 1 << 1,     /* otherwise an input */
    MAIN_TYPE = 1 << 2,  /* all such tensors of a call have one type */
    INDICES = 1 << 3,    /* copied to the host as int32_t, for the op to check and stage */
    WIDE = 1 << 4,       /* with INDICES: as int64_t */
    SHARED = 1 << 5,     /* the same for all jobs of a launch, where others are joined */
    REPLY_ONLY = 1 << 6, /* an output that the op's `finish` remakes on the host */
    ANY_RANK = 1 << 7,   /* the shape is only the usual one, and the op checks it */
    IN_PLACE = 1 << 8,   /* with INDICES: a resident INT32 tensor is not copied */
};

enum { SPEC_MAX_RANK = 4, MAX_PARAMETERS = 8, MAX_BATCH_SIZE = 1 << 20 };

typedef struct {
    const char *name;
    uint32_t dtypes;
    int32_t shape[SPEC_MAX_RANK]; /* ends at the first 0; if empty, the op checks the shape */
    unsigned flags;
} tensor_spec_t;

typedef enum { IS_FLAG, IS_INTEGER, IS_UNSIGNED, IS_REAL, IS_CACHE, IS_CHOICE } parameter_kind_t;

typedef struct {
    const char *name;
    parameter_kind_t kind;
    double low, high;           /* integers and reals; both included */
    const char *const *choices; /* ends with NULL */
    const char *wanted;         /* what would work, for a real */
    bool is_required;
} parameter_spec_t;

#define CHOICES(...) ((const char *const[]){__VA_ARGS__, NULL})

/* A tensor's place in `tensors` is its slot in the job. Unused rows have no name. */
typedef struct {
    const char *name;
    tensor_spec_t tensors[MAX_OPERANDS];
    parameter_spec_t parameters[MAX_PARAMETERS];
    size_t settings_bytes;
    /* Any thread, once types and shapes fit the table. Checks all else, every index included; sets
     * the axes that only outputs have, the settings, and the job's cost. */
    attnd_status_t (*check)(call_t *call);
    op_runner_t runner;
    /* Off the loop, after a call that has a REPLY_ONLY output. */
    attnd_status_t (*finish)(call_t *call);
} op_t;

enum { NUM_OPS = 12 };
extern const op_t *const ops[NUM_OPS];

/* The op's place in `ops`; ATTND_NOT_FOUND lists them all. */
attnd_status_t op_find(const char *name, int *index);

int spec_rank(const tensor_spec_t *spec);

/* ---- Calls ---- */

/* How a tensor travels. */
typedef enum { ABSENT, IN_JSON, IN_BINARY, IN_REGION, RESIDENT } carrier_t;

typedef struct {
    carrier_t carrier;
    attnd_dtype_t read_as; /* datatype.<input> */
    tensor_type_t type;
    int64_t count; /* elements */
    size_t bytes;
    char *host;       /* IN_JSON and IN_BINARY */
    const char *name; /* of the region or the resident tensor */
    void *object;     /* that region or tensor, held */
    size_t region_offset, region_bytes;
    union {
        int32_t *indices;
        int64_t *wide;
    };
} argument_t;

typedef struct {
    bool is_given;
    union { /* zero unless given */
        bool flag;
        int64_t integer; /* or a choice's place */
        uint64_t bits;
        float real;
        const char *name;
    };
} parameter_t;

struct call {
    const op_t *op;
    arena_t *arena;
    job_t *job;     /* from `check` on */
    cache_t *cache; /* that the parameter "cache" names, held */
    argument_t args[MAX_OPERANDS];
    parameter_t parameters[MAX_PARAMETERS];

    /* Outputs in the order of the reply. */
    int replied[MAX_OPERANDS], num_replied;
    const char *id; /* as JSON, or NULL */
    size_t timeout_us;
    bool batch_invariant;

    attnd_dtype_t dtype; /* of the MAIN_TYPE tensors */
    int32_t sizes[NUM_AXES];
    /* The op's own, zeroed. Calls with the same bytes here may share a launch, if `may_merge`. */
    void *settings;
    bool may_merge;
};

/* After `check`: gives the job all that its worker needs of the call, but for the operands' places.
 */
void call_fill_job(const call_t *call);

/* The size of an axis in a call or its job, which may be assigned to. */
#define SIZE(call, axis) ((call)->sizes[(axis) + NUM_AXES])

static inline bool call_has(const call_t *call, int slot) {
    return call->args[slot].carrier != ABSENT;
}

/* Whether an index tensor stays in the device's memory, where the op must check it. */
static inline bool call_reads_in_place(const call_t *call, int slot) {
    return call->op->tensors[slot].flags & IN_PLACE && call->args[slot].carrier == RESIDENT &&
           call->args[slot].type.dtype == ATTND_INT32;
}

static inline const char *slot_name(const call_t *call, int slot) {
    return call->op->tensors[slot].name;
}

/* ---- Applying the table (shapes.c) ---- */

/* Checks that the inputs are there, with fitting types and shapes, and learns the axes. */
attnd_status_t call_check_inputs(call_t *call);

/* Gives an output its shape, its size and, unless the op chose one, its type. */
attnd_status_t call_shape_output(call_t *call, int slot);

/* Fails with "<tensor> has shape [...]; <advice>". */
attnd_status_t refuse_shape(const call_t *call, int slot, const char *advice, ...)
    PRINTF_LIKE(3, 4);
