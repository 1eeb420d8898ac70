/* qkv_split on the CPU. A task is a run of tokens. Strided input moves in square tiles, so that
 * each cache line is read once. */
#include "core/dtype.h"
#include "kernels/device/threads.h"
#include "kernels/split/split.h"

#include <string.h>

enum { TILE = 64 };

/* `size` is a constant, so that each memcpy is one move. */
static inline void gather(const attnd_qkv_split_t *s, char *to, const char *from, int64_t tokens,
                          int64_t width, int64_t size) {
    int64_t token_bytes = s->token_stride * size, column_bytes = s->column_stride * size;
    char tile[TILE * TILE * sizeof(float)];
    for (int64_t first = 0; first < width; first += TILE) {
        int64_t columns = min64(TILE, width - first);
        for (int64_t j = 0; j < columns; j++)
            for (int64_t i = 0; i < tokens; i++)
                memcpy(tile + (i * TILE + j) * size,
                       from + i * token_bytes + (first + j) * column_bytes, (size_t)size);
        for (int64_t i = 0; i < tokens; i++)
            memcpy(to + (i * width + first) * size, tile + i * TILE * size,
                   (size_t)(columns * size));
    }
}

static void copy_part(const attnd_qkv_split_t *s, int64_t token, char *to, int64_t column,
                      int64_t width) {
    if (width == 0)
        return;
    int64_t size = (int64_t)dtype_size(s->dtype), tokens = min64(TILE, s->num_tokens - token);
    const char *from = s->mixed_qkv;
    from += (token * s->token_stride + column * s->column_stride) * size;
    to += token * width * size;
    if (s->column_stride == 1) {
        for (int64_t i = 0; i < tokens; i++)
            memcpy(to + i * width * size, from + i * s->token_stride * size,
                   (size_t)(width * size));
    } else if (size == 2) {
        gather(s, to, from, tokens, width, 2);
    } else {
        gather(s, to, from, tokens, width, 4);
    }
}

static void split_task(void *context, int64_t task, void *scratch) {
    (void)scratch;
    const attnd_qkv_split_t *s = context;
    copy_part(s, task * TILE, s->q, 0, s->q_width);
    copy_part(s, task * TILE, s->k, s->q_width, s->k_width);
    copy_part(s, task * TILE, s->v, s->q_width + s->k_width, s->v_width);
}

attnd_status_t qkv_split_cpu(const attnd_device_t *device, const attnd_qkv_split_t *split) {
    parallel_for(device, ceil_div(split->num_tokens, TILE), split_task, (void *)split);
    return ATTND_OK;
}
