#include "ops/indexer/prenorm.h"

#include "base/arith.h"

#include <string.h>

typedef struct {
    int32_t row_tiles, row_warps, depth, blocks_per_sm;
} prenorm_tile;

typedef struct {
    prenorm_tile tile;
    int32_t cluster;
    int32_t partials; /* Not 0: K has this many splits, not the caller's, and a second kernel adds them up. */
    int32_t prefetch_k;
} prenorm_config;

const char *const prenorm_config_names[] = {"row_tiles", "row_warps", "depth",      "blocks_per_sm",
                                            "cluster",   "partials",  "prefetch_k", NULL};

static const prenorm_tile tiles[] = {{1, 1, 1, 3}, {1, 1, 2, 2}, {2, 1, 1, 2}, {2, 2, 1, 2}, {2, 4, 1, 2},
                                     {1, 4, 2, 2}, {1, 8, 2, 2}, {4, 1, 2, 1}, {4, 2, 2, 1}};

static int64_t tile_rows(const prenorm_tile *tile) {
    return INT64_C(16) * tile->row_tiles * tile->row_warps;
}

static void offer(prenorm_config config, double cost, config_sink *sink) {
    op_config untyped = {0};
    memcpy(&untyped, &config, sizeof config);
    sink->add(sink, &untyped, cost);
}

void prenorm_candidates(const op_problem *any, const device_info *device, config_sink *sink) {
    const prenorm_problem *gemm = (const prenorm_problem *)any;
    (void)device;
    for (int i = 0; i < COUNT_OF(tiles); i++) {
        const int64_t units = ceil_div(gemm->m, tile_rows(&tiles[i])) * gemm->splits;
        if (gemm->m <= 16 ? i > 1 : gemm->m > 1024 && i < 3)
            continue;
        for (int cluster = 1; cluster <= 8; cluster *= 2)
            if (cluster == 1 || units * cluster <= 400)
                for (int prefetch = gemm->m > 1024 ? 0 : 4096; prefetch <= 4096; prefetch += 8192)
                    offer((prenorm_config){tiles[i], cluster, 0, prefetch}, 1.0 / cluster, sink);
    }
    offer((prenorm_config){tiles[0], 8, 16, 4096}, 2, sink);
    if (gemm->m <= 16)
        offer((prenorm_config){tiles[0], 1, 128, 4096}, 2, sink);
}

static PrenormOutput output_of(const prenorm_problem *gemm) {
    return (PrenormOutput){.d_split_stride = gemm->d_split_stride,
                           .d_row_stride = gemm->d_row_stride,
                           .sums_split_stride = gemm->sums_split_stride,
                           .sums_row_stride = gemm->sums_row_stride};
}

static void bind_output(plan_step *step, size_t output_offset) {
    step_bind_address(step, output_offset + offsetof(PrenormOutput, d), PRENORM_D, 0);
    step_bind_address(step, output_offset + offsetof(PrenormOutput, square_sums), PRENORM_SQUARE_SUMS, 0);
}

/* Blocks spread over all SMs, so a smaller budget limits the blocks. Each then takes several pieces of work. */
static int64_t block_limit(const device_info *device) {
    return device->sm_budget < device->sm_count ? device->sm_budget : INT32_MAX;
}

static plan_step *add_product(op_plan *plan, const prenorm_problem *gemm, const device_info *device,
                              const prenorm_config *config) {
    const prenorm_tile *tile = &config->tile;
    const int64_t column_tiles = ceil_div(gemm->n, 8), tile_sums = tile_rows(tile) * (8 * column_tiles + 1);
    const int64_t row_tiles = ceil_div(gemm->m, tile_rows(tile)), k_warps = PRENORM_THREADS / 32 / tile->row_warps;
    plan_step *step = plan_add_step(plan, "dg_hc_prenorm_%dx%d", (int)tile_rows(tile), 8 * (int)column_tiles);
    step->threads = PRENORM_THREADS;
    step->cluster = (uint32_t)config->cluster;
    step->grid[0] =
        step->cluster * (uint32_t)min64(row_tiles * gemm->splits, max64(block_limit(device) / config->cluster, 1));
    step->shared_bytes = (uint32_t)(4 * ((k_warps + 1) * tile_sums + INT64_C(32) * PRENORM_MAX_CLUSTER));
    step_add_template(step, "indexer/prenorm.cuh");
    step_add_constant(step, "COLUMN_TILES", column_tiles);
    step_add_constant(step, "ROW_TILES", tile->row_tiles);
    step_add_constant(step, "ROW_WARPS", tile->row_warps);
    step_add_constant(step, "DEPTH", tile->depth);
    step_add_constant(step, "BLOCKS_PER_SM", tile->blocks_per_sm);
    step_add_constant(step, "SHARED_BYTES", step->shared_bytes);
    const PrenormParams params = {.output = output_of(gemm),
                                  .a_stride = gemm->a_stride,
                                  .b_stride = gemm->b_stride,
                                  .m = (int)gemm->m,
                                  .n = (int)gemm->n,
                                  .k = (int)gemm->k,
                                  .row_tiles = (int)row_tiles,
                                  .splits = (int)gemm->splits,
                                  .cluster_shift = __builtin_ctz(step->cluster),
                                  .block_k =
                                      (int)round_up(ceil_div(gemm->k, gemm->splits * config->cluster), PRENORM_STEP),
                                  .prefetch_k = config->prefetch_k};
    step_set_params(step, &params, sizeof params);
    step_bind_address(step, offsetof(PrenormParams, a), PRENORM_A, 0);
    step_bind_address(step, offsetof(PrenormParams, b), PRENORM_B, 0);
    return step;
}

static void plan_with_partials(op_plan *plan, const prenorm_problem *gemm, const device_info *device,
                               const prenorm_config *config) {
    prenorm_problem partial = *gemm;
    partial.splits = config->partials;
    partial.d_row_stride = partial.sums_row_stride = gemm->n + 1;
    partial.d_split_stride = partial.sums_split_stride = gemm->m * (gemm->n + 1);
    plan_reserve_workspace(plan, (uint64_t)(partial.splits * partial.d_split_stride) * sizeof(float));
    plan_step *step = add_product(plan, &partial, device, config);
    step_bind_address(step, offsetof(PrenormParams, output.d), SLOT_WORKSPACE, 0);
    step_bind_address(step, offsetof(PrenormParams, output.square_sums), SLOT_WORKSPACE,
                      (uint64_t)gemm->n * sizeof(float));

    step = plan_add_step(plan, "dg_hc_prenorm_sum");
    step->threads = PRENORM_THREADS;
    step->grid[0] = (uint32_t)min64(ceil_div(gemm->m, PRENORM_THREADS / (gemm->n + 1)), block_limit(device));
    step_add_template(step, "indexer/prenorm_sum.cuh");
    const PrenormSumParams params = {.output = output_of(gemm),
                                     .m = (int)gemm->m,
                                     .n = (int)gemm->n,
                                     .count = config->partials,
                                     .splits = (int)gemm->splits};
    step_set_params(step, &params, sizeof params);
    step_bind_address(step, offsetof(PrenormSumParams, partials), SLOT_WORKSPACE, 0);
    bind_output(step, offsetof(PrenormSumParams, output));
}

void prenorm_plan(const op_problem *any, const device_info *device, const op_config *untyped, op_plan *plan) {
    const prenorm_problem *gemm = (const prenorm_problem *)any;
    const prenorm_config *config = (const prenorm_config *)untyped;
    if (gemm->m == 0)
        return;
    if (config->partials)
        plan_with_partials(plan, gemm, device, config);
    else
        bind_output(add_product(plan, gemm, device, config), offsetof(PrenormParams, output));
}
