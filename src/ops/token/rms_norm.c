/* The planner of rms_norm. */
#include "base/error.h"
#include "ops/token/quantize.h"
#include "ops/token/team.h"

#include <math.h>

typedef rms_norm_problem problem;

/* Every call is planned as if it loaded a residual and had the widest blocks. So its sums have one order, and its
 * result the same bits, whatever else it does. */
enum { COLUMN_BYTES = 4, LEAST_THREADS = 128 / TEAM_RUN_VALUES };
enum { MAX_COLUMNS = TEAM_MAX_THREADS * TEAM_THREAD_BYTES / COLUMN_BYTES };

static const field_choice output_types[] = {{"e4m3", DG_E4M3}, {"none", DG_NONE}, {0}};

static const op_field fields[] = {
    {FIELD_AT("tokens", quantize.tokens, "rows in a group"), .required = true, .counts_rows = true,
     .max = TENSOR_MAX_EXTENT},
    {FIELD_AT("k", quantize.columns, "values in a row"), .required = true, .max = MAX_COLUMNS},
    {FIELD_AT("type", quantize.input_type, "type of the input"), CHOICE_OF(half_type_choices, DG_BF16)},
    {FIELD_AT("residual", residual, "add the input to a residual first"), .kind = FIELD_FLAG, .max = 1},
    {FIELD_AT("gemma", gemma, "multiply by 1 + weight"), .kind = FIELD_FLAG, .max = 1},
    {FIELD_AT("epsilon", epsilon, "added to the mean square"), .kind = FIELD_REAL, .real_fallback = 1e-6F},
    {FIELD_AT("normalized", normalized, "write the 16-bit result"), .kind = FIELD_FLAG, .max = 1},
    {FIELD_AT("out", quantize.output_type, "type of the quantized result"), CHOICE_OF(output_types, DG_E4M3)},
    SCALING_FIELDS(quantize., row_block_choices),
    {0}};

static void derive(op_problem *any) {
    problem *norm = (problem *)any;
    quantize_pack_strides(&norm->quantize);
    for (int i = 0; i < 2; i++)
        norm->residual_strides[i] = norm->normalized_strides[i] = norm->quantize.input_strides[i];
}

static dg_status check(const op_problem *any, const device_info *device) {
    const problem *norm = (const problem *)any;
    if (!norm->normalized && norm->quantize.output_type == DG_NONE)
        return FAIL(DG_INVALID, "neither normalized nor output is given: at least one must be");
    if (!(norm->epsilon >= 0) || isinf(norm->epsilon))
        return FAIL(DG_INVALID, "epsilon = %g: must be finite, and 0 or more", norm->epsilon);
    return quantize_check(&norm->quantize, device);
}

static void candidates(const op_problem *any, const device_info *device, config_sink *sink) {
    (void)device;
    offer_teams(sink, ((const problem *)any)->quantize.columns, COLUMN_BYTES, LEAST_THREADS);
}

static int scaling_of(const quantize_problem *quantize) {
    return quantize->output_type == DG_NONE     ? SCALING_NONE
           : quantize->block == DG_BLOCK_TOKEN  ? SCALING_TOKEN
           : quantize->block == DG_BLOCK_STATIC ? SCALING_STATIC
                                                : SCALING_BLOCKS;
}

static void make_plan(const op_problem *any, const device_info *device, const op_config *config, op_plan *plan) {
    const problem *norm = (const problem *)any;
    const quantize_problem *quantize = &norm->quantize;
    if (quantize->tokens == 0 || quantize->columns == 0 || quantize->groups == 0)
        return;
    plan_step *step = add_team_step(plan, "rms_norm", "token/rms_norm.cuh", config, quantize, device);
    step_add_constant(step, "RESIDUAL", norm->residual);
    step_add_constant(step, "NORMALIZED", norm->normalized);
    step_add_constant(step, "SCALING", scaling_of(quantize));

    rms_norm_params params = {.quantize = quantize_params_of(quantize),
                              .residual_strides = {norm->residual_strides[0], norm->residual_strides[1]},
                              .normalized_strides = {norm->normalized_strides[0], norm->normalized_strides[1]},
                              .inverse_columns = 1.0F / (float)quantize->columns,
                              .epsilon = (float)norm->epsilon,
                              /* Adding -0 changes no number, where +0 would change -0. */
                              .weight_offset = norm->gemma ? 1.0F : -0.0F};
    params.quantize.team_size = (unsigned)config->values[CONFIG_THREADS];
    step_set_params(step, &params, sizeof params);
    quantize_finish_step(quantize, step);
    step_bind_address(step, offsetof(rms_norm_params, weight), SLOT_NORM_WEIGHT, 0);
    if (norm->residual)
        step_bind_address(step, offsetof(rms_norm_params, residual), SLOT_RESIDUAL, 0);
    if (norm->normalized)
        step_bind_address(step, offsetof(rms_norm_params, normalized), SLOT_NORMALIZED, 0);
}

const op_definition rms_norm_op = {.name = "rms_norm",
                                   .summary = "Adds a residual, applies RMSNorm and quantizes",
                                   .fields = fields,
                                   .config_names = token_config_names,
                                   .derive = derive,
                                   .check = check,
                                   .candidates = candidates,
                                   .plan = make_plan};
