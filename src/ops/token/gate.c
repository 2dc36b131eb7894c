/* moe_gate: a warp for each token. */
#include "ops/token/gate.h"

#include "base/arith.h"
#include "base/error.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

_Static_assert((int)SCORE_SIGMOID == DG_SCORE_SIGMOID && (int)SCORE_SQRT_SOFTPLUS == DG_SCORE_SQRT_SOFTPLUS &&
                   (int)SCORE_SOFTMAX == DG_SCORE_SOFTMAX,
               "the template numbers scores as the API does");

typedef gate_problem problem;

enum { THREADS = 128 };
static const char *const address_names[] = {"logits", "bias", "weights", "ids", NULL};

const field_choice gate_score_choices[] = {
    {"sigmoid", DG_SCORE_SIGMOID}, {"sqrtsoftplus", DG_SCORE_SQRT_SOFTPLUS}, {"softmax", DG_SCORE_SOFTMAX}, {0}};
const field_choice optional_float_choices[] = {
    {"bf16", DG_BF16}, {"fp16", DG_FP16}, {"fp32", DG_FP32}, {"none", DG_NONE}, {0}};

static const op_field fields[] = {
    GATE_SIZE_FIELDS,
    {FIELD_AT("type", logit_type, "type of the logits"), CHOICE_OF(float_type_choices, DG_FP32)},
    GATE_RULE_FIELDS,
    {0}};

static void derive(op_problem *any) {
    problem *gate = (problem *)any;
    gate->logits_stride = gate->experts * dtype_bytes(gate->logit_type);
    gate->weights_stride = gate->topk * dtype_bytes(DG_FP32);
    gate->ids_stride = gate->topk * dtype_bytes(gate->id_type);
}

static int64_t competing_groups(const problem *gate) {
    return gate->topk_groups ? gate->topk_groups : gate->groups;
}

static dg_status check(const op_problem *any, const device_info *device) {
    const problem *gate = (const problem *)any;
    if (gate->shared >= gate->topk)
        return FAIL(DG_INVALID, "shared_experts = %" PRId64 ": must be under topk, %" PRId64, gate->shared, gate->topk);
    if (gate->experts % gate->groups != 0)
        return FAIL(DG_INVALID, "groups = %" PRId64 ": must divide the %" PRId64 " experts", gate->groups,
                    gate->experts);
    if (gate->topk_groups > gate->groups)
        return FAIL(DG_INVALID, "topk_groups = %" PRId64 ": must be at most groups, %" PRId64, gate->topk_groups,
                    gate->groups);
    const int64_t competing = gate->experts / gate->groups * competing_groups(gate);
    if (gate->topk - gate->shared > competing)
        return FAIL(DG_INVALID,
                    "topk = %" PRId64 ": less %" PRId64 " shared, must be at most the %" PRId64 " experts that compete",
                    gate->topk, gate->shared, competing);
    if (gate->shared > 0 && !(fabs(gate->factor) >= FLT_TRUE_MIN && fabs(gate->factor) <= FLT_MAX))
        return FAIL(DG_INVALID, "routed_scaling_factor = %g: must be finite and not 0 with shared experts",
                    gate->factor);
    if (gate->scale_output && !(fabs(gate->factor) <= FLT_MAX))
        return FAIL(DG_INVALID, "routed_scaling_factor = %g: must be finite to scale the output", gate->factor);
    return expect_capability(device);
}

/* Groups that all compete are one. */
static int64_t ranked_groups(const problem *gate) {
    return competing_groups(gate) < gate->groups ? gate->groups : 1;
}

/* The template's WarpShared: keys, scores, picks, group bits and group keys. */
int64_t gate_warp_shared_bytes(const problem *gate) {
    return round_up(4 * (2 * round_up(gate->experts, 32) + 64 + 32 + ranked_groups(gate)), 16);
}

static void candidates(const op_problem *any, const device_info *device, config_sink *sink) {
    (void)device;
    offer_launch(sink, THREADS, (int)ceil_div(((const problem *)any)->experts, 32));
}

gate_params gate_prepare_step(plan_step *step, const problem *gate) {
    step_add_constant(step, "EXPERTS", gate->experts);
    step_add_constant(step, "ROUTED", gate->topk - gate->shared);
    step_add_constant(step, "SHARED", gate->shared);
    step_add_constant(step, "GROUPS", ranked_groups(gate));
    step_add_constant(step, "TOPK_GROUPS", ranked_groups(gate) > 1 ? gate->topk_groups : 1);
    step_add_constant(step, "SCORE", gate->score);
    step_add_constant(step, "LOGIT_TYPE", gate->logit_type);
    step_add_constant(step, "BIAS_TYPE", gate->bias_type);
    step_add_constant(step, "ID_BYTES", dtype_bytes(gate->id_type));
    step_add_constant(step, "WARP_SHARED_BYTES", gate_warp_shared_bytes(gate));
    step_add_constant(step, "LOGIT_BIAS_TYPE", gate->logit_bias_type);
    step_add_constant(step, "HAS_SOFTCAP", gate->softcap != 0);
    step_add_constant(step, "RANKS_LOGITS", gate->ranks_logits);
    step_add_constant(step, "SCALE_TYPE", gate->scale_type);
    step_add_constant(step, "TOKEN_ID_BYTES", dtype_bytes(gate->token_id_type));
    step_add_constant(step, "TABLE_BYTES", dtype_bytes(gate->table_type));
    step_add_constant(step, "COPIES_LOGITS", gate->copies_logits);

    step_bind_address(step, offsetof(gate_params, bias), GATE_BIAS, 0);
    step_bind_address(step, offsetof(gate_params, weights), GATE_WEIGHTS, 0);
    step_bind_address(step, offsetof(gate_params, ids), GATE_IDS, 0);
    if (gate->logit_bias_type != DG_NONE)
        step_bind_address(step, offsetof(gate_params, logit_bias), ROUTER_LOGIT_BIAS, 0);
    if (gate->scale_type != DG_NONE)
        step_bind_address(step, offsetof(gate_params, scales), ROUTER_SCALES, 0);
    if (gate->copies_logits)
        step_bind_address(step, offsetof(gate_params, copy), GATE_LOGITS, 0);
    if (gate->table_type != DG_NONE) {
        step_bind_address(step, offsetof(gate_params, token_ids), ROUTER_TOKEN_IDS, 0);
        step_bind_address(step, offsetof(gate_params, table), ROUTER_TABLE, 0);
        step_bind_address(step, offsetof(gate_params, faults), SLOT_FAULT_BOARD, 0);
    }
    return (gate_params){.logits_stride = gate->logits_stride,
                         .weights_stride = gate->weights_stride,
                         .ids_stride = gate->ids_stride,
                         .tokens = (unsigned)gate->tokens,
                         .renormalize = (unsigned)gate->renormalize,
                         .shared_divisor = (float)gate->factor,
                         .output_factor = gate->scale_output ? (float)gate->factor : 1,
                         .token_ids_stride = gate->token_ids_stride,
                         .table_stride = gate->table_stride,
                         .copy_stride = gate->copy_stride,
                         .vocabulary = (unsigned)gate->vocabulary,
                         .softcap = (float)gate->softcap};
}

void gate_add_step(op_plan *plan, const problem *gate, int slot, uint64_t offset) {
    plan_step *step = add_token_step(plan, "moe_gate", "token/gate.cuh", &(op_config){{THREADS}}, 32 * gate->tokens);
    step->shared_bytes = (uint32_t)(THREADS / 32 * gate_warp_shared_bytes(gate));
    const gate_params params = gate_prepare_step(step, gate);
    step_set_params(step, &params, sizeof params);
    step_bind_address(step, offsetof(gate_params, logits), slot, offset);
}

static void make_plan(const op_problem *any, const device_info *device, const op_config *config, op_plan *plan) {
    (void)device, (void)config;
    if (((const problem *)any)->tokens > 0)
        gate_add_step(plan, (const problem *)any, GATE_LOGITS, 0);
}

const op_definition moe_gate_op = {.name = "moe_gate",
                                   .summary = "Scores router logits and picks each token's experts",
                                   .fields = fields,
                                   .config_names = token_config_names,
                                   .derive = derive,
                                   .check = check,
                                   .candidates = candidates,
                                   .plan = make_plan};

dg_status gate_expect_terms(const char *name, const dg_tensor *terms, int64_t experts, const char *experts_meaning) {
    if (!tensor_present(terms))
        return DG_OK;
    TRY(tensor_expect(name, terms, FLOAT_TYPES, 1));
    TRY(tensor_expect_extent(name, terms, 0, experts, experts_meaning));
    return tensor_expect_strides(name, terms, 0, 1);
}

dg_status gate_describe_rules(const dg_moe_gate_args *args, const char *tokens_meaning, const char *experts_meaning,
                              problem *gate) {
    TRY(gate_expect_terms("bias", &args->bias, gate->experts, experts_meaning));
    TRY(tensor_expect_rows("weights", &args->weights, DTYPE_BIT(DG_FP32), gate->tokens, tokens_meaning));
    TRY(tensor_expect_no_overlap("weights", &args->weights));
    TRY(tensor_expect_rows("ids", &args->ids, INDEX_TYPES, gate->tokens, tokens_meaning));
    TRY(tensor_expect_no_overlap("ids", &args->ids));
    TRY(tensor_expect_extent("ids", &args->ids, 1, args->weights.shape[1], "topk, from weights"));
    gate->topk = args->weights.shape[1];
    gate->score = args->score;
    gate->bias_type = args->bias.dtype;
    gate->id_type = args->ids.dtype;
    gate->shared = args->shared_experts;
    gate->groups = args->groups ? args->groups : 1;
    gate->topk_groups = args->topk_groups;
    gate->renormalize = (args->flags & DG_GATE_RENORMALIZE) != 0;
    gate->scale_output = (args->flags & DG_GATE_SCALE_OUTPUT) != 0;
    gate->factor = gate->scale_output || args->shared_experts ? args->routed_scaling_factor : 1;
    gate->weights_stride = tensor_stride_bytes(&args->weights, 0);
    gate->ids_stride = tensor_stride_bytes(&args->ids, 0);
    return DG_OK;
}

static dg_status describe(const void *any_args, bool check_addresses, op_call *call) {
    const dg_moe_gate_args *args = any_args;
    TRY(expect_known_options(args->flags, DG_GATE_RENORMALIZE | DG_GATE_SCALE_OUTPUT, args->reserved));
    TRY(tensor_expect("logits", &args->logits, FLOAT_TYPES, 2));
    TRY(tensor_expect_strides("logits", &args->logits, 1, 1));
    const int64_t tokens = args->logits.shape[0];
    problem *gate = (problem *)&call->problem;
    call->op = &moe_gate_op;
    gate->tokens = tokens;
    gate->experts = args->logits.shape[1];
    gate->logit_type = args->logits.dtype;
    gate->logits_stride = tensor_stride_bytes(&args->logits, 0);
    TRY(gate_describe_rules(args, "T, from logits", "E, from logits", gate));
    const dg_tensor *const tensors[] = {&args->logits, &args->bias, &args->weights, &args->ids};
    return take_addresses(address_names, tensors, check_addresses && tokens > 0, call);
}

const op_function moe_gate_function = {DG_FN_MOE_GATE, "dg_moe_gate", sizeof(dg_moe_gate_args), address_names,
                                       describe};
