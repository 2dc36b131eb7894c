/* The inside of a GEMM trial. */
#pragma once

#include "dgjit/gemm.h"
#include "harness/gemm/variation.h"
#include "harness/gpu_internal.h"
#include "ops/gemm/problem.h"

/* Whatever a call passes, a trial sees [matrices, rows, columns]; for A, B and their scales, columns run along K. */
typedef struct {
    dg_tensor view;
    memory_range buffer;
} gemm_tensor;

/* After the address slots: what a checkpoint has beside B and its scales, and what dg_pack_weights makes of them. */
enum { TRIAL_ZERO_POINTS = GEMM_ARGUMENTS, TRIAL_TENSOR_SCALE, TRIAL_GROUP_INDEX, TRIAL_PACKED, TRIAL_TENSORS };

/* Every kind of GEMM is a list of these: rows of D get the product of the same rows of A and a matrix of B. */
typedef struct {
    int64_t a_matrix, b_matrix, d_matrix;
    int64_t first_row, rows;
    int64_t zeroed_rows; /* Follow `rows`. */
    int64_t first_k, k;
    int64_t first_scale; /* The column of the scales at `first_k`. */
} gemm_part;

typedef struct {
    bool ready;
    compare_params params;
    int64_t tallest_span, elements;
    char *d_copy;
} gemm_reference;

typedef struct {
    gemm_problem problem;
    gemm_variation variation;
    gemm_tensor tensors[TRIAL_TENSORS]; /* With `c_is_d`, C is what D holds before a call. */
    bool c_is_d;
    dg_weights weights; /* If the call takes packed ones. The problem's B is then the checkpoint's. */

    gemm_part *parts; /* Room for gemm_max_parts. */
    int64_t part_count;
    bool undefined; /* The layout breaks the rules, so D's rows may hold anything. */
    gemm_reference reference;

    union {
        dg_gemm_args plain;
        dg_grouped_gemm_args grouped;
    } args;
    /* The inputs that rotate, each with its member of `args`. */
    int rotating_count;
    struct {
        void **address;
        void *copies[TRIAL_MAX_COPIES];
    } rotating[3];
} gemm_trial;

static inline bool gemm_has_layout(const gemm_problem *problem) {
    return gemm_groups_rows(problem) || problem->kind == GEMM_ALONG_K;
}

/* Whether the operands are flat arrays, in which each group along K has a K-major block. */
static inline bool gemm_has_flat_operands(const gemm_problem *problem) {
    return problem->kind == GEMM_ALONG_K && problem->a_major == MAJOR_K;
}

/* The quant_ operators take packed weights, but for those with one scale, which packing would give to each channel. */
static inline bool gemm_packs_weights(const gemm_problem *problem) {
    return problem->weights && problem->b_format.scale_block != SCALE_TENSOR;
}

/* groups.c: host arithmetic only. */

/* A contiguous call that leaves `m` out has room for equal groups. This gives it just what the default sizes need. */
void gemm_fit_default_rows(gemm_problem *problem);
/* The benchmark's group sizes, cut to fit the problem. Slices of K are multiples of 128, 16 or 1, as K itself is. */
void gemm_default_sizes(const gemm_problem *problem, int32_t *sizes);
int64_t gemm_layout_length(const gemm_problem *problem);
/* Groups are cut where the rows run out. Ids for an `m` that is no multiple of the alignment get no padding. */
void gemm_write_layout(const gemm_problem *problem, const int32_t *sizes, int32_t *layout);
int64_t gemm_max_parts(const gemm_problem *problem);
/* Returns the count of parts, or -1 if the layout leaves the result undefined. `layout` is null without groups. */
int64_t gemm_find_parts(const gemm_problem *problem, const int32_t *layout, gemm_part *parts);

/* tensors.c */

void gemm_allocate(op_trial *trial);
/* Fills what the groups do not change. */
void gemm_fill_fixed_inputs(op_trial *trial);
/* Fills what the parts read, and poisons the rest. */
void gemm_fill_grouped_inputs(op_trial *trial);
void *tensor_element(const dg_tensor *view, int64_t matrix, int64_t row, int64_t column);

/* packing.c */

/* Draws an order of K, if the call has one, and packs B. A later call packs into the same memory. */
void gemm_pack_weights(op_trial *trial);

/* verify.c */
reference_operand gemm_reference_operand(const gemm_trial *state, int slot, const gemm_part *part);
void gemm_verify(op_trial *trial, trial_verdict *result);

/* cases.c */
void gemm_bench_cases(text *lines);
void gemm_check_cases(text *lines);

/* cublaslt.c */
int gemm_cublas_peers(op_trial *trial, trial_peer peers[TRIAL_MAX_PEERS], text *notes);
