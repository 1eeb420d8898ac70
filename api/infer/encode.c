/* The JSON of an inference reply. */
#include "api/infer/codec.h"

/* All but the id and the values, and the longest value with its comma: -1.17549435e-38 */
enum { FRAME_BYTES = 1024, VALUE_BYTES = 16 };

size_t infer_encoded_bound(const call_t *call) {
    size_t bytes = FRAME_BYTES + (call->id ? strlen(call->id) : 0);
    for (int i = 0; i < call->num_replied; i++) {
        const argument_t *output = &call->args[call->replied[i]];
        if (output->carrier == IN_JSON)
            bytes += (size_t)min64(output->count, JSON_MAX_INT) * VALUE_BYTES;
    }
    return bytes;
}

static void put_data(text_t *text, const argument_t *output) {
    attnd_dtype_t dtype = output->type.dtype;
    json_begin_array(text, "data");
    for (int64_t i = 0; i < output->count; i++) {
        if (dtype == ATTND_INT32)
            json_put_int(text, NULL, ((const int32_t *)output->host)[i]);
        else if (dtype == ATTND_UINT8)
            json_put_int(text, NULL, (uint8_t)output->host[i]);
        else
            json_put_float(text, NULL, dtype_load(dtype, output->host, i));
    }
    json_end_array(text);
}

/* Triton's C++ client fails on an output whose parameters lack binary_data_size, so one in shared
 * memory has none. */
static void put_output(text_t *text, const char *name, const argument_t *output) {
    json_begin_object(text, NULL);
    json_put_string(text, "name", name);
    json_put_string(text, "datatype", attnd_dtype_name(output->type.dtype));
    json_put_ints(text, "shape", output->type.sides, (size_t)output->type.rank);
    if (output->carrier == IN_JSON) {
        put_data(text, output);
    } else if (output->carrier == IN_BINARY) {
        json_begin_object(text, "parameters");
        json_put_int(text, "binary_data_size", (int64_t)output->bytes);
        json_end_object(text);
    }
    json_end_object(text);
}

void infer_encode(const call_t *call, text_t *text) {
    const job_t *job = call->job;
    json_begin_object(text, NULL);
    json_put_string(text, "model_name", call->op->name);
    json_put_raw(text, "model_version", "\"1\"");
    if (call->id)
        json_put_raw(text, "id", call->id);

    json_begin_object(text, "parameters");
    json_put_string(text, "kernel", job->kernel);
    json_put_microseconds(text, "queue_us", job->started_ns - job->arrived_ns);
    json_put_microseconds(text, "compute_us", job->computed_ns - job->launched_ns);
    json_put_int(text, "batch_requests", job->batch_requests);
    json_end_object(text);

    json_begin_array(text, "outputs");
    for (int i = 0; i < call->num_replied; i++)
        put_output(text, slot_name(call, call->replied[i]), &call->args[call->replied[i]]);
    json_end_array(text);
    json_end_object(text);
}
