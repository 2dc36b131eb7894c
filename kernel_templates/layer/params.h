/* The parameters of an expert layer's small kernels, shared by their planner (C) and templates (CUDA).
 *
 * A slot is one of a token's choices of an expert. The slots that name an expert of this GPU each get a row in the
 * workspace, where the rows are sorted by expert, then by slot. Strides count bytes. */
#pragma once

#include "common/types.h"
#include "gemm/params.h"

/* As in dgjit/moe_layer.h, which device code cannot include. */
enum { LAYER_MAX_EXPERTS = 1024, LAYER_MAX_TOPK = 64 };
enum {
    EXPERT_SILU,
    EXPERT_GELU,
    EXPERT_GELU_TANH,
    EXPERT_RELU2,
    EXPERT_SWIGLU_OAI,
    EXPERT_SWIGLUSTEP,
    EXPERT_SITU,
    EXPERT_IDENTITY /* Not in the API. */
};

/* Where the first linear has its gate and up rows. */
enum { GATING_HALVES, GATING_INTERLEAVED, GATING_NONE };

/* The values that share a scale in a linear's input, if no block of 32, 64 or 128. */
enum { NO_SCALES = 0, ROW_SCALE = -1 };

enum { NO_ROW = -1 };

enum {
    SEGMENT_SLOTS = 1024, /* Those of one block of route.cuh. */
    INPUT_K_MULTIPLE = 16,
    ROW_MAX_THREADS = 512,
    GATHER_VALUES = 16, /* What a thread takes at a time. */
    LAYER_RUN_VALUES = 8,
    COMBINE_THREADS = 128,
    COMBINE_TERM_BYTES = 8 /* In shared memory. */
};

/* The tokens of one pass through the workspace. Only the last pass may have fewer than `size`. */
typedef struct {
    unsigned long long pass;
    unsigned size, all_tokens;
} token_chunk;

typedef struct {
    token_chunk chunk;
    const char *ids, *slot_weights;
    const int *expert_map; /* May be null. */
    int *offsets;          /* [experts + 1], then a counter for the claims of each routed linear. */
    int *slot_rows;        /* [chunk.size, topk]: each slot's row, or NO_ROW. */
    unsigned *counts;      /* [segments, experts] */
    long long ids_stride, slot_weights_stride;
    unsigned experts, id_count /* Ids from here on name no expert. */;
} routing_params;

/* A linear's A. Zeros fill its rows to INPUT_K_MULTIPLE values. Scales are FP32. */
typedef struct {
    char *values, *scales;
    long long row_stride, scale_stride, scale_row_stride;
} linear_input;

/* The shared experts' two matrices, and the bytes of each that a block prefetches. */
typedef struct {
    const char *matrices[2];
    unsigned part_bytes[2];
} shared_prefetch;

typedef struct {
    routing_params routing;
    const char *x, *shared_gate;
    float *gates;    /* [chunk.size] */
    int *row_tokens; /* Not null: routed values go to their token's row, and each slot's row gets that number here. */
    unsigned *progress; /* The linears' counters, to be cleared. */
    linear_input routed, shared;
    const char *weights; /* Of the first routed linear. */
    long long x_stride, expert_bytes;
    unsigned hidden, progress_count;
    unsigned part_bytes, parts; /* A matrix has so many such parts, of which a block prefetches one. */
    shared_prefetch prefetch;
} gather_params;

typedef struct {
    float limit, alpha, beta, inverse_beta, linear_beta, inverse_linear_beta;
} activation_params;

typedef struct {
    const char *sums;
    const int *rows_in_use;   /* Null: all. */
    const unsigned *progress; /* Null: it waits for the GEMM to end. */
    linear_input output;
    long long sums_stride;
    unsigned rows, inter, team_size, pieces /* Of a row, each a run for every thread of the team. */;
    unsigned block_rows;
    int discards; /* Once read, the sums are dropped from L2. Gate and up must be whole lines. */
    int next_starts_early;
    activation_params activation;
} activate_params;

typedef struct {
    routing_params routing;
    const char *results, *shared_results;
    const float *gates;
    const unsigned *progress; /* Null: it waits for the GEMM to end. */
    char *y;
    long long results_stride, y_stride;
    unsigned hidden, block_tokens;
    unsigned team_log2;     /* So many threads take a token's piece. */
    unsigned sweep_columns; /* Whole pieces, which share a counter of `progress`. */
    int discards;           /* As in activate_params. The rows of results must be whole lines. */
} combine_params;

/* For load_converted.cuh. */
typedef struct {
    const char *source;
    long long source_stride;
    Divisor rows;
    unsigned columns, k_lead;
    unsigned values_offset, scales_offset; /* In shared memory. */
    unsigned ring_offset, stages;          /* As in PipelineParams. */
    activation_params activation;
    int unused;
} converting_params;

/* direct.cuh explains the terms. */
enum {
    DIRECT_SLAB_ROWS = 16,
    DIRECT_UNIT_K = 128,
    DIRECT_MAX_DEPTH = 4,
    DIRECT_MAX_TERMS = 32,
    DIRECT_INVERSE_BITS = 20
};

/* A linear of the routed or of the shared experts. Its matrices are packed, as src/ops/weights/layout.h says. */
typedef struct {
    const char *weights, *bias /* May be null. */;
    long long expert_bytes;
    long long scales; /* Their offset in a matrix. For panels, that of the channel scales. */
    unsigned row_bytes;
    unsigned scale_row_stride, scale_column_stride; /* In words. */
    unsigned n, k_blocks;
    int k, k_lead, bias_type;
} direct_linear;

typedef struct {
    routing_params routing;
    direct_linear linears[2]; /* Routed, then shared. */
    activation_params activation;
    const char *x, *shared_gate;
    char *h;      /* [tokens, terms, I] */
    float *gates; /* [tokens] */
    char *y;
    long long x_stride, h_stride, y_stride;
    unsigned slabs, team;                /* A block's slabs, and the warps for each. */
    unsigned inverse_k_blocks;           /* 2^DIRECT_INVERSE_BITS over the routed linear's, rounded up. */
    unsigned depth;                      /* The slots in each warp's ring. */
    unsigned scales_offset, ring_offset; /* In shared memory, after the vector. */
    shared_prefetch prefetch;
} direct_params;
