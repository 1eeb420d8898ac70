/* What a profiled launch leaves in attnd_launch_t.profile.
 *
 *   profile_header_t
 *   profile_track_t  [num_blocks * num_groups]            track = block * num_groups + group
 *   profile_record_t [num_blocks * num_groups][capacity]  each track's, in order of time
 *
 * A track is one warp group of one block. It keeps its first `capacity` records and counts the
 * rest. The header stays zero if the kernel does not record or the buffer cannot hold the tracks.
 *
 * The GPU's nanosecond timer is common to all SMs but ticks coarsely, so records count the SM's
 * cycles and each track notes the timer at both of its ends. Neither count wraps within a day. */
#pragma once

#include "core/util.h"

/* The events of all kernels, with the names that traces show. */
#define PROFILE_EVENTS(X)                                                                          \
    X(ISSUE_LOAD_Q, "issue-load-q")                                                                \
    X(ISSUE_LOAD_KV, "issue-load-kv")                                                              \
    X(WRITE_O, "write-o")                                                                          \
    X(SOFTMAX_UPDATE, "softmax-update")                                                            \
    X(GEMM_QK, "gemm-qk")                                                                          \
    X(GEMM_PV, "gemm-pv")                                                                          \
    X(RESCALE_O, "rescale-o")                                                                      \
    X(WRITE_P_SMEM, "write-p-smem")                                                                \
    X(ISSUE_LOAD_TILE, "issue-load-tile")                                                          \
    X(GEMM, "gemm")                                                                                \
    X(WRITE_Y, "write-y")                                                                          \
    X(SPLIT_K, "split-k")                                                                          \
    X(CONVOLVE, "convolve")                                                                        \
    X(INVERT, "invert")                                                                            \
    X(SCAN, "scan")                                                                                \
    X(WAIT_Q, "wait-q")         /* for a tile and its queries */                                   \
    X(WAIT_FULL, "wait-full")   /* for data to arrive */                                           \
    X(WAIT_EMPTY, "wait-empty") /* for a buffer to come free */                                    \
    X(WAIT_PEER, "wait-peer")   /* for another warp group */

#define PROFILE_ENUMERATOR(name, label) EVENT_##name,
typedef enum { PROFILE_EVENTS(PROFILE_ENUMERATOR) PROFILE_EVENT_COUNT } profile_event_t;
#undef PROFILE_ENUMERATOR

typedef struct {
    uint32_t num_blocks, num_groups;
    uint32_t capacity; /* records of each track */
    uint32_t unused;
} profile_header_t;

/* All zero for a warp group that never opened its track. */
typedef struct {
    uint64_t open_ns, close_ns;
    uint64_t cycles; /* from open to close */
    uint32_t sm;
    uint32_t num_records; /* those beyond the capacity were dropped */
} profile_track_t;

/* Bits 16-63: cycles since the track opened. Bits 1-15: the event. Bit 0: set where it ends.
 * Events of one track may nest or overlap, but no event overlaps itself. */
typedef uint64_t profile_record_t;

HOST_DEVICE profile_record_t profile_record(uint64_t cycles, profile_event_t event, bool ends) {
    return cycles << 16 | (uint64_t)event << 1 | ends;
}

HOST_DEVICE uint64_t profile_record_cycles(profile_record_t record) {
    return record >> 16;
}

HOST_DEVICE profile_event_t profile_record_event(profile_record_t record) {
    return (profile_event_t)((record & 0xFFFF) >> 1);
}

HOST_DEVICE bool profile_record_ends(profile_record_t record) {
    return record & 1;
}

/* Where the records start. */
HOST_DEVICE size_t profile_records_offset(size_t num_tracks) {
    return sizeof(profile_header_t) + num_tracks * sizeof(profile_track_t);
}
