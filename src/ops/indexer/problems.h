/* The problems and configs of the indexer's operators and the pre-norm GEMM. Strides count elements. */
#pragma once

#include "ops/operator.h"

/* Serves mqa_logits, which has one sequence and a page_size of 0, and paged_mqa_logits. */
typedef struct {
    int64_t batch, tokens; /* The leading dimensions of q. */
    int64_t heads, dim, output_type, clean;
    int64_t keys;       /* L, or the positions that the block table can list. */
    int64_t columns;    /* Of the logits. */
    int64_t max_seqlen; /* Not 0: rows start at column 0. */
    int64_t page_size, pages, length_step;
    int64_t q_batch_stride, q_token_stride, q_head_stride;
    int64_t key_stride; /* From key to key, or from page to page. */
    int64_t weights_stride, starts_stride, ends_stride, ends_token_stride, table_stride, logits_stride;
} logits_problem;

typedef struct {
    int64_t rows, columns, k, input_type, relative, ranges;
    int64_t page_size, table_rows, table_columns; /* Without a page size, nothing is looked up. */
    int64_t has_starts, has_ends, has_positions, has_sequences;
    int64_t logits_stride, starts_stride, ends_stride, table_stride, sequences_stride, positions_stride, slots_stride;
} topk_problem;

typedef struct {
    int64_t m, n, k, splits, input_type;
    int64_t a_stride, b_stride, d_split_stride, d_row_stride, sums_split_stride, sums_row_stride;
} prenorm_problem;

extern const op_definition mqa_logits_op, paged_mqa_logits_op, topk_logits_op, hc_prenorm_op;
extern const op_function mqa_logits_function, paged_mqa_logits_function, topk_logits_function, hc_prenorm_function;
