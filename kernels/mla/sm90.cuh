/* The shared memory of sm90.cu's kernel, and how its stages are filled. */
#pragma once

#include "kernels/mla/work.cuh"
#include "kernels/tile/epilogue.cuh"
#include "kernels/tile/ring.cuh"
#include "kernels/tile/wgmma.cuh"

constexpr int ROWS = MLA_TILE_ROWS, KEYS = MLA_TILE_KEYS, STAGES = 3, ITEM_SLOTS = 4;
constexpr int PANEL_COLUMNS = 64, PANEL_BYTES = KEYS * 128;
constexpr int HALF_COLUMNS = LATENT / 2, HALF_PANELS = HALF_COLUMNS / PANEL_COLUMNS;
static_assert(ROWS == KEYS && ROPE == PANEL_COLUMNS, "Q, P and O borrow the stages of K");

/* The rotary panel counts with the second half. */
struct stage_t {
    panel_tile<KEYS, HALF_COLUMNS> latent[2];
    panel_tile<KEYS, ROPE> rope; /* and then P */
};

struct shared_t {
    stage_t stages[STAGES];
    /* The part of Q for which the scorer has no registers. */
    panel_tile<ROWS, ROPE> q_rope;
    char q_last_step[ROWS * 32];  /* under the 32-byte swizzle */
    float rescale[STAGES][ROWS];  /* O's factor before this tile */
    mla_item_t items[ITEM_SLOTS]; /* each arrives with its Q */
    /* Not a barrier_ring: the readers of a stage refill it themselves, half by half. */
    mbarrier_t full[STAGES][2], scored[STAGES];
};
static_assert(sizeof(shared_t) <= 227 * KIB);

using ring_t = ring_cursor<STAGES>;

/* How the pools are read. A box is one warp's rows of one panel. */
struct pool_access {
    CUtensorMap ckv, kpe;
    l2_policy policy;
};

/* The first of the rows that this warp loads, scores or accumulates. */
__device__ __forceinline__ int warp_row() {
    return threadIdx.x / 32 % GROUP_WARPS * WARP_ROWS;
}

/* Fills one half of each stage with the block's items: Q, and then the tiles of K. With BOXES a
 * page holds at least a warp's rows, so TMA moves all but the last, partial tile.
 *
 * A global load returns only after the copies that its SM issued before it. So what a step needs
 * from global memory is fetched ahead of the previous step's copies. */
template <bool BOXES>
struct loader {
    /* Eight lanes copy a row's 128 bytes of a panel, so a thread serves every fourth row. */
    static constexpr int THREAD_ROWS = WARP_ROWS / 4;

    const mla_params &p;
    const pool_access &pools;
    shared_t &shared;
    const int half, warp; /* within the warp group */

    int next = blockIdx.x, next_word; /* the coming item; lane i has its word i */
    uint32_t item_slot = 0;
    bool has_tile = false;
    int key, key_end, kv_start; /* of the coming tile */
    int page;                   /* lane i has that of the warp's row i */

    __device__ __forceinline__ static int thread_row(int i) {
        return warp_row() + threadIdx.x % 32 / 8 + 4 * i;
    }

    __device__ __forceinline__ void fetch_next_item() {
        if (next != MLA_NONE)
            next_word = ((const int *)&mla_items(p.slice)[next])[threadIdx.x % 8];
    }

    __device__ __forceinline__ int next_field(size_t offset) const {
        return __shfl_sync(ALL_LANES, next_word, offset / sizeof(int));
    }

    __device__ __forceinline__ void fetch_pages() {
        int own = key + warp_row() + threadIdx.x % WARP_ROWS;
        page = 0;
        if (own < key_end)
            page = p.page_of(kv_start, own);
        __syncwarp(); /* keeps the loads ahead of the copies */
    }

    /* locate(rope, i) is where the thread's row i lies. Rows from `num_rows` on become zeros. */
    template <typename Locate>
    __device__ __forceinline__ void copy_rows(int stage, int num_rows, uint64_t policy,
                                              Locate locate) {
        uint32_t chunk = threadIdx.x % 8 * 16, first = thread_row(0);
        /* The swizzle comes last: ptxas 13.0 miscompiles a copy with a policy whose shared address
         * is a sum with a uniform term. */
        auto address = [&](void *panel, int i) {
            return ((shared_address(panel) + first * 128 + chunk) ^ (first % 4 * 16 + i % 2 * 64)) +
                   i * 4 * 128;
        };
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++) {
            const char *from = locate(false, i) + (half * HALF_PANELS * 128 + chunk);
#pragma unroll
            for (int panel = 0; panel < HALF_PANELS; panel++)
                cp_async_16(address(&shared.stages[stage].latent[half], i) + panel * PANEL_BYTES,
                            from + panel * 128, (int)first < num_rows - 4 * i, policy);
        }
        if (half) {
#pragma unroll
            for (int i = 0; i < THREAD_ROWS; i++)
                cp_async_16(address(&shared.stages[stage].rope, i), locate(true, i) + chunk,
                            (int)first < num_rows - 4 * i, policy);
        }
        mbarrier_arrive_after_cp_async(&shared.full[stage][half]);
    }

    __device__ __forceinline__ void copy_boxes(int stage, int at_page, int slot) {
        mbarrier_t *full = &shared.full[stage][half];
        if (elect_one()) {
            mbarrier_expect(full, (HALF_PANELS + half) * WARP_ROWS * 128);
#pragma unroll 1
            for (int i = 0; i < HALF_PANELS + half; i++) {
                int panel = half * HALF_PANELS + i;
                char *to =
                    (char *)&shared.stages[stage] + panel * PANEL_BYTES + warp * WARP_ROWS * 128;
                tma_load(to, i < HALF_PANELS ? &pools.ckv : &pools.kpe,
                         {panel * PANEL_COLUMNS % LATENT, slot, at_page}, full, pools.policy);
            }
        }
        __syncwarp();
        mbarrier_arrive(full);
    }

    __device__ __forceinline__ void load_queries(int stage) {
        if (threadIdx.x - GROUP_THREADS < sizeof(mla_item_t) / 16)
            cp_async_16(shared_address(&shared.items[item_slot % ITEM_SLOTS]) +
                            threadIdx.x % 2 * 16,
                        (const char *)&mla_items(p.slice)[next] + threadIdx.x % 2 * 16);
        item_slot++;
        int first_row = next_field(offsetof(mla_item_t, first_row));
        int num_rows = next_field(offsetof(mla_item_t, num_rows));
        kv_start = next_field(offsetof(mla_item_t, kv_start));
        key = next_field(offsetof(mla_item_t, key_begin));
        key_end = next_field(offsetof(mla_item_t, key_end));
        next = next_field(offsetof(mla_item_t, next));
        has_tile = true;
        fetch_next_item();
        fetch_pages();
        copy_rows(stage, num_rows, L2_EVICT_FIRST, [&](bool rope, int i) {
            return p.query_row(rope ? p.q_pe : p.q_nope, first_row + thread_row(i));
        });
    }

    __device__ __forceinline__ void load_keys(int stage) {
        int first = key, own_pages[THREAD_ROWS];
#pragma unroll
        for (int i = 0; i < THREAD_ROWS; i++)
            own_pages[i] =
                BOXES && i ? own_pages[0]
                           : __shfl_sync(ALL_LANES, page, BOXES ? 0 : thread_row(i) % WARP_ROWS);
        key += KEYS;
        has_tile = key < key_end;
        fetch_pages();
        if (BOXES && key <= key_end)
            copy_boxes(stage, own_pages[0], (first + warp * WARP_ROWS) & p.slot_mask);
        else
            copy_rows(stage, key_end - first, pools.policy, [&](bool rope, int i) {
                return (rope ? p.kpe : p.ckv)
                    .row(own_pages[i], (first + thread_row(i)) & p.slot_mask);
            });
    }

    /* The whole warp group calls this once its half of the stage is free. */
    template <typename Recorder>
    __device__ __forceinline__ void fill(ring_t ring, Recorder &trace) {
        if (!has_tile && next == MLA_NONE)
            return;
        profile_event_t event = has_tile ? EVENT_ISSUE_LOAD_KV : EVENT_ISSUE_LOAD_Q;
        trace.begin(event);
        if (has_tile)
            load_keys(ring.stage);
        else
            load_queries(ring.stage);
        trace.end(event);
    }
};
