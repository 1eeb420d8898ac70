/* A table of checkpoints under random use. A state is a hash of all tokens so far, which a stand-in
 * for the kernel keeps in the pages as the real one does. */
#include "core/random.h"
#include "kvcache/cache.h"
#include "kvcache/pages/checkpoints.h"
#include "kvcache/pages/lease.h"
#include "kvcache/pages/lifecycle.h"
#include "tests/support/check.h"

#include <string.h>

enum { PAGE = 16, NUM_PAGES = 24, LAYERS = 2, IDS = 4, MAX_LENGTH = 400 };

typedef struct {
    uint64_t state, log[PAGE];
} page_t;

/* What a layer should hold, and how far back it has been promised to go. */
typedef struct {
    int32_t length, start_pos, earliest;
    uint64_t states[MAX_LENGTH + 1];
} model_t;

static kv_t kv;
static page_t memory[NUM_PAGES][LAYERS];
static model_t models[IDS][LAYERS];

static int32_t between(int32_t low, int32_t high) {
    return (int32_t)random_between(&test_rng, low, high);
}

static uint64_t next_state(uint64_t state, uint64_t token) {
    return state * 0x100000001b3 + token;
}

static uint64_t state_at(const int32_t *pages, int layer, int32_t position) {
    if (position == 0)
        return 0;
    int32_t page = pages[(position - 1) / PAGE];
    CHECK(page != KV_NO_PAGE);
    uint64_t state = memory[page][layer].state;
    for (int32_t row = 0; row <= (position - 1) % PAGE; row++)
        state = next_state(state, memory[page][layer].log[row]);
    return state;
}

static void run_kernel(const int32_t *pages, int layer, int32_t start, int32_t end,
                       model_t *model) {
    uint64_t state = state_at(pages, layer, start);
    for (int32_t at = start; at < end; at++) {
        uint64_t token = random_next(&test_rng);
        if (pages[at / PAGE] != KV_NO_PAGE) {
            page_t *page = &memory[pages[at / PAGE]][layer];
            page->state = at % PAGE ? page->state : state;
            page->log[at % PAGE] = token;
        }
        state = next_state(state, token);
        model->states[at + 1] = next_state(model->states[at], token);
    }
}

static bool reaches(const model_t *model, int32_t to) {
    return to == 0 || to >= model->earliest || to == model->start_pos;
}

static bool all_reach(int64_t id, int32_t to) {
    return reaches(&models[id][0], to) && reaches(&models[id][1], to);
}

static void cut_models(int64_t id, int32_t to) {
    for (model_t *model = models[id]; model < models[id] + LAYERS; model++) {
        model->length = (int32_t)min64(model->length, to);
        model->start_pos = (int32_t)min64(model->start_pos, to);
        model->earliest = (int32_t)min64(model->earliest, to);
    }
}

static void note_write(model_t *model, int32_t start, int32_t length, int32_t furthest) {
    model->earliest = (int32_t)max64(min64(model->earliest, start), furthest - 16);
    model->start_pos = start;
    model->length = length;
}

static int32_t any_position(const model_t *model) {
    int32_t choices[] = {model->length, model->length, model->start_pos, between(0, model->length),
                         (int32_t)max64(model->length - between(0, 18), 0)};
    return model->length > MAX_LENGTH - 100 ? 0 : choices[between(0, 4)];
}

static int32_t any_count(void) {
    return between(1, between(0, 2) ? 18 : 90);
}

/* True if the call went through. Only a cut that is too deep, or a full pool, may stop it. */
static bool is_done(attnd_status_t status, bool is_allowed) {
    CHECK_MSG(is_allowed ? status == ATTND_OK || status == ATTND_OUT_OF_PAGES
                         : status == ATTND_CONFLICT,
              "%s: %s", attnd_status_name(status), attnd_last_error());
    return status == ATTND_OK;
}

static void write_layer(int64_t id, int layer, int32_t start, int32_t count) {
    model_t *model = &models[id][layer];
    kv_entry_t entry = {id, count, start, .step = -1};
    kv_access_t access = {&entry, 1, layer, .writes = true};
    if (start > model->length || !is_done(kv_reserve(&kv, &access), reaches(model, start)))
        return;
    if (between(0, 7) == 0) {
        kv_abort(&kv, &access);
        return;
    }
    for (size_t i = 0; i < access.num_copies; i++)
        memcpy(memory[access.copies[i].to], memory[access.copies[i].from], sizeof *memory);
    run_kernel(entry.sequence->pages, layer, start, start + count, model);
    kv_commit(&kv, &access);
    note_write(model, start, start + count, start + count);
}

static void write_under_lease(int64_t id, int32_t start, int32_t count) {
    kv_entry_t entry = {id, count, start, .step = -1};
    kv_access_t access = {&entry, 1, KV_ALL_LAYERS, .writes = true};
    lease_t *lease;
    if (start > min64(models[id][0].length, models[id][1].length) ||
        !is_done(lease_take(&kv, &access, 1, &lease), all_reach(id, start)))
        return;
    cut_models(id, start);
    lease_entry_t *leased = lease->entries;
    int32_t pages[MAX_LENGTH / PAGE] = {0}, end = start + count, length = between(start, end);
    for (int32_t i = 0; i < kv_pages_for(&kv, end); i++)
        pages[i] = lease_page(lease, leased, i);
    if (leased->copy_from >= 0)
        memcpy(memory[leased->pages[0]], memory[leased->copy_from], sizeof *memory);
    for (int layer = 0; layer < LAYERS; layer++)
        run_kernel(pages, layer, start, end, &models[id][layer]);
    if (!is_done(lease_check_length(lease, leased, length), length == start || length >= end - 16))
        length = end;
    if (between(0, 7) == 0) {
        lease_revoke(leased->sequence);
        lease_abort(lease);
        return;
    }
    lease_commit(lease, &length);
    for (int layer = 0; layer < LAYERS && length > start; layer++)
        note_write(&models[id][layer], start, length, count > 16 ? end : length);
}

static void act(void) {
    int64_t id = between(0, IDS - 1), other = (id + between(1, IDS - 1)) % IDS;
    int layer = between(0, LAYERS - 1), action = between(0, 9);
    int32_t at = any_position(&models[id][layer]), count = any_count();
    bool exists = map_get(&kv.sequences, id);
    if (action < 4) {
        write_layer(id, layer, at, count);
        if (action > 0)
            write_layer(id, 1 - layer, at, count);
    } else if (action < 8) {
        write_under_lease(id, at, count);
    } else if (exists && action == 8) {
        if (is_done(kv_truncate(&kv, id, at, -1), all_reach(id, at)))
            cut_models(id, at);
    } else if (exists) {
        kv_delete(&kv, other, -1);
        memset(models[other], 0, sizeof *models);
        if (is_done(kv_fork(&kv, id, other, at), all_reach(id, at))) {
            memcpy(models[other], models[id], sizeof *models);
            cut_models(other, at);
        }
    }
}

/* Every promised position has its state, and no page is held for any other. */
static void check_sequence(const sequence_t *sequence, int32_t *holders) {
    bool is_needed[MAX_LENGTH / PAGE] = {0};
    for (int layer = 0; layer < LAYERS; layer++) {
        const model_t *model = &models[sequence->id][layer];
        CHECK_EQ(sequence->layers[layer].length, model->length);
        CHECK(checkpoint_is_sound(&kv, &sequence->layers[layer], sequence->pages));
        for (int32_t at = 1; at <= model->length; at++)
            if (reaches(model, at)) {
                CHECK(state_at(sequence->pages, layer, at) == model->states[at]);
                is_needed[(at - 1) / PAGE] = true;
            }
    }
    for (int32_t i = 0; i < sequence->num_pages; i++) {
        CHECK_EQ(sequence->pages[i] != KV_NO_PAGE, is_needed[i]);
        if (is_needed[i])
            holders[sequence->pages[i]]++;
    }
}

TEST(every_promised_state_stays_and_no_other_page_does) {
    kv_shared_t shared = {.limit_bytes = SIZE_MAX};
    for (int32_t num_pages = 8; num_pages <= NUM_PAGES; num_pages += 16) {
        memset(models, 0, sizeof models);
        CHECK_OK(kv_init(&kv, &shared, num_pages, PAGE, LAYERS));
        kv.has_checkpoints = true;
        for (int step = 0; step < 20000; step++) {
            test_case("step %d with %d pages", step, num_pages);
            act();
            int32_t holders[NUM_PAGES] = {0}, held = 0;
            for (const sequence_t *s = kv_after(&kv, -1); s; s = kv_after(&kv, s->id))
                check_sequence(s, holders);
            for (int32_t page = 0; page < kv.pool.num_touched; page++) {
                CHECK_EQ(kv.pool.holders[page], holders[page]);
                held += holders[page] > 0;
            }
            CHECK_EQ(pages_free(&kv.pool), num_pages - held);
        }
        kv_destroy(&kv);
        CHECK_EQ(shared.used_bytes, 0);
    }
}

int main(int argc, char **argv) {
    return run_unit_tests(argc, argv);
}
