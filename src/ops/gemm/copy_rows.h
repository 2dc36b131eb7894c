/* The step that copies A to the workspace, for problems of which gemm_copies_a holds. */
#pragma once

#include "ops/gemm/maths.h"

/* Points the source's A at the copy, whose rows are aligned. For reordered weights the copy has their order of K, and
 * the source's K becomes `packed_k`. */
void gemm_add_copy_rows_step(op_plan *plan, const device_info *device, gemm_source *source);
