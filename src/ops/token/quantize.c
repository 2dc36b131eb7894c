/* The planner of quantize and swiglu_quantize. */
#include "ops/token/quantize.h"

#include "base/arith.h"
#include "base/error.h"
#include "ops/token/team.h"

#include <inttypes.h>
#include <math.h>

_Static_assert((int)TOKEN_ROWS_DENSE == DG_ROWS_DENSE && (int)TOKEN_ROWS_MASKED == DG_ROWS_MASKED &&
                   (int)TOKEN_ROWS_PREFIX_SUMS == DG_ROWS_PREFIX_SUMS,
               "the template numbers row layouts as the API does");

typedef quantize_problem problem;

static const field_choice output_types[] = {{"e4m3", DG_E4M3}, {"e2m1", DG_E2M1X2}, {0}};
// clang-format off
#define ROW_BLOCKS \
    {"1x128", DG_BLOCK_1X128}, {"1x64", DG_BLOCK_1X64}, {"1x32", DG_BLOCK_1X32}, {"token", DG_BLOCK_TOKEN}, \
    {"static", DG_BLOCK_STATIC}
// clang-format on
static const field_choice all_blocks[] = {ROW_BLOCKS, {"128x1", DG_BLOCK_128X1}, {"128x128", DG_BLOCK_128X128}, {0}};
const field_choice row_block_choices[] = {ROW_BLOCKS, {0}};
static const field_choice row_layouts[] = {
    {"dense", DG_ROWS_DENSE}, {"masked", DG_ROWS_MASKED}, {"prefix_sums", DG_ROWS_PREFIX_SUMS}, {0}};

// clang-format off
#define SHARED_FIELDS(blocks)                                                                                          \
    {FIELD_AT("type", input_type, "type of the input"), CHOICE_OF(float_type_choices, DG_BF16)},                       \
    {FIELD_AT("out", output_type, "type of the output"), CHOICE_OF(output_types, DG_E4M3)},                            \
    {FIELD_AT("ties_to_even", ties_to_even, "round E2M1's ties to even"), .kind = FIELD_FLAG, .max = 1},               \
    SCALING_FIELDS(, blocks)
// clang-format on

static const op_field quantize_fields[] = {
    TOKENS_FIELD("rows in a group"),
    {FIELD_AT("k", columns, "values in a row"), .required = true, .max = TENSOR_MAX_EXTENT},
    SHARED_FIELDS(all_blocks),
    {0}};

static const op_field swiglu_fields[] = {
    TOKENS_FIELD("rows in a group or, with prefix sums, in all"),
    {FIELD_AT("inter", columns, "values in an output row"), .required = true, .max = TENSOR_MAX_EXTENT / 2},
    SHARED_FIELDS(row_block_choices),
    {FIELD_AT("rows", rows, "which rows are in use"), CHOICE_OF(row_layouts, DG_ROWS_DENSE)},
    {FIELD_AT("alignment", alignment, "where groups start, with prefix sums"), .fallback = DEFAULT_ROW_ALIGNMENT,
     .min = 1, .max = TENSOR_MAX_EXTENT},
    {FIELD_AT("row_weights", weighted, "each row has a weight"), .kind = FIELD_FLAG, .max = 1},
    {FIELD_AT("limit", limit, "the clamp on gate and up"), .kind = FIELD_REAL, .real_fallback = INFINITY},
    {0}};

void quantize_pack_strides(problem *quantize) {
    const int64_t tokens = quantize->tokens, columns = quantize->columns;
    quantize->input_strides[1] = (quantize->swiglu ? 2 : 1) * columns * dtype_bytes(quantize->input_type);
    quantize->output_strides[1] = quantize->output_type == DG_E2M1X2 ? columns / 2 : columns;
    quantize->weight_strides[1] = quantize->layout_stride = 4;
    quantize->static_scale_stride = quantize->per_group ? 4 : 0;
    quantize->input_strides[0] = tokens * quantize->input_strides[1];
    quantize->output_strides[0] = tokens * quantize->output_strides[1];
    quantize->weight_strides[0] = tokens * quantize->weight_strides[1];
    quantize->scale_strides = row_major_scale_strides(
        quantize->scale_type, ceil_div(tokens, block_height(quantize->block)), scales_in_a_row(quantize));
}

static void derive_quantize(op_problem *any) {
    quantize_pack_strides((problem *)any);
}

static void derive_swiglu(op_problem *any) {
    ((problem *)any)->swiglu = true;
    quantize_pack_strides((problem *)any);
}

static bool is_tiled(const problem *quantize) {
    return block_height(quantize->block) > 1;
}

enum { THREAD_VALUES = 16 };

/* The columns that are quantized together. Under a static scale, each thread works alone. */
static int64_t unit_width(const problem *quantize) {
    return quantize->block == DG_BLOCK_STATIC ? THREAD_VALUES : block_width(quantize);
}

/* The blocks of one row, or else the tiles, in a group. Kernels count them in 32 bits. */
static int64_t unit_count(const problem *quantize) {
    if (is_tiled(quantize))
        return ceil_div(quantize->tokens, TILE_SIDE) * ceil_div(quantize->columns, TILE_SIDE);
    return quantize->tokens * ceil_div(quantize->columns, unit_width(quantize));
}

static dg_status check_scaling(const problem *quantize) {
    if (!(quantize->scale_ub >= 0))
        return FAIL(DG_INVALID, "scale_ub = %g: must be positive, or 0 for none", quantize->scale_ub);
    if (quantize->scale_ub != 0 && quantize->block != DG_BLOCK_TOKEN)
        return FAIL(DG_UNSUPPORTED, "scale_ub = %g: needs a scale for each token", quantize->scale_ub);
    if (quantize->block != DG_BLOCK_STATIC && (quantize->per_group || quantize->row_scales))
        return FAIL(DG_INVALID, "%s = 1: needs a static scale", quantize->per_group ? "per_group" : "row_scales");
    if (quantize->block == DG_BLOCK_STATIC && quantize->scale_type != DG_FP32)
        return FAIL(DG_UNSUPPORTED, "scales.dtype = %s: must be FP32 with a static scale",
                    dtype_name(quantize->scale_type));
    if (quantize->block == DG_BLOCK_STATIC && quantize->power_of_two)
        return FAIL(DG_INVALID, "power_of_two is set: a static scale is used as it is given");
    if (has_one_scale_a_row(quantize->block) && quantize->columns == 0 && quantize->tokens * quantize->groups > 0)
        return FAIL(DG_INVALID, "a row of 0 values: must have at least 1 for a token's or a static scale");
    return DG_OK;
}

dg_status quantize_check(const problem *quantize, const device_info *device) {
    if ((is_tiled(quantize) || has_one_scale_a_row(quantize->block)) && quantize->output_type == DG_E2M1X2)
        return FAIL(DG_UNSUPPORTED, "output.dtype = E2M1x2: needs a block of 1x128, 1x64 or 1x32");
    if (is_tiled(quantize) && quantize->scale_type == DG_UE8M0X4)
        return FAIL(DG_UNSUPPORTED, "scales.dtype = UE8M0x4: needs a block of one row");
    TRY(check_scaling(quantize));
    if (quantize->output_type == DG_E2M1X2 && quantize->columns % 2 != 0)
        return FAIL(DG_INVALID, "a row of %" PRId64 " values: must be even for E2M1x2 output", quantize->columns);
    if (!(quantize->limit >= 0))
        return FAIL(DG_INVALID, "limit = %g: must be 0 or more", quantize->limit);
    if (unit_count(quantize) > INT32_MAX)
        return FAIL(DG_UNSUPPORTED, "%" PRId64 " rows of %" PRId64 " values: must hold under 2^31 blocks",
                    quantize->tokens, quantize->columns);
    return expect_capability(device);
}

static dg_status check(const op_problem *any, const device_info *device) {
    return quantize_check((const problem *)any, device);
}

static void candidates(const op_problem *any, const device_info *device, config_sink *sink) {
    (void)device;
    const problem *quantize = (const problem *)any;
    if (is_tiled(quantize))
        offer_launch(sink, TILE_THREADS, TILE_SIDE * TILE_SIDE / TILE_THREADS);
    else if (quantize->block == DG_BLOCK_TOKEN)
        offer_teams(sink, quantize->columns, (quantize->swiglu ? 2 : 1) * dtype_bytes(quantize->input_type), 1);
    else
        offer_launch(sink, 256, THREAD_VALUES);
}

static plan_step *add_tiles_step(const problem *quantize, const op_config *config, op_plan *plan) {
    return add_token_step(plan, "quantize_tiles", "token/quantize_tiles.cuh", config,
                          unit_count(quantize) * TILE_THREADS);
}

static plan_step *add_blocks_step(const problem *quantize, const op_config *config, op_plan *plan) {
    const int values = config->values[CONFIG_VALUES];
    plan_step *step = add_token_step(plan, quantize->swiglu ? "swiglu_quantize" : "quantize", "token/quantize_rows.cuh",
                                     config, unit_count(quantize) * unit_width(quantize) / values);
    step_add_constant(step, "OUTPUT_TYPE", quantize->output_type);
    step_add_constant(step, "E2M1_TO_EVEN", quantize->output_type == DG_E2M1X2 && quantize->ties_to_even);
    step_add_constant(step, "VALUES", values);
    step_add_constant(step, "STATIC_SCALE", quantize->block == DG_BLOCK_STATIC);
    return step;
}

static plan_step *add_tokens_step(const problem *quantize, const device_info *device, const op_config *config,
                                  op_plan *plan) {
    plan_step *step = add_team_step(plan, quantize->swiglu ? "swiglu_quantize_tokens" : "quantize_tokens",
                                    "token/quantize_tokens.cuh", config, quantize, device);
    step_add_constant(step, "LONG_ROWS",
                      quantize->columns > (int64_t)config->values[CONFIG_THREADS] * config->values[CONFIG_VALUES]);
    return step;
}

static plan_step *add_rows_step(const problem *quantize, const device_info *device, const op_config *config,
                                op_plan *plan) {
    plan_step *step = quantize->block == DG_BLOCK_TOKEN ? add_tokens_step(quantize, device, config, plan)
                                                        : add_blocks_step(quantize, config, plan);
    step_add_constant(step, "SWIGLU", quantize->swiglu);
    step_add_constant(step, "WEIGHTED", quantize->weighted);
    step_add_constant(step, "ROWS", quantize->rows);
    if (quantize->rows == DG_ROWS_MASKED) {
        /* About two waves of CTAs in all, but enough in a group that one crowded expert does not hold up the call. */
        const int64_t ctas = max64(ceil_div(INT64_C(16) * device->sm_count, quantize->groups), 16);
        step->grid[0] = (uint32_t)min64(step->grid[0], ctas);
    }
    return step;
}

quantize_params quantize_params_of(const problem *quantize) {
    return (quantize_params){.scales = scale_view_with(quantize->scale_strides),
                             .input_strides = {quantize->input_strides[0], quantize->input_strides[1]},
                             .output_strides = {quantize->output_strides[0], quantize->output_strides[1]},
                             .weight_strides = {quantize->weight_strides[0], quantize->weight_strides[1]},
                             .layout_stride = quantize->layout_stride,
                             .rows = (unsigned)quantize->tokens,
                             .columns = (unsigned)quantize->columns,
                             .row_blocks = (unsigned)ceil_div(quantize->columns, unit_width(quantize)),
                             .layout_groups = (unsigned)quantize->groups,
                             .alignment = (unsigned)quantize->alignment,
                             .limit = (float)quantize->limit,
                             .static_scale_stride = quantize->static_scale_stride,
                             .scale_ub = quantize->scale_ub > 0 ? (float)quantize->scale_ub : INFINITY};
}

void quantize_finish_step(const problem *quantize, plan_step *step) {
    step->grid[1] = (uint32_t)leading_extent(quantize);
    step_add_constant(step, "INPUT_TYPE", quantize->input_type);
    step_add_constant(step, "SCALE_TYPE", quantize->scale_type);
    step_add_constant(step, "POWER_OF_TWO", quantize->power_of_two || quantize->scale_type != DG_FP32);
    /* A token's width is left out, so that rows of many lengths share a kernel. */
    step_add_constant(step, "BLOCK_VALUES", quantize->block == DG_BLOCK_TOKEN ? THREAD_VALUES : unit_width(quantize));
    step_bind_address(step, offsetof(quantize_params, input), SLOT_INPUT, 0);
    if (quantize->output_type == DG_NONE)
        return;
    step_bind_address(step, offsetof(quantize_params, output), SLOT_OUTPUT, 0);
    if (quantize->block != DG_BLOCK_STATIC || quantize->row_scales)
        step_bind_address(step, offsetof(quantize_params, scales.data), SLOT_SCALES, 0);
    if (quantize->block == DG_BLOCK_STATIC)
        step_bind_address(step, offsetof(quantize_params, static_scale), SLOT_STATIC_SCALE, 0);
}

static void make_plan(const op_problem *any, const device_info *device, const op_config *config, op_plan *plan) {
    const problem *quantize = (const problem *)any;
    if (unit_count(quantize) == 0 || quantize->groups == 0)
        return;
    plan_step *step =
        is_tiled(quantize) ? add_tiles_step(quantize, config, plan) : add_rows_step(quantize, device, config, plan);
    quantize_params params = quantize_params_of(quantize);
    params.team_size = (unsigned)config->values[CONFIG_THREADS];
    step_set_params(step, &params, sizeof params);
    quantize_finish_step(quantize, step);
    if (quantize->weighted)
        step_bind_address(step, offsetof(quantize_params, row_weights), SLOT_ROW_WEIGHTS, 0);
    if (quantize->rows != DG_ROWS_DENSE)
        step_bind_address(step, offsetof(quantize_params, layout), SLOT_LAYOUT, 0);
}

const op_definition quantize_op = {.name = "quantize",
                                   .summary = "Quantizes blocks, tokens or tensors to E4M3 or MXFP4",
                                   .fields = quantize_fields,
                                   .config_names = token_config_names,
                                   .derive = derive_quantize,
                                   .check = check,
                                   .candidates = candidates,
                                   .plan = make_plan};

const op_definition swiglu_quantize_op = {.name = "swiglu_quantize",
                                          .summary = "Applies SwiGLU, then quantizes each row",
                                          .fields = swiglu_fields,
                                          .config_names = token_config_names,
                                          .derive = derive_swiglu,
                                          .check = check,
                                          .candidates = candidates,
                                          .plan = make_plan};
