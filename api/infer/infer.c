/* The stages of an inference request, in order. Each one whose time grows with the request leaves
 * the loop when the request is large; a small request runs straight through, and calls no
 * allocator. */
#include "api/infer/infer.h"

#include "api/infer/arguments.h"
#include "api/infer/codec.h"
#include "api/infer/indices.h"
#include "api/infer/staging.h"
#include "api/request/jobs.h"

enum { LOOP_JSON_BYTES = 32 * KIB }; /* the most that the loop parses or prints */

static attnd_status_t wait_in_order(request_t *r);
static attnd_status_t look_up(request_t *r);
static attnd_status_t fetch_indices(request_t *r);
static attnd_status_t check(request_t *r);
static attnd_status_t submit(request_t *r);
static attnd_status_t reply(request_t *r);

/* ---- 1. Decode the JSON into a call, on the connection's loop ---- */

static size_t json_length(const request_t *r) {
    return r->json_bytes < 0 ? r->body_bytes : (size_t)r->json_bytes;
}

static bool may_have_binary_tensors(const request_t *r) {
    static const char key[] = "\"binary_data_size\"";
    return r->body_bytes && (memchr(r->body, '\0', r->body_bytes) ||
                             memmem(r->body, r->body_bytes, key, sizeof key - 1));
}

static attnd_status_t decode(request_t *r) {
    attnd_status_t status = infer_decode(r->state, r->body, json_length(r), r->body_bytes);
    if (status == ATTND_INVALID_ARGUMENT && r->json_bytes < 0 && may_have_binary_tensors(r))
        return INVALID("%s; if binary tensors follow the JSON, give its length in the header "
                       "Inference-Header-Content-Length",
                       attnd_last_error());
    return status;
}

static attnd_status_t decode_off_the_loop(request_t *r) {
    request_join_order(r);
    return request_offload(r, decode, wait_in_order);
}

attnd_status_t route_infer(request_t *r) {
    int index;
    TRY(op_find(r->name, &index));
    r->op = index;
    call_t *call = r->state = arena_zalloc(&r->arena, 1, sizeof *call);
    if (!call || !(call->settings = arena_zalloc(&r->arena, 1, ops[index]->settings_bytes)))
        return ATTND_OUT_OF_MEMORY;
    call->op = ops[index];
    call->arena = &r->arena;
    if (json_length(r) > LOOP_JSON_BYTES)
        return request_on_owner(r, decode_off_the_loop);
    TRY(decode(r));
    return wait_in_order(r);
}

/* ---- 2. After all earlier requests, look up the cache, the tensors and the regions ---- */

static attnd_status_t wait_in_order(request_t *r) {
    return request_in_order(r, look_up);
}

static attnd_status_t look_up(request_t *r) {
    call_t *call = r->state;
    TRY(arguments_look_up(r, call));
    TRY(call_check_inputs(call));
    if (call->cache)
        request_join_cache_order(r, call->cache);
    return fetch_indices(r);
}

/* ---- 3. Copy the indices, so that the client cannot change them once they are checked ---- */

static attnd_status_t copy_indices(request_t *r, transfer_t *transfer) {
    return indices_copy(r->state, transfer);
}

static attnd_status_t fetch_indices(request_t *r) {
    TRY(indices_reserve(r, r->state));
    if (indices_are_slow(r->state))
        return request_task(r, copy_indices, check);
    TRY(copy_indices(r, NULL));
    return check(r);
}

/* ---- 4. Apply the op's own rules ---- */

static attnd_status_t run_check(request_t *r) {
    call_t *call = r->state;
    return call->op->check(call);
}

static attnd_status_t check(request_t *r) {
    call_t *call = r->state;
    call->job = request_new_job(r);
    if (indices_count(call) > LOOP_INDICES)
        return request_offload(r, run_check, submit);
    TRY(run_check(r));
    return submit(r);
}

/* ---- 5. Submit the job ---- */

static bool needs_finish(const call_t *call) {
    for (int i = 0; i < call->num_replied; i++)
        if (has_flag(call, call->replied[i], REPLY_ONLY))
            return true;
    return false;
}

static bool is_slow_to_encode(const call_t *call) {
    return needs_finish(call) || infer_encoded_bound(call) > LOOP_JSON_BYTES;
}

static attnd_status_t submit_placed(request_t *r) {
    return request_submit(r, reply);
}

static attnd_status_t submit(request_t *r) {
    call_t *call = r->state;
    job_t *job = call->job;
    TRY(arguments_place(r, call));
    call_fill_job(call);
    job->timeout_us = (int64_t)call->timeout_us;
    job->may_merge &= indices_count(call) <= LOOP_INDICES;
    return staging_place(r, call, !is_slow_to_encode(call), submit_placed);
}

/* ---- 6. Encode and send the reply ---- */

static size_t list_tensors(request_t *r, iobuf_t tensors[REPLY_MAX_TENSORS]) {
    const call_t *call = r->state;
    size_t count = 0;
    for (int i = 0; i < call->num_replied; i++) {
        const argument_t *output = &call->args[call->replied[i]];
        if (output->carrier == IN_BINARY)
            tensors[count++] = (iobuf_t){output->host, output->bytes};
    }
    return count;
}

static size_t encode(request_t *r, iobuf_t tensors[REPLY_MAX_TENSORS]) {
    infer_encode(r->state, &r->text);
    return list_tensors(r, tensors);
}

static attnd_status_t encode_off_the_loop(request_t *r) {
    call_t *call = r->state;
    if (needs_finish(call))
        TRY(call->op->finish(call));
    infer_encode(call, &r->text);
    return ATTND_OK;
}

static attnd_status_t send_encoded(request_t *r) {
    return request_reply_encoded(r, 0, list_tensors);
}

static attnd_status_t reply(request_t *r) {
    if (staging_end_job(r)) {
        infer_encode(r->state, &r->text);
        return staging_reply(r);
    }
    if (is_slow_to_encode(r->state))
        return request_offload(r, encode_off_the_loop, send_encoded);
    return request_reply_encoded(r, infer_encoded_bound(r->state), encode);
}
