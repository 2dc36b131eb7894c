/* From a layer's config to its launches: route, experts, combine. */
#include "base/arith.h"
#include "ops/gemm/pipeline_step.h"
#include "ops/moe/peers.h"
#include "ops/moe/planner.h"

enum { CHUNK_WAVES = 2 /* The pairs of a chunk of rows keep all blocks busy so many times. */ };
static const uint64_t INTERLEAVED_ROWS = 8;
enum { LINEARS = 2, CHUNK_COLUMNS = 8, LEAST_COMBINE_THREADS = 128, MOST_EAGER_ROWS = 4, CLEAR_THREADS = 1024 };

static MoeCall call_params(const moe_problem *moe) {
    MoeCall call = {.layout = moe_lay_out(&moe->shape),
                    .timeout_ns = moe->timeout_ms * 1000000,
                    .rank = (int)moe->rank,
                    .tokens = (int)moe->own_tokens,
                    .first_expert = (int)moe->first_expert,
                    .fingerprint = moe_fingerprint(&moe->shape)};
    for (int rank = 0; rank < MOE_MAX_RANKS; rank++)
        call.distances[rank] = moe->distances[rank];
    return call;
}

static void add_route(op_plan *plan, const moe_problem *moe, const device_info *device, const gemm_config *config) {
    /* Doubles the blocks while a thread would have over two pairs, as an SM scatters only about one a cycle. */
    const int64_t pairs = moe->own_tokens * moe->shape.topk;
    int64_t blocks = 1;
    while (pairs > 2 * blocks * MOE_ROUTE_THREADS && 2 * blocks <= device_max_cluster(device, MOE_ROUTE_BLOCKS) &&
           moe_may_cluster(moe, device))
        blocks *= 2;
    const RouteParams params = {.call = call_params(moe),
                                .tile_m = config->tile.m,
                                .cluster_m = config->cluster_m,
                                .block_pairs = (int)ceil_div(pairs, blocks),
                                .row_grain = moe_row_grain(moe, &config->tile)};
    plan_step *step = plan_add_step(plan, "dg_moe_route");
    step->threads = MOE_ROUTE_THREADS;
    step->grid[0] = step->cluster = (uint32_t)blocks;
    step_add_template(step, "moe/route.cuh");
    moe_add_buffer(step, &moe->shape, offsetof(RouteParams, call));
    step_set_params(step, &params, sizeof params);
    step_bind_address(step, offsetof(RouteParams, received), MOE_RECEIVED, 0);
}

/* The rows that each consumer warp pulls before its first tile: enough for all the tiles that start together. */
static int eager_rows(const gemm_config *config, int64_t tiles_across) {
    const int64_t rows_for_a_block = ceil_div(config->tile.m, tiles_across * config->cluster_n);
    return (int)min64(ceil_div(rows_for_a_block, 4 * (int64_t)config->tile.warpgroups), MOST_EAGER_ROWS);
}

/* A linear as a grouped GEMM on the pool. */
static gemm_source linear_source(const moe_problem *moe, int linear) {
    const MoeLayout layout = moe_lay_out(&moe->shape);
    return (gemm_source){
        moe_linear(moe, linear),
        {[GEMM_A] = {MOE_BUFFER, (uint64_t)(linear == 0 ? layout.l1_acts : layout.l2_acts)},
         [GEMM_A_SCALE] = {MOE_BUFFER, (uint64_t)(linear == 0 ? layout.l1_acts_sf : layout.l2_acts_sf)},
         [GEMM_B] = {MOE_L1_WEIGHTS + 2 * linear},
         [GEMM_B_SCALE] = {MOE_L1_SCALES + 2 * linear}}};
}

/* Where the box starts in which a linear's rows end, if that is in a short block of 128. Otherwise 0. */
static int tail_row(const moe_shape *shape, int linear, int box_rows) {
    const int64_t first = linear == 0 ? shape->inter : 0, rows = moe_linear_n(shape, linear) - first;
    return rows % GEMM_SCALE_BLOCK != 0 && rows % box_rows != 0 ? (int)(first + rows / box_rows * box_rows) : 0;
}

/* Makes a map of the first linear's weights into the one that gemm/interleaved_rows.cuh reads. */
static void interleave_map(tensor_map_layout *map) {
    map->extent[2] *= map->extent[1] / (2 * INTERLEAVED_ROWS);
    map->extent[1] = 2 * INTERLEAVED_ROWS;
    map->stride_bytes[2] = 2 * INTERLEAVED_ROWS * map->stride_bytes[1];
    map->box[2] = map->box[1] / (uint32_t)INTERLEAVED_ROWS;
    map->box[1] = (uint32_t)INTERLEAVED_ROWS;
}

/* Appends the parameters with which TMA loads one linear's weights. */
static void add_weights(plan_step *step, const moe_problem *moe, int linear, const gemm_config *config, int gap) {
    const gemm_kernel kernel = moe_kernel_for(moe, &config->tile);
    gemm_source source = linear_source(moe, linear);
    /* A short last group is loaded whole. Its other codes meet the zeros that TMA puts past A's K. */
    if (moe->weight_type == DG_E2M1X2_PACKED)
        source.gemm.k = 2 * moe_weight_row_bytes(&moe->shape, linear, moe->weight_type);
    TmaParams weights = gemm_tma_params(&source.gemm, GEMM_B, config, &kernel);
    weights.gap = gap;
    weights.tail_row = tail_row(&moe->shape, linear, (int)weights.box_rows.value);
    /* Gate and up are a whole box each, however few their rows. */
    if (kernel.b_has_gap && linear == 0) {
        weights.box_rows = gemm_divisor(config->tile.n / 2);
        weights.tail_row = 0;
    }
    const size_t at = STEP_APPEND_PARAMS(step, weights);
    if (!moe->deep_gemm_order || linear == 1) {
        gemm_bind_tma(step, at, &weights, &source, GEMM_B);
        return;
    }
    tensor_map_layout map = gemm_tma_layout(&source.gemm, &weights, GEMM_B);
    interleave_map(&map);
    step_bind_map(step, at + offsetof(TmaParams, map), MOE_L1_WEIGHTS, 0, &map);
}

static void add_experts(op_plan *plan, const moe_problem *moe, const gemm_config *config) {
    static const gemm_policies policies = {.name = "moe",
                                           .schedule = {"ExpertsSchedule", "moe/schedule.cuh"},
                                           .a_loader = {"PoolLoader", "moe/load_rows.cuh"},
                                           .epilogue = {"ExpertsEpilogue", "moe/epilogue.cuh"},
                                           .linears = LINEARS};
    const gemm_source linears[LINEARS] = {linear_source(moe, 0), linear_source(moe, 1)};
    const gemm_kernel kernel = moe_kernel_for(moe, &config->tile);
    const PipelineParams pipeline = gemm_pipeline_params(config, &kernel);
    const MoeCall call = call_params(moe);
    const int pair_channels = kernel.b_has_gap ? config->tile.n / 2 : config->tile.n;
    const int gaps[LINEARS] = {kernel.b_has_gap ? (int)moe->shape.inter - pair_channels : 0, 0};
    const int64_t pairs_across = ceil_div(moe->shape.inter, (int64_t)pair_channels * config->cluster_n);
    const int table_offset = pipeline.scratch_offset + 2 * config->tile.m * config->tile.n;
    plan_step *step = gemm_begin_step(plan, &policies, &linears[0].gemm, config, &kernel);
    step_add_constant(step, "INTER", moe->shape.inter);
    step_add_constant(step, "MX_SCALES", moe_has_mx_tokens(moe));

    PoolLoadParams loader = {.call = call,
                             .claims_offset = pipeline.scratch_offset,
                             .staging_offset = table_offset + MOE_TABLE_BYTES,
                             .eager_rows = eager_rows(config, pairs_across)};
    for (int i = 0; i < LINEARS; i++) {
        add_weights(step, moe, i, config, gaps[i]);
        loader.pools[i] = gemm_tma_params(&linears[i].gemm, GEMM_A, config, &kernel);
    }
    size_t at = STEP_APPEND_PARAMS(step, loader);
    for (int i = 0; i < LINEARS; i++)
        gemm_bind_tma(step, at + offsetof(PoolLoadParams, pools) + (size_t)i * sizeof(TmaParams), &loader.pools[i],
                      &linears[i], GEMM_A);
    moe_add_buffer(step, &moe->shape, at + offsetof(PoolLoadParams, call));

    const ExpertsEpilogueParams epilogue = {call, pipeline.scratch_offset, table_offset, (int)moe->fast_math,
                                            (float)moe->limit};
    at = STEP_APPEND_PARAMS(step, epilogue);
    step_bind_address(step, at + offsetof(ExpertsEpilogueParams, call.buffer), MOE_BUFFER, 0);
    STEP_APPEND_PARAMS(step, pipeline);

    const int64_t downs_across = gemm_n_tiles(&linears[1].gemm, config);
    /* A single rank sends nothing, and L2 keeps more of one linear's weights than of both. */
    const int64_t chunk = moe->shape.ranks == 1 ? ceil_div(call.layout.pool_tokens, MOE_BLOCK_ROWS)
                                                : ceil_div((int64_t)CHUNK_WAVES * config->blocks,
                                                           pairs_across * gemm_cluster_size(config));
    const ExpertsScheduleParams schedule = {.across = {gemm_divisor(pairs_across), gemm_divisor(downs_across)},
                                            .chunk_units = gemm_divisor(chunk * (pairs_across + downs_across)),
                                            .chunk_downs = (unsigned)(chunk * downs_across),
                                            .claims.mailbox_offset = loader.staging_offset + 2 * MOE_SEGMENT_BYTES};
    at = STEP_APPEND_PARAMS(step, schedule);
    step_bind_address(step, at + offsetof(ExpertsScheduleParams, header), MOE_BUFFER, 0);
    step_bind_address(step, at + offsetof(ExpertsScheduleParams, claims.counter), MOE_BUFFER,
                      offsetof(MoeHeader, claimed_units));
    step_bind_address(step, at + offsetof(ExpertsScheduleParams, tiles), MOE_BUFFER, (uint64_t)call.layout.tiles);
    for (int i = 0; i < LINEARS; i++)
        gemm_math_of(&linears[i].gemm)->append_params(step, &linears[i], gaps[i]);
    step_end_params(step, _Alignof(TensorMap));
}

/* The kernel that adds up the slots. Its blocks wait for the other ranks, so they keep to the SM budget too. */
static void add_combine(op_plan *plan, const moe_problem *moe, const device_info *device) {
    const CombineParams params = {.call = call_params(moe), .y_stride = 2 * moe->y_stride};
    const int64_t chunks = max64(moe->own_tokens * moe->shape.hidden / CHUNK_COLUMNS, 1);
    plan_step *step = plan_add_step(plan, "dg_moe_combine");
    step->threads =
        (uint32_t)min64(round_up(ceil_div(chunks, device->sm_budget), LEAST_COMBINE_THREADS), MOE_COMBINE_THREADS);
    step->grid[0] = (uint32_t)min64(ceil_div(chunks, step->threads), device->sm_budget);
    step_add_template(step, "moe/combine.cuh");
    step_add_constant(step, "OUTPUT_TYPE", moe->output_type);
    moe_add_buffer(step, &moe->shape, offsetof(CombineParams, call));
    step_set_params(step, &params, sizeof params);
    step_bind_address(step, offsetof(CombineParams, y), MOE_Y, 0);
    step_bind_address(step, offsetof(CombineParams, faults), SLOT_FAULT_BOARD, 0);
}

static void add_clear(op_plan *plan, const moe_problem *moe, const device_info *device) {
    const MoeLayout layout = moe_lay_out(&moe->shape);
    const ClearParams params = {.bytes = layout.end - layout.sent};
    plan_step *step = plan_add_step(plan, "dg_moe_clear");
    step->threads = CLEAR_THREADS;
    step->grid[0] = (uint32_t)device->sm_budget;
    step_add_template(step, "moe/clear.cuh");
    step_set_params(step, &params, sizeof params);
    step_bind_address(step, offsetof(ClearParams, start), MOE_BUFFER, (uint64_t)layout.sent);
}

void moe_plan(const op_problem *problem, const device_info *device, const op_config *untyped, op_plan *plan) {
    const moe_problem *moe = as_moe(problem);
    const gemm_config *config = (const gemm_config *)untyped;
    if (moe_is_empty(moe))
        return;
    add_route(plan, moe, device, config);
    add_experts(plan, moe, config);
    add_combine(plan, moe, device);
    if (device->clears_moe_buffers)
        add_clear(plan, moe, device);
}
