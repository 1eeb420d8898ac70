#include "kernels/index/selection.h"

static void sort_by_byte(candidate_t *to, const candidate_t *from, int32_t count, int shift) {
    int32_t starts[257] = {0};
    for (int32_t i = 0; i < count; i++)
        starts[1 + (from[i].rank >> shift & 255)]++;
    for (int byte = 1; byte < 256; byte++)
        starts[byte] += starts[byte - 1];
    for (int32_t i = 0; i < count; i++)
        to[starts[from[i].rank >> shift & 255]++] = from[i];
}

void selection_sort(selection_t *s) {
    for (int shift = 0; shift < 32; shift += 16) {
        sort_by_byte(s->spare, s->best, s->count, shift);
        sort_by_byte(s->best, s->spare, s->count, shift + 8);
    }
    if (s->count >= s->k) {
        s->count = s->k;
        s->bar = s->best[s->k - 1].rank;
    }
}

void selection_offer(selection_t *s, candidate_t candidate) {
    if (candidate.rank >= s->bar)
        return;
    s->best[s->count++] = candidate;
    if (s->count == selection_capacity(s->k))
        selection_sort(s);
}

void selection_offer_scores(selection_t *s, const float *scores, int32_t first, int count) {
    for (int i = 0; i < count; i++)
        selection_offer(s, (candidate_t){rank_of(scores[i]), first + i});
}
