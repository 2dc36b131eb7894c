/* What the planners of the quantizers and of RMSNorm share with each other and with the checks of their arguments. */
#pragma once

#include "base/arith.h"
#include "dgjit/quantize.h"
#include "ops/token/common.h"

enum { SLOT_INPUT, SLOT_OUTPUT, SLOT_SCALES, SLOT_STATIC_SCALE, SLOT_ROW_WEIGHTS, SLOT_LAYOUT };
enum { SLOT_NORM_WEIGHT = SLOT_STATIC_SCALE + 1, SLOT_RESIDUAL, SLOT_NORMALIZED };
enum { DEFAULT_ROW_ALIGNMENT = 128 };

static inline int block_height(int64_t block) {
    return block == DG_BLOCK_128X1 || block == DG_BLOCK_128X128 ? 128 : 1;
}

static inline bool has_one_scale_a_row(int64_t block) {
    return block == DG_BLOCK_TOKEN || block == DG_BLOCK_STATIC;
}

static inline int64_t block_width(const quantize_problem *quantize) {
    const int64_t block = quantize->block;
    if (has_one_scale_a_row(block))
        return max64(quantize->columns, 1);
    return block == DG_BLOCK_128X1 ? 1 : block == DG_BLOCK_1X32 ? 32 : block == DG_BLOCK_1X64 ? 64 : 128;
}

static inline int64_t scales_in_a_row(const quantize_problem *quantize) {
    return has_one_scale_a_row(quantize->block) ? 1 : ceil_div(quantize->columns, block_width(quantize));
}

/* The size of the tensors' leading dimension. */
static inline int64_t leading_extent(const quantize_problem *quantize) {
    return quantize->rows == DG_ROWS_PREFIX_SUMS ? 1 : quantize->groups;
}

extern const field_choice row_block_choices[];

/* The fields that say how rows are scaled. `at` leads to a quantize_problem's members. */
// clang-format off
#define SCALING_FIELDS(at, blocks)                                                                                     \
    {FIELD_AT("block", at block, "what shares a scale"), CHOICE_OF(blocks, DG_BLOCK_1X128)},                           \
    {FIELD_AT("scales", at scale_type, "type of the scales"), CHOICE_OF(scale_type_choices, DG_FP32)},                 \
    {FIELD_AT("power_of_two", at power_of_two, "round FP32 scales up"), .kind = FIELD_FLAG, .max = 1},                 \
    {FIELD_AT("scale_ub", at scale_ub, "the bound on a token's amax; 0 for none"), .kind = FIELD_REAL},                \
    {FIELD_AT("per_group", at per_group, "each group has its static scale"), .kind = FIELD_FLAG, .max = 1},            \
    {FIELD_AT("row_scales", at row_scales, "copy the static scale to each row"), .kind = FIELD_FLAG, .max = 1},        \
    {FIELD_AT("groups", at groups, "groups of rows"), .fallback = 1, .max = MAX_GROUPS}
// clang-format on

/* Sets the strides as for packed tensors. */
void quantize_pack_strides(quantize_problem *quantize);
/* The rules on the block, the types and the scales. */
dg_status quantize_check(const quantize_problem *quantize, const device_info *device);
quantize_params quantize_params_of(const quantize_problem *quantize);
/* Adds the constants that every quantizing kernel has, and binds the addresses of the quantize_params at the start of
 * the step's parameters. */
void quantize_finish_step(const quantize_problem *quantize, plan_step *step);
