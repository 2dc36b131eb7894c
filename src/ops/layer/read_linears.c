#include "ops/layer/read_linears.h"

#include "base/arith.h"
#include "base/error.h"
#include "ops/gemm/formats.h"
#include "ops/tensor.h"
#include "ops/weights/layout.h"

#include <inttypes.h>
#include <math.h>

/* [E, length] for the routed experts, and otherwise [length]. */
static dg_status expect_for_each_expert(const layer_problem *layer, const layer_names *names, int linear, int slot,
                                        const dg_tensor *tensor, uint32_t dtypes, int64_t length) {
    const bool is_routed = layer_is_routed(layer, linear), is_bias = slot >= LAYER_BIAS;
    TRY(tensor_expect(names->slots[slot], tensor, dtypes, 1 + is_routed));
    if (is_routed)
        TRY(tensor_expect_extent(names->slots[slot], tensor, 0, layer->experts, "E, from routed.l1"));
    TRY(tensor_expect_extent(names->slots[slot], tensor, is_routed, length,
                             is_bias ? "N, from the weights" : "the bytes of a matrix of its format"));
    return tensor_expect_strides(names->slots[slot], tensor, is_routed, is_bias ? 1 : LAYER_WEIGHTS_ALIGNMENT);
}

static dg_status read_bias(layer_problem *layer, const layer_names *names, int linear, const dg_tensor *bias) {
    const int64_t n = layer_n(layer, linear);
    if (!tensor_present(bias))
        return DG_OK;
    TRY(expect_for_each_expert(layer, names, linear, LAYER_BIAS + linear, bias, FLOAT_TYPES, n));
    layer->linears[linear].bias_type = bias->dtype;
    if (tensor_stride(bias, 0, n) != n && bias->ndim == 2)
        return FAIL(DG_UNSUPPORTED, "%s.stride[0] = %" PRId64 ": must be N = %" PRId64,
                    names->slots[LAYER_BIAS + linear], bias->stride[0], n);
    return DG_OK;
}

static dg_status read_weights(layer_problem *layer, const layer_names *names, int linear, const dg_weights *weights) {
    const dg_weights_format *format = &weights->format;
    if (format->n != layer_n(layer, linear) || format->k != layer_k(layer, linear))
        return FAIL(DG_INVALID, "%s has n = %d, k = %d: must have %" PRId64 " and %" PRId64 " (%s)",
                    names->formats[linear], format->n, format->k, layer_n(layer, linear), layer_k(layer, linear),
                    layer->ends_early              ? "an even N if gated, and K, from x"
                    : linear % 2                   ? "H, from x, and I"
                    : layer->gating == GATING_NONE ? "I, from l2, and H, from x"
                                                   : "2 I, from l2, and H, from x");
    if (format->scales == DG_NONE && format->codes != layer->type)
        return FAIL(DG_UNSUPPORTED, "%s has %s weights: must be %s, as x is", names->formats[linear],
                    dtype_name(format->codes), dtype_name(layer->type));
    const int64_t bytes = weights_layout_of(format).bytes;
    TRY(expect_for_each_expert(layer, names, linear, LAYER_WEIGHTS + linear, &weights->data, DTYPE_BIT(DG_UINT8),
                               bytes));
    const operand_format named = {
        format->codes, format->scales,
        SCALE_BLOCK(format->block.rows, format->block.k == DG_WHOLE ? WHOLE : format->block.k)};
    layer->linears[linear] = (layer_linear){
        .weights = format->scales == DG_NONE ? WEIGHTS_16_BIT : gemm_weights_value(&named),
        .packing = format->flags & ~DG_WEIGHTS_FOR_E4M3,
        .k_lead = format->k_lead,
        .packed_k = format->packed_k,
        .expert_gap = layer_is_routed(layer, linear) ? tensor_stride(&weights->data, 0, bytes) - bytes : 0};
    return DG_OK;
}

/* 4-bit codes are packed for one kind of input. */
static dg_status read_precision(layer_problem *layer, const layer_names *names, int mlp, const dg_experts *experts) {
    const dg_weights_format *formats[] = {&experts->l1.format, &experts->l2.format};
    int64_t *precision = &layer->mlps[mlp].precision;
    if (experts->precision < DG_PRECISION_DEFAULT || experts->precision > DG_PRECISION_E4M3_TOKEN)
        return FAIL(DG_INVALID, "%s.precision = %d: must be one of the DG_PRECISION_ values", names->mlps[mlp],
                    experts->precision);
    *precision = experts->precision;
    if (*precision == DG_PRECISION_DEFAULT && values_per_element(formats[0]->codes) > 1)
        *precision = !(formats[0]->flags & DG_WEIGHTS_FOR_E4M3) ? DG_PRECISION_16_BIT
                     : formats[0]->codes == DG_UINT4X2          ? DG_PRECISION_E4M3_TOKEN
                                                                : DG_PRECISION_E4M3_BLOCK;
    const bool is_e4m3 = layer_precision_of(layer, mlp) != DG_PRECISION_16_BIT;
    for (int i = 0; i < (layer->ends_early ? 1 : 2); i++)
        if (values_per_element(formats[i]->codes) > 1 && ((formats[i]->flags & DG_WEIGHTS_FOR_E4M3) != 0) != is_e4m3)
            return FAIL(DG_UNSUPPORTED, "%s.l%d was packed for %s activations: %s.precision = %d means %s ones",
                        names->mlps[mlp], i + 1, is_e4m3 ? "16-bit" : "E4M3", names->mlps[mlp], experts->precision,
                        is_e4m3 ? "E4M3" : "16-bit");
    return DG_OK;
}

dg_status layer_read_mlp(layer_problem *layer, int mlp, const dg_experts *experts, const layer_names *names) {
    const int first = 2 * mlp, second = first + 1;
    TRY(expect_known_options(0, 0, experts->reserved));
    TRY(weights_check_format(names->formats[first], &experts->l1.format));
    if (!layer->ends_early)
        TRY(weights_check_format(names->formats[second], &experts->l2.format));
    layer->mlps[mlp].inter =
        layer->ends_early ? experts->l1.format.n / (layer->gating == GATING_NONE ? 1 : 2) : experts->l2.format.k;
    if (layer->mlps[mlp].inter == 0 && !layer->ends_early)
        return FAIL(DG_UNSUPPORTED, "%s.k = 0: must be at least 1", names->formats[second]);
    TRY(read_weights(layer, names, first, &experts->l1));
    TRY(read_bias(layer, names, first, &experts->l1_bias));
    if (!layer->ends_early) {
        TRY(read_weights(layer, names, second, &experts->l2));
        TRY(read_bias(layer, names, second, &experts->l2_bias));
    }
    return read_precision(layer, names, mlp, experts);
}

dg_status layer_read_activation(layer_problem *layer, uint32_t flags, int32_t activation, const float reals[4]) {
    enum { GATINGS = DG_LAYER_INTERLEAVED | DG_LAYER_UNGATED };
    if ((flags & GATINGS) == GATINGS)
        return FAIL(DG_INVALID, "flags = 0x%x: an ungated layer has no up rows to interleave", flags);
    if (activation < DG_EXPERT_SILU || activation > DG_EXPERT_SITU)
        return FAIL(DG_UNSUPPORTED, "activation = %d: must be one of DG_EXPERT_SILU to DG_EXPERT_SITU", activation);
    layer->gating = flags & DG_LAYER_UNGATED       ? GATING_NONE
                    : flags & DG_LAYER_INTERLEAVED ? GATING_INTERLEAVED
                                                   : GATING_HALVES;
    layer->power_of_two = (flags & DG_LAYER_POWER_OF_TWO_SCALES) != 0;
    layer->activation = activation;
    layer->limit = reals[0] == INFINITY ? 0 : reals[0];
    layer->alpha = reals[1];
    layer->beta = reals[2];
    layer->linear_beta = reals[3];
    return DG_OK;
}
