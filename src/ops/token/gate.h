/* What the router takes from the gate's planner. */
#pragma once

#include "dgjit/gate.h"
#include "ops/token/common.h"

enum { GATE_MOST_EXPERTS = 1024, GATE_MOST_SLOTS = 32 };

/* Address slots. The gate has the first four. */
enum {
    GATE_LOGITS, /* The router's are an output. */
    GATE_BIAS,
    GATE_WEIGHTS,
    GATE_IDS,
    ROUTER_X,
    ROUTER_MATRIX,
    ROUTER_LOGIT_BIAS,
    ROUTER_SCALES,
    ROUTER_TOKEN_IDS,
    ROUTER_TABLE
};

extern const field_choice gate_score_choices[], optional_float_choices[];

/* The rules of selection, for a `problem` that starts with a gate_problem. */
#define GATE_FIELD(key, member, sentence) .name = (key), .help = (sentence), .offset = offsetof(gate_problem, member)
// clang-format off
#define GATE_SIZE_FIELDS \
    {GATE_FIELD("tokens", tokens, "tokens to route"), .required = true, .counts_rows = true, \
     .max = TENSOR_MAX_EXTENT}, \
    {GATE_FIELD("experts", experts, "routed experts"), .required = true, .min = 1, .max = GATE_MOST_EXPERTS}, \
    {GATE_FIELD("topk", topk, "slots for each token, shared experts included"), .required = true, .min = 1, \
     .max = GATE_MOST_SLOTS}, \
    {GATE_FIELD("score", score, "the scoring function"), CHOICE_OF(gate_score_choices, DG_SCORE_SIGMOID), \
     .required = true}
#define GATE_RULE_FIELDS \
    {GATE_FIELD("bias", bias_type, "type of the bias"), CHOICE_OF(optional_float_choices, DG_FP32)}, \
    {GATE_FIELD("ids", id_type, "type of the ids"), CHOICE_OF(index_type_choices, DG_INT32)}, \
    {GATE_FIELD("shared_experts", shared, "fused shared experts"), .max = GATE_MOST_SLOTS - 1}, \
    {GATE_FIELD("groups", groups, "equal groups of experts"), .fallback = 1, .min = 1, .max = GATE_MOST_EXPERTS}, \
    {GATE_FIELD("topk_groups", topk_groups, "groups that compete, or 0 for all"), .max = GATE_MOST_EXPERTS}, \
    {GATE_FIELD("renormalize", renormalize, "divide weights by their sum"), .kind = FIELD_FLAG, .fallback = 1}, \
    {GATE_FIELD("scale_output", scale_output, "multiply weights by the factor"), .kind = FIELD_FLAG}, \
    {GATE_FIELD("factor", factor, "the routed scaling factor"), .kind = FIELD_REAL, .real_fallback = 1}
// clang-format on

/* `name` is optional, with a float for each of the `experts`. */
dg_status gate_expect_terms(const char *name, const dg_tensor *terms, int64_t experts, const char *experts_meaning);
/* Describes all but the logits. `gate` has its tokens and experts, which the meanings explain. */
dg_status gate_describe_rules(const dg_moe_gate_args *args, const char *tokens_meaning, const char *experts_meaning,
                              gate_problem *gate);

/* Gives a step the gate's constants, and returns its parameters, which must come first in the step's. */
gate_params gate_prepare_step(plan_step *step, const gate_problem *gate);
/* The shared memory of a warp that serves a token. */
int64_t gate_warp_shared_bytes(const gate_problem *gate);
/* Appends the gate's own kernel, which finds the logits `offset` bytes into `slot`. */
void gate_add_step(op_plan *plan, const gate_problem *gate, int slot, uint64_t offset);
