/* Written by `python -m bench.gemm_costs` from bench/results/gemm_tilings.txt. */
#include "kernels/gemm/cost.h"

const gemm_costs_t gemm_fitted_costs = {
    .launch_us = 6.42,
    .second_group_us = 0.215,
    .second_block_us = 0.424,
    .subtile_us = 0.0296,
    .throttling = 0.387,
    .promote_us = 0.0894,
    .load_row_us = 0.000772,
    .latency_us = 1.23,
    .multicast_factor = 0.995,
    .tile_us = 0.363,
    .imbalance = 0.527,
    .store_subtile_us = 0.196,
    .third_store_us = 0.388,
    .token_split_us = 0.325,
    .split_us = 3.38,
    .split_subtile_us = 0.0785,
    .tail_us = 1.93,
    .tail_subtile_us = 0.0463,
    .dram_factor = 1.21,
    .idling = 0.082,
};
