/* The parameters of the indexer's kernels. Both the C planners and the templates include this file. Strides count
 * elements. */
#pragma once

#include "ptx/fault_board.h"
#include "ptx/map_bytes.h"

enum { LOGITS_WARPGROUPS = 2, LOGITS_THREADS = 128 * (LOGITS_WARPGROUPS + 1) };

/* Shared memory holds barriers, then each warpgroup's queries, then stages: keys, and 1024 bytes for their scales. */
enum { LOGITS_CONTROL_BYTES = 1024, LOGITS_SCALE_BYTES = 1024, LOGITS_MAX_STAGES = 16, LOGITS_TILE_KEYS = 64 };

/* An item is the rows that share their keys: one sequence of a paged call, or a few neighbouring rows of a ragged one.
 */
typedef struct {
    TensorMap q_map, key_map, scale_map;
    const float *weights;
    const int *starts, *ends, *table;
    const char *cache;
    char *logits;
    long long weights_stride, starts_stride, ends_stride, ends_token_stride, table_stride, page_stride, logits_stride;
    int rows, item_rows, items;
    int keys, columns; /* Ranges are clamped to `keys`. */
    int pages;
    int length_step; /* 1 if a sequence has one length, from which each earlier token's is one less. */
    int from_start, clean, stages;
    int resident_stages; /* The logits of each block's first stages stay in L2. */
    int long_length;     /* A sequence of so many keys suggests a long call. 0: it cannot be one. */
    int heads;           /* Without padding. */
    FaultBoard *faults;  /* Paged calls only. */
} LogitsParams;

enum { TOPK_MAX_K = 2048, TOPK_MAX_THREADS = 512, TOPK_MAX_CLUSTER = 16 };
/* The logits that a warp loads at once, and those that a block takes without sharing them. */
enum { TOPK_GROUP = 512, TOPK_BLOCK_LOGITS = 8192 };
/* Shared memory holds the scratch, an inbox for each block of the cluster, and a digit for each logit. */
enum { TOPK_SCRATCH_BYTES = 31 << 9, TOPK_INBOX_BYTES = 1024 };

typedef struct {
    const void *logits;
    const int *starts, *ends, *table, *sequences; /* Each may be null, */
    int *positions, *slots;                       /* and one of these. */
    long long logits_stride, starts_stride, ends_stride, table_stride, sequences_stride, positions_stride, slots_stride;
    int rows, columns, k, relative, ranges;
    int cluster_shift, team_shift, warp_shift; /* Logarithms of a cluster's blocks, a row's, and a block's warps. */
    int digits_offset, kept_groups;            /* A warp has room for the digits of so many groups, */
    int team_logits;                           /* and a team for those of a row of this length. */
    unsigned page_size, table_rows, table_columns, sequence_rows;
} TopkParams;

/* A warp takes K in steps of 32, and a stage holds two. */
enum { PRENORM_WARPS = 4, PRENORM_STEP = 32, PRENORM_STAGE_K = 2 * PRENORM_STEP };
enum { PRENORM_SUM_THREADS = 256, PRENORM_MAX_CLUSTER = 8, PRENORM_MAX_PARTIALS = 16 };

typedef struct {
    float *d, *square_sums;
    long long d_split_stride, d_row_stride, sums_split_stride, sums_row_stride;
} PrenormOutput;

typedef struct {
    TensorMap a_map, b_map; /* Not set if K is 0. */
    PrenormOutput output;
    const char *a, *b;
    long long a_stride, b_stride;
    unsigned long long splits_reciprocal; /* 2^63 / splits, rounded up. */
    int m, n, k;
    int row_tiles, tile_rows, splits, cluster_shift;
    int stages; /* Of each team. */
    int inbox_offset, barriers_offset;
    int early_blocks, prefetched_k; /* So many blocks may start beside the previous kernel, and each prefetches this. */
    int block_k;                    /* How much of K one block of a cluster takes. */
    int streams_a;                  /* A is too large to stay in L2. */
} PrenormParams;

typedef struct {
    const float *partials; /* [count, m, n + 1], each row ending with its sum of squares. */
    PrenormOutput output;
    int m, n, count, splits;
} PrenormSumParams;
