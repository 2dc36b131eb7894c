/* The workload of quantize and swiglu_quantize. */
#include "base/arith.h"
#include "base/error.h"
#include "harness/token/quantized.h"
#include "harness/token/reference.h"
#include "harness/token/samples.h"

#include <math.h>
#include <string.h>

/* How far an FP32 silu may be from the true one. It decides a byte only next to a rounding boundary. */
static const double SILU_TOLERANCE = 6e-7;

static void bench_cases(text *lines) {
    text_printf(lines, "quantize tokens=4096 k=7168\n"
                       "swiglu_quantize tokens=8192 inter=2048\n"
                       "quantize tokens=16384 k=7168\n"
                       "swiglu_quantize tokens=32768 inter=2048\n");
}

static void check_cases(text *lines) {
    text_printf(lines, "quantize tokens=133 k=7168\n"
                       "quantize tokens=133 k=2880 block=1x32 scales=ue8m0x4 type=fp16\n"
                       "quantize tokens=300 k=1000 block=128x1 type=fp32\n"
                       "quantize tokens=576 k=1152 block=128x128 power_of_two=1 groups=2\n"
                       "quantize tokens=133 k=2880 out=e2m1 block=1x32 scales=ue8m0\n"
                       "quantize tokens=133 k=2880 out=e2m1 block=1x32 scales=ue8m0 ties_to_even=1\n"
                       "quantize tokens=133 k=360 block=1x64\n"
                       "quantize tokens=133 k=7168 block=token scale_ub=30\n"
                       "quantize tokens=133 k=1076 block=static groups=3 per_group=1\n"
                       "swiglu_quantize tokens=133 inter=2048\n"
                       "swiglu_quantize tokens=700 inter=768 block=token rows=masked groups=40\n"
                       "swiglu_quantize tokens=65 inter=768 rows=masked groups=8 limit=10 row_weights=1\n"
                       "swiglu_quantize tokens=1000 inter=384 rows=prefix_sums groups=7 alignment=16 scales=ue8m0\n");
}

/* The group that a row belongs to, or -1 if it is not in use. `group` is its index in the leading dimension. */
static int64_t group_of_row(const op_trial *trial, int64_t group, int64_t row) {
    const quantize_problem *problem = (const quantize_problem *)&trial->call.problem;
    const mirror *layout = mirror_find(trial, "layout");
    if (problem->rows != DG_ROWS_PREFIX_SUMS)
        return problem->rows == DG_ROWS_DENSE || row < integer_at(layout, 0, group) ? group : -1;
    for (int64_t g = 0, start = 0; g < problem->groups; g++) {
        if (row >= start && row < integer_at(layout, 0, g))
            return g;
        start = round_up(max64(integer_at(layout, 0, g), 0), problem->alignment);
    }
    return -1;
}

/* A timed trial uses every row. A checked one has empty groups, and masked counts that are out of range. */
static void sample_layout(op_trial *trial, const mirror *layout) {
    const quantize_problem *problem = (const quantize_problem *)&trial->call.problem;
    token_state *state = trial->state;
    const int64_t tokens = problem->tokens, edges[] = {tokens, 0, -3, tokens + 5, 1};
    for (int64_t group = 0, end = 0; group < problem->groups; group++) {
        if (problem->rows == DG_ROWS_MASKED)
            end = trial->options.timed      ? tokens
                  : group < COUNT_OF(edges) ? edges[group]
                                            : random_below(&state->random, tokens + 1);
        else if (trial->options.timed)
            end = min64(round_up(tokens * (group + 1) / problem->groups, problem->alignment), tokens);
        else
            end = round_up(end, problem->alignment) +
                  (group % 3 == 1 ? 0 : 1 + random_below(&state->random, 1 + 2 * tokens / problem->groups));
        set_integer(layout, 0, group, end);
    }
    mirror_upload(trial, layout);
}

/* Gives rows their weights, and poisons the rows that are not in use. */
static void finish_rows(op_trial *trial, const mirror *input, const mirror *weights) {
    const quantize_problem *problem = (const quantize_problem *)&trial->call.problem;
    token_state *state = trial->state;
    for (int64_t group = 0; group < leading_extent(problem) && input->bytes; group++) {
        for (int64_t row = 0; row < problem->tokens; row++) {
            if (group_of_row(trial, group, row) < 0)
                memset(input->host + mirror_offset(input, group, row, 0), POISON_BYTE,
                       (size_t)mirror_offset(input, 0, 0, 2 * problem->columns));
            else if (weights)
                write_real(weights, weights->host + mirror_offset(weights, 0, group, row),
                           sample_normal(&state->random));
        }
    }
    mirror_upload(trial, input);
    if (weights)
        mirror_upload(trial, weights);
}

static dg_status add_swiglu_arguments(op_trial *trial, const mirror *input, dg_quantize_args plain) {
    const quantize_problem *problem = (const quantize_problem *)&trial->call.problem;
    const mirror *weights = NULL, *layout = NULL;
    if (problem->weighted)
        weights = mirror_add(trial, (mirror_spec){"row_weights", DG_FP32, input->tensor.ndim - 1,
                                                  .rows = problem->groups, .columns = problem->tokens});
    if (problem->rows != DG_ROWS_DENSE)
        layout = mirror_add(trial, (mirror_spec){"layout", DG_INT32, 1, .columns = problem->groups});
    TRY(gpu_finish(trial->gpu));
    if (layout)
        sample_layout(trial, layout);
    if (!trial->options.timed)
        finish_rows(trial, input, weights);
    else if (weights)
        mirror_fill_normal(trial, weights);
    ((token_state *)trial->state)->args.swiglu =
        (dg_swiglu_quantize_args){.size = sizeof(dg_swiglu_quantize_args),
                                  .flags = plain.flags | (isinf(problem->limit) ? 0 : DG_SWIGLU_CLAMP),
                                  .input = plain.input,
                                  .output = plain.output,
                                  .scales = plain.scales,
                                  .row_weights = weights ? weights->tensor : (dg_tensor){0},
                                  .layout = layout ? layout->tensor : (dg_tensor){0},
                                  .block = plain.block,
                                  .rows = (int32_t)problem->rows,
                                  .alignment = (int32_t)problem->alignment,
                                  .limit = (float)problem->limit,
                                  .static_scale = plain.static_scale,
                                  .scale_ub = plain.scale_ub};
    return DG_OK;
}

static dg_status create(op_trial *trial) {
    const quantize_problem *problem = (const quantize_problem *)&trial->call.problem;
    quantized_state *state = quantized_begin(trial, problem->swiglu ? DG_FN_SWIGLU_QUANTIZE : DG_FN_QUANTIZE);
    if (!state)
        return gpu_finish(trial->gpu);
    const int64_t groups = leading_extent(problem), columns = problem->columns;
    const int ndim = groups != 1 || problem->rows == DG_ROWS_MASKED ? 3 : 2;
    const mirror *input = mirror_add(trial, (mirror_spec){"input", problem->input_type, ndim, groups, problem->tokens,
                                                          .columns = problem->swiglu ? 2 * columns : columns});
    dg_quantize_args *args = &state->token.args.quantize;
    TRY(quantized_add_tensors(trial, ndim, args));
    fill_blocks(trial, input, block_height(problem->block), (int)block_width(problem),
                problem->output_type == DG_E2M1X2 ? 6 : 448, problem->swiglu);
    args->input = input->tensor;
    trial->bytes += (double)input->bytes;
    return problem->swiglu ? add_swiglu_arguments(trial, input, *args) : DG_OK;
}

/* The two bounds differ only after SwiGLU. */
static void read_block(const op_trial *trial, const block_bounds *block, float *const bounds[2]) {
    const quantize_problem *problem = (const quantize_problem *)&trial->call.problem;
    const mirror *input = mirror_find(trial, "input"), *weights = mirror_find(trial, "row_weights");
    for (int64_t i = 0; i < block->height * block->width; i++) {
        const int64_t row = block->top + i / block->width, column = block->left + i % block->width;
        const float value = read_real(input, input->host + mirror_offset(input, block->group, row, column));
        bounds[0][i] = bounds[1][i] = value;
        if (!problem->swiglu)
            continue;
        const float up =
            read_real(input, input->host + mirror_offset(input, block->group, row, problem->columns + column));
        const float weight =
            weights ? read_real(weights, weights->host + mirror_offset(weights, 0, block->group, row)) : 1;
        bounds[0][i] = reference_swiglu(value, up, (float)problem->limit, weight, -SILU_TOLERANCE);
        bounds[1][i] = reference_swiglu(value, up, (float)problem->limit, weight, SILU_TOLERANCE);
    }
}

static void verify(op_trial *trial, trial_verdict *verdict) {
    const quantize_problem *problem = (const quantize_problem *)&trial->call.problem;
    const quantized_state *state = trial->state;
    const int64_t height = block_height(problem->block), width = block_width(problem);
    block_bounds block = {.bounds = {state->scratch[0], state->scratch[1]}};
    token_download_outputs(trial);
    for (block.group = 0; block.group < leading_extent(problem); block.group++) {
        for (block.top = 0; block.top < problem->tokens; block.top += height) {
            block.layout_group = group_of_row(trial, block.group, block.top);
            if (block.layout_group < 0)
                continue;
            block.height = min64(height, problem->tokens - block.top);
            for (block.left = 0; block.left < problem->columns; block.left += width) {
                block.width = min64(width, problem->columns - block.left);
                read_block(trial, &block, state->scratch);
                quantized_expect(trial, &block);
            }
        }
    }
    token_compare_outputs(trial, verdict);
}

const workload quantize_workload = {.operators = (const char *const[]){"quantize", "swiglu_quantize", NULL},
                                    .bench_cases = bench_cases,
                                    .check_cases = check_cases,
                                    .create = create,
                                    .arguments = token_arguments,
                                    .reset = token_reset,
                                    .verify = verify};
