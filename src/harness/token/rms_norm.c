/* The workload of rms_norm. */
#include "base/error.h"
#include "harness/token/quantized.h"
#include "harness/token/reference.h"
#include "harness/token/samples.h"

#include <math.h>

/* How far the FP32 result may be from the true one. It decides a value only next to a rounding boundary. */
static const double NORM_TOLERANCE = 0x1p-19;

static void bench_cases(text *lines) {
    text_printf(lines, "rms_norm tokens=1 k=7168 residual=1\n"
                       "rms_norm tokens=16384 k=7168 residual=1\n");
}

static void check_cases(text *lines) {
    text_printf(lines, "rms_norm tokens=133 k=7168 residual=1\n"
                       "rms_norm tokens=133 k=1076 type=fp16 gemma=1 normalized=1 block=token\n");
}

static const rms_norm_problem *problem_of(const op_trial *trial) {
    return (const rms_norm_problem *)&trial->call.problem;
}

static const mirror *add_rows(op_trial *trial, const char *name, bool output) {
    const quantize_problem *shape = &problem_of(trial)->quantize;
    return mirror_add(trial, (mirror_spec){name, shape->input_type, shape->groups == 1 ? 2 : 3, shape->groups,
                                           shape->tokens, shape->columns, .output = output});
}

/* On the host, so that the gaps stay poison, unless the trial is timed. */
static void fill_normal(op_trial *trial, const mirror *input, int64_t groups, int64_t rows) {
    token_state *state = trial->state;
    if (trial->options.timed) {
        mirror_fill_normal(trial, input);
        return;
    }
    for (int64_t row = 0; row < groups * rows; row++)
        for (int64_t column = 0; column < problem_of(trial)->quantize.columns; column++)
            write_real(input, input->host + mirror_offset(input, row / rows, row % rows, column),
                       sample_normal(&state->random));
    mirror_upload(trial, input);
}

static void reset(op_trial *trial) {
    token_reset(trial);
    const mirror *residual = mirror_find(trial, "residual");
    if (!residual || !residual->bytes)
        return;
    gpu_copy(trial->gpu, residual->tensor.data, mirror_find(trial, "old_residual")->tensor.data, residual->bytes);
}

static dg_status create(op_trial *trial) {
    const rms_norm_problem *norm = problem_of(trial);
    const int64_t columns = norm->quantize.columns;
    quantized_state *state = quantized_begin(trial, DG_FN_RMS_NORM);
    if (!state)
        return gpu_finish(trial->gpu);
    const mirror *input = add_rows(trial, "input", false);
    const mirror *weight = mirror_add(trial, (mirror_spec){"weight", input->tensor.dtype, 1, .columns = columns});
    const mirror *residual = norm->residual ? add_rows(trial, "residual", true) : NULL;
    const mirror *old_residual = norm->residual ? add_rows(trial, "old_residual", false) : NULL;
    const mirror *normalized = norm->normalized ? add_rows(trial, "normalized", true) : NULL;
    dg_quantize_args quantize = {0};
    if (norm->quantize.output_type != DG_NONE)
        TRY(quantized_add_tensors(trial, input->tensor.ndim, &quantize));
    TRY(gpu_finish(trial->gpu));
    fill_blocks(trial, input, 1, (int)max64(columns, 1), 448, true);
    fill_normal(trial, weight, 1, 1);
    if (old_residual)
        fill_normal(trial, old_residual, norm->quantize.groups, norm->quantize.tokens);
    reset(trial);
    state->token.args.norm = (dg_rms_norm_args){.size = sizeof(dg_rms_norm_args),
                                                .flags = quantize.flags | (norm->gemma ? DG_RMS_NORM_GEMMA : 0),
                                                .input = input->tensor,
                                                .weight = weight->tensor,
                                                .residual = residual ? residual->tensor : (dg_tensor){0},
                                                .normalized = normalized ? normalized->tensor : (dg_tensor){0},
                                                .output = quantize.output,
                                                .scales = quantize.scales,
                                                .static_scale = quantize.static_scale,
                                                .block = quantize.block,
                                                .scale_ub = quantize.scale_ub,
                                                .epsilon = (float)norm->epsilon};
    trial->bytes += (double)input->bytes * (double)(1 + 2 * norm->residual + norm->normalized) + (double)weight->bytes;
    return DG_OK;
}

static float rounded_to(int64_t dtype, double value) {
    return reference_decode(dtype, reference_encode(dtype, (float)value));
}

/* Reads the row that is normalized, and expects it in the residual. */
static void read_sums(const op_trial *trial, int64_t group, int64_t row, float *sums) {
    const mirror *residual = mirror_find(trial, "residual"), *old = mirror_find(trial, "old_residual");
    mirror_read_row(mirror_find(trial, "input"), group, row, sums);
    for (int64_t column = 0; residual && column < problem_of(trial)->quantize.columns; column++) {
        const int64_t at = mirror_offset(residual, group, row, column);
        sums[column] = rounded_to(residual->tensor.dtype, sums[column] + read_real(old, old->host + at));
        write_real(residual, residual->host + at, sums[column]);
    }
}

/* Finds the bounds of a row's results. Where the call stores them, both become the stored value if that is one of
 * them, so the quantized output must be that of a separate call. */
static void bound_row(const op_trial *trial, int64_t group, int64_t row, float *const bounds[2]) {
    const rms_norm_problem *norm = problem_of(trial);
    const int64_t columns = norm->quantize.columns;
    const mirror *weight = mirror_find(trial, "weight"), *normalized = mirror_find(trial, "normalized");
    read_sums(trial, group, row, bounds[0]);
    double squares = 0;
    for (int64_t column = 0; column < columns; column++)
        squares += (double)bounds[0][column] * bounds[0][column];
    const double rms = sqrt(squares / (double)columns + norm->epsilon);
    for (int64_t column = 0; column < columns; column++) {
        const double gain = read_real(weight, weight->host + mirror_offset(weight, 0, 0, column));
        const double exact = bounds[0][column] / rms * (norm->gemma ? 1 + gain : gain);
        float low = rounded_to(weight->tensor.dtype, exact * (1 - NORM_TOLERANCE));
        float high = rounded_to(weight->tensor.dtype, exact * (1 + NORM_TOLERANCE));
        if (normalized) {
            const int64_t at = mirror_offset(normalized, group, row, column);
            low = high = read_real(normalized, normalized->seen + at) == high ? high : low;
            write_real(normalized, normalized->host + at, low);
        }
        bounds[0][column] = low;
        bounds[1][column] = high;
    }
}

static void expect_row(const op_trial *trial, int64_t group, int64_t row) {
    const quantize_problem *problem = &problem_of(trial)->quantize;
    float *const *bounds = ((const quantized_state *)trial->state)->scratch;
    bound_row(trial, group, row, bounds);
    const int64_t width = block_width(problem);
    for (int64_t left = 0; left < problem->columns && problem->output_type != DG_NONE; left += width)
        quantized_expect(trial, &(block_bounds){group, row, left, 1, min64(width, problem->columns - left),
                                                .layout_group = group, .bounds = {bounds[0] + left, bounds[1] + left}});
}

static void verify(op_trial *trial, trial_verdict *verdict) {
    const quantize_problem *problem = &problem_of(trial)->quantize;
    token_download_outputs(trial);
    for (int64_t group = 0; group < problem->groups; group++)
        for (int64_t row = 0; row < problem->tokens && problem->columns > 0; row++)
            expect_row(trial, group, row);
    token_compare_outputs(trial, verdict);
}

const workload rms_norm_workload = {.operators = (const char *const[]){"rms_norm", NULL},
                                    .bench_cases = bench_cases,
                                    .check_cases = check_cases,
                                    .create = create,
                                    .arguments = token_arguments,
                                    .reset = reset,
                                    .verify = verify};
