/* What the quantizers' planner shares with the checks of their arguments. */
#pragma once

#include "dgjit/quantize.h"
#include "ops/token/common.h"

enum { SLOT_INPUT, SLOT_OUTPUT, SLOT_SCALES, SLOT_ROW_WEIGHTS, SLOT_LAYOUT };
enum { DEFAULT_ROW_ALIGNMENT = 128 };

static inline int block_height(int64_t block) {
    return block == DG_BLOCK_128X1 || block == DG_BLOCK_128X128 ? 128 : 1;
}

static inline int block_width(int64_t block) {
    return block == DG_BLOCK_128X1 ? 1 : block == DG_BLOCK_1X32 ? 32 : 128;
}

/* The size of the tensors' leading dimension. */
static inline int64_t leading_extent(const quantize_problem *quantize) {
    return quantize->rows == DG_ROWS_PREFIX_SUMS ? 1 : quantize->groups;
}
