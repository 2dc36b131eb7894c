/* What a planner must know of each main loop, which is the kernel's Math policy. */
#pragma once

#include "ops/gemm/config.h"

/* Where a tensor is: an address slot, and bytes from its start. */
typedef struct {
    int slot;
    uint64_t offset;
} tensor_place;

/* A problem as the GEMM kernel sees it, after any kernel that prepares its operands. */
typedef struct {
    gemm_problem gemm;
    tensor_place places[GEMM_ARGUMENTS];
} gemm_source;

typedef struct {
    const char *policy, *path;
    int stage_k;
    bool promotes;            /* Products start from zero, in registers of their own, and are then added to the sums. */
    bool b_in_registers;      /* B is converted there, and so takes wgmma's 64-row side. */
    bool has_short_loop;      /* So a kernel can afford a copy of it for every 16 rows of a ragged tile. */
    bool skips_halves;        /* Its loop leaves out the second half of a tile that has no columns there. */
    int widest_mma;           /* Wider tiles take two wgmmas. */
    int conversion_registers; /* For B. */
    /* The room for scales in one stage. */
    int (*scale_bytes)(const gemm_problem *gemm, const gemm_tile *tile);
    /* Appends the policy's parameters, and binds their addresses. `b_gap` is as in TmaParams. */
    void (*append_params)(plan_step *step, const gemm_source *source, int b_gap);
    /* Optional: adds the policies and constants that only this loop has. */
    void (*add_to_source)(plan_step *step, const gemm_problem *gemm);
    /* Optional: the registers of the products that run at once and their scales, where `promotes` does not tell. */
    int (*product_registers)(const gemm_problem *gemm, const gemm_tile *tile, int mma_width);
} gemm_math;

__attribute__((pure)) const gemm_math *gemm_math_of(const gemm_problem *gemm);
/* The K of a stage that shares a scale of GEMM_A or GEMM_B. 0: the main loop applies none. */
int gemm_scale_k(const gemm_problem *gemm, int slot);

/* With every tensor where the caller put it. */
gemm_source gemm_source_of(const gemm_problem *gemm);

static inline void bind_place(plan_step *step, size_t param_offset, tensor_place place) {
    step_bind_address(step, param_offset, place.slot, place.offset);
}

static inline ScaleView scale_view(scale_strides strides) {
    return (ScaleView){.row_stride = strides.row, .k_stride = strides.k, .batch_stride = strides.batch};
}

/* MXFP4 sums that no scale of A interrupts move to FP32 after several K blocks: see math_mxfp4.cuh. */
static inline bool gemm_sums_in_runs(const gemm_problem *gemm) {
    return !scaled_in_loop(&gemm->a_format) && gemm_format_of(gemm)->math == MATH_MXFP4;
}
