/* Walks the lists' trie from the root. A node's members are neighbours in `order`; they have some
 * pages in common, and the next page sorts them into the node's children. */
#include "kvcache/groups.h"

#include "core/random.h"

#include <string.h>

enum { MOST_LEVELS = 6, NO_PAGE = -1 };

typedef struct {
    const page_list_t *lists;
    attnd_shared_prefix_t *prefix;
    int32_t page_size;
    int32_t *order;
    int32_t *table, *next, *sorted; /* for sort_by_page */
} search_t;

static int32_t page_at(const search_t *s, int32_t member, int32_t depth) {
    return depth < s->lists[member].count ? s->lists[member].pages[depth] : NO_PAGE;
}

/* The members are known to agree on `depth` pages. */
static int32_t common_pages(const search_t *s, const int32_t *members, int32_t count,
                            int32_t depth) {
    const page_list_t *first = &s->lists[members[0]];
    int32_t common = first->count;
    for (int32_t i = 1; i < count && common > depth; i++) {
        const page_list_t *list = &s->lists[members[i]];
        common = (int32_t)min64(common, list->count);
        if (common == depth || memcmp(list->pages + depth, first->pages + depth,
                                      (size_t)(common - depth) * sizeof(int32_t)) == 0)
            continue;
        for (common = depth; list->pages[common] == first->pages[common];)
            common++;
    }
    return common;
}

/* Makes neighbours of the members that have the same page at `depth`, through a hash table. */
static void sort_by_page(const search_t *s, int32_t *members, int32_t count, int32_t depth) {
    uint32_t size = 2 * (uint32_t)count;
    memset(s->table, -1, size * sizeof *s->table);
    for (int32_t i = 0; i < count; i++) {
        int32_t page = page_at(s, members[i], depth);
        uint32_t at = (uint32_t)mix64((uint64_t)page) % size;
        while (s->table[at] >= 0 && page_at(s, s->table[at], depth) != page)
            at = (at + 1) % size;
        s->next[members[i]] = s->table[at];
        s->table[at] = members[i];
    }
    int32_t *to = s->sorted;
    for (uint32_t at = 0; at < size; at++)
        for (int32_t member = s->table[at]; member >= 0; member = s->next[member])
            *to++ = member;
    memcpy(members, s->sorted, (size_t)count * sizeof *members);
}

/* Groups the members as one or by the node's children, and returns the page reads saved. */
/* NOLINTNEXTLINE(misc-no-recursion): at most MOST_LEVELS deep */
static int64_t group(const search_t *s, int32_t *members, int32_t count, int32_t depth, int level) {
    depth = common_pages(s, members, count, depth);
    int64_t as_one = (int64_t)(count - 1) * depth, by_children = 0;
    if (level < MOST_LEVELS && count > 2) {
        sort_by_page(s, members, count, depth);
        for (int32_t begin = 0, end = 0; begin < count; begin = end) {
            int32_t page = page_at(s, members[begin], depth);
            while (end < count && page_at(s, members[end], depth) == page)
                end++;
            if (end - begin > 1 && page != NO_PAGE)
                by_children += group(s, members + begin, end - begin, depth + 1, level + 1);
        }
    }
    for (int32_t i = 0; as_one > by_children && i < count; i++)
        s->prefix[members[i]] = (attnd_shared_prefix_t){members[0], depth * s->page_size};
    return max64(as_one, by_children);
}

attnd_status_t groups_find(const page_list_t *lists, int32_t count, int32_t page_size,
                           arena_t *scratch, attnd_shared_prefix_t *prefix, int64_t *saved_pages) {
    size_t n = (size_t)count;
    int32_t *memory = arena_alloc(scratch, (5 * n + 1) * sizeof *memory);
    if (!memory)
        return ATTND_OUT_OF_MEMORY;
    search_t search = {lists,      prefix,         page_size,     memory,
                       memory + n, memory + 3 * n, memory + 4 * n};
    for (int32_t b = 0; b < count; b++) {
        search.order[b] = b;
        prefix[b] = (attnd_shared_prefix_t){.group = -1};
    }
    *saved_pages = count > 1 ? group(&search, search.order, count, 0, 1) : 0;
    return ATTND_OK;
}
