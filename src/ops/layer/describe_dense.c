/* From dg_linear's arguments to a problem. */
#include "base/arith.h"
#include "base/error.h"
#include "ops/gemm/describe_weights.h"
#include "ops/layer/read_linears.h"
#include "ops/tensor.h"

#include <inttypes.h>

enum { TMA_ALIGNMENT = 16, ALIGNED_COLUMNS = 8, SCALE_BLOCK_VALUES = 128 };

// clang-format off
#define FOR_EACH_LINEAR(suffix) "linears.l1" suffix, "linears.l2" suffix, "", ""
static const char *const names[] = {"x", "y_scale", "", "y", "", "", FOR_EACH_LINEAR(".data"), FOR_EACH_LINEAR("_bias"), NULL};
static const layer_names linear_names = {names, {FOR_EACH_LINEAR(".format")}, {"linears"}};
// clang-format on

static dg_status read_options(const dg_linear_args *args, layer_problem *layer) {
    TRY(expect_known_options(args->flags, LAYER_COMMON_FLAGS | DG_LINEAR_ACTIVATED | DG_LINEAR_CONSTANT_WEIGHTS,
                             args->reserved));
    TRY(layer_read_activation(layer, args->flags, args->activation,
                              (const float[]){args->limit, args->alpha, args->beta, args->linear_beta}));
    layer->has_constant_weights = (args->flags & DG_LINEAR_CONSTANT_WEIGHTS) != 0;
    layer->ends_early = !gemm_given_weights(&args->linears.l2) && !tensor_present(&args->linears.l2_bias);
    if (args->flags & DG_LINEAR_ACTIVATED)
        return DG_OK;
    if (args->activation != 0 || layer->gating != GATING_HALVES)
        return FAIL(DG_INVALID, "activation = %d, flags = 0x%x: an activation and its gating need DG_LINEAR_ACTIVATED",
                    args->activation, args->flags);
    layer->activation = EXPERT_IDENTITY;
    layer->gating = GATING_NONE;
    return DG_OK;
}

static dg_status read_y(const dg_linear_args *args, layer_problem *layer) {
    const dg_tensor *scales = &args->y_scale;
    const int64_t columns = layer_y_columns(layer), blocks = ceil_div(columns, SCALE_BLOCK_VALUES);
    TRY(tensor_expect_rows("y", &args->y, DTYPE_BIT(layer->type) | (layer->ends_early ? DTYPE_BIT(DG_E4M3) : 0),
                           layer->tokens, "M, from x"));
    TRY(tensor_expect_extent("y", &args->y, 1, columns, layer->ends_early ? "N, from the weights" : "K, from x"));
    TRY(tensor_expect_no_overlap("y", &args->y));
    layer->y_stride = tensor_stride(&args->y, 0, columns);
    if (args->y.dtype != DG_E4M3)
        return tensor_present(scales) ? FAIL(DG_INVALID, "y_scale is given: needs an E4M3 y") : DG_OK;
    TRY(tensor_expect("y_scale", scales, DTYPE_BIT(DG_FP32), 2));
    TRY(tensor_expect_extent("y_scale", scales, 0, layer->tokens, "M, from x"));
    if (scales->shape[1] != 1)
        TRY(tensor_expect_extent("y_scale", scales, 1, blocks, "N / 128, rounded up; or 1"));
    layer->y_scale_k = scales->shape[1] == blocks ? SCALE_BLOCK_VALUES : ROW_SCALE;
    for (int dim = 0; dim < 2; dim++)
        layer->y_scale_strides[dim] = tensor_stride(scales, dim, 0);
    return tensor_expect_no_overlap("y_scale", scales);
}

/* As in dg_gemm, for a tensor that the GEMM itself reads or writes. */
static dg_status expect_aligned(int slot, const dg_tensor *tensor, bool check_address) {
    if (tensor->shape[1] % ALIGNED_COLUMNS != 0)
        return DG_OK;
    TRY(tensor_expect_strides(names[slot], tensor, 1, TMA_ALIGNMENT));
    return check_address ? tensor_expect_address(names[slot], tensor, TMA_ALIGNMENT) : DG_OK;
}

static dg_status describe(const void *untyped, bool check_addresses, op_call *call) {
    const dg_linear_args *args = untyped;
    const dg_experts *linears = &args->linears;
    layer_problem *layer = (layer_problem *)&call->problem;
    call->op = &linear_op;
    TRY(read_options(args, layer));
    TRY(tensor_expect_rows("x", &args->x, HALF_TYPES, args->x.shape[0], "M"));
    layer->tokens = args->x.shape[0];
    layer->hidden = args->x.shape[1];
    layer->type = args->x.dtype;
    layer->x_stride = tensor_stride(&args->x, 0, layer->hidden);
    TRY(layer_read_mlp(layer, 0, linears, &linear_names));
    layer_abbreviate(layer);
    TRY(read_y(args, layer));
    if (layer_reads_x(layer, LINEAR_1))
        TRY(expect_aligned(LAYER_X, &args->x, check_addresses));
    if (layer_writes_y(layer, layer_linear_count(layer) - 1))
        TRY(expect_aligned(LAYER_Y, &args->y, check_addresses));

    const dg_tensor none = {0};
    const dg_tensor *const tensors[] = {&args->x,
                                        &args->y_scale,
                                        &none,
                                        &args->y,
                                        &none,
                                        &none,
                                        &linears->l1.data,
                                        &linears->l2.data,
                                        &none,
                                        &none,
                                        &linears->l1_bias,
                                        &linears->l2_bias,
                                        &none,
                                        &none};
    for (int slot = LAYER_WEIGHTS; check_addresses && slot < LAYER_WEIGHTS + layer_linear_count(layer); slot++)
        TRY(tensor_expect_address(names[slot], tensors[slot], LAYER_WEIGHTS_ALIGNMENT));
    return take_addresses(names, tensors, check_addresses, call);
}

const op_function linear_function = {DG_FN_LINEAR, "dg_linear", sizeof(dg_linear_args), names, describe};
