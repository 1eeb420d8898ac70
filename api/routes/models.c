/* An op's description as the protocol's model metadata and as Triton's model configuration. */
#include "api/routes/routes.h"

#include <stdio.h>

/* The protocol has one type for each tensor. This is the first that the op takes; `datatypes` in
 * the metadata lists them all. */
static attnd_dtype_t usual_dtype(const tensor_spec_t *spec) {
    return spec->flags & WIDE ? ATTND_INT64 : (attnd_dtype_t)__builtin_ctz(spec->dtypes);
}

static void put_shape(text_t *text, const char *key, const tensor_spec_t *spec) {
    json_begin_array(text, key);
    for (int i = 0; i < max64(spec_rank(spec), 1); i++)
        json_put_int(text, NULL, spec->shape[i] > 0 ? spec->shape[i] : -1);
    json_end_array(text);
}

static void put_metadata(text_t *text, const tensor_spec_t *spec) {
    json_put_string(text, "datatype", attnd_dtype_name(usual_dtype(spec)));
    put_shape(text, "shape", spec);
    json_begin_array(text, "datatypes");
    for (attnd_dtype_t dtype = 1; (int)dtype < DTYPE_END; dtype++)
        if (dtype_in(dtype, spec->dtypes))
            json_put_string(text, NULL, attnd_dtype_name(dtype));
    json_end_array(text);
}

static void put_config(text_t *text, const tensor_spec_t *spec) {
    char type[32];
    snprintf(type, sizeof type, "TYPE_%s", attnd_dtype_name(usual_dtype(spec)));
    json_put_string(text, "data_type", type);
    put_shape(text, "dims", spec);
    if (!(spec->flags & OUTPUT))
        json_put_bool(text, "optional", spec->flags & OPTIONAL);
}

static void put_tensors(text_t *text, const char *key, const op_t *op, unsigned side,
                        void (*put)(text_t *, const tensor_spec_t *)) {
    json_begin_array(text, key);
    for (const tensor_spec_t *spec = op->tensors; spec < op->tensors + MAX_OPERANDS; spec++) {
        if (!spec->name || (spec->flags & OUTPUT) != side)
            continue;
        json_begin_object(text, NULL);
        json_put_string(text, "name", spec->name);
        put(text, spec);
        json_end_object(text);
    }
    json_end_array(text);
}

static attnd_status_t begin_model(request_t *r, const op_t **op) {
    int index;
    TRY(op_find(r->name, &index));
    *op = ops[index];
    json_begin_object(&r->text, NULL);
    json_put_string(&r->text, "name", (*op)->name);
    json_put_string(&r->text, "platform", "attnd");
    return ATTND_OK;
}

attnd_status_t route_model_metadata(request_t *r) {
    const op_t *op;
    TRY(begin_model(r, &op));
    json_put_raw(&r->text, "versions", "[\"1\"]");
    put_tensors(&r->text, "inputs", op, 0, put_metadata);
    put_tensors(&r->text, "outputs", op, OUTPUT, put_metadata);
    json_end_object(&r->text);
    return request_reply(r);
}

attnd_status_t route_model_config(request_t *r) {
    const op_t *op;
    TRY(begin_model(r, &op));
    json_put_int(&r->text, "max_batch_size", 0);
    put_tensors(&r->text, "input", op, 0, put_config);
    put_tensors(&r->text, "output", op, OUTPUT, put_config);
    json_end_object(&r->text);
    return request_reply(r);
}
