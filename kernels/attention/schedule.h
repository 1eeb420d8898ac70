/* The planner that fills the table of tiles.h: it finds the segments, chooses how often to split
 * their keys, and puts them in order. Its work grows with the sequences, not the tiles.
 *
 * The same code runs on one host thread, and on one block of the GPU where lengths live there. So
 * it is written in phases, each a loop over independent items, with a barrier between them. The
 * order in which threads arrive may change the order of tiles, but never a result. */
#pragma once

#include "kernels/attention/tiles.h"
#include "kernels/plan/threads.h"

#include <math.h>

BEGIN_C

enum {
    MAX_SPLITS = 128,
    MAX_SHARING_ROWS = 64, /* in a KV head, of a sequence that shares a prefix's tiles */
    LENGTH_CLASSES = 64,
    SPLIT_CHOICES = 30,
};

/* How long a kernel takes. */
typedef struct {
    int32_t workers; /* that run a tile each at once; 0 if the kernel is not used */
    float step_us;   /* for a worker that memory keeps up with */
    float tile_us;   /* to start and end a tile */
    float read_us;   /* for the device to read one step's keys and values */
} tile_costs_t;

typedef struct {
    attnd_attention_t attention;
    int32_t batch_size;
    attnd_lengths_t lengths;
    const attnd_shared_prefix_t *prefixes; /* optional */
    tile_shape_t shapes[NUM_KERNELS];
    tile_costs_t costs[NUM_KERNELS];
    int32_t decode_q_len;  /* sequences with up to so many query tokens go to the decode kernel */
    int32_t sharing_q_len; /* and with up to so many, may share a prefix's tiles */
    int32_t max_slots;
    float slot_us;        /* for the device to write one, and to read it back */
    float evict_first_us; /* KV that takes longer to read is kept in L2 as usual; see l2.h */
    bool batch_invariant;
    tile_table_t table;
} schedule_t;

/* Segments whose longest tiles have about as many steps. They are split alike. */
typedef struct {
    int32_t segments, tiles;
    int32_t tokens, merged_tokens; /* the second need a slot even if they are not split */
    int32_t longest;               /* steps */
    int32_t steps, reads;          /* of all tiles, and over KV once, in units of class_unit */
    int32_t splits, first_segment;
} length_class_t;

/* The sequences that share a prefix. */
typedef struct {
    int32_t members, q_len, length, member;
    int32_t first_token, slot, splits;
} prefix_group_t;

/* What the planner's threads share. Arrays of the batch's size follow; see scratch_arrays_t. */
typedef struct {
    length_class_t classes[NUM_KERNELS][LENGTH_CLASSES];
    float estimates[NUM_KERNELS][SPLIT_CHOICES];
    int32_t longest[NUM_KERNELS], segment_ends[NUM_KERNELS];
    tile_counts_t counts;
    int32_t sharing_tokens, saved_steps, prefix_tokens, slots;
} schedule_scratch_t;

typedef struct {
    int32_t *ranks;  /* of each sequence's segment in its class, then of each group's */
    int32_t *steps;  /* of the longest tile of the same */
    int32_t *counts; /* the tiles of each segment in order, the merged tokens of each sequence, 0 */
    int32_t *places; /* of each sequence's tokens among its group's */
    prefix_group_t *groups;
} scratch_arrays_t;

HOST_DEVICE size_t schedule_scratch_bytes(int32_t batch_size, bool prefixes) {
    size_t each = prefixes ? 8 * sizeof(int32_t) + sizeof(prefix_group_t) : 4 * sizeof(int32_t);
    return sizeof(schedule_scratch_t) + (size_t)batch_size * each + sizeof(int32_t);
}

typedef struct {
    const schedule_t *in;
    schedule_scratch_t *all;
    scratch_arrays_t arrays;
    bool shares;
} planner_t;

/* ---- Segments ---- */

HOST_DEVICE segment_t sequence_segment(const attnd_lengths_t *lengths, int32_t b) {
    segment_t segment = {0, 0, 0, 0, 0, 1, NO_SLOT, false, 0, 0, {0}};
    segment.q_start = lengths->qo_indptr[b];
    segment.q_len = lengths_q_len(lengths, b);
    segment.kv_start = lengths_kv_start(lengths, b);
    segment.kv_len = lengths_kv_len(lengths, b);
    return segment;
}

/* The keys, in whole steps, that sequence b could leave to its group. All its rows see them. */
HOST_DEVICE int32_t sharable_keys(const schedule_t *in, const segment_t *sequence, int32_t b) {
    attnd_shared_prefix_t prefix = in->prefixes[b];
    if (prefix.group < 0 || sequence->q_len == 0 || sequence->q_len > in->sharing_q_len)
        return 0;
    int32_t step = in->shapes[PREFILL_KERNEL].keys;
    return max32(min32(prefix.length, sequence->kv_len - sequence->q_len), 0) / step * step;
}

/* The tiles, for each block of heads, that a group saves. */
HOST_DEVICE int32_t saved_tiles(const schedule_t *in, const prefix_group_t *group) {
    return group->members - blocks_of(group->q_len, in->shapes[PREFILL_KERNEL].tokens);
}

/* The group whose tiles read sequence b's prefix, or NULL. */
HOST_DEVICE prefix_group_t *group_of(const planner_t *p, int32_t b) {
    if (!p->shares || p->arrays.places[b] < 0)
        return NULL;
    prefix_group_t *group = &p->arrays.groups[p->in->prefixes[b].group];
    return saved_tiles(p->in, group) > 0 ? group : NULL;
}

/* Segment i is sequence i, or the prefix of group i - batch_size. It may have no tokens. */
HOST_DEVICE segment_t segment_at(const planner_t *p, int32_t i) {
    const schedule_t *in = p->in;
    if (i < in->batch_size) {
        segment_t segment = sequence_segment(&in->lengths, i);
        const prefix_group_t *group = group_of(p, i);
        segment.first_key = group ? group->length : 0;
        return segment;
    }
    const prefix_group_t *group = &p->arrays.groups[i - in->batch_size];
    segment_t segment = {0, 0, 0, 0, group->length, 1, NO_SLOT, true, 0, 0, {0}};
    if (saved_tiles(in, group) > 0) {
        segment.q_len = group->q_len;
        segment.kv_start = sequence_segment(&in->lengths, group->member).kv_start;
    }
    return segment;
}

HOST_DEVICE int32_t num_candidates(const planner_t *p) {
    return p->shares ? 2 * p->in->batch_size : p->in->batch_size;
}

HOST_DEVICE bool is_always_merged(const segment_t *segment) {
    return segment->is_prefix || segment->first_key > 0;
}

HOST_DEVICE int kernel_of(const schedule_t *in, const segment_t *segment) {
    return !segment->is_prefix && segment->q_len <= in->decode_q_len ? DECODE_KERNEL
                                                                     : PREFILL_KERNEL;
}

HOST_DEVICE int32_t steps_at(const attnd_attention_t *attention, const tile_shape_t *shape,
                             const segment_t *segment, int32_t token) {
    tile_t tile = tile_at(attention, shape, segment, token);
    tile_keep_split(&tile, shape->keys, 0, 1);
    return tile.num_steps;
}

/* The steps of a segment's tiles, judged by its first and its last. */
typedef struct {
    int32_t longest, mean;
} segment_steps_t;

HOST_DEVICE segment_steps_t steps_of(const attnd_attention_t *attention, const tile_shape_t *shape,
                                     const segment_t *segment) {
    int32_t first = steps_at(attention, shape, segment, 0), last = first;
    if (segment->q_len > shape->tokens)
        last = steps_at(attention, shape, segment, segment->q_len - shape->tokens);
    segment_steps_t steps = {max32(first, last), (first + last + 1) / 2};
    return steps;
}

/* Four classes to an octave, the longest first. */
HOST_DEVICE int length_class(int32_t steps) {
    int octave = highest_bit((uint32_t)steps + 3);
    return max32(LENGTH_CLASSES - 1 - (4 * (octave - 2) + ((steps + 3) >> (octave - 2) & 3)), 0);
}

/* A class counts its steps in units of 2^class_unit, so that their sum fits 32 bits. */
HOST_DEVICE int class_unit(int length_class) {
    return max32((LENGTH_CLASSES - 1 - length_class) / 4 - 3, 0);
}

/* ---- Shared prefixes ---- */

HOST_DEVICE void gather_groups(planner_t *p) {
    const schedule_t *in = p->in;
    FOR_EACH_THREAD (g, in->batch_size) {
        prefix_group_t empty = {0, 0, INT32_MAX, 0, 0, NO_SLOT, 0};
        p->arrays.groups[g] = empty;
    }
    threads_sync();
    FOR_EACH_THREAD (b, in->batch_size) {
        segment_t sequence = sequence_segment(&in->lengths, b);
        int32_t keys = sharable_keys(in, &sequence, b);
        p->arrays.places[b] = -1;
        if (keys == 0)
            continue;
        prefix_group_t *group = &p->arrays.groups[in->prefixes[b].group];
        p->arrays.places[b] = threads_add(&group->q_len, sequence.q_len);
        threads_add(&group->members, 1);
        threads_min(&group->length, keys);
        threads_max(&group->member, b);
    }
    threads_sync();
}

/* Sharing must save more than the merge that it brings, and its partial results must fit. */
HOST_DEVICE bool sharing_pays(planner_t *p) {
    const float MERGE_US = 4;
    const int32_t PLENTY = 1 << 10;
    const schedule_t *in = p->in;
    const tile_shape_t *shape = &in->shapes[PREFILL_KERNEL];
    FOR_EACH_THREAD (g, in->batch_size) {
        const prefix_group_t *group = &p->arrays.groups[g];
        int32_t saved = saved_tiles(in, group);
        if (saved <= 0)
            continue;
        threads_add(&p->all->sharing_tokens, group->q_len);
        threads_add(&p->all->saved_steps,
                    (int32_t)min64((int64_t)saved * (group->length / shape->keys), PLENTY));
    }
    threads_sync();
    /* Unshared, these steps would mostly come from L2, at about twice the speed of memory. */
    float saved_us = (float)p->all->saved_steps * (float)in->attention.num_kv_heads *
                     in->costs[PREFILL_KERNEL].read_us / 2;
    float partials_us = 2 * (float)p->all->sharing_tokens * in->slot_us;
    return (saved_us > MERGE_US + partials_us || p->all->saved_steps >= PLENTY) &&
           p->all->sharing_tokens <= in->max_slots / 2;
}

/* ---- Splits ---- */

HOST_DEVICE void count_classes(planner_t *p) {
    const schedule_t *in = p->in;
    FOR_EACH_THREAD (i, num_candidates(p)) {
        segment_t segment = segment_at(p, i);
        if (segment.q_len <= 0)
            continue;
        int kernel = kernel_of(in, &segment);
        segment_steps_t steps = steps_of(&in->attention, &in->shapes[kernel], &segment);
        int number = length_class(steps.longest), unit = class_unit(number);
        int32_t tiles = tiles_of(&segment, &in->shapes[kernel]);
        length_class_t *own = &p->all->classes[kernel][number];
        p->arrays.ranks[i] = threads_add(&own->segments, 1);
        p->arrays.steps[i] = steps.longest;
        threads_add(&own->tiles, tiles);
        threads_add(&own->tokens, segment.q_len);
        if (is_always_merged(&segment))
            threads_add(&own->merged_tokens, segment.q_len);
        threads_add(&own->steps, (int32_t)((uint32_t)tiles * (uint32_t)(steps.mean >> unit)));
        threads_add(&own->reads, steps.longest >> unit);
        threads_max(&own->longest, steps.longest);
        threads_max(&p->all->longest[kernel], steps.longest);
    }
    threads_sync();
}

/* The most steps that a choice leaves a tile. The longest are split 1 to 16 ways, then into each
 * even number up to 24, then four ways to an octave up to MAX_SPLITS. */
HOST_DEVICE int32_t steps_of_choice(int32_t longest, int choice) {
    int32_t splits = choice < 16   ? choice + 1
                     : choice < 20 ? 2 * choice - 14
                                   : (4 + (choice - 17) % 4) << ((choice - 9) / 4);
    return blocks_of(longest, splits);
}

/* One warp. How long the kernel and the merge would take if no tile had more than `most` steps;
 * infinite if the partial results would take more than `max_slots`. */
HOST_DEVICE float estimate_us(const planner_t *p, int kernel, int32_t most, int32_t max_slots) {
    const float MERGE_US = 3.2f, MERGE_US_PER_SPLIT = 0.08f, STRAGGLING = 0.2f;
    const tile_costs_t *costs = &p->in->costs[kernel];
    float tiles = 0, steps = 0, reads = 0, long_tiles = 0, long_steps = 0, slots = 0;
    FOR_EACH_LANE (number, LENGTH_CLASSES) {
        const length_class_t *own = &p->all->classes[kernel][number];
        if (own->segments == 0)
            continue;
        float splits = (float)blocks_of(own->longest, most),
              unit = (float)(1 << class_unit(number));
        float own_tiles = (float)own->tiles * splits,
              own_steps = (float)(uint32_t)own->steps * unit;
        tiles += own_tiles;
        steps += own_steps;
        reads += (float)own->reads * unit;
        if (2 * own->longest > most)
            long_tiles += own_tiles, long_steps += own_steps;
        slots += splits > 1 ? splits * (float)own->tokens : (float)own->merged_tokens;
    }
    tiles = lanes_add(tiles), steps = lanes_add(steps), reads = lanes_add(reads);
    long_tiles = lanes_add(long_tiles), long_steps = lanes_add(long_steps);
    slots = lanes_add(slots);
    bool splits = most < p->all->longest[kernel];
    if (splits && slots > (float)max_slots)
        return INFINITY;

    /* A step is slower while all workers wait for memory than in a last wave that few are in. */
    float workers = (float)costs->workers;
    float memory_us = reads * (float)p->in->attention.num_kv_heads * costs->read_us;
    float busy_us = fmaxf(costs->step_us, memory_us / steps * workers);
    float waves = floorf(long_tiles / workers), rest = long_tiles / workers - waves;
    float each = long_steps / long_tiles;
    float even_us = (steps * busy_us + tiles * costs->tile_us) / workers;
    float waves_us = waves * (each * busy_us + costs->tile_us) +
                     (rest > 0 ? each * fmaxf(costs->step_us, rest * busy_us) + costs->tile_us : 0);
    float longest_us = (float)most * costs->step_us + costs->tile_us;
    float us = fmaxf(fmaxf(even_us, waves_us), longest_us) +
               STRAGGLING * ((float)most - steps / tiles) * costs->step_us;
    us += slots * p->in->slot_us;
    if (splits)
        us += (p->shares ? 0 : MERGE_US) +
              MERGE_US_PER_SPLIT * (float)p->all->longest[kernel] / (float)most;
    return us;
}

/* The decode kernel's warps for each tile. Fewer mean more tiles at once, which hide each other's
 * starts and read neighbouring heads together. They are halved while the longest tile then takes
 * little more than its share, or while that saves a wave for less than the cost of one. */
HOST_DEVICE int32_t choose_warps(const tile_costs_t *costs, float tiles, float steps,
                                 float longest) {
    const float SLACK = 1.25f;
    int32_t warps = 2 * DECODE_WORKER_WARPS;
    float at_once = (float)costs->workers / 2, longest_us = longest * costs->step_us / 2;
    for (; warps > 1 && tiles > at_once; warps /= 2, at_once *= 2, longest_us *= 2)
        if (warps <= DECODE_WORKER_WARPS && SLACK * steps < 2 * at_once * longest &&
            longest_us > costs->tile_us)
            break;
    return warps;
}

/* One warp. Tells the kernel what its tiles are like, now that their splits are known. */
HOST_DEVICE void give_hints(const planner_t *p, int kernel, int32_t most) {
    float tiles = 0, steps = 0, reads = 0;
    FOR_EACH_LANE (number, LENGTH_CLASSES) {
        const length_class_t *own = &p->all->classes[kernel][number];
        float unit = (float)(1 << class_unit(number));
        tiles += (float)own->tiles * (float)own->splits;
        steps += (float)(uint32_t)own->steps * unit;
        reads += (float)own->reads * unit * (float)p->in->attention.num_kv_heads;
    }
    tiles = lanes_add(tiles), steps = lanes_add(steps), reads = lanes_add(reads);
    const tile_costs_t *costs = &p->in->costs[kernel];
    tile_counts_t *counts = &p->all->counts;
    float workers = (float)costs->workers, read_us = reads * costs->read_us;
    /* Tiles that read the same KV must run together, and not drift apart while waiting for it. */
    bool together = tiles <= workers && 1.5f * read_us * workers < steps * costs->step_us;
    counts->evict_first[kernel] =
        read_us <= p->in->evict_first_us && (together || steps <= 1.5f * reads);
    if (kernel == DECODE_KERNEL)
        counts->decode_warps = p->in->batch_invariant
                                   ? DECODE_WORKER_WARPS
                                   : choose_warps(costs, tiles, steps, (float)most);
}

HOST_DEVICE void choose_splits(planner_t *p) {
    schedule_scratch_t *all = p->all;
    /* Where both kernels have work, each gets half of the slots that sharing leaves. */
    int32_t sharing_slots = p->shares ? 2 * all->sharing_tokens : 0;
    int32_t max_slots = all->longest[PREFILL_KERNEL] && all->longest[DECODE_KERNEL]
                            ? (p->in->max_slots - sharing_slots) / 2
                            : p->in->max_slots;
    FOR_EACH_WARP (i, p->in->batch_invariant ? 0 : NUM_KERNELS * SPLIT_CHOICES) {
        int kernel = i / SPLIT_CHOICES, choice = i % SPLIT_CHOICES;
        if (all->longest[kernel])
            all->estimates[kernel][choice] =
                estimate_us(p, kernel, steps_of_choice(all->longest[kernel], choice), max_slots);
    }
    threads_sync();

    FOR_EACH_WARP (kernel, NUM_KERNELS) {
        int best = lanes_argmin(all->estimates[kernel], SPLIT_CHOICES);
        int32_t most = max32(steps_of_choice(all->longest[kernel], best), 1), before = 0;
        FOR_EACH_LANE (number, LENGTH_CLASSES) {
            length_class_t *own = &all->classes[kernel][number];
            own->splits = own->segments ? blocks_of(own->longest, most) : 0;
            own->first_segment = lanes_count(own->segments, &before);
        }
        all->segment_ends[kernel] = before;
        give_hints(p, kernel, most);
    }
    threads_sync();
}

/* The splits of a segment that may not depend on its batch. They weigh the time that it takes alone
 * against what a large batch spends on starting tiles. */
HOST_DEVICE int32_t invariant_splits(const tile_costs_t *costs, int32_t steps, int32_t tiles) {
    int32_t splits = (int32_t)sqrtf((float)steps * costs->step_us / (2 * costs->tile_us));
    return max32(min32(min32(splits, costs->workers / tiles), MAX_SPLITS), 1);
}

/* ---- The table ---- */

/* Shares the KV heads out evenly over as few sections as fit L2. */
HOST_DEVICE void divide_segment(const attnd_attention_t *attention, const tile_shape_t *shape,
                                segment_t *segment) {
    segment->depth = blocks_of(segment->q_len, shape->tokens);
    segment->section = shape->head_blocks * shape->column_blocks;
    if (segment->depth == 1)
        return;
    int32_t kv_heads = attention->num_kv_heads;
    int32_t sections = blocks_of(kv_heads, max32(shape->l2_keys / max32(segment->kv_len, 1), 1));
    segment->section = segment->section / kv_heads * blocks_of(kv_heads, sections);
}

HOST_DEVICE void write_segments(planner_t *p) {
    const schedule_t *in = p->in;
    schedule_scratch_t *all = p->all;
    int32_t *merged_counts = p->arrays.counts + in->table.num_segments;
    FOR_EACH_THREAD (i, num_candidates(p)) {
        segment_t segment = segment_at(p, i);
        if (segment.q_len > 0) {
            int kernel = kernel_of(in, &segment);
            int32_t steps = p->arrays.steps[i];
            int32_t tiles = tiles_of(&segment, &in->shapes[kernel]);
            const length_class_t *own = &all->classes[kernel][length_class(steps)];
            segment.splits = in->batch_invariant
                                 ? invariant_splits(&in->costs[kernel], steps, tiles)
                                 : own->splits;
            if (segment.splits > 1 || is_always_merged(&segment))
                segment.slot = threads_add(&all->slots, segment.splits * segment.q_len);
            if (segment.is_prefix) {
                prefix_group_t *group = &p->arrays.groups[i - in->batch_size];
                group->first_token = segment.q_start =
                    threads_add(&all->prefix_tokens, segment.q_len);
                group->slot = segment.slot;
                group->splits = segment.splits;
            }
            int32_t place = (kernel == DECODE_KERNEL ? all->segment_ends[PREFILL_KERNEL] : 0) +
                            own->first_segment + p->arrays.ranks[i];
            divide_segment(&in->attention, &in->shapes[kernel], &segment);
            in->table.segments[place] = segment;
            p->arrays.counts[place] = tiles * segment.splits;
        }
        if (i < in->batch_size) {
            merge_t merge = {
                segment.q_start, segment.q_len, segment.slot, segment.splits, 0, 0, 0, 0};
            in->table.merges[i] = merge;
            merged_counts[i] = segment.slot == NO_SLOT ? 0 : segment.q_len;
        }
    }
    threads_sync();
}

HOST_DEVICE void write_members(planner_t *p) {
    const tile_table_t *table = &p->in->table;
    FOR_EACH_THREAD (b, p->in->batch_size) {
        const prefix_group_t *group = group_of(p, b);
        if (!group)
            continue;
        segment_t sequence = sequence_segment(&p->in->lengths, b);
        int32_t place = p->arrays.places[b];
        for (int32_t token = 0; token < sequence.q_len; token++)
            table->prefix_tokens[group->first_token + place + token] = sequence.q_start + token;
        table->merges[b].prefix_slot = group->slot + place;
        table->merges[b].prefix_splits = group->splits;
        table->merges[b].prefix_q_len = group->q_len;
    }
}

HOST_DEVICE void write_starts(planner_t *p) {
    const tile_table_t *table = &p->in->table;
    const int32_t *ends = p->all->segment_ends;
    int32_t *sums = p->arrays.counts, *merged_sums = sums + table->num_segments;
    int32_t used = ends[PREFILL_KERNEL] + ends[DECODE_KERNEL], batch_size = p->in->batch_size;
    threads_exclusive_sums(sums, table->num_segments + batch_size + 1);
    FOR_EACH_THREAD (i, table->num_segments)
        table->first_tiles[i] = i < used ? sums[i] : INT32_MAX;
    FOR_EACH_THREAD (b, batch_size)
        table->first_merged[b] = (int32_t)((uint32_t)merged_sums[b] - (uint32_t)merged_sums[0]);
    FOR_EACH_THREAD (one, 1) {
        tile_counts_t counts = p->all->counts;
        counts.tile_ends[PREFILL_KERNEL] = sums[ends[PREFILL_KERNEL]];
        counts.tile_ends[DECODE_KERNEL] = sums[used];
        counts.num_merged = (int32_t)((uint32_t)merged_sums[batch_size] - (uint32_t)merged_sums[0]);
        *table->counts = counts;
    }
}

/* Every thread calls. `scratch` has schedule_scratch_bytes, and its `slots` says afterwards how
 * many the tiles use. */
HOST_DEVICE void schedule_tiles(const schedule_t *in, schedule_scratch_t *scratch, bool prefixes) {
    int32_t batch_size = in->batch_size, num_counts = in->table.num_segments + batch_size + 1;
    planner_t p = {in, scratch, {(int32_t *)(scratch + 1), NULL, NULL, NULL, NULL}, false};
    p.arrays.steps = p.arrays.ranks + in->table.num_segments;
    p.arrays.counts = p.arrays.steps + in->table.num_segments;
    p.arrays.places = p.arrays.counts + num_counts;
    p.arrays.groups = (prefix_group_t *)(p.arrays.places + batch_size);
    FOR_EACH_THREAD (i, (int32_t)(sizeof *scratch / sizeof(int32_t)))
        ((int32_t *)scratch)[i] = 0;
    FOR_EACH_THREAD (i, num_counts)
        p.arrays.counts[i] = 0;
    threads_sync();

    if (prefixes) {
        gather_groups(&p);
        p.shares = sharing_pays(&p);
    }
    count_classes(&p);
    choose_splits(&p);
    write_segments(&p);
    if (p.shares)
        write_members(&p);
    write_starts(&p);
}

END_C
