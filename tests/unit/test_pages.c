/* The page table alone. test_scheduler_simulation.c checks them under random load. */
#include "core/random.h"
#include "kvcache/pages/access.h"
#include "kvcache/pages/lifecycle.h"
#include "tests/support/check.h"

static kv_t kv;
static kv_shared_t shared;

static void with_page_table(void (*body)(void)) {
    shared = (kv_shared_t){.limit_bytes = SIZE_MAX};
    CHECK_OK(kv_init(&kv, &shared, 8, 4, 2));
    body();
    kv_destroy(&kv);
    CHECK_EQ(shared.used_bytes, 0);
}

static kv_entry_t rows(int64_t id, int64_t start_pos, int32_t count) {
    return (kv_entry_t){id, count, start_pos, .step = -1};
}

/* Returns how many pages had to be copied. */
static size_t write_all(kv_entry_t *entries, int32_t count) {
    kv_access_t access = {entries, count, .writes = true};
    CHECK_OK(kv_reserve(&kv, &access));
    size_t copies = access.num_copies;
    kv_commit(&kv, &access);
    return copies;
}

static size_t write_one(int64_t id, int64_t start_pos, int32_t count) {
    kv_entry_t entry = rows(id, start_pos, count);
    return write_all(&entry, 1);
}

TEST(a_resend_needs_no_free_page) {
    write_one(1, 0, 32);
    CHECK_EQ(pages_free(&kv.pool), 0);
    write_one(1, 20, 12);
    write_one(1, 3, 1);
    CHECK_EQ(pages_free(&kv.pool), 7);
}

TEST(the_last_holder_in_a_job_writes_in_place) {
    write_one(1, 0, 6);
    CHECK_OK(kv_fork(&kv, 1, 2, -1));
    CHECK_OK(kv_fork(&kv, 1, 3, -1));
    CHECK_EQ(write_all((kv_entry_t[]){rows(1, 6, 1), rows(2, 6, 1), rows(3, 6, 1)}, 3), 2);
    CHECK_EQ(pages_free(&kv.pool), 4);
}

TEST(a_copy_holds_its_source_until_the_commit) {
    write_one(1, 0, 2);
    CHECK_OK(kv_fork(&kv, 1, 2, -1));
    kv_entry_t entry = rows(1, 2, 1);
    kv_access_t access = {&entry, 1, .writes = true};
    CHECK_OK(kv_reserve(&kv, &access));
    CHECK_OK(kv_delete(&kv, 2, -1));
    CHECK_EQ(pages_free(&kv.pool), 6);
    kv_commit(&kv, &access);
    CHECK_EQ(pages_free(&kv.pool), 7);
}

TEST(a_refusal_marks_every_sequence_at_fault) {
    write_one(1, 0, 3);
    kv_entry_t entries[] = {rows(7, 1, 1), rows(1, 3, 1), rows(8, 5, 1), rows(9, 5, 0)};
    kv_access_t access = {entries, 4, .writes = true};
    CHECK_FAILS(kv_reserve(&kv, &access), ATTND_CONTEXT_GAP, "start_pos is 1 for sequence 7");
    CHECK(entries[0].at_fault && !entries[1].at_fault && entries[2].at_fault &&
          !entries[3].at_fault);

    entries[0] = rows(7, 0, 29);
    access.num_entries = 2;
    CHECK_FAILS(kv_reserve(&kv, &access), ATTND_OUT_OF_PAGES, "8 more pages and the cache has 7");
    CHECK(entries[0].at_fault && !entries[1].at_fault);
    CHECK_EQ(kv.sequences.count, 1);
    write_one(7, 0, 28);
}

TEST(a_snapshot_keeps_its_pages_whatever_its_source_does) {
    write_one(1, 0, 6);
    sequence_t *snapshot;
    CHECK_OK(kv_snapshot(&kv, 1, &snapshot));
    CHECK_EQ(write_one(1, 0, 6), 2);
    CHECK_OK(kv_delete(&kv, 1, -1));
    CHECK_EQ(pages_free(&kv.pool), 6);
    kv_discard(&kv, snapshot);
    CHECK_EQ(pages_free(&kv.pool), 8);
}

TEST(an_installed_draft_replaces_its_namesake) {
    write_one(1, 0, 12);
    sequence_t *draft, *found;
    CHECK_FAILS(kv_draft(&kv, (kv_layer_t[]){{21, .step = 0}, {.length = 0}}, 0, &draft),
                ATTND_OUT_OF_PAGES, "6");
    CHECK_OK(kv_draft(&kv, (kv_layer_t[]){{2, .step = 0}, {.length = 5}}, 0, &draft));
    CHECK_OK(kv_install(&kv, draft, 1, -1));
    CHECK_OK(kv_find(&kv, 1, &found));
    CHECK(found == draft);
    CHECK_EQ(pages_free(&kv.pool), 6);
}

static attnd_status_t restore(int64_t id, int32_t *pages, int32_t num_pages) {
    sequence_t saved = {.id = id, .pages = pages, .num_pages = num_pages};
    return kv_restore(&kv, &saved, (kv_layer_t[]){{8, .step = 3}, {.length = 5}});
}

TEST(restoring_keeps_shared_pages_and_refuses_lies) {
    CHECK_OK(restore(1, (int32_t[]){0, 1}, 2));
    CHECK_OK(restore(2, (int32_t[]){0, 6}, 2));
    CHECK_INVALID(restore(2, (int32_t[]){0, 1}, 2), "repeated");
    CHECK_INVALID(restore(3, (int32_t[]){3, 8}, 2), "page 8");
    CHECK_INVALID(restore(3, (int32_t[]){3}, 1), "need 2");
    page_pool_restored(&kv.pool);
    CHECK_EQ(pages_free(&kv.pool), 5);
    CHECK_EQ(write_one(2, 1, 1), 1);
}

TEST(listing_pages_through_every_id_in_order) {
    enum { COUNT = 500 };
    write_one(0, 0, 1);
    while (kv.sequences.count < COUNT)
        CHECK_OK(kv_fork(&kv, 0, random_between(&test_rng, 1, KV_MAX_ID), 0));
    for (int i = 0; i < COUNT / 2; i++) {
        const sequence_t *some = kv_after(&kv, random_between(&test_rng, 0, KV_MAX_ID / 2));
        CHECK_OK(kv_delete(&kv, (some ? some : kv_after(&kv, 0))->id, -1));
    }
    int64_t after = -1, seen = 0;
    for (const sequence_t *next; (next = kv_after(&kv, after)); after = next->id, seen++)
        CHECK(next->id > after && map_get(&kv.sequences, next->id) == next);
    CHECK_EQ(seen, COUNT / 2);
}

TEST(a_refusal_in_a_later_group_leaves_the_earlier_ones_to_abort) {
    enum { COUNT = KV_GROUP_ENTRIES + 2 };
    static kv_entry_t entries[COUNT];
    write_one(0, 0, 2);
    CHECK_OK(kv_fork(&kv, 0, 1, -1));
    for (int i = 0; i < COUNT; i++)
        entries[i] = rows(i + 1, 0, i < 3);
    entries[COUNT - 1] = rows(COUNT, 0, 20);
    kv_access_t access = {entries, COUNT, .writes = true};
    CHECK_OK(kv_reserve(&kv, &access));
    CHECK_EQ(pages_free(&kv.pool), 4);
    CHECK_FAILS(kv_reserve(&kv, &access), ATTND_OUT_OF_PAGES, "5 more pages");
    kv_abort(&kv, &access);
    CHECK_EQ(access.num_reserved, 0);
    CHECK_EQ(pages_free(&kv.pool), 7);
    CHECK_EQ(kv.sequences.count, 2);
}

TEST(only_a_change_that_passes_its_checks_waits_for_the_saved_state) {
    write_one(1, 0, 6);
    shared.is_saved = true;
    kv_entry_t entry = rows(1, 7, 1);
    kv_access_t access = {&entry, 1, .writes = true};
    CHECK_FAILS(kv_reserve(&kv, &access), ATTND_CONTEXT_GAP, "7");
    CHECK_FAILS(kv_fork(&kv, 1, 1, -1), ATTND_ALREADY_EXISTS, "1");
    entry = rows(1, 6, 9);
    CHECK_FAILS(kv_reserve(&kv, &access), ATTND_OVERLOADED, "saved state");
    CHECK_FAILS(kv_truncate(&kv, 1, 0, -1), ATTND_OVERLOADED, "saved state");
    CHECK_EQ(pages_free(&kv.pool), 6);
}

int main(int argc, char **argv) {
    test_around = with_page_table;
    return run_unit_tests(argc, argv);
}
