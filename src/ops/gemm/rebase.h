/* The step that turns A's UE8M0 scales for each 32 of K into FP32 ones for each 128. */
#pragma once

#include "ops/gemm/problem.h"

/* A problem as the GEMM kernel sees it, and where its A and A's scales are. */
typedef struct {
    gemm_problem gemm;
    int a_slot, scale_slot;
    uint64_t a_offset, scale_offset;
} gemm_source;

gemm_source gemm_add_rebase_step(op_plan *plan, const gemm_problem *gemm);
