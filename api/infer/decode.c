/* From the JSON of an inference request to a call, in one pass and with no tree. */
#include "api/infer/codec.h"

#include <stdio.h>

enum { KEY_BYTES = 64 };

typedef struct {
    call_t *call;
    scan_t scan;
    char *binary; /* what no input has claimed of the body's binary part */
    size_t binary_bytes;
    bool binary_by_default;
    uint32_t listed_inputs, listed_outputs; /* sets of slots */
    const char *bound[MAX_OPERANDS];
} decoder_t;

/* ---- Objects with known keys ---- */

typedef struct {
    const char *const *keys;  /* ends with NULL */
    const char *kind, *owner; /* for messages: "field" of "q" */
    uint32_t seen, nulls;     /* sets of keys */
    int key;                  /* the latest one's place */
    attnd_status_t status;
} members_t;

static inline bool same(const char *a, const char *b) {
    return *a == *b && strcmp(a, b) == 0;
}

/* Continues the thread's error message with one more of the things that would work. */
static void suggest(const char *word, int *count) {
    set_last_error("%s%s %s", attnd_last_error(), (*count)++ ? "," : "; use one of", word);
}

static attnd_status_t suggest_all(const char *const *words, int count) {
    for (; *words; words++)
        suggest(*words, &count);
    return ATTND_INVALID_ARGUMENT;
}

static bool has_seen(const members_t *members, int key) {
    return members->seen >> key & 1;
}

/* Moves to the next member that is not null. False at the object's end, or on a failure. */
static bool next_member(scan_t *scan, members_t *members) {
    char key[KEY_BYTES];
    while (members->status == ATTND_OK && scan_member(scan, key, sizeof key)) {
        members->key = json_find_key(members->keys, key);
        if (members->key < 0) {
            set_last_error("%s has the unknown %s \"%s\"", members->owner, members->kind, key);
            members->status = suggest_all(members->keys, 0);
        } else if ((members->seen | members->nulls) >> members->key & 1) {
            members->status = INVALID("%s has the %s %s twice", members->owner, members->kind, key);
        } else if (scan_null(scan)) {
            members->nulls |= 1u << members->key;
        } else {
            members->seen |= 1u << members->key;
            return true;
        }
    }
    return false;
}

/* ---- Values ---- */

static bool read_scalar(scan_t *scan, const parameter_spec_t *spec, parameter_t *value) {
    double real;
    switch (spec->kind) {
    case IS_FLAG:
        return scan_bool(scan, &value->flag);
    case IS_UNSIGNED:
        return scan_unsigned(scan, &value->bits);
    case IS_INTEGER:
        return scan_integer(scan, &value->integer) && (double)value->integer >= spec->low &&
               (double)value->integer <= spec->high;
    default:
        if (!scan_number(scan, &real) || !(real >= spec->low && real <= spec->high))
            return false;
        value->real = (float)real;
        return true;
    }
}

static attnd_status_t read_name(decoder_t *d, const char *field, const char **name) {
    char text[NAME_MAX_LENGTH + 8];
    if (!scan_string(&d->scan, text, sizeof text))
        return scan_refuse(&d->scan, "a name in quotes", "%s", field);
    TRY(check_name(field, text));
    *name = arena_copy(d->call->arena, text, strlen(text));
    return *name ? ATTND_OK : ATTND_OUT_OF_MEMORY;
}

static attnd_status_t read_choice(scan_t *scan, const parameter_spec_t *spec, int64_t *choice) {
    char text[KEY_BYTES];
    if (!scan_string(scan, text, sizeof text))
        return scan_refuse(scan, "a string", "%s", spec->name);
    attnd_dtype_t dtype = dtype_parse(text);
    *choice = json_find_key(spec->choices, dtype ? attnd_dtype_name(dtype) : text);
    if (*choice >= 0)
        return ATTND_OK;
    set_last_error("%s is \"%s\"", spec->name, text);
    return suggest_all(spec->choices, 0);
}

/* `tensor` is the one that the parameter belongs to, or NULL. */
static attnd_status_t read_value(decoder_t *d, const parameter_spec_t *spec, const char *tensor,
                                 parameter_t *value) {
    value->is_given = true;
    if (spec->kind == IS_CACHE)
        return read_name(d, spec->name, &value->name);
    if (spec->kind == IS_CHOICE)
        return read_choice(&d->scan, spec, &value->integer);

    scan_t start = d->scan;
    if (read_scalar(&d->scan, spec, value))
        return ATTND_OK;
    char text[KEY_BYTES];
    snprintf(text, sizeof text, "a whole number from %.0f to %.0f", spec->low, spec->high);
    const char *wanted = spec->kind == IS_FLAG       ? "true or false"
                         : spec->kind == IS_UNSIGNED ? "a whole number from 0 to 2^64 - 1"
                         : spec->kind == IS_REAL     ? spec->wanted
                                                     : text;
    return scan_refuse(&start, wanted, "%s%s%s", spec->name, tensor ? " of " : "",
                       tensor ? tensor : "");
}

static attnd_status_t read_count(decoder_t *d, const char *key, const char *tensor, size_t *count) {
    const parameter_spec_t spec = {.name = key, .kind = IS_INTEGER, .high = JSON_MAX_INT};
    parameter_t value = {0};
    TRY(read_value(d, &spec, tensor, &value));
    *count = (size_t)value.integer;
    return ATTND_OK;
}

static attnd_status_t read_flag(decoder_t *d, const char *key, const char *tensor, bool *flag) {
    const parameter_spec_t spec = {.name = key, .kind = IS_FLAG};
    parameter_t value = {0};
    TRY(read_value(d, &spec, tensor, &value));
    *flag = value.flag;
    return ATTND_OK;
}

static bool read_dtype(scan_t *scan, attnd_dtype_t *dtype) {
    char text[KEY_BYTES];
    scan_t after = *scan;
    if (!scan_string(&after, text, sizeof text) || !(*dtype = dtype_parse(text)))
        return false;
    *scan = after;
    return true;
}

/* ---- Tensors ---- */

/* The slot of the tensor with this name whose flags, under `mask`, are `flags`; or -1. */
static int find_slot(const op_t *op, const char *name, unsigned mask, unsigned flags) {
    for (int slot = 0; slot < MAX_OPERANDS; slot++) {
        const tensor_spec_t *spec = &op->tensors[slot];
        if (spec->name && same(spec->name, name) && (spec->flags & mask) == flags)
            return slot;
    }
    return -1;
}

static attnd_status_t suggest_tensors(const op_t *op, unsigned mask, unsigned flags) {
    for (int slot = 0, count = 0; slot < MAX_OPERANDS; slot++)
        if (op->tensors[slot].name && (op->tensors[slot].flags & mask) == flags)
            suggest(op->tensors[slot].name, &count);
    return ATTND_INVALID_ARGUMENT;
}

/* Steps into an entry of `inputs` or `outputs`, having looked ahead for its name. */
static attnd_status_t enter_tensor(decoder_t *d, unsigned side, int *slot) {
    const op_t *op = d->call->op;
    const char *kind = side == OUTPUT ? "output" : "input";
    if (!scan_enter(&d->scan, SCAN_OBJECT))
        return scan_refuse(&d->scan, "an object with a name", "an entry of %ss", kind);
    scan_t ahead = d->scan;
    char name[KEY_BYTES];
    for (;; scan_skip(&ahead)) {
        if (!scan_member(&ahead, name, sizeof name))
            return INVALID("an entry of %ss has no name", kind);
        if (same(name, "name"))
            break;
    }
    if (!scan_string(&ahead, name, sizeof name))
        return scan_refuse(&ahead, "a string", "the name of an %s", kind);
    *slot = find_slot(op, name, OUTPUT, side);
    if (*slot < 0) {
        set_last_error("%s has no %s \"%s\"", op->name, kind, name);
        return suggest_tensors(op, OUTPUT, side);
    }
    uint32_t *listed = side == OUTPUT ? &d->listed_outputs : &d->listed_inputs;
    if (*listed >> *slot & 1)
        return INVALID("the %s %s is listed twice", kind, name);
    *listed |= 1u << *slot;
    return ATTND_OK;
}

static attnd_status_t set_carrier(argument_t *arg, const char *name, carrier_t carrier) {
    static const char *const ways[] = {
        [IN_JSON] = "data",
        [IN_BINARY] = "binary_data_size",
        [IN_REGION] = "shared_memory_region",
        [RESIDENT] = "a bind parameter",
    };
    if (arg->carrier != ABSENT)
        return INVALID("%s has both %s and %s; use one", name, ways[arg->carrier], ways[carrier]);
    arg->carrier = carrier;
    return ATTND_OK;
}

/* An input's binary_data_size is left in its `bytes`. */
static attnd_status_t read_tensor_parameters(decoder_t *d, int slot) {
    enum { BINARY, REGION, REGION_BYTES, REGION_OFFSET };
#define REGION_KEYS "shared_memory_region", "shared_memory_byte_size", "shared_memory_offset"
    static const char *const input_keys[] = {"binary_data_size", REGION_KEYS, NULL};
    static const char *const output_keys[] = {"binary_data", REGION_KEYS, NULL};
    argument_t *arg = &d->call->args[slot];
    const char *name = slot_name(d->call, slot);
    bool is_output = d->call->op->tensors[slot].flags & OUTPUT, as_binary = false;
    if (!scan_enter(&d->scan, SCAN_OBJECT))
        return scan_refuse(&d->scan, "an object", "parameters of %s", name);

    members_t members = {
        .keys = is_output ? output_keys : input_keys, .kind = "parameter", .owner = name};
    while (next_member(&d->scan, &members)) {
        const char *key = members.keys[members.key];
        if (members.key == REGION)
            TRY(read_name(d, key, &arg->name));
        else if (members.key != BINARY)
            TRY(read_count(d, key, name,
                           members.key == REGION_BYTES ? &arg->region_bytes : &arg->region_offset));
        else
            TRY(is_output ? read_flag(d, key, name, &as_binary)
                          : read_count(d, key, name, &arg->bytes));
    }
    TRY(members.status);

    if (members.seen >> REGION) {
        if (!has_seen(&members, REGION) || !has_seen(&members, REGION_BYTES))
            return INVALID("%s needs both shared_memory_region and shared_memory_byte_size", name);
        TRY(set_carrier(arg, name, IN_REGION));
    }
    if (has_seen(&members, BINARY) && !is_output)
        return set_carrier(arg, name, IN_BINARY);
    if (has_seen(&members, BINARY) && arg->carrier == ABSENT)
        arg->carrier = as_binary ? IN_BINARY : IN_JSON;
    return ATTND_OK;
}

/* Holds the size that was stated to the one that the type and shape give. */
static attnd_status_t size_input(decoder_t *d, int slot) {
    argument_t *arg = &d->call->args[slot];
    const char *name = slot_name(d->call, slot);
    size_t stated = arg->carrier == IN_BINARY ? arg->bytes : arg->region_bytes;
    if (arg->carrier == ABSENT)
        return INVALID("%s has no data, binary_data_size or shared_memory_region", name);
    if (!dtype_tensor_bytes(arg->type.dtype, arg->type.sides, arg->type.rank, &arg->bytes))
        return refuse_shape(d->call, slot, "no memory holds that");
    arg->count = (int64_t)(arg->bytes / dtype_size(arg->type.dtype));
    if (arg->carrier != IN_JSON && stated != arg->bytes)
        return refuse_shape(
            d->call, slot, "in %s that is %zu bytes, but its %s is %zu",
            attnd_dtype_name(arg->type.dtype), arg->bytes,
            arg->carrier == IN_BINARY ? "binary_data_size" : "shared_memory_byte_size", stated);
    if (arg->carrier != IN_BINARY)
        return ATTND_OK;
    if (arg->bytes > d->binary_bytes)
        return INVALID("%s needs %zu bytes, but only %zu are left of those after "
                       "Inference-Header-Content-Length",
                       name, arg->bytes, d->binary_bytes);
    arg->host = d->binary;
    d->binary += arg->bytes;
    d->binary_bytes -= arg->bytes;
    return ATTND_OK;
}

static attnd_status_t read_input(decoder_t *d) {
    enum { NAME, DATATYPE, SHAPE, PARAMETERS, DATA };
    static const char *const keys[] = {"name", "datatype", "shape", "parameters", "data", NULL};
    int slot = 0;
    TRY(enter_tensor(d, 0, &slot));
    argument_t *arg = &d->call->args[slot];
    const char *name = slot_name(d->call, slot);
    scan_t *scan = &d->scan, data = {0};
    size_t data_bytes = 0;

    members_t members = {.keys = keys, .kind = "field", .owner = name};
    while (next_member(scan, &members)) {
        if (members.key == NAME) {
            scan_skip(scan);
        } else if (members.key == DATATYPE) {
            if (!read_dtype(scan, &arg->type.dtype))
                return scan_refuse(scan, "a type such as FP16, BF16, FP32 or INT32",
                                   "datatype of %s", name);
        } else if (members.key == SHAPE) {
            if (!scan_sizes(scan, arg->type.sides, TENSOR_MAX_RANK, &arg->type.rank))
                return scan_refuse(scan, "at most 8 whole numbers, none negative", "shape of %s",
                                   name);
        } else if (members.key == PARAMETERS) {
            TRY(read_tensor_parameters(d, slot));
        } else {
            TRY(set_carrier(arg, name, IN_JSON));
            data = *scan;
            data_bytes = scan_skip(scan);
        }
    }
    TRY(members.status);
    for (int key = DATATYPE; key <= SHAPE; key++)
        if (!has_seen(&members, key))
            return INVALID("%s has no %s", name, keys[key]);
    TRY(size_input(d, slot));
    return data.at ? infer_decode_data(d->call->arena, data, data_bytes, name, arg) : ATTND_OK;
}

static attnd_status_t read_output(decoder_t *d) {
    enum { NAME, PARAMETERS };
    static const char *const keys[] = {"name", "parameters", NULL};
    int slot = 0;
    TRY(enter_tensor(d, OUTPUT, &slot));
    d->call->replied[d->call->num_replied++] = slot;
    members_t members = {.keys = keys, .kind = "field", .owner = slot_name(d->call, slot)};
    while (next_member(&d->scan, &members)) {
        if (members.key == NAME)
            scan_skip(&d->scan);
        else
            TRY(read_tensor_parameters(d, slot));
    }
    return members.status;
}

static attnd_status_t read_list(decoder_t *d, const char *field,
                                attnd_status_t (*read)(decoder_t *)) {
    if (!scan_enter(&d->scan, SCAN_ARRAY))
        return scan_refuse(&d->scan, "an array", "%s", field);
    while (scan_next(&d->scan))
        TRY(read(d));
    return ATTND_OK;
}

/* ---- The request's parameters ---- */

enum { BINARY_DATA_OUTPUT, BATCH_INVARIANT, TIMEOUT };
static const char *const common_keys[] = {
    "binary_data_output", "batch_invariant", "timeout",      "priority",
    "sequence_id",        "sequence_start",  "sequence_end", NULL,
};

static attnd_status_t given_twice(const char *key) {
    return INVALID("the parameter %s is given twice", key);
}

static attnd_status_t read_common_parameter(decoder_t *d, int which) {
    const char *key = common_keys[which];
    if (which == BINARY_DATA_OUTPUT)
        return read_flag(d, key, NULL, &d->binary_by_default);
    if (which == BATCH_INVARIANT)
        return read_flag(d, key, NULL, &d->call->batch_invariant);
    if (which == TIMEOUT)
        return read_count(d, key, NULL, &d->call->timeout_us);
    scan_skip(&d->scan); /* the protocol's own, which clients send unasked */
    return ATTND_OK;
}

static attnd_status_t read_binding(decoder_t *d, const char *key, const char *tensor) {
    const op_t *op = d->call->op;
    int slot = find_slot(op, tensor, REPLY_ONLY, 0);
    if (slot < 0) {
        set_last_error("%s names nothing that %s can bind", key, op->name);
        return suggest_tensors(op, REPLY_ONLY, 0);
    }
    return d->bound[slot] ? given_twice(key) : read_name(d, key, &d->bound[slot]);
}

static attnd_status_t read_reinterpretation(decoder_t *d, const char *key, const char *input) {
    const op_t *op = d->call->op;
    int slot = find_slot(op, input, OUTPUT, 0);
    if (slot < 0) {
        set_last_error("%s names no input of %s", key, op->name);
        return suggest_tensors(op, OUTPUT, 0);
    }
    if (d->call->args[slot].read_as)
        return given_twice(key);
    if (!read_dtype(&d->scan, &d->call->args[slot].read_as))
        return scan_refuse(&d->scan, "FP8_E4M3 or BF16", "%s", key);
    return ATTND_OK;
}

static const char *after_prefix(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

static attnd_status_t read_parameter(decoder_t *d, const char *key, uint32_t *seen_common) {
    const parameter_spec_t *specs = d->call->op->parameters;
    parameter_t *values = d->call->parameters;
    int count = 0;
    for (; count < MAX_PARAMETERS && specs[count].name; count++)
        if (same(specs[count].name, key))
            return values[count].is_given ? given_twice(key)
                                          : read_value(d, &specs[count], NULL, &values[count]);
    int common = json_find_key(common_keys, key);
    if (common >= 0 && *seen_common >> common & 1)
        return given_twice(key);
    if (common >= 0) {
        *seen_common |= 1u << common;
        return read_common_parameter(d, common);
    }
    const char *tensor;
    if ((tensor = after_prefix(key, "bind.")))
        return read_binding(d, key, tensor);
    if ((tensor = after_prefix(key, "datatype.")))
        return read_reinterpretation(d, key, tensor);

    set_last_error("%s has no parameter \"%s\"", d->call->op->name, key);
    for (int i = 0, listed = 0; i < count; i++)
        suggest(specs[i].name, &listed);
    return suggest_all(CHOICES("bind.<tensor>", "datatype.<input>", "batch_invariant", "timeout"),
                       count);
}

static attnd_status_t read_parameters(decoder_t *d) {
    if (!scan_enter(&d->scan, SCAN_OBJECT))
        return scan_refuse(&d->scan, "an object", "parameters");
    char key[KEY_BYTES];
    uint32_t seen_common = 0;
    while (scan_member(&d->scan, key, sizeof key))
        TRY(read_parameter(d, key, &seen_common));
    return ATTND_OK;
}

/* ---- The whole ---- */

static attnd_status_t read_id(decoder_t *d) {
    const char *json = d->scan.at;
    if (*json != '"')
        return scan_refuse(&d->scan, "a string", "id");
    d->call->id = arena_copy(d->call->arena, json, scan_skip(&d->scan));
    return d->call->id ? ATTND_OK : ATTND_OUT_OF_MEMORY;
}

/* KServe's client repeats in the body what the path says. */
static attnd_status_t read_repeated(decoder_t *d, const char *field, const char *in_path) {
    char text[KEY_BYTES], wanted[KEY_BYTES * 2];
    scan_t start = d->scan;
    if (scan_string(&d->scan, text, sizeof text) && (!*text || same(text, in_path)))
        return ATTND_OK;
    snprintf(wanted, sizeof wanted, "\"%s\", as the path does, or leave it out", in_path);
    return scan_refuse(&start, wanted, "%s", field);
}

static attnd_status_t apply_bindings(decoder_t *d) {
    call_t *call = d->call;
    for (int slot = 0; slot < MAX_OPERANDS; slot++) {
        if (!d->bound[slot])
            continue;
        argument_t *arg = &call->args[slot];
        bool is_output = call->op->tensors[slot].flags & OUTPUT;
        for (int other = 0; other < slot && is_output; other++)
            if (d->bound[other] && call->op->tensors[other].flags & OUTPUT &&
                same(d->bound[other], d->bound[slot]))
                return INVALID("bind.%s and bind.%s both name %s; give each output its own name",
                               slot_name(call, other), slot_name(call, slot), d->bound[slot]);
        if (is_output && arg->carrier != IN_REGION)
            arg->carrier = ABSENT; /* clients send binary_data for every output they list */
        TRY(set_carrier(arg, slot_name(call, slot), RESIDENT));
        arg->name = d->bound[slot];
    }
    return ATTND_OK;
}

/* Settles which outputs the reply has, and in what form. */
static attnd_status_t choose_outputs(decoder_t *d) {
    call_t *call = d->call;
    for (int slot = 0; slot < MAX_OPERANDS && !d->listed_outputs; slot++)
        if ((call->op->tensors[slot].flags & (OUTPUT | OPTIONAL)) == OUTPUT)
            call->replied[call->num_replied++] = slot;
    int kept = 0;
    for (int i = 0; i < call->num_replied; i++) {
        int slot = call->replied[i];
        argument_t *arg = &call->args[slot];
        if (arg->carrier == IN_REGION && call->op->tensors[slot].flags & REPLY_ONLY)
            return INVALID("%s cannot go to shared memory; take it in the reply",
                           slot_name(call, slot));
        if (arg->carrier == ABSENT)
            arg->carrier = d->binary_by_default ? IN_BINARY : IN_JSON;
        if (arg->carrier != RESIDENT)
            call->replied[kept++] = slot;
    }
    call->num_replied = kept;
    return ATTND_OK;
}

attnd_status_t infer_decode(call_t *call, char *body, size_t json_bytes, size_t body_bytes) {
    enum { INPUTS, PARAMETERS, OUTPUTS, ID, MODEL_NAME, MODEL_VERSION };
    static const char *const keys[] = {"inputs",     "parameters",    "outputs", "id",
                                       "model_name", "model_version", NULL};
    decoder_t d = {.call = call, .binary_bytes = body_bytes - json_bytes};
    TRY(scan_open(&d.scan, "the request", body, json_bytes));
    d.binary = body + json_bytes;
    scan_enter(&d.scan, SCAN_OBJECT);
    members_t members = {.keys = keys, .kind = "field", .owner = "the request"};
    while (next_member(&d.scan, &members)) {
        if (members.key == INPUTS || members.key == OUTPUTS)
            TRY(read_list(&d, keys[members.key], members.key == INPUTS ? read_input : read_output));
        else if (members.key >= MODEL_NAME)
            TRY(read_repeated(&d, keys[members.key],
                              members.key == MODEL_NAME ? call->op->name : "1"));
        else
            TRY(members.key == PARAMETERS ? read_parameters(&d) : read_id(&d));
    }
    TRY(members.status);
    if (d.binary_bytes)
        return INVALID("the body has %zu bytes more than its JSON and every binary_data_size",
                       d.binary_bytes);
    for (int i = 0; i < MAX_PARAMETERS; i++)
        if (call->op->parameters[i].is_required && !call->parameters[i].is_given)
            return INVALID("%s needs the parameter %s", call->op->name,
                           call->op->parameters[i].name);
    TRY(apply_bindings(&d));
    return choose_outputs(&d);
}
