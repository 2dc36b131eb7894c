/* The parameters of the per-token kernels, shared by their planners (C) and templates (CUDA).
 * Strides count bytes, and pairs of them are for the group, then the row. */
#pragma once

#include "common/types.h"
#include "ptx/fault_board.h"

/* As in dgjit/gate.h and quantize.h, which device code cannot include. */
enum { SCORE_SIGMOID, SCORE_SQRT_SOFTPLUS, SCORE_SOFTMAX };
enum { TOKEN_ROWS_DENSE, TOKEN_ROWS_MASKED, TOKEN_ROWS_PREFIX_SUMS };

enum { TOKEN_MAX_THREADS = 256 };

/* The most threads that hold a row together, and the consecutive values that each loads at once. See team.cuh. */
enum { TEAM_MAX_THREADS = 1024, TEAM_RUN_VALUES = 8 };

/* Where the scales of a quantized row come from. */
enum { SCALING_NONE, SCALING_BLOCKS, SCALING_TOKEN, SCALING_STATIC };

typedef struct {
    const char *logits, *bias;
    char *weights, *ids;
    long long logits_stride, weights_stride, ids_stride;
    unsigned tokens, renormalize;
    float shared_divisor, output_factor;
    /* The rest is the router's. */
    const char *logit_bias, *scales, *token_ids, *table;
    char *copy; /* Of the logits. */
    long long token_ids_stride, table_stride, copy_stride;
    unsigned vocabulary;
    float softcap;
    FaultBoard *faults;
} gate_params;

/* A block of the router's product takes so many experts, so much of K, and so many tokens. */
enum { ROUTER_EXPERTS = 16, ROUTER_K = 1024, ROUTER_TOKENS = 8, ROUTER_THREADS = 256, ROUTER_RECORD_BYTES = 16 };

typedef struct {
    gate_params gate;
    const char *x, *router;
    char *records; /* [tokens, splits, pairs of experts] */
    long long x_stride, router_stride;
    unsigned k, splits, product_blocks, is_constant;
} router_params;

/* What a kernel needs after its wait comes first, in the line of the constant cache that it has loaded by then. */
typedef struct {
    unsigned tokens, page_size;
    unsigned page_inverse, page_shift; /* A slot's page is slot * page_inverse >> page_shift. */
    char *cache;
    long long page_stride;
    unsigned long long slots;
    const char *indices, *input, *tail, *rope;
    long long index_stride, input_stride, tail_stride, rope_stride;
    FaultBoard *faults;
} kv_store_params;

/* [groups, rows, blocks] scales of any type. For UE8M0X4, `block_stride` steps over four blocks. */
typedef struct {
    char *data;
    long long group_stride, row_stride, block_stride;
} scale_view;

typedef struct {
    const char *input, *row_weights, *layout;
    char *output;
    scale_view scales;
    long long input_strides[2], output_strides[2], weight_strides[2], layout_stride;
    unsigned rows, columns, row_blocks, layout_groups, alignment;
    float limit;
    const char *static_scale;
    long long static_scale_stride;
    unsigned team_size;
    float scale_ub;
} quantize_params;

typedef struct {
    quantize_params quantize;
    const char *weight;
    char *residual, *normalized;
    long long residual_strides[2], normalized_strides[2];
    float inverse_columns, epsilon, weight_offset;
} rms_norm_params;

enum { TILE_SIDE = 128, TILE_THREADS = 256 };

/* What becomes of an FP32 scale that UE8M0 cannot hold: NaN and a fault, NaN alone, or the next power of two. */
enum { INEXACT_REPORT, INEXACT_NAN, INEXACT_ROUND_UP };

typedef struct {
    scale_view input, output;
    unsigned rows, blocks, repeat, inexact;
    FaultBoard *faults;
} transform_scales_params;

enum { TRANSFORM_BLOCKS_PER_THREAD = 8 };

typedef struct {
    const char *input;
    char *output;
    long long input_strides[2], output_strides[2];
    unsigned rows, blocks;
} pack_fp4_params;
