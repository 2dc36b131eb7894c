#include "harness/token/quantized.h"

#include "base/error.h"
#include "harness/token/reference.h"

#include <math.h>
#include <string.h>

static const quantize_problem *problem_of(const op_trial *trial) {
    return (const quantize_problem *)&trial->call.problem;
}

quantized_state *quantized_begin(op_trial *trial, dg_function function) {
    quantized_state *state = token_begin_with(trial, function, sizeof *state);
    const size_t bytes = sizeof(float) * (size_t)max64(problem_of(trial)->columns, (int64_t)TILE_SIDE * TILE_SIDE);
    for (int side = 0; side < 2 && state; side++)
        state->scratch[side] = gpu_alloc_host(trial->gpu, bytes);
    return state;
}

/* They are small enough that some values saturate, and a third of them are powers of two, which keep ties. */
static void sample_static_scales(op_trial *trial, const mirror *scales, int64_t count) {
    token_state *state = trial->state;
    if (trial->options.timed) {
        gpu_fill_uniform(trial->gpu, scales->tensor.data, DG_FP32, count, 0.01F, 0.02F, random_next(&state->random));
        return;
    }
    for (int64_t group = 0; group < count; group++) {
        const float significand = 1 + (float)random_below(&state->random, 3) / 3;
        write_real(scales, scales->host + mirror_offset(scales, group, 0, 0),
                   ldexpf(significand, -(int)random_below(&state->random, 9)));
    }
    mirror_upload(trial, scales);
}

dg_status quantized_add_tensors(op_trial *trial, int ndim, dg_quantize_args *args) {
    const quantize_problem *problem = problem_of(trial);
    const int64_t groups = leading_extent(problem), tokens = problem->tokens, columns = problem->columns;
    const int height = block_height(problem->block);
    const bool fp4 = problem->output_type == DG_E2M1X2, is_static = problem->block == DG_BLOCK_STATIC;
    /* By default as they are used: column-major for E4M3 activations, and row-major for weights. */
    const bool column_major = (height == 1 && !fp4) != token_variation_of(trial).flip_scales;
    const mirror *output = mirror_add(trial, (mirror_spec){"output", problem->output_type, ndim, groups, tokens,
                                                           fp4 ? columns / 2 : columns, .output = true});
    const mirror *scales = NULL, *given = NULL;
    if (!is_static || problem->row_scales)
        scales = mirror_add(trial, (mirror_spec){"scales", problem->scale_type, ndim, groups, ceil_div(tokens, height),
                                                 scale_columns(problem->scale_type, scales_in_a_row(problem)),
                                                 .output = true, .column_major = column_major});
    if (is_static)
        given = mirror_add(trial,
                           (mirror_spec){"static_scale", DG_FP32, problem->per_group ? 3 : 2, problem->groups, 1, 1});
    TRY(gpu_finish(trial->gpu));
    if (given && given->bytes)
        sample_static_scales(trial, given, problem->per_group ? problem->groups : 1);
    *args = (dg_quantize_args){.size = sizeof *args,
                               .flags = (problem->power_of_two ? DG_QUANTIZE_POWER_OF_TWO : 0) |
                                        (problem->ties_to_even ? DG_QUANTIZE_TIES_TO_EVEN : 0),
                               .output = output->tensor,
                               .scales = scales ? scales->tensor : (dg_tensor){0},
                               .block = (int32_t)problem->block,
                               .static_scale = given ? given->tensor : (dg_tensor){0},
                               .scale_ub = (float)problem->scale_ub};
    trial->bytes += (double)(output->bytes + (scales ? scales->bytes : 0));
    return DG_OK;
}

/* Both write the expected scale, and return its inverse. */
static float expect_static_scale(const op_trial *trial, const block_bounds *block) {
    const mirror *given = mirror_find(trial, "static_scale"), *scales = mirror_find(trial, "scales");
    const float scale = read_real(given, given->host + mirror_offset(given, block->layout_group, 0, 0));
    if (scales)
        write_real(scales, scales->host + mirror_offset(scales, block->group, block->top, 0), scale);
    return 1 / scale;
}

/* It is the one seen, if that is within bounds. */
static float expect_scale(const op_trial *trial, const block_bounds *block) {
    const quantize_problem *problem = problem_of(trial);
    const mirror *scales = mirror_find(trial, "scales");
    const bool power_of_two = problem->power_of_two || problem->scale_type != DG_FP32;
    const int64_t index = block->left / block_width(problem);
    const int64_t at = mirror_scale_offset(scales, block->group, block->top / block_height(problem->block), index);
    float bounds[2];
    for (int side = 0; side < 2; side++) {
        const float *values = block->bounds[side];
        const int64_t count = block->height * block->width;
        bounds[side] =
            problem->scale_ub > 0
                ? reference_scale(DG_E4M3, power_of_two, fminf(reference_amax(values, count), (float)problem->scale_ub))
                : reference_block_scale(problem->output_type, power_of_two, values, count);
    }
    const float seen = read_real(scales, scales->seen + at);
    const bool allowed = seen == bounds[1] || (!power_of_two && seen >= bounds[0] && seen <= bounds[1]);
    const float scale = allowed ? seen : bounds[0];
    if (problem->scale_type == DG_UE8M0X4 && index % 4 == 0)
        memset(scales->host + at, 0, 4);
    write_real(scales, scales->host + at, scale);
    return reference_inverse(power_of_two, scale);
}

static uint32_t encode(const quantize_problem *problem, float value) {
    return problem->output_type == DG_E2M1X2 ? reference_encode_e2m1(value, problem->ties_to_even)
                                             : reference_encode(problem->output_type, value);
}

static void expect_values(const op_trial *trial, const block_bounds *block, float inverse) {
    const mirror *output = mirror_find(trial, "output");
    const int64_t dtype = output->tensor.dtype, byte_values = dtype == DG_E2M1X2 ? 2 : 1;
    const uint32_t mask = dtype == DG_E2M1X2 ? 0xF : 0xFF;
    for (int64_t i = 0; i < block->height * block->width; i++) {
        const int64_t column = block->left + i % block->width, shift = column % byte_values * 4;
        const int64_t at = mirror_offset(output, block->group, block->top + i / block->width, column / byte_values);
        uint32_t code = encode(problem_of(trial), block->bounds[0][i] * inverse);
        if (code != (output->seen[at] >> shift & mask))
            code = encode(problem_of(trial), block->bounds[1][i] * inverse);
        output->host[at] = (uint8_t)((output->host[at] & ~(mask << shift)) | code << shift);
    }
}

void quantized_expect(const op_trial *trial, const block_bounds *block) {
    const bool is_static = problem_of(trial)->block == DG_BLOCK_STATIC;
    expect_values(trial, block, is_static ? expect_static_scale(trial, block) : expect_scale(trial, block));
}
