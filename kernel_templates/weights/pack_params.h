/* The parameters of all kernels that pack weights. Both the C planner and the templates include this file. */
#pragma once

#include "ptx/fault_board.h"

/* As DG_LAYOUT_ in dgjit/weights.h. */
enum { LAYOUT_ROWS, LAYOUT_COMPRESSED_TENSORS, LAYOUT_AWQ, LAYOUT_GPTQ, LAYOUT_GPTQ_V2 };

enum {
    PACK_THREADS = 256,
    PACK_TILE_ROWS = 64,
    PACK_TILE_BYTES = 256,  /* Of each row. */
    PACK_CHANNEL_ROWS = 16, /* Those for which one block finds channel scales. */
    PACK_SCALE_ROWS = 32,   /* Those of which one block copies 8 words of scales. */
    ORDER_THREADS = 1024,
    ORDER_MAX_GROUPS = 4096
};

/* An input, with the bytes from an element to the next along G, N and K. */
typedef struct {
    const char *data;
    long long expert_stride, row_stride, column_stride;
} pack_input;

/* One part. Rows and columns are the checkpoint's, unless they are called packed. */
typedef struct {
    pack_input codes, scales, zero_points, tensor_scale, group_index;
    char *output;
    FaultBoard *faults;
    long long output_stride;
    long long pitch;                          /* The bytes of a packed row, or of a panel's unit. */
    long long codes_end, scales_at, order_at; /* In a matrix. For panels, the scales are the channel scales. */
    long long bytes;
    long long code_bytes; /* Of a row of `codes`. */
    long long scale_row_stride, scale_column_stride;

    int layout, code_type, element_bytes, scale_type, packed_scale_type;
    int has_zero_points, stores_zero_points; /* They differ if only other parts have any. */
    int is_indexed, is_ragged, is_last, for_e4m3, signed_codes, divides;
    int first_row, rows, first_packed_row;
    int end_packed_row; /* The last part also writes the rows of padding. */
    int first_k, k, packed_k;
    int lead;                /* The packed columns before the first weight, unless `is_indexed`. */
    int block_rows, block_k; /* Those that share a scale. For all, more than there are. */
    int packed_block_rows, packed_block_k;
    int groups, packed_groups; /* The scales of a row. */
    int row_tiles, column_tiles;
} pack_params;
