/* The problems of the per-token operators. Strides count bytes. */
#pragma once

#include "ops/operator.h"

typedef struct {
    int64_t tokens, experts, topk, score;
    int64_t logit_type, bias_type, id_type;
    int64_t shared, groups, topk_groups; /* topk_groups is 0 for all. */
    int64_t renormalize, scale_output;
    double factor;
    int64_t logits_stride, weights_stride, ids_stride;
    /* The rest is the router's. Types are DG_NONE for what is left out. */
    int64_t logit_bias_type, scale_type, token_id_type, table_type, ranks_logits, copies_logits;
    double softcap;
    int64_t vocabulary, token_ids_stride, table_stride, copy_stride;
} gate_problem;

typedef struct {
    gate_problem gate;
    int64_t hidden, input_type, is_constant;
    int64_t x_stride, router_stride;
} router_problem;

typedef struct {
    int64_t tokens, page_size, input_type, index_type;
    int64_t format, has_rope, has_tail, pages;
    int64_t input_stride, tail_stride, rope_stride, index_stride, page_stride;
} kv_store_problem;

typedef struct {
    int64_t group, row, block;
} block_scale_strides;

/* Serves quantize, swiglu_quantize and rms_norm. */
typedef struct {
    int64_t tokens, columns; /* Of the output, in one group. */
    int64_t groups;          /* The leading dimension or, with prefix sums, the layout's length. */
    int64_t input_type, output_type, scale_type, block, power_of_two, ties_to_even;
    int64_t swiglu, weighted, rows, alignment;
    double limit;
    int64_t input_strides[2], output_strides[2], weight_strides[2], layout_stride;
    block_scale_strides scale_strides;
    int64_t per_group, row_scales, static_scale_stride; /* For a static scale. */
    double scale_ub;                                    /* 0: none. */
} quantize_problem;

typedef struct {
    quantize_problem quantize; /* Its output_type is DG_NONE if nothing is quantized. */
    int64_t residual, normalized, gemma;
    double epsilon;
    int64_t residual_strides[2], normalized_strides[2];
} rms_norm_problem;

typedef struct {
    int64_t tokens, blocks, groups, repeat, input_type, output_type, inexact;
    block_scale_strides input_strides, output_strides;
} transform_scales_problem;

typedef struct {
    int64_t rows, k, groups;
    int64_t input_strides[2], output_strides[2];
} pack_fp4_problem;

extern const op_definition moe_gate_op, moe_router_op, kv_store_mla_op, kv_store_indexer_op, quantize_op,
    swiglu_quantize_op, rms_norm_op, transform_scales_op, pack_fp4_op;
extern const op_function moe_gate_function, moe_router_function, kv_store_function, quantize_function,
    swiglu_quantize_function, rms_norm_function, transform_scales_function, pack_fp4_function;
