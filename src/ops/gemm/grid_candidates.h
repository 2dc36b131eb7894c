/* The configs that share a tile, a cluster and a grid. */
#pragma once

#include "ops/config.h"
#include "ops/gemm/cost.h"

/* wgmma truncates as it accumulates, so a batch-reduced sum is cut into parts of at most this many K blocks. */
enum { GEMM_MAX_SUMMED_BLOCKS = 4096 };

typedef struct {
    const gemm_kernel *kernel;
    const gemm_tiling *tiling;
    gemm_load load;    /* With the most blocks on an SM for which it is offered. */
    double least_cost; /* Of any of its configs. */
    gemm_least_costs least_costs;
    int least_resident; /* The fewest blocks on an SM for which it is offered. */
    int32_t cluster_m, cluster_n, split, partials, blocks;
} gemm_grid;

void gemm_grid_candidates(const gemm_tile *tile, const gemm_grid *grid, config_sink *sink);

/* Copies member by member, as a copy of the whole would wait for the stores that have just set it. */
static inline gemm_load gemm_load_with(const gemm_load *load, int resident) {
    return (gemm_load){load->cluster_tiles, load->waves, load->tile_blocks, resident, load->fills_sms};
}
