/* The slices of a Perfetto track must nest. A slice that overlaps others therefore moves to a
 * further lane: a sibling track of the same name, which the viewer draws as part of the first. */
#include "core/perfetto.h"

#include "core/alloc.h"

#include <stdlib.h>

/* Strings are offsets into perfetto_t.strings. */
struct perfetto_track {
    int parent;
    size_t name;
};

struct perfetto_slice {
    int track;
    size_t name, detail;
    uint64_t begin_ns, end_ns;
};

static size_t keep_string(perfetto_t *trace, const char *string) {
    size_t offset = trace->strings.length;
    text_append(&trace->strings, string, strlen(string) + 1);
    return offset;
}

int perfetto_add_track(perfetto_t *trace, int parent, const char *format, ...) {
    if (RESERVE(trace->tracks, trace->tracks_capacity, trace->num_tracks + 1) != ATTND_OK) {
        trace->failed = true;
        return PERFETTO_TOP;
    }
    trace->tracks[trace->num_tracks++] = (struct perfetto_track){parent, trace->strings.length};
    va_list args;
    va_start(args, format);
    text_vprintf(&trace->strings, format, args);
    va_end(args);
    text_add_char(&trace->strings, '\0');
    return (int)trace->num_tracks;
}

void perfetto_add_slice(perfetto_t *trace, int track, const char *name, const char *detail,
                        uint64_t begin_ns, uint64_t end_ns) {
    if (RESERVE(trace->slices, trace->slices_capacity, trace->num_slices + 1) != ATTND_OK) {
        trace->failed = true;
        return;
    }
    struct perfetto_slice *slice = &trace->slices[trace->num_slices++];
    *slice = (struct perfetto_slice){
        .track = track, .begin_ns = begin_ns, .end_ns = end_ns > begin_ns ? end_ns : begin_ns};
    slice->name = keep_string(trace, name);
    slice->detail = keep_string(trace, detail ? detail : "");
}

void perfetto_free(perfetto_t *trace) {
    mem_free(trace->tracks);
    mem_free(trace->slices);
    text_free(&trace->strings);
    *trace = (perfetto_t){0};
}

/* ---- Protobuf ---- */

enum { WIRE_NUMBER = 0, WIRE_BYTES = 2, LENGTH_BYTES = 4 };

static void put_varint(text_t *out, uint64_t value) {
    for (; value >= 0x80; value >>= 7)
        text_add_char(out, (char)(value | 0x80));
    text_add_char(out, (char)value);
}

static void put_number(text_t *out, unsigned field, uint64_t value) {
    put_varint(out, field << 3 | WIRE_NUMBER);
    put_varint(out, value);
}

static void put_string(text_t *out, unsigned field, const char *string) {
    put_varint(out, field << 3 | WIRE_BYTES);
    put_varint(out, strlen(string));
    text_add(out, string);
}

/* A message's length comes first, so it gets a varint of fixed size that is filled in later. */
static size_t open_message(text_t *out, unsigned field) {
    put_varint(out, field << 3 | WIRE_BYTES);
    text_append(out, (char[LENGTH_BYTES]){0}, LENGTH_BYTES);
    return out->length;
}

static void close_message(text_t *out, size_t start) {
    size_t length = out->length - start;
    for (int i = 0; !out->failed && i < LENGTH_BYTES; i++, length >>= 7)
        out->data[start - LENGTH_BYTES + i] = (char)((length & 0x7F) | (i + 1 < LENGTH_BYTES) << 7);
}

/* ---- Perfetto's messages, by the numbers of their fields ---- */

enum { TRACE_PACKET = 1 };
enum { PACKET_TIMESTAMP = 8, PACKET_SEQUENCE = 10, PACKET_EVENT = 11, PACKET_TRACK = 60 };
enum { TRACK_UUID = 1, TRACK_NAME = 2, TRACK_PARENT = 5, TRACK_ORDERING = 11, TRACK_RANK = 12 };
enum { EVENT_ANNOTATION = 4, EVENT_TYPE = 9, EVENT_TRACK = 11, EVENT_NAME = 23 };
enum { ANNOTATION_STRING = 6, ANNOTATION_NAME = 10 };
enum { ORDERING_BY_RANK = 3, TYPE_BEGIN = 1, TYPE_END = 2 };

enum { MOST_NESTED = 8 };

typedef struct {
    uint64_t uuid;
    uint64_t ends_ns[MOST_NESTED]; /* of the slices that are open, outermost first */
    int depth;
} lane_t;

typedef struct {
    const perfetto_t *trace;
    text_t *out;
    lane_t *lanes; /* of the track being written */
    size_t num_lanes, lanes_capacity;
    uint64_t last_uuid;
} writer_t;

static size_t open_packet(text_t *out) {
    size_t packet = open_message(out, TRACE_PACKET);
    put_number(out, PACKET_SEQUENCE, 1);
    return packet;
}

static void put_track(const writer_t *writer, int track, uint64_t uuid) {
    const struct perfetto_track *described = &writer->trace->tracks[track - 1];
    text_t *out = writer->out;
    size_t packet = open_packet(out), descriptor = open_message(out, PACKET_TRACK);
    put_number(out, TRACK_UUID, uuid);
    put_string(out, TRACK_NAME, writer->trace->strings.data + described->name);
    if (described->parent != PERFETTO_TOP)
        put_number(out, TRACK_PARENT, (uint64_t)described->parent);
    put_number(out, TRACK_ORDERING, ORDERING_BY_RANK);
    put_number(out, TRACK_RANK, (uint64_t)track);
    close_message(out, descriptor);
    close_message(out, packet);
}

/* Begins a slice, or with no name ends the innermost. */
static void put_event(text_t *out, uint64_t uuid, uint64_t ns, const char *name,
                      const char *detail) {
    size_t packet = open_packet(out);
    put_number(out, PACKET_TIMESTAMP, ns);
    size_t event = open_message(out, PACKET_EVENT);
    put_number(out, EVENT_TYPE, name ? TYPE_BEGIN : TYPE_END);
    put_number(out, EVENT_TRACK, uuid);
    if (name)
        put_string(out, EVENT_NAME, name);
    if (detail && *detail) {
        size_t annotation = open_message(out, EVENT_ANNOTATION);
        put_string(out, ANNOTATION_NAME, "detail");
        put_string(out, ANNOTATION_STRING, detail);
        close_message(out, annotation);
    }
    close_message(out, event);
    close_message(out, packet);
}

static void end_slices_until(text_t *out, lane_t *lane, uint64_t ns) {
    while (lane->depth > 0 && lane->ends_ns[lane->depth - 1] <= ns)
        put_event(out, lane->uuid, lane->ends_ns[--lane->depth], NULL, NULL);
}

static attnd_status_t find_lane(writer_t *writer, const struct perfetto_slice *slice,
                                lane_t **found) {
    for (size_t i = 0; i < writer->num_lanes; i++) {
        lane_t *lane = *found = &writer->lanes[i];
        end_slices_until(writer->out, lane, slice->begin_ns);
        if (lane->depth == 0 ||
            (lane->depth < MOST_NESTED && slice->end_ns <= lane->ends_ns[lane->depth - 1]))
            return ATTND_OK;
    }
    TRY(RESERVE(writer->lanes, writer->lanes_capacity, writer->num_lanes + 1));
    *found = &writer->lanes[writer->num_lanes];
    **found = (lane_t){.uuid = writer->num_lanes ? ++writer->last_uuid : (uint64_t)slice->track};
    if (writer->num_lanes++)
        put_track(writer, slice->track, (*found)->uuid);
    return ATTND_OK;
}

static attnd_status_t put_slices(writer_t *writer) {
    const perfetto_t *trace = writer->trace;
    for (size_t i = 0; i < trace->num_slices; i++) {
        const struct perfetto_slice *slice = &trace->slices[i];
        lane_t *lane;
        TRY(find_lane(writer, slice, &lane));
        put_event(writer->out, lane->uuid, slice->begin_ns, trace->strings.data + slice->name,
                  trace->strings.data + slice->detail);
        lane->ends_ns[lane->depth++] = slice->end_ns;
        bool ends_track = i + 1 == trace->num_slices || slice[1].track != slice->track;
        while (ends_track && writer->num_lanes > 0)
            end_slices_until(writer->out, &writer->lanes[--writer->num_lanes], UINT64_MAX);
    }
    return ATTND_OK;
}

/* By track, then by beginning, with a slice before those that it contains. */
static int compare_slices(const void *left, const void *right) {
    const struct perfetto_slice *a = left, *b = right;
    if (a->track != b->track)
        return a->track - b->track;
    if (a->begin_ns != b->begin_ns)
        return a->begin_ns < b->begin_ns ? -1 : 1;
    return (a->end_ns < b->end_ns) - (a->end_ns > b->end_ns);
}

attnd_status_t perfetto_write(perfetto_t *trace, text_t *out) {
    if (trace->failed || trace->strings.failed)
        return FAIL(ATTND_OUT_OF_MEMORY, "out of host memory for a trace");
    if (trace->num_slices > 0)
        qsort(trace->slices, trace->num_slices, sizeof *trace->slices, compare_slices);
    writer_t writer = {.trace = trace, .out = out, .last_uuid = trace->num_tracks};
    for (size_t track = 1; track <= trace->num_tracks; track++)
        put_track(&writer, (int)track, track);
    attnd_status_t status = put_slices(&writer);
    mem_free(writer.lanes);
    return status == ATTND_OK ? text_status(out) : status;
}
