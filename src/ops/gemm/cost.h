/* Predicts a GEMM's time, well enough to rank configs. */
#pragma once

#include "ops/gemm/config.h"

/* How a config's work falls on the GPU. */
typedef struct {
    double cluster_tiles; /* Expected, where groups are only known on the GPU. */
    int64_t waves;        /* Tiles for the busiest block. */
    int64_t tile_blocks;  /* K blocks for a block's part of a tile. */
    int resident;         /* Blocks that fit an SM together. */
} gemm_load;

/* SMs that clusters of this size can fill. */
int gemm_usable_sms(const device_info *device, int cluster_size);

/* Whether D is too large to stay in L2. */
bool gemm_output_streams(const gemm_problem *gemm, const device_info *device);

/* In microseconds. */
double gemm_cost(const gemm_problem *gemm, const device_info *device, const gemm_config *config, const gemm_load *load);
