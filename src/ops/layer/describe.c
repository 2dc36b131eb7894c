/* From dg_moe_layer's arguments to a problem. */
#include "base/error.h"
#include "ops/gemm/describe_weights.h"
#include "ops/layer/read_linears.h"
#include "ops/tensor.h"

// clang-format off
#define FOR_EACH_LINEAR(suffix) "routed.l1" suffix, "routed.l2" suffix, "shared.l1" suffix, "shared.l2" suffix
static const char *const names[] = {"x", "topk_idx", "topk_weights", "y", "shared_gate", "expert_map",
                                    FOR_EACH_LINEAR(".data"), FOR_EACH_LINEAR("_bias"), NULL};
static const layer_names linear_names = {names, {FOR_EACH_LINEAR(".format")}, {"routed", "shared"}};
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

static bool is_given(const dg_experts *experts) {
    return gemm_given_weights(&experts->l1) || gemm_given_weights(&experts->l2) || tensor_present(&experts->l1_bias) ||
           tensor_present(&experts->l2_bias);
}

static dg_status describe(const void *untyped, bool check_addresses, op_call *call) {
    const dg_moe_layer_args *args = untyped;
    const dg_experts *routed = &args->routed, *shared = &args->shared;
    layer_problem *layer = (layer_problem *)&call->problem;
    call->op = &moe_layer_op;
    layer->experts = routed->l1.data.shape[0];
    if (layer->experts == 0 && routed->l1.data.ndim == 2)
        return FAIL(DG_INVALID, "routed.l1.data.shape[0] = 0: must be at least 1");
    layer->experts += layer->experts == 0; /* So that it is no dense layer, and its rank is refused. */
    TRY(expect_known_options(args->flags, LAYER_COMMON_FLAGS | DG_LAYER_WEIGHTS_ON_INPUT, args->reserved));
    TRY(layer_read_activation(layer, args->flags, args->activation,
                              (const float[]){args->limit, args->alpha, args->beta, args->linear_beta}));
    layer->weights_on_input = (args->flags & DG_LAYER_WEIGHTS_ON_INPUT) != 0;
    TRY(read_tokens(args, layer));
    TRY(read_vectors(args, layer));
    TRY(layer_read_mlp(layer, MLP_ROUTED, routed, &linear_names));
    if (is_given(shared))
        TRY(layer_read_mlp(layer, MLP_SHARED, shared, &linear_names));
    layer_abbreviate(layer);

    const dg_tensor *const tensors[] = {&args->x,           &args->topk_idx,   &args->topk_weights, &args->y,
                                        &args->shared_gate, &args->expert_map, &routed->l1.data,    &routed->l2.data,
                                        &shared->l1.data,   &shared->l2.data,  &routed->l1_bias,    &routed->l2_bias,
                                        &shared->l1_bias,   &shared->l2_bias};
    for (int slot = LAYER_WEIGHTS; check_addresses && slot < LAYER_WEIGHTS + layer_linear_count(layer); slot++)
        TRY(tensor_expect_address(names[slot], tensors[slot], LAYER_WEIGHTS_ALIGNMENT));
    return take_addresses(names, tensors, check_addresses, call);
}

const op_function moe_layer_function = {DG_FN_MOE_LAYER, "dg_moe_layer", sizeof(dg_moe_layer_args), names, describe};
