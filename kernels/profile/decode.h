/* Reads the buffer that a profiled launch filled, once it is in host memory. */
#pragma once

#include "core/text.h"
#include "kernels/profile/layout.h"

BEGIN_C

enum { PROFILE_MOST_GROUPS = 8 }; /* a block has at most 1,024 threads */

/* Sums over the same warp group of every block. */
typedef struct {
    int64_t num_tracks;
    double ns; /* from open to close, or to the last record where later ones were dropped */
    double event_ns[PROFILE_EVENT_COUNT];
    int64_t event_counts[PROFILE_EVENT_COUNT];
} profile_group_t;

typedef struct {
    int64_t num_blocks, num_groups; /* 0 if the kernel recorded nothing */
    int64_t num_records, num_dropped;
    size_t needed_bytes; /* the size of a buffer that would drop nothing */
    double span_ns;      /* from the first track's opening to the last one's closing */
    profile_group_t groups[PROFILE_MOST_GROUPS];
} profile_summary_t;

const char *profile_event_name(profile_event_t event);

/* Appends a Perfetto trace to `trace`: below a track named `kernel`, a group for each SM, and in
 * it a track for each warp group. A buffer that is still zero gives the top track alone, whose name
 * says so. `buffer` is 8-byte aligned, and `summary` is optional. */
attnd_status_t profile_decode(const void *buffer, size_t bytes, const char *kernel, text_t *trace,
                              profile_summary_t *summary);

END_C
