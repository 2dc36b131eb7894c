/* The calls that run a whole expert layer: on one GPU, and across ranks. */
#pragma once

#include "model/layer_calls.h"

/* What this rank has of a layer's experts. */
typedef struct {
    int64_t slots; /* The routed experts of all ranks. */
    mlp_products routed;
    scheme_set schemes[2];            /* Of their two linears. */
    const mlp_products *shared;       /* Its share by --tp. */
    const mlp_products *whole_shared; /* For when tokens are dispatched. */
} rank_experts;

/* The routed experts' moe_layer, with no formats, ids or map yet. Notes the part and returns false if there is none. */
bool begin_expert_layer(model_calls *calls, const rank_experts *experts, layer_problem *layer);
/* Shared experts take the model's own tokens, and so cannot join latent ones. */
static inline bool shared_experts_may_join(const model_calls *calls) {
    return calls->layer.mlp.experts.hidden == calls->model->hidden;
}
/* A shared expert like the others may run as one more of them. */
static inline bool shared_expert_may_be_routed(const experts_config *experts) {
    return experts->shared_count == 1 && experts->shared_width.value == experts->width.value;
}

/* Each is defined in the file of its name. */
void add_expert_layer(model_calls *calls, const rank_experts *experts, int64_t max_tokens);
void add_mega_moe(model_calls *calls, const rank_experts *experts);
