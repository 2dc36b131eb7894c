/* The configs and launches of the operator linear. */
#pragma once

#include "ops/layer/problem.h"

typedef struct {
    layer_tile tile;
    int32_t converts; /* Flag: the GEMM activates and quantizes its own input. Otherwise a launch before it does. */
} dense_way;

/* A config is a dense_way for each linear. */
void dense_candidates(const op_problem *problem, const device_info *device, config_sink *sink);
void dense_plan(const op_problem *problem, const device_info *device, const op_config *config, op_plan *plan);
