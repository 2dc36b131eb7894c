/* What every kernel that walks the rows of A is told about their groups. */
#pragma once

#include "base/arith.h"
#include "dgjit/gemm.h"
#include "ops/gemm/config.h"

/* A ROWS_ value. */
static inline int gemm_row_layout(const gemm_problem *gemm) {
    if (gemm->kind != GEMM_CONTIGUOUS)
        return ROWS_MASKED;
    return gemm->layout == DG_GROUP_BY_IDS           ? ROWS_BY_RUNS
           : gemm->layout == DG_GROUP_BY_PREFIX_SUMS ? ROWS_BY_PREFIX_SUMS
                                                     : ROWS_BY_OFFSETS;
}

/* 1: the groups have no padding. */
static inline int gemm_row_alignment(const gemm_problem *gemm) {
    return gemm->kind == GEMM_CONTIGUOUS && gemm->layout != DG_GROUP_BY_OFFSETS ? (int)gemm->alignment : 1;
}

/* The rows of one matrix of A for which a grid is sized. Its blocks stride over any more. */
static inline int64_t gemm_likely_rows(const gemm_problem *gemm) {
    return gemm->kind == GEMM_MASKED ? max64(gemm->group_rows * 2, 1) : gemm->m;
}
