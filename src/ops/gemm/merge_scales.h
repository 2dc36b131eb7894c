/* The step that turns A's UE8M0 scales for each 32 of K into FP32 ones for each 128. */
#pragma once

#include "ops/gemm/maths.h"

/* Points the source's A and A's scales at the step's results. A's rows may have any length. */
void gemm_add_merge_scales_step(op_plan *plan, gemm_source *source);
