/* Written by `python -m bench.gemm_costs` from bench/results/gemm_tilings.txt. */
#include "kernels/gemm/cost.h"

const gemm_costs_t gemm_fitted_costs = {
    .launch_us = 7.38,
    .second_group_us = 0.318,
    .second_block_us = 0.957,
    .subtile_us = 0.0293,
    .throttling = 0.438,
    .promote_us = 0.0863,
    .load_row_us = 0.000864,
    .latency_us = 1.26,
    .multicast_factor = 0.988,
    .tile_us = 0.584,
    .imbalance = 0.258,
    .store_subtile_us = 0.0695,
    .split_us = 2.3,
    .split_subtile_us = 0.0957,
    .dram_factor = 1.21,
};
