/* The parameters of the GEMM kernels. Both the C planner and the templates include this file. A member named `unused`
 * stands where padding would, so that every byte that is copied to a launch has a value. */
#pragma once

#include "ptx/map_bytes.h"

/* The start of shared memory, which holds barriers and tiles. Scale stages follow it. */
enum { GEMM_CONTROL_BYTES = 896, GEMM_MAX_STAGES = 24, GEMM_TERMS_SLOTS = 2, GEMM_MAILBOX_SLOTS = 32 };

/* The loops of gemm/math_fp8.cuh, for MATH_LOOP. With the last, gemm/math_dequantize.cuh decodes ahead. */
enum { LOOP_PLAIN, LOOP_IN_PAIRS, LOOP_SCALES_AHEAD, LOOP_WHOLE_STAGE /* Of gemm/math_fp8_groups.cuh. */ };

enum { ROWS_BY_RUNS, ROWS_BY_PREFIX_SUMS, ROWS_BY_OFFSETS, ROWS_MASKED };

/* Which of the rows between a group's end and the next group are set to zero in D. */
enum { ZERO_NO_PADDING, ZERO_UP_TO_ALIGNMENT, ZERO_ALL_PADDING };

/* What becomes of a group along K: the pipeline multiplies it, gemm/unaligned_slices.cuh does, or its D is NaN. */
enum { SLICE_BY_TMA, SLICE_UNALIGNED, SLICE_WITHOUT_SCALES };

/* Strides count elements. */
typedef struct {
    const float *data;
    long long row_stride, k_stride, batch_stride;
} ScaleView;

typedef struct {
    void *data;
    long long row_stride, batch_stride;
} OutputView;

/* Divides numbers below 2^31 by `value`: multiply, then shift right. Until a block has worked out its first tile its SM
 * stands idle, and a real division takes over 100 cycles. */
typedef struct {
    unsigned value, multiplier, shift;
} Divisor;

/* Consecutive rows of one group. */
typedef struct {
    int start, end, group;
} RowRun;

/* A group's part of K. */
typedef struct __attribute__((aligned(16))) {
    int first, length;
    int first_block; /* Its place in its tensor maps, in K blocks. For E4M3, also its first column of scales. */
    int route;       /* A SLICE_ value. */
} KSlice;

/* The GEMM kernel's parameters are those of its parts, one after another: see Params in pipeline.cuh. */

typedef struct {
    /* A cluster is cluster_n x cluster_m x split blocks, in that order. Each multicast group of cluster_n x cluster_m
     * covers neighbouring tiles and shares their operands; the groups split K. */
    int cluster_n, cluster_m, split;
    int stages;
    int ring_offset, scratch_offset; /* In shared memory. They are equal if scratch reuses the ring's. */
    /* The next kernel may start once B's last load has been issued, and not at once. Its prefetches would compete with
     * those loads, but now fill the gap that follows them. */
    int next_starts_late;
    /* Or even before this one's wait, which then makes nothing [settled]. */
    int next_starts_at_once;
    /* B and the schedule's memory are [settled], so B is loaded while the kernel before still runs. */
    int b_is_settled;
    /* No kernel that may still run writes B, so it is loaded early too, and with no fence to hold up A's loads. */
    int b_is_constant;
    int b_delay;     /* In cycles, before a constant B's first load. */
    int head_blocks; /* FINDS_EARLY: after so many of a tile's K blocks. */
    int lends_stage; /* Each tile is followed by an empty stage, in which the epilogue stages half of its results. */
} PipelineParams;

/* One operand, for load_tma.cuh. */
typedef struct {
    /* TMA fills a row past the end five times slower than it loads one. So where the operand ends inside a box, that
     * box has a map of its own, with just the rows that exist. It starts at `tail_row`, or there is none if that is 0.
     */
    TensorMap map, tail_map;
    const TensorMap *group_maps; /* HAS_GROUP_MAPS: every second one, from here, is this operand's. */
    Divisor box_rows;
    int tail_row;
    int gap;             /* B_HAS_GAP: the rows between the two halves of a tile's. */
    int k_blocks;        /* Stages in a row. */
    int sharers;         /* The ranks that load the same rows as rank 0, as a mask. */
    int streams;         /* It is read once, so it should leave L2 first. */
    int prefetch_blocks; /* Stages to fetch into L2 while earlier kernels still run. */
    int skipped_batches; /* After each batch of a batch-reduced product. */
    int k_lead;          /* B_IN_PANELS: so many zeros come before A's first column. */
} TmaParams;

/* B, for load_panels.cuh. */
typedef struct {
    const char *data;
    long long panel_bytes, batch_bytes;
    int sharers, streams, prefetch_blocks; /* As in TmaParams. */
    int unused;
} PanelParams;

/* A, for load_gathered.cuh. */
typedef struct {
    const char *data;
    const int *rows; /* For each row of the product, its row of `data`, which lies within 4 GiB. */
    unsigned row_stride, row_bytes;
    int lead_bytes;   /* As k_lead in TmaParams. */
    int table_offset; /* In shared memory. */
} GatherParams;

/* Tiles here are whole clusters'. They are walked down a raster group of rows, then across, so that those that run
 * together share operands in L2. */
typedef struct {
    int m, n, batches;
    int m_tiles, n_tiles;
    Divisor raster_height, raster_tiles, batch_tiles;
} TileGrid;

typedef struct {
    TileGrid grid;
    int k_blocks;
    int part_blocks, longer_parts; /* K blocks for each part of a split, and how many of the first take one more. */
    int reduces;       /* The parts run over the K blocks of all batches, and `batches` counts partial sums. */
    int deals_batches; /* They take whole batches in turn, and the two counts above are of those. */
    int unused;
    int tile_rows; /* TILE_M, unless the kernel has narrower wgmmas. */
} UniformParams;

/* For claims.cuh. */
typedef struct {
    unsigned *counter;  /* From 0. */
    int mailbox_offset; /* In shared memory. */
    int unused;
} ClaimParams;

typedef struct {
    ClaimParams claims; /* This, spans and sweeps are for CLAIMS_TILES. */
    const int *layout;
    const RowRun *runs; /* ROWS_BY_RUNS: layout[0] of them, then one that has only a start, m. */
    TileGrid grid;
    int k_blocks;
    int row_layout; /* A ROWS_ value. */
    int alignment;
    int zero_padding;  /* A ZERO_ value. */
    int span;          /* So many tiles along N are found together, and count as one in `grid`. */
    int claims_ahead;  /* A tile is claimed as the one before starts, and not as its loads end. */
    int sweep_columns; /* All groups' tiles in so many columns come before any in the next. `grid` has one such sweep.
                        */
    int unused;
} RowGroupsParams;

typedef struct {
    const KSlice *slices; /* Null if K is 0. */
    TileGrid grid;
} KGroupsParams;

/* For a policy that needs none. */
typedef struct {
    int unused;
} NoParams;

typedef struct {
    ScaleView a, b;
    int b_gap; /* As in TmaParams. */
    int unused;
} Fp8ScaleParams;

typedef struct {
    ScaleView view;
    int in_bytes; /* UE8M0 scales that do not lie in aligned words. Their strides count bytes. */
    int unused;
} GroupScaleView;

typedef struct {
    GroupScaleView a, b;
    int k;
    int unused;
} Fp8GroupParams;

typedef struct {
    ScaleView a, b;
    /* B's scales, if they do not lie in words: the bytes of each, and how many a row has. 0 bytes: they do. */
    int gathered_bytes, gathered_groups;
} Mxfp4ScaleParams;

/* The scales of E4M3 weights, for decode_e4m3.cuh. */
typedef struct {
    ScaleView scales;
    int row_bytes; /* Of the scales that one row of B has. */
    int unused;
} ScaleWordsParams;

/* A value for each row or column of each matrix. A null address: there is none. Strides count elements, and may be 0.
 */
typedef struct {
    const void *data;
    long long stride, batch_stride;
} VectorView;

/* What becomes of a finished sum, for elementwise.cuh. */
typedef struct {
    OutputView c, d;
    VectorView row_scales, column_scales, bias;
    int bias_type; /* A TYPE_ value. Scales are FP32. */
    float alpha;
} OutputParams;

/* The rows that share a counter of progress.cuh. */
enum { PROGRESS_ROWS = 32 };

typedef struct {
    TensorMap d_map;
    OutputParams out;
    unsigned *progress;       /* May be null. */
    Divisor progress_columns; /* That share a counter. 0: rows do. */
    int head_left, head_mid, head_width;
    int staging_offset, terms_offset; /* In shared memory. */
    int staged_subtiles;              /* How many subtiles a warpgroup can stage at once. 0: K is split. */
    int store_by_tma;
    int paces_stores; /* See StagedStore::drain. */
    int d_streams;    /* D is too large to stay in L2, so it should leave first. */
} StoreParams;

/* Adds up the partial sums of a batch-reduced product. */
typedef struct {
    const float *partials; /* [count, m, n] */
    OutputParams out;
    int m, n, count;
    int discards; /* Once read, the partial sums are dropped from L2. Each must be whole lines of 128 bytes. */
} SumParams;

/* Gives A one scale for each 128 of K. Strides count bytes. */
typedef struct {
    const char *a;
    const unsigned char *exponents;
    const int *counts; /* Null, or the rows in use of each matrix. */
    char *merged;      /* [batches, m, k rounded up to 16] */
    float *scales;     /* [batches, K blocks, scale_rows] */
    long long a_row_stride, a_batch_stride;
    long long row_stride, block_stride, group_stride, batch_stride; /* Of `exponents`: four groups make a block. */
    int m, k, batches, scale_rows;
} MergeScalesParams;

/* Copies A to aligned rows. Strides count bytes. */
typedef struct {
    const char *a;
    const int *counts; /* As in MergeScalesParams. */
    char *copy;        /* [batches, m] rows, of which `chunks` times 16 bytes are written. */
    long long a_row_stride, a_batch_stride, copy_row_stride;
    int m, k, batches, chunks;
} CopyRowsParams;

/* Does the same, and puts the columns in the order of each row's weights. */
typedef struct {
    CopyRowsParams rows;
    const char *order;      /* For each column of the copy, an INT32 column of A. Any other number gives a zero. */
    const int *layout;      /* As the caller gave it. Null: each matrix of A is one group. */
    long long order_stride; /* In bytes, from one group's to the next. */
    int groups, row_layout, alignment;
    int stages_rows; /* 0: a row is too long for shared memory. */
} GatherColumnsParams;

/* Turns a group id for each row into runs. */
typedef struct {
    const int *ids;
    int *run_count;
    RowRun *runs;
    int m, groups;
} FindRunsParams;

/* Finds the slices of groups along K, and makes their tensor maps. Pairs are for A and B. */
typedef struct {
    TensorMap maps[2]; /* As if one group had all of K. */
    const char *data[2];
    long long k_stride_bytes[2]; /* 16-bit types only. */
    const int *sizes;
    KSlice *slices;
    TensorMap *group_maps; /* [groups, 2] */
    int rows[2], k, groups;
    int scale_blocks; /* E4M3 only: the columns of the scales. */
    int unused[13];
} GroupMapsParams;

/* Multiplies the E4M3 groups along K that the pipeline leaves out. Pairs are for A and B. */
typedef struct {
    const unsigned char *data[2];
    ScaleView scales[2];
    OutputParams out;
    const KSlice *slices;
    int rows[2], groups;
    int tiles, n_tiles; /* In a group, and along its N. */
    int unused;
} UnalignedSlicesParams;
