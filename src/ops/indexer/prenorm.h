/* The planner of the pre-norm GEMM. */
#pragma once

#include "ops/indexer/common.h"

/* Address slots. */
enum { PRENORM_A, PRENORM_B, PRENORM_D, PRENORM_SQUARE_SUMS };

extern const char *const prenorm_config_names[];

void prenorm_candidates(const op_problem *any, const device_info *device, config_sink *sink);
void prenorm_plan(const op_problem *any, const device_info *device, const op_config *untyped, op_plan *plan);
