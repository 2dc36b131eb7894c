/* transform_scales: copies scales to other strides or another type. */
#include "dgjit/quantize.h"

#include "base/arith.h"
#include "base/error.h"
#include "ops/token/common.h"

#include <inttypes.h>

typedef transform_scales_problem problem;

enum { SLOT_INPUT, SLOT_OUTPUT };
static const char *const address_names[] = {"input", "output", NULL};

static const field_choice inexact_choices[] = {
    {"report", INEXACT_REPORT}, {"nan", INEXACT_NAN}, {"round_up", INEXACT_ROUND_UP}, {0}};

static const op_field fields[] = {
    TOKENS_FIELD("output rows in a group"),
    {FIELD_AT("blocks", blocks, "scales in a row"), .required = true, .max = TENSOR_MAX_EXTENT},
    {FIELD_AT("type", input_type, "type of the input"), CHOICE_OF(scale_type_choices, DG_FP32)},
    {FIELD_AT("out", output_type, "type of the output"), CHOICE_OF(scale_type_choices, DG_FP32)},
    {FIELD_AT("repeat", repeat, "output rows for each input row"), .fallback = 1, .min = 1, .max = TENSOR_MAX_EXTENT},
    {FIELD_AT("groups", groups, "groups of rows"), .fallback = 1, .max = MAX_GROUPS},
    {FIELD_AT("inexact", inexact, "what becomes of a scale that UE8M0 cannot hold"),
     CHOICE_OF(inexact_choices, INEXACT_REPORT)},
    {0}};

static void derive(op_problem *any) {
    problem *transform = (problem *)any;
    const int64_t input_rows = ceil_div(transform->tokens, max64(transform->repeat, 1));
    transform->input_strides = row_major_scale_strides(transform->input_type, input_rows, transform->blocks);
    transform->output_strides = row_major_scale_strides(transform->output_type, transform->tokens, transform->blocks);
}

static int64_t thread_count(const problem *transform) {
    return transform->tokens * ceil_div(transform->blocks, TRANSFORM_BLOCKS_PER_THREAD);
}

static dg_status check(const op_problem *any, const device_info *device) {
    const problem *transform = (const problem *)any;
    if (transform->tokens * transform->blocks > INT32_MAX)
        return FAIL(DG_UNSUPPORTED, "%" PRId64 " rows of %" PRId64 " scales: must be under 2^31 in all",
                    transform->tokens, transform->blocks);
    return expect_capability(device);
}

static void candidates(const op_problem *any, const device_info *device, config_sink *sink) {
    (void)any;
    (void)device;
    offer_launch(sink, 128, TRANSFORM_BLOCKS_PER_THREAD);
}

static void make_plan(const op_problem *any, const device_info *device, const op_config *config, op_plan *plan) {
    const problem *transform = (const problem *)any;
    (void)device;
    if (thread_count(transform) == 0 || transform->groups == 0)
        return;
    plan_step *step =
        add_token_step(plan, "transform_scales", "token/transform_scales.cuh", config, thread_count(transform));
    step->grid[1] = (uint32_t)transform->groups;
    step->needs_l1 = true;
    step_add_constant(step, "INPUT_TYPE", transform->input_type);
    step_add_constant(step, "OUTPUT_TYPE", transform->output_type);
    const transform_scales_params params = {.input = scale_view_with(transform->input_strides),
                                            .output = scale_view_with(transform->output_strides),
                                            .rows = (unsigned)transform->tokens,
                                            .blocks = (unsigned)transform->blocks,
                                            .repeat = (unsigned)transform->repeat,
                                            .inexact = (unsigned)transform->inexact};
    step_set_params(step, &params, sizeof params);
    step_bind_address(step, offsetof(transform_scales_params, input.data), SLOT_INPUT, 0);
    step_bind_address(step, offsetof(transform_scales_params, output.data), SLOT_OUTPUT, 0);
    if (transform->input_type == DG_FP32 && transform->output_type != DG_FP32)
        step_bind_address(step, offsetof(transform_scales_params, faults), SLOT_FAULT_BOARD, 0);
}

const op_definition transform_scales_op = {.name = "transform_scales",
                                           .summary = "Copies block scales to another layout or type",
                                           .fields = fields,
                                           .config_names = token_config_names,
                                           .derive = derive,
                                           .check = check,
                                           .candidates = candidates,
                                           .plan = make_plan};

static int inexact_rule(uint32_t flags) {
    if (flags & DG_TRANSFORM_SCALES_ROUND_UP)
        return INEXACT_ROUND_UP;
    return flags & DG_TRANSFORM_SCALES_NO_REPORT ? INEXACT_NAN : INEXACT_REPORT;
}

static dg_status describe(const void *any_args, bool check_addresses, op_call *call) {
    const dg_transform_scales_args *args = any_args;
    const dg_tensor *input = &args->input, *output = &args->output;
    const int ndim = matrix_ndim(input), row_dim = ndim - 2, column_dim = ndim - 1;
    TRY(expect_known_options(args->flags, DG_TRANSFORM_SCALES_ROUND_UP | DG_TRANSFORM_SCALES_NO_REPORT,
                             args->reserved));
    if (args->repeat < 0)
        return FAIL(DG_INVALID, "repeat = %d: must not be negative", args->repeat);
    TRY(tensor_expect("input", input, SCALE_TYPES, ndim));
    TRY(tensor_expect("output", output, SCALE_TYPES, ndim));
    const int64_t repeat = max64(args->repeat, 1), rows = output->shape[row_dim];
    /* Count the blocks on an unpacked side if there is one: UE8M0X4 does not say how many its last word holds. */
    const dg_tensor *exact = input->dtype == DG_UE8M0X4 && output->dtype != DG_UE8M0X4 ? output : input;
    const int64_t blocks = exact->shape[column_dim] * (exact->dtype == DG_UE8M0X4 ? 4 : 1);
    TRY(tensor_expect_extent("input", input, row_dim, ceil_div(rows, repeat), "the output's rows over repeat"));
    TRY(tensor_expect_extent("input", input, column_dim, scale_columns(input->dtype, blocks),
                             "the output's scales, four to a UE8M0x4"));
    TRY(expect_matrices("output", output, input, rows, "M", scale_columns(output->dtype, blocks),
                        "the input's scales, four to a UE8M0x4"));

    call->op = &transform_scales_op;
    *(problem *)&call->problem = (problem){.tokens = rows,
                                           .blocks = blocks,
                                           .groups = ndim == 3 ? input->shape[0] : 1,
                                           .repeat = repeat,
                                           .input_type = input->dtype,
                                           .output_type = output->dtype,
                                           .inexact = inexact_rule(args->flags),
                                           .input_strides = scale_strides_of(input),
                                           .output_strides = scale_strides_of(output)};
    const dg_tensor *const tensors[] = {input, output};
    return take_addresses(address_names, tensors, check_addresses, call);
}

const op_function transform_scales_function = {DG_FN_TRANSFORM_SCALES, "dg_transform_scales",
                                               sizeof(dg_transform_scales_args), address_names, describe};
