/* Reading what a launch recorded in attnd_launch_t.profile. */
#ifndef ATTND_PROFILE_H
#define ATTND_PROFILE_H

#include <attnd/base.h>

/* Turns a host copy of that buffer, 8-byte aligned, into a Perfetto trace whose top track is
 * `title`. Sets `*trace_bytes`, and writes the trace if `capacity` is at least that. */
ATTND_API attnd_status_t attnd_profile_trace(const void *profile, size_t profile_bytes,
                                             const char *title, void *trace, size_t capacity,
                                             size_t *trace_bytes);

#endif
