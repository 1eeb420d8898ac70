/* MLA decode through libattnd_kernels, on the GPU if there is one and else on the CPU.
 *
 * Token t's latents all equal t + 1, and the queries are zero. Every token then weighs the same, so
 * a sequence of n tokens attends to (n + 1) / 2. */
#include <attnd/attnd.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HEADS = 16, PAGE_SIZE = 16, NUM_PAGES = 4, BATCH = 2 };
enum { LATENT = ATTND_MLA_LATENT_DIM, ROW = LATENT + ATTND_MLA_ROPE_DIM };

static attnd_device_t *device;

static void must(attnd_status_t status) {
    if (status != ATTND_OK) {
        fprintf(stderr, "%s: %s\n", attnd_status_name(status), attnd_last_error());
        exit(1);
    }
}

/* Device memory, filled from `contents` if there are any. */
static void *on_device(const void *contents, size_t bytes) {
    void *memory;
    must(attnd_malloc(device, bytes, &memory));
    if (contents)
        must(attnd_copy(device, memory, contents, bytes, NULL));
    return memory;
}

/* BF16 is the top half of a float, which is exact for the small numbers here. */
static uint16_t to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return (uint16_t)(bits >> 16);
}

static float from_bf16(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

int main(void) {
    must(attnd_device_open("auto", "auto", &device));

    /* Two sequences, of 63 and 21 tokens, over the same shuffled pages. */
    static const int32_t qo_indptr[] = {0, 1, 2}, kv_starts[] = {0, 0}, kv_lens[] = {63, 21};
    static const int32_t kv_indices[NUM_PAGES] = {2, 0, 3, 1};
    static uint16_t pool[NUM_PAGES][PAGE_SIZE][ROW], q[BATCH][HEADS][ROW], o[BATCH][HEADS][LATENT];
    for (int t = 0; t < NUM_PAGES * PAGE_SIZE; t++)
        for (int i = 0; i < LATENT; i++)
            pool[kv_indices[t / PAGE_SIZE]][t % PAGE_SIZE][i] = to_bf16((float)t + 1);

    /* Plan once for these lengths; run once for each layer. */
    attnd_plan_t *plan;
    must(attnd_plan_create(device, &plan));
    attnd_mla_problem_t problem = {
        .dtype = ATTND_BF16,
        .num_heads = HEADS,
        .sm_scale = 0.072f,
        .batch = {BATCH, PAGE_SIZE, qo_indptr, kv_starts, kv_lens},
    };
    must(attnd_mla_plan(plan, &problem));
    const attnd_plan_info_t *info = attnd_plan_info(plan);
    attnd_launch_t launch = {
        .table = on_device(info->table, info->table_bytes),
        .workspace = on_device(NULL, info->workspace_bytes),
    };

    /* Strides make each 576-wide row serve as both its latent and its rotary part. */
    uint16_t *device_q = on_device(q, sizeof q), *device_pool = on_device(pool, sizeof pool);
    int32_t *device_indices = on_device(kv_indices, sizeof kv_indices);
    attnd_mla_tensors_t tensors = {
        .q_nope = {.data = device_q, .head_stride = ROW},
        .q_pe = {.data = device_q + LATENT, .head_stride = ROW},
        .ckv = {.data = device_pool, .token_stride = ROW},
        .kpe = {.data = device_pool + LATENT, .token_stride = ROW},
        .num_pages = NUM_PAGES,
        .kv_indices = device_indices,
        .o = {.data = on_device(NULL, sizeof o)},
    };
    must(attnd_mla_run(plan, &tensors, &launch));
    must(attnd_copy(device, o, tensors.o.data, sizeof o, NULL));
    must(attnd_synchronize(device, NULL));
    printf("%s: %g and %g\n", info->kernel, from_bf16(o[0][0][0]), from_bf16(o[1][0][0]));

    void *blocks[] = {launch.table, launch.workspace, device_q,
                      device_pool,  device_indices,   tensors.o.data};
    for (size_t i = 0; i < sizeof blocks / sizeof *blocks; i++)
        attnd_free(device, blocks[i]);
    attnd_plan_destroy(plan);
    attnd_device_close(device);
    return 0;
}
