#include "ops/gemm/maths.h"

#include "base/arith.h"
#include "ops/gemm/fp8_groups.h"
#include "ops/tensor.h"

static int no_scale_bytes(const gemm_problem *gemm, const gemm_tile *tile) {
    (void)gemm, (void)tile;
    return 0;
}

static void append_no_params(plan_step *step, const gemm_source *source, int b_gap) {
    (void)source, (void)b_gap;
    STEP_APPEND_PARAMS(step, (NoParams){0});
}

/* One for each row of A, and one for each run of B's rows that cannot straddle two of its blocks. */
static int fp8_scale_bytes(const gemm_problem *gemm, const gemm_tile *tile) {
    const int64_t a = scaled_in_loop(&gemm->a_format) ? tile->m : 0;
    const int64_t b = scaled_in_loop(&gemm->b_format)
                          ? tile->n / common_power_of_two(tile->n, block_rows(gemm->b_format.scale_block))
                          : 0;
    return (int)round_up(a + b, 4) * 4;
}

static void append_fp8_params(plan_step *step, const gemm_source *source, int b_gap) {
    const Fp8ScaleParams params = {scale_view(source->gemm.a_scale), scale_view(source->gemm.b_scale), b_gap};
    const size_t at = STEP_APPEND_PARAMS(step, params);
    bind_place(step, at + offsetof(Fp8ScaleParams, a.data), source->places[GEMM_A_SCALE]);
    bind_place(step, at + offsetof(Fp8ScaleParams, b.data), source->places[GEMM_B_SCALE]);
}

/* One for each row of A, and a word of four exponents for each row of B. */
static int mxfp4_scale_bytes(const gemm_problem *gemm, const gemm_tile *tile) {
    (void)gemm;
    return 4 * (tile->m + tile->n);
}

/* B's scales load as words where four bytes of a row lie together and aligned. Otherwise lanes gather them. */
static void append_mxfp4_params(plan_step *step, const gemm_source *source, int b_gap) {
    (void)b_gap;
    const gemm_problem *gemm = &source->gemm;
    const scale_strides *b = &gemm->b_scale;
    const int64_t type = gemm->b_format.scale_type;
    Mxfp4ScaleParams params = {scale_view(gemm->a_scale), scale_view(*b)};
    if (type == DG_UE8M0 && b->k == 1 && (b->row | b->batch) % 4 == 0 && gemm->k % GEMM_SCALE_BLOCK == 0) {
        params.b = scale_view((scale_strides){b->row / 4, 1, b->batch / 4});
    } else if (type != DG_UE8M0X4) {
        params.gathered_bytes = dtype_bytes(type);
        params.gathered_groups = (int)scale_columns_of(&gemm->b_format, gemm->k);
    }
    const size_t at = STEP_APPEND_PARAMS(step, params);
    bind_place(step, at + offsetof(Mxfp4ScaleParams, a.data), source->places[GEMM_A_SCALE]);
    bind_place(step, at + offsetof(Mxfp4ScaleParams, b.data), source->places[GEMM_B_SCALE]);
}

/* For E4M3 weights: a word for each block of a stage, in each run of rows that cannot straddle two blocks. */
static int dequantize_scale_bytes(const gemm_problem *gemm, const gemm_tile *tile) {
    const operand_format *b = &gemm->b_format;
    if (gemm_format_of(gemm)->in_panels || !scaled_in_loop(b))
        return 0;
    const int64_t grains = tile->n / min64(block_rows(b->scale_block), 64);
    return (int)round_up(grains * scale_columns_of(b, gemm_math_of(gemm)->stage_k), 4) * 4;
}

static void append_dequantize_params(plan_step *step, const gemm_source *source, int b_gap) {
    const gemm_problem *gemm = &source->gemm;
    const operand_format *b = &gemm->b_format;
    if (gemm_format_of(gemm)->in_panels) {
        append_no_params(step, source, b_gap);
        return;
    }
    const int64_t row_bytes = ceil_div(gemm->k, block_k(b->scale_block)) * dtype_bytes(scale_value_type(b));
    const ScaleWordsParams params = {scale_view(gemm->b_scale), (int)row_bytes};
    const size_t at = STEP_APPEND_PARAMS(step, params);
    bind_place(step, at + offsetof(ScaleWordsParams, scales.data), source->places[GEMM_B_SCALE]);
}

static void add_weights_constants(plan_step *step, const gemm_problem *gemm) {
    const gemm_format *format = gemm_format_of(gemm);
    if (format->in_panels)
        step_add_policy(step, "DECODER", "PanelReader", "gemm/panel_reader.cuh");
    step_add_policy(step, format->in_panels ? "CODES" : "DECODER", format->decoder, format->decoder_path);
    step_add_constant(step, "B_SCALE_TYPE", gemm->b_format.scale_type);
    if (format->in_panels)
        step_add_constant(step, "B_HAS_ZERO_POINT", gemm->b_format.has_zero_point);
}

static const gemm_math maths[] = {
    [MATH_16_BIT] = {"Math16Bit", "gemm/math_16_bit.cuh", .stage_k = 64, .skips_halves = true, .widest_mma = 256,
                     .scale_bytes = no_scale_bytes, .append_params = append_no_params},
    [MATH_FP8] = {"MathFp8", "gemm/math_fp8.cuh", .stage_k = 128, .promotes = true, .skips_halves = true,
                  .widest_mma = 192, .scale_bytes = fp8_scale_bytes, .append_params = append_fp8_params},
    [MATH_MXFP4] = {"MathMxfp4", "gemm/math_mxfp4.cuh", .stage_k = 128, .promotes = true, .b_in_registers = true,
                    .widest_mma = 128, .conversion_registers = 20, .scale_bytes = mxfp4_scale_bytes,
                    .append_params = append_mxfp4_params},
    [MATH_DEQUANTIZE] = {"MathDequantize", "gemm/math_dequantize.cuh", .stage_k = 128, .b_in_registers = true,
                         .widest_mma = 256, .conversion_registers = 36, .scale_bytes = dequantize_scale_bytes,
                         .append_params = append_dequantize_params, .add_to_source = add_weights_constants},
    [MATH_INT4_FP8] = {"MathInt4Fp8", "gemm/math_int4_fp8.cuh", .stage_k = 128, .promotes = true,
                       .b_in_registers = true, .widest_mma = 128, .conversion_registers = 20,
                       .scale_bytes = no_scale_bytes, .append_params = append_no_params,
                       .add_to_source = add_weights_constants},
};

/* Both passes' products stay in registers throughout a run. */
static int run_registers(const gemm_problem *gemm, const gemm_tile *tile, int mma_width) {
    (void)gemm;
    return (int)ceil_div(tile->n, 64 * (int64_t)tile->warpgroups) * mma_width / 2;
}

/* The same Math where A has no scales along K. */
static const gemm_math mxfp4_in_runs = {"MathMxfp4",
                                        "gemm/math_mxfp4.cuh",
                                        .stage_k = 128,
                                        .promotes = true,
                                        .b_in_registers = true,
                                        .has_short_loop = true,
                                        .widest_mma = 176,
                                        .conversion_registers = 20,
                                        .scale_bytes = mxfp4_scale_bytes,
                                        .append_params = append_mxfp4_params,
                                        .product_registers = run_registers};

const gemm_math *gemm_math_of(const gemm_problem *gemm) {
    const math_kind kind = gemm_format_of(gemm)->math;
    if (gemm_sums_in_runs(gemm))
        return &mxfp4_in_runs;
    return kind == MATH_FP8_GROUPS ? &gemm_fp8_groups_math : &maths[kind];
}

int gemm_scale_k(const gemm_problem *gemm, int slot) {
    const operand_format *format = gemm_operand(gemm, slot);
    return scaled_in_loop(format) ? (int)min64(block_k(format->scale_block), gemm_math_of(gemm)->stage_k) : 0;
}

gemm_source gemm_source_of(const gemm_problem *gemm) {
    gemm_source source = {*gemm};
    for (int slot = 0; slot < GEMM_ARGUMENTS; slot++)
        source.places[slot].slot = slot;
    return source;
}
