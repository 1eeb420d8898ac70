#include "api/infer/staging.h"

enum {
    SMALLEST_INPUT_BYTES = MIB, /* a smaller one may be compared with other jobs' on the host */
    FIRST_DOWNLOAD_BYTES = MIB, /* so that the reply starts soon */
};

/* Host memory, and a tensor on the device for the same bytes. */
typedef struct {
    char *host;
    size_t bytes, copied_bytes;
    bool is_wanted; /* it counts in api->staged_bytes, and the next task allocates it */
    tensor_t *tensor;
} staged_t;

/* Its job runs beside the request's reads and writes, one chunk at a time. */
typedef struct staging {
    request_t *request;
    job_t job;
    bool is_busy;
    staged_t *copying;
    size_t chunk_bytes;
    step_t after_chunk;

    staged_t body; /* its binary part */
    step_t after_upload;
    bool has_allocated;

    staged_t outputs[REPLY_MAX_TENSORS]; /* the binary ones, in the order of the reply */
    int slots[REPLY_MAX_TENSORS];
    size_t num_outputs, num_sent, sent_bytes; /* sent of the next */
    bool is_writing;
} staging_t;

/* ---- Device memory ---- */

/* Slow clients hold it for long, so together they get a quarter of what is free at most. */
static void want(api_t *api, staged_t *staged) {
    size_t free_bytes = memory_limit(api->store->memory) - memory_used(api->store->memory);
    staged->is_wanted = api->staged_bytes + staged->bytes <= free_bytes / 4;
    api->staged_bytes += staged->is_wanted ? staged->bytes : 0;
}

/* Task thread. A failure leaves the tensor NULL. */
static void allocate(const api_t *api, staged_t *staged) {
    tensor_type_t type = {.dtype = ATTND_UINT8, .rank = 1, .sides = {(int64_t)staged->bytes}};
    if (staged->is_wanted && !staged->tensor)
        tensor_create_result(api->store->memory, "staged", &type, &staged->tensor);
}

static void release(api_t *api, staged_t *staged) {
    api->staged_bytes -= staged->is_wanted ? staged->bytes : 0;
    named_release(staged->tensor);
    staged->is_wanted = false;
    staged->tensor = NULL;
}

static void release_all(void *object) {
    staging_t *s = object;
    release(s->request->api, &s->body);
    for (size_t i = 0; i < s->num_outputs; i++)
        release(s->request->api, &s->outputs[i]);
}

static attnd_status_t create(request_t *r) {
    staging_t *s = r->progress = arena_zalloc(&r->arena, 1, sizeof *s);
    if (!s)
        return ATTND_OUT_OF_MEMORY;
    s->request = r;
    return request_defer(r, release_all, s);
}

/* ---- One chunk ---- */

static attnd_status_t copy(const staging_t *s, transfer_t *transfer, bool is_upload) {
    char *host = s->copying->host + s->copying->copied_bytes;
    char *device = s->copying->tensor->block.data + s->copying->copied_bytes;
    return is_upload ? transfer_upload(transfer, device, host, s->chunk_bytes)
                     : transfer_download(transfer, host, device, s->chunk_bytes);
}

static void on_chunk_done(job_t *job) {
    staging_t *s = job->context;
    s->is_busy = false;
    s->copying->copied_bytes += s->chunk_bytes;
    request_resume(s->request, s->after_chunk);
}

static attnd_status_t start_chunk(staging_t *s, staged_t *staged, size_t left_bytes,
                                  attnd_status_t (*task)(job_t *, transfer_t *), step_t next) {
    s->copying = staged;
    s->chunk_bytes = (size_t)min64((int64_t)left_bytes, TRANSFER_CHUNK_BYTES);
    s->after_chunk = next;
    s->job = (job_t){.done = on_chunk_done, .context = s, .task = task};
    TRY(sched_submit(s->request->api->sched, &s->job));
    s->is_busy = true;
    request_suspend(s->request, NULL);
    return ATTND_OK;
}

/* ---- Uploading ---- */

static attnd_status_t upload(job_t *job, transfer_t *transfer) {
    staging_t *s = job->context;
    allocate(s->request->api, &s->body);
    return s->body.tensor ? copy(s, transfer, true) : ATTND_OK;
}

static attnd_status_t upload_last(job_t *job, transfer_t *transfer) {
    staging_t *s = job->context;
    for (size_t i = 0; i < s->num_outputs; i++)
        allocate(s->request->api, &s->outputs[i]);
    return upload(job, transfer);
}

static void move_operands(staging_t *s, operand_t *operands) {
    for (operand_t *operand = operands; operand < operands + MAX_OPERANDS; operand++) {
        size_t offset = (uintptr_t)operand->host - (uintptr_t)s->body.host;
        if (s->body.tensor && operand->place == PLACE_HOST && offset < s->body.bytes &&
            operand->bytes >= SMALLEST_INPUT_BYTES) {
            operand->place = PLACE_TENSOR;
            operand->tensor = s->body.tensor;
            operand->offset = offset;
        }
    }
    for (size_t i = 0; i < s->num_outputs; i++) {
        if (s->outputs[i].tensor) {
            operands[s->slots[i]].place = PLACE_TENSOR;
            operands[s->slots[i]].tensor = s->outputs[i].tensor;
        }
    }
}

/* Runs whenever a chunk has arrived or has been copied. After a failure the body is not staged. */
static attnd_status_t continue_upload(request_t *r) {
    staging_t *s = r->progress;
    if (s->is_busy)
        return ATTND_OK;
    if (s->copying && (s->job.status != ATTND_OK || !s->body.tensor))
        release(r->api, &s->body);
    size_t left =
        s->body.is_wanted ? r->body_bytes - (size_t)r->json_bytes - s->body.copied_bytes : 0;
    if (s->after_upload && !s->has_allocated && left <= TRANSFER_CHUNK_BYTES) {
        s->has_allocated = true;
        return start_chunk(s, &s->body, left, upload_last, continue_upload);
    }
    if (left > 0)
        return start_chunk(s, &s->body, left, upload, continue_upload);
    if (!s->after_upload)
        return ATTND_OK;
    move_operands(s, r->job.operands);
    return s->after_upload(r);
}

attnd_status_t staging_on_progress(request_t *r) {
    if (r->json_bytes < 0 || r->body_bytes <= (size_t)r->json_bytes)
        return ATTND_OK;
    if (!r->progress) {
        TRY(create(r));
        staged_t *body = &((staging_t *)r->progress)->body;
        body->host = r->body + r->json_bytes;
        body->bytes = (size_t)(r->content_length - r->json_bytes);
        want(r->api, body);
    }
    return continue_upload(r);
}

attnd_status_t staging_place(request_t *r, call_t *call, bool may_keep_outputs, step_t next) {
    bool has_large_output = false;
    for (int i = 0; i < call->num_replied && may_keep_outputs; i++) {
        const argument_t *output = &call->args[call->replied[i]];
        has_large_output |= output->carrier == IN_BINARY && output->bytes >= LARGE_BODY_BYTES;
    }
    if (!r->progress && !has_large_output)
        return next(r);
    if (!r->progress)
        TRY(create(r));

    staging_t *s = r->progress;
    for (int i = 0; i < call->num_replied && has_large_output; i++) {
        const argument_t *output = &call->args[call->replied[i]];
        if (output->carrier != IN_BINARY || output->bytes == 0)
            continue;
        s->slots[s->num_outputs] = call->replied[i];
        staged_t *staged = &s->outputs[s->num_outputs++];
        *staged = (staged_t){.host = output->host, .bytes = output->bytes};
        if (output->bytes >= LARGE_BODY_BYTES)
            want(r->api, staged);
    }
    s->after_upload = next;
    return continue_upload(r);
}

/* ---- Replying ---- */

bool staging_end_job(request_t *r) {
    staging_t *s = r->progress;
    if (!s)
        return false;
    release(r->api, &s->body);
    bool has_output = false;
    for (staged_t *output = s->outputs; output < s->outputs + s->num_outputs; output++) {
        output->copied_bytes = output->tensor ? 0 : output->bytes;
        has_output |= output->tensor != NULL;
    }
    return has_output;
}

static attnd_status_t download(job_t *job, transfer_t *transfer) {
    return copy(job->context, transfer, false);
}

static attnd_status_t continue_reply(request_t *r);

static attnd_status_t after_write(request_t *r) {
    ((staging_t *)r->progress)->is_writing = false;
    return continue_reply(r);
}

static attnd_status_t after_download(request_t *r) {
    const job_t *job = &((staging_t *)r->progress)->job;
    return job->status == ATTND_OK ? continue_reply(r) : FAIL(job->status, "%s", job->message);
}

/* Downloads run ahead of the writes, so a slow client holds no device memory. */
static attnd_status_t continue_reply(request_t *r) {
    staging_t *s = r->progress;
    for (staged_t *output = s->outputs; !s->is_busy && output < s->outputs + s->num_outputs;
         output++) {
        size_t left =
            output->copied_bytes ? output->bytes - output->copied_bytes : FIRST_DOWNLOAD_BYTES;
        if (left > 0)
            TRY(start_chunk(s, output, left, download, after_download));
        else
            release(r->api, output);
    }
    const staged_t *output = &s->outputs[s->num_sent];
    if (s->is_writing || s->num_sent == s->num_outputs || output->copied_bytes == s->sent_bytes)
        return ATTND_OK;
    size_t from = s->sent_bytes;
    s->is_writing = true;
    s->num_sent += output->copied_bytes == output->bytes;
    s->sent_bytes = output->copied_bytes % output->bytes;
    return request_write(r, output->host + from, output->copied_bytes - from, after_write);
}

attnd_status_t staging_reply(request_t *r) {
    staging_t *s = r->progress;
    size_t tensor_bytes = 0;
    for (size_t i = 0; i < s->num_outputs; i++)
        tensor_bytes += s->outputs[i].bytes;
    s->is_writing = true;
    TRY(request_begin_tensor_reply(r, tensor_bytes, after_write));
    return continue_reply(r);
}
