#include "ops/layer/rules.h"

#include "base/error.h"
#include "ops/layer/linears.h"
#include "ops/tensor.h"
#include "ops/weights/layout.h"

#include <float.h>

// clang-format off
#define SAME {"same", AS_BEFORE}
#define WEIGHTS_CHOICES {"16_bit", WEIGHTS_16_BIT}, {"fp8", GEMM_WEIGHTS(DG_E4M3, DG_FP32, SCALE_128X128)}, GEMM_WEIGHTS_CHOICES, {0}
#define PACKING_CHOICES {"plain", 0}, {"zero_points", DG_WEIGHTS_ZERO_POINTS}, {"reordered", DG_WEIGHTS_REORDERED}, \
    {"both", DG_WEIGHTS_ZERO_POINTS | DG_WEIGHTS_REORDERED}, {0}
#define BIAS_CHOICES {"none", DG_NONE}, {"bf16", DG_BF16}, {"fp16", DG_FP16}, {"fp32", DG_FP32}, {0}

const field_choice layer_weights_choices[] = {SAME, WEIGHTS_CHOICES}, layer_packing_choices[] = {SAME, PACKING_CHOICES}, layer_bias_choices[] = {SAME, BIAS_CHOICES};
const field_choice layer_precision_choices[] = {{"usual", DG_PRECISION_DEFAULT}, {"16_bit", DG_PRECISION_16_BIT},
    {"e4m3_block", DG_PRECISION_E4M3_BLOCK}, {"e4m3_token", DG_PRECISION_E4M3_TOKEN}, {0}};
const field_choice layer_activation_choices[] = {{"none", EXPERT_IDENTITY}, {"silu", DG_EXPERT_SILU}, {"gelu", DG_EXPERT_GELU}, {"gelu_tanh", DG_EXPERT_GELU_TANH},
    {"relu2", DG_EXPERT_RELU2}, {"swiglu_oai", DG_EXPERT_SWIGLU_OAI}, {"swiglustep", DG_EXPERT_SWIGLUSTEP}, {"situ", DG_EXPERT_SITU}, {0}};
const field_choice layer_gating_choices[] = {{"halves", GATING_HALVES}, {"interleaved", GATING_INTERLEAVED}, {"none", GATING_NONE}, {0}};

// clang-format on

const char *layer_linear_name(const layer_problem *layer, int linear) {
    static const char *const names[] = {"routed.l1", "routed.l2", "shared.l1", "shared.l2"};
    if (layer_is_dense(layer))
        return linear == LINEAR_1 ? "linears.l1" : "linears.l2";
    return names[linear];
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
    TRY(check_parameter("limit", layer->limit, layer->activation == EXPERT_IDENTITY ? "given" : NULL));
    TRY(check_parameter("alpha", layer->alpha, layer->activation == DG_EXPERT_SWIGLU_OAI ? NULL : "swiglu_oai"));
    TRY(check_parameter("beta", layer->beta, situ));
    TRY(check_parameter("linear_beta", layer->linear_beta, situ));
    if (layer->gating == GATING_NONE && layer->activation > DG_EXPERT_RELU2 && layer->activation != EXPERT_IDENTITY)
        return FAIL(DG_INVALID, "activation = %s: needs up rows, which an ungated layer lacks",
                    layer_activation_choices[1 + layer->activation].name);
    if (!(layer->skew >= 0))
        return FAIL(DG_INVALID, "skew = %g: must not be negative", layer->skew);
    return DG_OK;
}

static dg_status check_linear(const layer_problem *layer, int linear, int64_t tokens, const device_info *device) {
    const dg_weights_format format = layer_format_of(layer, linear);
    const int64_t precision = layer_precision_of(layer, linear / 2);
    if (weights_check_format("format", &format) != DG_OK)
        return FAIL(DG_UNSUPPORTED, "no packed weights have this format and packing with %s inputs",
                    layer_precision_choices[precision].name);
    if ((format.scales == DG_NONE && precision != DG_PRECISION_16_BIT) ||
        (format.codes == DG_UINT4X2 && precision == DG_PRECISION_E4M3_BLOCK))
        return FAIL(DG_UNSUPPORTED, "%s weights take no %s inputs", dtype_name(format.codes),
                    layer_precision_choices[precision].name);
    op_call call;
    TRY(layer_gemm(layer, linear, tokens, &call));
    return op_check(&call, device);
}

dg_status layer_check(const op_problem *untyped, const device_info *device) {
    const layer_problem *layer = as_layer(untyped);
    TRY(check_activation(layer));
    if (layer->has_shared_gate && layer_mlp_count(layer) == 1)
        return FAIL(DG_INVALID, "shared_gate is given: needs shared experts");
    if (device->capability != 90)
        return refuse_capability(device, layer_is_dense(layer) ? "linear layers need 9.0" : "expert layers need 9.0");
    const int64_t tokens = layer_chunks_of(layer).tokens;
    for (int linear = 0; linear < layer_linear_count(layer); linear++) {
        const dg_status status = check_linear(layer, linear, tokens, device);
        if (status != DG_OK)
            return FAIL(status, "%s: %s", layer_linear_name(layer, linear), error_text());
    }
    return DG_OK;
}
