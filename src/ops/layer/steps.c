#include "ops/layer/steps.h"

#include "base/arith.h"
#include "ops/tensor.h"
#include "ops/weights/layout.h"

#include <math.h>

enum { SHARED_PREFETCH_BYTES = 6 << 20 /* What memory brings while a router runs. */ };

routing_params layer_routing_params(const layer_problem *layer, int64_t tokens) {
    return (routing_params){.chunk = {.size = (unsigned)tokens, .all_tokens = (unsigned)layer->tokens},
                            .ids_stride = layer->ids_stride * dtype_bytes(layer->id_type),
                            .slot_weights_stride = layer->slot_weights_stride * (int64_t)sizeof(float),
                            .experts = (unsigned)layer->experts,
                            .id_count = (unsigned)(layer->mapped_experts ? layer->mapped_experts : layer->experts)};
}

void layer_bind_ids(plan_step *step, const layer_problem *layer) {
    step_add_constant(step, "TOPK", layer->topk);
    step_add_constant(step, "ID_BYTES", dtype_bytes(layer->id_type));
    step_bind_address(step, offsetof(routing_params, chunk.pass), SLOT_PASS, 0);
    step_bind_address(step, offsetof(routing_params, ids), LAYER_IDS, 0);
    step_bind_address(step, offsetof(routing_params, slot_weights), LAYER_SLOT_WEIGHTS, 0);
    if (layer->mapped_experts)
        step_bind_address(step, offsetof(routing_params, expert_map), LAYER_EXPERT_MAP, 0);
}

activation_params layer_activation_params(const layer_problem *layer) {
    return (activation_params){.limit = layer->limit > 0 ? (float)layer->limit : INFINITY,
                               .alpha = (float)layer_alpha(layer),
                               .beta = (float)layer_beta(layer),
                               .inverse_beta = (float)(1 / layer_beta(layer)),
                               .linear_beta = (float)layer->linear_beta,
                               .inverse_linear_beta = layer->linear_beta > 0 ? (float)(1 / layer->linear_beta) : 0};
}

void layer_add_input_constants(plan_step *step, const layer_problem *layer, int scale_k) {
    step_add_constant(step, "TYPE", layer->type);
    step_add_constant(step, "POWER_OF_TWO", layer->power_of_two);
    step_add_constant(step, "SCALE_K", scale_k);
}

void layer_add_slot_constants(plan_step *step, const layer_problem *layer) {
    step_add_constant(step, "WEIGHTS_ON_INPUT", layer->weights_on_input);
    step_add_constant(step, "HAS_SHARED", layer_mlp_count(layer) > 1);
    step_add_constant(step, "HAS_SHARED_GATE", layer->has_shared_gate);
}

shared_prefetch layer_shared_prefetch(const layer_problem *layer, int64_t blocks) {
    shared_prefetch prefetch = {0};
    int64_t left = SHARED_PREFETCH_BYTES;
    for (int linear = LINEAR_SHARED_1; linear < layer_linear_count(layer); linear++) {
        const dg_weights_format format = layer_format_of(layer, linear);
        const int64_t bytes = min64(weights_layout_of(&format).bytes, left);
        prefetch.part_bytes[linear - LINEAR_SHARED_1] = (unsigned)(bytes / blocks / 16 * 16);
        left -= bytes;
    }
    return prefetch;
}

void layer_bind_shared_prefetch(plan_step *step, const layer_problem *layer, size_t param_offset) {
    for (int linear = LINEAR_SHARED_1; linear < layer_linear_count(layer); linear++)
        step_bind_address(step, param_offset + (size_t)(linear - LINEAR_SHARED_1) * sizeof(char *),
                          LAYER_WEIGHTS + linear, 0);
}

int64_t layer_threads_for(int64_t runs) {
    return round_up(ceil_div(runs, ceil_div(runs, ROW_MAX_THREADS)), 32);
}
