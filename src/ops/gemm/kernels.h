/* Which templates and constants make each GEMM kernel. */
#pragma once

#include "ops/gemm/config.h"

/* A word for the kernel's name, and the templates of all policies but Math, which follows from the types. */
typedef struct {
    const char *name, *schedule, *feed, *epilogue;
} gemm_policies;

/* Appends the step of the pipeline kernel, with its source and thread count set. */
plan_step *gemm_add_step_with(op_plan *plan, const gemm_policies *policies, const gemm_problem *gemm,
                              const gemm_tile *tile, const gemm_kernel *kernel);
/* The same with the policies of a plain GEMM. */
plan_step *gemm_add_pipeline_step(op_plan *plan, const gemm_problem *gemm, const gemm_tile *tile,
                                  const gemm_kernel *kernel);
