/* Large tensors cross PCIe while they cross the socket. The task thread copies a body to the device
 * as it arrives, and fetches a result while the reply is being written. Without spare device memory
 * none of this happens, and the worker copies the tensors as it does small ones. Owner loop. */
#pragma once

#include "api/request/request.h"

/* The inference route's `on_progress`. */
attnd_status_t staging_on_progress(request_t *r);

/* Once the job has its operands: finishes the upload, and moves large inputs to that copy. Large
 * outputs stay on the device too, if `may_keep_outputs`. Then runs `next`. */
attnd_status_t staging_place(request_t *r, call_t *call, bool may_keep_outputs, step_t next);

/* After the job: frees the copy of the body, and tells whether any output is on the device. */
bool staging_end_job(request_t *r);

/* If so, this replies with r->text and the binary outputs. */
attnd_status_t staging_reply(request_t *r);
