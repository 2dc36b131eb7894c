/* The workload of moe_router. If the call writes its logits, they are compared with float64, and the gate is judged on
 * them. Otherwise the factors are multiples of powers of two so small that every sum is exact. */
#include "base/arith.h"
#include "base/error.h"
#include "base/parallel.h"
#include "harness/indexer/state.h"
#include "harness/token/gate.h"
#include "harness/token/reference.h"

#include <inttypes.h>
#include <math.h>

static void bench_cases(text *lines) {
    static const int tokens[] = {1, 8, 32, 128, 4096};
    for (int i = 0; i < COUNT_OF(tokens); i++)
        text_printf(
            lines,
            "moe_router tokens=%d experts=256 topk=8 score=sigmoid hidden=7168 constant=1 groups=8 topk_groups=4\n",
            tokens[i]);
}

static void check_cases(text *lines) {
    text_printf(lines,
                "moe_router tokens=1 experts=256 topk=8 score=sigmoid hidden=7168 groups=8 topk_groups=4\n"
                "moe_router tokens=19 experts=128 topk=4 score=softmax hidden=2880 bias=none logit_bias=bf16 logits=1\n"
                "moe_router tokens=200 experts=256 topk=8 score=sigmoid hidden=1024 groups=8 topk_groups=4\n");
}

/* Null for a type of DG_NONE. */
static const mirror *add_input(op_trial *trial, mirror_spec spec, dg_tensor *argument) {
    if (spec.dtype == DG_NONE)
        return NULL;
    const mirror *input = mirror_add(trial, spec);
    *argument = input->tensor;
    return input;
}

/* With a `step`, values are whole multiples of it. */
static void fill_reals(op_trial *trial, const mirror *input, float deviation, float step) {
    if (!input)
        return;
    if (trial->options.timed) {
        mirror_fill_normal_as(trial, input, input->tensor.dtype, deviation);
        return;
    }
    const int last = input->tensor.ndim - 1;
    for (int64_t row = 0; row < (last ? input->tensor.shape[0] : 1); row++) {
        for (int64_t column = 0; column < input->tensor.shape[last]; column++) {
            const float value = deviation * sample_normal(&((token_state *)trial->state)->random);
            write_real(input, input->host + mirror_offset(input, 0, row, column),
                       step ? step * roundf(value / step) : value);
        }
    }
    mirror_upload(trial, input);
}

/* One in 20 is padding. */
static void fill_ids(op_trial *trial, const mirror *input, int64_t rows, int64_t columns, int64_t count) {
    uint64_t *random = &((token_state *)trial->state)->random;
    for (int64_t i = 0; i < rows * columns; i++)
        set_integer(input, i / columns, i % columns,
                    random_below(random, 20) ? random_below(random, count) : -1 - i % 3);
    mirror_upload(trial, input);
}

static dg_status create(op_trial *trial) {
    const router_problem *router = (const router_problem *)&trial->call.problem;
    const gate_problem *gate = &router->gate;
    token_state *state = token_begin(trial, DG_FN_MOE_ROUTER);
    if (!state)
        return gpu_finish(trial->gpu);
    dg_moe_gate_args rules;
    TRY(gate_add_rules(trial, gate, &rules));
    dg_moe_router_args *args = &state->args.router;
    *args = (dg_moe_router_args){.size = sizeof *args,
                                 .flags = rules.flags | (router->is_constant ? DG_ROUTER_CONSTANT_WEIGHTS : 0) |
                                          (gate->ranks_logits ? DG_ROUTER_RANK_LOGITS : 0),
                                 .bias = rules.bias,
                                 .weights = rules.weights,
                                 .ids = rules.ids,
                                 .score = rules.score,
                                 .shared_experts = rules.shared_experts,
                                 .groups = rules.groups,
                                 .topk_groups = rules.topk_groups,
                                 .routed_scaling_factor = rules.routed_scaling_factor,
                                 .softcap = (float)gate->softcap};
    const int64_t tokens = gate->tokens, experts = gate->experts, hidden = router->hidden,
                  routed = gate->topk - gate->shared;
    const mirror *x = add_input(
        trial, (mirror_spec){"x", router->input_type, 2, .rows = tokens, .columns = hidden, .alignment = 8}, &args->x);
    const mirror *matrix = add_input(
        trial, (mirror_spec){"router", router->input_type, 2, .rows = experts, .columns = hidden, .alignment = 8},
        &args->router);
    const mirror *logit_bias =
        add_input(trial, (mirror_spec){"logit_bias", gate->logit_bias_type, 1, .columns = experts}, &args->logit_bias);
    const mirror *scales =
        add_input(trial, (mirror_spec){"expert_scales", gate->scale_type, 1, .columns = experts}, &args->expert_scales);
    const mirror *token_ids =
        add_input(trial, (mirror_spec){"token_ids", gate->token_id_type, 1, .columns = tokens}, &args->token_ids);
    const mirror *table = add_input(
        trial, (mirror_spec){"expert_table", gate->table_type, 2, .rows = gate->vocabulary, .columns = routed},
        &args->expert_table);
    if (gate->copies_logits)
        args->logits =
            mirror_add(trial, (mirror_spec){"logits", DG_FP32, 2, .rows = tokens, .columns = experts, .output = true})
                ->tensor;
    TRY(gpu_finish(trial->gpu));

    const float deviation = 2 / sqrtf((float)hidden), coarseness = gate->copies_logits ? 0 : 1;
    const float step = coarseness * ldexpf(1, ilogbf(deviation) - 2);
    fill_reals(trial, x, 1, coarseness / 4);
    fill_reals(trial, matrix, deviation, step);
    fill_reals(trial, logit_bias, 1, coarseness / 8);
    fill_reals(trial, scales, 1, 0);
    if (table) {
        fill_ids(trial, token_ids, 1, tokens, gate->vocabulary);
        fill_ids(trial, table, gate->vocabulary, routed, experts);
    }
    trial->constants[0] = router->is_constant ? matrix->tensor.data : NULL;
    trial_rotate(trial, matrix->tensor.data, matrix->bytes, state->copies);
    trial->bytes += (double)(x->bytes + matrix->bytes);
    trial->flops = 2 * (double)tokens * (double)experts * (double)hidden;
    return DG_OK;
}

static const void *arguments(op_trial *trial, int copy) {
    token_state *state = trial->state;
    state->args.router.router.data = state->copies[copy];
    return &state->args;
}

typedef struct {
    const op_trial *trial;
    const float *matrix; /* [experts, hidden] */
    float *x;            /* [tokens, hidden] */
    const char **faults; /* Of each token. */
} judgment;

/* Sets the logits that the gate must have scored. */
static const char *judge_logits(const judgment *all, int64_t token, float *logits) {
    const router_problem *router = (const router_problem *)&all->trial->call.problem;
    const mirror *written = mirror_find(all->trial, "logits"), *logit_bias = mirror_find(all->trial, "logit_bias");
    const double cap = (float)router->gate.softcap;
    float *x = all->x + token * router->hidden;
    mirror_read_row(mirror_find(all->trial, "x"), 0, token, x);
    for (int64_t expert = 0; expert < router->gate.experts; expert++) {
        double sum = logit_bias ? read_real(logit_bias, logit_bias->host + mirror_offset(logit_bias, 0, 0, expert)) : 0;
        double size = fabs(sum);
        for (int64_t i = 0; i < router->hidden; i++) {
            const double term = (double)x[i] * all->matrix[expert * router->hidden + i];
            sum += term, size += fabs(term);
        }
        const double exact = cap ? cap * tanh(sum / cap) : sum;
        logits[expert] = written ? take_real(written, 0, token, expert) : (float)exact;
        if (!(fabs(logits[expert] - exact) <= 0x1p-16 * size))
            return "a logit is off";
    }
    return NULL;
}

static const char *judge_listed_ids(const op_trial *trial, int64_t token, const int64_t *ids) {
    const gate_problem *gate = (const gate_problem *)&trial->call.problem;
    const mirror *table = mirror_find(trial, "expert_table");
    const int64_t row = table ? integer_at(mirror_find(trial, "token_ids"), 0, token) : 0,
                  routed = gate->topk - gate->shared;
    for (int64_t slot = 0; table && slot < gate->topk; slot++) {
        const int64_t listed = slot >= routed                       ? gate->experts + slot - routed
                               : row < 0 || row >= gate->vocabulary ? -1
                                                                    : integer_at(table, row, slot);
        if (ids[slot] != (listed < 0 || (slot < routed && listed >= gate->experts) ? -1 : listed))
            return "an id is not the table's";
    }
    return NULL;
}

static void judge_token(void *context, int token) {
    const judgment *all = context;
    const gate_problem *gate = (const gate_problem *)&all->trial->call.problem;
    const mirror *bias = mirror_find(all->trial, "bias"), *scales = mirror_find(all->trial, "expert_scales");
    float logits[GATE_MAX_EXPERTS], biases[GATE_MAX_EXPERTS] = {0}, weights[32];
    int64_t ids[32];
    if (bias)
        mirror_read_row(bias, 0, 0, biases);
    gate_take_row(all->trial, token, ids, weights);
    for (int64_t slot = 0; scales && slot < gate->topk; slot++)
        if (ids[slot] >= 0 && ids[slot] < gate->experts)
            weights[slot] /= read_real(scales, scales->host + mirror_offset(scales, 0, 0, ids[slot]));
    const char *fault = judge_logits(all, token, logits);
    fault = fault ? fault : judge_listed_ids(all->trial, token, ids);
    all->faults[token] = fault ? fault : reference_judge_gate(gate, logits, biases, ids, weights);
}

static void verify(op_trial *trial, trial_verdict *verdict) {
    const router_problem *router = (const router_problem *)&trial->call.problem;
    const int64_t tokens = router->gate.tokens, experts = router->gate.experts;
    float *factors = gpu_alloc_host(trial->gpu, (size_t)((experts + tokens) * router->hidden) * sizeof(float));
    const char **faults = (const char **)gpu_alloc_host(trial->gpu, (size_t)(tokens + 1) * sizeof(char *));
    if (!factors || !faults)
        return;
    for (int64_t expert = 0; expert < experts; expert++)
        mirror_read_row(mirror_find(trial, "router"), 0, expert, factors + expert * router->hidden);
    token_download_outputs(trial);
    parallel_for((int)tokens, 0, judge_token, &(judgment){trial, factors, factors + experts * router->hidden, faults});
    for (int64_t token = 0; token < tokens; token++)
        if (faults[token])
            verdict_fail(verdict, "token %" PRId64 ": %s", token, faults[token]);
    token_compare_outputs(trial, verdict);
}

const workload router_workload = {.operators = (const char *const[]){"moe_router", NULL},
                                  .bench_cases = bench_cases,
                                  .check_cases = check_cases,
                                  .create = create,
                                  .arguments = arguments,
                                  .reset = token_reset,
                                  .verify = verify};
