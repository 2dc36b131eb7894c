/* The operator linear: its fields. */
#include "base/arith.h"
#include "base/error.h"
#include "ops/layer/dense.h"
#include "ops/layer/rules.h"
#include "ops/tensor.h"

typedef layer_problem problem;

// clang-format off
static const field_choice linear_counts[] = {{"1", true}, {"2", false}, {0}};
static const field_choice y_scales[] = {{"none", NO_SCALES}, {"block", 128}, {"token", ROW_SCALE}, {0}};

static const op_field fields[] = {
    {FIELD_AT("weights", linears[LINEAR_1].weights, "their format; fp8 is e4m3_block"), CHOICE_OF(layer_weights_choices + 1, WEIGHTS_16_BIT), .required = true},
    {FIELD_AT("m", tokens, "rows of x and y"), .required = true, .counts_rows = true, .max = TENSOR_MAX_EXTENT},
    SIZE("n", mlps[0].inter, "columns after the first linear and its activation", LAYER_MAX_WIDTH),
    SIZE("k", hidden, "columns of x", LAYER_MAX_WIDTH),
    {FIELD_AT("linears", ends_early, "a second makes an MLP"), CHOICE_OF(linear_counts, true)},
    {FIELD_AT("acts", mlps[0].precision, "the linears' inputs; usually E4M3 for E4M3 and MXFP4 weights"), CHOICE_OF(layer_precision_choices, DG_PRECISION_DEFAULT)},
    {FIELD_AT("type", type, "type of x"), CHOICE_OF(half_type_choices, DG_BF16)},
    {FIELD_AT("y_scale", y_scale_k, "y is E4M3, with a scale for each 128 or each row"), CHOICE_OF(y_scales, NO_SCALES)},
    {FIELD_AT("activation", activation, "after the first linear"), CHOICE_OF(layer_activation_choices, EXPERT_IDENTITY)},
    {FIELD_AT("gating", gating, "where the first linear has its gate and up rows"), CHOICE_OF(layer_gating_choices, GATING_NONE)},
    ACTIVATION_REALS,
    FIRST_AND_SECOND_LINEAR,
    FLAG("constant", has_constant_weights, "no kernel that may still run writes the weights"),
    {0}};

static const char *const config_names[] = {TILE_NAMES("l1_"), "l1_converts", TILE_NAMES("l2_"), "l2_converts", NULL};
// clang-format on

static void derive(op_problem *untyped) {
    layer_problem *layer = (layer_problem *)untyped;
    layer_derive_linears(layer);
    layer->x_stride = layer->hidden;
    layer->y_stride = layer_y_columns(layer);
    layer->y_scale_strides[0] = layer->y_scale_k != NO_SCALES && layer->tokens > 1;
    layer->y_scale_strides[1] = layer->y_scale_k > 0 && layer->y_stride > layer->y_scale_k ? layer->tokens : 0;
}

static dg_status check(const op_problem *untyped, const device_info *device) {
    const layer_problem *layer = as_layer(untyped);
    if (layer->activation == EXPERT_IDENTITY && layer->gating != GATING_NONE)
        return FAIL(DG_INVALID, "gating = %s: needs an activation", layer_gating_choices[layer->gating].name);
    if (layer->y_scale_k != NO_SCALES && !layer->ends_early)
        return FAIL(DG_UNSUPPORTED, "y_scale is given: the result of an MLP has x's type");
    return layer_check(untyped, device);
}

const op_definition linear_op = {.name = "linear",
                                 .summary = "a linear layer or a dense MLP, from 16-bit tokens and packed weights",
                                 .fields = fields,
                                 .config_names = config_names,
                                 .derive = derive,
                                 .check = check,
                                 .candidates = dense_candidates,
                                 .plan = dense_plan};
