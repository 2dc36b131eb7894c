#include "ops/gemm/formats.h"

#include "base/arith.h"
#include "ops/gemm/problem.h"
#include "ops/tensor.h"

#define KIND(kind) (1U << (kind))
enum {
    ROW_GROUPS = KIND(GEMM_CONTIGUOUS) | KIND(GEMM_MASKED),
    UNGROUPED = KIND(GEMM_DENSE) | KIND(GEMM_BATCHED),
    LINEAR = KIND(GEMM_DENSE) | ROW_GROUPS, /* Those of a model's linear layers and experts. */
    WHOLE_K = UNGROUPED | ROW_GROUPS,       /* Those in which a row of D takes all of a row of A. */
    SCALED = WHOLE_K | KIND(GEMM_ALONG_K),
    EVERY_KIND = SCALED | KIND(GEMM_BATCH_REDUCE)
};
enum {
    FP32 = DTYPE_BIT(DG_FP32),
    UE8M0 = DTYPE_BIT(DG_UE8M0) | DTYPE_BIT(DG_UE8M0X4),
    E4M3 = DTYPE_BIT(DG_E4M3),
    E2M1 = DTYPE_BIT(DG_E2M1X2) | DTYPE_BIT(DG_E2M1X2_PACKED)
};

// clang-format off
#define ROW_OR_TENSOR {SCALE_ROW, FP32, WHOLE_K}, {SCALE_TENSOR, FP32, WHOLE_K}
#define FP8_TOKENS {SCALE_1X128, FP32, SCALED}, ROW_OR_TENSOR
#define FP8_WEIGHTS {SCALE_128X128, FP32, WHOLE_K}, {SCALE_1X128, FP32, UNGROUPED | KIND(GEMM_ALONG_K)}, ROW_OR_TENSOR

static const scale_option unscaled[] = {{0}};
static const scale_option fp8_tokens[] = {FP8_TOKENS, {0}};
static const scale_option fp8_weights[] = {FP8_WEIGHTS, {0}};
static const scale_option fp8_groups_tokens[] = {
    FP8_TOKENS, {SCALE_1X64, FP32, LINEAR}, {SCALE_1X32, FP32, LINEAR}, {SCALE_1X32, UE8M0, LINEAR}, {0}};
static const scale_option fp8_groups_weights[] = {
    FP8_WEIGHTS, {SCALE_64X64, FP32, LINEAR}, {SCALE_32X32, FP32, LINEAR}, {SCALE_1X32, UE8M0, LINEAR}, {0}};
static const scale_option mxfp4_tokens[] = {{SCALE_1X128, FP32, WHOLE_K}, {SCALE_1X32, UE8M0, WHOLE_K}, ROW_OR_TENSOR, {0}};
static const scale_option mxfp4_weights[] = {{SCALE_1X32, FP32 | UE8M0, WHOLE_K}, {0}};

#define QUANT_OPERATORS &quant_dense_op, &quant_contiguous_op, &quant_masked_op
#define DEQUANTIZED(name, b_type, b_scales, in_panels, decoder, path) \
    {name, HALF_TYPES, DTYPE_BIT(b_type), unscaled, b_scales, LINEAR, 8, MATH_DEQUANTIZE, QUANT_OPERATORS, in_panels, \
     decoder, path}
#define INT4_GROUPS(block) {block, HALF_TYPES, LINEAR, .takes_zero_points = true}

static const scale_option e4m3_scales[] = {
    {SCALE_128X128, FP32, LINEAR}, ROW_OR_TENSOR, {SCALE_64X64, FP32, LINEAR}, {SCALE_32X32, FP32, LINEAR},
    {SCALE_1X32, DTYPE_BIT(DG_UE8M0X4), LINEAR}, {0}};
static const scale_option e2m1_scales[] = {{SCALE_1X32, DTYPE_BIT(DG_UE8M0), LINEAR}, {SCALE_1X16, E4M3, LINEAR}, {0}};
static const scale_option int4_scales[] = {INT4_GROUPS(SCALE_1X128), INT4_GROUPS(SCALE_1X64), INT4_GROUPS(SCALE_1X32), {0}};
static const scale_option int4_fp8_tokens[] = {ROW_OR_TENSOR, {0}};
static const scale_option int4_fp8_weights[] = {{SCALE_1X128, HALF_TYPES, LINEAR}, {0}};

const gemm_format gemm_formats[] = {
    {"fp8", E4M3, E4M3, fp8_tokens, fp8_weights, SCALED, 16, MATH_FP8,
     &fp8_dense_op, &fp8_contiguous_op, &fp8_masked_op},
    {"fp8_groups", E4M3, E4M3, fp8_groups_tokens, fp8_groups_weights, LINEAR, 16, MATH_FP8_GROUPS, QUANT_OPERATORS},
    {"fp4", E4M3, E2M1, mxfp4_tokens, mxfp4_weights, LINEAR, 32, MATH_MXFP4,
     &fp4_dense_op, &fp4_contiguous_op, &fp4_masked_op},
    {"bf16", DTYPE_BIT(DG_BF16), DTYPE_BIT(DG_BF16), unscaled, unscaled, EVERY_KIND, 8, MATH_16_BIT,
     &bf16_dense_op, &bf16_contiguous_op, &bf16_masked_op},
    {"fp16", DTYPE_BIT(DG_FP16), DTYPE_BIT(DG_FP16), unscaled, unscaled, EVERY_KIND, 8, MATH_16_BIT,
     &bf16_dense_op, &bf16_contiguous_op, &bf16_masked_op},
    {"int4_fp8", E4M3, DTYPE_BIT(DG_UINT4X2), int4_fp8_tokens, int4_fp8_weights, LINEAR, 16, MATH_INT4_FP8,
     QUANT_OPERATORS, true, "DecodeInt4ToE4m3", "gemm/decode_int4_to_e4m3.cuh"},
    DEQUANTIZED("e4m3", DG_E4M3, e4m3_scales, false, "DecodeE4m3", "gemm/decode_e4m3.cuh"),
    DEQUANTIZED("e2m1", DG_E2M1X2, e2m1_scales, true, "DecodeE2m1", "gemm/decode_e2m1.cuh"),
    DEQUANTIZED("int4", DG_UINT4X2, int4_scales, true, "DecodeUint4", "gemm/decode_uint4.cuh"),
    {0}};

const field_choice gemm_weights[] = {GEMM_WEIGHTS_CHOICES, {0}};

const field_choice gemm_a_scales[] = {
    {"usual", 0},
    {"token", GEMM_WEIGHTS(DG_E4M3, DG_FP32, SCALE_ROW)},
    {"tensor", GEMM_WEIGHTS(DG_E4M3, DG_FP32, SCALE_TENSOR)},
    {"block", GEMM_WEIGHTS(DG_E4M3, DG_FP32, SCALE_1X128)},
    {"block64", GEMM_WEIGHTS(DG_E4M3, DG_FP32, SCALE_1X64)},
    {"block32", GEMM_WEIGHTS(DG_E4M3, DG_FP32, SCALE_1X32)},
    {"ue8m0", GEMM_WEIGHTS(DG_E4M3, DG_UE8M0, SCALE_1X32)},
    {0}};
// clang-format on

int64_t gemm_weights_value(const operand_format *format) {
    return GEMM_WEIGHTS(format->type, scale_value_type(format), format->scale_block);
}

operand_format gemm_weights_format(int64_t value) {
    return (operand_format){value & 0xFF, value >> 8 & 0xFF, value >> 16};
}

/* Fine E4M3 weights usually meet scales of their own type and K. */
static int64_t usual_a_scales(const operand_format *b) {
    if (b->type == DG_E4M3 && has_fine_scales(b))
        return GEMM_WEIGHTS(DG_E4M3, scale_value_type(b), SCALE_BLOCK(1, block_k(b->scale_block)));
    return GEMM_WEIGHTS(DG_E4M3, DG_FP32, SCALE_ROW);
}

int64_t gemm_a_scales_value(const operand_format *a, const operand_format *b) {
    const int64_t value = gemm_weights_value(a);
    return a->type != DG_E4M3 || value == usual_a_scales(b) ? 0 : value;
}

operand_format gemm_a_scales_format(int64_t value, const operand_format *b) {
    operand_format a = gemm_weights_format(value ? value : usual_a_scales(b));
    if (a.scale_type == DG_UE8M0)
        a.scale_type = DG_UE8M0X4;
    return a;
}

const gemm_format *gemm_format_for(int64_t a_type, int64_t b_type) {
#pragma GCC unroll 16 /* Then each test has constant masks. Planning asks hundreds of times. */
    for (const gemm_format *format = gemm_formats; format < gemm_formats + COUNT_OF(gemm_formats) - 1; format++)
        if (format->a_types & DTYPE_BIT(a_type) && format->b_types & DTYPE_BIT(b_type))
            return format;
    return NULL;
}

const scale_option *scale_option_for(const scale_option *options, const operand_format *format) {
    for (const scale_option *option = options; option->types; option++)
        if (option->types & DTYPE_BIT(format->scale_type) && option->block == format->scale_block)
            return option;
    return NULL;
}

int values_per_element(int64_t dtype) {
    return DTYPE_BIT(dtype) & (E2M1 | DTYPE_BIT(DG_UINT4X2)) ? 2 : dtype == DG_UE8M0X4 ? 4 : 1;
}

int64_t row_bytes_of(const operand_format *format, int64_t k) {
    return k * dtype_bytes(format->type) / values_per_element(format->type);
}

int64_t scale_rows_of(const operand_format *format, int64_t rows) {
    return block_rows(format->scale_block) == WHOLE ? 1 : ceil_div(rows, block_rows(format->scale_block));
}

int64_t scale_columns_of(const operand_format *format, int64_t k) {
    const int64_t each = block_k(format->scale_block);
    return each == WHOLE ? 1 : ceil_div(k, each * values_per_element(format->scale_type));
}
