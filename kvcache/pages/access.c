#include "kvcache/pages/access.h"

#include "core/alloc.h"
#include "kvcache/pages/checkpoints.h"

#include <inttypes.h>

/* The entries that one call handles. */
typedef struct {
    kv_entry_t *first, *end;
} group_t;

static group_t group_of(const kv_access_t *access, int32_t first, int32_t end) {
    return first < end ? (group_t){access->entries + first, access->entries + end} : (group_t){0};
}

static bool is_written(const kv_access_t *access, const kv_entry_t *entry) {
    return access->writes && entry->num_rows > 0;
}

/* A lease must pass a write's rules even where it only reads. */
static bool is_checked(const kv_access_t *access, const kv_entry_t *entry) {
    return is_written(access, entry) || access->layer == KV_ALL_LAYERS;
}

static int32_t find_shortest_layer(const kv_t *kv, const sequence_t *sequence) {
    int32_t length = kv_shortest_layer(kv, sequence->layers), index = 0;
    while (sequence->layers[index].length != length)
        index++;
    return index;
}

/* The layer that is accessed; of all layers, the shortest. */
static int32_t layer_index(const kv_access_t *access, const kv_entry_t *entry) {
    return access->layer == KV_ALL_LAYERS ? entry->shortest_layer : access->layer;
}

static kv_layer_t layer_of(const kv_access_t *access, const kv_entry_t *entry) {
    return entry->sequence ? entry->sequence->layers[layer_index(access, entry)] : (kv_layer_t){0};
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

static attnd_status_t must_not_be_fenced(const kv_access_t *access, const kv_entry_t *entry) {
    bool applies = is_checked(access, entry) && entry->sequence;
    return applies ? sequence_check_epoch(entry->sequence, entry->epoch) : ATTND_OK;
}

static attnd_status_t must_not_be_leased(const kv_access_t *access, const kv_entry_t *entry) {
    bool applies = is_checked(access, entry) && entry->sequence;
    return applies ? sequence_check_unleased(entry->sequence) : ATTND_OK;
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
    if (!is_checked(access, entry) || entry->start_pos <= length)
        return ATTND_OK;
    return FAIL(ATTND_CONTEXT_GAP,
                "start_pos is %" PRId64 " for sequence %" PRId64
                ", whose layer %d has %d tokens; send the context from position %d on",
                entry->start_pos, entry->id, layer_index(access, entry), length, length);
}

static attnd_status_t must_fit(const kv_access_t *access, const kv_entry_t *entry) {
    if (!is_written(access, entry) ||
        (entry->start_pos >= 0 && entry->start_pos <= KV_MAX_LENGTH - entry->num_rows))
        return ATTND_OK;
    return INVALID("start_pos is %" PRId64 " for sequence %" PRId64
                   "; its rows must lie from position 0 to %d",
                   entry->start_pos, entry->id, KV_MAX_LENGTH);
}

static attnd_status_t must_not_cut_too_far(const kv_access_t *access, const kv_entry_t *entry) {
    if (!is_checked(access, entry) || !entry->sequence)
        return ATTND_OK;
    TRY(sequence_check_cut(entry->sequence, entry->start_pos));
    return checkpoints_check_cut(access->kv, entry->sequence, access->layer, entry->start_pos);
}

static attnd_status_t must_not_need_freed_rows(const kv_access_t *access, const kv_entry_t *entry) {
    if (!entry->sequence || entry->num_rows == 0 || access->layer == KV_ALL_LAYERS)
        return ATTND_OK;
    int64_t first_query =
        access->writes ? entry->start_pos : layer_of(access, entry).length - entry->num_rows;
    int64_t first_read = access->window ? max64(first_query - access->window + 1, 0) : 0;
    if (first_read >= entry->sequence->first_pos)
        return ATTND_OK;
    return FAIL(ATTND_CONFLICT,
                "the request needs sequence %" PRId64 " from position %" PRId64
                ", and keep_tokens has freed its rows before %d; use a window_left below "
                "keep_tokens, or truncate the sequence to 0 and send it again",
                entry->id, first_read, entry->sequence->first_pos);
}

/* Goes backwards, so that the message is about the first entry at fault. */
static attnd_status_t mark_at_fault(const kv_access_t *access, group_t group, rule_t rule) {
    attnd_status_t verdict = ATTND_OK;
    for (kv_entry_t *entry = group.end; entry != group.first;) {
        attnd_status_t status = rule(access, --entry);
        entry->at_fault = status != ATTND_OK;
        if (status != ATTND_OK)
            verdict = status;
    }
    return verdict;
}

static attnd_status_t check_rules(kv_t *kv, kv_access_t *access, group_t group) {
    static const rule_t rules[] = {
        must_exist,        must_not_be_fenced, must_not_be_leased,       must_not_be_late,
        must_leave_no_gap, must_fit,           must_not_need_freed_rows, must_not_cut_too_far};
    access->kv = kv;
    for (kv_entry_t *entry = group.first; entry != group.end; entry++) {
        entry->sequence = map_get(&kv->sequences, entry->id);
        entry->is_new = false;
        bool spans_layers = entry->sequence && access->layer == KV_ALL_LAYERS;
        entry->shortest_layer = spans_layers ? find_shortest_layer(kv, entry->sequence) : 0;
    }
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        TRY(mark_at_fault(access, group, rules[i]));
    for (kv_entry_t *entry = group.first; entry != group.end; entry++) {
        entry->length = is_written(access, entry) ? (int32_t)entry->start_pos + entry->num_rows
                                                  : layer_of(access, entry).length;
        entry->num_pages = entry->sequence ? entry->sequence->num_pages : 0;
    }
    return ATTND_OK;
}

attnd_status_t kv_check(kv_t *kv, kv_access_t *access) {
    return check_rules(kv, access, group_of(access, 0, access->num_entries));
}

/* ---- Pages ---- */

/* Lists the shared pages that the entry writes. Each loses a holder for now, so that the last of
 * the group's sequences on a page is its only holder and writes in place. */
static attnd_status_t list_copies(kv_t *kv, kv_access_t *access, const kv_entry_t *entry) {
    const sequence_t *sequence = entry->sequence;
    int64_t end = min64(kv_pages_for(kv, entry->length), sequence->num_pages);
    for (int32_t i = (int32_t)(entry->start_pos / kv->page_size); i < end; i++) {
        int32_t page = sequence->pages[i];
        if (page == KV_NO_PAGE || page_is_writable(&kv->pool, page))
            continue;
        TRY(RESERVE(access->copies, access->copy_capacity, access->num_copies + 1));
        access->copies[access->num_copies++] = (kv_copy_t){entry, i, .from = page};
        kv->pool.holders[page]--;
    }
    return ATTND_OK;
}

/* The pages that the entry writes and its list of `listed` pages lacks. */
static int64_t count_missing(const kv_t *kv, const kv_entry_t *entry, int32_t listed) {
    int32_t first = first_written_page(kv, entry->start_pos, entry->length);
    int32_t end = kv_pages_for(kv, entry->length);
    int64_t missing = max64(end - max64(first, listed), 0);
    for (int32_t i = first; entry->sequence && i < min64(end, listed); i++)
        missing += entry->sequence->pages[i] == KV_NO_PAGE;
    return missing;
}

static attnd_status_t count_pages(kv_t *kv, kv_access_t *access, group_t group) {
    attnd_status_t status = ATTND_OK;
    size_t first_copy = access->num_copies;
    int64_t needed = 0;
    for (kv_entry_t *entry = group.first; entry != group.end && status == ATTND_OK; entry++) {
        if (!is_written(access, entry))
            continue;
        size_t copies_before = access->num_copies;
        if (entry->sequence)
            status = list_copies(kv, access, entry);
        int64_t wanted = count_missing(kv, entry, entry->num_pages) +
                         (int64_t)(access->num_copies - copies_before);
        entry->num_pages = (int32_t)max64(entry->num_pages, kv_pages_for(kv, entry->length));
        entry->at_fault = wanted > 0;
        needed += wanted;
    }
    /* The source of a copy stays held until the access ends. */
    for (size_t i = first_copy; i < access->num_copies; i++)
        kv->pool.holders[access->copies[i].from]++;

    if (status == ATTND_OK)
        TRY(kv_check_free(kv, "the new rows need", needed));
    for (kv_entry_t *entry = group.first; entry != group.end; entry++)
        entry->at_fault = false;
    return status;
}

static attnd_status_t grow_page_lists(kv_t *kv, const kv_access_t *access, group_t group) {
    for (kv_entry_t *entry = group.first; entry != group.end; entry++) {
        if (!is_written(access, entry))
            continue;
        TRY(kv_may_change(kv->shared));
        if (!entry->sequence) {
            TRY(sequence_make_room(kv));
            TRY(sequence_create(kv, 0, &entry->sequence));
            entry->sequence->epoch = entry->epoch;
            entry->is_new = true;
            kv->num_pending++;
        }
        TRY(sequence_reserve(kv, entry->sequence, entry->num_pages));
    }
    return ATTND_OK;
}

/* New pages stand beyond the sequence's num_pages until the commit, or in place of KV_NO_PAGE. */
static void take_missing(kv_t *kv, const kv_entry_t *entry) {
    sequence_t *sequence = entry->sequence;
    for (int32_t i = sequence->num_pages; i < entry->num_pages; i++)
        sequence->pages[i] = KV_NO_PAGE;
    int32_t end = kv_pages_for(kv, entry->length);
    for (int32_t i = first_written_page(kv, entry->start_pos, entry->length); i < end; i++) {
        if (sequence->pages[i] != KV_NO_PAGE)
            continue;
        sequence->pages[i] = page_take(&kv->pool);
        if (i < sequence->num_pages)
            sequence_changed_from(sequence, i);
    }
}

static void take_pages(kv_t *kv, kv_access_t *access, group_t group, size_t first_copy) {
    for (size_t i = first_copy; i < access->num_copies; i++) {
        kv_copy_t *copy = &access->copies[i];
        copy->to = copy->entry->sequence->pages[copy->index] = page_take(&kv->pool);
        sequence_changed_from(copy->entry->sequence, copy->index);
    }
    for (kv_entry_t *entry = group.first; entry != group.end; entry++)
        if (is_written(access, entry))
            take_missing(kv, entry);
}

/* Frees the group's new sequences that were not committed, and after the last the list of copies.
 */
static void end_group(kv_t *kv, kv_access_t *access, group_t group) {
    for (kv_entry_t *entry = group.first; entry != group.end; entry++) {
        if (entry->is_new) {
            kv_discard(kv, entry->sequence);
            kv->num_pending--;
        }
        entry->is_new = false;
        entry->sequence = NULL;
    }
    if (access->num_reserved == 0) {
        mem_free(access->copies);
        access->copies = NULL;
        access->copy_capacity = 0;
    }
}

attnd_status_t kv_reserve(kv_t *kv, kv_access_t *access) {
    int32_t end = (int32_t)min64(access->num_reserved + KV_GROUP_ENTRIES, access->num_entries);
    group_t group = group_of(access, access->num_reserved, end);
    size_t first_copy = access->num_copies;
    attnd_status_t status = check_rules(kv, access, group);
    if (status == ATTND_OK)
        status = count_pages(kv, access, group);
    if (status == ATTND_OK)
        status = grow_page_lists(kv, access, group);
    if (status == ATTND_OK) {
        take_pages(kv, access, group, first_copy);
        access->num_reserved = end;
    } else {
        access->num_copies = first_copy;
        end_group(kv, access, group);
    }
    return status;
}

/* ---- Ending, from the last group to the first ---- */

static group_t pop_group(kv_access_t *access) {
    int32_t end = access->num_reserved;
    access->num_reserved = (int32_t)max64(end - KV_GROUP_ENTRIES, 0);
    return group_of(access, access->num_reserved, end);
}

static const kv_copy_t *pop_copy(kv_access_t *access, group_t group) {
    size_t count = access->num_copies;
    return count && access->copies[count - 1].entry >= group.first
               ? &access->copies[--access->num_copies]
               : NULL;
}

static kv_layer_t layer_after(const kv_access_t *access, const kv_entry_t *entry) {
    kv_layer_t old = layer_of(access, entry);
    int32_t start_pos = (int32_t)entry->start_pos;
    return (kv_layer_t){
        entry->length, entry->step < 0 ? old.step : entry->step, start_pos,
        access->kv->has_checkpoints ? checkpoint_earliest(&old, start_pos, entry->length) : 0};
}

static void commit_write(kv_t *kv, const kv_access_t *access, const kv_entry_t *entry) {
    sequence_t *sequence = entry->sequence;
    kv_layer_t *layer = &sequence->layers[access->layer], old = *layer;
    bool shrinks = entry->length < layer->length;
    *layer = layer_after(access, entry);
    sequence->num_pages = entry->num_pages;
    checkpoints_release(kv, sequence, &old);
    sequence_rewritten_from(kv, sequence, layer->start_pos);
    sequence_slide_window(kv, sequence);
    if (shrinks) {
        sequence_cut(kv, sequence, KV_MAX_LENGTH);
        sequence_shrink(kv, sequence);
    }
}

void kv_commit(kv_t *kv, kv_access_t *access) {
    group_t group = pop_group(access);
    for (const kv_copy_t *copy; (copy = pop_copy(access, group));)
        page_drop(&kv->pool, copy->from);
    for (kv_entry_t *entry = group.first; entry != group.end; entry++) {
        if (entry->num_rows == 0)
            continue;
        if (entry->is_new) {
            kv->num_pending--;
            entry->is_new = false;
            sequence_enter(kv, entry->sequence, entry->id);
        }
        kv_touch(kv, entry->sequence);
        if (access->writes)
            commit_write(kv, access, entry);
    }
    end_group(kv, access, group);
}

void kv_abort(kv_t *kv, kv_access_t *access) {
    group_t group = pop_group(access);
    for (const kv_copy_t *copy; (copy = pop_copy(access, group));) {
        copy->entry->sequence->pages[copy->index] = copy->from;
        sequence_changed_from(copy->entry->sequence, copy->index);
        page_drop(&kv->pool, copy->to);
    }
    for (kv_entry_t *entry = group.first; entry != group.end; entry++)
        if (is_written(access, entry)) {
            kv_layer_t unwritten = layer_after(access, entry);
            entry->sequence->num_pages = entry->num_pages;
            checkpoints_release(kv, entry->sequence, &unwritten);
            sequence_cut(kv, entry->sequence, KV_MAX_LENGTH);
            sequence_shrink(kv, entry->sequence);
        }
    end_group(kv, access, group);
}
