/* From dg_moe_layer's arguments to a problem. */
#include "base/arith.h"
#include "base/error.h"
#include "ops/gemm/describe_weights.h"
#include "ops/layer/formats.h"
#include "ops/tensor.h"
#include "ops/weights/layout.h"

#include <inttypes.h>
#include <math.h>

enum { WEIGHTS_ALIGNMENT = 16 };

// clang-format off
#define FOR_EACH_LINEAR(suffix) "routed.l1" suffix, "routed.l2" suffix, "shared.l1" suffix, "shared.l2" suffix
static const char *const names[] = {"x", "topk_idx", "topk_weights", "y", "shared_gate", "expert_map",
                                    FOR_EACH_LINEAR(".data"), FOR_EACH_LINEAR("_bias"), NULL};
static const char *const format_names[] = {FOR_EACH_LINEAR(".format")}, *const mlp_names[] = {"routed", "shared"};
// clang-format on

static dg_status read_rows(int slot, const dg_tensor *tensor, uint32_t dtypes, const layer_problem *layer,
                           int64_t *stride) {
    const bool has_slots = slot == LAYER_IDS || slot == LAYER_SLOT_WEIGHTS;
    const int64_t columns = has_slots ? layer->topk : layer->hidden;
    TRY(tensor_expect_rows(names[slot], tensor, dtypes, layer->tokens, "T, from x"));
    *stride = tensor_stride(tensor, 0, columns);
    return tensor_expect_extent(names[slot], tensor, 1, columns, has_slots ? "topk, from topk_idx" : "H, from x");
}

static dg_status read_tokens(const dg_moe_layer_args *args, layer_problem *layer) {
    layer->tokens = args->x.shape[0];
    layer->hidden = args->x.shape[1];
    layer->topk = args->topk_idx.shape[1];
    layer->type = args->x.dtype;
    layer->id_type = args->topk_idx.dtype;
    TRY(read_rows(LAYER_X, &args->x, HALF_TYPES, layer, &layer->x_stride));
    TRY(read_rows(LAYER_IDS, &args->topk_idx, INDEX_TYPES, layer, &layer->ids_stride));
    TRY(read_rows(LAYER_SLOT_WEIGHTS, &args->topk_weights, DTYPE_BIT(DG_FP32), layer, &layer->slot_weights_stride));
    TRY(read_rows(LAYER_Y, &args->y, DTYPE_BIT(layer->type), layer, &layer->y_stride));
    return tensor_expect_no_overlap("y", &args->y);
}

static dg_status expect_vector(int slot, const dg_tensor *tensor, int64_t dtype) {
    TRY(tensor_expect(names[slot], tensor, DTYPE_BIT(dtype), 1));
    return tensor_expect_strides(names[slot], tensor, 0, 1);
}

static dg_status read_vectors(const dg_moe_layer_args *args, layer_problem *layer) {
    layer->has_shared_gate = tensor_present(&args->shared_gate);
    if (layer->has_shared_gate) {
        TRY(expect_vector(LAYER_SHARED_GATE, &args->shared_gate, layer->type));
        TRY(tensor_expect_extent("shared_gate", &args->shared_gate, 0, layer->hidden, "H, from x"));
    }
    if (!tensor_present(&args->expert_map))
        return DG_OK;
    TRY(expect_vector(LAYER_EXPERT_MAP, &args->expert_map, DG_INT32));
    layer->mapped_experts = args->expert_map.shape[0];
    return layer->mapped_experts > 0 ? DG_OK : FAIL(DG_INVALID, "expert_map.shape[0] = 0: must be at least 1");
}

/* [E, length] for the routed experts, and otherwise [length]. */
static dg_status expect_for_each_expert(const layer_problem *layer, int linear, int slot, const dg_tensor *tensor,
                                        uint32_t dtypes, int64_t length) {
    const bool is_routed = linear < LINEAR_SHARED_1, is_bias = slot >= LAYER_BIAS;
    TRY(tensor_expect(names[slot], tensor, dtypes, 1 + is_routed));
    if (is_routed)
        TRY(tensor_expect_extent(names[slot], tensor, 0, layer->experts, "E, from routed.l1"));
    TRY(tensor_expect_extent(names[slot], tensor, is_routed, length,
                             is_bias ? "N, from the weights" : "the bytes of a matrix of its format"));
    return tensor_expect_strides(names[slot], tensor, is_routed, is_bias ? 1 : WEIGHTS_ALIGNMENT);
}

static dg_status read_bias(layer_problem *layer, int linear, const dg_tensor *bias) {
    const int64_t n = layer_n(layer, linear);
    if (!tensor_present(bias))
        return DG_OK;
    TRY(expect_for_each_expert(layer, linear, LAYER_BIAS + linear, bias, FLOAT_TYPES, n));
    layer->linears[linear].bias_type = bias->dtype;
    if (tensor_stride(bias, 0, n) != n && bias->ndim == 2)
        return FAIL(DG_UNSUPPORTED, "%s.stride[0] = %" PRId64 ": must be N = %" PRId64, names[LAYER_BIAS + linear],
                    bias->stride[0], n);
    return DG_OK;
}

static dg_status read_weights(layer_problem *layer, int linear, const dg_weights *weights) {
    const dg_weights_format *format = &weights->format;
    if (format->n != layer_n(layer, linear) || format->k != layer_k(layer, linear))
        return FAIL(DG_INVALID, "%s has n = %d, k = %d: must have %" PRId64 " and %" PRId64 " (%s)",
                    format_names[linear], format->n, format->k, layer_n(layer, linear), layer_k(layer, linear),
                    linear % 2                     ? "H, from x, and I"
                    : layer->gating == GATING_NONE ? "I, from l2, and H, from x"
                                                   : "2 I, from l2, and H, from x");
    if (format->scales == DG_NONE && format->codes != layer->type)
        return FAIL(DG_UNSUPPORTED, "%s has %s weights: must be %s, as x is", format_names[linear],
                    dtype_name(format->codes), dtype_name(layer->type));
    const int64_t bytes = weights_layout_of(format).bytes;
    TRY(expect_for_each_expert(layer, linear, LAYER_WEIGHTS + linear, &weights->data, DTYPE_BIT(DG_UINT8), bytes));
    const operand_format named = {
        format->codes, format->scales,
        SCALE_BLOCK(format->block.rows, format->block.k == DG_WHOLE ? WHOLE : format->block.k)};
    layer->linears[linear] =
        (layer_linear){.weights = format->scales == DG_NONE ? WEIGHTS_16_BIT : gemm_weights_value(&named),
                       .packing = format->flags & ~DG_WEIGHTS_FOR_E4M3,
                       .k_lead = format->k_lead,
                       .packed_k = format->packed_k,
                       .expert_gap = linear < LINEAR_SHARED_1 ? tensor_stride(&weights->data, 0, bytes) - bytes : 0};
    return DG_OK;
}

/* 4-bit codes are packed for one kind of input. */
static dg_status read_precision(layer_problem *layer, int mlp, const dg_experts *experts) {
    const dg_weights_format *formats[] = {&experts->l1.format, &experts->l2.format};
    int64_t *precision = &layer->mlps[mlp].precision;
    if (experts->precision < DG_PRECISION_DEFAULT || experts->precision > DG_PRECISION_E4M3_TOKEN)
        return FAIL(DG_INVALID, "%s.precision = %d: must be one of the DG_PRECISION_ values", mlp_names[mlp],
                    experts->precision);
    *precision = experts->precision;
    if (*precision == DG_PRECISION_DEFAULT && values_per_element(formats[0]->codes) > 1)
        *precision = !(formats[0]->flags & DG_WEIGHTS_FOR_E4M3) ? DG_PRECISION_16_BIT
                     : formats[0]->codes == DG_UINT4X2          ? DG_PRECISION_E4M3_TOKEN
                                                                : DG_PRECISION_E4M3_BLOCK;
    const bool is_e4m3 = layer_precision_of(layer, mlp) != DG_PRECISION_16_BIT;
    for (int i = 0; i < COUNT_OF(formats); i++)
        if (values_per_element(formats[i]->codes) > 1 && ((formats[i]->flags & DG_WEIGHTS_FOR_E4M3) != 0) != is_e4m3)
            return FAIL(DG_UNSUPPORTED, "%s.l%d was packed for %s activations: %s.precision = %d means %s ones",
                        mlp_names[mlp], i + 1, is_e4m3 ? "16-bit" : "E4M3", mlp_names[mlp], experts->precision,
                        is_e4m3 ? "E4M3" : "16-bit");
    return DG_OK;
}

static dg_status read_mlp(layer_problem *layer, int mlp, const dg_experts *experts) {
    const int first = 2 * mlp, second = first + 1;
    TRY(expect_known_options(0, 0, experts->reserved));
    TRY(weights_check_format(format_names[first], &experts->l1.format));
    TRY(weights_check_format(format_names[second], &experts->l2.format));
    layer->mlps[mlp].inter = experts->l2.format.k;
    if (layer->mlps[mlp].inter == 0)
        return FAIL(DG_UNSUPPORTED, "%s.k = 0: must be at least 1", format_names[second]);
    TRY(read_weights(layer, first, &experts->l1));
    TRY(read_weights(layer, second, &experts->l2));
    TRY(read_bias(layer, first, &experts->l1_bias));
    TRY(read_bias(layer, second, &experts->l2_bias));
    return read_precision(layer, mlp, experts);
}

static bool is_given(const dg_experts *experts) {
    return gemm_given_weights(&experts->l1) || gemm_given_weights(&experts->l2) || tensor_present(&experts->l1_bias) ||
           tensor_present(&experts->l2_bias);
}

static dg_status read_options(const dg_moe_layer_args *args, layer_problem *layer) {
    enum { GATINGS = DG_LAYER_INTERLEAVED | DG_LAYER_UNGATED };
    TRY(expect_known_options(args->flags, GATINGS | DG_LAYER_WEIGHTS_ON_INPUT | DG_LAYER_POWER_OF_TWO_SCALES,
                             args->reserved));
    if ((args->flags & GATINGS) == GATINGS)
        return FAIL(DG_INVALID, "flags = 0x%x: an ungated layer has no up rows to interleave", args->flags);
    if (args->activation < DG_EXPERT_SILU || args->activation > DG_EXPERT_SITU)
        return FAIL(DG_UNSUPPORTED, "activation = %d: must be one of DG_EXPERT_SILU to DG_EXPERT_SITU",
                    args->activation);
    layer->gating = args->flags & DG_LAYER_UNGATED       ? GATING_NONE
                    : args->flags & DG_LAYER_INTERLEAVED ? GATING_INTERLEAVED
                                                         : GATING_HALVES;
    layer->weights_on_input = (args->flags & DG_LAYER_WEIGHTS_ON_INPUT) != 0;
    layer->power_of_two = (args->flags & DG_LAYER_POWER_OF_TWO_SCALES) != 0;
    layer->activation = args->activation;
    layer->limit = args->limit == INFINITY ? 0 : args->limit;
    layer->alpha = args->alpha;
    layer->beta = args->beta;
    layer->linear_beta = args->linear_beta;
    return DG_OK;
}

static dg_status describe(const void *untyped, bool check_addresses, op_call *call) {
    const dg_moe_layer_args *args = untyped;
    const dg_experts *routed = &args->routed, *shared = &args->shared;
    layer_problem *layer = (layer_problem *)&call->problem;
    call->op = &moe_layer_op;
    layer->experts = routed->l1.data.shape[0];
    TRY(read_options(args, layer));
    TRY(read_tokens(args, layer));
    TRY(read_vectors(args, layer));
    TRY(read_mlp(layer, MLP_ROUTED, routed));
    if (is_given(shared))
        TRY(read_mlp(layer, MLP_SHARED, shared));
    layer_abbreviate(layer);

    const dg_tensor *const tensors[] = {&args->x,           &args->topk_idx,   &args->topk_weights, &args->y,
                                        &args->shared_gate, &args->expert_map, &routed->l1.data,    &routed->l2.data,
                                        &shared->l1.data,   &shared->l2.data,  &routed->l1_bias,    &routed->l2_bias,
                                        &shared->l1_bias,   &shared->l2_bias};
    for (int slot = LAYER_WEIGHTS; check_addresses && slot < LAYER_WEIGHTS + layer_linear_count(layer); slot++)
        TRY(tensor_expect_address(names[slot], tensors[slot], WEIGHTS_ALIGNMENT));
    return take_addresses(names, tensors, check_addresses, call);
}

const op_function moe_layer_function = {DG_FN_MOE_LAYER, "dg_moe_layer", sizeof(dg_moe_layer_args), names, describe};
