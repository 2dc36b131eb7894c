/* The workload of moe_load_tokens. */
#include "base/arith.h"
#include "base/error.h"
#include "harness/token/reference.h"
#include "harness/token/samples.h"
#include "ops/moe/problems.h"

#include <string.h>

static const char *const operators[] = {"moe_load_tokens", NULL};

static void bench_cases(text *lines) {
    text_printf(lines, "moe_load_tokens tokens=64 topk=8 hidden=7168 weights=fp4\n"
                       "moe_load_tokens tokens=4096 topk=8 hidden=7168 weights=fp4\n");
}

static void check_cases(text *lines) {
    text_printf(lines, "moe_load_tokens tokens=133 topk=6 hidden=1408 weights=fp4\n"
                       "moe_load_tokens tokens=9 topk=4 hidden=2880 weights=fp4\n"
                       "moe_load_tokens tokens=7 topk=32 hidden=128 weights=fp8 type=fp16 ids=int32\n"
                       "moe_load_tokens tokens=384 topk=1 hidden=768 weights=fp8 type=fp32\n"
                       "moe_load_tokens tokens=21 topk=6 hidden=1160 weights=bf16\n"
                       "moe_load_tokens tokens=5 topk=2 hidden=2880 weights=fp16 type=fp16 ids=int32\n");
}

static const moe_load_problem *problem_of(const op_trial *trial) {
    return (const moe_load_problem *)&trial->call.problem;
}

static void sample_routing(op_trial *trial, const mirror *ids, const mirror *weights) {
    token_state *state = trial->state;
    const moe_load_problem *load = problem_of(trial);
    for (int64_t token = 0; token < load->tokens; token++)
        for (int64_t slot = 0; slot < load->shape.topk; slot++) {
            const int64_t id = random_below(&state->random, 300) - 44;
            set_integer(ids, token, slot, id);
            if (weights->host)
                write_real(weights, weights->host + mirror_offset(weights, 0, token, slot), 1 / ((float)id + 0.5F));
        }
    mirror_upload(trial, ids);
    if (weights->host)
        mirror_upload(trial, weights);
}

static dg_status create(op_trial *trial) {
    const moe_load_problem *load = problem_of(trial);
    token_state *state = token_begin(trial, DG_FN_MOE_LOAD_TOKENS);
    if (!state)
        return gpu_finish(trial->gpu);
    const int64_t tokens = load->tokens, topk = load->shape.topk;
    const mirror *x = mirror_add(
        trial, (mirror_spec){"x", load->input_type, 2, .rows = tokens, .columns = load->shape.hidden, .alignment = 8});
    const mirror *ids = mirror_add(trial, (mirror_spec){"ids", load->id_type, 2, .rows = tokens, .columns = topk});
    const mirror *weights = mirror_add(trial, (mirror_spec){"weights", DG_FP32, 2, .rows = tokens, .columns = topk});
    /* Allocate the buffer only up to the end of its inputs, so that a write past them lands in a guard band. */
    const mirror *buffer =
        mirror_add(trial, (mirror_spec){"buffer", DG_UINT8, 2, .rows = 1, .columns = moe_lay_out(&load->shape).l1_acts,
                                        .alignment = DG_MOE_BUFFER_ALIGNMENT, .output = true});
    TRY(gpu_finish(trial->gpu));
    sample_routing(trial, ids, weights);
    fill_blocks(trial, x, 1, load->shape.mx ? 32 : 128, 448, false);
    state->args.load = (dg_moe_load_tokens_args){.size = sizeof(dg_moe_load_tokens_args),
                                                 .shape = moe_shape_for_api(&load->shape),
                                                 .buffer = buffer->tensor.data,
                                                 .x = x->tensor,
                                                 .topk_idx = ids->tensor,
                                                 .topk_weights = weights->tensor};
    trial->bytes = (double)x->bytes + (double)(tokens * load->shape.hidden) * 33 / 32;
    return DG_OK;
}

static const void *arguments(op_trial *trial, int copy) {
    token_state *state = trial->state;
    if (state->copies[copy])
        state->args.load.x.data = state->copies[copy];
    return &state->args.load;
}

static void expect_token(const moe_shape *shape, const float *row, uint8_t *values, uint8_t *scales) {
    const int block = shape->mx ? 32 : 128;
    memset(scales, 0, (size_t)(4 * MOE_SCALE_BLOCKS(shape->hidden)));
    for (int64_t first = 0; first < shape->hidden; first += block) {
        const int count = (int)min64(shape->hidden - first, block);
        const float scale = reference_scale(DG_E4M3, shape->mx, reference_amax(row + first, count));
        if (shape->mx)
            scales[first / 32] = (uint8_t)reference_ceil_ue8m0(scale);
        else
            memcpy(scales + first / 32, &scale, sizeof scale);
        for (int64_t i = first; i < first + count; i++)
            values[i] = (uint8_t)reference_encode(DG_E4M3, row[i] * reference_inverse(shape->mx, scale));
    }
}

static void verify(op_trial *trial, trial_verdict *verdict) {
    const moe_shape *shape = &problem_of(trial)->shape;
    const MoeLayout layout = moe_lay_out(shape);
    const mirror *ids = mirror_find(trial, "ids"), *weights = mirror_find(trial, "weights");
    const mirror *buffer = mirror_find(trial, "buffer");
    float *row = gpu_alloc_host(trial->gpu, (size_t)shape->hidden * sizeof(float));
    mirror_download(trial, buffer);
    for (int64_t token = 0; row && token < problem_of(trial)->tokens; token++) {
        mirror_read_row(mirror_find(trial, "x"), 0, token, row);
        if (shape->token_type == DG_NONE)
            expect_token(shape, row, buffer->host + layout.x + token * shape->hidden,
                         buffer->host + layout.x_sf + 4 * token * MOE_SCALE_BLOCKS(shape->hidden));
        for (int64_t i = 0; shape->token_type != DG_NONE && i < shape->hidden; i++)
            ((uint16_t *)(buffer->host + layout.x))[token * shape->hidden + i] =
                (uint16_t)reference_encode(shape->token_type, row[i]);
        mirror_read_row(weights, 0, token, (float *)(buffer->host + layout.topk_weights) + token * shape->topk);
        for (int64_t slot = 0; slot < shape->topk; slot++)
            ((int64_t *)(buffer->host + layout.topk_idx))[token * shape->topk + slot] = integer_at(ids, token, slot);
    }
    mirror_compare(buffer, verdict);
}

const workload moe_load_tokens_workload = {.operators = operators,
                                           .bench_cases = bench_cases,
                                           .check_cases = check_cases,
                                           .create = create,
                                           .arguments = arguments,
                                           .reset = token_reset,
                                           .verify = verify};
