/* What every GEMM operator lays over op_problem. */
#pragma once

#include "ops/gemm/formats.h"

typedef enum {
    GEMM_DENSE,
    GEMM_BATCHED,      /* `batches` independent products. */
    GEMM_BATCH_REDUCE, /* The sum of `batches` products. */
    GEMM_CONTIGUOUS,   /* `batches` groups share the m rows of A and D, as `layout` says. */
    GEMM_MASKED,       /* `batches` groups of at most m rows each. */
    GEMM_ALONG_K       /* `batches` groups share k. */
} gemm_kind;

/* How A reaches the stages. */
typedef enum { A_BY_TMA, A_GATHERED, A_CONVERTED } gemm_loading;

typedef enum { MAJOR_K, MAJOR_MN } gemm_major;

/* Address slots of an op_call. */
enum {
    GEMM_A,
    GEMM_A_SCALE,
    GEMM_B,
    GEMM_B_SCALE,
    GEMM_C,
    GEMM_D,
    GEMM_LAYOUT,
    GEMM_BIAS,
    GEMM_B_CHANNEL_SCALE, /* Of panels. */
    GEMM_K_ORDER,         /* Of reordered weights. Those of two groups lie as far apart as their B's. */
    GEMM_ARGUMENTS
};

enum { GEMM_SCALE_BLOCK = 128 };

/* In elements. `outer` steps along the matrix dimension whose stride is not 1. */
typedef struct {
    int64_t outer, batch;
} matrix_strides;

typedef struct {
    int64_t row, k, batch;
} scale_strides;

typedef struct {
    int64_t kind; /* gemm_kind */
    int64_t m, n, k, batches;
    int64_t group_rows;  /* Row groups: the expected rows in each. */
    int64_t actual_rows; /* Only for the groups that check and bench make. 0: as expected. */
    operand_format a_format, b_format;
    int64_t weights;  /* For the quant_ operators: b_format as one of gemm_weights. */
    int64_t a_scales; /* And an E4M3 a_format as one of gemm_a_scales. */
    int64_t out;      /* The dtype of C and D. */
    int64_t has_c;    /* Flag. */
    double alpha;
    int64_t bias_type;        /* DG_NONE: there is none. */
    int64_t activation;       /* A DG_ACTIVATION_ value. */
    int64_t a_major, b_major; /* gemm_major */
    int64_t layout;           /* GEMM_CONTIGUOUS: DG_GROUP_BY_IDS, _PREFIX_SUMS or _OFFSETS. */
    int64_t alignment, keep_padding;
    int64_t zero_all_padding; /* Ids only. Like strides it is no field, as it changes neither kernel nor config. */
    int64_t scale_blocks;     /* E4M3 groups along K: the columns of the scales. */
    int64_t head_left, head_mid, head_right;
    matrix_strides a, b, c, d, bias; /* The bias's `outer` steps along N. */
    scale_strides a_scale, b_scale;  /* In elements of their tensors. */
    int64_t b_is_constant;           /* Flag. It is no field, as it changes neither kernel nor config. */
    int64_t a_loading;               /* A gemm_loading. Like the next two, it is no field, as only layers set it. */
    int64_t claims_tiles;            /* Flag. */
    int64_t trusts_rows;             /* Flag: tiles need no room for far more than `group_rows`. */
    int64_t reordered;               /* Flag. */
    int64_t k_lead, packed_k;        /* Of packed weights: as in dg_weights_format. Otherwise 0 and k. */
} gemm_problem;

_Static_assert(sizeof(gemm_problem) <= sizeof(op_problem), "a GEMM's members fit the memo key");

static inline const gemm_problem *as_gemm(const op_problem *problem) {
    return (const gemm_problem *)problem;
}

/* Null only for operands that `describe` or `check` refuses. */
static inline const gemm_format *gemm_format_of(const gemm_problem *gemm) {
    const gemm_format *format = gemm_format_for(gemm->a_format.type, gemm->b_format.type);
    return has_fine_scales(&gemm->a_format) || has_fine_scales(&gemm->b_format) ? gemm_finest_format(format) : format;
}

/* `slot` is GEMM_A or GEMM_B, or that of their scales. */
static inline const operand_format *gemm_operand(const gemm_problem *gemm, int slot) {
    return slot < GEMM_B ? &gemm->a_format : &gemm->b_format;
}

/* Null if B has no scales, or none that are served with these types. */
static inline const scale_option *gemm_b_scale_option(const gemm_problem *gemm) {
    const gemm_format *format = gemm_format_of(gemm);
    return format ? scale_option_for(format->b_scales, &gemm->b_format) : NULL;
}

static inline bool gemm_takes_zero_points(const gemm_problem *gemm) {
    const scale_option *option = gemm_b_scale_option(gemm);
    return option && option->takes_zero_points;
}

/* Whether the epilogue multiplies the sums, or adds a bias to them. */
static inline bool gemm_is_affine(const gemm_problem *gemm) {
    return gemm->alpha != 1 || gemm->bias_type != DG_NONE || scaled_in_epilogue(&gemm->a_format) ||
           scaled_in_epilogue(&gemm->b_format) || gemm_format_of(gemm)->in_panels;
}

/* As in weight gradients: B has a scale for each row and each block of K. */
static inline bool gemm_b_has_row_blocks(const gemm_problem *gemm) {
    return scaled_in_loop(&gemm->b_format) && block_rows(gemm->b_format.scale_block) == 1;
}

static inline bool gemm_groups_rows(const gemm_problem *gemm) {
    return gemm->kind == GEMM_CONTIGUOUS || gemm->kind == GEMM_MASKED;
}

/* In a typical group of a call that was given as text. */
static inline int64_t gemm_given_rows(const gemm_problem *gemm) {
    return gemm->actual_rows > 0 ? gemm->actual_rows : gemm->group_rows;
}

/* The matrices of A. */
static inline int64_t gemm_a_batches(const gemm_problem *gemm) {
    return gemm->kind == GEMM_CONTIGUOUS || gemm->kind == GEMM_ALONG_K ? 1 : gemm->batches;
}

/* A batch-reduced product of no batches still writes D. */
static inline bool gemm_is_empty(const gemm_problem *gemm) {
    return gemm->m == 0 || gemm->n == 0 || (gemm->batches == 0 && gemm->kind != GEMM_BATCH_REDUCE);
}

/* The columns of D: n, and the head gaps. */
static inline int64_t gemm_output_columns(const gemm_problem *gemm) {
    const int64_t head = gemm->head_left + gemm->head_right;
    return head > 0 ? gemm->n + gemm->n / head * gemm->head_mid : gemm->n;
}

extern const op_definition fp8_dense_op, fp8_wgrad_op, bf16_dense_op, bmk_bnk_mn_op, bhr_hdr_bhd_op, bhd_hdr_bhr_op,
    fp8_contiguous_op, bf16_contiguous_op, fp8_masked_op, bf16_masked_op, fp8_k_grouped_op, bf16_k_grouped_op,
    fp4_dense_op, fp4_contiguous_op, fp4_masked_op, quant_dense_op, quant_contiguous_op, quant_masked_op;
