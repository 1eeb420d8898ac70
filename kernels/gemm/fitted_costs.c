/* Written by `python -m bench.gemm_costs` from bench/results/gemm_tilings.txt. */
#include "kernels/gemm/cost.h"

const gemm_costs_t gemm_fitted_costs = {
    .launch_us = 6.36,
    .second_group_us = 0.272,
    .second_block_us = 0.454,
    .subtile_us = 0.0314,
    .throttling = 0.281,
    .promote_us = 0.0835,
    .load_row_us = 0.000772,
    .latency_us = 1.25,
    .multicast_factor = 0.994,
    .tile_us = 0.308,
    .imbalance = 0.554,
    .store_subtile_us = 0.219,
    .third_store_us = 0.425,
    .token_split_us = 0.372,
    .split_us = 3.77,
    .split_subtile_us = 0.0723,
    .tail_us = 1.96,
    .tail_subtile_us = 0.0512,
    .dram_factor = 1.2,
    .idling = 0.0671,
};
