/* The parameters of the per-token kernels, shared by their planners (C) and templates (CUDA).
 * Strides count bytes, and pairs of them are for the group, then the row. */
#pragma once

#include "common/types.h"
#include "ptx/fault_board.h"

/* As in dgjit/gate.h, kv_store.h and quantize.h, which device code cannot include. */
enum { SCORE_SIGMOID, SCORE_SQRT_SOFTPLUS, SCORE_SOFTMAX };
enum { FORMAT_FLASHMLA, FORMAT_INDEXER };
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
} gate_params;

typedef struct {
    const char *input, *indices;
    char *cache;
    long long input_stride, index_stride, page_stride;
    unsigned long long slots;
    unsigned tokens, page_shift;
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
