/* The gated delta rule on the CPU, as the recurrence itself.
 *
 * A task is one value head of one sequence. It keeps S in its thread's scratch, and takes the
 * tokens in blocks that end where pages do. Replaying a log repeats the very operations that first
 * made S, so no bit depends on how a sequence is cut into runs.
 *
 * A slice is a range of the batch's rows, and the one sequence that goes on past it leaves S in the
 * workspace. Heads share rows of mixed_qkv, so a second pass stores those, once all are read. */
#include "kernels/common/lengths.h"
#include "kernels/delta/delta.h"
#include "kernels/simd/simd.h"
#include "kernels/simd/slices.h"

#include <math.h>
#include <string.h>

enum { BLOCK = ATTND_DELTA_PAGE_SIZE, MAX_DIM = ATTND_DELTA_MAX_HEAD_DIM };
enum { ELEMENT_BYTES = 2 }; /* of FP16 and BF16 */
enum { Q, K, V, NUM_PARTS };

/* So that a panel of S's columns spreads over all the sets of the L1 cache. */
enum { STATE_PADDING = 16 };

/* Loading and storing a state takes about as long as this many tokens. */
enum { STATE_TOKENS = 8 };

_Static_assert((int)MAX_DIM <= SIMD_DELTA_MAX_KEYS && (int)ATTND_DELTA_CONV_SIZE == SIMD_CONV_TAPS,
               "the routines cover the op");

typedef struct {
    float state[MAX_DIM * (MAX_DIM + STATE_PADDING)];
    float taps[NUM_PARTS][ATTND_DELTA_CONV_SIZE * MAX_DIM];
    float inputs[(DELTA_CONV_ROWS + BLOCK) * MAX_DIM];
    float parts[NUM_PARTS][BLOCK * MAX_DIM]; /* v becomes u */
    float g[BLOCK * MAX_DIM], decay[BLOCK * MAX_DIM], beta[BLOCK];
    float o[BLOCK * MAX_DIM];
} scratch_t;
_Static_assert(sizeof(scratch_t) <= THREAD_SCRATCH_BYTES, "a task fits its scratch");

typedef struct {
    const attnd_gated_delta_problem_t *problem;
    const attnd_gated_delta_tensors_t *tensors;
    const simd_t *simd;
    int64_t first_row, end_row; /* of the slice */
    int32_t first_sequence;
    bool by_rows; /* so many sequences are empty that heads' tasks are counted by rows instead */
    float *carried_in, *carried_out; /* [Hv, Dk, Dv] */
} slice_t;

/* ---- Sequences. A token counts from the sequence's first in this run. ---- */

typedef struct {
    const slice_t *slice;
    int32_t index;
    int64_t first_row, num_tokens;
    int64_t start_pos;    /* 0 with slots */
    const int32_t *pages; /* NULL with slots */
} sequence_t;

/* How many of the batch's sequences end at `row` or before it. */
static int32_t count_ended(const int32_t *qo_indptr, int32_t batch_size, int64_t row) {
    int32_t low = 0, high = batch_size;
    while (low < high) {
        int32_t middle = low + (high - low) / 2;
        if (qo_indptr[middle + 1] <= row)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static sequence_t sequence_at(const slice_t *slice, int64_t place) {
    const attnd_lengths_t *lengths = &slice->tensors->lengths;
    int32_t b = slice->first_sequence + (int32_t)place;
    sequence_t s = {slice, b, lengths->qo_indptr[b], .num_tokens = lengths_q_len(lengths, b)};
    if (slice->problem->batch.page_size && s.num_tokens) {
        s.start_pos = lengths_kv_len(lengths, b) - s.num_tokens;
        s.pages = slice->tensors->kv_indices + lengths_kv_start(lengths, b);
    }
    return s;
}

static bool ends_in_slice(const sequence_t *s) {
    return s->first_row + s->num_tokens <= s->slice->end_row;
}

/* These two give NULL for a tensor that is absent, or for a negative index. */
static float *floats_at(attnd_strided_t tensor, int64_t index) {
    return tensor.data && index >= 0 ? (float *)tensor.data + index * tensor.stride : NULL;
}

static char *halves_at(attnd_strided_t tensor, int64_t index) {
    return tensor.data && index >= 0 ? (char *)tensor.data + index * tensor.stride * ELEMENT_BYTES
                                     : NULL;
}

static int32_t slot_of(const sequence_t *s, const attnd_delta_slots_t *slots) {
    return slots->indices ? slots->indices[s->index] : s->index;
}

/* The page of a token, or -1. */
static int32_t page_of(const sequence_t *s, int64_t token) {
    int64_t position = s->start_pos + token;
    return s->pages && position >= 0 ? s->pages[position / BLOCK] : -1;
}

static int64_t row_in_page(const sequence_t *s, int64_t token) {
    return (s->start_pos + token) % BLOCK;
}

/* The tokens from `token` up to `end` that share its page. */
static int block_size(const sequence_t *s, int64_t token, int64_t end) {
    return (int)min64(end - token, BLOCK - row_in_page(s, token));
}

/* The row of mixed_qkv of a token from -3 on; NULL for zeros. */
static const char *input_row(const sequence_t *s, int64_t token) {
    const attnd_gated_delta_tensors_t *t = s->slice->tensors;
    int64_t row_bytes = delta_channels(s->slice->problem) * ELEMENT_BYTES;
    if (token >= 0)
        return halves_at(t->mixed_qkv, s->first_row + token);
    int32_t page = page_of(s, -1);
    int64_t row = page < 0 ? token : row_in_page(s, -1) + 1 + token;
    if (row >= 0)
        return halves_at(t->pages.log_qkv, page) + row * row_bytes;
    const char *rows = page < 0 ? halves_at(t->initial.conv_state, slot_of(s, &t->initial))
                                : halves_at(t->pages.conv_state, page);
    return rows ? rows + (DELTA_CONV_ROWS + row) * row_bytes : NULL;
}

/* ---- One head ---- */

typedef struct {
    sequence_t sequence;
    const attnd_gated_delta_problem_t *problem;
    const attnd_gated_delta_tensors_t *tensors;
    const simd_t *simd;
    scratch_t *scratch;
    int64_t index, key_index; /* among the value heads, and among the key heads */
    int64_t dk, dv, num_decays;
} head_t;

/* `to` and `from` have rows of `width` numbers, and those strides. */
static void copy_rows(float *to, int64_t to_stride, const float *from, int64_t from_stride,
                      int64_t rows, int64_t width) {
    for (int64_t i = 0; i < rows; i++)
        memcpy(to + i * to_stride, from + i * from_stride, (size_t)width * sizeof *to);
}

/* These two take the states of all heads, or NULL. */
static void load_state(const head_t *h, const float *states) {
    int64_t stride = h->dv + STATE_PADDING;
    if (states)
        copy_rows(h->scratch->state, stride, states + h->index * h->dk * h->dv, h->dv, h->dk,
                  h->dv);
    else
        memset(h->scratch->state, 0, (size_t)(h->dk * stride) * sizeof(float));
}

static void store_state(const head_t *h, float *states) {
    if (states)
        copy_rows(states + h->index * h->dk * h->dv, h->dv, h->scratch->state,
                  h->dv + STATE_PADDING, h->dk, h->dv);
}

static int64_t part_width(const head_t *h, int part) {
    return part == V ? h->dv : h->dk;
}

static int64_t part_channel(const head_t *h, int part) {
    int64_t head = part == V ? h->index : h->key_index;
    return (int64_t)part * h->problem->num_k_heads * h->dk + head * part_width(h, part);
}

static void load_taps(const head_t *h) {
    enum { TAPS = ATTND_DELTA_CONV_SIZE };
    for (int part = Q; part < NUM_PARTS; part++) {
        int64_t width = part_width(h, part);
        const char *weights = h->tensors->conv_weight;
        h->simd->widen(h->scratch->inputs, h->problem->dtype,
                       weights + part_channel(h, part) * TAPS * ELEMENT_BYTES, 1, width * TAPS);
        h->simd->transpose(h->scratch->taps[part], width, h->scratch->inputs, TAPS, (int)width,
                           TAPS);
    }
}

static void convolve(const head_t *h, int part, int64_t first, int count) {
    int64_t width = part_width(h, part);
    float *inputs = h->scratch->inputs;
    for (int64_t token = first - DELTA_CONV_ROWS; token < first + count; token++, inputs += width) {
        const char *row = input_row(&h->sequence, token);
        if (row)
            h->simd->widen(inputs, h->problem->dtype, row + part_channel(h, part) * ELEMENT_BYTES,
                           1, width);
        else
            memset(inputs, 0, (size_t)width * sizeof *inputs);
    }
    h->simd->convolve_silu(h->scratch->parts[part], h->scratch->inputs, h->scratch->taps[part],
                           count, width);
}

static void normalise(const head_t *h, float *rows, int count, float scale) {
    for (float *row = rows; row < rows + count * h->dk; row += h->dk) {
        float factor = scale / sqrtf(h->simd->dot(row, row, h->dk) + DELTA_NORM_EPSILON);
        h->simd->narrow(row, ATTND_FP32, row, factor, h->dk);
    }
}

static void compute_gates(const head_t *h, int64_t first, int count) {
    const attnd_gated_delta_tensors_t *t = h->tensors;
    scratch_t *scratch = h->scratch;
    attnd_dtype_t dtype = h->problem->dtype;
    int64_t n = h->num_decays, width = round_up(count * n, SIMD_WIDTH);
    for (int64_t i = 0; i < count; i++) {
        int64_t row = h->sequence.first_row + first + i;
        float *g = scratch->g + i * n;
        h->simd->widen(g, dtype, halves_at(t->a, row) + h->index * n * ELEMENT_BYTES, 1, n);
        h->simd->blend(g, 1, t->dt_bias + h->index * n, 1, n);
        scratch->beta[i] = dtype_load(dtype, halves_at(t->b, row), h->index);
    }
    memset(scratch->g + count * n, 0, (size_t)(width - count * n) * sizeof(float));
    memset(scratch->beta + count, 0, (size_t)(BLOCK - count) * sizeof(float));
    h->simd->sigmoid(scratch->beta, 1, 1, BLOCK);
    float rate = expf(t->a_log[h->index]), bound = h->problem->decay_lower_bound;
    if (bound < 0)
        h->simd->sigmoid(scratch->g, rate, bound, width);
    else
        h->simd->softplus(scratch->g, -rate, width);
}

/* Takes S through the block in the scratch: new tokens, or else a log's k, u and g. */
static void advance(const head_t *h, int count, bool is_replay) {
    static const float zeros[BLOCK * MAX_DIM];
    scratch_t *scratch = h->scratch;
    int64_t used = count * h->num_decays, width = round_up(used, SIMD_WIDTH);
    memcpy(scratch->decay, scratch->g, (size_t)used * sizeof(float));
    memset(scratch->decay + used, 0, (size_t)(width - used) * sizeof(float));
    h->simd->exp(scratch->decay, zeros, width);
    for (int64_t i = count; h->num_decays == 1 && i-- > 0;) {
        float decay = scratch->decay[i];
        for (int64_t c = 0; c < h->dk; c++)
            scratch->decay[i * h->dk + c] = decay;
    }
    h->simd->delta_rule(&(simd_delta_t){
        .tokens = count,
        .keys = h->dk,
        .values = h->dv,
        .state = scratch->state,
        .state_stride = h->dv + STATE_PADDING,
        .q = is_replay ? NULL : scratch->parts[Q],
        .k = scratch->parts[K],
        .decay = scratch->decay,
        .beta = scratch->beta,
        .u = scratch->parts[V],
        .o = scratch->o,
    });
}

/* Copies the block's k, u and g to a page's log, from its row `row` on, or back. */
static void move_log(const head_t *h, int32_t page, int64_t row, int count, bool writes) {
    const attnd_delta_pages_t *pages = &h->tensors->pages;
    int64_t key_heads = h->problem->num_k_heads, heads = h->problem->num_v_heads;
    const struct {
        float *log, *block;
        int64_t head, num_heads, width;
    } logs[] = {
        {floats_at(pages->log_k, page), h->scratch->parts[K], h->key_index, key_heads, h->dk},
        {floats_at(pages->log_u, page), h->scratch->parts[V], h->index, heads, h->dv},
        {floats_at(pages->log_g, page), h->scratch->g, h->index, heads, h->num_decays},
    };
    bool skips_k = writes && h->index % (heads / key_heads); /* the group's first head writes it */
    for (size_t i = skips_k; i < COUNT_OF(logs); i++) {
        int64_t width = logs[i].width, stride = logs[i].num_heads * width;
        float *log = logs[i].log + row * stride + logs[i].head * width;
        if (writes)
            copy_rows(log, stride, logs[i].block, width, count, width);
        else
            copy_rows(logs[i].block, width, log, stride, count, width);
    }
}

static void load_initial_state(const head_t *h) {
    const sequence_t *s = &h->sequence;
    const attnd_gated_delta_tensors_t *t = h->tensors;
    int32_t page = page_of(s, -1);
    if (page < 0) {
        load_state(h, floats_at(t->initial.state, slot_of(s, &t->initial)));
        return;
    }
    int count = (int)row_in_page(s, -1) + 1;
    load_state(h, floats_at(t->pages.state, page));
    move_log(h, page, 0, count, false);
    advance(h, count, true);
}

static void run_block(const head_t *h, int64_t first, int count) {
    const sequence_t *s = &h->sequence;
    const attnd_rows_t *o = &h->tensors->o;
    int32_t page = page_of(s, first);
    if (row_in_page(s, first) == 0)
        store_state(h, floats_at(h->tensors->pages.state, page));
    for (int part = Q; part < NUM_PARTS; part++)
        convolve(h, part, first, count);
    normalise(h, h->scratch->parts[Q], count, 1 / sqrtf((float)h->dk));
    normalise(h, h->scratch->parts[K], count, 1);
    compute_gates(h, first, count);
    advance(h, count, false);
    if (page >= 0)
        move_log(h, page, row_in_page(s, first), count, true);
    for (int64_t i = 0; i < count; i++) {
        int64_t at = (s->first_row + first + i) * o->token_stride + h->index * o->head_stride;
        h->simd->narrow((char *)o->data + at * ELEMENT_BYTES, h->problem->dtype,
                        h->scratch->o + i * h->dv, 1, h->dv);
    }
}

/* The place in the slice of the sequence whose first row there is `row`, or -1. */
static int64_t place_starting_at(const slice_t *slice, int64_t row) {
    const int32_t *qo_indptr = slice->tensors->lengths.qo_indptr;
    int32_t b = count_ended(qo_indptr, slice->problem->batch.batch_size, row);
    return row == max64(qo_indptr[b], slice->first_row) ? b - slice->first_sequence : -1;
}

static void head_task(void *context, int64_t task, void *scratch) {
    const slice_t *slice = context;
    const attnd_gated_delta_problem_t *p = slice->problem;
    int64_t index = task % p->num_v_heads, place = task / p->num_v_heads;
    if (slice->by_rows)
        place = place_starting_at(slice, slice->first_row + place);
    if (place < 0)
        return;
    const head_t h = {
        .sequence = sequence_at(slice, place),
        .problem = p,
        .tensors = slice->tensors,
        .simd = slice->simd,
        .scratch = scratch,
        .index = index,
        .key_index = index / (p->num_v_heads / p->num_k_heads),
        .dk = p->head_dim_k,
        .dv = p->head_dim_v,
        .num_decays = delta_decays(p),
    };
    const sequence_t *s = &h.sequence;
    float *final = floats_at(h.tensors->final.state, slot_of(s, &h.tensors->final));
    if (s->num_tokens == 0 && !final)
        return;
    int64_t token = max64(slice->first_row - s->first_row, 0);
    int64_t end = min64(slice->end_row - s->first_row, s->num_tokens);
    if (token > 0)
        load_state(&h, slice->carried_in);
    else
        load_initial_state(&h);
    load_taps(&h);
    for (int count; token < end; token += count) {
        count = block_size(s, token, end);
        run_block(&h, token, count);
    }
    store_state(&h, ends_in_slice(s) ? final : slice->carried_out);
}

/* ---- Storing rows of mixed_qkv ---- */

/* In rising order, so `to` may be the conv_state that the first of them come from. */
static void store_inputs(const sequence_t *s, char *to, int64_t first, int64_t count) {
    size_t row_bytes = (size_t)delta_channels(s->slice->problem) * ELEMENT_BYTES;
    for (int64_t token = first; to && token < first + count; token++, to += row_bytes) {
        const char *row = input_row(s, token);
        if (row)
            memmove(to, row, row_bytes);
        else
            memset(to, 0, row_bytes);
    }
}

static void inputs_task(void *context, int64_t task, void *scratch) {
    (void)scratch;
    const slice_t *slice = context;
    const attnd_gated_delta_tensors_t *t = slice->tensors;
    const sequence_t s = sequence_at(slice, task);
    if (!ends_in_slice(&s))
        return;
    store_inputs(&s, halves_at(t->final.conv_state, slot_of(&s, &t->final)),
                 s.num_tokens - DELTA_CONV_ROWS, DELTA_CONV_ROWS);
    int64_t row_bytes = delta_channels(slice->problem) * ELEMENT_BYTES;
    for (int64_t token = 0, count; s.pages && token < s.num_tokens; token += count) {
        count = block_size(&s, token, s.num_tokens);
        int64_t page = page_of(&s, token), row = row_in_page(&s, token);
        if (row == 0)
            store_inputs(&s, halves_at(t->pages.conv_state, page), token - DELTA_CONV_ROWS,
                         DELTA_CONV_ROWS);
        if (page >= 0)
            store_inputs(&s, halves_at(t->pages.log_qkv, page) + row * row_bytes, token, count);
    }
}

/* ---- Slices ---- */

static attnd_status_t plan(attnd_plan_t *plan) {
    const attnd_gated_delta_problem_t *p = &plan->problem.delta;
    int64_t rows = lengths_num_rows(p->bounds, p->batch.qo_indptr, p->batch.batch_size);
    int64_t tokens = rows + (int64_t)STATE_TOKENS * p->batch.batch_size;
    int64_t wanted = cpu_count_slices(plan, (double)tokens * delta_token_work(p));
    int64_t possible = max64(rows / (int64_t)(2 * BLOCK), min64(rows, p->batch.batch_size));
    plan->info.num_slices = (int32_t)max64(1, min64(wanted, possible));
    if (plan->info.num_slices > 1)
        plan_workspace_add(plan, 2 * (size_t)delta_state_size(p) * sizeof(float));
    return ATTND_OK;
}

static attnd_status_t run(const attnd_plan_t *plan, const void *tensors,
                          const attnd_launch_t *launch) {
    const attnd_gated_delta_problem_t *p = &plan->problem.delta;
    slice_t slice = {.problem = p, .tensors = tensors, .simd = simd_best()};
    const int32_t *qo_indptr = slice.tensors->lengths.qo_indptr, batch_size = p->batch.batch_size;
    int64_t number = max64(launch->slice, 1), slices = launch->slice ? plan->info.num_slices : 1;
    int64_t rows = qo_indptr[batch_size];
    slice.first_row = rows * (number - 1) / slices;
    slice.end_row = rows * number / slices;
    if (slices > 1) {
        slice.carried_in = (float *)launch->workspace + (number + 1) % 2 * delta_state_size(p);
        slice.carried_out = (float *)launch->workspace + number % 2 * delta_state_size(p);
    }
    slice.first_sequence = number > 1 ? count_ended(qo_indptr, batch_size, slice.first_row) : 0;
    int64_t end = count_ended(qo_indptr, batch_size, slice.end_row);
    end += end < batch_size && qo_indptr[end] < slice.end_row;
    int64_t sequences = end - slice.first_sequence, own_rows = slice.end_row - slice.first_row;
    /* A slice of no rows may still have one sequence's state to carry on. */
    slice.by_rows = sequences > max64(own_rows, 1) && !slice.tensors->final.state.data;
    parallel_for(plan->device, (slice.by_rows ? own_rows : sequences) * p->num_v_heads, head_task,
                 &slice);
    parallel_for(plan->device, sequences, inputs_task, &slice);
    return ATTND_OK;
}

const kernel_t gated_delta_cpu = {"cpu_gated_delta", FAMILY_CPU, .plan = plan, .run = run};
