#include "ops/indexer/prenorm.h"

#include "base/arith.h"

#include <math.h>
#include <string.h>

typedef struct {
    int32_t row_tiles, row_warps;
} prenorm_tile;

typedef struct {
    prenorm_tile tile;
    int32_t stages, cluster;
    int32_t partials; /* Not 0: K has this many splits, not the caller's, and a second kernel adds them up. */
} prenorm_config;

const char *const prenorm_config_names[] = {"row_tiles", "row_warps", "stages", "cluster", "partials", NULL};

/* Tiles of 16, 32 and 48 rows, whose four warps divide K, then tall ones of 64 and 128. */
static const prenorm_tile tiles[] = {{1, 1}, {2, 1}, {3, 1}, {2, 2}, {2, 4}};
static const prenorm_tile invariant_tile = {2, 2};

/* An SM has room for two blocks at least, so that the next call's can set up meanwhile. */
enum { FEWEST_BLOCKS_PER_SM = 2, BARRIERS_BYTES = 256 };

static int64_t tile_rows(const prenorm_tile *tile) {
    return INT64_C(16) * tile->row_tiles * tile->row_warps;
}

static int64_t teams(const prenorm_tile *tile) {
    return PRENORM_WARPS / tile->row_warps;
}

static int64_t column_tiles(const prenorm_problem *gemm) {
    return ceil_div(gemm->n, 8);
}

/* As registers allow. */
static int most_blocks_per_sm(const prenorm_problem *gemm, const prenorm_tile *tile) {
    return tile->row_warps == 1 ? FEWEST_BLOCKS_PER_SM : column_tiles(gemm) < 4 ? 4 : 3;
}

/* Of one team. */
static int64_t stage_bytes(const prenorm_problem *gemm, const prenorm_tile *tile) {
    return PRENORM_STAGE_K * (2 * tile_rows(tile) + 4 * round_up(gemm->n, 8));
}

static int64_t inbox_bytes(const prenorm_problem *gemm, const prenorm_config *config) {
    return config->cluster > 1 ? tile_rows(&config->tile) * 32 * (column_tiles(gemm) + 1) : 0;
}

/* The blocks that divide K. */
static int64_t parts_of(const prenorm_problem *gemm, const prenorm_config *config) {
    return (config->partials ? config->partials : gemm->splits) * config->cluster;
}

/* How much of K one block takes, rounded up to whole stages. */
static int64_t block_k(const prenorm_problem *gemm, const prenorm_config *config) {
    return round_up(ceil_div(gemm->k, parts_of(gemm, config)), PRENORM_STAGE_K);
}

/* The stages that one team passes through. */
static int64_t rounds_of(const prenorm_problem *gemm, const prenorm_config *config) {
    return max64(ceil_div(block_k(gemm, config), teams(&config->tile) * PRENORM_STAGE_K), 1);
}

/* The deepest rings with which so many blocks fit an SM. */
static int64_t stages_that_fit(const prenorm_problem *gemm, const device_info *device, const prenorm_config *config,
                               int blocks_per_sm) {
    const int64_t room = device_shared_room(device, blocks_per_sm);
    return (room - inbox_bytes(gemm, config) - BARRIERS_BYTES) /
           (teams(&config->tile) * stage_bytes(gemm, &config->tile));
}

/* The expected time in microseconds, fitted to sweeps on an H200. The busiest SM and the memory overlap only in part.
 * Among the reads of A, a written byte costs several. */
static double cost_of(const prenorm_problem *gemm, const device_info *device, const prenorm_config *config) {
    const prenorm_tile *tile = &config->tile;
    /* Large clusters leave some SMs of each GPC unused. */
    const int64_t sms = min64(device->sm_budget, device->sm_count - (config->cluster > 2 ? device->sm_count / 11 : 0));
    const int64_t blocks = ceil_div(ceil_div(gemm->m, tile_rows(tile)) * parts_of(gemm, config), sms);
    const int most = most_blocks_per_sm(gemm, tile);
    const int resident = config->stages <= stages_that_fit(gemm, device, config, most) ? most : FEWEST_BLOCKS_PER_SM;
    const double rounds = (double)rounds_of(gemm, config);
    const double working = 0.06 * tile->row_tiles + rounds * (double)(teams(tile) * stage_bytes(gemm, tile)) / 123e3;
    const double waiting = 0.14 * (rounds / config->stages - 1) + (tile->row_warps > 1 ? 0.27 * rounds : 0);
    const double on_sm = (double)blocks * working + (double)ceil_div(blocks, resident) * waiting;

    const double sums = (double)(gemm->m * (gemm->n + 1));
    const double bytes = 2 * (double)(gemm->m * gemm->k) + 18.4 * sums * (double)max64(gemm->splits, config->partials);
    const double in_memory = bytes / ((tile->row_tiles > 2 ? 920.0 : 1020.0) * device->memory_gb_per_s);
    const double in_cluster = 0.09 * tile->row_tiles * log2(config->cluster);
    const double summing = config->partials ? 1.6 + 1.8e-6 * sums * (double)(gemm->splits + config->partials) : 0;
    return 1.39 + hypot(on_sm, in_memory) + in_cluster + summing;
}

/* Offers a config with deep rings, and with shallow ones that let more blocks share an SM. Both sum in one order. */
static void offer(const prenorm_problem *gemm, const device_info *device, prenorm_config config, config_sink *sink) {
    const int blocks_per_sm[] = {FEWEST_BLOCKS_PER_SM, most_blocks_per_sm(gemm, &config.tile)};
    for (int i = 0; i < COUNT_OF(blocks_per_sm); i++) {
        const int64_t fitting = stages_that_fit(gemm, device, &config, blocks_per_sm[i]);
        const int32_t stages = (int32_t)max64(min64(fitting, rounds_of(gemm, &config)), 1);
        if (stages == config.stages)
            continue;
        config.stages = stages;
        op_config untyped = {0};
        memcpy(&untyped, &config, sizeof config);
        sink->add(sink, &untyped, cost_of(gemm, device, &config));
    }
}

void prenorm_candidates(const op_problem *any, const device_info *device, config_sink *sink) {
    const prenorm_problem *gemm = (const prenorm_problem *)any;
    if (device->batch_invariant) {
        const bool too_few_splits = gemm->splits < PRENORM_MAX_PARTIALS / 2 && gemm->k > 2048 * gemm->splits;
        const int partials = too_few_splits ? PRENORM_MAX_PARTIALS : 0;
        offer(gemm, device, (prenorm_config){invariant_tile, .cluster = 1, .partials = partials}, sink);
        return;
    }
    for (int i = 0; i < COUNT_OF(tiles); i++)
        for (int cluster = 1; cluster <= device_max_cluster(device, PRENORM_MAX_CLUSTER); cluster *= 2)
            for (int partials = 0; partials <= PRENORM_MAX_PARTIALS; partials = partials ? 2 * partials : 4)
                offer(gemm, device, (prenorm_config){tiles[i], .cluster = cluster, .partials = partials}, sink);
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

/* The most blocks in a grid. They spread over all SMs, so only fewer blocks keep to a smaller budget. Each then loops
 * over several tiles. */
static int64_t block_limit(const device_info *device) {
    return device->sm_budget < device->sm_count ? device->sm_budget : INT32_MAX;
}

static tensor_map_layout operand_layout(int dtype, int64_t rows, int64_t k, int64_t stride, int64_t box_rows) {
    return (tensor_map_layout){.dtype = dtype,
                               .rank = 3,
                               .swizzle_bytes = 128,
                               .l2_promotion_bytes = 256,
                               .extent = {(uint64_t)k, (uint64_t)rows, 1},
                               .stride_bytes = {0, (uint64_t)(stride * dtype_bytes(dtype)), 16},
                               .box = {128 / (uint32_t)dtype_bytes(dtype), (uint32_t)box_rows, 1}};
}

/* How much of its K a block prefetches beside the previous kernel. A call with 16-row tiles is over sooner than the
 * next can set up, so there it only delays. Of a large A, more than the first stages was measured to slow the loads. */
static int64_t prefetched_k(const prenorm_problem *gemm, const device_info *device, const prenorm_config *config) {
    if (tile_rows(&config->tile) == 16)
        return 0;
    return 2 * gemm->m * gemm->k > device->l2_bytes / 4 ? 2 * teams(&config->tile) * PRENORM_STAGE_K
                                                        : min64(block_k(gemm, config), 4096);
}

static plan_step *add_product(op_plan *plan, const prenorm_problem *gemm, const device_info *device,
                              const prenorm_config *config) {
    const prenorm_tile *tile = &config->tile;
    const int64_t row_tiles = ceil_div(gemm->m, tile_rows(tile)), rows = ceil_div(gemm->m, row_tiles);
    const int64_t slots = config->stages * teams(tile), inbox_offset = slots * stage_bytes(gemm, tile);
    const int64_t barriers_offset = inbox_offset + inbox_bytes(gemm, config), columns = 8 * column_tiles(gemm);
    plan_step *step = plan_add_step(plan, "dg_hc_prenorm_%dx%d", (int)tile_rows(tile), (int)columns);
    step->threads = 32 * PRENORM_WARPS;
    step->cluster = (uint32_t)config->cluster;
    step->grid[0] = step->cluster * (uint32_t)min64(row_tiles * gemm->splits, block_limit(device) / config->cluster);
    step->shared_bytes = (uint32_t)(barriers_offset + 8 * (1 + slots));
    step_add_template(step, "indexer/prenorm.cuh");
    step_add_constant(step, "INPUT_TYPE", gemm->input_type);
    step_add_constant(step, "COLUMN_TILES", column_tiles(gemm));
    step_add_constant(step, "ROW_TILES", tile->row_tiles);
    step_add_constant(step, "ROW_WARPS", tile->row_warps);
    step_add_constant(step, "STAGE_BYTES", stage_bytes(gemm, tile));
    step_add_constant(step, "BLOCKS_PER_SM", most_blocks_per_sm(gemm, tile));
    const PrenormParams params = {.output = output_of(gemm),
                                  .a_stride = gemm->a_stride,
                                  .b_stride = gemm->b_stride,
                                  .splits_reciprocal = (uint64_t)(INT64_MAX / gemm->splits) + 1,
                                  .m = (int)gemm->m,
                                  .n = (int)gemm->n,
                                  .k = (int)gemm->k,
                                  .row_tiles = (int)row_tiles,
                                  .tile_rows = (int)rows,
                                  .splits = (int)gemm->splits,
                                  .cluster_shift = __builtin_ctz(step->cluster),
                                  .stages = config->stages,
                                  .inbox_offset = (int)inbox_offset,
                                  .barriers_offset = (int)barriers_offset,
                                  .early_blocks = FEWEST_BLOCKS_PER_SM * device->sm_count,
                                  .prefetched_k = (int)prefetched_k(gemm, device, config),
                                  .block_k = (int)block_k(gemm, config),
                                  .streams_a = 2 * gemm->m * gemm->k > device->l2_bytes / 2};
    step_set_params(step, &params, sizeof params);
    if (gemm->k > 0) {
        const tensor_map_layout a = operand_layout((int)gemm->input_type, gemm->m, gemm->k, gemm->a_stride, rows);
        const tensor_map_layout b = operand_layout(DG_FP32, gemm->n, gemm->k, gemm->b_stride, columns);
        step_bind_address(step, offsetof(PrenormParams, a), PRENORM_A, 0);
        step_bind_address(step, offsetof(PrenormParams, b), PRENORM_B, 0);
        step_bind_map(step, offsetof(PrenormParams, a_map), PRENORM_A, 0, &a);
        step_bind_map(step, offsetof(PrenormParams, b_map), PRENORM_B, 0, &b);
    }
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
    step->threads = PRENORM_SUM_THREADS;
    step->grid[0] = (uint32_t)min64(ceil_div(gemm->m, PRENORM_SUM_THREADS / (gemm->n + 1)), block_limit(device));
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
