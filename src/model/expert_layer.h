/* The calls of moe_layer, which runs a layer's experts from packed weights. */
#pragma once

#include "model/calls.h"

/* What this rank has of the routed experts, or of the shared ones. */
typedef struct {
    int64_t width; /* 0: there are none. */
    product_list linears[2];
} mlp_products;

/* `slots` counts the routed experts of all ranks. */
void add_expert_layer(model_calls *calls, const mlp_products *routed, const mlp_products *shared, int64_t slots,
                      int64_t max_tokens);
