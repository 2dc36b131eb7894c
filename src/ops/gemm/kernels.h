/* Which templates and constants make each GEMM kernel. */
#pragma once

#include "ops/gemm/config.h"

/* Appends the step of the pipeline kernel, with its source and thread count set. */
plan_step *gemm_add_pipeline_step(op_plan *plan, const gemm_problem *gemm, const gemm_tile *tile,
                                  const gemm_kernel *kernel);
