/* How a GEMM's operands are stored, which pairs of them are served, and the main loop that multiplies each pair. */
#pragma once

#include "ops/operator.h"

#include <stdbool.h>

/* The rows and the K that share a scale, in one number, so that a field of a call can hold it. */
#define SCALE_BLOCK(rows, k) ((int64_t)(rows) << 16 | (k))
enum { WHOLE = 0xFFFF /* All rows, or all of K. */ };
enum {
    SCALE_1X16 = SCALE_BLOCK(1, 16),
    SCALE_1X32 = SCALE_BLOCK(1, 32),
    SCALE_1X64 = SCALE_BLOCK(1, 64),
    SCALE_1X128 = SCALE_BLOCK(1, 128),
    SCALE_32X32 = SCALE_BLOCK(32, 32),
    SCALE_64X64 = SCALE_BLOCK(64, 64),
    SCALE_128X128 = SCALE_BLOCK(128, 128),
    SCALE_ROW = SCALE_BLOCK(1, WHOLE) /* For each token of A, or each channel of B. */
};
#define SCALE_TENSOR SCALE_BLOCK(WHOLE, WHOLE)

/* One operand. A value is (its element - the zero point of its block) x the scale of its block. */
typedef struct {
    int64_t type;           /* A dtype. */
    int64_t scale_type;     /* A dtype. DG_NONE: there are no scales. */
    int64_t scale_block;    /* A SCALE_BLOCK. */
    int64_t has_zero_point; /* Flag: a byte for each scale. */
} operand_format;

static inline int64_t block_rows(int64_t scale_block) {
    return scale_block >> 16;
}

static inline int64_t block_k(int64_t scale_block) {
    return scale_block & WHOLE;
}

/* The epilogue applies FP32 scales that cover all of K, and the main loop all others. */
static inline bool scaled_in_epilogue(const operand_format *format) {
    return format->scale_type == DG_FP32 && block_k(format->scale_block) == WHOLE;
}

static inline bool scaled_in_loop(const operand_format *format) {
    return format->scale_type != DG_NONE && !scaled_in_epilogue(format);
}

/* Whether a scale covers only 32 or 64 of K. */
static inline bool has_fine_scales(const operand_format *format) {
    return format->scale_type != DG_NONE && block_k(format->scale_block) < block_k(SCALE_1X128);
}

/* The type of one scale, however many an element of their tensor holds. */
static inline int64_t scale_value_type(const operand_format *format) {
    return format->scale_type == DG_UE8M0X4 ? DG_UE8M0 : format->scale_type;
}

/* Of a tensor of this dtype: 2 for 4-bit codes, 4 for UE8M0X4. */
__attribute__((const)) int values_per_element(int64_t dtype);
/* The bytes of `k` values of a row. */
int64_t row_bytes_of(const operand_format *format, int64_t k);
/* The shape of the scales of a [rows, k] matrix. */
int64_t scale_rows_of(const operand_format *format, int64_t rows);
int64_t scale_columns_of(const operand_format *format, int64_t k);

/* The main loops. maths.h has what a planner must know of each. */
typedef enum { MATH_16_BIT, MATH_FP8, MATH_FP8_GROUPS, MATH_MXFP4, MATH_DEQUANTIZE, MATH_INT4_FP8 } math_kind;

/* Scales that an operand may have. */
typedef struct {
    int64_t block;
    uint32_t types; /* DTYPE_BITs. */
    uint32_t kinds; /* A bit for each gemm_kind that takes them. */
    bool takes_zero_points;
} scale_option;

/* A pair of operands that is served. */
typedef struct {
    const char *name;          /* In the names of kernels. */
    uint32_t a_types, b_types; /* DTYPE_BITs. */
    /* Where a call does not state its blocks, the first of these that its shapes fit. Each list ends with no types. */
    const scale_option *a_scales, *b_scales;
    uint32_t kinds; /* A bit for each gemm_kind. */
    int k_multiple;
    math_kind math;
    const op_definition *dense, *contiguous, *masked; /* Its names in the command. */
    bool in_panels;                     /* B comes only packed, as kernel_templates/weights/panels.h says. */
    const char *decoder, *decoder_path; /* See decoder.cuh or, for panels, panel_reader.cuh. */
} gemm_format;

/* Ends with a null name. */
extern const gemm_format gemm_formats[];

/* Two E4M3 operands have a second row, for when either has fine scales. It lists the scales of both rows. */
static inline const gemm_format *gemm_finest_format(const gemm_format *format) {
    return format && format->math == MATH_FP8 ? format + 1 : format;
}

/* Null if the pair is not served. */
__attribute__((const)) const gemm_format *gemm_format_for(int64_t a_type, int64_t b_type);
/* The option that has the operand's scales. Null if none has. */
const scale_option *scale_option_for(const scale_option *options, const operand_format *format);

// clang-format off
#define GEMM_WEIGHTS(type, scale_type, block) ((int64_t)(block) << 16 | (scale_type) << 8 | (type))
#define GEMM_WEIGHTS_CHOICES \
    {"e4m3_block", GEMM_WEIGHTS(DG_E4M3, DG_FP32, SCALE_128X128)}, \
    {"e4m3_block64", GEMM_WEIGHTS(DG_E4M3, DG_FP32, SCALE_64X64)}, \
    {"e4m3_block32", GEMM_WEIGHTS(DG_E4M3, DG_FP32, SCALE_32X32)}, \
    {"e4m3_channel", GEMM_WEIGHTS(DG_E4M3, DG_FP32, SCALE_ROW)}, \
    {"e4m3_tensor", GEMM_WEIGHTS(DG_E4M3, DG_FP32, SCALE_TENSOR)}, \
    {"mxfp8", GEMM_WEIGHTS(DG_E4M3, DG_UE8M0, SCALE_1X32)}, \
    {"mxfp4", GEMM_WEIGHTS(DG_E2M1X2, DG_UE8M0, SCALE_1X32)}, \
    {"nvfp4", GEMM_WEIGHTS(DG_E2M1X2, DG_E4M3, SCALE_1X16)}, \
    {"int4", GEMM_WEIGHTS(DG_UINT4X2, DG_BF16, SCALE_1X128)}, \
    {"int4_g64", GEMM_WEIGHTS(DG_UINT4X2, DG_BF16, SCALE_1X64)}, \
    {"int4_g32", GEMM_WEIGHTS(DG_UINT4X2, DG_BF16, SCALE_1X32)}, \
    {"int4_fp16", GEMM_WEIGHTS(DG_UINT4X2, DG_FP16, SCALE_1X128)}, \
    {"int4_g64_fp16", GEMM_WEIGHTS(DG_UINT4X2, DG_FP16, SCALE_1X64)}, \
    {"int4_g32_fp16", GEMM_WEIGHTS(DG_UINT4X2, DG_FP16, SCALE_1X32)}
// clang-format on

/* The choices of the field `weights`, each of which stands for an element type, a scale type and a block. Ends with a
 * null name. */
extern const field_choice gemm_weights[];
int64_t gemm_weights_value(const operand_format *format);
operand_format gemm_weights_format(int64_t value);
/* Those of the quant_ operators' field `a_scale`, whose values are of the same kind. 0 is the usual one for B. */
extern const field_choice gemm_a_scales[];
int64_t gemm_a_scales_value(const operand_format *a, const operand_format *b);
operand_format gemm_a_scales_format(int64_t value, const operand_format *b);
