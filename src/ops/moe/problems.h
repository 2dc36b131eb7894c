/* The problems of the Mega MoE operators. */
#pragma once

#include "base/arith.h"
#include "ops/moe/layout.h"

/* Address slots of a layer's call. Each linear's scales follow its weights. */
enum { MOE_BUFFER, MOE_L1_WEIGHTS, MOE_L1_SCALES, MOE_L2_WEIGHTS, MOE_L2_SCALES, MOE_Y, MOE_RECEIVED };

typedef struct {
    int64_t tokens; /* What tiles are chosen for: the average over the ranks. */
    moe_shape shape;
    int64_t weight_type, output_type, fast_math, deep_gemm_order;
    double limit;
    int64_t own_tokens, rank, first_expert, timeout_ms;
    int64_t y_stride;             /* In elements, as are the next. */
    int64_t weight_strides[2][2]; /* For each linear: of the expert and the row. */
    int64_t scale_strides[2][3];  /* The same, and of the K block. */
    /* From this rank's buffer to each one's, in bytes. Like strides, they stay the same from call to call. */
    int64_t distances[MOE_MAX_RANKS];
} moe_problem;

_Static_assert(sizeof(moe_problem) <= sizeof(op_problem), "a layer's members fit the memo key");

/* Strides count bytes. */
typedef struct {
    int64_t tokens;
    moe_shape shape;
    int64_t weight_type; /* As in dg_moe_shape. */
    int64_t input_type, id_type;
    int64_t x_stride, ids_stride, weights_stride;
} moe_load_problem;

typedef struct {
    int64_t most_tokens;
    moe_shape shape;
    int64_t own_tokens, rank, first_expert, timeout_ms;
    int64_t y_stride, shared_stride; /* In bytes. */
    int64_t distances[MOE_MAX_RANKS];
} moe_exchange_problem;

static inline const moe_problem *as_moe(const op_problem *problem) {
    return (const moe_problem *)problem;
}

/* Whether there is nothing to launch. With other ranks, one that has no tokens still serves theirs. */
static inline bool moe_is_empty(const moe_problem *moe) {
    return moe->own_tokens == 0 && moe->shape.ranks == 1;
}

/* Whether tokens come with a UE8M0 scale for each 32 values, and not an FP32 one for each 128. */
static inline bool moe_has_mx_tokens(const moe_problem *moe) {
    return moe->shape.mx && !moe->deep_gemm_order;
}

/* The rows and columns of one expert's weights in the first (0) or second (1) linear. */
static inline int64_t moe_linear_n(const moe_shape *shape, int linear) {
    return linear == 0 ? 2 * shape->inter : shape->hidden;
}

static inline int64_t moe_linear_k(const moe_shape *shape, int linear) {
    return linear == 0 ? shape->hidden : shape->inter;
}

/* The bytes of one of those rows. The packed order spreads a group of 32 codes over all its 16 bytes. */
static inline int64_t moe_weight_row_bytes(const moe_shape *shape, int linear, int64_t weight_type) {
    const int64_t k = moe_linear_k(shape, linear);
    return weight_type == DG_E2M1X2_PACKED ? round_up(k, 32) / 2 : shape->mx ? k / 2 : k;
}

/* Their scales have a row for each of theirs in MXFP4, and otherwise for each 128. */
static inline int64_t moe_scale_rows(const moe_shape *shape, int linear) {
    return ceil_div(moe_linear_n(shape, linear), shape->mx ? 1 : 128);
}

extern const op_definition moe_fp8_op, moe_fp4_op, moe_load_tokens_op, moe_dispatch_op, moe_combine_op;
extern const op_function mega_moe_function, moe_load_tokens_function;
