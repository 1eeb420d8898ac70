#include "api/infer/arguments.h"

#include "api/infer/codec.h"
#include "api/request/jobs.h"

/* ---- Names ---- */

static attnd_status_t find_resident(request_t *r, argument_t *input) {
    tensor_t *tensor;
    TRY(request_find_tensor(r, input->name, &tensor));
    input->object = tensor;
    input->type = tensor->type;
    input->bytes = tensor->bytes;
    input->count = (int64_t)(tensor->bytes / dtype_size(tensor->type.dtype));
    return ATTND_OK;
}

static attnd_status_t find_region(request_t *r, const char *tensor, argument_t *arg) {
    if (!r->api->config.allow_shm)
        return FAIL(ATTND_FORBIDDEN,
                    "%s is in shared memory, which is off; start the daemon with "
                    "--allow-shm",
                    tensor);
    arg->object = named_hold(registry_find(&r->api->store->regions, arg->name));
    if (!arg->object)
        return FAIL(ATTND_NOT_FOUND, "%s is in the region %s, which is not registered", tensor,
                    arg->name);
    TRY(request_defer(r, named_release, arg->object));
    attnd_status_t status = region_check(arg->object, arg->region_offset, arg->region_bytes);
    return status == ATTND_OK ? status : FAIL(status, "%s: %s", tensor, attnd_last_error());
}

attnd_status_t arguments_look_up(request_t *r, call_t *call) {
    for (int i = 0; i < MAX_PARAMETERS; i++)
        if (call->parameters[i].is_given && call->op->parameters[i].kind == IS_CACHE)
            TRY(request_find_cache(r, call->parameters[i].name, &call->cache));
    for (int slot = 0; slot < MAX_OPERANDS; slot++) {
        argument_t *arg = &call->args[slot];
        if (arg->carrier == IN_REGION)
            TRY(find_region(r, slot_name(call, slot), arg));
        else if (arg->carrier == RESIDENT && is_input(call, slot))
            TRY(find_resident(r, arg));
    }
    return ATTND_OK;
}

/* ---- Operands ---- */

static attnd_status_t check_reply_size(request_t *r, const call_t *call) {
    size_t bytes = infer_encoded_bound(call), limit = r->api->config.max_body_bytes;
    int largest = -1;
    for (int i = 0; i < call->num_replied; i++) {
        const argument_t *output = &call->args[call->replied[i]];
        bytes += output->carrier == IN_BINARY ? output->bytes : 0;
        if (output->carrier != IN_REGION &&
            (largest < 0 || output->bytes > call->args[largest].bytes))
            largest = call->replied[i];
    }
    if (bytes > limit && largest >= 0)
        return FAIL(ATTND_TOO_LARGE,
                    "with %s of shape %s the reply needs up to %zu bytes, and --max-body is %zu; "
                    "ask for less, or keep the output resident",
                    slot_name(call, largest), shape_text(&call->args[largest].type).text, bytes,
                    limit);
    return ATTND_OK;
}

/* An output in system memory may replace an input, which has been copied by then. */
static attnd_status_t check_region_output(const call_t *call, int slot) {
    const argument_t *output = &call->args[slot];
    const region_t *region = output->object;
    if (output->bytes > output->region_bytes)
        return refuse_shape(call, slot, "that is %zu bytes, but its shared_memory_byte_size is %zu",
                            output->bytes, output->region_bytes);
    for (int earlier = 0; earlier < slot; earlier++) {
        const argument_t *other = &call->args[earlier];
        if (other->object == region && other->bytes && output->bytes &&
            (region->kind == REGION_CUDA || has_flag(call, earlier, OUTPUT)) &&
            other->region_offset < output->region_offset + output->bytes &&
            output->region_offset < other->region_offset + other->bytes)
            return INVALID("%s overlaps %s in the region %s; give it its own shared_memory_offset",
                           slot_name(call, slot), slot_name(call, earlier), output->name);
    }
    return ATTND_OK;
}

static bool is_computed(const call_t *call, int slot) {
    return has_flag(call, slot, OUTPUT) &&
           (call_has(call, slot) || !has_flag(call, slot, OPTIONAL));
}

static attnd_status_t place_operand(request_t *r, call_t *call, int slot) {
    argument_t *arg = &call->args[slot];
    operand_t *operand = &call->job->operands[slot];
    operand->is_output = has_flag(call, slot, OUTPUT);
    operand->is_shared |= has_flag(call, slot, SHARED);
    operand->bytes = arg->bytes;
    if (arg->carrier == ABSENT) {
        operand->place = PLACE_DEVICE;
    } else if (arg->carrier == IN_REGION) {
        operand->place = PLACE_REGION;
        operand->region = arg->object;
        operand->offset = arg->region_offset;
        return operand->is_output ? check_region_output(call, slot) : ATTND_OK;
    } else if (arg->carrier == RESIDENT && operand->is_output) {
        operand->place = PLACE_KEEP;
        operand->keep_name = arg->name;
        operand->keep_type = &arg->type;
    } else if (arg->carrier == RESIDENT) {
        operand->place = PLACE_TENSOR;
        operand->tensor = arg->object;
    } else {
        if (operand->is_output)
            TRY(request_buffer(r, arg->bytes, (void **)&arg->host));
        operand->place = PLACE_HOST;
        operand->host = arg->host;
    }
    return ATTND_OK;
}

/* What the call holds beside its body and buffers, and can be many times their size. */
static size_t unpooled_bytes(const call_t *call) {
    size_t bytes = infer_encoded_bound(call);
    for (int slot = 0; slot < MAX_OPERANDS; slot++)
        if (is_input(call, slot) && call->args[slot].carrier == IN_JSON)
            bytes += call->args[slot].bytes;
    return bytes + (size_t)call->job->access.num_entries * JOB_BYTES_PER_SEQUENCE;
}

attnd_status_t arguments_place(request_t *r, call_t *call) {
    for (int slot = 0; slot < MAX_OPERANDS; slot++)
        if (is_computed(call, slot))
            TRY(call_shape_output(call, slot));
    TRY(check_reply_size(r, call));
    TRY(request_charge(r, unpooled_bytes(call)));
    for (int slot = 0; slot < MAX_OPERANDS; slot++)
        if (is_computed(call, slot) || (is_input(call, slot) && !is_index(call, slot)))
            TRY(place_operand(r, call, slot));
    return ATTND_OK;
}
