/* Prefill on Hopper: O = softmax(Q K^T) V over the tiles of tiles.h. This file is the map;
 * docs/kernels/prefill.md derives it.
 *
 * Tile     64 rows for each of two warp groups, against Keys keys a step, the last keys first. In
 *          a cluster of two blocks, a tile has four groups, and K and V are multicast.
 * Warps    0     claims tiles, and loads K (in a cluster, only in the first block)
 *          1     loads V (in a cluster, only in the second block)
 *          2, 3  load Q and store O, each for one group
 *          4-11  two groups that compute, alternating on the tensor cores (ping-pong)
 * Shared   For each group, one buffer that Q comes in by and O leaves by. Rings of K, V and tiles.
 * Sync     tile_full        warp 0 -> everybody
 *          k, v: full       TMA -> groups;  empty: groups -> the warp that loads
 *          rows_full        TMA -> group: Q is in its buffer, and the last O has left
 *          rows_done        group -> its warp: Q is used up, and O is in the buffer
 *
 * One block stays on each SM, and its pipelines run on from one tile into the next. */
#pragma once

#include "kernels/attention/tiles.h"
#include "kernels/profile/record.cuh"
#include "kernels/tile/paged.cuh"
#include "kernels/tile/ring.cuh"
#include "kernels/tile/wgmma.cuh"

namespace prefill {

constexpr int GROUPS = 2;
constexpr int THREADS = (1 + GROUPS) * GROUP_THREADS;
constexpr int PANEL_COLUMNS = 64;

/* A page of fewer rows is gathered with cp.async, since TMA would need too many copies. */
constexpr int MIN_TMA_ROWS = 8;

/* Tiles are claimed at most a ring of K ahead of the groups, and stored at most two behind, so a
 * slot of this ring is always free by the time it comes round. */
constexpr int TILE_SLOTS = 16;

/* Narrower heads are padded to Dim by TMA, which fills with zeros and clips. */
template <int Dim, int DimV, int Keys, int KStages, int VStages>
struct config {
    static constexpr int DIM = Dim, DIM_V = DimV, KEYS = Keys;
    static constexpr int K_STAGES = KStages, V_STAGES = VStages;
    /* Where Q fits in registers, a tile starts while the one before it is still finishing. */
    static constexpr bool Q_IN_REGISTERS = Dim <= 192;
    static_assert(KStages + 6 <= TILE_SLOTS);
};

using config_64 = config<64, 64, 192, 4, 4>;
using config_128 = config<128, 128, 128, 3, 3>;
using config_192 = config<192, 128, 96, 3, 2>;
using config_256 = config<256, 256, 80, 2, 2>;

/* Calls `use` with the narrowest config that holds the head. */
template <typename Use>
auto with_config(int head_dim, Use use) {
    return head_dim <= 64    ? use(config_64{})
           : head_dim <= 128 ? use(config_128{})
           : head_dim <= 192 ? use(config_192{})
                             : use(config_256{});
}

template <typename C>
struct shared_storage {
    panel_tile<GROUP_ROWS, C::DIM> rows[GROUPS];
    panel_tile<C::KEYS, C::DIM> k[C::K_STAGES];
    panel_tile<C::KEYS, C::DIM_V> v[C::V_STAGES];
    alignas(16) tile_t tiles[TILE_SLOTS]; /* a tile of no steps ends the block's work */
    mbarrier_t tile_full[TILE_SLOTS], rows_full[GROUPS], rows_done[GROUPS];
    barrier_ring<C::K_STAGES> k_ring;
    barrier_ring<C::V_STAGES> v_ring;

    /* The block's tile number `n`, once it is known. */
    __device__ const tile_t &await_tile(uint32_t n) {
        mbarrier_wait(&tile_full[n % TILE_SLOTS], n / TILE_SLOTS % 2);
        return tiles[n % TILE_SLOTS];
    }
};

struct params {
    CUtensorMap q, o; /* column, head, then the three axes of `clipped_rows` */
    CUtensorMap k, v; /* column, then the same three */
    tile_args_t args;
    int blocks;       /* that share a tile: 1 or 2 */
    int group_tokens; /* of one group's rows */
    int copy_rows;    /* of one copy of K or V, which lies within a page */
    int copies;       /* of one step */
    int page_shift;
    int inverse_heads;       /* 2^16 / shape.heads, rounded up: exact for dividing 64 rows */
    float cap_factor, scale; /* for cap_scores (0: none) and online_softmax */
    profile_buffer profile;
};

struct entry {
    void (*kernel)(params);
    size_t shared_bytes;
};

/* Defined in sm90_prefill_kernel.cuh, and instantiated in files that compile side by side. */
template <typename T, bool Profile>
entry entry_for(int head_dim);

} // namespace prefill
