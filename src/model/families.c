#include "model/families.h"

#include "base/arith.h"

#include <fnmatch.h>
#include <string.h>

#define OBJECT(...) "{" #__VA_ARGS__ "}"

/* The only place that knows models by name. A rule is written as the field in which other families state it. Where none
 * does, its name starts with "implied_". The first glob that fits counts. */
// clang-format off
static const struct {
    const char *types, *fields;
} families[] = {
    {"afmoe",             OBJECT("score_func": "sigmoid", "gating": "per-element")},
    {"deepseek_v4*",      OBJECT("implied_expert_dtype": "fp4")},
    {"@(doge|jetmoe)",    OBJECT("implied_unknown_attention": true)},
    {"gemma4*",           OBJECT("enable_moe_block": true, "implied_expert_scales": true)},
    {"gpt_oss",           OBJECT("swiglu_alpha": 1.702, "implied_expert_bias": true, "implied_mxfp4_experts_only": true)},
    {"kimi_@(k3|linear)", OBJECT("scoring_func": "sigmoid", "implied_mxfp4_experts_only": true)},
    {"kolibri1*",         OBJECT("scoring_func": "sigmoid after ranking logits")},
    {"laguna",            OBJECT("scoring_func": "sigmoid", "use_expert_bias": true, "implied_separate_gate_up": true)},
    {"llama4*",           OBJECT("scoring_func": "sigmoid", "norm_topk_prob": false, "n_shared_experts": 1,
                                 "moe_apply_router_weight_on_input": true, "implied_ranking_by_logit": true)},
    {"minicpm5_moe",      OBJECT("attn_output_gate": true)},
    {"phimoe",            OBJECT("scoring_func": "sparsemixer")},
    {"qwen2_moe",         OBJECT("qkv_bias": true, "implied_shared_expert_gate": true)},
    {"qwen2*",            OBJECT("qkv_bias": true)},
    {"qwen@(3_next|3_5*|4*)", OBJECT("attn_output_gate": true, "implied_shared_expert_gate": true)},
    {"@(axk2|bailing_hybrid|dots1|ergo|flint|hy_v3|lfm2_moe|minimax_m[23]*)", OBJECT("scoring_func": "sigmoid")}};
// clang-format on

dg_status family_defaults(const char *model_type, json_file *defaults) {
    const char *fields = "{}";
    for (int i = COUNT_OF(families) - 1; i >= 0 && strlen(model_type) <= 64; i--)
        if (fnmatch(families[i].types, model_type, FNM_EXTMATCH) == 0)
            fields = families[i].fields;
    return json_parse("the rules of its family", fields, strlen(fields), defaults);
}
