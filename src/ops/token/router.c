/* moe_router: one kernel for a few tokens, and otherwise the GEMM and the gate that a caller could launch.
 *
 * Its configs are that GEMM's. Those of the one kernel have only a tile, and no warpgroups. */
#include "base/arith.h"
#include "base/error.h"
#include "dgjit/gemm.h"
#include "ops/gemm/planner.h"
#include "ops/token/gate.h"

#include <float.h>
#include <inttypes.h>

extern const op_function gemm_function;

typedef router_problem problem;

enum { MAX_HIDDEN = 1 << 20, ALIGNMENT = 16, FEW_TOKENS = 64, FEW_SPLITS = 16, DERIVED_VOCABULARY = 1000 };
static const char *const address_names[] = {"logits",     "bias",          "weights",   "ids",          "x", "router",
                                            "logit_bias", "expert_scales", "token_ids", "expert_table", NULL};

static const field_choice optional_index_choices[] = {{"int32", DG_INT32}, {"int64", DG_INT64}, {"none", DG_NONE}, {0}};

static const op_field fields[] = {
    GATE_SIZE_FIELDS,
    {FIELD_AT("hidden", hidden, "values in a token"), .required = true, .min = 1, .max = MAX_HIDDEN},
    {FIELD_AT("type", input_type, "type of the tokens and the router"), CHOICE_OF(half_type_choices, DG_BF16)},
    {FIELD_AT("constant", is_constant, "nothing writes the router"), .kind = FIELD_FLAG},
    GATE_RULE_FIELDS,
    {GATE_FIELD("logit_bias", logit_bias_type, "type of the logits' bias"), CHOICE_OF(optional_float_choices, DG_NONE)},
    {GATE_FIELD("softcap", softcap, "the bound on logits, or 0 for none"), .kind = FIELD_REAL},
    {GATE_FIELD("rank_logits", ranks_logits, "rank experts by logit, not by score"), .kind = FIELD_FLAG},
    {GATE_FIELD("scales", scale_type, "type of the experts' scales"), CHOICE_OF(optional_float_choices, DG_NONE)},
    {GATE_FIELD("token_ids", token_id_type, "type of the tokens' ids"), CHOICE_OF(optional_index_choices, DG_NONE)},
    {GATE_FIELD("table", table_type, "type of the table of experts"), CHOICE_OF(optional_index_choices, DG_NONE)},
    {GATE_FIELD("logits", copies_logits, "write the logits too"), .kind = FIELD_FLAG},
    {0}};

/* Of the logits in the workspace. */
static int64_t logits_stride(int64_t experts) {
    return round_up(experts * dtype_bytes(DG_FP32), ALIGNMENT);
}

static void derive(op_problem *any) {
    problem *router = (problem *)any;
    gate_problem *gate = &router->gate;
    gate->logit_type = DG_FP32;
    moe_gate_op.derive(any);
    gate->copy_stride = gate->logits_stride;
    gate->logits_stride = logits_stride(gate->experts);
    gate->vocabulary = gate->table_type == DG_NONE ? 0 : DERIVED_VOCABULARY;
    gate->token_ids_stride = dtype_bytes(gate->token_id_type);
    gate->table_stride = (gate->topk - gate->shared) * dtype_bytes(gate->table_type);
    router->x_stride = router->router_stride = router->hidden * dtype_bytes(router->input_type);
}

static dg_tensor matrix(int64_t dtype, int64_t rows, int64_t columns, int64_t stride_bytes) {
    return (dg_tensor){NULL, (int32_t)dtype, 2, {rows, columns}, {stride_bytes / dtype_bytes(dtype), 1}};
}

static dg_status describe_gemm(const problem *router, op_call *call) {
    const gate_problem *gate = &router->gate;
    const dg_gemm_args args = {.size = sizeof args,
                               .flags = router->is_constant ? DG_GEMM_CONSTANT_WEIGHTS : 0,
                               .a = matrix(router->input_type, gate->tokens, router->hidden, router->x_stride),
                               .b = matrix(router->input_type, gate->experts, router->hidden, router->router_stride),
                               .d = matrix(DG_FP32, gate->tokens, gate->experts, gate->logits_stride)};
    return op_describe(&gemm_function, &args, false, call);
}

static dg_status check(const op_problem *any, const device_info *device) {
    const problem *router = (const problem *)any;
    const gate_problem *gate = &router->gate;
    TRY(moe_gate_op.check(any, device));
    if (router->hidden % 8 != 0)
        return FAIL(DG_UNSUPPORTED, "hidden = %" PRId64 ": must be a multiple of 8", router->hidden);
    if (gate->softcap != 0 && !(gate->softcap >= FLT_MIN && gate->softcap <= FLT_MAX))
        return FAIL(DG_INVALID, "softcap = %g: must be 0, or positive and finite", gate->softcap);
    if ((gate->token_id_type == DG_NONE) != (gate->table_type == DG_NONE))
        return FAIL(DG_INVALID, "token_ids and expert_table must be given together");
    if (gate->table_type != DG_NONE && (gate->bias_type != DG_NONE || gate->topk_groups || gate->ranks_logits))
        return FAIL(DG_INVALID, "expert_table is given: it leaves nothing for a bias, groups or ranks to choose");
    op_call gemm;
    TRY(describe_gemm(router, &gemm));
    return op_check(&gemm, device);
}

static int64_t splits_of(const problem *router) {
    return ceil_div(router->hidden, ROUTER_K);
}

static int64_t product_blocks(const problem *router) {
    return ceil_div(router->gate.experts, ROUTER_EXPERTS) * splits_of(router) *
           ceil_div(router->gate.tokens, ROUTER_TOKENS);
}

/* On an H100, the one kernel beats two up to about two blocks for each SM, of which one that waits counts twice. Its
 * cost is below or above any that the GEMM has with so few tokens. */
static double one_launch_cost(const problem *router, const device_info *device) {
    const int64_t load = product_blocks(router) + 2 * router->gate.tokens;
    return load <= 2 * (int64_t)device->sm_budget && splits_of(router) <= FEW_SPLITS
               ? 0.5
               : 100 * (double)ceil_div(load, device->sm_budget);
}

/* The one kernel sums in another order than the GEMM, so batch invariance rules it out. Its blocks that wait must not
 * be able to fill the GPU. */
static void candidates(const op_problem *any, const device_info *device, config_sink *sink) {
    const problem *router = (const problem *)any;
    const int64_t tokens = router->gate.tokens;
    if (!device->batch_invariant && tokens <= FEW_TOKENS && tokens < device->sm_budget) {
        op_config config = {0};
        ((gemm_config *)&config)->tile = (gemm_tile){.m = ROUTER_TOKENS, .n = ROUTER_EXPERTS};
        sink->add(sink, &config, one_launch_cost(router, device));
    }
    op_call gemm;
    if (describe_gemm(router, &gemm) == DG_OK)
        gemm_candidates(&gemm.problem, device, sink);
}

static void add_only_step(op_plan *plan, const problem *router) {
    const gate_problem *gate = &router->gate;
    const int64_t blocks = product_blocks(router), float_bytes = dtype_bytes(DG_FP32);
    const int64_t records = gate->tokens * splits_of(router) * ceil_div(gate->experts, 2);
    plan_step *step = add_token_step(plan, "moe_router", "token/router.cuh", &(op_config){{ROUTER_THREADS}},
                                     (blocks + gate->tokens) * ROUTER_THREADS);
    step->shared_bytes = (uint32_t)max64(float_bytes * ROUTER_THREADS / 32 * ROUTER_TOKENS * ROUTER_EXPERTS,
                                         gate_warp_shared_bytes(gate) + float_bytes * round_up(gate->experts, 64));
    step_add_constant(step, "INPUT_TYPE", router->input_type);
    const router_params params = {.gate = gate_prepare_step(step, gate),
                                  .x_stride = router->x_stride,
                                  .router_stride = router->router_stride,
                                  .k = (unsigned)router->hidden,
                                  .splits = (unsigned)splits_of(router),
                                  .product_blocks = (unsigned)blocks,
                                  .is_constant = (unsigned)router->is_constant};
    step_set_params(step, &params, sizeof params);
    step_bind_address(step, offsetof(router_params, x), ROUTER_X, 0);
    step_bind_address(step, offsetof(router_params, router), ROUTER_MATRIX, 0);
    step_bind_address(step, offsetof(router_params, records), SLOT_WORKSPACE,
                      plan_reserve_workspace(plan, (uint64_t)records * ROUTER_RECORD_BYTES));
}

static void rebind(plan_address *address, uint64_t logits) {
    if (address->slot == GEMM_A || address->slot == GEMM_B) {
        address->slot = address->slot == GEMM_A ? ROUTER_X : ROUTER_MATRIX;
    } else if (address->slot < GEMM_ARGUMENTS) {
        address->slot = SLOT_WORKSPACE;
        address->byte_offset += logits;
    }
}

static void add_two_steps(op_plan *plan, const problem *router, const device_info *device, const op_config *config) {
    const uint64_t logits = plan_reserve_workspace(plan, (uint64_t)(router->gate.tokens * router->gate.logits_stride));
    op_call gemm;
    (void)describe_gemm(router, &gemm);
    gemm_plan(&gemm.problem, device, config, plan);
    for (plan_step *step = plan->steps; step < plan->steps + plan->step_count; step++) {
        for (plan_address *address = step->addresses; address < step->addresses + step->address_count; address++)
            rebind(address, logits);
        for (plan_map *map = step->maps; map < step->maps + step->map_count; map++)
            rebind(&map->base, logits);
    }
    gate_add_step(plan, &router->gate, SLOT_WORKSPACE, logits);
}

static void make_plan(const op_problem *any, const device_info *device, const op_config *config, op_plan *plan) {
    const problem *router = (const problem *)any;
    const gemm_tile *tile = &((const gemm_config *)config)->tile;
    if (router->gate.tokens == 0)
        return;
    if (tile->warpgroups == 0)
        add_only_step(plan, router);
    else
        add_two_steps(plan, router, device, config);
}

const op_definition moe_router_op = {.name = "moe_router",
                                     .summary = "Multiplies tokens by a router's weights, and picks their experts",
                                     .fields = fields,
                                     .config_names = gemm_config_names,
                                     .derive = derive,
                                     .check = check,
                                     .candidates = candidates,
                                     .plan = make_plan};

static dg_status expect_factor(const char *name, const dg_tensor *factor, uint32_t dtypes, bool check_address) {
    TRY(tensor_expect(name, factor, dtypes, 2));
    TRY(tensor_expect_strides(name, factor, 1, ALIGNMENT));
    return check_address ? tensor_expect_address(name, factor, ALIGNMENT) : DG_OK;
}

static dg_status describe_extras(const dg_moe_router_args *args, gate_problem *gate) {
    TRY(gate_expect_terms("logit_bias", &args->logit_bias, gate->experts, "E, from router"));
    TRY(gate_expect_terms("expert_scales", &args->expert_scales, gate->experts, "E, from router"));
    gate->logit_bias_type = args->logit_bias.dtype;
    gate->scale_type = args->expert_scales.dtype;
    gate->softcap = args->softcap;
    gate->ranks_logits = (args->flags & DG_ROUTER_RANK_LOGITS) != 0;
    if (tensor_present(&args->token_ids)) {
        TRY(tensor_expect("token_ids", &args->token_ids, INDEX_TYPES, 1));
        TRY(tensor_expect_extent("token_ids", &args->token_ids, 0, gate->tokens, "T, from x"));
        gate->token_id_type = args->token_ids.dtype;
        gate->token_ids_stride = tensor_stride_bytes(&args->token_ids, 0);
    }
    if (tensor_present(&args->expert_table)) {
        const dg_tensor *table = &args->expert_table;
        TRY(tensor_expect_rows("expert_table", table, INDEX_TYPES, table->shape[0], "the vocabulary"));
        TRY(tensor_expect_extent("expert_table", table, 1, gate->topk - gate->shared, "topk, less shared_experts"));
        gate->table_type = table->dtype;
        gate->vocabulary = table->shape[0];
        gate->table_stride = tensor_stride_bytes(table, 0);
    }
    if (tensor_present(&args->logits)) {
        TRY(tensor_expect_rows("logits", &args->logits, DTYPE_BIT(DG_FP32), gate->tokens, "T, from x"));
        TRY(tensor_expect_extent("logits", &args->logits, 1, gate->experts, "E, from router"));
        TRY(tensor_expect_no_overlap("logits", &args->logits));
        gate->copies_logits = 1;
        gate->copy_stride = tensor_stride_bytes(&args->logits, 0);
    }
    return DG_OK;
}

static dg_status describe(const void *any_args, bool check_addresses, op_call *call) {
    const dg_moe_router_args *args = any_args;
    TRY(expect_known_options(
        args->flags, DG_GATE_RENORMALIZE | DG_GATE_SCALE_OUTPUT | DG_ROUTER_CONSTANT_WEIGHTS | DG_ROUTER_RANK_LOGITS,
        0));
    check_addresses &= args->x.shape[0] > 0;
    TRY(expect_factor("x", &args->x, HALF_TYPES, check_addresses));
    TRY(expect_factor("router", &args->router, DTYPE_BIT(args->x.dtype), check_addresses));
    const int64_t hidden = args->x.shape[1], value_bytes = dtype_bytes(args->x.dtype);
    TRY(tensor_expect_extent("router", &args->router, 1, hidden, "H, from x"));

    call->op = &moe_router_op;
    problem *router = (problem *)&call->problem;
    router->hidden = hidden;
    router->input_type = args->x.dtype;
    router->is_constant = (args->flags & DG_ROUTER_CONSTANT_WEIGHTS) != 0;
    router->x_stride = tensor_stride(&args->x, 0, hidden) * value_bytes;
    router->router_stride = tensor_stride(&args->router, 0, hidden) * value_bytes;
    gate_problem *gate = &router->gate;
    gate->tokens = args->x.shape[0];
    gate->experts = args->router.shape[0];
    gate->logit_type = DG_FP32;
    gate->logits_stride = logits_stride(gate->experts);
    const dg_moe_gate_args rules = {.flags = args->flags,
                                    .bias = args->bias,
                                    .weights = args->weights,
                                    .ids = args->ids,
                                    .score = args->score,
                                    .shared_experts = args->shared_experts,
                                    .groups = args->groups,
                                    .topk_groups = args->topk_groups,
                                    .routed_scaling_factor = args->routed_scaling_factor};
    TRY(gate_describe_rules(&rules, "T, from x", "E, from router", gate));
    TRY(describe_extras(args, gate));
    const dg_tensor *const tensors[] = {&args->logits,    &args->bias,        &args->weights,    &args->ids,
                                        &args->x,         &args->router,      &args->logit_bias, &args->expert_scales,
                                        &args->token_ids, &args->expert_table};
    return take_addresses(address_names, tensors, check_addresses, call);
}

const op_function moe_router_function = {DG_FN_MOE_ROUTER, "dg_moe_router", sizeof(dg_moe_router_args), address_names,
                                         describe};
