/* Writes a timeline in Perfetto's protobuf format, which ui.perfetto.dev opens.
 *
 * A zeroed perfetto_t is empty. Adding never reports failure; perfetto_write does. */
#pragma once

#include "core/text.h"

BEGIN_C

typedef struct {
    struct perfetto_track *tracks;
    struct perfetto_slice *slices;
    size_t num_tracks, num_slices, tracks_capacity, slices_capacity;
    text_t strings;
    bool failed;
} perfetto_t;

enum { PERFETTO_TOP = 0 };

/* Adds a track below `parent`, which is a track or PERFETTO_TOP, and returns it. Tracks with one
 * parent are shown in the order added, and need different names. */
int perfetto_add_track(perfetto_t *trace, int parent, const char *format, ...) PRINTF_LIKE(3, 4);

/* Slices may come in any order, and may nest or overlap. `detail` is optional, and is shown when
 * the slice is selected. Both strings are copied. */
void perfetto_add_slice(perfetto_t *trace, int track, const char *name, const char *detail,
                        uint64_t begin_ns, uint64_t end_ns);

/* Appends the file's bytes to `out`. */
attnd_status_t perfetto_write(perfetto_t *trace, text_t *out);

void perfetto_free(perfetto_t *trace);

END_C
