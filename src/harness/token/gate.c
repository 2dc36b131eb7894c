/* The workload of moe_gate. */
#include "harness/token/gate.h"

#include "base/arith.h"
#include "base/error.h"
#include "harness/token/reference.h"
#include "harness/token/samples.h"
#include "ops/tensor.h"

#include <inttypes.h>

static void bench_cases(text *lines) {
    static const int tokens[] = {1, 64, 512, 4096, 16384};
    static const char *const models[] = {"experts=256 topk=8 score=sigmoid", "experts=384 topk=6 score=sqrtsoftplus"};
    for (int model = 0; model < COUNT_OF(models); model++)
        for (int i = 0; i < COUNT_OF(tokens); i++)
            text_printf(lines, "moe_gate tokens=%d %s\n", tokens[i], models[model]);
}

static void check_cases(text *lines) {
    text_printf(lines, "moe_gate tokens=1 experts=256 topk=8 score=sigmoid\n"
                       "moe_gate tokens=513 experts=256 topk=9 score=sigmoid groups=8 topk_groups=4 shared_experts=1 "
                       "factor=2.5 scale_output=1\n"
                       "moe_gate tokens=2050 experts=384 topk=6 score=sqrtsoftplus\n"
                       "moe_gate tokens=133 experts=128 topk=8 score=softmax type=bf16 bias=none ids=int64\n"
                       "moe_gate tokens=133 experts=256 topk=8 score=sigmoid type=fp16 bias=fp16\n"
                       "moe_gate tokens=133 experts=33 topk=4 score=softmax renormalize=0\n");
}

/* Draws the bias from a few distinct values, so that equal logits still make ties. */
static void sample_bias(const mirror *bias, uint64_t *random) {
    for (int64_t expert = 0; expert < bias->tensor.shape[0]; expert++)
        write_real(bias, bias->host + mirror_offset(bias, 0, 0, expert), 0.13F * (float)(random_below(random, 9) - 6));
}

dg_status gate_add_rules(op_trial *trial, const gate_problem *gate, dg_moe_gate_args *args) {
    token_state *state = trial->state;
    const int64_t tokens = gate->tokens;
    const mirror *bias =
        gate->bias_type ? mirror_add(trial, (mirror_spec){"bias", gate->bias_type, 1, .columns = gate->experts}) : NULL;
    const mirror *weights =
        mirror_add(trial, (mirror_spec){"weights", DG_FP32, 2, .rows = tokens, .columns = gate->topk, .output = true});
    const mirror *ids = mirror_add(
        trial, (mirror_spec){"ids", gate->id_type, 2, .rows = tokens, .columns = gate->topk, .output = true});
    TRY(gpu_finish(trial->gpu));
    if (bias && trial->options.timed) {
        mirror_fill_normal(trial, bias);
    } else if (bias) {
        sample_bias(bias, &state->random);
        mirror_upload(trial, bias);
    }
    *args = (dg_moe_gate_args){.size = sizeof(dg_moe_gate_args),
                               .flags = (gate->renormalize ? DG_GATE_RENORMALIZE : 0) |
                                        (gate->scale_output ? DG_GATE_SCALE_OUTPUT : 0),
                               .bias = bias ? bias->tensor : (dg_tensor){0},
                               .weights = weights->tensor,
                               .ids = ids->tensor,
                               .score = (int32_t)gate->score,
                               .shared_experts = (int32_t)gate->shared,
                               .groups = (int32_t)gate->groups,
                               .topk_groups = (int32_t)gate->topk_groups,
                               .routed_scaling_factor = (float)gate->factor};
    trial->bytes = (double)(weights->bytes + ids->bytes);
    return DG_OK;
}

static dg_status create(op_trial *trial) {
    const gate_problem *gate = (const gate_problem *)&trial->call.problem;
    token_state *state = token_begin(trial, DG_FN_MOE_GATE);
    if (!state)
        return gpu_finish(trial->gpu);
    const mirror *logits =
        mirror_add(trial, (mirror_spec){"logits", gate->logit_type, 2, .rows = gate->tokens, .columns = gate->experts});
    TRY(gpu_finish(trial->gpu));
    if (trial->options.timed) {
        mirror_fill_normal(trial, logits);
    } else {
        sample_logits(logits, &state->random);
        mirror_upload(trial, logits);
    }
    TRY(gate_add_rules(trial, gate, &state->args.gate));
    state->args.gate.logits = logits->tensor;
    trial->bytes += (double)logits->bytes;
    return DG_OK;
}

void gate_take_row(const op_trial *trial, int64_t token, int64_t *row_ids, float *row_weights) {
    const mirror *weights = mirror_find(trial, "weights"), *ids = mirror_find(trial, "ids");
    for (int64_t slot = 0; slot < ids->tensor.shape[1]; slot++) {
        const int64_t weight_at = mirror_offset(weights, 0, token, slot), id_at = mirror_offset(ids, 0, token, slot);
        row_weights[slot] = read_real(weights, weights->seen + weight_at);
        row_ids[slot] = read_integer(ids, ids->seen + id_at);
        write_real(weights, weights->host + weight_at, row_weights[slot]);
        write_integer(ids, ids->host + id_at, row_ids[slot]);
    }
}

static void verify(op_trial *trial, trial_verdict *verdict) {
    const gate_problem *gate = (const gate_problem *)&trial->call.problem;
    const mirror *logits = mirror_find(trial, "logits"), *bias = mirror_find(trial, "bias");
    token_download_outputs(trial);
    float row[GATE_MAX_EXPERTS], biases[GATE_MAX_EXPERTS] = {0}, weights[32];
    int64_t ids[32];
    if (bias)
        mirror_read_row(bias, 0, 0, biases);
    for (int64_t token = 0; token < gate->tokens; token++) {
        gate_take_row(trial, token, ids, weights);
        mirror_read_row(logits, 0, token, row);
        const char *fault = reference_judge_gate(gate, row, biases, ids, weights);
        if (fault)
            verdict_fail(verdict, "token %" PRId64 ": %s", token, fault);
    }
    /* Only the gaps between rows can still differ. */
    token_compare_outputs(trial, verdict);
}

const workload gate_workload = {.operators = (const char *const[]){"moe_gate", NULL},
                                .bench_cases = bench_cases,
                                .check_cases = check_cases,
                                .create = create,
                                .arguments = token_arguments,
                                .reset = token_reset,
                                .verify = verify};
