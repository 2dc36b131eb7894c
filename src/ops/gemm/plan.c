/* From a GEMM's config to its launches. */
#include "base/arith.h"
#include "dgjit/gemm.h"
#include "ops/gemm/copy_rows.h"
#include "ops/gemm/group_steps.h"
#include "ops/gemm/merge_scales.h"
#include "ops/gemm/pipeline_step.h"
#include "ops/gemm/planner.h"
#include "ops/gemm/row_groups.h"
#include "ops/gemm/sizes.h"
#include "ops/tensor.h"

enum {
    UNPACED_BLOCKS = 4, /* A tile of so few K blocks takes less time than its boxes would, one after another. */
    SPAN_BLOCKS = 4,    /* Those of all the tiles of a span. */
    LEAST_SPANS = 5,    /* For each block. */
    SPANNED_ROWS = 32   /* Taller tiles gain nothing by spans. */
};
enum { LEAST_EARLY_ROWS = 128, LEAST_EARLY_BLOCKS = 5, BLOCKS_AFTER_CLAIM = 6 };
enum { FEW_ROWS = 128 /* Up to here a GEMM mostly waits for its weights. */ };
enum { GUESSED_BYTES = 5 << 20, L2_LINE_BYTES = 128, SUM_THREADS = 256, SUM_LANES_PER_QUAD = 4 };

/* One launch of the GEMM kernel. */
typedef struct {
    gemm_source source;
    const gemm_config *config;
    gemm_kernel kernel;
    const gemm_links *links;
    tensor_place runs, slices, group_maps; /* For the groups that have them. */
} main_launch;

static gemm_policies policies_for(const gemm_problem *gemm, const gemm_tile *tile, const gemm_links *links) {
    gemm_policies policies = {.name = "gemm",
                              .schedule = {"UniformSchedule", "gemm/schedule_uniform.cuh"},
                              .a_loader = {"TmaALoader", "gemm/load_tma.cuh"},
                              .epilogue = {"StoreTile", "gemm/store_tile.cuh"},
                              .linears = 1};
    if (gemm_groups_rows(gemm)) {
        policies.name = "grouped";
        policies.schedule.type = "RowGroupsSchedule", policies.schedule.path = "gemm/schedule_row_groups.cuh";
        policies.has_padding = true;
        /* Shorter tiles have a ring that outlasts the search. */
        policies.finds_early = tile->m >= LEAST_EARLY_ROWS && gemm_k_blocks(gemm) >= LEAST_EARLY_BLOCKS;
    } else if (gemm->kind == GEMM_ALONG_K) {
        policies.name = "k_grouped";
        policies.schedule.type = "KGroupsSchedule", policies.schedule.path = "gemm/schedule_k_groups.cuh";
    }
    if (gemm->a_loading == A_GATHERED) {
        policies.name = "gathering";
        policies.a_loader.type = "GatherALoader", policies.a_loader.path = "gemm/load_gathered.cuh";
    } else if (gemm->a_loading == A_CONVERTED) {
        policies.name = "converting";
        policies.a_loader.type = links->a_loader, policies.a_loader.path = links->a_loader_path;
    }
    return policies;
}

static bool has_slices(const gemm_problem *gemm) {
    return gemm->kind == GEMM_ALONG_K && gemm->k > 0;
}

/* Where most groups will have rows, and just one tile of them, a block can guess its first weights. Together the
 * blocks ask for what memory brings while one kernel gives way to the next. */
static int guessed_blocks(const gemm_problem *gemm, const gemm_config *config) {
    if (gemm->group_rows < 2 || gemm->group_rows > config->tile.m || config->cluster_m > 1)
        return 0;
    return (int)min64(GUESSED_BYTES / ((int64_t)config->blocks * config->tile.n * gemm_row_bytes(gemm, GEMM_B)), 4);
}

static void append_operand(plan_step *step, const main_launch *launch, int slot) {
    TmaParams params = gemm_tma_params(&launch->source.gemm, slot, launch->config, &launch->kernel);
    if (slot == GEMM_B && gemm_groups_rows(&launch->source.gemm))
        params.prefetch_blocks = guessed_blocks(&launch->source.gemm, launch->config);
    if (slot == GEMM_B && gemm_format_of(&launch->source.gemm)->in_panels) {
        gemm_append_panels(step, &launch->source, &params);
        return;
    }
    const size_t at = STEP_APPEND_PARAMS(step, params);
    gemm_bind_tma(step, at, &params, &launch->source, slot);
    if (has_slices(&launch->source.gemm))
        step_bind_address(step, at + offsetof(TmaParams, group_maps), launch->group_maps.slot,
                          launch->group_maps.offset + (slot == GEMM_B) * sizeof(TensorMap));
}

static void append_gathered_a(plan_step *step, const main_launch *launch) {
    const gemm_problem *gemm = &launch->source.gemm;
    const int bytes = dtype_bytes(gemm->a_format.type);
    const GatherParams params = {.row_stride = (unsigned)(gemm->a.outer * bytes),
                                 .row_bytes = (unsigned)(gemm->k * bytes),
                                 .lead_bytes = (int)(gemm->k_lead * bytes),
                                 .table_offset = gemm_lay_out_shared(&launch->kernel, launch->config).row_table_offset};
    const size_t at = STEP_APPEND_PARAMS(step, params);
    bind_place(step, at + offsetof(GatherParams, data), launch->source.places[GEMM_A]);
    step_bind_address(step, at + offsetof(GatherParams, rows), SLOT_WORKSPACE, launch->links->a_rows);
}

/* The matrices that the tiles cover. */
static int64_t tiled_batches(const gemm_problem *gemm, const gemm_config *config) {
    return gemm->kind == GEMM_BATCH_REDUCE ? config->partials : gemm->batches;
}

/* For store_box_top. The map then starts before D, where nothing is written. */
static void list_rows_twice(tensor_map_layout *map, tensor_place *start) {
    map->rank = 4;
    map->extent[3] = map->extent[2], map->stride_bytes[3] = map->stride_bytes[2], map->box[3] = 1;
    map->extent[2] = map->extent[1] + 1, map->stride_bytes[2] = map->stride_bytes[1];
    map->extent[1] = map->box[1];
    start->offset -= map->box[1] * map->stride_bytes[1];
}

static void append_epilogue(plan_step *step, const main_launch *launch) {
    const gemm_problem *gemm = &launch->source.gemm;
    const gemm_config *config = launch->config;
    const gemm_kernel *kernel = &launch->kernel;
    const gemm_shared_layout shared = gemm_lay_out_shared(kernel, config);
    const bool gaps_between_strips =
        gemm->head_mid == 0 || (gemm->head_left | gemm->head_right) % kernel->strip_columns == 0;
    const bool unaligned = gemm_has_unaligned_output(gemm);
    const int64_t sweep = launch->links->sweep_columns;
    const StoreParams params = {.out = gemm_output_params(gemm),
                                .progress_columns = sweep > 0 ? gemm_divisor(sweep) : (Divisor){0},
                                .head_left = (int)gemm->head_left,
                                .head_mid = (int)gemm->head_mid,
                                .head_width = (int)(gemm->head_left + gemm->head_right),
                                .staging_offset = shared.scratch_offset,
                                .terms_offset = shared.terms_offset,
                                .staged_subtiles = config->split > 1 ? 0 : shared.staged_subtiles,
                                .store_by_tma = kernel->subtiles > 0 && gaps_between_strips && !unaligned,
                                .paces_stores =
                                    gemm_k_blocks(gemm) > UNPACED_BLOCKS && !gemm_lends_stage(kernel, config),
                                .d_streams = config->d_streams};
    const size_t at = STEP_APPEND_PARAMS(step, params);
    step_add_constant(step, "UNALIGNED_OUTPUT", unaligned);
    gemm_bind_output(step, at + offsetof(StoreParams, out), &launch->source);
    if (launch->links->reports_progress)
        step_bind_address(step, at + offsetof(StoreParams, progress), SLOT_WORKSPACE, launch->links->counters);
    if (!params.store_by_tma)
        return;
    const int64_t extent[] = {gemm_output_columns(gemm), gemm->m,
                              gemm->kind == GEMM_CONTIGUOUS ? 1 : tiled_batches(gemm, config)};
    tensor_map_layout d =
        gemm_map_layout(gemm->out, extent, gemm->d, kernel->strip_columns,
                        config->tile.swapped ? kernel->subtile_bytes / (64 * dtype_bytes(gemm->out)) : 64);
    tensor_place to = launch->source.places[GEMM_D];
    if (gemm_groups_rows(gemm) || kernel->width_step < kernel->mma_width)
        list_rows_twice(&d, &to);
    step_bind_map(step, at + offsetof(StoreParams, d_map), to.slot, to.offset, &d);
}

/* It has one in `share` of the tiles along N. */
static TileGrid tile_grid(const gemm_problem *gemm, const gemm_config *config, int64_t share) {
    const int64_t m_tiles = gemm_m_tiles(gemm, config), n_tiles = gemm_n_tiles(gemm, config) / share;
    const int64_t raster_height = min64(config->raster_height, m_tiles);
    return (TileGrid){.m = (int)gemm->m,
                      .n = (int)gemm->n,
                      .batches = (int)tiled_batches(gemm, config),
                      .m_tiles = (int)m_tiles,
                      .n_tiles = (int)n_tiles,
                      .raster_height = gemm_divisor(raster_height),
                      .raster_tiles = gemm_divisor(raster_height * n_tiles),
                      .batch_tiles = gemm_divisor(m_tiles * n_tiles)};
}

static UniformParams uniform_params(const gemm_problem *gemm, const gemm_config *config) {
    const bool reduces = gemm->kind == GEMM_BATCH_REDUCE;
    const bool deals = gemm_deals_batches(gemm, config);
    const int64_t all_blocks = deals ? gemm->batches : reduces ? gemm_reduced_blocks(gemm) : gemm_k_blocks(gemm);
    const int64_t parts = (int64_t)config->partials * config->split;
    return (UniformParams){.grid = tile_grid(gemm, config, 1),
                           .k_blocks = (int)gemm_k_blocks(gemm),
                           .part_blocks = (int)(all_blocks / parts),
                           .longer_parts = (int)(all_blocks % parts),
                           .reduces = reduces && all_blocks > 0,
                           .deals_batches = deals,
                           .tile_rows = config->tile.m};
}

/* For narrow tiles of few stages. Spans are claimed, so a few for each block still end together. */
static int span_of(const gemm_problem *gemm, const gemm_config *config) {
    const int64_t n_tiles = gemm_n_tiles(gemm, config), tiles = min64(gemm->batches, gemm->m) * n_tiles;
    int64_t span = min64(SPAN_BLOCKS / max64(gemm_k_blocks(gemm), 1), tiles / ((int64_t)LEAST_SPANS * config->blocks));
    while (span > 1 && n_tiles % span != 0)
        span--;
    return gemm->claims_tiles && config->tile.m <= SPANNED_ROWS && config->cluster_m == 1 ? (int)max64(span, 1) : 1;
}

static RowGroupsParams row_groups_params(const main_launch *launch) {
    const gemm_problem *gemm = &launch->source.gemm;
    const gemm_config *config = launch->config;
    const int64_t sweep = launch->links->sweep_columns > 0 ? launch->links->sweep_columns : gemm->n;
    const int span = span_of(gemm, config);
    const int alignment = gemm_row_alignment(gemm);
    return (RowGroupsParams){.grid = tile_grid(gemm, config, span * ceil_div(gemm->n, sweep)),
                             .sweep_columns = (int)sweep,
                             .span = span,
                             .claims.mailbox_offset = gemm_lay_out_shared(&launch->kernel, config).mailbox_offset,
                             .claims_ahead = span * gemm_k_blocks(gemm) <= config->stages,
                             .k_blocks = (int)gemm_k_blocks(gemm),
                             .row_layout = gemm_row_layout(gemm),
                             .alignment = alignment,
                             .zero_padding = alignment == 1 || gemm->keep_padding ? ZERO_NO_PADDING
                                             : gemm->zero_all_padding             ? ZERO_ALL_PADDING
                                                                                  : ZERO_UP_TO_ALIGNMENT};
}

static void append_schedule(plan_step *step, const main_launch *launch) {
    const gemm_problem *gemm = &launch->source.gemm;
    if (gemm_groups_rows(gemm)) {
        const RowGroupsParams params = row_groups_params(launch);
        const size_t at = STEP_APPEND_PARAMS(step, params);
        bind_place(step, at + offsetof(RowGroupsParams, layout), launch->source.places[GEMM_LAYOUT]);
        step_add_constant(step, "CLAIMS_TILES", gemm->claims_tiles);
        if (gemm->claims_tiles)
            step_bind_address(step, at + offsetof(RowGroupsParams, claims.counter), SLOT_WORKSPACE,
                              launch->links->claims);
        if (params.row_layout == ROWS_BY_RUNS)
            bind_place(step, at + offsetof(RowGroupsParams, runs), launch->runs);
    } else if (gemm->kind == GEMM_ALONG_K) {
        const KGroupsParams params = {.grid = tile_grid(gemm, launch->config, 1)};
        const size_t at = STEP_APPEND_PARAMS(step, params);
        if (has_slices(gemm))
            bind_place(step, at + offsetof(KGroupsParams, slices), launch->slices);
    } else {
        const UniformParams params = uniform_params(gemm, launch->config);
        STEP_APPEND_PARAMS(step, params);
    }
}

/* The ring has most to spare as one tile gives way to the next. But a claim waits until the tile nears its end, or
 * blocks would finish further apart. */
static int head_blocks(const gemm_problem *gemm, const gemm_config *config) {
    return gemm->claims_tiles ? (int)max64(gemm_k_blocks(gemm) - BLOCKS_AFTER_CLAIM, config->stages) : 1;
}

static void add_main_step(op_plan *plan, const main_launch *launch) {
    const gemm_problem *gemm = &launch->source.gemm;
    const gemm_policies policies = policies_for(gemm, &launch->config->tile, launch->links);
    PipelineParams pipeline = gemm_pipeline_params(launch->config, &launch->kernel);
    pipeline.next_starts_late = !launch->links->next_starts_early && gemm_next_starts_late(gemm, launch->config);
    pipeline.next_starts_at_once = launch->links->next_starts_at_once;
    pipeline.head_blocks = head_blocks(gemm, launch->config);
    pipeline.b_is_settled = launch->links->b_is_settled;
    pipeline.b_is_constant = launch->links->b_is_constant;
    pipeline.b_delay = launch->links->b_delay;
    plan_step *step = gemm_begin_step(plan, &policies, gemm, launch->config, &launch->kernel);
    append_operand(step, launch, GEMM_B);
    if (gemm->a_loading == A_GATHERED)
        append_gathered_a(step, launch);
    else if (launch->links->append_a)
        launch->links->append_a(step, launch->links->user);
    else
        append_operand(step, launch, GEMM_A);
    append_epilogue(step, launch);
    STEP_APPEND_PARAMS(step, pipeline);
    append_schedule(step, launch);
    gemm_math_of(gemm)->append_params(step, &launch->source, 0);
    step_end_params(step, _Alignof(TensorMap));
}

/* Dropping the partial sums takes a moment, and pays if the next call's operands would push them out to memory. */
static bool discards_partials(const gemm_problem *gemm, const device_info *device, const gemm_config *config) {
    const double operand_bytes =
        (double)(gemm->m + gemm->n) * (double)gemm_reduced_blocks(gemm) * gemm_row_bytes(gemm, GEMM_A);
    const bool whole_lines = gemm->m * gemm->n % (L2_LINE_BYTES / (int64_t)sizeof(float)) == 0;
    return whole_lines && (!config->b_streams || operand_bytes > device->l2_bytes);
}

static void add_sum_step(op_plan *plan, const gemm_problem *gemm, const device_info *device, const gemm_config *config,
                         tensor_place partials) {
    const gemm_source source = gemm_source_of(gemm);
    const SumParams params = {.out = gemm_output_params(gemm),
                              .m = (int)gemm->m,
                              .n = (int)gemm->n,
                              .count = config->partials,
                              .discards = discards_partials(gemm, device, config)};
    plan_step *step = plan_add_step(plan, "dg_sum_partials");
    step->threads = SUM_THREADS;
    step->grid[0] = (uint32_t)ceil_div(gemm->m * gemm->n / 4 * SUM_LANES_PER_QUAD, SUM_THREADS);
    step_add_template(step, "gemm/sum_partials.cuh");
    gemm_add_output_constants(step, gemm);
    step_add_constant(step, "THREADS", SUM_THREADS);
    step_add_constant(step, "LANES_PER_QUAD", SUM_LANES_PER_QUAD);
    step_set_params(step, &params, sizeof params);
    bind_place(step, offsetof(SumParams, partials), partials);
    gemm_bind_output(step, offsetof(SumParams, out), &source);
}

/* The kernels that turn a layout into what the schedule reads. */
static void add_group_steps(op_plan *plan, const device_info *device, main_launch *launch) {
    const gemm_problem *gemm = &launch->source.gemm;
    if (gemm->kind == GEMM_CONTIGUOUS && gemm->layout == DG_GROUP_BY_IDS) {
        const runs_place at = gemm_add_find_runs_step(plan, gemm);
        launch->source.places[GEMM_LAYOUT] = (tensor_place){SLOT_WORKSPACE, at.count};
        launch->runs = (tensor_place){SLOT_WORKSPACE, at.runs};
    } else if (has_slices(gemm)) {
        const TmaParams a = gemm_tma_params(gemm, GEMM_A, launch->config, &launch->kernel);
        const TmaParams b = gemm_tma_params(gemm, GEMM_B, launch->config, &launch->kernel);
        const slices_place at = gemm_add_group_maps_step(plan, gemm, (int)a.box_rows.value, (int)b.box_rows.value);
        if (gemm->a_format.type == DG_E4M3)
            gemm_add_unaligned_slices_step(plan, gemm, device, at);
        launch->slices = (tensor_place){SLOT_WORKSPACE, at.slices};
        launch->group_maps = (tensor_place){SLOT_WORKSPACE, at.maps};
    }
}

void gemm_plan_linked(const gemm_problem *gemm, const device_info *device, const gemm_config *config,
                      const gemm_links *links, op_plan *plan) {
    if (gemm_is_empty(gemm))
        return;
    const gemm_problem main = gemm_main_problem(gemm, config->partials);
    main_launch launch = {gemm_source_of(&main), config, gemm_kernel_for(&main, &config->tile), links};
    tensor_place *output = &launch.source.places[GEMM_D];
    if (config->partials > 1)
        *output = (tensor_place){
            SLOT_WORKSPACE,
            plan_reserve_workspace(plan, (uint64_t)(config->partials * gemm->m * gemm->n) * sizeof(float))};
    add_group_steps(plan, device, &launch);
    if (gemm_format_of(gemm)->math == MATH_MXFP4 && gemm->a_format.scale_block == SCALE_1X32)
        gemm_add_merge_scales_step(plan, &launch.source);
    else if (gemm_copies_a(gemm))
        gemm_add_copy_rows_step(plan, device, &launch.source);
    add_main_step(plan, &launch);
    if (config->partials > 1)
        add_sum_step(plan, gemm, device, config, *output);
}

/* Memory is idle between two short kernels unless the second's rings have room. So the rings of a grid may take half
 * of all the GPU's shared memory, which leaves the other half to the kernels before and after. */
static void lengthen_ring(const gemm_problem *gemm, const device_info *device, gemm_config *config) {
    const gemm_kernel kernel = gemm_kernel_for(gemm, &config->tile);
    const int64_t share = (int64_t)device->shared_bytes_per_sm / 2 * device->sm_count / config->blocks;
    const int64_t wanted = min64(share / kernel.operand_bytes, ceil_div(gemm_k_blocks(gemm), config->split));
    if (wanted <= config->stages || device->sm_budget < device->sm_count)
        return;
    const int resident = (int)ceil_div(config->blocks, gemm_usable_sms(device, gemm_cluster_size(config)));
    config->stages = (int32_t)max64(gemm_fit_stages(&kernel, config, device, resident, wanted), config->stages);
}

void gemm_load_ahead(const gemm_problem *gemm, const device_info *device, gemm_config *config, gemm_links *links) {
    links->b_is_constant = true;
    if (gemm->m > FEW_ROWS || gemm_is_empty(gemm))
        return;
    lengthen_ring(gemm, device, config);
    links->next_starts_early = true;
    /* A ring that holds the whole tile has nothing left to load. */
    links->next_starts_at_once = !gemm_next_starts_late(gemm, config);
}

void gemm_plan(const op_problem *problem, const device_info *device, const op_config *untyped, op_plan *plan) {
    const gemm_problem *gemm = as_gemm(problem);
    gemm_config config = *(const gemm_config *)untyped;
    /* Between GEMMs of constant weights, the next one's loads gain more than they take from this one's. */
    gemm_links links = {.next_starts_early = gemm->b_is_constant};
    if (gemm->b_is_constant)
        gemm_load_ahead(gemm, device, &config, &links);
    gemm_plan_linked(gemm, device, &config, &links, plan);
}
