/* moe_load_tokens: converts tokens into a buffer. */
#include "base/arith.h"
#include "base/error.h"
#include "ops/moe/problems.h"
#include "ops/token/common.h"

typedef moe_load_problem problem;

enum { SLOT_BUFFER, SLOT_X, SLOT_IDS, SLOT_WEIGHTS, VALUES = 8, X_ALIGNMENT = 16 };
static const char *const address_names[] = {"buffer", "x", "topk_idx", "topk_weights", NULL};
static const field_choice weight_choices[] = {
    {"fp8", DG_E4M3}, {"fp4", DG_E2M1X2}, {"bf16", DG_BF16}, {"fp16", DG_FP16}, {0}};

static const op_field fields[] = {
    {FIELD_AT("tokens", tokens, "tokens to load"), .required = true, .counts_rows = true, .max = MOE_MAX_TOKENS},
    {FIELD_AT("topk", shape.topk, "slots for each token"), .required = true, .min = 1, .max = MOE_MAX_TOPK},
    {FIELD_AT("hidden", shape.hidden, "width of a token"), .required = true, .min = 1, .max = MOE_MAX_WIDTH},
    {FIELD_AT("weights", weight_type, "the layer's weights, or the type in which tokens travel"), .required = true,
     CHOICE_OF(weight_choices, DG_E4M3)},
    {FIELD_AT("type", input_type, "type of the tokens"), CHOICE_OF(float_type_choices, DG_BF16)},
    {FIELD_AT("ids", id_type, "type of the ids"), CHOICE_OF(index_type_choices, DG_INT64)},
    {0}};

/* Fills in the rest of the shape with its least values: it only moves the views, and changes no kernel. */
static void derive(op_problem *any) {
    problem *load = (problem *)any;
    load->shape.ranks = load->shape.experts = 1;
    load->shape.mx = load->weight_type == DG_E2M1X2;
    load->shape.token_type = DTYPE_BIT(load->weight_type) & HALF_TYPES ? load->weight_type : DG_NONE;
    load->shape.inter = load->shape.token_type ? 0 : 128;
    load->shape.max_tokens = moe_default_max_tokens(load->tokens);
    load->x_stride = load->shape.hidden * dtype_bytes(load->input_type);
    load->ids_stride = load->shape.topk * dtype_bytes(load->id_type);
    load->weights_stride = load->shape.topk * (int64_t)sizeof(float);
}

static dg_status check(const op_problem *any, const device_info *device) {
    TRY(moe_shape_check(&((const problem *)any)->shape));
    return expect_capability(device);
}

static void candidates(const op_problem *any, const device_info *device, config_sink *sink) {
    (void)any, (void)device;
    offer_launch(sink, TOKEN_MAX_THREADS, VALUES);
}

static void make_plan(const op_problem *any, const device_info *device, const op_config *config, op_plan *plan) {
    const problem *load = (const problem *)any;
    (void)device;
    if (load->tokens == 0)
        return;
    plan_step *step = add_token_step(plan, moe_load_tokens_op.name, "moe/load_tokens.cuh", config,
                                     load->tokens * moe_pool_row_bytes(load->shape.hidden) / VALUES);
    step_add_constant(step, "INPUT_TYPE", load->input_type);
    step_add_constant(step, "TOKEN_TYPE", load->shape.token_type ? load->shape.token_type : DG_E4M3);
    step_add_constant(step, "ID_BYTES", dtype_bytes(load->id_type));
    step_add_constant(step, "TOPK", load->shape.topk);
    step_add_constant(step, "HIDDEN", load->shape.hidden);
    step_add_constant(step, "MX_SCALES", load->shape.mx);
    step_add_constant(step, "VALUES", VALUES);
    const LoadTokensParams params = {.layout = moe_lay_out(&load->shape),
                                     .x_stride = load->x_stride,
                                     .ids_stride = load->ids_stride,
                                     .weights_stride = load->weights_stride,
                                     .tokens = (unsigned)load->tokens};
    step_set_params(step, &params, sizeof params);
    step_bind_address(step, offsetof(LoadTokensParams, buffer), SLOT_BUFFER, 0);
    step_bind_address(step, offsetof(LoadTokensParams, x), SLOT_X, 0);
    step_bind_address(step, offsetof(LoadTokensParams, ids), SLOT_IDS, 0);
    step_bind_address(step, offsetof(LoadTokensParams, weights), SLOT_WEIGHTS, 0);
}

const op_definition moe_load_tokens_op = {.name = "moe_load_tokens",
                                          .summary = "Converts tokens into a Mega MoE buffer, with their routing",
                                          .fields = fields,
                                          .config_names = token_config_names,
                                          .derive = derive,
                                          .check = check,
                                          .candidates = candidates,
                                          .plan = make_plan};

static dg_status expect_routing(const char *name, const dg_tensor *tensor, uint32_t dtypes, const problem *load) {
    TRY(tensor_expect_rows(name, tensor, dtypes, load->tokens, "T, from x"));
    return tensor_expect_extent(name, tensor, 1, load->shape.topk, "topk");
}

static dg_status describe(const void *any_args, bool check_addresses, op_call *call) {
    const dg_moe_load_tokens_args *args = any_args;
    problem *load = (problem *)&call->problem;
    TRY(expect_known_options(args->flags, 0, 0));
    TRY(moe_shape_read(&args->shape, &load->shape));
    TRY(tensor_expect("x", &args->x, FLOAT_TYPES, 2));
    load->tokens = args->x.shape[0];
    TRY(moe_expect_tokens("x.shape[0]", load->tokens, &load->shape));
    TRY(tensor_expect_extent("x", &args->x, 1, load->shape.hidden, "H"));
    TRY(tensor_expect_strides("x", &args->x, 1, X_ALIGNMENT));
    TRY(expect_routing("topk_idx", &args->topk_idx, INDEX_TYPES, load));
    TRY(expect_routing("topk_weights", &args->topk_weights, DTYPE_BIT(DG_FP32), load));

    call->op = &moe_load_tokens_op;
    load->weight_type = moe_shape_for_api(&load->shape).weight_type;
    load->input_type = args->x.dtype;
    load->id_type = args->topk_idx.dtype;
    load->x_stride = tensor_stride_bytes(&args->x, 0);
    load->ids_stride = tensor_stride_bytes(&args->topk_idx, 0);
    load->weights_stride = tensor_stride_bytes(&args->topk_weights, 0);
    check_addresses &= load->tokens > 0;
    if (check_addresses) {
        TRY(moe_expect_buffer("buffer", args->buffer));
        TRY(tensor_expect_address("x", &args->x, X_ALIGNMENT));
    }
    const dg_tensor buffer = {args->buffer, DG_UINT8, 1, {1}, {1}};
    const dg_tensor *const tensors[] = {&buffer, &args->x, &args->topk_idx, &args->topk_weights};
    return take_addresses(address_names, tensors, check_addresses, call);
}

const op_function moe_load_tokens_function = {DG_FN_MOE_LOAD_TOKENS, "dg_moe_load_tokens",
                                              sizeof(dg_moe_load_tokens_args), address_names, describe};
