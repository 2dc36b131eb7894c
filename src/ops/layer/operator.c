/* The operator moe_layer: its fields, its rules, and its choice of a design. */
#include "base/arith.h"
#include "base/error.h"
#include "ops/fields.h"
#include "ops/layer/chain.h"
#include "ops/layer/direct.h"
#include "ops/layer/linears.h"
#include "ops/tensor.h"
#include "ops/weights/layout.h"
#include "weights/panels.h"

#include <float.h>

typedef layer_problem problem;

enum { MAX_WIDTH = 1 << 20 };

// clang-format off
#define SAME {"same", AS_BEFORE}
#define WEIGHTS_CHOICES {"16_bit", WEIGHTS_16_BIT}, {"fp8", GEMM_WEIGHTS(DG_E4M3, DG_FP32, SCALE_128X128)}, GEMM_WEIGHTS_CHOICES, {0}
#define PACKING_CHOICES {"plain", 0}, {"zero_points", DG_WEIGHTS_ZERO_POINTS}, {"reordered", DG_WEIGHTS_REORDERED}, \
    {"both", DG_WEIGHTS_ZERO_POINTS | DG_WEIGHTS_REORDERED}, {0}
#define BIAS_CHOICES {"none", DG_NONE}, {"bf16", DG_BF16}, {"fp16", DG_FP16}, {"fp32", DG_FP32}, {0}

/* The first linear has no SAME, and starts at the second of each. */
static const field_choice weights[] = {SAME, WEIGHTS_CHOICES}, packings[] = {SAME, PACKING_CHOICES}, biases[] = {SAME, BIAS_CHOICES};
static const field_choice precisions[] = {{"usual", DG_PRECISION_DEFAULT}, {"16_bit", DG_PRECISION_16_BIT},
    {"e4m3_block", DG_PRECISION_E4M3_BLOCK}, {"e4m3_token", DG_PRECISION_E4M3_TOKEN}, {0}};
static const field_choice activations[] = {{"silu", DG_EXPERT_SILU}, {"gelu", DG_EXPERT_GELU}, {"gelu_tanh", DG_EXPERT_GELU_TANH},
    {"relu2", DG_EXPERT_RELU2}, {"swiglu_oai", DG_EXPERT_SWIGLU_OAI}, {"swiglustep", DG_EXPERT_SWIGLUSTEP}, {"situ", DG_EXPERT_SITU}, {0}};
static const field_choice gatings[] = {{"halves", GATING_HALVES}, {"interleaved", GATING_INTERLEAVED}, {"none", GATING_NONE}, {0}};

#define SIZE(key, member, text, most) {FIELD_AT(key, member, text), .required = true, .min = 1, .max = (most)}
#define FLAG(key, member, text) {FIELD_AT(key, member, text), .kind = FIELD_FLAG, .max = 1}
#define REAL(key, member, text) {FIELD_AT(key, member, text), .kind = FIELD_REAL}
#define LATER_LINEAR(prefix, index, text) \
    {FIELD_AT(prefix "weights", linears[index].weights, text), CHOICE_OF(weights, AS_BEFORE)}, \
    {FIELD_AT(prefix "packing", linears[index].packing, text), CHOICE_OF(packings, AS_BEFORE)}, \
    {FIELD_AT(prefix "bias", linears[index].bias_type, text), CHOICE_OF(biases, AS_BEFORE)}

static const op_field fields[] = {
    {FIELD_AT("weights", linears[LINEAR_1].weights, "format of the experts; fp8 is e4m3_block"), CHOICE_OF(weights + 1, WEIGHTS_16_BIT), .required = true},
    {FIELD_AT("tokens", tokens, "rows of x and y"), .required = true, .counts_rows = true, .max = TENSOR_MAX_EXTENT},
    SIZE("experts", experts, "routed experts on this GPU", DG_LAYER_MAX_EXPERTS),
    SIZE("topk", topk, "slots for each token", DG_LAYER_MAX_TOPK),
    SIZE("hidden", hidden, "columns of x and y", MAX_WIDTH),
    SIZE("inter", mlps[MLP_ROUTED].inter, "columns between an expert's linears", MAX_WIDTH),
    {FIELD_AT("acts", mlps[MLP_ROUTED].precision, "the linears' inputs; usually E4M3 for E4M3 and MXFP4 weights"), CHOICE_OF(precisions, DG_PRECISION_DEFAULT)},
    {FIELD_AT("type", type, "type of x and y"), CHOICE_OF(half_type_choices, DG_BF16)},
    {FIELD_AT("ids", id_type, "type of the ids"), CHOICE_OF(index_type_choices, DG_INT32)},
    {FIELD_AT("mapped_experts", mapped_experts, "length of the expert map; 0: there is none"), .max = TENSOR_MAX_EXTENT},
    {FIELD_AT("activation", activation, "between the linears"), CHOICE_OF(activations, DG_EXPERT_SILU)},
    {FIELD_AT("gating", gating, "where the first linear has its gate and up rows"), CHOICE_OF(gatings, GATING_HALVES)},
    REAL("limit", limit, "clamps gate and up; 0: none"),
    REAL("alpha", alpha, "of swiglu_oai; 0: 1.702"),
    REAL("beta", beta, "of situ's gate; 0: 1"),
    REAL("linear_beta", linear_beta, "of situ's up; 0: none"),
    FLAG("weights_on_input", weights_on_input, "routing weights multiply the experts' inputs"),
    FLAG("power_of_two", power_of_two, "scales of E4M3 inputs are rounded up"),
    {FIELD_AT("packing", linears[LINEAR_1].packing, "4-bit weights hold zero points, an order of K, or both"), CHOICE_OF(packings + 1, 0)},
    {FIELD_AT("bias", linears[LINEAR_1].bias_type, "type of the biases"), CHOICE_OF(biases + 1, DG_NONE)},
    LATER_LINEAR("l2_", LINEAR_2, "where the second linear differs from the first"),
    {FIELD_AT("shared_inter", mlps[MLP_SHARED].inter, "inter of all shared experts together; 0: there are none"), .max = MAX_WIDTH},
    {FIELD_AT("shared_acts", mlps[MLP_SHARED].precision, "as acts, for the shared experts"), CHOICE_OF(precisions, DG_PRECISION_DEFAULT)},
    FLAG("shared_gate", has_shared_gate, "a sigmoid gate multiplies the shared experts' result"),
    LATER_LINEAR("shared_", LINEAR_SHARED_1, "where the shared experts differ from the routed ones"),
    LATER_LINEAR("shared_l2_", LINEAR_SHARED_2, "where their second linear differs from their first"),
    REAL("skew", skew, "check and bench choose the expert of rank r in proportion to r^-skew"),
    {0}};

#define TILE_NAMES(prefix) prefix "tile_m", prefix "tile_n", prefix "warpgroups"
static const char *const config_names[] = {
    "design", TILE_NAMES("l1_"), TILE_NAMES("l2_"), TILE_NAMES("shared_l1_"), TILE_NAMES("shared_l2_"),
    "l1_slabs", "l1_team", "l2_slabs", "l2_team", NULL};
// clang-format on

static void derive(op_problem *untyped) {
    layer_problem *layer = (layer_problem *)untyped;
    layer_abbreviate(layer);
    layer->x_stride = layer->y_stride = layer->hidden;
    layer->ids_stride = layer->slot_weights_stride = layer->topk;
    for (int linear = 0; linear < layer_linear_count(layer); linear++) {
        const bool reordered = layer_linear_of(layer, linear).packing & DG_WEIGHTS_REORDERED;
        layer->linears[linear].k_lead = layer->linears[linear].expert_gap = 0;
        layer->linears[linear].packed_k = round_up(layer_k(layer, linear), reordered ? PANEL_CHUNK_K : 1);
    }
}

/* `owner` names the activation that takes it, if that is not this layer's. */
static dg_status check_parameter(const char *name, double value, const char *owner) {
    if (value != 0 && !(value >= FLT_MIN && value <= FLT_MAX))
        return FAIL(DG_INVALID, "%s = %g: must be 0, or positive and finite", name, value);
    if (value != 0 && owner)
        return FAIL(DG_INVALID, "%s = %g: must be 0, unless the activation is %s", name, value, owner);
    return DG_OK;
}

static dg_status check_activation(const layer_problem *layer) {
    const char *situ = layer->activation == DG_EXPERT_SITU ? NULL : "situ";
    TRY(check_parameter("limit", layer->limit, NULL));
    TRY(check_parameter("alpha", layer->alpha, layer->activation == DG_EXPERT_SWIGLU_OAI ? NULL : "swiglu_oai"));
    TRY(check_parameter("beta", layer->beta, situ));
    TRY(check_parameter("linear_beta", layer->linear_beta, situ));
    if (layer->gating == GATING_NONE && layer->activation > DG_EXPERT_RELU2)
        return FAIL(DG_INVALID, "activation = %s: needs up rows, which an ungated layer lacks",
                    activations[layer->activation].name);
    if (!(layer->skew >= 0))
        return FAIL(DG_INVALID, "skew = %g: must not be negative", layer->skew);
    return DG_OK;
}

static dg_status check_linear(const layer_problem *layer, int linear, const device_info *device) {
    const dg_weights_format format = layer_format_of(layer, linear);
    const int64_t precision = layer_precision_of(layer, linear / 2);
    if (weights_check_format("format", &format) != DG_OK)
        return FAIL(DG_UNSUPPORTED, "no packed weights have this format and packing with %s inputs",
                    precisions[precision].name);
    if ((format.scales == DG_NONE && precision != DG_PRECISION_16_BIT) ||
        (format.codes == DG_UINT4X2 && precision == DG_PRECISION_E4M3_BLOCK))
        return FAIL(DG_UNSUPPORTED, "%s weights take no %s inputs", dtype_name(format.codes),
                    precisions[precision].name);
    op_call call;
    TRY(layer_gemm(layer, linear, layer_chunks_of(layer).tokens, &call));
    return op_check(&call, device);
}

static dg_status check(const op_problem *untyped, const device_info *device) {
    static const char *const names[] = {"routed.l1", "routed.l2", "shared.l1", "shared.l2"};
    const layer_problem *layer = as_layer(untyped);
    TRY(check_activation(layer));
    if (layer->has_shared_gate && layer_mlp_count(layer) == 1)
        return FAIL(DG_INVALID, "shared_gate is given: needs shared experts");
    if (device->capability != 90)
        return refuse_capability(device, "expert layers need 9.0");
    for (int linear = 0; linear < layer_linear_count(layer); linear++) {
        const dg_status status = check_linear(layer, linear, device);
        if (status != DG_OK)
            return FAIL(status, "%s: %s", names[linear], error_text());
    }
    return DG_OK;
}

static void candidates(const op_problem *untyped, const device_info *device, config_sink *sink) {
    if (as_layer(untyped)->tokens == 0) {
        sink->add(sink, &(op_config){0}, 0);
        return;
    }
    layer_chain_candidates(as_layer(untyped), device, sink);
    layer_direct_candidates(as_layer(untyped), device, sink);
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
                                    .check = check,
                                    .candidates = candidates,
                                    .plan = make_plan};
