/* The design for a few tokens: one launch for each linear, of kernel_templates/layer/direct.cuh. */
#pragma once

#include "ops/layer/problem.h"

/* Offers nothing for a call that the design does not serve. */
void layer_direct_candidates(const layer_problem *layer, const device_info *device, config_sink *sink);
void layer_direct_plan(const layer_problem *layer, const device_info *device, const layer_choices *config,
                       op_plan *plan);
