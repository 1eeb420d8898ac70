#include "kernels/profile/decode.h"

#include "core/perfetto.h"

#include <math.h>
#include <stdio.h>

enum { MOST_SMS = 1024 };

#define LABEL(name, label) label,
static const char *const event_names[] = {PROFILE_EVENTS(LABEL)};

const char *profile_event_name(profile_event_t event) {
    return event_names[event];
}

typedef struct {
    profile_header_t header;
    size_t num_tracks;
    const profile_track_t *tracks;
    const profile_record_t *records;
    uint64_t start_ns;
    double ns_per_cycle;
    profile_summary_t summary;
    perfetto_t trace;
} decoder_t;

static attnd_status_t open_buffer(decoder_t *d, const void *buffer, size_t bytes) {
    if (bytes < sizeof d->header)
        return ATTND_OK;
    d->header = *(const profile_header_t *)buffer;
    d->num_tracks = (size_t)d->header.num_blocks * d->header.num_groups;
    size_t track_bytes = sizeof *d->tracks + d->header.capacity * sizeof *d->records;
    if (d->header.num_groups > PROFILE_MOST_GROUPS ||
        d->num_tracks > (bytes - sizeof d->header) / track_bytes)
        return INVALID("the profile claims %u blocks of %u warp groups with %u records each, which "
                       "no launch leaves in %zu bytes",
                       d->header.num_blocks, d->header.num_groups, d->header.capacity, bytes);
    d->tracks = (const profile_track_t *)((const char *)buffer + sizeof d->header);
    d->records = (const profile_record_t *)(d->tracks + d->num_tracks);
    return ATTND_OK;
}

static bool was_recorded(const profile_track_t *track) {
    return track->cycles > 0 && track->close_ns >= track->open_ns && track->sm < MOST_SMS;
}

/* All SMs share one clock, so its rate comes from all tracks, which evens out the timer's ticks. */
static void survey_tracks(decoder_t *d) {
    double ns = 0, cycles = 0;
    uint64_t end_ns = 0;
    int64_t most_records = 0;
    d->start_ns = UINT64_MAX;
    for (size_t i = 0; i < d->num_tracks; i++) {
        const profile_track_t *track = &d->tracks[i];
        if (!was_recorded(track))
            continue;
        ns += (double)(track->close_ns - track->open_ns);
        cycles += (double)track->cycles;
        d->start_ns = track->open_ns < d->start_ns ? track->open_ns : d->start_ns;
        end_ns = track->close_ns > end_ns ? track->close_ns : end_ns;
        most_records = max64(most_records, track->num_records);
        d->summary.num_records += min64(track->num_records, d->header.capacity);
        d->summary.num_dropped += max64(0, (int64_t)track->num_records - d->header.capacity);
    }
    if (cycles == 0)
        return;
    d->ns_per_cycle = ns / cycles;
    d->summary.num_blocks = d->header.num_blocks;
    d->summary.num_groups = d->header.num_groups;
    d->summary.span_ns = (double)(end_ns - d->start_ns);
    d->summary.needed_bytes = profile_records_offset(d->num_tracks) +
                              d->num_tracks * (size_t)most_records * sizeof *d->records;
}

static uint64_t time_of(const decoder_t *d, const profile_track_t *track, uint64_t cycles) {
    return track->open_ns - d->start_ns + (uint64_t)llround((double)cycles * d->ns_per_cycle);
}

/* Pairs each end with its beginning. An event whose end was dropped is left out. */
static void decode_track(decoder_t *d, size_t index, int timeline) {
    const profile_track_t *track = &d->tracks[index];
    const profile_record_t *records = d->records + index * d->header.capacity;
    profile_group_t *group = &d->summary.groups[index % d->header.num_groups];
    uint64_t began_ns[PROFILE_EVENT_COUNT], ns = time_of(d, track, 0);
    bool open[PROFILE_EVENT_COUNT] = {0};
    for (int64_t i = 0; i < min64(track->num_records, d->header.capacity); i++) {
        profile_event_t event = profile_record_event(records[i]);
        if (event >= PROFILE_EVENT_COUNT)
            continue;
        ns = time_of(d, track, profile_record_cycles(records[i]));
        if (profile_record_ends(records[i]) && open[event]) {
            perfetto_add_slice(&d->trace, timeline, event_names[event], NULL, began_ns[event], ns);
            group->event_ns[event] += (double)(ns - began_ns[event]);
            group->event_counts[event]++;
        }
        open[event] = !profile_record_ends(records[i]);
        began_ns[event] = ns;
    }

    uint64_t open_ns = time_of(d, track, 0), close_ns = time_of(d, track, track->cycles);
    char text[64];
    (void)snprintf(text, sizeof text, "block %zu", index / d->header.num_groups);
    perfetto_add_slice(&d->trace, timeline, text, NULL, open_ns, close_ns);
    bool dropped = track->num_records > d->header.capacity;
    if (dropped) {
        (void)snprintf(text, sizeof text, "%u records", track->num_records - d->header.capacity);
        perfetto_add_slice(&d->trace, timeline, "dropped", text, ns, close_ns);
    }
    group->ns += (double)((dropped ? ns : close_ns) - open_ns);
    group->num_tracks++;
}

static void decode_tracks(decoder_t *d, int top) {
    bool used[MOST_SMS] = {0};
    int first_timeline[MOST_SMS]; /* an SM's are consecutive */
    for (size_t i = 0; i < d->num_tracks; i++)
        if (was_recorded(&d->tracks[i]))
            used[d->tracks[i].sm] = true;
    for (int sm = 0; sm < MOST_SMS; sm++) {
        if (!used[sm])
            continue;
        int parent = perfetto_add_track(&d->trace, top, "SM %d", sm);
        first_timeline[sm] = parent + 1;
        for (uint32_t group = 0; group < d->header.num_groups; group++)
            perfetto_add_track(&d->trace, parent, "warp group %u", group);
    }
    for (size_t i = 0; i < d->num_tracks; i++)
        if (was_recorded(&d->tracks[i]))
            decode_track(d, i, first_timeline[d->tracks[i].sm] + (int)(i % d->header.num_groups));
}

static int add_top_track(decoder_t *d, const char *kernel) {
    if (d->summary.num_dropped > 0)
        return perfetto_add_track(&d->trace, PERFETTO_TOP, "%s (%lld records dropped)", kernel,
                                  (long long)d->summary.num_dropped);
    return perfetto_add_track(&d->trace, PERFETTO_TOP, "%s%s", kernel,
                              d->summary.num_blocks ? "" : " (recorded no events)");
}

attnd_status_t profile_decode(const void *buffer, size_t bytes, const char *kernel, text_t *trace,
                              profile_summary_t *summary) {
    decoder_t d = {0};
    TRY(open_buffer(&d, buffer, bytes));
    survey_tracks(&d);
    decode_tracks(&d, add_top_track(&d, kernel));
    attnd_status_t status = perfetto_write(&d.trace, trace);
    perfetto_free(&d.trace);
    if (summary)
        *summary = d.summary;
    return status;
}
