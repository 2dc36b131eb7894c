#include "ops/gemm/pipeline_step.h"

#include "base/arith.h"
#include "ops/gemm/activations.h"
#include "ops/tensor.h"
#include "weights/panels.h"

enum { MN_MAJOR_BOX_ROWS = 64, RAGGED_BOX_ROWS = 64, LONG_READ_BYTES = 48 << 20 };

static void add_mmas(plan_step *step, const gemm_problem *gemm, const gemm_tile *tile, const gemm_kernel *kernel) {
    const bool a_transposed = gemm->a_major == MAJOR_MN, b_transposed = gemm->b_major == MAJOR_MN;
    kernel_mma mma = {.dtype = (int16_t)gemm->a_format.type,
                      .a_in_registers = gemm_math_of(gemm)->b_in_registers,
                      .a_is_e5m2 = gemm_format_of(gemm)->math == MATH_MXFP4,
                      .a_transposed = tile->swapped ? b_transposed : a_transposed,
                      .b_transposed = tile->swapped ? a_transposed : b_transposed};
    for (int width = kernel->least_width; mma.width < kernel->mma_width;
         width = (int)round_up(width + 1, kernel->width_step)) {
        mma.width = (int16_t)(width < kernel->mma_width ? width : kernel->mma_width);
        step_add_mma(step, mma);
    }
}

void gemm_add_output_constants(plan_step *step, const gemm_problem *gemm) {
    step_add_constant(step, "OUTPUT_TYPE", gemm->out);
    step_add_constant(step, "AFFINE", gemm_is_affine(gemm));
    step_add_constant(step, "HAS_C", gemm->has_c);
    step_add_policy(step, "ACTIVATION", gemm_activation_name(gemm->activation), NULL);
}

/* kernel_templates/gemm/constants.cuh explains them. */
static void add_constants(plan_step *step, const gemm_policies *policies, const gemm_problem *gemm,
                          const gemm_tile *tile, const gemm_kernel *kernel) {
    const operand_format *a = &gemm->a_format, *b = &gemm->b_format;
    const kernel_constant constants[] = {{"A_TYPE", a->type},
                                         {"B_TYPE", b->type},
                                         {"A_MN_MAJOR", gemm->a_major == MAJOR_MN},
                                         {"B_MN_MAJOR", gemm->b_major == MAJOR_MN},
                                         {"A_SCALE_K", gemm_scale_k(gemm, GEMM_A)},
                                         {"B_SCALE_K", gemm_scale_k(gemm, GEMM_B)},
                                         {"A_IS_GATHERED", gemm->a_loading == A_GATHERED},
                                         {"A_BRINGS_SCALES", gemm->a_loading == A_CONVERTED},
                                         {"B_SCALE_ROWS", scaled_in_loop(b) ? block_rows(b->scale_block) : 1},
                                         {"B_IN_PANELS", gemm_format_of(gemm)->in_panels},
                                         {"B_SCALES_IN_WORDS", kernel->b_scales_in_words},
                                         {"LINEARS", policies->linears},
                                         {"B_HAS_GAP", kernel->b_has_gap},
                                         {"B_UP_ROW", kernel->b_up_row},
                                         {"B_TILE_GRAIN", kernel->b_tile_grain},
                                         {"HAS_GROUP_MAPS", gemm->kind == GEMM_ALONG_K},
                                         {"FINDS_EARLY", policies->finds_early},
                                         {"TILE_M", kernel->rows},
                                         {"TILE_N", tile->n},
                                         {"WARPGROUPS", tile->warpgroups},
                                         {"SWAPPED", tile->swapped},
                                         {"MMA_WIDTH", kernel->mma_width},
                                         {"WIDTH_STEP", kernel->width_step},
                                         {"LEAST_WIDTH", kernel->least_width},
                                         {"MATH_LOOP", tile->loop},
                                         {"HAS_HALVES", kernel->has_halves},
                                         {"CAN_SPLIT", kernel->can_split},
                                         {"SPLIT_RUN", kernel->split_run},
                                         {"STAGE_K", gemm_math_of(gemm)->stage_k},
                                         {"A_ROW_BYTES", gemm_row_bytes(gemm, GEMM_A)},
                                         {"B_ROW_BYTES", gemm_row_bytes(gemm, GEMM_B)},
                                         {"SCALE_BYTES", kernel->scale_bytes},
                                         {"HAS_PADDING", policies->has_padding},
                                         {"HEAD_GAPS", gemm->head_mid != 0},
                                         {"SUBTILE_BYTES", kernel->subtile_bytes},
                                         {"MAY_LEND", kernel->may_lend},
                                         {"STRIP_COLUMNS", kernel->strip_columns},
                                         {"BLOCKS_PER_SM", kernel->blocks_per_sm},
                                         {"CONSUMER_REGISTERS", kernel->consumer_registers},
                                         {"PRODUCER_REGISTERS", kernel->producer_registers}};
    for (int i = 0; i < COUNT_OF(constants); i++)
        step_add_constant(step, constants[i].name, constants[i].value);
    gemm_add_output_constants(step, gemm);
}

plan_step *gemm_begin_step(op_plan *plan, const gemm_policies *policies, const gemm_problem *gemm,
                           const gemm_config *config, const gemm_kernel *kernel) {
    const gemm_tile *tile = &config->tile;
    const gemm_math *math = gemm_math_of(gemm);
    plan_step *step = plan_add_step(plan, "dg_%s_%s_%dx%d%s", gemm_format_of(gemm)->name, policies->name, kernel->rows,
                                    tile->n, tile->swapped ? "_swapped" : "");
    step->threads = (uint32_t)kernel->threads;
    step->grid[0] = (uint32_t)config->blocks;
    step->cluster = (uint32_t)gemm_cluster_size(config);
    step->shared_bytes = (uint32_t)gemm_lay_out_shared(kernel, config).total_bytes;
    step_add_template(step, "gemm/pipeline.cuh");
    step_add_policy(step, "SCHEDULE", policies->schedule.type, policies->schedule.path);
    step_add_policy(step, "A_LOADER", policies->a_loader.type, policies->a_loader.path);
    if (gemm_format_of(gemm)->in_panels)
        step_add_policy(step, "B_LOADER", "PanelLoad", "gemm/load_panels.cuh");
    else
        step_add_policy(step, "B_LOADER", "TmaBLoader", "gemm/load_tma.cuh");
    step_add_policy(step, "MATH", math->policy, math->path);
    step_add_policy(step, "EPILOGUE", policies->epilogue.type, policies->epilogue.path);
    add_mmas(step, gemm, tile, kernel);
    add_constants(step, policies, gemm, tile, kernel);
    if (math->add_to_source)
        math->add_to_source(step, gemm);
    return step;
}

tensor_map_layout gemm_map_layout(int64_t dtype, const int64_t extent[3], matrix_strides strides, int box_inner,
                                  int box_outer) {
    const int bytes = dtype_bytes(dtype);
    return (tensor_map_layout){.dtype = (int32_t)dtype,
                               .rank = 3,
                               .swizzle_bytes = box_inner * bytes,
                               .l2_promotion_bytes = 256,
                               .extent = {(uint64_t)extent[0], (uint64_t)extent[1], (uint64_t)extent[2]},
                               .stride_bytes = {0, (uint64_t)(strides.outer * bytes),
                                                (uint64_t)((extent[2] > 1 ? strides.batch : 16) * bytes)},
                               .box = {(uint32_t)box_inner, (uint32_t)box_outer, 1}};
}

tensor_map_layout gemm_operand_layout(const gemm_problem *gemm, int slot, int box_rows) {
    const bool is_a = slot == GEMM_A;
    const int64_t rows = is_a ? gemm->m : gemm->n,
                  batches = is_a || gemm->kind == GEMM_ALONG_K ? gemm_a_batches(gemm) : gemm->batches;
    const int64_t type = gemm_operand(gemm, slot)->type,
                  k = values_per_element(type) > 1 ? round_up(gemm->k, 32) / 2 : gemm->k;
    const int box_k = (int)min64(gemm_row_bytes(gemm, slot), GEMM_STRIP_BYTES) / dtype_bytes(type);
    const matrix_strides strides = is_a ? gemm->a : gemm->b;
    if ((is_a ? gemm->a_major : gemm->b_major) == MAJOR_MN)
        return gemm_map_layout(type, (int64_t[]){rows, k, batches}, strides, box_rows, box_k);
    return gemm_map_layout(values_per_element(type) > 1 ? DG_UINT8 : type, (int64_t[]){k, rows, batches}, strides,
                           box_k, box_rows);
}

/* Each block that shares the operand loads its part. Smaller boxes spare a short tile the rows that it lacks. */
static int a_box_rows(const gemm_problem *gemm, const gemm_config *config) {
    const int part = config->tile.m / config->cluster_n;
    if (gemm->a_major == MAJOR_MN)
        return MN_MAJOR_BOX_ROWS;
    if (gemm->m < part)
        return (int)gemm->m;
    if (gemm_expects_few_rows(gemm, &config->tile))
        return GEMM_FEW_ROWS;
    if (gemm_groups_rows(gemm) && part % 32 == 0)
        return part > RAGGED_BOX_ROWS && !config->tile.swapped ? RAGGED_BOX_ROWS : 32;
    /* Two blocks wait for a multicast B, which would queue behind one long box of A. */
    return gemm->kind == GEMM_DENSE && config->cluster_m > 1 && part % 64 == 0 ? part / 2 : part;
}

/* No box reaches across a gap, or into the half that another block may take. */
static int b_box_rows(const gemm_problem *gemm, const gemm_config *config, const gemm_kernel *kernel) {
    const int64_t parts = max64(config->cluster_m, kernel->b_has_gap || kernel->has_halves ? 2 : 1);
    return gemm->b_major == MAJOR_MN ? MN_MAJOR_BOX_ROWS : (int)min64(config->tile.n / parts, gemm->n);
}

/* Where the operand's last box starts, if the operand ends inside it. Otherwise 0, as where boxes can start anywhere.
 */
static int tail_row(const gemm_problem *gemm, int slot, int box_rows) {
    const bool is_a = slot == GEMM_A, own_maps = gemm->kind == GEMM_ALONG_K;
    const int64_t rows = is_a ? gemm->m : gemm->n;
    if (own_maps || (is_a ? gemm->a_major : gemm->b_major) == MAJOR_MN || (is_a && gemm_groups_rows(gemm)))
        return 0;
    return rows % box_rows ? (int)(rows / box_rows * box_rows) : 0;
}

Divisor gemm_divisor(int64_t value) {
    unsigned shift = 31;
    while (INT64_C(1) << (shift - 31) < value)
        shift++;
    return (Divisor){(unsigned)value, (unsigned)ceil_div(INT64_C(1) << shift, value), shift};
}

TmaParams gemm_tma_params(const gemm_problem *gemm, int slot, const gemm_config *config, const gemm_kernel *kernel) {
    const bool is_a = slot == GEMM_A, reduces = gemm->kind == GEMM_BATCH_REDUCE;
    const int box_rows = is_a ? a_box_rows(gemm, config) : b_box_rows(gemm, config, kernel);
    const int k_blocks = reduces && gemm->batches == 0 ? 0 : (int)gemm_k_blocks(gemm);
    const int along_n = (1 << config->cluster_n) - 1, whole_group = (1 << config->cluster_m * config->cluster_n) - 1;
    /* A comes from memory only in a batch-reduced product. */
    return (TmaParams){.box_rows = gemm_divisor(box_rows),
                       .tail_row = k_blocks > 0 ? tail_row(gemm, slot, box_rows) : 0,
                       .k_blocks = k_blocks,
                       .sharers = is_a ? along_n : whole_group / along_n,
                       .streams = (!is_a || reduces) && config->b_streams,
                       .prefetch_blocks = !is_a || reduces ? config->prefetch_blocks : 0,
                       .skipped_batches = gemm_deals_batches(gemm, config) ? config->partials * config->split - 1 : 0,
                       .k_lead = (int)gemm->k_lead};
}

/* Bytes that leave L2 first may be gone before the later stage that a wider fetch brings along is loaded. A wider one
 * also delays a block's first stages, which only a long read makes up for. */
static bool fetches_narrowly(const gemm_problem *gemm, const TmaParams *params) {
    if (gemm_groups_rows(gemm))
        return params->streams && gemm_row_bytes(gemm, GEMM_B) < GEMM_STRIP_BYTES;
    const double bytes = (double)gemm->n * (double)gemm_reduced_blocks(gemm) * gemm_row_bytes(gemm, GEMM_B);
    return params->streams && (gemm->kind == GEMM_BATCH_REDUCE || gemm_has_short_rows(gemm) || bytes < LONG_READ_BYTES);
}

tensor_map_layout gemm_tma_layout(const gemm_problem *gemm, const TmaParams *params, int slot) {
    tensor_map_layout layout = gemm_operand_layout(gemm, slot, (int)params->box_rows.value);
    if (fetches_narrowly(gemm, params))
        layout.l2_promotion_bytes = 128;
    return layout;
}

void gemm_bind_tma(plan_step *step, size_t at, const TmaParams *params, const gemm_source *source, int slot) {
    const gemm_problem *gemm = &source->gemm;
    const tensor_place from = source->places[slot];
    if (params->k_blocks == 0)
        return;
    tensor_map_layout layout = gemm_tma_layout(gemm, params, slot);
    step_bind_map(step, at + offsetof(TmaParams, map), from.slot, from.offset, &layout);
    if (params->tail_row > 0) {
        layout = gemm_operand_layout(gemm, slot, (int)(slot == GEMM_A ? gemm->m : gemm->n) - params->tail_row);
        step_bind_map(step, at + offsetof(TmaParams, tail_map), from.slot, from.offset, &layout);
    }
}

void gemm_append_panels(plan_step *step, const gemm_source *source, const TmaParams *hints) {
    const gemm_problem *gemm = &source->gemm;
    const PanelParams params = {.panel_bytes = gemm_k_blocks(gemm) * PANEL_ROWS * gemm_row_bytes(gemm, GEMM_B),
                                .batch_bytes = gemm->b.batch,
                                .sharers = hints->sharers,
                                .streams = hints->streams,
                                .prefetch_blocks = hints->prefetch_blocks};
    bind_place(step, STEP_APPEND_PARAMS(step, params) + offsetof(PanelParams, data), source->places[GEMM_B]);
}

PipelineParams gemm_pipeline_params(const gemm_config *config, const gemm_kernel *kernel) {
    const gemm_shared_layout shared = gemm_lay_out_shared(kernel, config);
    return (PipelineParams){config->cluster_n,
                            config->cluster_m,
                            config->split,
                            config->stages,
                            shared.ring_offset,
                            shared.scratch_offset,
                            .lends_stage = gemm_lends_stage(kernel, config)};
}

OutputParams gemm_output_params(const gemm_problem *gemm) {
    const scale_strides channels = {.row = 1, .batch = gemm->b.batch / (int64_t)sizeof(float)};
    const scale_strides columns = gemm_format_of(gemm)->in_panels ? channels : gemm->b_scale;
    return (OutputParams){.c = {NULL, gemm->c.outer, gemm->c.batch},
                          .d = {NULL, gemm->d.outer, gemm->d.batch},
                          .row_scales = {NULL, gemm->a_scale.row, gemm->a_scale.batch},
                          .column_scales = {NULL, columns.row, columns.batch},
                          .bias = {NULL, gemm->bias.outer, gemm->bias.batch},
                          .bias_type = (int)gemm->bias_type,
                          .alpha = (float)gemm->alpha};
}

void gemm_bind_output(plan_step *step, size_t at, const gemm_source *source) {
    const gemm_problem *gemm = &source->gemm;
    bind_place(step, at + offsetof(OutputParams, c.data), source->places[GEMM_C]);
    bind_place(step, at + offsetof(OutputParams, d.data), source->places[GEMM_D]);
    if (scaled_in_epilogue(&gemm->a_format))
        bind_place(step, at + offsetof(OutputParams, row_scales.data), source->places[GEMM_A_SCALE]);
    if (scaled_in_epilogue(&gemm->b_format))
        bind_place(step, at + offsetof(OutputParams, column_scales.data), source->places[GEMM_B_SCALE]);
    if (gemm_format_of(gemm)->in_panels)
        bind_place(step, at + offsetof(OutputParams, column_scales.data), source->places[GEMM_B_CHANNEL_SCALE]);
    if (gemm->bias_type != DG_NONE)
        bind_place(step, at + offsetof(OutputParams, bias.data), source->places[GEMM_BIAS]);
}
