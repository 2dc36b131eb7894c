/* What follows from sizes at which the rows of contiguous tensors are not 16-byte aligned. Strides choose no kernel,
 * as warm-up does not know them. So these ask only N and K. */
#pragma once

#include "ops/gemm/problem.h"

enum { GEMM_ALIGNED_N = 8 };

/* The GEMMs of a model's linear layers and experts. */
static inline bool gemm_takes_any_size(const gemm_problem *gemm) {
    return gemm->kind == GEMM_DENSE || gemm_groups_rows(gemm);
}

/* Then C and D need only their elements' alignment. */
static inline bool gemm_has_unaligned_output(const gemm_problem *gemm) {
    return gemm_takes_any_size(gemm) && gemm->n % GEMM_ALIGNED_N != 0;
}

/* Then a first kernel copies A, which needs only its elements' alignment. */
static inline bool gemm_copies_a(const gemm_problem *gemm) {
    const int64_t aligned_k = gemm->a_format.type == DG_E4M3 ? 16 : 8;
    return gemm->reordered ||
           (gemm_takes_any_size(gemm) && gemm->a_major == MAJOR_K && (gemm->k & (aligned_k - 1)) != 0);
}
