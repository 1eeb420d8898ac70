/* Decoding a profile buffer. tests/daemon/test_profile.py reads the traces with Perfetto's own
 * definitions: with $SAMPLE_TRACE set, the first test here writes its trace to that file. */
#include "core/alloc.h"
#include "kernels/profile/decode.h"
#include "tests/support/check.h"

#include <stdio.h>
#include <stdlib.h>

enum { BLOCKS = 3, GROUPS = 2, CAPACITY = 6, CYCLES_PER_NS = 2 };

/* The timer's low 32 bits wrap within the launch. */
static const uint64_t START_NS = (7ull << 32) - 50;

static struct {
    profile_header_t header;
    profile_track_t tracks[BLOCKS][GROUPS];
    profile_record_t records[BLOCKS][GROUPS][CAPACITY];
} buffer;

static void put(int block, int group, uint64_t ns, profile_event_t event, bool ends) {
    uint32_t index = buffer.tracks[block][group].num_records++;
    if (index < CAPACITY)
        buffer.records[block][group][index] = profile_record(ns * CYCLES_PER_NS, event, ends);
}

/* Blocks 0 and 2 follow one another on SM 5. In group 1, softmax-update straddles the end of
 * gemm-qk. Group 0 of block 1 overflows by four records, and its group 1 never opens. */
static void record_launch(void) {
    memset(&buffer, 0, sizeof buffer);
    buffer.header = (profile_header_t){BLOCKS, GROUPS, CAPACITY, 0};
    for (int block = 0; block < BLOCKS; block++) {
        uint64_t open_ns = START_NS + (block == 2 ? 1000 : 0);
        for (int group = 0; group < (block == 1 ? 1 : GROUPS); group++)
            buffer.tracks[block][group] = (profile_track_t){
                open_ns, open_ns + 1000, 1000ull * CYCLES_PER_NS, block == 1 ? 131 : 5, 0};
        for (uint64_t i = 0; i < (block == 1 ? 10 : 2); i++)
            put(block, 0, 100 * i, EVENT_ISSUE_LOAD_KV, i % 2);
        if (block == 1)
            continue;
        put(block, 1, 100, EVENT_GEMM_QK, false);
        put(block, 1, 200, EVENT_SOFTMAX_UPDATE, false);
        put(block, 1, 400, EVENT_GEMM_QK, true);
        put(block, 1, 700, EVENT_SOFTMAX_UPDATE, true);
    }
}

static attnd_status_t decode(size_t bytes, profile_summary_t *summary, const char *path) {
    text_t trace = {0};
    attnd_status_t status = profile_decode(&buffer, bytes, "sample", &trace, summary);
    FILE *file = path ? fopen(path, "wb") : NULL;
    if (file)
        CHECK(fwrite(trace.data, 1, trace.length, file) == trace.length && fclose(file) == 0);
    text_free(&trace);
    return status;
}

TEST(the_summary_adds_up_events_and_counts_what_was_dropped) {
    profile_summary_t summary;
    record_launch();
    CHECK_OK(decode(sizeof buffer, &summary, getenv("SAMPLE_TRACE")));
    CHECK_EQ(summary.num_blocks, BLOCKS);
    CHECK_EQ(summary.span_ns, 2000);
    CHECK_EQ(summary.num_records, 18);
    CHECK_EQ(summary.num_dropped, 4);
    CHECK_EQ(summary.needed_bytes, sizeof buffer + sizeof(profile_record_t) * BLOCKS * GROUPS * 4);
    CHECK_EQ(summary.groups[0].event_counts[EVENT_ISSUE_LOAD_KV], 5);
    CHECK_EQ(summary.groups[0].ns, 1000 + 500 + 1000);
    CHECK_EQ(summary.groups[1].num_tracks, 2);
    CHECK_EQ(summary.groups[1].event_ns[EVENT_GEMM_QK], 2 * 300);
    CHECK_EQ(summary.groups[1].event_ns[EVENT_SOFTMAX_UPDATE], 2 * 500);
}

TEST(a_buffer_that_nothing_wrote_is_an_empty_profile) {
    profile_summary_t summary;
    memset(&buffer, 0, sizeof buffer);
    CHECK_OK(decode(sizeof buffer, &summary, NULL));
    CHECK_EQ(summary.num_blocks, 0);
    CHECK_OK(decode(3, &summary, NULL));
}

TEST(a_header_that_claims_more_than_the_buffer_is_refused) {
    record_launch();
    CHECK_INVALID(decode(sizeof buffer - 1, NULL, NULL), "3 blocks of 2 warp groups");
}

TEST(each_failed_allocation_is_reported_and_leaks_nothing) {
    record_launch();
    int64_t live = mem_live_blocks();
    for (int64_t n = 1, spared = 0; !spared; n++) {
        mem_fail_nth(n);
        attnd_status_t status = decode(sizeof buffer, NULL, NULL);
        spared = mem_failure_pending();
        mem_fail_nth(0);
        CHECK_EQ(status, spared ? ATTND_OK : ATTND_OUT_OF_MEMORY);
        CHECK_EQ(mem_live_blocks(), live);
    }
}

int main(int argc, char **argv) {
    return run_unit_tests(argc, argv);
}
