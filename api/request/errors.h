/* How a status looks in HTTP. */
#pragma once

#include "core/text.h"
#include "scheduler/job.h"

/* A whole reply, for when there is no memory to write one. */
extern const char reply_without_memory[];

/* "404 Not Found" */
const char *error_status_line(attnd_status_t status);

/* Replaces `text` with the error's JSON, whose message is the thread's. If the cause is a failed
 * `job`, its sequences at fault are listed. */
void error_write_json(text_t *text, attnd_status_t status, const job_t *job);
