/* The calls of linear and moe_layer, which run whole layers from packed weights. */
#pragma once

#include "model/calls.h"
#include "ops/layer/problem.h"

/* What this rank has of a dense MLP, of the routed experts, or of the shared ones. */
typedef struct {
    int64_t width; /* 0: there is none. */
    bool biased;
    product_list linears[2];
} mlp_products;

/* Gives the layer the model's activation. Returns false if the operators lack it. */
bool layer_set_activation(const model_calls *calls, layer_problem *layer);
/* Gives the layer's MLP `mlp` the next format that `from` may have, if there is one. `*next` starts at 0. */
bool layer_next_format(const mlp_products *from, int *next, int mlp, layer_problem *layer);
/* Whether a linear takes E4M3 inputs: in the layer, or in some format of the MLP. */
bool layer_quantizes(const layer_problem *layer);
bool mlp_may_quantize(const mlp_products *mlp);

/* Adds the layer's call, for each choice that engines have. `quantizes` says whether the rounding of scales is one. */
void add_layer_call(model_calls *calls, layer_problem layer, bool quantizes, int64_t max_tokens);
/* A call of linear for the weights in use. */
void add_packed_linear(model_calls *calls, int64_t n, int64_t k);
/* The same for a whole MLP. `beside_quantized`: it takes its flags from a layer that quantizes. */
void add_packed_mlp(model_calls *calls, const mlp_products *mlp, bool beside_quantized);
