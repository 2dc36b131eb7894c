/* The tiles that a layer may use, and what each is expected to cost. */
#include "base/arith.h"
#include "ops/gemm/correction.h"
#include "ops/gemm/tiles.h"
#include "ops/moe/planner.h"

#include <math.h>

/* By the rows that an expert expects. A tile has whole blocks of 128 channels, since h has one scale for each. */
// clang-format off
#define SWAPPED(m) {m, 128, .warpgroups = 2, .swapped = 1}
#define WIDE(m) {m, 256, .warpgroups = 2, .swapped = 1}
#define TALL(n) {128, n, .warpgroups = 2, .loop = (n) == 128 ? LOOP_SCALES_AHEAD : LOOP_PLAIN}

static const tile_option fp8_tiles[] = {
    {SWAPPED(16), 0, 16}, {SWAPPED(32), 8, 32}, {SWAPPED(64), 16, 64}, {SWAPPED(96), 32, 128},
    {TALL(128), 64, 256}, {TALL(256), 128, 0}, {{0}}};

static const tile_option fp4_tiles[] = {
    {SWAPPED(16), 0, 16}, {WIDE(32), 8, 32}, {SWAPPED(64), 8, 64}, {WIDE(80), 16, 128}, {SWAPPED(96), 32, 128},
    {SWAPPED(128), 64, 128}, {SWAPPED(192), 64, 256}, {SWAPPED(224), 128, 0}, {{0}}};
// clang-format on

enum { LEAST_STAGES = 3 };

static int64_t rows_for(const moe_shape *shape, int64_t tokens) {
    return max64(ceil_div(tokens * shape->ranks * shape->topk, shape->experts), 1);
}

gemm_problem moe_linear(const moe_problem *moe, int linear) {
    const moe_shape *shape = &moe->shape;
    const int64_t n = moe_linear_n(shape, linear), k = moe_linear_k(shape, linear);
    const int64_t pool = moe_lay_out(shape).pool_tokens, *strides = moe->scale_strides[linear];
    return (gemm_problem){.kind = GEMM_CONTIGUOUS,
                          .m = pool,
                          .n = n,
                          .k = k,
                          .batches = shape->experts / shape->ranks,
                          .group_rows = rows_for(shape, moe->tokens),
                          .trusts_rows = true,
                          .a_format = {DG_E4M3, DG_FP32, SCALE_1X128},
                          .b_format = shape->mx ? (operand_format){moe->weight_type, DG_UE8M0X4, SCALE_1X32}
                                                : (operand_format){DG_E4M3, DG_FP32, SCALE_128X128},
                          .out = DG_BF16,
                          .alpha = 1,
                          .alignment = MOE_BLOCK_ROWS,
                          .a = {.outer = moe_pool_row_bytes(k)},
                          .b = {moe->weight_strides[linear][1], moe->weight_strides[linear][0]},
                          .a_scale = {.row = 1, .k = pool},
                          .b_scale = {.batch = strides[0], .row = strides[1], .k = strides[2]}};
}

gemm_kernel moe_kernel_for(const moe_problem *moe, const gemm_tile *tile) {
    const gemm_problem first = moe_linear(moe, 0);
    gemm_kernel kernel = gemm_kernel_for(&first, tile);
    kernel.b_has_gap = !tile->swapped && tile->n == 256; /* See JOINED in moe/experts.cuh. */
    kernel.has_halves = false;
    kernel.b_scales_in_words = true;
    kernel.b_up_row = moe->deep_gemm_order ? (int)moe->shape.inter : 0;
    /* Up tiles start at row I. If that is inside a block of scales, a stage has a scale for each smaller run of rows.
     */
    if (!moe->shape.mx && moe->shape.inter % GEMM_SCALE_BLOCK != 0) {
        kernel.b_tile_grain = (int)common_power_of_two(moe->shape.inter, GEMM_SCALE_BLOCK);
        kernel.scale_bytes = 4 * (int)round_up(tile->m + tile->n / kernel.b_tile_grain, 4);
    }
    kernel.scratch_bytes = 2 * tile->m * tile->n + MOE_TABLE_BYTES + 2 * MOE_SEGMENT_BYTES + 4 * GEMM_MAILBOX_SLOTS;
    return kernel;
}

int moe_row_grain(const moe_problem *moe, const gemm_tile *tile) {
    const gemm_kernel kernel = moe_kernel_for(moe, tile);
    const int narrowest = kernel.width_step * (kernel.y_rows / kernel.mma_width);
    return tile->swapped ? (int)round_up(narrowest, MOE_BLOCK_ROWS) : tile->m;
}

/* A layer costs as much as two grouped GEMMs. */
typedef struct {
    const moe_problem *moe;
    gemm_problem linears[2];
    gemm_model models[2];
    config_sink *sink;
} moe_search;

typedef struct {
    gemm_tiling tiling;
    gemm_load load;
    gemm_estimate estimate;
} linear_cost;

static void estimate_linear(const gemm_model *model, const gemm_kernel *kernel, const gemm_config *config,
                            linear_cost *cost) {
    cost->tiling = gemm_tiling_for(model, kernel, config);
    const double tiles = cost->tiling.m_tiles * cost->tiling.n_tiles * (double)model->gemm->batches;
    cost->load = (gemm_load){.cluster_tiles = tiles,
                             .waves = (int64_t)ceil(tiles * gemm_cluster_size(config) / config->blocks),
                             .tile_blocks = model->k_blocks,
                             .resident = 1};
    gemm_estimate_for(&cost->tiling, config, &cost->load, &cost->estimate);
}

/* One block for each SM: two with half the ring each measured slower. */
static void offer(const moe_search *in, gemm_config config) {
    const device_info *device = in->models[0].device;
    const gemm_kernel kernel = moe_kernel_for(in->moe, &config.tile);
    const int size = gemm_cluster_size(&config);
    config.blocks = device->sm_budget / size * size;
    config.stages = gemm_fit_stages(&kernel, &config, device, 1, GEMM_MAX_STAGES);
    if (config.stages < LEAST_STAGES)
        return;
    linear_cost first, second;
    estimate_linear(&in->models[0], &kernel, &config, &first);
    estimate_linear(&in->models[1], &kernel, &config, &second);
    network_outputs correction = {0};
    if (in->models[0].is_corrected)
        correction = gemm_correction_for(&first.tiling, &config, &first.load, &first.estimate);
    for (config.b_streams = 0; config.b_streams < 2; config.b_streams++) {
        const double cost = gemm_cost_without_prefetch(&first.estimate, config.raster_height, config.b_streams) +
                            gemm_cost_without_prefetch(&second.estimate, config.raster_height, config.b_streams);
        op_config untyped = {0};
        *(gemm_config *)&untyped = config;
        in->sink->add(in->sink, &untyped, cost * gemm_correction_factor(&correction, &first.tiling, &config));
    }
}

void moe_candidates(const op_problem *problem, const device_info *device, config_sink *sink) {
    const moe_problem *moe = as_moe(problem);
    const int64_t class_rows = rows_for(&moe->shape, power_of_two_from(moe->tokens));
    moe_search search = {moe, {moe_linear(moe, 0), moe_linear(moe, 1)}, .sink = sink};
    for (int linear = 0; linear < 2; linear++) {
        search.models[linear] = gemm_model_for(&search.linears[linear], device);
        search.models[linear].pairs_odd_tiles = false;
    }
    gemm_correct_model(&search.models[0], true);

    for (const tile_option *entry = moe->shape.mx ? fp4_tiles : fp8_tiles; entry->tile.m; entry++) {
        if (!tile_option_serves(entry, class_rows))
            continue;
        const gemm_config single = {.tile = entry->tile,
                                    .cluster_m = 1,
                                    .cluster_n = 1,
                                    .split = 1,
                                    .partials = 1,
                                    .scratch = SCRATCH_WHOLE_TILE,
                                    .raster_height = 1};
        offer(&search, single);
        if (entry->tile.m < 64 || !moe_may_cluster(moe, device))
            continue;
        /* Two blocks share their tokens or, if the tile is not swapped, their weights. */
        gemm_config shares_a = single, shares_b = single;
        shares_a.cluster_n = shares_b.cluster_m = 2;
        offer(&search, shares_a);
        if (!entry->tile.swapped)
            offer(&search, shares_b);
    }
}
