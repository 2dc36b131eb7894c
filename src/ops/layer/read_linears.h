/* Reads the arguments that dg_moe_layer and dg_linear share. */
#pragma once

#include "ops/layer/formats.h"

enum {
    LAYER_WEIGHTS_ALIGNMENT = 16,
    LAYER_COMMON_FLAGS = DG_LAYER_INTERLEAVED | DG_LAYER_UNGATED | DG_LAYER_POWER_OF_TWO_SCALES
};

/* For errors. */
typedef struct {
    const char *const *slots;
    const char *formats[LAYER_LINEARS], *mlps[LAYER_MLPS];
} layer_names;

/* `reals` are limit, alpha, beta and linear_beta. */
dg_status layer_read_activation(layer_problem *layer, uint32_t flags, int32_t activation, const float reals[4]);
/* Comes after that, and after the tokens' sizes and type. */
dg_status layer_read_mlp(layer_problem *layer, int mlp, const dg_experts *experts, const layer_names *names);
