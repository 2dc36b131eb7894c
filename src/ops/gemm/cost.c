/* The constants were fitted to sweeps on an H100, for the least time lost by picking the cheapest. They overlap, so
 * none is the measured rate of its unit. Times are in microseconds, rates in bytes or operations a microsecond. */
#include "ops/gemm/cost.h"

#include "base/arith.h"
#include "ops/tensor.h"

#include <math.h>

static const double LAUNCH = 1.54;
static const double EXPOSED_PROLOGUE = 0.2; /* If the next kernel's blocks find no room beside this one's. */
static const double CLUSTER_LAUNCH = 0.132;

/* For each K block. An area of 1 is 64 x 128. */
static const double MMA_PER_AREA = 0.118, SCALING_PER_WARPGROUP = 0.0214, FINE_B_GRAIN = 0.0367;
static const double ROW_SCALES_PER_AREA = 0.15, WIDENING_PER_WARPGROUP = 0.09;
static const double LEAST_STEP = 0.096, LOAD_LATENCY = 0.7;

static const double SM_INTAKE = 142e3, L2_RATE = 14.9e6, A_WEIGHT_IN_L2 = 1.24, POWER_LIMITED_RATE = 2230e6;
static const double MEMORY_EFFICIENCY = 0.925;

/* For each tile. */
static const double LAST_STORE_PER_AREA = 0.45, STORE_PER_AREA = 0.138, NEXT_TILE = 0.227;
static const double SPLIT = 0.348, SPLIT_PER_AREA = 1.04;
static const double SUM_LAUNCH = 2.04, SUM_RATE = 1.88e6;

int gemm_usable_sms(const device_info *device, int cluster_size) {
    /* A cluster lies within one GPC. Those have 16 or 18 SMs, but on an H100 one has only half as many. */
    if (cluster_size <= 2)
        return device->sm_count / cluster_size * cluster_size;
    return (int)max64(device->sm_count / 8 - 1, 1) * (16 / cluster_size) / 2 * cluster_size;
}

static double memory_bytes(const gemm_problem *gemm, const device_info *device, double rows) {
    const double batches = gemm->kind == GEMM_ALONG_K ? 1 : (double)gemm->batches, kept = device->l2_bytes / 2.0;
    const double row_bytes = batches * (double)gemm_k_blocks(gemm) * GEMM_ROW_BYTES, a = rows * row_bytes;
    const bool reduces = gemm->kind == GEMM_BATCH_REDUCE;
    const double d = (reduces ? 1 : (double)gemm->batches) * rows * (double)gemm->n * dtype_bytes(gemm->out);
    return (double)gemm->n * row_bytes * gemm_b_row_bytes(gemm) / GEMM_ROW_BYTES + (a > kept || reduces ? a : 0) +
           (d > kept ? d : 0);
}

/* A soft maximum: limits that are close together slow each other down. */
static double slowest(const double *times, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += times[i] * times[i] * times[i] * times[i];
    return sqrt(sqrt(sum));
}

static double math_step(const gemm_problem *gemm, const gemm_tile *tile, double area) {
    if (gemm->fp4_type)
        return MMA_PER_AREA * area + WIDENING_PER_WARPGROUP * tile->warpgroups;
    if (gemm->type == DG_BF16)
        return MMA_PER_AREA * area;
    const double b_scales = gemm->b_scale_per_row ? ROW_SCALES_PER_AREA * area : tile->n % 32 ? FINE_B_GRAIN : 0;
    return MMA_PER_AREA * area + SCALING_PER_WARPGROUP * tile->warpgroups + b_scales;
}

double gemm_cost(const gemm_problem *gemm, const device_info *device, const gemm_config *config,
                 const gemm_load *load) {
    const gemm_tile *tile = &config->tile;
    const int cluster_size = gemm_cluster_size(config);
    const double per_sm = (double)ceil_div(config->blocks, gemm_usable_sms(device, cluster_size));
    const double rounds = ceil(per_sm / load->resident), more_tiles = (double)load->waves - 1;
    const double rows = (double)(gemm_groups_rows(gemm) ? gemm->group_rows : gemm->m), a_rows = fmin(tile->m, rows);
    const double area = tile->m * tile->n / 8192.0, steps = (double)load->waves * (double)load->tile_blocks;
    const double b_rows = (double)tile->n * gemm_b_row_bytes(gemm) / GEMM_ROW_BYTES; /* Counted in rows of A. */
    const double all_steps = load->cluster_tiles * cluster_size * (double)load->tile_blocks;

    const double limits[] = {steps * fmax(per_sm * math_step(gemm, tile, area), rounds * LEAST_STEP),
                             steps * per_sm * (a_rows + b_rows) * GEMM_ROW_BYTES / SM_INTAKE,
                             steps * rounds * LOAD_LATENCY / config->stages,
                             all_steps * (A_WEIGHT_IN_L2 * a_rows / config->cluster_n + b_rows / config->cluster_m) *
                                 GEMM_ROW_BYTES / L2_RATE,
                             all_steps * tile->m * tile->n * 2 * GEMM_ROW_BYTES / POWER_LIMITED_RATE,
                             memory_bytes(gemm, device, rows) / (MEMORY_EFFICIENCY * 1e3 * device->memory_gb_per_s)};
    const double results = config->split > 1 ? SPLIT + SPLIT_PER_AREA * area * per_sm
                                             : (LAST_STORE_PER_AREA + STORE_PER_AREA * more_tiles) * area * per_sm;
    const double partial_bytes = config->partials * (double)gemm->m * (double)gemm->n * sizeof(float);
    return LAUNCH + (load->resident <= per_sm ? EXPOSED_PROLOGUE : 0) + (cluster_size > 1 ? CLUSTER_LAUNCH : 0) +
           slowest(limits, COUNT_OF(limits)) + results + NEXT_TILE * more_tiles +
           (config->partials > 1 ? SUM_LAUNCH + partial_bytes / SUM_RATE : 0);
}
