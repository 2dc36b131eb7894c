/* The main loop for E4M3 operands with a scale for each 32 or 64 of K: kernel_templates/gemm/math_fp8_groups.cuh. */
#pragma once

#include "ops/gemm/maths.h"

extern const gemm_math gemm_fp8_groups_math;

/* The groups in a K block: 2 or 4. */
int gemm_fp8_group_count(const gemm_problem *gemm);
