/* What a layer's fields say of each linear's weights, input and output. */
#pragma once

#include "ops/layer/problem.h"

/* With every AS_BEFORE resolved. */
layer_linear layer_linear_of(const layer_problem *layer, int linear);
/* Writes AS_BEFORE and DG_PRECISION_DEFAULT wherever they fit, and for shared experts that are absent. */
void layer_abbreviate(layer_problem *layer);
/* Does that, and sets what the fields do not say of the weights. */
void layer_derive_linears(layer_problem *layer);
/* Never DG_PRECISION_DEFAULT. */
int64_t layer_precision_of(const layer_problem *layer, int mlp);
dg_weights_format layer_format_of(const layer_problem *layer, int linear);
/* NO_SCALES, ROW_SCALE, or the values of the linear's input that share a scale. */
int layer_scale_k(const layer_problem *layer, int linear);

/* Whether a dense layer's GEMM takes x itself, and whether one writes y itself. */
bool layer_reads_x(const layer_problem *layer, int linear);
bool layer_writes_y(const layer_problem *layer, int linear);

/* The bytes of a row, which otherwise is in the workspace. */
int64_t layer_input_stride(const layer_problem *layer, int linear);
int64_t layer_output_stride(const layer_problem *layer, int linear);
/* A linear's input has so many columns of FP32 scales, each padded for `rows` rows. */
int64_t layer_scale_columns(const layer_problem *layer, int linear);
int64_t layer_scale_stride(int64_t rows);

static inline int64_t layer_rows(const layer_problem *layer, int linear, int64_t tokens) {
    return layer_is_routed(layer, linear) ? tokens * layer->topk : tokens;
}
