/* The calls of an expert layer that exchanges its tokens itself: Mega MoE's fused kernel where that serves the layer,
 * and otherwise moe_layer between a dispatch and a combine. A rank that brings no tokens needs no further kernel. */
#include "base/arith.h"
#include "model/expert_layer.h"

#include <stdio.h>

static void add_token_loads(model_calls *calls, const char *weights) {
    const experts_config *experts = &calls->layer.mlp.experts;
    for (const char *const *ids = KEYS("int64", "int32"); *ids; ids++)
        calls_add(calls, "moe_load_tokens topk=%" PRId64 " hidden=%" PRId64 " weights=%s ids=%s type=%s", experts->topk,
                  experts->hidden, weights, *ids, calls_plain_type(calls));
}

/* The weights that the fused kernel takes. Its operators judge the sizes. */
static const struct {
    const operand_format *weights;
    const char *variants[3]; /* An operator, and its keys for the weights. */
    const char *tokens;      /* What moe_load_tokens calls the weights. */
} mega_moe_formats[] = {{&fp8_block_weights, {"moe_fp8"}, "fp8"},
                        {&mxfp4_weights, {"moe_fp4 weights=packed", "moe_fp4 weights=checkpoint"}, "fp4"}};

/* Returns false if the fused kernel does not take the weights, or the sizes in `shape`. */
static bool add_fused(model_calls *calls, const weight_scheme *scheme, const char *shape, int64_t width) {
    int at = 0;
    while (at < COUNT_OF(mega_moe_formats) && !same_format(mega_moe_formats[at].weights, &scheme->stored))
        at++;
    if (at == COUNT_OF(mega_moe_formats))
        return false;
    for (const char *const *variant = mega_moe_formats[at].variants; *variant; variant++)
        if (!calls_try(calls, "%s %s inter=%" PRId64 " out=%s%s", *variant, shape, width, calls_plain_type(calls),
                       key_unless("limit", calls->layer.mlp.swiglu_limit, 0).text))
            return false;
    add_token_loads(calls, mega_moe_formats[at].tokens);
    return true;
}

/* As dgjit.mega_moe_layer makes them. The layer runs on a pool with a row for each token of every rank. */
static void add_unfused(model_calls *calls, const rank_experts *experts, const char *shape) {
    const char *type = calls_plain_type(calls);
    layer_problem layer;
    if (!begin_expert_layer(calls, experts, &layer))
        return;
    layer.id_type = DG_INT32;
    layer.mapped_experts = experts->slots;
    int next = 0;
    if (!layer_next_format(&experts->routed, &next, MLP_ROUTED, &layer)) {
        calls_skip(calls, "no one precision serves both linear layers");
        return;
    }
    calls_add(calls, "moe_dispatch %s type=%s", shape, type);
    if (calls->part_noted)
        return;
    calls_add(calls, "moe_combine %s type=%s", shape, type);
    add_token_loads(calls, type);
    /* The shared experts are a call of their own, but with the same flags. */
    const mlp_products *shared = shared_experts_may_join(calls) ? experts->whole_shared : NULL;
    const bool shared_quantize = shared && mlp_may_quantize(shared);
    do {
        add_layer_call(calls, layer, shared_quantize || layer_quantizes(&layer),
                       calls->options.ep * calls->options.max_tokens);
        if (shared)
            add_packed_mlp(calls, shared, layer_quantizes(&layer));
    } while (layer_next_format(&experts->routed, &next, MLP_ROUTED, &layer));
}

void add_mega_moe(model_calls *calls, const rank_experts *experts) {
    const mlp_config *mlp = &calls->layer.mlp;
    char shape[128];
    snprintf(shape, sizeof shape, "experts=%" PRId64 " topk=%" PRId64 " hidden=%" PRId64 " ranks=%" PRId64,
             experts->slots, mlp->experts.topk, mlp->experts.hidden, calls->options.ep);
    calls_begin(calls, "experts as Mega MoE", NULL);
    const bool computes = mlp->swiglu && !mlp->experts.biased && !mlp->experts.weighs_input;
    scheme_set fused = 0;
    for (int i = 0; computes && i < calls->weights->scheme_count; i++)
        if ((experts->schemes[0] & experts->schemes[1]) >> i & 1)
            fused |= (scheme_set)add_fused(calls, &calls->weights->schemes[i], shape, experts->routed.width) << i;
    if (fused != (experts->schemes[0] | experts->schemes[1]))
        add_unfused(calls, experts, shape);
}
