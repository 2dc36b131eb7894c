/* Runs lists of GEMM calls. Tests skip on a GPU that has no GEMMs. */
#pragma once

#include "dgjit/gemm.h"
#include "gpu/support/gpu_test.h"
#include "harness/gemm/variation.h"
#include "ops/gemm/problem.h"

typedef struct {
    gemm_variation variation;
    int sm_budget;
    int config_step;               /* 0: the planner's pick alone. Otherwise also every `config_step`-th candidate. */
    const int32_t *sizes, *layout; /* Either replaces the default groups. */
    /* Runs in place of gemm_runs_right, and returns whether all was right. */
    bool (*scenario)(op_trial *trial, const op_config *config);
} gemm_test;

/* `calls` holds calls and ranges, one after another. Their kernels are compiled in parallel first. Shows the first
 * several failures before the test fails. */
void assert_gemms_right(const char *calls, gemm_test how);

/* Resets the outputs, launches with the trial's queue as it is, and judges the result. */
bool gemm_runs_right(op_trial *trial, const op_config *config);
/* For tests that drive one trial themselves. */
void start_gemm(op_trial *trial, const char *call, const gemm_variation *variation);
/* A copy of a tensor's buffer as it is now, in the arena. */
void *gemm_snapshot(op_trial *trial, int slot);
/* Whether D has the bytes of an earlier snapshot. */
bool gemm_output_equals(op_trial *trial, const void *snapshot);

/* A small, ragged call of every operator and layout, for each of the few-token and the many-token kernels. */
#define DENSE_CALLS                                                                                                    \
    "fp8_dense m=5 n=584 k=1168   fp8_dense m=133 n=584 k=1168   fp8_dense m=1100 n=2120 k=656 "                       \
    "bf16_dense m=5 n=584 k=1000  bf16_dense m=1100 n=2120 k=328 fp8_wgrad m=300 n=584 k=656 "
#define STACKED_CALLS                                                                                                  \
    "bmk_bnk_mn s=37 m=133 n=136 k=200  bhr_hdr_bhd b=5 h=7 r=520 d=136  bhr_hdr_bhd b=300 h=3 r=264 d=264 "           \
    "bhr_hdr_bhd b=37 h=3 r=528 d=264 type=fp8  bhd_hdr_bhr b=37 h=3 r=264 d=136 "
#define GROUPED_CALLS                                                                                                  \
    "fp8_contiguous groups=5 rows=150 n=584 k=656  fp8_contiguous groups=5 rows=150 n=584 k=656 layout=prefix_sums "   \
    "fp8_contiguous groups=37 rows=21 n=264 k=656 layout=offsets  bf16_contiguous groups=5 rows=150 n=584 k=328 "      \
    "fp8_masked groups=5 rows=9 n=584 k=656  fp8_masked groups=5 rows=150 n=584 k=656 "                                \
    "bf16_masked groups=5 rows=50 n=584 k=328 "                                                                        \
    "fp8_k_grouped groups=5 m=264 n=328 k=1280 c=1  bf16_k_grouped groups=5 m=264 n=328 k=1280 c=1 "
#define FP4_CALLS                                                                                                             \
    "fp4_dense m=5 n=584 k=1184  fp4_dense m=300 n=584 k=672 b_layout=checkpoint a_scale=ue8m0 "                              \
    "fp4_contiguous groups=5 rows=150 n=584 k=672 a_scale=ue8m0  fp4_masked groups=5 rows=9 n=584 k=640 b_layout=checkpoint " \
    "fp4_masked groups=5 rows=50 n=584 k=672 a_scale=ue8m0 "
#define EVERY_KIND_OF_CALL DENSE_CALLS STACKED_CALLS GROUPED_CALLS FP4_CALLS
