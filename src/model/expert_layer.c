#include "model/expert_layer.h"

#include "base/arith.h"
#include "base/error.h"
#include "manifest/call.h"
#include "ops/layer/formats.h"

#include <math.h>
#include <string.h>

/* A static scale is a scale for each token here, and the layer's own are always FP32. */
static int64_t precision_of(const product *of) {
    return of->a.scale_type == DG_NONE  ? DG_PRECISION_16_BIT
           : scaled_in_epilogue(&of->a) ? DG_PRECISION_E4M3_TOKEN
                                        : DG_PRECISION_E4M3_BLOCK;
}

/* As dg_pack_weights leaves them. */
static layer_linear linear_of(const product *of, int64_t bias_type) {
    operand_format packed = of->b;
    packed.type = packed.type == DG_E2M1X2_PACKED ? DG_E2M1X2 : packed.type;
    packed.scale_block = packed.scale_block == SCALE_TENSOR ? SCALE_ROW : packed.scale_block;
    return (layer_linear){.weights = packed.scale_type == DG_NONE ? WEIGHTS_16_BIT : gemm_weights_value(&packed),
                          .packing = (packed.has_zero_point ? DG_WEIGHTS_ZERO_POINTS : 0) |
                                     (of->reordered ? DG_WEIGHTS_REORDERED : 0),
                          .bias_type = bias_type};
}

static bool are_alike(const product *one, const product *other) {
    return precision_of(one) == precision_of(other) && scale_value_type(&one->b) == scale_value_type(&other->b);
}

/* A list has a format as the checkpoint does, and then as this rank's shard does. */
static bool is_last_alike(const product_list *list, const product *of) {
    for (const product *later = of + 1; later < list->items + list->count; later++)
        if (are_alike(of, later))
            return false;
    return true;
}

/* The second linear's product that goes with the first's. Null if none has its precision. */
static const product *partner_of(const product *first, const product_list *seconds) {
    const product *found = NULL;
    for (const product *second = seconds->items; second < seconds->items + seconds->count; second++)
        if (are_alike(first, second) || (!found && precision_of(first) == precision_of(second)))
            found = second;
    return found;
}

static bool set_mlp(layer_problem *layer, int mlp, const mlp_products *from, const product *first, int64_t bias_type) {
    const product *second = partner_of(first, &from->linears[1]);
    if (!second || !is_last_alike(&from->linears[0], first))
        return false;
    layer_linear *linears = mlp == MLP_ROUTED ? &layer->linears[LINEAR_1] : &layer->linears[LINEAR_SHARED_1];
    layer->mlps[mlp] = (layer_mlp){from->width, precision_of(first)};
    linears[0] = linear_of(first, bias_type);
    linears[1] = linear_of(second, bias_type);
    return true;
}

static bool set_activation(const mlp_config *mlp, layer_problem *layer) {
    static const field_choice names[] = {{"swigluoai", DG_EXPERT_SWIGLU_OAI},
                                         {"swiglustep", DG_EXPERT_SWIGLUSTEP},
                                         {"situ", DG_EXPERT_SITU},
                                         {"relu2", DG_EXPERT_RELU2},
                                         {"gelu", DG_EXPERT_GELU},
                                         {"gelu_new", DG_EXPERT_GELU_TANH},
                                         {"gelu_fast", DG_EXPERT_GELU_TANH},
                                         {"gelu_pytorch_tanh", DG_EXPERT_GELU_TANH}};
    layer->gating = mlp->gated ? GATING_HALVES : GATING_NONE;
    layer->limit = isfinite((float)mlp->swiglu_limit) && mlp->swiglu_limit > 0 ? (float)mlp->swiglu_limit : 0;
    layer->activation = DG_EXPERT_SILU;
    for (int i = 0; i < COUNT_OF(names); i++)
        if (is(mlp->activation, names[i].name))
            layer->activation = names[i].value;
    return mlp->swiglu || layer->activation != DG_EXPERT_SILU;
}

/* Adds the call without its row count. */
static void add_call(model_calls *calls, layer_problem layer, int64_t max_tokens) {
    op_call call = {&moe_layer_op};
    layer_abbreviate(&layer);
    memcpy(&call.problem, &layer, sizeof layer);
    text line = {0};
    call_format_one(&call, &line);
    const char *whole = text_string(&line), *tokens = strstr(whole, " tokens=0");
    if (tokens)
        calls_add_rows(calls, max_tokens, "%.*s%s", (int)(tokens - whole), whole, tokens + strlen(" tokens=0"));
    else if (calls->status == DG_OK)
        calls->status = FAIL(DG_OUT_OF_MEMORY, "%s: no memory to read it", calls->file->name);
    text_free(&line);
}

/* The type of ids, the rounding of scales and the order of gpt-oss's rows depend on the engine. */
static void add_variants(model_calls *calls, layer_problem layer, int64_t max_tokens) {
    const bool may_round =
        calls->weights->power_of_two_scales && layer.mlps[MLP_ROUTED].precision != DG_PRECISION_16_BIT;
    for (layer.id_type = DG_INT32; layer.id_type <= DG_INT64; layer.id_type++)
        for (layer.power_of_two = 0; layer.power_of_two <= may_round; layer.power_of_two++) {
            layer_problem interleaved = layer;
            interleaved.gating = GATING_INTERLEAVED;
            add_call(calls, layer, max_tokens);
            if (layer.activation == DG_EXPERT_SWIGLU_OAI)
                add_call(calls, interleaved, max_tokens);
        }
}

void add_expert_layer(model_calls *calls, const mlp_products *routed, const mlp_products *shared, int64_t slots,
                      int64_t max_tokens) {
    const experts_config *experts = &calls->layer.mlp.experts;
    const int64_t type = calls->weights->plain_type, ranks = calls->options.ep;
    layer_problem alone = {.experts = slots / ranks,
                           .topk = experts->topk,
                           .hidden = experts->hidden,
                           .mapped_experts = ranks > 1 || experts->idle_count > 0 ? slots + experts->idle_count : 0,
                           .type = type,
                           .weights_on_input = experts->weighs_input};
    calls_begin(calls, "experts in one call", NULL);
    if (!set_activation(&calls->layer.mlp, &alone)) {
        calls_skip(calls, "it has no activation '%.32s'", calls->layer.mlp.activation);
        return;
    }
    /* Shared experts take the model's own tokens, and so cannot join latent ones. */
    const int shared_count = experts->hidden == calls->model->hidden ? shared->linears[0].count : 0;
    for (int i = 0; i < routed->linears[0].count; i++) {
        if (!set_mlp(&alone, MLP_ROUTED, routed, &routed->linears[0].items[i], experts->biased ? type : DG_NONE))
            continue;
        add_variants(calls, alone, max_tokens);
        layer_problem joined = alone;
        joined.has_shared_gate = experts->shared_gate;
        for (int j = 0; j < shared_count; j++)
            if (set_mlp(&joined, MLP_SHARED, shared, &shared->linears[0].items[j],
                        calls->layer.mlp.biased ? type : DG_NONE))
                add_variants(calls, joined, max_tokens);
    }
}
