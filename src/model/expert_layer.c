/* The calls of moe_layer, where the engine brings the tokens to their experts. */
#include "model/expert_layer.h"

bool begin_expert_layer(model_calls *calls, const rank_experts *experts, layer_problem *layer) {
    const experts_config *config = &calls->layer.mlp.experts;
    *layer = (layer_problem){.experts = experts->slots / calls->options.ep,
                             .topk = config->topk,
                             .hidden = config->hidden,
                             .type = calls->weights->plain_type,
                             .weights_on_input = config->weighs_input};
    if (layer_set_activation(calls, layer))
        return true;
    calls_skip(calls, "it has no activation '%.32s'", calls->layer.mlp.activation);
    return false;
}

/* The type of ids depends on the engine. */
static void add_with_any_ids(model_calls *calls, layer_problem layer, int64_t max_tokens) {
    for (layer.id_type = DG_INT32; layer.id_type <= DG_INT64; layer.id_type++)
        add_layer_call(calls, layer, layer_quantizes(&layer), max_tokens);
}

/* SGLang maps ids to a rank's own experts itself, and may count the shared expert among those. */
static void add_as_sglang_calls(model_calls *calls, layer_problem layer, int64_t max_tokens) {
    layer.mapped_experts = 0;
    add_with_any_ids(calls, layer, max_tokens);
    if (!shared_expert_may_be_routed(&calls->layer.mlp.experts))
        return;
    layer.experts++;
    layer.topk++;
    add_with_any_ids(calls, layer, max_tokens);
}

void add_expert_layer(model_calls *calls, const rank_experts *experts, int64_t max_tokens) {
    const experts_config *config = &calls->layer.mlp.experts;
    layer_problem alone;
    calls_begin(calls, "experts in one call", NULL);
    if (!begin_expert_layer(calls, experts, &alone))
        return;
    if (calls->options.ep > 1 || config->idle_count > 0)
        alone.mapped_experts = experts->slots + config->idle_count;
    for (int routed = 0; layer_next_format(&experts->routed, &routed, MLP_ROUTED, &alone);) {
        add_with_any_ids(calls, alone, max_tokens);
        add_as_sglang_calls(calls, alone, max_tokens);
        layer_problem joined = alone;
        joined.has_shared_gate = config->shared_gate;
        for (int shared = 0;
             shared_experts_may_join(calls) && layer_next_format(experts->shared, &shared, MLP_SHARED, &joined);)
            add_with_any_ids(calls, joined, max_tokens);
    }
}
