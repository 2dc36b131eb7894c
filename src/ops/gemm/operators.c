/* The named GEMM operators: their fields, and what each name implies. */
#include "base/arith.h"
#include "dgjit/gemm.h"
#include "ops/fields.h"
#include "ops/gemm/activations.h"
#include "ops/gemm/config.h"
#include "ops/gemm/planner.h"
#include "ops/tensor.h"

static const field_choice types[] = {{"bf16", DG_BF16}, {"fp16", DG_FP16}, {"fp8", DG_E4M3}, {0}};
static const field_choice acts[] = {{"bf16", DG_BF16}, {"fp16", DG_FP16}, {"e4m3", DG_E4M3}, {0}};
static const field_choice biases[] = {{"none", DG_NONE}, {"bf16", DG_BF16}, {"fp16", DG_FP16}, {"fp32", DG_FP32}, {0}};
static const field_choice majors[] = {{"k", MAJOR_K}, {"mn", MAJOR_MN}, {0}};
static const field_choice a_scales[] = {{"block", SCALE_1X128}, {"token", SCALE_ROW}, {"tensor", SCALE_TENSOR}, {0}};
static const field_choice b_scales[] = {
    {"block", SCALE_128X128}, {"row", SCALE_1X128}, {"channel", SCALE_ROW}, {"tensor", SCALE_TENSOR}, {0}};
static const field_choice group_b_scales[] = {
    {"block", SCALE_128X128}, {"channel", SCALE_ROW}, {"tensor", SCALE_TENSOR}, {0}};
static const field_choice fp4_a_scales[] = {
    {"fp32", SCALE_1X128}, {"ue8m0", SCALE_1X32}, {"token", SCALE_ROW}, {"tensor", SCALE_TENSOR}, {0}};
static const field_choice b_layouts[] = {{"packed", DG_E2M1X2_PACKED}, {"checkpoint", DG_E2M1X2}, {0}};
static const field_choice layouts[] = {
    {"ids", DG_GROUP_BY_IDS}, {"prefix_sums", DG_GROUP_BY_PREFIX_SUMS}, {"offsets", DG_GROUP_BY_OFFSETS}, {0}};

// clang-format off
#define FIELD(key, member, text, ...) {.name = (key), .help = (text), .offset = offsetof(gemm_problem, member), __VA_ARGS__}
#define SIZE(key, member, text) FIELD(key, member, text, .required = true, .max = TENSOR_MAX_EXTENT)
#define ROWS(key, member, text) FIELD(key, member, text, .required = true, .max = TENSOR_MAX_EXTENT, .counts_rows = true)
#define OPTIONAL_SIZE(key, member, text) FIELD(key, member, text, .max = TENSOR_MAX_EXTENT)
#define CHOICE(key, member, text, list, value) FIELD(key, member, text, .kind = FIELD_CHOICE, .choices = (list), .fallback = (value))
#define FLAG(key, member, text, value) FIELD(key, member, text, .kind = FIELD_FLAG, .max = 1, .fallback = (value))

#define M ROWS("m", m, "rows of A and D")
#define N_AND_K SIZE("n", n, "rows of B, columns of D"), SIZE("k", k, "columns of A and B")
#define OUT(value) CHOICE("out", out, "type of D", float_type_choices, value)
#define ADDS_C(value) FLAG("c", has_c, "add C", value)
#define HALF_TYPE CHOICE("type", a_format.type, "type of A and B", half_type_choices, DG_BF16)
#define A_SCALE CHOICE("a_scale", a_format.scale_block, "A has a scale for each 1 x 128, each token, or all", a_scales, SCALE_1X128)
#define B_SCALE CHOICE("b_scale", b_format.scale_block, "B has a scale for each 128 x 128, each 1 x 128, each channel, or all", b_scales, SCALE_128X128)
#define GROUP_B_SCALE CHOICE("b_scale", b_format.scale_block, "B has a scale for each 128 x 128, each channel, or each group", group_b_scales, SCALE_128X128)
#define FP4 \
    CHOICE("b_layout", b_format.type, "order of B's codes: dg_pack_fp4's, or a checkpoint's", b_layouts, DG_E2M1X2_PACKED), \
    CHOICE("a_scale", a_format.scale_block, "A has FP32 for each 1 x 128, UE8M0 for each 1 x 32, or FP32 for each token, or all", fp4_a_scales, SCALE_1X128)
#define QUANT \
    FIELD("weights", weights, "format of B", .kind = FIELD_CHOICE, .choices = gemm_weights, .required = true), \
    FIELD("acts", a_format.type, "type of A", .kind = FIELD_CHOICE, .choices = acts, .required = true), \
    CHOICE("a_scale", a_scales, "of an e4m3 A; usually as E4M3 weights' 32 or 64 of K, or else for each token", gemm_a_scales, 0)
#define PACKING \
    FLAG("zero_point", b_format.has_zero_point, "INT4 has a zero point beside each scale", 0), \
    FLAG("reordered", reordered, "4-bit weights hold an order of K, as with GPTQ's activation order", 0)
#define EPILOGUE \
    FIELD("alpha", alpha, "multiplies the product", .kind = FIELD_REAL, .real_fallback = 1), \
    CHOICE("bias", bias_type, "type of a bias row", biases, DG_NONE), \
    CHOICE("activation", activation, "applied after the bias", gemm_activations, DG_ACTIVATION_IDENTITY)
#define A_MAJOR CHOICE("a_major", a_major, "A's dimension of stride 1", majors, MAJOR_K)
#define B_MAJOR CHOICE("b_major", b_major, "B's dimension of stride 1", majors, MAJOR_K)
#define GROUPS FIELD("groups", batches, "groups", .required = true, .max = GEMM_MAX_GROUPS)
#define ROW_GROUPS GROUPS, ROWS("rows", group_rows, "expected rows in a group"), N_AND_K, OUT(DG_BF16), \
    OPTIONAL_SIZE("actual_rows", actual_rows, "check and bench give a group about so many rows; 0: as expected")
#define EINSUM_BATCH ROWS("b", m, "tokens"), SIZE("h", batches, "heads")
#define HEADS \
    OPTIONAL_SIZE("head_left", head_left, "columns of a head before its gap"), \
    OPTIONAL_SIZE("head_mid", head_mid, "untouched columns in each head"), \
    OPTIONAL_SIZE("head_right", head_right, "columns of a head after its gap")
#define CONTIGUOUS CONTIGUOUS_BY(DG_GROUP_BY_IDS)
#define CONTIGUOUS_BY(usual_layout) ROW_GROUPS, \
    OPTIONAL_SIZE("m", m, "rows of A and D, with padding; 0: as the groups need"), \
    CHOICE("layout", layout, "how the groups are given", layouts, usual_layout), \
    FIELD("alignment", alignment, "groups start at its multiples", .fallback = GEMM_DEFAULT_ALIGNMENT, .min = 16, \
          .max = GEMM_MAX_ALIGNMENT), \
    FLAG("keep_padding", keep_padding, "do not zero the padding rows of D", 0)
#define MASKED ROW_GROUPS, OPTIONAL_SIZE("max_m", m, "room for each group; 0: enough, and at least 256")
#define K_GROUPS GROUPS, M, SIZE("n", n, "columns of D"), SIZE("k", k, "the groups' slices together"), ADDS_C(0)
// clang-format on

static const op_field fp8_dense_fields[] = {M,     N_AND_K, OUT(DG_BF16), ADDS_C(0), B_SCALE,
                                            HEADS, A_SCALE, EPILOGUE,     {0}};
static const op_field fp8_wgrad_fields[] = {M, N_AND_K, {0}};
static const op_field bf16_dense_fields[] = {M,       N_AND_K, OUT(DG_BF16), ADDS_C(0), A_MAJOR,
                                             B_MAJOR, HEADS,   HALF_TYPE,    EPILOGUE,  {0}};
static const op_field bmk_bnk_mn_fields[] = {ROWS("s", batches, "products to add up"),
                                             SIZE("m", m, "rows of A and D"),
                                             N_AND_K,
                                             OUT(DG_FP32),
                                             ADDS_C(1),
                                             HALF_TYPE,
                                             EPILOGUE,
                                             {0}};
static const op_field bhr_hdr_bhd_fields[] = {EINSUM_BATCH,
                                              SIZE("r", k, "input width"),
                                              SIZE("d", n, "output width"),
                                              CHOICE("type", a_format.type, "type of A and B", types, DG_BF16),
                                              OUT(DG_BF16),
                                              ADDS_C(0),
                                              B_SCALE,
                                              A_MAJOR,
                                              B_MAJOR,
                                              A_SCALE,
                                              EPILOGUE,
                                              {0}};
static const op_field bhd_hdr_bhr_fields[] = {EINSUM_BATCH,
                                              SIZE("r", n, "output width"),
                                              SIZE("d", k, "input width"),
                                              OUT(DG_BF16),
                                              ADDS_C(0),
                                              HALF_TYPE,
                                              EPILOGUE,
                                              {0}};
static const op_field fp8_contiguous_fields[] = {CONTIGUOUS, A_SCALE, GROUP_B_SCALE, EPILOGUE, {0}};
static const op_field bf16_contiguous_fields[] = {CONTIGUOUS, B_MAJOR, HALF_TYPE, EPILOGUE, {0}};
static const op_field fp8_masked_fields[] = {MASKED, A_SCALE, GROUP_B_SCALE, EPILOGUE, {0}};
static const op_field bf16_masked_fields[] = {MASKED, B_MAJOR, HALF_TYPE, EPILOGUE, {0}};
static const op_field fp4_dense_fields[] = {M, N_AND_K, OUT(DG_BF16), ADDS_C(0), FP4, HEADS, EPILOGUE, {0}};
static const op_field fp4_contiguous_fields[] = {CONTIGUOUS, FP4, EPILOGUE, {0}};
static const op_field fp4_masked_fields[] = {MASKED, FP4, EPILOGUE, {0}};
static const op_field quant_dense_fields[] = {QUANT,   M,     N_AND_K,  OUT(DG_BF16), ADDS_C(0),
                                              PACKING, HEADS, EPILOGUE, {0}};
static const op_field quant_contiguous_fields[] = {QUANT, CONTIGUOUS_BY(DG_GROUP_BY_OFFSETS), PACKING, EPILOGUE, {0}};
static const op_field quant_masked_fields[] = {QUANT, MASKED, PACKING, EPILOGUE, {0}};
static const op_field fp8_k_grouped_fields[] = {K_GROUPS, EPILOGUE, {0}};
static const op_field bf16_k_grouped_fields[] = {K_GROUPS, HALF_TYPE, EPILOGUE, {0}};

static matrix_strides packed_operand(int64_t rows, int64_t k, int64_t major) {
    const int64_t outer = round_up(major == MAJOR_K ? k : rows, 16);
    return (matrix_strides){outer, outer * (major == MAJOR_K ? rows : k)};
}

/* The strides of scales that lie column by column, with so many rows in each, or else row by row. */
static scale_strides packed_scales(const operand_format *format, int64_t rows, int64_t k, int64_t column_alignment) {
    if (format->scale_type == DG_NONE)
        return (scale_strides){0};
    const int64_t height = scale_rows_of(format, rows), width = scale_columns_of(format, k);
    if (block_rows(format->scale_block) == WHOLE)
        return (scale_strides){0, 0, 1};
    if (column_alignment == 0)
        return (scale_strides){width, 1, height * width};
    const int64_t padded = round_up(height, column_alignment);
    return (scale_strides){1, padded, padded * width};
}

/* The fields have set A's type or B's, and the scales' blocks. The other types are the usual ones for those. */
static void derive_formats(gemm_problem *gemm) {
    operand_format *a = &gemm->a_format, *b = &gemm->b_format;
    if (a->type == DG_NONE)
        a->type = DG_E4M3;
    if (b->type == DG_NONE)
        b->type = a->type;
    if (a->type != DG_E4M3)
        return;
    a->scale_type = a->scale_block == SCALE_1X32 ? DG_UE8M0X4 : DG_FP32;
    b->scale_type = b->type == DG_E4M3 ? DG_FP32 : b->type == DG_E2M1X2 ? DG_UE8M0 : DG_UE8M0X4;
    if (b->type != DG_E4M3)
        b->scale_block = SCALE_1X32;
}

/* For the quant_ operators, whose weights are as dg_pack_weights leaves them. */
static void derive_named_formats(gemm_problem *gemm) {
    operand_format *b = &gemm->b_format;
    const int64_t has_zero_point = b->has_zero_point;
    const bool fp8 = gemm->a_format.type == DG_E4M3;
    *b = gemm_weights_format(gemm->weights);
    b->has_zero_point = has_zero_point;
    if (fp8) {
        gemm->a_format = gemm_a_scales_format(gemm->a_scales, b);
        gemm->a_scales = gemm_a_scales_value(&gemm->a_format, b);
    }
    if (fp8 && b->type == DG_E2M1X2)
        b->type = DG_E2M1X2_PACKED;
    if (b->scale_type == DG_UE8M0 && b->type != DG_E2M1X2)
        b->scale_type = DG_UE8M0X4;
}

static gemm_problem *derive(op_problem *problem, gemm_kind kind) {
    gemm_problem *gemm = (gemm_problem *)problem;
    gemm->kind = kind;
    (gemm->weights ? derive_named_formats : derive_formats)(gemm);
    if (kind == GEMM_DENSE)
        gemm->batches = 1;
    if (kind == GEMM_CONTIGUOUS && gemm->m == 0)
        gemm->m = min64(gemm->batches * round_up(gemm_given_rows(gemm), max64(gemm->alignment, 1)), TENSOR_MAX_EXTENT);
    if (kind == GEMM_MASKED && gemm->m == 0)
        for (gemm->m = 256; gemm->m < min64(gemm_given_rows(gemm) * 4 / 3, TENSOR_MAX_EXTENT);)
            gemm->m *= 2;

    gemm->a = packed_operand(gemm->m, gemm->k, gemm->a_major);
    gemm->b = packed_operand(gemm->n, gemm->k / values_per_element(gemm->b_format.type), gemm->b_major);
    /* Head sizes are not checked yet, and an absurd gap must not overflow. */
    const int64_t columns = min64(gemm_output_columns(gemm), TENSOR_MAX_EXTENT);
    gemm->c = gemm->d = (matrix_strides){columns, columns * gemm->m};
    gemm->bias = (matrix_strides){1, kind == GEMM_BATCH_REDUCE ? 0 : gemm->n};
    gemm->a_scale = packed_scales(&gemm->a_format, gemm->m, gemm->k, 4);
    gemm->b_scale = packed_scales(&gemm->b_format, gemm->n, gemm->k, gemm->b_format.scale_type == DG_UE8M0X4);
    gemm->packed_k = gemm->reordered ? round_up(gemm->k, 32) : gemm->k;
    return gemm;
}

static void derive_dense(op_problem *problem) {
    derive(problem, GEMM_DENSE);
}

static void derive_wgrad(op_problem *problem) {
    gemm_problem *gemm = (gemm_problem *)problem;
    gemm->a_format.scale_block = gemm->b_format.scale_block = SCALE_1X128;
    gemm->alpha = 1;
    gemm->has_c = 1;
    derive(problem, GEMM_DENSE)->out = DG_FP32;
}

static void derive_batch_reduce(op_problem *problem) {
    derive(problem, GEMM_BATCH_REDUCE);
}

static void derive_bhr_hdr_bhd(op_problem *problem) {
    derive(problem, GEMM_BATCHED);
}

static void derive_bhd_hdr_bhr(op_problem *problem) {
    ((gemm_problem *)problem)->b_major = MAJOR_MN;
    derive(problem, GEMM_BATCHED);
}

static void derive_contiguous(op_problem *problem) {
    derive(problem, GEMM_CONTIGUOUS);
}

static void derive_masked(op_problem *problem) {
    derive(problem, GEMM_MASKED);
}

static void derive_fp8_k_grouped(op_problem *problem) {
    gemm_problem *gemm = (gemm_problem *)problem;
    gemm->a_format.scale_block = gemm->b_format.scale_block = SCALE_1X128;
    /* Enough for any sizes: each group may end in a partial block. */
    gemm->scale_blocks = min64(ceil_div(gemm->k, GEMM_SCALE_BLOCK) + max64(gemm->batches - 1, 0), gemm->k);
    derive(problem, GEMM_ALONG_K)->out = DG_FP32;
}

static void derive_bf16_k_grouped(op_problem *problem) {
    gemm_problem *gemm = (gemm_problem *)problem;
    gemm->a_major = gemm->b_major = MAJOR_MN;
    derive(problem, GEMM_ALONG_K)->out = DG_FP32;
}

#define GEMM_OPERATOR(op_name, text, op_fields, op_derive)                                                             \
    {                                                                                                                  \
        .name = (op_name), .summary = (text), .fields = (op_fields), .config_names = gemm_config_names,                \
        .derive = (op_derive), .check = gemm_check, .candidates = gemm_candidates, .plan = gemm_plan                   \
    }

const op_definition fp8_dense_op = GEMM_OPERATOR("fp8_dense", "E4M3 GEMM with scales", fp8_dense_fields, derive_dense);
const op_definition fp8_wgrad_op = GEMM_OPERATOR(
    "fp8_wgrad", "weight gradient: fp8_dense with b_scale=row out=fp32 c=1", fp8_wgrad_fields, derive_wgrad);
const op_definition bf16_dense_op = GEMM_OPERATOR("bf16_dense", "BF16 or FP16 GEMM", bf16_dense_fields, derive_dense);
const op_definition bmk_bnk_mn_op =
    GEMM_OPERATOR("bmk_bnk_mn", "sum of a batch of 16-bit products", bmk_bnk_mn_fields, derive_batch_reduce);
const op_definition bhr_hdr_bhd_op =
    GEMM_OPERATOR("bhr_hdr_bhd", "a product for each head", bhr_hdr_bhd_fields, derive_bhr_hdr_bhd);
const op_definition bhd_hdr_bhr_op = GEMM_OPERATOR(
    "bhd_hdr_bhr", "a 16-bit product for each head, with N-major weights", bhd_hdr_bhr_fields, derive_bhd_hdr_bhr);
const op_definition fp8_contiguous_op = GEMM_OPERATOR("fp8_contiguous", "E4M3 GEMM for groups of rows in one matrix",
                                                      fp8_contiguous_fields, derive_contiguous);
const op_definition bf16_contiguous_op = GEMM_OPERATOR(
    "bf16_contiguous", "BF16 or FP16 GEMM for groups of rows in one matrix", bf16_contiguous_fields, derive_contiguous);
const op_definition fp8_masked_op =
    GEMM_OPERATOR("fp8_masked", "E4M3 GEMM for groups with a row count each", fp8_masked_fields, derive_masked);
const op_definition bf16_masked_op = GEMM_OPERATOR("bf16_masked", "BF16 or FP16 GEMM for groups with a row count each",
                                                   bf16_masked_fields, derive_masked);
const op_definition fp8_k_grouped_op =
    GEMM_OPERATOR("fp8_k_grouped", "E4M3 weight gradients for slices of K", fp8_k_grouped_fields, derive_fp8_k_grouped);
const op_definition bf16_k_grouped_op = GEMM_OPERATOR("bf16_k_grouped", "BF16 or FP16 weight gradients for slices of K",
                                                      bf16_k_grouped_fields, derive_bf16_k_grouped);
const op_definition fp4_dense_op = GEMM_OPERATOR("fp4_dense", "E4M3 x MXFP4 GEMM", fp4_dense_fields, derive_dense);
const op_definition fp4_contiguous_op = GEMM_OPERATOR(
    "fp4_contiguous", "E4M3 x MXFP4 GEMM for groups of rows in one matrix", fp4_contiguous_fields, derive_contiguous);
const op_definition fp4_masked_op =
    GEMM_OPERATOR("fp4_masked", "E4M3 x MXFP4 GEMM for groups with a row count each", fp4_masked_fields, derive_masked);
const op_definition quant_dense_op =
    GEMM_OPERATOR("quant_dense", "GEMM with quantized weights", quant_dense_fields, derive_dense);
const op_definition quant_contiguous_op =
    GEMM_OPERATOR("quant_contiguous", "GEMM with quantized weights for groups of rows in one matrix",
                  quant_contiguous_fields, derive_contiguous);
const op_definition quant_masked_op = GEMM_OPERATOR(
    "quant_masked", "GEMM with quantized weights for groups with a row count each", quant_masked_fields, derive_masked);
