/* Prefixes over three small tiers, with copies that happen when the dice say. A page's contents are
 * a word of its key, so a model of plain arrays shows any page that is wrong or handed out twice.
 */
#include "core/random.h"
#include "kvcache/pages/lifecycle.h"
#include "kvcache/pages/prefix.h"
#include "tests/support/check.h"

enum { MOST_PAGES = 6, NUM_IDS = 3, MOST_SLOTS = 40 };

static struct {
    kv_shared_t shared;
    kv_t kv;
    page_pool_t host, disk;
    page_key_t keys[MOST_PAGES];
    prefix_t prefix;
    int64_t contents[NUM_TIERS][MOST_SLOTS], expected[NUM_IDS][MOST_PAGES], hits[NUM_TIERS];
} sim;

static int64_t roll(int64_t low, int64_t high) {
    return random_between(&test_rng, low, high);
}

/* A path from the root of a binary tree. */
static void invent_prompt(void) {
    uint64_t path = 1;
    sim.prefix.num_keys = (int32_t)roll(1, MOST_PAGES);
    for (int i = 0; i < sim.prefix.num_keys; i++) {
        path = 2 * path + (uint64_t)roll(0, 1);
        for (uint64_t word = 0; word < 4; word++)
            sim.keys[i].words[word] = (int64_t)mix64(4 * path + word);
    }
}

static void store(int64_t id) {
    sequence_t *draft;
    int32_t count = sim.prefix.num_keys, length;
    if (kv_draft(&sim.kv, &(kv_layer_t){.length = count}, 0, &draft) != ATTND_OK)
        return;
    for (int i = 0; i < count; i++)
        sim.expected[id][i] = sim.contents[TIER_DEVICE][draft->pages[i]] = sim.keys[i].words[3];
    CHECK_OK(kv_install(&sim.kv, draft, id, -1));
    CHECK_OK(prefix_publish(&sim.prefix, id, 0, 0, &length));
    CHECK_EQ(length, count);
    CHECK_EQ(prefix_match(&sim.prefix).end, count);
}

static void resume(int64_t id) {
    page_source_t sources[MOST_PAGES];
    sequence_t *draft;
    page_range_t range = prefix_match(&sim.prefix);
    if (range.end == 0 || prefix_draft(&sim.prefix, range, sources, &draft) != ATTND_OK)
        return;
    for (int i = range.first; i < range.end; i++) {
        page_source_t source = sources[i - range.first];
        sim.contents[TIER_DEVICE][draft->pages[i]] = sim.contents[source.tier][source.page];
        sim.expected[id][i] = sim.keys[i].words[3];
        sim.hits[source.tier]++;
    }
    prefix_arrived(&sim.prefix, draft, (int32_t)(roll(0, 9) ? range.end : roll(0, range.end)));
    prefix_release(&sim.prefix, range, sources);
    CHECK_OK(kv_install(&sim.kv, draft, id, -1));
}

static void copy_down(tier_t tier) {
    page_pool_t *from = sim.prefix.pools[tier - 1], *to = sim.prefix.pools[tier];
    int32_t page = pages_free(to) ? page_next_dirty(from) : -1;
    if (page < 0)
        return;
    int32_t slot = page_take(to);
    sim.contents[tier][slot] = sim.contents[tier - 1][page];
    if (page_publish(to, slot, &from->entries[page]) && tier == TIER_HOST)
        page_make_dirty(to, slot);
    page_drop(to, slot);
    page_clean(from, page);
}

static void audit(void) {
    int32_t holders[MOST_SLOTS] = {0};
    for (const sequence_t *s = kv_after(&sim.kv, -1); s; s = kv_after(&sim.kv, s->id))
        for (int32_t i = s->first_pos; i < s->num_pages; i++) {
            CHECK_EQ(sim.contents[TIER_DEVICE][s->pages[i]], sim.expected[s->id][i]);
            holders[s->pages[i]]++;
        }
    for (int tier = 0; tier < NUM_TIERS; tier++) {
        const page_pool_t *pool = sim.prefix.pools[tier];
        int32_t unheld = 0;
        for (int32_t page = 0; page < pool->num_pages; page++) {
            const page_entry_t *entry = page_entry(pool, page);
            CHECK_EQ(pool->holders[page], tier == TIER_DEVICE ? holders[page] : 0);
            CHECK(!entry || entry->key.words[3] == sim.contents[tier][page]);
            unheld += pool->holders[page] == 0;
        }
        CHECK_EQ(pages_unheld(pool), unheld);
    }
}

static void simulate(int32_t keep_tokens) {
    sim = (__typeof__(sim)){.shared.limit_bytes = SIZE_MAX};
    sim.prefix = (prefix_t){&sim.kv, {&sim.kv.pool, &sim.host, &sim.disk}, .keys = sim.keys};
    CHECK_OK(kv_init(&sim.kv, &sim.shared, 14, 1, 1));
    CHECK_OK(kv_add_index(&sim.kv));
    sim.kv.keep_tokens = keep_tokens;
    sim.kv.pool.keeps_published = true;
    for (int tier = TIER_HOST; tier < NUM_TIERS; tier++) {
        CHECK_OK(page_pool_init(sim.prefix.pools[tier], MOST_SLOTS / 2 * tier));
        CHECK_OK(page_pool_add_index(sim.prefix.pools[tier]));
        sim.prefix.pools[tier]->keeps_published = true;
    }
    for (int step = 0; step < 30000; step++) {
        int64_t die = roll(0, 9), id = roll(0, NUM_IDS - 1);
        invent_prompt();
        if (die < 2)
            (die ? store : resume)(id);
        else if (die == 2)
            kv_delete(&sim.kv, id, -1);
        else if (die == 3)
            kv_truncate(&sim.kv, id, roll(0, MOST_PAGES), -1);
        else
            copy_down(die % 2 ? TIER_HOST : TIER_DISK);
        audit();
    }
    for (int tier = 0; tier < NUM_TIERS; tier++)
        CHECK(sim.hits[tier] > 0 && sim.prefix.pools[tier]->num_evicted > 0);
    kv_destroy(&sim.kv);
    page_pool_destroy(&sim.host);
    page_pool_destroy(&sim.disk);
    CHECK_EQ(sim.shared.used_bytes, 0);
}

TEST(every_match_has_the_rows_that_were_published) {
    simulate(0);
}

TEST(and_so_has_a_match_in_a_window) {
    simulate(2);
}

int main(int argc, char **argv) {
    return run_unit_tests(argc, argv);
}
