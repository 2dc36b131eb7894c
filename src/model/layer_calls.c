#include "model/layer_calls.h"

#include "base/arith.h"
#include "base/error.h"
#include "manifest/call.h"
#include "ops/layer/formats.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* A static scale is a scale for each token here, and the layer's own are always FP32. */
static int64_t precision_of(const product *of) {
    return of->a.scale_type == DG_NONE  ? DG_PRECISION_16_BIT
           : scaled_in_epilogue(&of->a) ? DG_PRECISION_E4M3_TOKEN
                                        : DG_PRECISION_E4M3_BLOCK;
}

/* As dg_pack_weights leaves them. */
static layer_linear linear_of(const product *of, bool biased, const layer_problem *layer) {
    operand_format packed = of->b;
    packed.type = packed.type == DG_E2M1X2_PACKED ? DG_E2M1X2 : packed.type;
    packed.scale_block = packed.scale_block == SCALE_TENSOR ? SCALE_ROW : packed.scale_block;
    return (layer_linear){.weights = packed.scale_type == DG_NONE ? WEIGHTS_16_BIT : gemm_weights_value(&packed),
                          .packing = (packed.has_zero_point ? DG_WEIGHTS_ZERO_POINTS : 0) |
                                     (of->reordered ? DG_WEIGHTS_REORDERED : 0),
                          .bias_type = biased ? layer->type : DG_NONE};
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

bool layer_next_format(const mlp_products *from, int *next, int mlp, layer_problem *layer) {
    while (*next < from->linears[0].count) {
        const product *first = &from->linears[0].items[(*next)++], *second = partner_of(first, &from->linears[1]);
        if (!second || !is_last_alike(&from->linears[0], first))
            continue;
        layer_linear *linears = mlp == MLP_ROUTED ? &layer->linears[LINEAR_1] : &layer->linears[LINEAR_SHARED_1];
        layer->mlps[mlp] = (layer_mlp){from->width, precision_of(first)};
        linears[0] = linear_of(first, from->biased, layer);
        linears[1] = linear_of(second, from->biased, layer);
        return true;
    }
    return false;
}

bool layer_set_activation(const model_calls *calls, layer_problem *layer) {
    static const field_choice names[] = {{"swigluoai", DG_EXPERT_SWIGLU_OAI},
                                         {"swiglustep", DG_EXPERT_SWIGLUSTEP},
                                         {"situ", DG_EXPERT_SITU},
                                         {"relu2", DG_EXPERT_RELU2},
                                         {"gelu", DG_EXPERT_GELU},
                                         {"gelu_new", DG_EXPERT_GELU_TANH},
                                         {"gelu_fast", DG_EXPERT_GELU_TANH},
                                         {"gelu_pytorch_tanh", DG_EXPERT_GELU_TANH}};
    const mlp_config *mlp = &calls->layer.mlp;
    layer->gating = mlp->gated ? GATING_HALVES : GATING_NONE;
    layer->limit = isfinite((float)mlp->swiglu_limit) && mlp->swiglu_limit > 0 ? (float)mlp->swiglu_limit : 0;
    layer->activation = DG_EXPERT_SILU;
    for (int i = 0; i < COUNT_OF(names); i++)
        if (is(mlp->activation, names[i].name))
            layer->activation = names[i].value;
    return mlp->swiglu || layer->activation != DG_EXPERT_SILU;
}

bool layer_quantizes(const layer_problem *layer) {
    for (int mlp = 0; mlp < layer_mlp_count(layer); mlp++)
        if (layer->mlps[mlp].precision != DG_PRECISION_16_BIT)
            return true;
    return false;
}

bool mlp_may_quantize(const mlp_products *mlp) {
    for (int i = 0; i < mlp->linears[0].count; i++)
        if (precision_of(&mlp->linears[0].items[i]) != DG_PRECISION_16_BIT)
            return true;
    return false;
}

/* Adds the call without its row count. */
static void add_call(model_calls *calls, layer_problem layer, int64_t max_tokens) {
    op_call call = {layer_is_dense(&layer) ? &linear_op : &moe_layer_op};
    layer_abbreviate(&layer);
    memcpy(&call.problem, &layer, sizeof layer);
    text line = {0};
    call_format_one(&call, &line);
    char no_rows[32];
    snprintf(no_rows, sizeof no_rows, " %s=0", op_rows_field(call.op)->name);
    const char *whole = text_string(&line), *rows = strstr(whole, no_rows);
    if (rows)
        calls_add_rows(calls, max_tokens, "%.*s%s", (int)(rows - whole), whole, rows + strlen(no_rows));
    else if (calls->status == DG_OK)
        calls->status = FAIL(DG_OUT_OF_MEMORY, "%s: no memory to read it", calls->file->name);
    text_free(&line);
}

/* The rounding of scales and the order of gpt-oss's rows depend on the engine. */
void add_layer_call(model_calls *calls, layer_problem layer, bool quantizes, int64_t max_tokens) {
    const bool may_round = quantizes && calls->weights->power_of_two_scales;
    for (layer.power_of_two = 0; layer.power_of_two <= may_round; layer.power_of_two++) {
        layer_problem interleaved = layer;
        interleaved.gating = GATING_INTERLEAVED;
        add_call(calls, layer, max_tokens);
        if (layer.activation == DG_EXPERT_SWIGLU_OAI)
            add_call(calls, interleaved, max_tokens);
    }
}

void add_packed_linear(model_calls *calls, int64_t n, int64_t k) {
    layer_problem layer = {.hidden = k,
                           .type = calls->weights->plain_type,
                           .activation = EXPERT_IDENTITY,
                           .gating = GATING_NONE,
                           .ends_early = true};
    FOR_EACH_PRODUCT(of, calls) {
        layer.mlps[0] = (layer_mlp){n, precision_of(of)};
        /* Of the ranks that share K, only one adds the bias. */
        for (int biased = 0; biased <= calls->biased; biased++) {
            layer.linears[LINEAR_1] = linear_of(of, biased, &layer);
            add_layer_call(calls, layer, layer_quantizes(&layer), calls->options.max_tokens);
        }
    }
}

void add_packed_mlp(model_calls *calls, const mlp_products *mlp, bool beside_quantized) {
    layer_problem layer = {.hidden = calls->model->hidden, .type = calls->weights->plain_type};
    if (!layer_set_activation(calls, &layer))
        return;
    for (int next = 0; layer_next_format(mlp, &next, 0, &layer);) {
        const bool quantizes = beside_quantized || layer_quantizes(&layer);
        add_layer_call(calls, layer, quantizes, calls->options.max_tokens);
        layer.linears[LINEAR_2].bias_type = DG_NONE;
        if (mlp->biased && calls->options.tp > 1)
            add_layer_call(calls, layer, quantizes, calls->options.max_tokens);
    }
}
