/* The operator moe_layer: its fields, and its choice of a design. */
#include "ops/layer/chain.h"
#include "ops/layer/direct.h"
#include "ops/layer/rules.h"
#include "ops/tensor.h"

typedef layer_problem problem;

// clang-format off
static const op_field fields[] = {
    {FIELD_AT("weights", linears[LINEAR_1].weights, "format of the experts; fp8 is e4m3_block"), CHOICE_OF(layer_weights_choices + 1, WEIGHTS_16_BIT), .required = true},
    {FIELD_AT("tokens", tokens, "rows of x and y"), .required = true, .counts_rows = true, .max = TENSOR_MAX_EXTENT},
    SIZE("experts", experts, "routed experts on this GPU", DG_LAYER_MAX_EXPERTS),
    SIZE("topk", topk, "slots for each token", DG_LAYER_MAX_TOPK),
    SIZE("hidden", hidden, "columns of x and y", LAYER_MAX_WIDTH),
    SIZE("inter", mlps[MLP_ROUTED].inter, "columns between an expert's linears", LAYER_MAX_WIDTH),
    {FIELD_AT("acts", mlps[MLP_ROUTED].precision, "the linears' inputs; usually E4M3 for E4M3 and MXFP4 weights"), CHOICE_OF(layer_precision_choices, DG_PRECISION_DEFAULT)},
    {FIELD_AT("type", type, "type of x and y"), CHOICE_OF(half_type_choices, DG_BF16)},
    {FIELD_AT("ids", id_type, "type of the ids"), CHOICE_OF(index_type_choices, DG_INT32)},
    {FIELD_AT("mapped_experts", mapped_experts, "length of the expert map; 0: there is none"), .max = TENSOR_MAX_EXTENT},
    {FIELD_AT("activation", activation, "between the linears"), CHOICE_OF(layer_activation_choices + 1, DG_EXPERT_SILU)},
    {FIELD_AT("gating", gating, "where the first linear has its gate and up rows"), CHOICE_OF(layer_gating_choices, GATING_HALVES)},
    ACTIVATION_REALS,
    FLAG("weights_on_input", weights_on_input, "routing weights multiply the experts' inputs"),
    FIRST_AND_SECOND_LINEAR,
    {FIELD_AT("shared_inter", mlps[MLP_SHARED].inter, "inter of all shared experts together; 0: there are none"), .max = LAYER_MAX_WIDTH},
    {FIELD_AT("shared_acts", mlps[MLP_SHARED].precision, "as acts, for the shared experts"), CHOICE_OF(layer_precision_choices, DG_PRECISION_DEFAULT)},
    FLAG("shared_gate", has_shared_gate, "a sigmoid gate multiplies the shared experts' result"),
    LATER_LINEAR("shared_", LINEAR_SHARED_1, "where the shared experts differ from the routed ones"),
    LATER_LINEAR("shared_l2_", LINEAR_SHARED_2, "where their second linear differs from their first"),
    REAL("skew", skew, "check and bench choose the expert of rank r in proportion to r^-skew"),
    {0}};

static const char *const config_names[] = {
    "design", TILE_NAMES("l1_"), TILE_NAMES("l2_"), TILE_NAMES("shared_l1_"), TILE_NAMES("shared_l2_"),
    "l1_gathers", "l1_spare_sms", "l2_spare_sms", "l1_slabs", "l1_team", "l2_slabs", "l2_team", NULL};
// clang-format on

static void derive(op_problem *untyped) {
    layer_problem *layer = (layer_problem *)untyped;
    layer_derive_linears(layer);
    layer->x_stride = layer->y_stride = layer->hidden;
    layer->ids_stride = layer->slot_weights_stride = layer->topk;
}

static void candidates(const op_problem *untyped, const device_info *device, config_sink *sink) {
    if (as_layer(untyped)->tokens == 0) {
        sink->add(sink, &(op_config){0}, 0);
        return;
    }
    /* Where the direct design serves, its cost mostly ends the chain's longer search early. */
    layer_direct_candidates(as_layer(untyped), device, sink);
    layer_chain_candidates(as_layer(untyped), device, sink);
}

static void make_plan(const op_problem *untyped, const device_info *device, const op_config *config, op_plan *plan) {
    const layer_choices *choices = (const layer_choices *)config;
    if (as_layer(untyped)->tokens == 0)
        return;
    if (choices->design == DESIGN_DIRECT)
        layer_direct_plan(as_layer(untyped), device, choices, plan);
    else
        layer_chain_plan(as_layer(untyped), device, choices, plan);
}

const op_definition moe_layer_op = {.name = "moe_layer",
                                    .summary = "a whole expert layer on one GPU, with packed weights",
                                    .fields = fields,
                                    .config_names = config_names,
                                    .derive = derive,
                                    .check = layer_check,
                                    .candidates = candidates,
                                    .plan = make_plan};
