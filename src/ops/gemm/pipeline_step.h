/* The step of the GEMM kernel, kernel_templates/gemm/pipeline.cuh, as far as all its users share it. Each appends the
 * kernel's parameters in the order of that file's Params. */
#pragma once

#include "ops/gemm/maths.h"

/* A type and its template for each policy but the Math, which follows from the operands. */
typedef struct {
    const char *name; /* A word for the kernel's name. */
    struct {
        const char *type, *path;
    } schedule, a_loader, epilogue;
    int linears;
    bool has_padding;
    bool finds_early; /* As in gemm/constants.cuh. */
} gemm_policies;

/* Appends the step, with its source and its launch's shape. */
plan_step *gemm_begin_step(op_plan *plan, const gemm_policies *policies, const gemm_problem *gemm,
                           const gemm_config *config, const gemm_kernel *kernel);
/* The constants of gemm/elementwise.cuh. */
void gemm_add_output_constants(plan_step *step, const gemm_problem *gemm);

/* `slot` is GEMM_A or GEMM_B in these. */
tensor_map_layout gemm_operand_layout(const gemm_problem *gemm, int slot, int box_rows);
/* All but the addresses and tensor maps. */
TmaParams gemm_tma_params(const gemm_problem *gemm, int slot, const gemm_config *config, const gemm_kernel *kernel);
/* The main map of `params`. */
tensor_map_layout gemm_tma_layout(const gemm_problem *gemm, const TmaParams *params, int slot);
/* Binds the maps of `params`, which lie at `at`. */
void gemm_bind_tma(plan_step *step, size_t at, const TmaParams *params, const gemm_source *source, int slot);

/* In place of both, for a B in panels. `hints` are its TmaParams. */
void gemm_append_panels(plan_step *step, const gemm_source *source, const TmaParams *hints);

PipelineParams gemm_pipeline_params(const gemm_config *config, const gemm_kernel *kernel);
/* The same pair for what becomes of the sums. */
OutputParams gemm_output_params(const gemm_problem *gemm);
void gemm_bind_output(plan_step *step, size_t at, const gemm_source *source);

/* A matrix or a batch of them, in boxes that are swizzled over their width. */
tensor_map_layout gemm_map_layout(int64_t dtype, const int64_t extent[3], matrix_strides strides, int box_inner,
                                  int box_outer);
Divisor gemm_divisor(int64_t value);
