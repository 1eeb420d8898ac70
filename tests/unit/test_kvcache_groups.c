/* Groups of sequences that begin with the same pages. */
#include "core/random.h"
#include "kvcache/groups.h"
#include "tests/support/check.h"

#include <string.h>

enum { MOST_LISTS = 40, MOST_PAGES = 30, PAGE_SIZE = 16 };

static attnd_shared_prefix_t prefix[MOST_LISTS];

#define LIST(...)                                                                                  \
    { (const int32_t[]){__VA_ARGS__}, (int32_t)COUNT_OF(((int32_t[]){__VA_ARGS__})) }

/* Also checks that every group is true, and saves what is claimed. */
static int64_t find(const page_list_t *lists, int32_t count) {
    arena_t arena = {0};
    int64_t saved, counted = 0;
    CHECK_OK(groups_find(lists, count, PAGE_SIZE, &arena, prefix, &saved));
    arena_free(&arena);
    for (int32_t b = 0; b < count; b++) {
        int32_t first = prefix[b].group, pages = prefix[b].length / PAGE_SIZE;
        if (first < 0)
            continue;
        CHECK(pages > 0 && pages <= lists[b].count);
        CHECK(prefix[first].group == first && prefix[first].length == prefix[b].length);
        CHECK(memcmp(lists[b].pages, lists[first].pages, (size_t)pages * sizeof(int32_t)) == 0);
        counted += b == first ? 0 : pages;
    }
    CHECK_EQ(saved, counted);
    return saved;
}

TEST(forks_of_one_prompt_form_a_group_and_others_none) {
    const page_list_t lists[] = {LIST(5, 6, 7), LIST(9, 6), LIST(5, 6, 8), {NULL, 0}, LIST(5, 6)};
    CHECK_EQ(find(lists, 5), 4);
    CHECK(prefix[1].group < 0 && prefix[3].group < 0);
    CHECK_EQ(find(lists, 2), 0);
    CHECK_EQ(find(lists, 0), 0);
}

TEST(long_tasks_win_over_the_short_prompt_that_they_share) {
    const page_list_t lists[] = {LIST(0, 1, 2, 3), LIST(0, 4, 5, 6), LIST(0, 1, 2, 3),
                                 LIST(0, 4, 5, 6), LIST(0, 9)};
    CHECK_EQ(find(lists, 5), 8);
}

TEST(a_long_prompt_wins_over_the_short_tasks_under_it) {
    const page_list_t lists[] = {LIST(0, 1, 2, 3), LIST(0, 1, 2, 4), LIST(0, 1, 2, 3),
                                 LIST(0, 1, 2, 4)};
    CHECK_EQ(find(lists, 4), 9);
}

TEST(pages_that_agree_only_after_a_difference_are_not_shared) {
    const page_list_t lists[] = {LIST(0, 1, 2, 3), LIST(0, 9, 2, 3)};
    CHECK_EQ(find(lists, 2), 1);
}

TEST(random_forks_give_true_groups) {
    for (int round = 0; round < 500; round++) {
        int32_t pages[MOST_LISTS][MOST_PAGES], fresh = 0;
        int32_t count = (int32_t)random_between(&test_rng, 1, MOST_LISTS);
        page_list_t lists[MOST_LISTS];
        for (int32_t b = 0; b < count; b++) {
            int64_t parent = random_between(&test_rng, 0, b),
                    kept = random_between(&test_rng, 0, MOST_PAGES);
            for (int i = 0; i < MOST_PAGES; i++)
                pages[b][i] = parent < b && i < kept ? pages[parent][i] : fresh++;
            lists[b] = (page_list_t){pages[b], (int32_t)random_between(&test_rng, 0, MOST_PAGES)};
        }
        find(lists, count);
    }
}

int main(int argc, char **argv) {
    return run_unit_tests(argc, argv);
}
