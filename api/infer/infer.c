/* The steps of an inference request. Each one whose time grows with the request leaves the loop
 * when the request is large; a small request runs straight through, and calls no allocator. */
#include "api/infer/infer.h"

#include "api/context.h"

#include <inttypes.h>

enum {
    LOOP_JSON_BYTES = 32 * KIB, /* the most that the loop parses or prints */
    LOOP_INDICES = 16384,       /* the most that it copies and checks, and that a merged job has */
    MAX_INDICES = 1 << 27,
};

static bool has_flag(const call_t *call, int slot, unsigned flag) {
    return call->op->tensors[slot].flags & flag;
}

static bool is_input(const call_t *call, int slot) {
    return call_has(call, slot) && !has_flag(call, slot, OUTPUT);
}

static bool is_index(const call_t *call, int slot) {
    return call_has(call, slot) && has_flag(call, slot, INDICES);
}

static int64_t count_indices(const call_t *call) {
    int64_t count = 0;
    for (int slot = 0; slot < MAX_OPERANDS; slot++)
        count += is_index(call, slot) ? call->args[slot].count : 0;
    return count;
}

/* ---- The reply ---- */

static attnd_status_t send_reply(exchange_t *x) {
    const call_t *call = x->state;
    piece_t pieces[EXCHANGE_MAX_PIECES];
    size_t count = 0;
    for (int i = 0; i < call->num_replied; i++) {
        const argument_t *output = &call->args[call->replied[i]];
        if (output->carrier == IN_BINARY)
            pieces[count++] = (piece_t){output->host, output->bytes};
    }
    return count ? exchange_reply_tensors(x, pieces, count) : exchange_reply(x);
}

static bool needs_finish(const call_t *call) {
    for (int i = 0; i < call->num_replied; i++)
        if (has_flag(call, call->replied[i], REPLY_ONLY))
            return true;
    return false;
}

static attnd_status_t encode(exchange_t *x) {
    call_t *call = x->state;
    if (needs_finish(call))
        TRY(call->op->finish(call));
    infer_encode(call, &x->text);
    return text_status(&x->text);
}

static attnd_status_t reply(exchange_t *x) {
    if (needs_finish(x->state) || infer_encoded_bound(x->state) > LOOP_JSON_BYTES)
        return exchange_offload(x, encode, send_reply);
    TRY(encode(x));
    return send_reply(x);
}

/* ---- The job ---- */

static attnd_status_t check_reply_size(exchange_t *x, const call_t *call) {
    size_t bytes = infer_encoded_bound(call), limit = x->api->config.max_body_bytes;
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

static attnd_status_t place_operand(exchange_t *x, call_t *call, int slot) {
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
            TRY(exchange_buffer(x, arg->bytes, (void **)&arg->host));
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

static attnd_status_t submit(exchange_t *x) {
    call_t *call = x->state;
    exchange_leave_line(x);
    for (int slot = 0; slot < MAX_OPERANDS; slot++)
        if (is_computed(call, slot))
            TRY(call_shape_output(call, slot));
    TRY(check_reply_size(x, call));
    TRY(exchange_charge(x, unpooled_bytes(call)));
    for (int slot = 0; slot < MAX_OPERANDS; slot++)
        if (is_computed(call, slot) || (is_input(call, slot) && !is_index(call, slot)))
            TRY(place_operand(x, call, slot));

    job_t *job = call->job;
    call_fill_job(call);
    job->timeout_us = (int64_t)call->timeout_us;
    job->spent_ns = job->timeout_us ? now_ns() - x->arrived_ns : 0;
    job->may_merge &= count_indices(call) <= LOOP_INDICES;
    return exchange_submit(x, reply);
}

static attnd_status_t run_check(exchange_t *x) {
    call_t *call = x->state;
    return call->op->check(call);
}

static attnd_status_t check(exchange_t *x) {
    call_t *call = x->state;
    call->job = exchange_new_job(x);
    if (count_indices(call) > LOOP_INDICES)
        return exchange_offload(x, run_check, submit);
    TRY(run_check(x));
    return submit(x);
}

/* ---- Indices, which are copied first, since a client can change its shared memory ---- */

/* Gives the copy the width that the op reads. The room is that of the wider of the two. */
static attnd_status_t convert_indices(call_t *call, int slot) {
    argument_t *arg = &call->args[slot];
    char *room = (char *)arg->wide;
    if (has_flag(call, slot, WIDE) && arg->type.dtype == ATTND_INT32) {
        for (int64_t i = arg->count - 1; i >= 0; i--) {
            int32_t narrow;
            memcpy(&narrow, room + i * 4, sizeof narrow);
            arg->wide[i] = narrow;
        }
    } else if (!has_flag(call, slot, WIDE) && arg->type.dtype == ATTND_INT64) {
        for (int64_t i = 0; i < arg->count; i++) {
            int64_t wide;
            memcpy(&wide, room + i * 8, sizeof wide);
            if (wide < INT32_MIN || wide > INT32_MAX)
                return INVALID("%s[%" PRId64 "] is %" PRId64 "; use a number that fits 32 bits",
                               slot_name(call, slot), i, wide);
            arg->indices[i] = (int32_t)wide;
        }
    }
    return ATTND_OK;
}

static attnd_status_t copy_indices(exchange_t *x, transfer_t *transfer) {
    call_t *call = x->state;
    for (int slot = 0; slot < MAX_OPERANDS; slot++) {
        argument_t *arg = &call->args[slot];
        if (!is_index(call, slot) || arg->bytes == 0)
            continue;
        if (arg->carrier == IN_REGION)
            TRY(region_read(arg->object, transfer, arg->region_offset, arg->wide, arg->bytes));
        else if (arg->carrier == RESIDENT)
            TRY(transfer_download(transfer, arg->wide, ((tensor_t *)arg->object)->block.data,
                                  arg->bytes));
        else
            memcpy(arg->wide, arg->host, arg->bytes);
        TRY(convert_indices(call, slot));
    }
    return ATTND_OK;
}

static bool is_on_device(const argument_t *arg) {
    return arg->carrier == RESIDENT ||
           (arg->carrier == IN_REGION && ((const region_t *)arg->object)->kind == REGION_CUDA);
}

static attnd_status_t fetch_indices(exchange_t *x) {
    call_t *call = x->state;
    bool is_slow = false;
    for (int slot = 0; slot < MAX_OPERANDS; slot++) {
        argument_t *arg = &call->args[slot];
        if (!is_index(call, slot))
            continue;
        if (arg->count > MAX_INDICES)
            return refuse_shape(call, slot, "use at most %d indices", MAX_INDICES);
        size_t room =
            has_flag(call, slot, WIDE) ? (size_t)arg->count * sizeof(int64_t) : arg->bytes;
        if (arg->count > LOOP_INDICES)
            TRY(exchange_buffer(x, room, (void **)&arg->wide));
        else if (!(arg->wide = arena_alloc(&x->arena, room)))
            return ATTND_OUT_OF_MEMORY;
        is_slow |= is_on_device(arg) || arg->count > LOOP_INDICES;
    }
    if (is_slow)
        return exchange_chore(x, copy_indices, check);
    TRY(copy_indices(x, NULL));
    return check(x);
}

/* ---- Names ---- */

static attnd_status_t find_resident(exchange_t *x, argument_t *input) {
    tensor_t *tensor;
    TRY(exchange_find_tensor(x, input->name, &tensor));
    input->object = tensor;
    input->type = tensor->type;
    input->bytes = tensor->bytes;
    input->count = (int64_t)(tensor->bytes / dtype_size(tensor->type.dtype));
    return ATTND_OK;
}

static attnd_status_t find_region(exchange_t *x, const char *tensor, argument_t *arg) {
    if (!x->api->config.allow_shm)
        return FAIL(ATTND_FORBIDDEN,
                    "%s is in shared memory, which is off; start the daemon with "
                    "--allow-shm",
                    tensor);
    arg->object = named_hold(registry_find(&x->api->store->regions, arg->name));
    if (!arg->object)
        return FAIL(ATTND_NOT_FOUND, "%s is in the region %s, which is not registered", tensor,
                    arg->name);
    TRY(exchange_defer(x, named_release, arg->object));
    attnd_status_t status = region_check(arg->object, arg->region_offset, arg->region_bytes);
    return status == ATTND_OK ? status : FAIL(status, "%s: %s", tensor, attnd_last_error());
}

static attnd_status_t look_up_names(exchange_t *x) {
    call_t *call = x->state;
    for (int i = 0; i < MAX_PARAMETERS; i++)
        if (call->parameters[i].is_given && call->op->parameters[i].kind == IS_CACHE)
            TRY(exchange_find_cache(x, call->parameters[i].name, &call->cache));
    for (int slot = 0; slot < MAX_OPERANDS; slot++) {
        argument_t *arg = &call->args[slot];
        if (arg->carrier == IN_REGION)
            TRY(find_region(x, slot_name(call, slot), arg));
        else if (arg->carrier == RESIDENT && is_input(call, slot))
            TRY(find_resident(x, arg));
    }
    TRY(call_check_inputs(call));
    if (call->cache) /* until it is in its sequences' queues */
        exchange_hold_line(x);
    return fetch_indices(x);
}

/* ---- The request ---- */

static size_t json_length(const exchange_t *x) {
    return x->json_bytes < 0 ? x->body_bytes : (size_t)x->json_bytes;
}

static attnd_status_t decode(exchange_t *x) {
    attnd_status_t status = infer_decode(x->state, x->body, json_length(x), x->body_bytes);
    if (status == ATTND_INVALID_ARGUMENT && x->json_bytes < 0 && x->body_bytes &&
        memchr(x->body, '\0', x->body_bytes))
        return INVALID("%s; if binary tensors follow the JSON, give its length in the header "
                       "Inference-Header-Content-Length",
                       attnd_last_error());
    return status;
}

static attnd_status_t await_turn(exchange_t *x) {
    return exchange_in_order(x, look_up_names);
}

attnd_status_t route_infer(exchange_t *x) {
    int index;
    TRY(op_find(x->name, &index));
    x->op = index;
    call_t *call = x->state = arena_zalloc(&x->arena, 1, sizeof *call);
    if (!call || !(call->settings = arena_zalloc(&x->arena, 1, ops[index]->settings_bytes)))
        return ATTND_OUT_OF_MEMORY;
    call->op = ops[index];
    call->arena = &x->arena;
    if (json_length(x) > LOOP_JSON_BYTES) {
        exchange_join_line(x);
        return exchange_offload(x, decode, await_turn);
    }
    TRY(decode(x));
    return await_turn(x);
}
