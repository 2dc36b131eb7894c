/* The workloads of moe_dispatch and moe_combine, on one rank. */
#include "base/error.h"
#include "harness/token/reference.h"
#include "harness/token/samples.h"
#include "ops/moe/problems.h"

#include <string.h>

static const char *const operators[] = {"moe_dispatch", "moe_combine", NULL};

static void bench_cases(text *lines) {
    text_printf(lines, "moe_dispatch tokens=64 experts=32 topk=8 hidden=7168\n"
                       "moe_combine tokens=64 experts=32 topk=8 hidden=7168\n");
}

static void check_cases(text *lines) {
    for (const char *const *name = operators; *name; name++)
        text_printf(lines,
                    "%s tokens=133 experts=6 topk=2 hidden=1160\n"
                    "%s tokens=5 experts=300 topk=32 hidden=8200 type=fp16\n",
                    *name, *name);
}

typedef struct {
    token_state common;
    dg_moe_exchange_args args;
    void *buffer;
} exchange_state;

static const moe_shape *shape_of(const op_trial *trial) {
    return &((const moe_exchange_problem *)&trial->call.problem)->shape;
}

static int64_t tokens_of(const op_trial *trial) {
    return ((const moe_exchange_problem *)&trial->call.problem)->most_tokens;
}

/* A buffer as it is after loading, and with a layer's results in the pool. Every third token has no expert. */
static void sample_buffer(op_trial *trial, uint8_t *buffer, uint64_t *random) {
    const moe_shape *shape = shape_of(trial);
    const MoeLayout at = moe_lay_out(shape);
    memset(buffer, 0, sizeof(MoeHeader));
    for (int64_t i = 0; i < tokens_of(trial) * shape->hidden; i++) {
        ((uint16_t *)(buffer + at.x))[i] = (uint16_t)reference_encode(shape->token_type, sample_normal(random));
        ((uint16_t *)(buffer + at.l1_acts))[i] = (uint16_t)reference_encode(shape->token_type, sample_normal(random));
    }
    for (int64_t i = 0; i < tokens_of(trial) * shape->topk; i++) {
        const int64_t id = random_below(random, shape->experts + 1) - 1;
        ((int64_t *)(buffer + at.topk_idx))[i] = i / shape->topk % 3 == 2 ? -1 : id;
        ((float *)(buffer + at.topk_weights))[i] = sample_normal(random);
    }
}

static dg_status create(op_trial *trial) {
    const moe_shape *shape = shape_of(trial);
    if (shape->ranks > 1)
        return FAIL(DG_UNSUPPORTED, "ranks = %lld: a trial has one rank", (long long)shape->ranks);
    const bool combines = strcmp(trial->call.op->name, "moe_combine") == 0;
    exchange_state *state = token_begin_with(trial, combines ? DG_FN_MOE_COMBINE : DG_FN_MOE_DISPATCH, sizeof *state);
    if (!state)
        return gpu_finish(trial->gpu);
    const mirror *buffer = mirror_add(trial, (mirror_spec){"buffer", DG_INT32, 1, .columns = moe_lay_out(shape).end / 4,
                                                           .alignment = DG_MOE_BUFFER_ALIGNMENT / 4});
    const mirror *y = mirror_add(trial, (mirror_spec){"y", shape->token_type, 2, .rows = tokens_of(trial),
                                                      .columns = shape->hidden, .alignment = 8, .output = true});
    TRY(gpu_finish(trial->gpu));
    sample_buffer(trial, buffer->host, &state->common.random);
    mirror_upload(trial, buffer);
    state->buffer = buffer->tensor.data;
    state->args = (dg_moe_exchange_args){.size = sizeof state->args,
                                         .shape = moe_shape_for_api(shape),
                                         .buffers = &state->buffer,
                                         .y = y->tensor,
                                         .most_tokens = (int32_t)tokens_of(trial)};
    trial->bytes = (double)(tokens_of(trial) * shape->hidden) * 4 * 2 / 3;
    return DG_OK;
}

static const void *arguments(op_trial *trial, int copy) {
    (void)copy;
    return &((exchange_state *)trial->state)->args;
}

static void reset(op_trial *trial) {
    token_reset(trial);
    mirror_upload(trial, mirror_find(trial, "buffer"));
}

static bool has_expert(const moe_shape *shape, const uint8_t *buffer, int64_t token) {
    const int64_t *ids = (const int64_t *)(buffer + moe_lay_out(shape).topk_idx) + token * shape->topk;
    bool found = false;
    for (int64_t slot = 0; slot < shape->topk; slot++)
        found |= ids[slot] >= 0;
    return found;
}

static void expect_dispatched(const op_trial *trial, uint8_t *buffer) {
    const moe_shape *shape = shape_of(trial);
    const MoeLayout at = moe_lay_out(shape);
    const int64_t row_bytes = 2 * shape->hidden, pairs = tokens_of(trial) * shape->topk;
    for (int64_t token = 0; token < tokens_of(trial); token++)
        if (has_expert(shape, buffer, token))
            memcpy(buffer + at.l1_acts + token * row_bytes, buffer + at.x + token * row_bytes, (size_t)row_bytes);
    for (int64_t i = 0; i < pairs; i++)
        ((int32_t *)(buffer + at.pool_idx))[i] = (int32_t)((const int64_t *)(buffer + at.topk_idx))[i];
    memcpy(buffer + at.pool_weights, buffer + at.topk_weights, (size_t)pairs * sizeof(float));
    for (int32_t expert = 0; expert < shape->experts; expert++)
        ((int32_t *)(buffer + at.expert_map))[expert] = expert;
}

static void expect_combined(const op_trial *trial, const uint8_t *buffer, const mirror *y) {
    const moe_shape *shape = shape_of(trial);
    const uint16_t *pool = (const uint16_t *)(buffer + moe_lay_out(shape).l1_acts);
    for (int64_t token = 0; token < tokens_of(trial); token++) {
        const bool is_routed = has_expert(shape, buffer, token);
        for (int64_t i = 0; i < shape->hidden; i++)
            write_real(y, y->host + mirror_offset(y, 0, token, i),
                       0 + (is_routed ? reference_decode(shape->token_type, pool[token * shape->hidden + i]) : 0));
    }
}

static void verify(op_trial *trial, trial_verdict *verdict) {
    const mirror *given = mirror_find(trial, "buffer"), *y = mirror_find(trial, "y");
    mirror buffer = *given;
    buffer.host = gpu_alloc_host(trial->gpu, buffer.bytes);
    buffer.seen = gpu_alloc_host(trial->gpu, buffer.bytes);
    if (!buffer.host || !buffer.seen)
        return;
    mirror_download(trial, &buffer);
    mirror_download(trial, y);
    /* The header is the kernels' own. */
    memcpy(buffer.host, given->host, buffer.bytes);
    memcpy(buffer.host, buffer.seen, sizeof(MoeHeader));
    if (trial->function == DG_FN_MOE_COMBINE)
        expect_combined(trial, buffer.host, y);
    else
        expect_dispatched(trial, buffer.host);
    mirror_compare(&buffer, verdict);
    mirror_compare(y, verdict);
}

const workload moe_exchange_workload = {.operators = operators,
                                        .bench_cases = bench_cases,
                                        .check_cases = check_cases,
                                        .create = create,
                                        .arguments = arguments,
                                        .reset = reset,
                                        .verify = verify};
