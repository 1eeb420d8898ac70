/* --weights: from files on disk to resident tensors.
 *
 * Every tensor of the files has a share of one resident tensor: the whole of it, or one expert's
 * part of a stack. Shares are read straight to their places, so stacking takes no extra memory. */
#include "storage/weights.h"

#include "core/arena.h"
#include "core/log.h"
#include "storage/checkpoint.h"
#include "storage/expert_scales.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* An expert's matrices in hub checkpoints; Mixtral and its heirs number them. */
static const struct {
    const char *name, *stack;
    int part, num_parts;
} projections[] = {
    {"gate_proj", "w_gate_up", 0, 2}, {"w1", "w_gate_up", 0, 2},     {"up_proj", "w_gate_up", 1, 2},
    {"w3", "w_gate_up", 1, 2},        {"down_proj", "w_down", 0, 1}, {"w2", "w_down", 0, 1},
};

typedef struct {
    bool stacks;
    int64_t first, last; /* `last` is -1 for all */
} expert_range_t;

typedef struct {
    const shard_t *shard;
    const safetensors_entry_t *entry;
    const char *target; /* the resident tensor's name */
    int64_t place;      /* among its shares */
    int num_parts;      /* shares for each expert; 0 outside a stack */
    bool is_fused;      /* the entry is a stack already */
    tensor_type_t type; /* of the part of the entry that is read */
    size_t skipped_bytes, bytes;
    char *device;
} share_t;

typedef struct {
    store_t *store;
    expert_range_t experts;
    checkpoint_t checkpoint;
    arena_t arena;
    share_t *shares;
    size_t num_shares;
    tensor_set_t tensors;
    transfer_t transfer;

    const share_t *current;
    size_t total_bytes, loaded_bytes;
    int shown_percent; /* -1 before the first line of progress */
} loader_t;

static attnd_status_t parse_expert_range(const char *text, expert_range_t *range) {
    *range = (expert_range_t){.stacks = text != NULL, .last = -1};
    if (!text || strcmp(text, "all") == 0)
        return ATTND_OK;
    char first[16], last[16], more;
    if (sscanf(text, "%9[0-9]-%9[0-9]%c", first, last, &more) == 2 &&
        parse_count(first, &range->first) && parse_count(last, &range->last) &&
        range->first <= range->last)
        return ATTND_OK;
    return INVALID("--stack-experts is \"%s\"; use all, or a range such as 0-63", text);
}

/* ---- Where each tensor goes ---- */

/* Redirects <prefix>experts.<number>.<projection>.<field> to <prefix>experts.<stack>, followed by
 * the field unless that is the weight. An expert outside the range is left with no target. */
static attnd_status_t place_expert(loader_t *loader, share_t *share) {
    const char *name = share->entry->name, *number = name;
    do {
        if (!(number = strstr(number, "experts.")))
            return ATTND_OK;
        number += strlen("experts.");
    } while (!isdigit((unsigned char)*number));
    char *rest;
    int64_t expert = min64(strtoll(number, &rest, 10), INT32_MAX);

    for (size_t i = 0; i < COUNT_OF(projections) && *rest == '.'; i++) {
        size_t length = strlen(projections[i].name);
        if (strncmp(rest + 1, projections[i].name, length) != 0 || rest[1 + length] != '.')
            continue;
        const char *field = rest + 1 + length;
        char target[2 * NAME_MAX_LENGTH];
        snprintf(target, sizeof target, "%.*s%s%s", (int)(number - name), name,
                 projections[i].stack, strcmp(field, ".weight") == 0 ? "" : field);
        expert_range_t range = loader->experts;
        share->num_parts = projections[i].num_parts;
        share->place = (expert - range.first) * share->num_parts + projections[i].part;
        if (expert < range.first || (range.last >= 0 && expert > range.last))
            share->target = NULL;
        else if (!(share->target = arena_copy(&loader->arena, target, strlen(target))))
            return ATTND_OUT_OF_MEMORY;
    }
    return ATTND_OK;
}

/* Whether the name is <prefix>experts.<field>, for a field such as gate_up_proj_blocks. */
static bool names_fused_experts(const char *name) {
    const char *field = strrchr(name, '.'), *parent = field;
    if (!field ||
        (strncmp(field, ".gate_up_proj", 13) != 0 && strncmp(field, ".down_proj", 10) != 0))
        return false;
    while (parent > name && parent[-1] != '.')
        parent--;
    return strncmp(parent, "experts.", strlen("experts.")) == 0;
}

/* Narrows a tensor whose first side counts experts to those in the range. */
static attnd_status_t cut_fused_experts(const loader_t *loader, share_t *share) {
    expert_range_t range = loader->experts;
    int64_t count = share->type.rank > 0 ? share->type.sides[0] : 0;
    share->is_fused = true;
    if (range.last < 0)
        return ATTND_OK;
    if (range.last >= count)
        return INVALID("%s has shape %s, so it lacks expert %" PRId64, share->entry->name,
                       shape_text(&share->type).text, range.last);
    if (share->bytes % (size_t)count)
        return INVALID("%s cannot be cut, since its experts do not end on whole bytes",
                       share->entry->name);
    size_t expert_bytes = share->bytes / (size_t)count;
    share->type.sides[0] = range.last - range.first + 1;
    share->skipped_bytes = (size_t)range.first * expert_bytes;
    share->bytes = (size_t)share->type.sides[0] * expert_bytes;
    return ATTND_OK;
}

static attnd_status_t list_shares(loader_t *loader) {
    const checkpoint_t *checkpoint = &loader->checkpoint;
    size_t count = 0, num_stacked = 0;
    for (size_t s = 0; s < checkpoint->count; s++)
        count += checkpoint->shards[s].header.num_entries;
    if (!(loader->shares = arena_zalloc(&loader->arena, count, sizeof(share_t))))
        return ATTND_OUT_OF_MEMORY;

    for (const shard_t *shard = checkpoint->shards; shard < checkpoint->shards + checkpoint->count;
         shard++) {
        for (size_t i = 0; i < shard->header.num_entries; i++) {
            const safetensors_entry_t *entry = &shard->header.entries[i];
            share_t share = {.shard = shard,
                             .entry = entry,
                             .target = entry->name,
                             .type = entry->type,
                             .bytes = entry->bytes};
            if (check_name("tensor", entry->name) != ATTND_OK)
                return INVALID("%s: %s", shard->path, attnd_last_error());
            if (loader->experts.stacks)
                TRY(names_fused_experts(entry->name) ? cut_fused_experts(loader, &share)
                                                     : place_expert(loader, &share));
            if (!share.target)
                continue;
            loader->shares[loader->num_shares++] = share;
            loader->total_bytes += share.bytes;
            num_stacked += share.num_parts > 0 || share.is_fused;
        }
    }
    if (loader->experts.stacks && num_stacked == 0)
        return INVALID("--stack-experts is given, but the weights have no tensor like "
                       "experts.%" PRId64 ".gate_proj.weight, experts.%" PRId64
                       ".w1.weight or experts.gate_up_proj",
                       loader->experts.first, loader->experts.first);
    return ATTND_OK;
}

static int by_target(const void *left, const void *right) {
    const share_t *a = left, *b = right;
    int order = strcmp(a->target, b->target);
    return order ? order : (a->place > b->place) - (a->place < b->place);
}

static int by_source(const void *left, const void *right) {
    const share_t *a = left, *b = right;
    if (a->shard != b->shard)
        return a->shard < b->shard ? -1 : 1;
    return (a->entry > b->entry) - (a->entry < b->entry);
}

/* The type of the tensor that these shares, in order, must fill exactly. */
static attnd_status_t target_type(const loader_t *loader, const share_t *shares, int64_t count,
                                  tensor_type_t *type) {
    const safetensors_entry_t *first = shares[0].entry;
    int num_parts = shares[0].num_parts;
    for (int64_t i = 1; i < count; i++) {
        if (shares[i].place == shares[i - 1].place || shares[i].num_parts != num_parts)
            return INVALID("tensor %s of %s and tensor %s of %s would both be %s; load only one",
                           shares[i - 1].entry->name, shares[i - 1].shard->path,
                           shares[i].entry->name, shares[i].shard->path, shares[i].target);
        TRY(check_stackable(shares[i].entry->name, &shares[i].entry->type, first->name,
                            &first->type));
    }
    *type = shares[0].type;
    if (num_parts == 0)
        return ATTND_OK;

    expert_range_t range = loader->experts;
    int64_t num_experts =
        range.last < 0 ? ceil_div(count, num_parts) : range.last - range.first + 1;
    for (int64_t i = 0; i < num_experts * num_parts; i++)
        if (i == count || shares[i].place != i)
            return INVALID("the weights lack a part of %s for expert %" PRId64, shares[0].target,
                           range.first + i / num_parts);
    return stacked_type(shares[0].target, &first->type, num_experts, num_parts, type);
}

static attnd_status_t allocate(loader_t *loader) {
    memory_t *memory = loader->store->memory;
    TRY(memory_check_room(memory, "--weights", loader->total_bytes));
    qsort(loader->shares, loader->num_shares, sizeof(share_t), by_target);
    for (share_t *share = loader->shares, *end = share + loader->num_shares; share < end;) {
        int64_t count = 1;
        while (share + count < end && strcmp(share[count].target, share->target) == 0)
            count++;
        tensor_type_t type;
        TRY(target_type(loader, share, count, &type));
        TRY(tensor_set_add(&loader->tensors, memory, share->target, &type));
        char *data = loader->tensors.items[loader->tensors.count - 1]->block.data;
        for (; count > 0; count--, share++)
            share->device = data + (size_t)share->place * share->bytes;
    }
    return loader->experts.stacks ? check_expert_scales(&loader->tensors) : ATTND_OK;
}

/* ---- Reading ---- */

static void show_progress(loader_t *loader) {
    int percent = (int)(100.0 * (double)loader->loaded_bytes / (double)loader->total_bytes);
    if (percent == loader->shown_percent || !isatty(STDERR_FILENO))
        return;
    loader->shown_percent = percent;
    fprintf(stderr, "\rloading weights: %3d%% of %zu MiB", percent, loader->total_bytes / MIB);
}

static attnd_status_t read_share(void *context, void *host, size_t offset, size_t bytes) {
    loader_t *loader = context;
    const share_t *share = loader->current;
    TRY(shard_read(share->shard,
                   share->shard->data_offset + share->entry->offset + share->skipped_bytes + offset,
                   host, bytes));
    loader->loaded_bytes += bytes;
    show_progress(loader);
    return ATTND_OK;
}

static attnd_status_t load(loader_t *loader, const char *const *paths, size_t num_paths) {
    for (size_t i = 0; i < num_paths; i++)
        TRY(checkpoint_add(&loader->checkpoint, paths[i]));
    TRY(list_shares(loader));
    TRY(allocate(loader));
    TRY(transfer_init(&loader->transfer, loader->store->device, false));
    qsort(loader->shares, loader->num_shares, sizeof(share_t), by_source);
    for (size_t i = 0; i < loader->num_shares; i++) {
        const share_t *share = loader->current = &loader->shares[i];
        TRY(transfer_in(&loader->transfer, share->device, share->bytes, read_share, loader));
    }
    return tensor_set_publish(&loader->tensors, loader->store);
}

attnd_status_t weights_load(store_t *store, const char *const *paths, size_t num_paths,
                            const char *stack_experts) {
    loader_t loader = {.store = store, .shown_percent = -1};
    TRY(parse_expert_range(stack_experts, &loader.experts));
    if (num_paths == 0)
        return stack_experts ? INVALID("--stack-experts needs --weights") : ATTND_OK;
    int64_t start_ns = now_ns();
    attnd_status_t status = load(&loader, paths, num_paths);
    if (loader.shown_percent >= 0)
        fputs("\r\033[K", stderr);
    if (status == ATTND_OK)
        log_info("loaded weights: %zu tensors, %.1f MiB, in %.2f s", loader.tensors.count,
                 (double)loader.total_bytes / MIB, (double)(now_ns() - start_ns) / 1e9);
    transfer_destroy(&loader.transfer);
    tensor_set_release(&loader.tensors);
    checkpoint_close(&loader.checkpoint);
    arena_free(&loader.arena);
    return status == ATTND_INVALID_ARGUMENT ? ATTND_IO_ERROR
                                            : status; /* the files', not the flag's */
}
