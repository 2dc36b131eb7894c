/* The steps of op_definition that all GEMM operators share. */
#pragma once

#include "ops/gemm/config.h"

enum { GEMM_MAX_GROUPS = 1 << 16, GEMM_DEFAULT_ALIGNMENT = 128, GEMM_MAX_ALIGNMENT = 256 };

dg_status gemm_check(const op_problem *problem, const device_info *device);
void gemm_candidates(const op_problem *problem, const device_info *device, config_sink *sink);
/* Those with one tile, for a problem that is not empty. */
void gemm_tile_candidates(const gemm_problem *gemm, const gemm_tile *tile, const device_info *device,
                          config_sink *sink);
void gemm_plan(const op_problem *problem, const device_info *device, const op_config *untyped, op_plan *plan);
