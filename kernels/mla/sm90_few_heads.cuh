/* The shared memory of sm90_few_heads.cu's kernel, and how Q and the keys get there. */
#pragma once

#include "kernels/mla/scored_tiles.cuh"
#include "kernels/ptx/bulk.cuh"
#include "kernels/tile/tile.cuh"

constexpr int ROWS = WARP_ROWS, KEYS = 16, STAGES = 7, PITCH = MLA_SCALED_ROW;
constexpr int PANEL = MLA_MIXED_COLUMNS, PANELS = LATENT / PANEL, PANEL_STEPS = PANEL / 16;
constexpr int MOST_SLOTS = 3072; /* of a block */
enum { SCORERS_BARRIER = 1, ACCUMULATORS_BARRIER, BLOCK_BARRIER };

/* A row is panels of FP8, and then one of BF16: the rotary part, or the end of the latent. */
template <key_format F>
struct row_layout {
    static constexpr bool MIXED = F == key_format::mixed;
    static constexpr int FP8_PANELS = MIXED ? PANELS - 1 : PANELS;
    static constexpr int BYTES = MIXED ? MLA_MIXED_VALUE_BYTES : MLA_SCALED_ROW;
    static constexpr int BF16_AT = BYTES - 2 * PANEL, SCALES_AT = MIXED ? BYTES : LATENT;
    static constexpr int SCALED_PANELS = MIXED ? 1 : MLA_SCALED_COLUMNS / PANEL; /* share a scale */

    /* The panel's scales for the four keys of which a thread has scores. */
    static __device__ __forceinline__ void read_scales(uint32_t keys, uint32_t panel,
                                                       float (&scales)[4]) {
        uint32_t own = keys + lane_id() % 4 * 2 * PITCH + SCALES_AT + panel / (MIXED ? 4 : 2) * 4;
#pragma unroll
        for (int i = 0; i < 4; i++)
            scales[i] = scale_in<F>(load_shared_4(own + (i / 2 * 8 + i % 2) * PITCH), panel % 4);
    }
};

struct shared_t {
    union {
        char keys[STAGES][KEYS][PITCH];
        float o[ROWS][LATENT + 16];
    };
    uint32_t q[PANELS + 1][PANEL_STEPS][32][4]; /* each lane's A operand */
    float q_scales[ROWS];
    int32_t slots[MOST_SLOTS];
    scored_tiles<STAGES> scored;
    barrier_ring<STAGES> ring;
    float2 tops_and_sums[ROWS];
};
static_assert(sizeof(shared_t) <= 112 * KIB, "pack_list and the system take 1 KiB each");

using ring_t = ring_cursor<STAGES>;

/* A warp takes a row of Q, and those beyond the heads repeat the last. */
template <key_format F>
struct query_row {
    using L = row_layout<F>;
    uint32_t latent[L::FP8_PANELS], last; /* a pair from each panel */

    __device__ __forceinline__ void load(const mla_params &p, int token, uint32_t row) {
        uint32_t head = min(row, p.heads.divisor - 1);
        auto *from = (const uint32_t *)p.q[0].row(token, head) + lane_id();
#pragma unroll
        for (int panel = 0; panel < L::FP8_PANELS; panel++)
            latent[panel] = from[32 * panel];
        last = L::MIXED ? from[32 * L::FP8_PANELS]
                        : ((const uint32_t *)p.q[1].row(token, head))[lane_id()];
    }

    /* FP8 keys widen to FP16 in one instruction, so Q follows, with a scale that fits its range.
     * There a thread's two pairs of columns are neighbours, as ldmatrix gives the keys. */
    __device__ __forceinline__ void store(shared_t &shared, uint32_t row) const {
        constexpr uint32_t LARGEST_EXPONENT = 14;
        uint32_t largest = 0, lane = lane_id(), step = lane / 8, pair = lane % 8;
#pragma unroll
        for (int panel = 0; panel < L::FP8_PANELS; panel++)
            largest = __vmaxu2(largest, latent[panel] & 0x7F807F80);
        uint32_t exponent = __reduce_max_sync(ALL_LANES, max(largest >> 16, largest & 0xFFFF)) >> 7;
        exponent = max(exponent, LARGEST_EXPONENT + 1) - LARGEST_EXPONENT;
        float inverse = __uint_as_float((254 - exponent) << 23);
        shared.q_scales[row] = __uint_as_float(exponent << 23);
#pragma unroll
        for (int panel = 0; panel < L::FP8_PANELS; panel++) {
            float2 values = unpack_pair<bfloat16>(latent[panel]);
            shared.q[panel][step][row % 8 * 4 + pair / 2][pair % 2 * 2 + row / 8] =
                pack_pair<half>(values.x * inverse, values.y * inverse);
        }
        shared.q[L::FP8_PANELS][step][row % 8 * 4 + pair % 4][pair / 4 * 2 + row / 8] = last;
    }
};

/* All scorers. */
template <key_format F>
__device__ __forceinline__ void load_queries(const mla_params &p, int token, shared_t &shared,
                                             int warp) {
    query_row<F> rows[ROWS / GROUP_WARPS];
#pragma unroll
    for (int i = 0; i < ROWS / GROUP_WARPS; i++)
        rows[i].load(p, token, i * GROUP_WARPS + warp);
#pragma unroll
    for (int i = 0; i < ROWS / GROUP_WARPS; i++)
        rows[i].store(shared, i * GROUP_WARPS + warp);
    named_barrier_sync(SCORERS_BARRIER, GROUP_THREADS);
}

/* A warp copies four keys of every tile, and its lanes hold the addresses of eight tiles. Keys past
 * the end repeat the last. */
template <key_format F, typename Recorder>
__device__ __forceinline__ void load_keys(const mla_params &p, l2_policy policy, int num_keys,
                                          shared_t &shared, int warp, Recorder &trace) {
    using L = row_layout<F>;
    constexpr int WARP_KEYS = KEYS / GROUP_WARPS, TILES = 32 / WARP_KEYS;
    int own_tile = lane_id() / WARP_KEYS, own = warp * WARP_KEYS + lane_id() % WARP_KEYS;
    ring_t at;
    for (int first = 0; first < num_keys; first += TILES * KEYS) {
        int slot = shared.slots[min(first + own_tile * KEYS + own, num_keys - 1)];
        const char *row = p.key_row(0, slot, 0, true), *scales = p.key_row(1, slot, 0, true);
#pragma unroll 1
        for (int tile = 0; tile < TILES && first + tile * KEYS < num_keys; tile++, at.advance()) {
            char *to = shared.keys[at.stage][own];
            mbarrier_t *full = shared.ring.full_at(at);
            shared.ring.wait_empty(at);
            trace.begin(EVENT_ISSUE_LOAD_KV);
            if (tile == own_tile) {
                mbarrier_expect(full, L::BYTES);
                bulk_copy(to, row, L::BYTES, full, policy);
                if constexpr (L::MIXED)
                    cp_async_8(shared_address(to + L::SCALES_AT), scales, true);
                mbarrier_arrive_after_cp_async(full);
            }
            __syncwarp();
            trace.end(EVENT_ISSUE_LOAD_KV);
        }
    }
}
