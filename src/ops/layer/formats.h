/* What a layer's fields say of each linear's weights, input and output. */
#pragma once

#include "ops/layer/problem.h"

/* With every AS_BEFORE resolved. */
layer_linear layer_linear_of(const layer_problem *layer, int linear);
/* Writes AS_BEFORE and DG_PRECISION_DEFAULT wherever they fit, and for shared experts that are absent. */
void layer_abbreviate(layer_problem *layer);
/* Never DG_PRECISION_DEFAULT. */
int64_t layer_precision_of(const layer_problem *layer, int mlp);
dg_weights_format layer_format_of(const layer_problem *layer, int linear);
/* NO_SCALES, ROW_SCALE, or the values of the linear's input that share a scale. */
int layer_scale_k(const layer_problem *layer, int linear);

/* The bytes of a row in the workspace. */
int64_t layer_input_stride(const layer_problem *layer, int linear);
int64_t layer_output_stride(const layer_problem *layer, int linear);
/* A linear's input has so many columns of FP32 scales, each padded for `rows` rows. */
int64_t layer_scale_columns(const layer_problem *layer, int linear);
int64_t layer_scale_stride(int64_t rows);

static inline int64_t layer_rows(const layer_problem *layer, int linear, int64_t tokens) {
    return linear < LINEAR_SHARED_1 ? tokens * layer->topk : tokens;
}
