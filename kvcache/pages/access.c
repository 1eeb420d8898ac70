#include "kvcache/pages/access.h"

#include "core/alloc.h"

#include <inttypes.h>

#define EACH_ENTRY(entry, access)                                                                  \
    for (kv_entry_t *entry = (access)->entries, /* NOLINT(bugprone-macro-parentheses) */           \
             *end_ = (access)->num_entries ? (entry) + (access)->num_entries : (entry);            \
         (entry) != end_; (entry)++)

static bool is_written(const kv_access_t *access, const kv_entry_t *entry) {
    return access->writes && entry->num_rows > 0;
}

static kv_layer_t layer_of(const kv_access_t *access, const kv_entry_t *entry) {
    return entry->sequence ? entry->sequence->layers[access->layer] : (kv_layer_t){0};
}

/* ---- The rules. Each checks one entry. ---- */

typedef attnd_status_t (*rule_t)(const kv_access_t *access, const kv_entry_t *entry);

static attnd_status_t must_exist(const kv_access_t *access, const kv_entry_t *entry) {
    if (access->writes || entry->sequence)
        return ATTND_OK;
    return FAIL(ATTND_SEQUENCE_NOT_FOUND,
                "seq_ids has %" PRId64 ", and the cache has no such sequence; write it from "
                "start_pos 0 first",
                entry->id);
}

static attnd_status_t must_not_be_late(const kv_access_t *access, const kv_entry_t *entry) {
    int64_t last = layer_of(access, entry).step;
    if (!is_written(access, entry) || entry->step < 0 || entry->step >= last)
        return ATTND_OK;
    return FAIL(ATTND_STALE_STEP,
                "steps has %" PRId64 " for sequence %" PRId64
                ", whose layer %d was last written at step %" PRId64 "; use that or a later one",
                entry->step, entry->id, access->layer, last);
}

static attnd_status_t must_leave_no_gap(const kv_access_t *access, const kv_entry_t *entry) {
    int32_t length = layer_of(access, entry).length;
    if (!is_written(access, entry) || entry->start_pos <= length)
        return ATTND_OK;
    return FAIL(ATTND_CONTEXT_GAP,
                "start_pos is %" PRId64 " for sequence %" PRId64
                ", whose layer %d has %d tokens; send the context from position %d on",
                entry->start_pos, entry->id, access->layer, length, length);
}

static attnd_status_t must_fit(const kv_access_t *access, const kv_entry_t *entry) {
    if (!is_written(access, entry) ||
        (entry->start_pos >= 0 && entry->start_pos <= KV_MAX_LENGTH - entry->num_rows))
        return ATTND_OK;
    return INVALID("start_pos is %" PRId64 " for sequence %" PRId64
                   "; its rows must lie from position 0 to %d",
                   entry->start_pos, entry->id, KV_MAX_LENGTH);
}

/* Goes backwards, so that the message is about the first entry at fault. */
static attnd_status_t mark_at_fault(kv_access_t *access, rule_t rule) {
    attnd_status_t verdict = ATTND_OK;
    for (int32_t i = access->num_entries; i-- > 0;) {
        attnd_status_t status = rule(access, &access->entries[i]);
        access->entries[i].at_fault = status != ATTND_OK;
        if (status != ATTND_OK)
            verdict = status;
    }
    return verdict;
}

/* ---- Pages ---- */

/* Lists the shared pages that the entry writes. Each loses a holder for now, so that the last of
 * the job's sequences on a page is its only holder and writes in place. */
static attnd_status_t list_copies(kv_t *kv, kv_access_t *access, const kv_entry_t *entry,
                                  size_t *capacity) {
    sequence_t *sequence = entry->sequence;
    int64_t end = min64(ceil_div(entry->length, kv->page_size), sequence->num_pages);
    for (int32_t i = (int32_t)(entry->start_pos / kv->page_size); i < end; i++) {
        int32_t page = sequence->pages[i];
        if (kv->pool.holders[page] == 1)
            continue;
        TRY(RESERVE(access->copies, *capacity, access->num_copies + 1));
        access->copies[access->num_copies++] = (kv_copy_t){sequence, i, .from = page};
        kv->pool.holders[page]--;
    }
    return ATTND_OK;
}

static attnd_status_t count_pages(kv_t *kv, kv_access_t *access) {
    attnd_status_t status = ATTND_OK;
    size_t capacity = 0;
    int64_t needed = 0;
    EACH_ENTRY(entry, access) {
        if (!is_written(access, entry) || status != ATTND_OK)
            continue;
        size_t copies_before = access->num_copies;
        if (entry->sequence)
            status = list_copies(kv, access, entry, &capacity);
        int32_t held = entry->num_pages;
        entry->num_pages = (int32_t)max64(held, ceil_div(entry->length, kv->page_size));
        int64_t wanted = entry->num_pages - held + (int64_t)(access->num_copies - copies_before);
        entry->at_fault = wanted > 0;
        needed += wanted;
    }
    /* The source of a copy stays held until the access ends. */
    for (size_t i = 0; i < access->num_copies; i++)
        kv->pool.holders[access->copies[i].from]++;

    if (status == ATTND_OK && needed > pages_free(&kv->pool))
        return FAIL(ATTND_OUT_OF_PAGES,
                    "the new rows need %" PRId64 " more pages and the cache has %d free; delete "
                    "sequences or use a larger cache",
                    needed, pages_free(&kv->pool));
    EACH_ENTRY(entry, access) {
        entry->at_fault = false;
    }
    return status;
}

static attnd_status_t grow_page_lists(kv_t *kv, kv_access_t *access) {
    EACH_ENTRY(entry, access) {
        if (!is_written(access, entry))
            continue;
        if (!entry->sequence) {
            TRY(sequence_make_room(kv));
            entry->sequence = sequence_create(kv);
            if (!entry->sequence)
                return ATTND_OUT_OF_MEMORY;
            entry->is_new = true;
            kv->num_pending++;
        }
        sequence_t *sequence = entry->sequence;
        TRY(RESERVE(sequence->pages, sequence->page_capacity, (size_t)entry->num_pages));
    }
    return ATTND_OK;
}

/* New pages stand beyond the sequence's num_pages until the commit. */
static void take_pages(kv_t *kv, kv_access_t *access) {
    for (size_t i = 0; i < access->num_copies; i++) {
        kv_copy_t *copy = &access->copies[i];
        copy->to = copy->sequence->pages[copy->index] = page_take(&kv->pool);
        sequence_changed_from(copy->sequence, copy->index);
    }
    EACH_ENTRY(entry, access) {
        if (is_written(access, entry))
            for (int32_t i = entry->sequence->num_pages; i < entry->num_pages; i++)
                entry->sequence->pages[i] = page_take(&kv->pool);
    }
}

/* Frees the list of copies, and the new sequences that were not committed. */
static void end_access(kv_t *kv, kv_access_t *access) {
    EACH_ENTRY(entry, access) {
        if (entry->is_new) {
            kv_discard(kv, entry->sequence);
            kv->num_pending--;
        }
        entry->is_new = false;
        entry->sequence = NULL;
    }
    mem_free(access->copies);
    access->copies = NULL;
    access->num_copies = 0;
}

static attnd_status_t check_and_prepare(kv_t *kv, kv_access_t *access) {
    static const rule_t rules[] = {must_exist, must_not_be_late, must_leave_no_gap, must_fit};
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        TRY(mark_at_fault(access, rules[i]));
    EACH_ENTRY(entry, access) {
        if (is_written(access, entry))
            TRY(sequence_check_cut(kv, entry->id, layer_of(access, entry).length,
                                   entry->start_pos));
        entry->length = is_written(access, entry) ? (int32_t)entry->start_pos + entry->num_rows
                                                  : layer_of(access, entry).length;
        entry->num_pages = entry->sequence ? entry->sequence->num_pages : 0;
    }
    TRY(count_pages(kv, access));
    return grow_page_lists(kv, access);
}

attnd_status_t kv_reserve(kv_t *kv, kv_access_t *access) {
    access->copies = NULL;
    access->num_copies = 0;
    EACH_ENTRY(entry, access) {
        entry->sequence = map_get(&kv->sequences, entry->id);
        entry->is_new = false;
    }
    attnd_status_t status = check_and_prepare(kv, access);
    if (status == ATTND_OK)
        take_pages(kv, access);
    else
        end_access(kv, access);
    return status;
}

void kv_commit(kv_t *kv, kv_access_t *access) {
    for (size_t i = 0; i < access->num_copies; i++)
        page_drop(&kv->pool, access->copies[i].from);
    EACH_ENTRY(entry, access) {
        sequence_t *sequence = entry->sequence;
        if (entry->num_rows == 0)
            continue;
        if (entry->is_new) {
            kv->num_pending--;
            entry->is_new = false;
            sequence_enter(kv, sequence, entry->id);
        }
        kv_touch(kv, sequence);
        if (!access->writes)
            continue;
        kv_layer_t *layer = &sequence->layers[access->layer];
        bool shrinks = entry->length < layer->length;
        *layer = (kv_layer_t){entry->length, entry->step < 0 ? layer->step : entry->step};
        sequence->num_pages = entry->num_pages;
        if (shrinks)
            sequence_trim(kv, sequence);
    }
    end_access(kv, access);
}

void kv_abort(kv_t *kv, kv_access_t *access) {
    for (size_t i = 0; i < access->num_copies; i++) {
        const kv_copy_t *copy = &access->copies[i];
        copy->sequence->pages[copy->index] = copy->from;
        sequence_changed_from(copy->sequence, copy->index);
        page_drop(&kv->pool, copy->to);
    }
    EACH_ENTRY(entry, access) {
        if (is_written(access, entry)) {
            entry->sequence->num_pages = entry->num_pages;
            sequence_trim(kv, entry->sequence);
        }
    }
    end_access(kv, access);
}
