/* The workload of moe_fp8 and moe_fp4, on one rank. */
#include "base/arith.h"
#include "base/error.h"
#include "harness/moe/layer.h"

#include <inttypes.h>

static const char *const operators[] = {"moe_fp8", "moe_fp4", NULL};

typedef struct {
    moe_layer layer;
    void *buffer;
    dg_mega_moe_args args;
    void *copies[2][TRIAL_MAX_COPIES];
} moe_state;

static void bench_cases(text *lines) {
    static const int tokens[] = {16, 80, 256, 768, 4096}, widths[] = {7168, 4096};
    for (const char *const *name = operators; *name; name++)
        for (int width = 0; width < COUNT_OF(widths); width++)
            for (int i = 0; i < COUNT_OF(tokens); i++)
                text_printf(lines, "%s tokens=%d experts=32 topk=8 hidden=%d inter=2048\n", *name, tokens[i],
                            widths[width]);
}

static void check_cases(text *lines) {
    static const char *const cases[] = {"tokens=5 experts=8 topk=4 hidden=768 inter=1408",
                                        "tokens=133 experts=12 topk=6 hidden=1408 inter=768 limit=1.5 fast_math=0",
                                        "tokens=1000 experts=4 topk=2 hidden=4224 inter=384",
                                        "tokens=133 experts=4 topk=2 hidden=2880 inter=360",
                                        "tokens=133 experts=6 topk=3 hidden=1408 inter=640 deep_gemm_order=1",
                                        "tokens=37 experts=8 topk=4 hidden=768 inter=1408 out=fp16"};
    for (const char *const *name = operators; *name; name++)
        for (int i = 0; i < COUNT_OF(cases); i++)
            text_printf(lines, "%s %s\n", *name, cases[i]);
}

static size_t bytes_of(const dg_tensor *weights) {
    return (size_t)(weights->shape[0] * weights->stride[0]);
}

static dg_status create(op_trial *trial) {
    const moe_problem *moe = as_moe(&trial->call.problem);
    const moe_shape *shape = &moe->shape;
    gpu_rig *gpu = trial->gpu;
    if (shape->ranks > 1)
        return FAIL(DG_UNSUPPORTED, "ranks = %" PRId64 ": check and bench run one rank", shape->ranks);
    moe_state *state = trial->state = gpu_alloc_host(gpu, sizeof *state);
    if (!state)
        return gpu_finish(gpu);
    TRY(moe_layer_create(gpu, moe, moe->tokens, &trial->options, &state->layer));
    trial->scratch = state->buffer = moe_alloc_buffer(gpu, shape);
    dg_mega_moe_args *args = &state->args;
    *args = moe_layer_arguments(&state->layer, shape, 0, 0);
    args->buffers = &state->buffer;
    args->timeout_ms = 10000;
    args->y = PACKED_TENSOR(gpu_alloc(gpu, (size_t)(2 * moe->tokens * shape->hidden)), (int32_t)moe->output_type,
                            moe->tokens, shape->hidden);
    if (!trial->options.timed)
        args->received = PACKED_TENSOR(gpu_alloc(gpu, (size_t)(4 * shape->experts)), DG_INT32, shape->experts);
    TRY(gpu_finish(gpu));
    moe_layer_load(&state->layer, shape, state->buffer, 0, moe->tokens);
    trial_rotate(trial, args->l1_weights.data, bytes_of(&args->l1_weights), state->copies[0]);
    trial_rotate_along(trial, args->l2_weights.data, bytes_of(&args->l2_weights), state->copies[1]);

    const double values = 3.0 * (double)(shape->hidden * shape->inter);
    const double experts_in_use = (double)min64(shape->experts, moe->tokens * shape->topk);
    trial->function = DG_FN_MEGA_MOE;
    trial->bytes = experts_in_use * values * (shape->mx ? 17.0 / 32 : 1) + 3.0 * (double)(moe->tokens * shape->hidden);
    trial->flops = 2 * values * (double)(moe->tokens * shape->topk);
    trial->computes_in_fp8 = true;
    return DG_OK;
}

static const void *arguments(op_trial *trial, int copy) {
    moe_state *state = trial->state;
    state->args.l1_weights.data = state->copies[0][copy];
    state->args.l2_weights.data = state->copies[1][copy];
    return &state->args;
}

/* Poisons y and the buffer, where an earlier run's data would pass for this one's work, and loads the tokens again. */
static void reset(op_trial *trial) {
    const moe_state *state = trial->state;
    const moe_problem *moe = &state->layer.problem;
    const MoeLayout layout = moe_lay_out(&moe->shape);
    gpu_set_bytes(trial->gpu, (char *)state->buffer + layout.sent, POISON_BYTE, (size_t)(layout.end - layout.sent));
    moe_layer_load(&state->layer, &moe->shape, state->buffer, 0, moe->tokens);
    gpu_set_bytes(trial->gpu, state->args.y.data, POISON_BYTE, (size_t)(2 * moe->tokens * moe->shape.hidden));
    gpu_set_bytes(trial->gpu, state->args.received.data, 0, (size_t)(4 * moe->shape.experts));
}

static void verify(op_trial *trial, trial_verdict *verdict) {
    moe_state *state = trial->state;
    if (dg_moe_check(trial->context, state->buffer, &trial->queue, NULL) != DG_OK) {
        verdict_fail(verdict, "%s", error_text());
        dg_moe_reset(trial->context, state->buffer, &trial->queue);
    }
    moe_layer_judge(&state->layer, state->args.y.data, verdict);
    moe_layer_judge_counts(&state->layer, state->args.received.data, 1, verdict);
}

const workload moe_workload = {.operators = operators,
                               .bench_cases = bench_cases,
                               .check_cases = check_cases,
                               .create = create,
                               .arguments = arguments,
                               .reset = reset,
                               .verify = verify};
