/* The general design, a chain of launches: route, gather, first linear, activate, second linear, combine. */
#pragma once

#include "ops/layer/problem.h"

void layer_chain_candidates(const layer_problem *layer, const device_info *device, config_sink *sink);
void layer_chain_plan(const layer_problem *layer, const device_info *device, const layer_choices *config,
                      op_plan *plan);
