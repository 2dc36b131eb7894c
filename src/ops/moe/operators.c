/* moe_fp8 and moe_fp4: their fields and rules, and dg_mega_moe's arguments. */
#include "base/arith.h"
#include "base/error.h"
#include "base/sized_struct.h"
#include "ops/fields.h"
#include "ops/moe/peers.h"
#include "ops/moe/planner.h"
#include "ops/tensor.h"

#include <inttypes.h>
#include <math.h>

typedef moe_problem problem;

enum { VECTOR_BYTES = 16 };

static const char *const address_names[] = {"buffers[rank]", "l1_weights", "l1_scales", "l2_weights",
                                            "l2_scales",     "y",          "received",  NULL};
static const field_choice weight_orders[] = {{"packed", DG_E2M1X2_PACKED}, {"checkpoint", DG_E2M1X2}, {0}};

// clang-format off
#define FIELD(key, member, text, ...) {FIELD_AT(key, member, text), __VA_ARGS__}
#define SIZE(key, member, text, most) FIELD(key, member, text, .required = true, .min = 1, .max = (most))
#define LAYER_FIELDS \
    FIELD("tokens", tokens, "tokens on each rank", .required = true, .counts_rows = true, .max = MOE_MAX_TOKENS), \
    SIZE("experts", shape.experts, "experts of all ranks", MOE_MAX_EXPERTS), \
    SIZE("topk", shape.topk, "slots for each token", MOE_MAX_TOPK), \
    SIZE("hidden", shape.hidden, "width of a token", MOE_MAX_WIDTH), \
    SIZE("inter", shape.inter, "width between the linears", MOE_MAX_WIDTH), \
    FIELD("ranks", shape.ranks, "ranks that share the experts", .fallback = 1, .min = 1, .max = MOE_MAX_RANKS), \
    FIELD("max_tokens", shape.max_tokens, "room in the buffer; 0: enough", .max = MOE_MAX_TOKENS), \
    FIELD("limit", limit, "the clamp on gate and up", .kind = FIELD_REAL, .real_fallback = INFINITY), \
    FIELD("fast_math", fast_math, "allow a less exact SiLU", .kind = FIELD_FLAG, .max = 1, .fallback = 1), \
    FIELD("out", output_type, "type of y", CHOICE_OF(half_type_choices, DG_BF16)), \
    FIELD("deep_gemm_order", deep_gemm_order, "weights lie as engines store them for DeepGEMM", .kind = FIELD_FLAG, .max = 1)
// clang-format on

static const op_field fp8_fields[] = {LAYER_FIELDS, {0}};
static const op_field fp4_fields[] = {
    LAYER_FIELDS,
    FIELD("weights", weight_type, "order of the weights' codes", CHOICE_OF(weight_orders, DG_E2M1X2_PACKED)),
    {0}};

static void derive(moe_problem *moe) {
    moe->shape.mx = moe->weight_type != DG_E4M3;
    if (moe->shape.max_tokens == 0)
        moe->shape.max_tokens = moe_default_max_tokens(moe->tokens);
    moe->own_tokens = moe->tokens;
    moe->timeout_ms = MOE_DEFAULT_TIMEOUT_MS;
    moe->y_stride = moe->shape.hidden;
    for (int linear = 0; linear < 2; linear++) {
        const int64_t rows = moe_scale_rows(&moe->shape, linear);
        const int64_t blocks = MOE_SCALE_BLOCKS(moe_linear_k(&moe->shape, linear));
        const int64_t row_bytes = round_up(moe_weight_row_bytes(&moe->shape, linear, moe->weight_type), VECTOR_BYTES);
        moe->weight_strides[linear][0] = moe_linear_n(&moe->shape, linear) * row_bytes;
        moe->weight_strides[linear][1] = row_bytes;
        int64_t *strides = moe->scale_strides[linear];
        strides[0] = rows * blocks;
        strides[1] = moe->shape.mx ? 1 : blocks;
        strides[2] = moe->shape.mx ? rows : 1;
    }
}

static void derive_fp8(op_problem *any) {
    ((moe_problem *)any)->weight_type = DG_E4M3;
    derive((moe_problem *)any);
}

static void derive_fp4(op_problem *any) {
    derive((moe_problem *)any);
}

static dg_status check(const op_problem *any, const device_info *device) {
    const moe_problem *moe = as_moe(any);
    TRY(moe_shape_check(&moe->shape));
    TRY(moe_expect_tokens("tokens", moe->tokens, &moe->shape));
    if (!(moe->limit >= 0))
        return FAIL(DG_INVALID, "limit = %g: must be 0 or more", moe->limit);
    if (moe->deep_gemm_order && (moe->shape.hidden % 128 != 0 || moe->shape.inter % 128 != 0))
        return FAIL(DG_UNSUPPORTED,
                    "hidden = %" PRId64 " and inter = %" PRId64 ": must be multiples of 128 in DeepGEMM's order",
                    moe->shape.hidden, moe->shape.inter);
    return device->capability == 90 ? DG_OK : refuse_capability(device, "Mega MoE needs 9.0");
}

#define LAYER_OPERATOR(op_name, text, op_fields, op_derive)                                                            \
    {                                                                                                                  \
        .name = (op_name), .summary = (text), .fields = (op_fields), .config_names = gemm_config_names,                \
        .derive = (op_derive), .check = check, .candidates = moe_candidates, .plan = moe_plan                          \
    }

const op_definition moe_fp8_op = LAYER_OPERATOR("moe_fp8", "Mega MoE with E4M3 weights", fp8_fields, derive_fp8);
const op_definition moe_fp4_op = LAYER_OPERATOR("moe_fp4", "Mega MoE with MXFP4 weights", fp4_fields, derive_fp4);

static dg_status read_options(const dg_mega_moe_args *args, moe_problem *moe) {
    TRY(expect_known_options(args->flags, DG_MOE_CLAMP | DG_MOE_FAST_MATH | DG_MOE_DEEP_GEMM_ORDER, 0));
    TRY(sized_struct_expect_reserved("args", args->reserved));
    TRY(moe_expect_peers(&moe->shape, args->rank, args->first_expert, args->timeout_ms));
    TRY(moe_expect_tokens("expected_tokens", args->expected_tokens, &moe->shape));
    moe->rank = args->rank;
    moe->first_expert = args->first_expert;
    moe->timeout_ms = args->timeout_ms ? args->timeout_ms : MOE_DEFAULT_TIMEOUT_MS;
    moe->fast_math = (args->flags & DG_MOE_FAST_MATH) != 0;
    moe->limit = args->flags & DG_MOE_CLAMP ? args->limit : INFINITY;
    return DG_OK;
}

/* In DeepGEMM's order the buffer is one for E4M3, and only the weights tell their type. */
static dg_status read_order(const dg_mega_moe_args *args, moe_problem *moe) {
    moe->deep_gemm_order = (args->flags & DG_MOE_DEEP_GEMM_ORDER) != 0;
    if (!moe->deep_gemm_order)
        return DG_OK;
    if (moe->shape.mx)
        return FAIL(DG_INVALID, "shape.weight_type is %s: must be E4M3 in DeepGEMM's order, whatever the weights",
                    dtype_name(args->shape.weight_type));
    moe->shape.mx = args->l1_weights.dtype == DG_E2M1X2 || args->l1_weights.dtype == DG_E2M1X2_PACKED;
    return DG_OK;
}

static dg_status expect_matrices(int slot, const dg_tensor *tensor, uint32_t dtypes, const int64_t shape[3],
                                 const char *const meanings[3]) {
    TRY(tensor_expect(address_names[slot], tensor, dtypes, 3));
    for (int dim = 0; dim < 3; dim++)
        TRY(tensor_expect_extent(address_names[slot], tensor, dim, shape[dim], meanings[dim]));
    return DG_OK;
}

static dg_status read_linear(int linear, const dg_tensor *weights, const dg_tensor *scales, moe_problem *moe) {
    static const char *const meanings[2][2][2][3] = {
        {{{"E / R", "2 I", "H"}, {"E / R", "2 I / 128, rounded up", "H / 128, rounded up"}},
         {{"E / R", "2 I", "H / 2"}, {"E / R", "2 I", "H / 128, rounded up"}}},
        {{{"E / R", "H", "I"}, {"E / R", "H / 128, rounded up", "I / 128, rounded up"}},
         {{"E / R", "H", "I / 2, rounded up to 16 if packed"}, {"E / R", "H", "I / 128, rounded up"}}}};
    const moe_shape *shape = &moe->shape;
    const int slot = MOE_L1_WEIGHTS + 2 * linear;
    const int64_t experts = shape->experts / shape->ranks, n = moe_linear_n(shape, linear);
    const int64_t k = moe_linear_k(shape, linear), row_bytes = moe_weight_row_bytes(shape, linear, weights->dtype);
    const uint32_t either_order = DTYPE_BIT(DG_E2M1X2) | DTYPE_BIT(DG_E2M1X2_PACKED);
    const uint32_t types = linear == 1 ? DTYPE_BIT(moe->weight_type) : shape->mx ? either_order : DTYPE_BIT(DG_E4M3);
    TRY(expect_matrices(slot, weights, types, (int64_t[]){experts, n, row_bytes}, meanings[linear][shape->mx][0]));
    moe->weight_type = weights->dtype;
    TRY(tensor_expect_strides(address_names[slot], weights, 2, VECTOR_BYTES));
    moe->weight_strides[linear][0] = tensor_stride(weights, 0, n * weights->stride[1]);
    moe->weight_strides[linear][1] = weights->stride[1];
    if (moe->deep_gemm_order && linear == 0 && moe->weight_strides[0][0] != n * weights->stride[1])
        return FAIL(DG_UNSUPPORTED, "l1_weights.stride[0] = %" PRId64 ": must be %" PRId64 " in DeepGEMM's order",
                    weights->stride[0], n * weights->stride[1]);

    TRY(expect_matrices(slot + 1, scales, DTYPE_BIT(shape->mx ? DG_UE8M0X4 : DG_FP32),
                        (int64_t[]){experts, moe_scale_rows(shape, linear), MOE_SCALE_BLOCKS(k)},
                        meanings[linear][shape->mx][1]));
    for (int dim = 0; dim < 3; dim++)
        moe->scale_strides[linear][dim] = tensor_stride(scales, dim, 0);
    return DG_OK;
}

static dg_status read_outputs(const dg_mega_moe_args *args, moe_problem *moe) {
    TRY(tensor_expect("y", &args->y, HALF_TYPES, 2));
    TRY(moe_expect_tokens("y.shape[0]", args->y.shape[0], &moe->shape));
    TRY(tensor_expect_extent("y", &args->y, 1, moe->shape.hidden, "H"));
    TRY(tensor_expect_strides("y", &args->y, 1, VECTOR_BYTES));
    TRY(tensor_expect_no_overlap("y", &args->y));
    moe->output_type = args->y.dtype;
    moe->own_tokens = args->y.shape[0];
    moe->tokens = args->expected_tokens ? args->expected_tokens : moe->own_tokens;
    moe->y_stride = tensor_stride(&args->y, 0, moe->shape.hidden);
    return moe_expect_received(&moe->shape, &args->received);
}

static dg_status describe(const void *untyped, bool check_addresses, op_call *call) {
    const dg_mega_moe_args *args = untyped;
    moe_problem *moe = (moe_problem *)&call->problem;
    TRY(moe_shape_read(&args->shape, &moe->shape));
    if (moe->shape.token_type != DG_NONE)
        return FAIL(DG_INVALID, "shape.weight_type is %s: a buffer of 16-bit tokens is for dg_moe_dispatch",
                    dtype_name(moe->shape.token_type));
    TRY(read_options(args, moe));
    TRY(read_order(args, moe));
    TRY(read_linear(0, &args->l1_weights, &args->l1_scales, moe));
    TRY(read_linear(1, &args->l2_weights, &args->l2_scales, moe));
    TRY(read_outputs(args, moe));
    call->op = moe->shape.mx ? &moe_fp4_op : &moe_fp8_op;
    if (!check_addresses || moe_is_empty(moe))
        return DG_OK;

    TRY(moe_read_buffers(args->buffers, moe->shape.ranks, moe->rank, moe->distances));
    call->addresses[MOE_BUFFER] = args->buffers[args->rank];
    const dg_tensor *const tensors[] = {
        NULL, &args->l1_weights, &args->l1_scales, &args->l2_weights, &args->l2_scales, &args->y, &args->received};
    for (int slot = MOE_L1_WEIGHTS; slot < COUNT_OF(tensors); slot++) {
        const bool vectors = slot == MOE_L1_WEIGHTS || slot == MOE_L2_WEIGHTS || slot == MOE_Y;
        if (!tensor_present(tensors[slot]) || tensor_empty(tensors[slot]))
            continue;
        TRY(tensor_expect_address(address_names[slot], tensors[slot], vectors ? VECTOR_BYTES : 4));
        call->addresses[slot] = tensors[slot]->data;
    }
    return DG_OK;
}

const op_function mega_moe_function = {DG_FN_MEGA_MOE, "dg_mega_moe", sizeof(dg_mega_moe_args), address_names,
                                       describe};
