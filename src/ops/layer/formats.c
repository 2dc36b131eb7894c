#include "ops/layer/formats.h"

#include "base/arith.h"
#include "ops/gemm/describe_scales.h"
#include "ops/tensor.h"
#include "weights/panels.h"

enum { LINE_BYTES = 128, SECTOR_BYTES = 32 };

static int linear_before(int linear) {
    return linear % 2 ? linear - 1 : LINEAR_1;
}

static void inherit(layer_linear *linear, const layer_linear *before) {
    linear->weights = linear->weights == AS_BEFORE ? before->weights : linear->weights;
    linear->packing = linear->packing == AS_BEFORE ? before->packing : linear->packing;
    linear->bias_type = linear->bias_type == AS_BEFORE ? before->bias_type : linear->bias_type;
}

layer_linear layer_linear_of(const layer_problem *layer, int linear) {
    layer_linear own = layer->linears[linear];
    inherit(&own, &layer->linears[linear_before(linear)]);
    inherit(&own, &layer->linears[LINEAR_1]);
    return own;
}

/* MXFP4 may also be packed for 16 bits, and INT4 for E4M3. Arguments then state the precision here. */
static int64_t usual_precision(const layer_problem *layer, int mlp) {
    const operand_format format = gemm_weights_format(layer_linear_of(layer, 2 * mlp).weights);
    if (format.type == DG_E4M3)
        return block_k(format.scale_block) == WHOLE ? DG_PRECISION_E4M3_TOKEN : DG_PRECISION_E4M3_BLOCK;
    return format.scale_type == DG_UE8M0 ? DG_PRECISION_E4M3_BLOCK : DG_PRECISION_16_BIT;
}

int64_t layer_precision_of(const layer_problem *layer, int mlp) {
    return layer->mlps[mlp].precision ? layer->mlps[mlp].precision : usual_precision(layer, mlp);
}

void layer_derive_linears(layer_problem *layer) {
    layer_abbreviate(layer);
    for (int linear = 0; linear < layer_linear_count(layer); linear++) {
        const bool reordered = layer_linear_of(layer, linear).packing & DG_WEIGHTS_REORDERED;
        layer->linears[linear].k_lead = layer->linears[linear].expert_gap = 0;
        layer->linears[linear].packed_k = round_up(layer_k(layer, linear), reordered ? PANEL_CHUNK_K : 1);
    }
}

void layer_abbreviate(layer_problem *layer) {
    for (int linear = LAYER_LINEARS - 1; linear > LINEAR_1; linear--) {
        const layer_linear before = layer_linear_of(layer, linear_before(linear));
        layer_linear *own = &layer->linears[linear];
        const bool is_absent = linear >= layer_linear_count(layer);
        own->weights = is_absent || own->weights == before.weights ? AS_BEFORE : own->weights;
        own->packing = is_absent || own->packing == before.packing ? AS_BEFORE : own->packing;
        own->bias_type = is_absent || own->bias_type == before.bias_type ? AS_BEFORE : own->bias_type;
    }
    for (int mlp = 0; mlp < LAYER_MLPS; mlp++)
        if (mlp >= layer_mlp_count(layer) || layer->mlps[mlp].precision == usual_precision(layer, mlp))
            layer->mlps[mlp].precision = DG_PRECISION_DEFAULT;
}

dg_weights_format layer_format_of(const layer_problem *layer, int linear) {
    const layer_linear own = layer_linear_of(layer, linear);
    const operand_format named = gemm_weights_format(own.weights);
    const bool for_e4m3 =
        values_per_element(named.type) > 1 && layer_precision_of(layer, linear / 2) != DG_PRECISION_16_BIT;
    return (dg_weights_format){.version = DG_WEIGHTS_VERSION,
                               .flags = (int32_t)own.packing | (for_e4m3 ? DG_WEIGHTS_FOR_E4M3 : 0),
                               .n = (int32_t)layer_n(layer, linear),
                               .k = (int32_t)layer_k(layer, linear),
                               .codes = (int32_t)(own.weights == WEIGHTS_16_BIT ? layer->type : named.type),
                               .scales = (int32_t)named.scale_type,
                               .block = gemm_public_block(named.scale_block),
                               .k_lead = (int32_t)own.k_lead,
                               .packed_k = (int32_t)own.packed_k};
}

int layer_scale_k(const layer_problem *layer, int linear) {
    const int64_t precision = layer_precision_of(layer, linear / 2);
    if (precision != DG_PRECISION_E4M3_BLOCK)
        return precision == DG_PRECISION_16_BIT ? NO_SCALES : ROW_SCALE;
    const operand_format weights = gemm_weights_format(layer_linear_of(layer, linear).weights);
    return weights.type == DG_E4M3 ? (int)min64(block_k(weights.scale_block), GEMM_SCALE_BLOCK) : GEMM_SCALE_BLOCK;
}

/* Long rows start at lines, as TMA's boxes then do. */
static int64_t padded_row(int64_t bytes) {
    return round_up(bytes, bytes < LINE_BYTES ? SECTOR_BYTES : LINE_BYTES);
}

bool layer_reads_x(const layer_problem *layer, int linear) {
    return layer_is_dense(layer) && linear == LINEAR_1 && layer_scale_k(layer, linear) == NO_SCALES;
}

bool layer_writes_y(const layer_problem *layer, int linear) {
    const bool is_plain = layer->activation == EXPERT_IDENTITY && layer->y_scale_k == NO_SCALES;
    return layer_is_dense(layer) && (layer->ends_early ? is_plain : linear == LINEAR_2);
}

int64_t layer_input_stride(const layer_problem *layer, int linear) {
    if (layer_reads_x(layer, linear))
        return layer->x_stride * dtype_bytes(layer->type);
    return padded_row(layer_k(layer, linear) * (layer_scale_k(layer, linear) == NO_SCALES ? 2 : 1));
}

int64_t layer_output_stride(const layer_problem *layer, int linear) {
    if (layer_writes_y(layer, linear))
        return layer->y_stride * dtype_bytes(layer->type);
    return padded_row(layer_n(layer, linear) * dtype_bytes(layer->type));
}

int64_t layer_scale_columns(const layer_problem *layer, int linear) {
    const int scale_k = layer_scale_k(layer, linear);
    return scale_k > 0 ? ceil_div(layer_k(layer, linear), scale_k) : scale_k == ROW_SCALE;
}

int64_t layer_scale_stride(int64_t rows) {
    return round_up(rows * (int64_t)sizeof(float), SECTOR_BYTES);
}
