/* moe_dispatch and moe_combine: their fields, arguments and launches. */
#include "base/arith.h"
#include "base/error.h"
#include "ops/fields.h"
#include "ops/moe/peers.h"
#include "ops/moe/problems.h"
#include "ops/tensor.h"

#include <inttypes.h>
#include <string.h>

typedef moe_exchange_problem problem;

enum { SLOT_Y = MOE_BUFFER + 1, SLOT_SHARED, SLOT_SHARED_GATE, SLOT_RECEIVED };
enum { VECTOR_BYTES = 16, LEAST_THREADS = 128 };

static const char *const names[] = {"buffers[rank]", "y", "shared", "shared_gate", "received", NULL};
static const char *const config_names[] = {"threads", NULL};

// clang-format off
#define SIZE(key, member, text, most) {FIELD_AT(key, member, text), .required = true, .min = 1, .max = (most)}
static const op_field fields[] = {
    {FIELD_AT("tokens", most_tokens, "the most tokens on any rank"), .required = true, .counts_rows = true, .max = MOE_MAX_TOKENS},
    SIZE("experts", shape.experts, "experts of all ranks", MOE_MAX_EXPERTS),
    SIZE("topk", shape.topk, "slots for each token", MOE_MAX_TOPK),
    SIZE("hidden", shape.hidden, "width of a token", MOE_MAX_WIDTH),
    {FIELD_AT("ranks", shape.ranks, "ranks that share the experts"), .fallback = 1, .min = 1, .max = MOE_MAX_RANKS},
    {FIELD_AT("type", shape.token_type, "type of the tokens"), CHOICE_OF(half_type_choices, DG_BF16)},
    {0}};
// clang-format on

static void derive(op_problem *any) {
    problem *exchange = (problem *)any;
    exchange->shape.max_tokens = moe_default_max_tokens(exchange->most_tokens);
    exchange->own_tokens = exchange->most_tokens;
    exchange->timeout_ms = MOE_DEFAULT_TIMEOUT_MS;
    exchange->y_stride = exchange->shared_stride = 2 * exchange->shape.hidden;
}

static dg_status check(const op_problem *any, const device_info *device) {
    const problem *exchange = (const problem *)any;
    TRY(moe_shape_check(&exchange->shape));
    TRY(moe_expect_tokens("tokens", exchange->most_tokens, &exchange->shape));
    return device->capability == 90 ? DG_OK : refuse_capability(device, "Mega MoE needs 9.0");
}

/* The whole warps that take a token in the fewest pieces. */
static int64_t team_size(const problem *exchange) {
    const int64_t runs = 2 * exchange->shape.hidden / VECTOR_BYTES;
    return round_up(ceil_div(runs, ceil_div(runs, MOE_COMBINE_THREADS)), 32);
}

static int64_t dispatch_threads(const problem *exchange) {
    const moe_shape *shape = &exchange->shape;
    return 32 * shape->ranks * exchange->most_tokens * ceil_div(2 * shape->hidden, MOE_SEGMENT_BYTES);
}

/* Blocks wait for the other ranks, so they keep to the SM budget. They grow once each SM has one. */
static void offer_threads(config_sink *sink, const device_info *device, int64_t all, int64_t unit) {
    const int64_t units = min64(ceil_div(max64(all, 1), unit * device->sm_budget), MOE_COMBINE_THREADS / unit);
    sink->add(sink, &(op_config){{(int32_t)(units * unit)}}, 0);
}

static void dispatch_candidates(const op_problem *any, const device_info *device, config_sink *sink) {
    offer_threads(sink, device, dispatch_threads((const problem *)any), LEAST_THREADS);
}

static void combine_candidates(const op_problem *any, const device_info *device, config_sink *sink) {
    const problem *exchange = (const problem *)any;
    offer_threads(sink, device, exchange->own_tokens * team_size(exchange), team_size(exchange));
}

static void add_step(op_plan *plan, const problem *exchange, const device_info *device, int64_t threads,
                     bool combines) {
    const moe_shape *shape = &exchange->shape;
    ExchangeParams params = {.call = {.layout = moe_lay_out(shape),
                                      .timeout_ns = exchange->timeout_ms * 1000000,
                                      .rank = (int)exchange->rank,
                                      .tokens = (int)exchange->own_tokens,
                                      .first_expert = (int)exchange->first_expert,
                                      .fingerprint = moe_fingerprint(shape) + (unsigned)exchange->most_tokens},
                             .shared_stride = exchange->shared_stride,
                             .y_stride = exchange->y_stride,
                             .most_tokens = (unsigned)exchange->most_tokens,
                             .team_size = (unsigned)team_size(exchange)};
    memcpy(params.call.distances, exchange->distances, sizeof exchange->distances);
    const int64_t all = combines ? exchange->own_tokens * params.team_size : dispatch_threads(exchange);
    plan_step *step = plan_add_step(plan, combines ? "dg_moe_combine_ranks" : "dg_moe_dispatch");
    step->threads = (uint32_t)threads;
    step->grid[0] = (uint32_t)min64(ceil_div(max64(all, 1), threads), device->sm_budget);
    step_add_template(step, "moe/exchange.cuh");
    step_add_constant(step, "TYPE", shape->token_type);
    step_add_constant(step, "COMBINES", combines);
    moe_add_buffer(step, shape, offsetof(ExchangeParams, call));
    step_set_params(step, &params, sizeof params);
    step_bind_address(step, offsetof(ExchangeParams, received), SLOT_RECEIVED, 0);
    step_bind_address(step, offsetof(ExchangeParams, shared), SLOT_SHARED, 0);
    step_bind_address(step, offsetof(ExchangeParams, shared_gate), SLOT_SHARED_GATE, 0);
    step_bind_address(step, offsetof(ExchangeParams, y), SLOT_Y, 0);
    if (combines)
        step_bind_address(step, offsetof(ExchangeParams, faults), SLOT_FAULT_BOARD, 0);
}

static void dispatch_plan(const op_problem *any, const device_info *device, const op_config *config, op_plan *plan) {
    add_step(plan, (const problem *)any, device, config->values[0], false);
}

static void combine_plan(const op_problem *any, const device_info *device, const op_config *config, op_plan *plan) {
    add_step(plan, (const problem *)any, device, config->values[0], true);
}

#define EXCHANGE_OPERATOR(verb, text)                                                                                  \
    {                                                                                                                  \
        .name = "moe_" #verb, .summary = (text), .fields = fields, .config_names = config_names, .derive = derive,     \
        .check = check, .candidates = verb##_candidates, .plan = verb##_plan                                           \
    }

const op_definition moe_dispatch_op = EXCHANGE_OPERATOR(dispatch, "Brings 16-bit tokens to their experts' ranks");
const op_definition moe_combine_op = EXCHANGE_OPERATOR(combine, "Adds up the ranks' results for each token");

static dg_status read_rows(int slot, const dg_tensor *tensor, const problem *exchange, int64_t *stride) {
    TRY(tensor_expect_rows(names[slot], tensor, DTYPE_BIT(exchange->shape.token_type), exchange->own_tokens,
                           "T, from y"));
    TRY(tensor_expect_extent(names[slot], tensor, 1, exchange->shape.hidden, "H"));
    *stride = tensor_stride_bytes(tensor, 0);
    return tensor_expect_strides(names[slot], tensor, 1, VECTOR_BYTES);
}

static dg_status read_tensors(const dg_moe_exchange_args *args, problem *exchange) {
    exchange->own_tokens = args->y.shape[0];
    TRY(read_rows(SLOT_Y, &args->y, exchange, &exchange->y_stride));
    TRY(tensor_expect_no_overlap("y", &args->y));
    if (exchange->own_tokens > exchange->most_tokens)
        return FAIL(DG_INVALID, "y.shape[0] = %" PRId64 ": may be at most %s = %" PRId64, exchange->own_tokens,
                    args->most_tokens ? "most_tokens" : "max_tokens", exchange->most_tokens);
    if (tensor_present(&args->shared))
        TRY(read_rows(SLOT_SHARED, &args->shared, exchange, &exchange->shared_stride));
    if (tensor_present(&args->shared_gate)) {
        if (!tensor_present(&args->shared))
            return FAIL(DG_INVALID, "shared_gate is given: needs shared");
        TRY(tensor_expect("shared_gate", &args->shared_gate, DTYPE_BIT(exchange->shape.token_type), 1));
        TRY(tensor_expect_extent("shared_gate", &args->shared_gate, 0, exchange->shape.hidden, "H"));
        TRY(tensor_expect_strides("shared_gate", &args->shared_gate, 0, 1));
    }
    return moe_expect_received(&exchange->shape, &args->received);
}

static dg_status describe(const dg_moe_exchange_args *args, bool check_addresses, op_call *call) {
    problem *exchange = (problem *)&call->problem;
    TRY(expect_known_options(args->flags, 0, 0));
    TRY(moe_shape_read(&args->shape, &exchange->shape));
    if (exchange->shape.token_type == DG_NONE)
        return FAIL(DG_INVALID, "shape.weight_type is %s: must be the tokens' type, BF16 or FP16",
                    dtype_name(args->shape.weight_type));
    TRY(moe_expect_peers(&exchange->shape, args->rank, args->first_expert, args->timeout_ms));
    TRY(moe_expect_tokens("most_tokens", args->most_tokens, &exchange->shape));
    exchange->most_tokens = args->most_tokens ? args->most_tokens : exchange->shape.max_tokens;
    exchange->rank = args->rank;
    exchange->first_expert = args->first_expert;
    exchange->timeout_ms = args->timeout_ms ? args->timeout_ms : MOE_DEFAULT_TIMEOUT_MS;
    TRY(read_tensors(args, exchange));
    if (!check_addresses)
        return DG_OK;

    TRY(moe_read_buffers(args->buffers, exchange->shape.ranks, args->rank, exchange->distances));
    const dg_tensor buffer = {args->buffers[args->rank], DG_UINT8, 1, {1}, {1}};
    const dg_tensor *const tensors[] = {&buffer, &args->y, &args->shared, &args->shared_gate, &args->received};
    for (int slot = SLOT_Y; slot < SLOT_RECEIVED; slot++)
        if (tensor_present(tensors[slot]))
            TRY(tensor_expect_address(names[slot], tensors[slot], VECTOR_BYTES));
    return take_addresses(names, tensors, true, call);
}

static dg_status describe_dispatch(const void *args, bool check_addresses, op_call *call) {
    call->op = &moe_dispatch_op;
    return describe(args, check_addresses, call);
}

static dg_status describe_combine(const void *args, bool check_addresses, op_call *call) {
    call->op = &moe_combine_op;
    return describe(args, check_addresses, call);
}

const op_function moe_dispatch_function = {DG_FN_MOE_DISPATCH, "dg_moe_dispatch", sizeof(dg_moe_exchange_args), names,
                                           describe_dispatch};
const op_function moe_combine_function = {DG_FN_MOE_COMBINE, "dg_moe_combine", sizeof(dg_moe_exchange_args), names,
                                          describe_combine};
