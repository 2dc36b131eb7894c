/* The quantized outputs of a trial whose problem starts with a quantize_problem, and what they should hold. */
#pragma once

#include "harness/token/mirror.h"
#include "ops/token/quantize.h"

typedef struct {
    token_state token;
    float *scratch[2]; /* Each has room for a row or a tile. */
} quantized_state;

/* Null without memory. */
quantized_state *quantized_begin(op_trial *trial, dg_function function);
/* Adds "output" and, where the call has them, "scales" and "static_scale". Fills all of `args` but its input. */
dg_status quantized_add_tensors(op_trial *trial, int ndim, dg_quantize_args *args);

/* One block, with the least and the greatest magnitude that each value may have. */
typedef struct {
    int64_t group, top, left, height, width;
    int64_t layout_group; /* The group, which with prefix sums is no dimension of the tensors. */
    const float *bounds[2];
} block_bounds;

/* Writes what the block's values and scale should be, between token_download_outputs and token_compare_outputs. */
void quantized_expect(const op_trial *trial, const block_bounds *block);
