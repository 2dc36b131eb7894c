#include "ops/gemm/fp8_groups.h"

#include "base/arith.h"

enum { STAGE_K = 128, EXPONENTS_IN_A_WORD = 4 };

static bool has_exponents(const operand_format *format) {
    return scale_value_type(format) == DG_UE8M0;
}

/* Of an operand's scales in one stage. */
static int columns_of(const operand_format *format) {
    return scaled_in_loop(format) ? STAGE_K / (int)block_k(format->scale_block) : 0;
}

int gemm_fp8_group_count(const gemm_problem *gemm) {
    return (int)max64(columns_of(&gemm->a_format), columns_of(&gemm->b_format));
}

/* As ScaleTable lays them out, in kernel_templates/gemm/fp8_group_scales.cuh. */
static int table_bytes(const operand_format *format, int rows, int expanded_copies) {
    const int64_t values = rows / common_power_of_two(rows, block_rows(format->scale_block));
    const int columns = has_exponents(format) ? columns_of(format) * expanded_copies + 1 : columns_of(format);
    return columns * (int)round_up(values, 4) * (int)sizeof(float);
}

static int scale_bytes(const gemm_problem *gemm, const gemm_tile *tile) {
    return table_bytes(&gemm->a_format, tile->m, tile->swapped ? tile->warpgroups : 1) +
           table_bytes(&gemm->b_format, tile->n, tile->swapped ? 1 : tile->warpgroups);
}

/* Each product that runs has its results, two scales of X, and Y's. */
static int product_registers(const gemm_problem *gemm, const gemm_tile *tile, int mma_width) {
    const operand_format *y = tile->swapped ? &gemm->a_format : &gemm->b_format;
    const int y_scales = !scaled_in_loop(y)                ? 0
                         : block_rows(y->scale_block) == 1 ? mma_width / 4
                                                           : (int)ceil_div(mma_width, 32);
    const int running = tile->loop == LOOP_WHOLE_STAGE ? gemm_fp8_group_count(gemm)
                        : tile->loop == LOOP_IN_PAIRS  ? 2
                                                       : 1;
    return running * (mma_width / 2 + 2 + y_scales);
}

/* UE8M0 scales load as words where a stage's four lie together and aligned. */
static GroupScaleView group_scale_view(const operand_format *format, scale_strides strides, int64_t k) {
    if (format->scale_type != DG_UE8M0)
        return (GroupScaleView){scale_view(strides)};
    if (strides.k != 1 || (strides.row | strides.batch | scale_columns_of(format, k)) % EXPONENTS_IN_A_WORD != 0)
        return (GroupScaleView){scale_view(strides), .in_bytes = true};
    return (GroupScaleView){
        scale_view((scale_strides){strides.row / EXPONENTS_IN_A_WORD, 1, strides.batch / EXPONENTS_IN_A_WORD})};
}

static void append_params(plan_step *step, const gemm_source *source, int b_gap) {
    (void)b_gap;
    const gemm_problem *gemm = &source->gemm;
    const Fp8GroupParams params = {group_scale_view(&gemm->a_format, gemm->a_scale, gemm->k),
                                   group_scale_view(&gemm->b_format, gemm->b_scale, gemm->k), (int)gemm->k};
    const size_t at = STEP_APPEND_PARAMS(step, params);
    bind_place(step, at + offsetof(Fp8GroupParams, a.view.data), source->places[GEMM_A_SCALE]);
    bind_place(step, at + offsetof(Fp8GroupParams, b.view.data), source->places[GEMM_B_SCALE]);
}

static void add_constants(plan_step *step, const gemm_problem *gemm) {
    step_add_constant(step, "A_HAS_EXPONENTS", has_exponents(&gemm->a_format));
    step_add_constant(step, "B_HAS_EXPONENTS", has_exponents(&gemm->b_format));
}

const gemm_math gemm_fp8_groups_math = {.policy = "MathFp8Groups",
                                        .path = "gemm/math_fp8_groups.cuh",
                                        .stage_k = STAGE_K,
                                        .promotes = true,
                                        .widest_mma = 128,
                                        .scale_bytes = scale_bytes,
                                        .append_params = append_params,
                                        .add_to_source = add_constants,
                                        .product_registers = product_registers};
