/* What the steps of both designs tell their kernels about a layer. */
#pragma once

#include "ops/layer/formats.h"

/* For passes of so many tokens. */
routing_params layer_routing_params(const layer_problem *layer, int64_t tokens);
/* The constants of layer/slots.cuh, and the caller's addresses among the routing_params that begin the step's. */
void layer_bind_ids(plan_step *step, const layer_problem *layer);
activation_params layer_activation_params(const layer_problem *layer);
/* The constants of layer/linear_input.cuh. */
void layer_add_input_constants(plan_step *step, const layer_problem *layer, int scale_k);
/* Where the routing weights apply, and whether there are shared experts and their gate. */
void layer_add_slot_constants(plan_step *step, const layer_problem *layer);
/* For a layer's first kernel, of so many blocks. The second function binds the result, which lies at `param_offset`. */
shared_prefetch layer_shared_prefetch(const layer_problem *layer, int64_t blocks);
void layer_bind_shared_prefetch(plan_step *step, const layer_problem *layer, size_t param_offset);

enum { LAYER_LINE_VALUES = 64 /* The results in a line of L2. */ };

/* The whole warps that take so many runs in the fewest pieces, all alike. */
int64_t layer_threads_for(int64_t runs);
