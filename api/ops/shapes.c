/* Holds a call's tensors to the types and shapes in its op's table. */
#include "api/ops/op.h"

#include "core/text.h"
#include "kernels/common/check.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define AXIS_NAME(axis, name) name,
static const char *const axis_names[NUM_AXES] = {AXES(AXIS_NAME)};

/* Which input has set each axis, and the main type; -1 for none yet. */
typedef struct {
    int8_t axes[NUM_AXES], dtype;
} origins_t;

static shape_text_t spec_text(const tensor_spec_t *spec) {
    shape_text_t shape;
    text_t text = text_within(shape.text, sizeof shape.text);
    text_add(&text, "[");
    for (int i = 0; i < spec_rank(spec); i++) {
        int32_t side = spec->shape[i];
        text_add(&text, i ? ", " : "");
        if (side > 0)
            text_add_int(&text, side);
        else
            text_add(&text, side == ANY ? "n" : axis_names[side + NUM_AXES]);
    }
    text_add(&text, "]");
    return shape;
}

attnd_status_t refuse_shape(const call_t *call, int slot, const char *advice, ...) {
    char text[ERROR_MESSAGE_BYTES];
    va_list args;
    va_start(args, advice);
    vsnprintf(text, sizeof text, advice, args);
    va_end(args);
    return INVALID("%s has shape %s; %s", slot_name(call, slot),
                   shape_text(&call->args[slot].type).text, text);
}

static attnd_status_t reinterpret(argument_t *arg, const char *name) {
    attnd_dtype_t sent = arg->type.dtype, meant = arg->read_as;
    if (meant != sent && !(sent == ATTND_UINT8 && meant == ATTND_FP8_E4M3) &&
        !(sent == ATTND_UINT16 && meant == ATTND_BF16))
        return INVALID("datatype.%s is %s, but %s is %s; it reads UINT8 as FP8_E4M3, or UINT16 as "
                       "BF16",
                       name, attnd_dtype_name(meant), name, attnd_dtype_name(sent));
    arg->type.dtype = meant;
    return ATTND_OK;
}

static attnd_status_t check_type(call_t *call, int slot, origins_t *origins) {
    const tensor_spec_t *spec = &call->op->tensors[slot];
    argument_t *arg = &call->args[slot];
    if (arg->read_as)
        TRY(reinterpret(arg, spec->name));
    TRY(check_dtype(spec->name, arg->type.dtype, spec->dtypes));
    if (!(spec->flags & MAIN_TYPE) || arg->type.dtype == call->dtype)
        return ATTND_OK;
    if (origins->dtype >= 0)
        return INVALID("%s is %s; use %s, as %s does", spec->name,
                       attnd_dtype_name(arg->type.dtype), attnd_dtype_name(call->dtype),
                       slot_name(call, origins->dtype));
    origins->dtype = (int8_t)slot;
    call->dtype = arg->type.dtype;
    return ATTND_OK;
}

static attnd_status_t check_shape(call_t *call, int slot, origins_t *origins) {
    const tensor_spec_t *spec = &call->op->tensors[slot];
    const tensor_type_t *type = &call->args[slot].type;
    int rank = spec->flags & ANY_RANK ? 0 : spec_rank(spec);
    if (rank && type->rank != rank)
        return refuse_shape(call, slot, "use %s", spec_text(spec).text);
    for (int i = 0; i < rank; i++) {
        int32_t side = spec->shape[i];
        if (type->sides[i] > INT32_MAX)
            return refuse_shape(call, slot, "no side may pass %d", INT32_MAX);
        if (side > 0 && type->sides[i] != side)
            return refuse_shape(call, slot, "use %s", spec_text(spec).text);
        if (side > 0 || side == ANY)
            continue;
        int8_t *origin = &origins->axes[side + NUM_AXES];
        if (*origin < 0) {
            *origin = (int8_t)slot;
            SIZE(call, side) = (int32_t)type->sides[i];
        } else if (type->sides[i] != SIZE(call, side)) {
            return refuse_shape(call, slot, "use %s with %s = %d, as in %s", spec_text(spec).text,
                                axis_names[side + NUM_AXES], SIZE(call, side),
                                slot_name(call, *origin));
        }
    }
    return ATTND_OK;
}

attnd_status_t call_check_inputs(call_t *call) {
    origins_t origins;
    memset(&origins, -1, sizeof origins);
    for (int slot = 0; slot < MAX_OPERANDS; slot++) {
        const tensor_spec_t *spec = &call->op->tensors[slot];
        if (!spec->name || spec->flags & OUTPUT)
            continue;
        if (call_has(call, slot)) {
            TRY(check_type(call, slot, &origins));
            TRY(check_shape(call, slot, &origins));
        } else if (!(spec->flags & OPTIONAL)) {
            return INVALID("%s needs the input %s, of shape %s", call->op->name, spec->name,
                           spec_text(spec).text);
        } else if (call->args[slot].read_as) {
            return INVALID("datatype.%s is given, but the input %s is not", spec->name, spec->name);
        }
    }
    return ATTND_OK;
}

attnd_status_t call_shape_output(call_t *call, int slot) {
    const tensor_spec_t *spec = &call->op->tensors[slot];
    argument_t *arg = &call->args[slot];
    tensor_type_t *type = &arg->type;
    if (!type->dtype)
        type->dtype =
            spec->flags & MAIN_TYPE ? call->dtype : (attnd_dtype_t)__builtin_ctz(spec->dtypes);
    type->rank = spec_rank(spec);
    for (int i = 0; i < type->rank; i++)
        if (spec->shape[i] != ANY)
            type->sides[i] = spec->shape[i] > 0 ? spec->shape[i] : SIZE(call, spec->shape[i]);
    if (!dtype_tensor_bytes(type->dtype, type->sides, type->rank, &arg->bytes))
        return FAIL(ATTND_TOO_LARGE, "the output %s would have shape %s, which no memory holds",
                    spec->name, shape_text(type).text);
    arg->count = (int64_t)(arg->bytes / dtype_size(type->dtype));
    return ATTND_OK;
}
