/* The step of kernel_templates/layer/activate.cuh. */
#pragma once

#include "ops/gemm/maths.h"
#include "ops/layer/workspace.h"

typedef struct {
    tensor_place from, values, scales;
    linear_input to; /* Its strides. */
    int64_t from_stride, rows, columns;
    int scale_k;
    bool activates; /* Otherwise it only converts. */
    bool discards, next_starts_early;
    bool has_many_rows, follows_gemm;
} activate_job;

/* The strides of a linear's input in the workspace. */
linear_input layer_input_of(const layer_problem *layer, int linear, int64_t tokens);
/* From the sums of the linear before, at[-1], to this one's input. */
activate_job layer_job_between(const layer_problem *layer, int linear, int64_t tokens, const linear_places *at);
void layer_add_activation_constants(plan_step *step, const layer_problem *layer, bool activates, int scale_k);
plan_step *layer_add_activate_step(op_plan *plan, const layer_problem *layer, const device_info *device,
                                   const activate_job *job);
