/* Reads a layer's dense MLP, experts and router. */
#include "base/arith.h"
#include "model/config.h"
#include "model/notes.h"

#include <inttypes.h>
#include <string.h>

static void read_router(field_reader *reader, experts_config *experts) {
    const model_size topk =
        fields_required_size(reader, KEYS("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "moe_k",
                                          "moe_topk", "moe_top_k", "top_k_experts"));
    if (topk.value > experts->count.value)
        FIELDS_FAIL(reader, topk.source, "%s = %" PRId64 ": must be at most the %" PRId64 " experts",
                    topk.source->string, topk.value, experts->count.value);
    experts->topk = topk.value;

    const char *method = fields_string(reader, KEYS("topk_method"));
    const model_size usual_groups = fields_size(reader, KEYS("n_group", "num_expert_group"));
    const int64_t groups = fields_size_or(reader, KEYS("num_expert_groups"), usual_groups).value;
    const int64_t topk_groups = fields_size(reader, KEYS("topk_group", "num_expert_groups_per_tok")).value;
    const bool limited = topk_groups > 0 && topk_groups < groups && strcasecmp(method, "greedy") != 0;
    experts->groups = limited ? groups : 1;
    experts->topk_groups = limited ? topk_groups : 0;

    /* Families that have only the sigmoid router with a bias keep its groups in the config, but do not name it. */
    experts->surely_biased =
        fields_flag(reader, KEYS("use_expert_bias", "use_routing_bias", "moe_router_enable_expert_bias"), false) ||
        is(method, "noaux_tc");
    experts->score = fields_string(reader, KEYS("scoring_func", "score_function", "score_func", "expert_selection_fn",
                                                "moe_router_activation_func", "moe_router_activation"));
    if (!*experts->score && fields_find(reader, KEYS("o_lora_rank")))
        experts->score = "sqrtsoftplus";
    if (!*experts->score)
        experts->score = experts->surely_biased || (usual_groups.value > 0 && !*method) ? "sigmoid" : "softmax";
    experts->renormalize =
        fields_flag(reader, KEYS("norm_topk_prob", "moe_renormalize", "route_norm", "norm_expert_weight"), true);
    experts->factor = fields_real(reader,
                                  KEYS("routed_scaling_factor", "moe_routed_scaling_factor", "route_scale",
                                       "routed_scale", "router_scaling_factor", "moe_router_scaling_factor"),
                                  1);
    experts->weighs_input = fields_flag(reader, KEYS("moe_apply_router_weight_on_input"), false);
    experts->ranks_logits = fields_flag(reader, KEYS("implied_ranking_by_logit"), false);
    experts->scales_experts = fields_flag(reader, KEYS("implied_expert_scales"), false);
    experts->softcap = fields_real(reader, KEYS("moe_router_logit_softcapping"), 0);
    experts->by_table = reader->layer < fields_size(reader, KEYS("num_hash_layers")).value ||
                        is(fields_layer_string(reader, KEYS("mlp_layer_types")), "hash_moe");
}

static void read_experts(field_reader *reader, int64_t hidden, experts_config *experts) {
    experts->idle_count = fields_size(reader, KEYS("zero_expert_num")).value;
    experts->hidden =
        fields_size_or(reader, KEYS("moe_latent_size", "routed_expert_hidden_size"), (model_size){hidden}).value;
    const char *const *own = KEYS("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size",
                                  "moe_ffn_hidden_size", "expert_hidden_dim");
    if (cJSON_IsArray(fields_find(reader, own)) || fields_size(reader, own).value > 0)
        experts->width = fields_required_size(reader, own);
    else
        experts->width = fields_required_size(reader, KEYS("intermediate_size", "ffn_hidden_size", "hidden_dim"));
    experts->shared_count = fields_size(reader, KEYS("n_shared_experts", "num_shared_experts", "num_shared_expert",
                                                     "moe_num_shared_experts"))
                                .value;
    experts->shared_width = fields_size_or(
        reader,
        KEYS("shared_expert_intermediate_size", "shared_intermediate_size", "moe_shared_expert_intermediate_size",
             "shared_experts_intermediate_size", "share_expert_dim"),
        (model_size){experts->shared_count * experts->width.value, experts->width.source});
    experts->shared_gate = fields_flag(reader, KEYS("implied_shared_expert_gate"), false);
    experts->biased = fields_flag(reader, KEYS("implied_expert_bias"), false);
    read_router(reader, experts);
}

/* Every field is read, whichever decides, so that none counts as unknown. */
static bool layer_is_dense(field_reader *reader) {
    static const char *const leading[] = {"first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"};
    /* The last layer of each such period has experts. */
    static const char *const periods[] = {"decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"};
    const int layer = reader->layer;
    bool dense = fields_holds(reader, fields_list(reader, KEYS("mlp_only_layers")), layer);
    for (int i = 0; i < COUNT_OF(leading); i++)
        dense |= layer < fields_size(reader, KEYS(leading[i])).value;
    for (int i = 0; i < COUNT_OF(periods); i++)
        dense |= (layer + 1) % max64(fields_size(reader, KEYS(periods[i])).value, 1) != 0;
    const int64_t last = fields_signed(reader, KEYS("moe_layer_end_index"), -1);
    dense |= last >= 0 && layer > last;
    const int64_t offset = fields_size(reader, KEYS("expert_layer_offset")).value;
    dense |= layer % max64(fields_size(reader, KEYS("expert_layer_period")).value, 1) != offset;
    /* A period, or else a flag for each layer. */
    const char *const *frequency = KEYS("moe_layer_freq", "route_every_n");
    const int64_t every = fields_size(reader, frequency).value;
    dense |= cJSON_IsArray(fields_find(reader, frequency)) ? every == 0 : layer % max64(every, 1) != 0;

    const cJSON *listed = fields_list(reader, KEYS("moe_layers"));
    const char *type = fields_layer_string(reader, KEYS("mlp_layer_types"));
    return *type ? strcmp(type, "dense") == 0 : listed ? !fields_holds(reader, listed, layer) : dense;
}

static model_size read_dense_width(field_reader *reader, int64_t hidden) {
    const cJSON *multiple = fields_find(reader, KEYS("ffn_mult"));
    if (multiple) { /* Two thirds of that multiple of the hidden size, rounded up to 256. */
        const double width = 2 * fields_real(reader, KEYS("ffn_mult"), 0) * (double)hidden / 3;
        if (width >= 1 && width <= FIELD_MAX_SIZE)
            return (model_size){round_up((int64_t)width, 256), multiple};
        FIELDS_FAIL(reader, multiple, "ffn_mult gives a width of %g: must be from 1 to %d", width, FIELD_MAX_SIZE);
    }
    const model_size own = fields_size(reader, KEYS("intermediate_size_mlp", "dense_intermediate_size",
                                                    "first_dense_intermediate_size", "mlp_only_intermediate_size"));
    if (own.value > 0)
        return own;
    const char *const *usual = KEYS("intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner");
    if (fields_find(reader, usual))
        return fields_required_size(reader, usual);
    /* Configs that call the hidden size "n_embd" leave out a width of four times that. */
    const cJSON *embedding = fields_find(reader, KEYS("n_embd"));
    if (embedding)
        return (model_size){4 * hidden, embedding};
    return fields_required_size(reader, KEYS("intermediate_size", "hidden_dim"));
}

static void read_activation(field_reader *reader, mlp_config *mlp, text *skipped) {
    const char *name = fields_string(
        reader, KEYS("hidden_act", "hidden_activation", "mlp_hidden_act", "activation_function", "activation"));
    /* gate x sigmoid(alpha gate) x (up + 1), which configs may call "silu". */
    if (fields_real(reader, KEYS("swiglu_alpha"), 0) > 0)
        name = "swigluoai";
    mlp->activation = *name ? name : "silu";
    for (const char *const *same = KEYS("silu", "swish", "swiglu"); *same; same++)
        mlp->swiglu |= strcasecmp(mlp->activation + strspn(mlp->activation, " "), *same) == 0;
    mlp->swiglu_limit = fields_real(reader, KEYS("swiglu_limit"), 0);
    mlp->gated = true;
    if (mlp->swiglu || strcasestr(name, "glu") || strcasestr(name, "silu") || is(name, "situ"))
        return;
    if (strcasestr(name, "gelu")) /* No field says whether it is gated. The families that gate it have RMSNorm. */
        mlp->gated = fields_find(reader, KEYS("rms_norm_eps")) != NULL;
    else if (strcasestr(name, "elu"))
        mlp->gated = false;
    else
        notes_add(skipped, "activation", "it is not a SiLU, GELU or ReLU, and is taken to have a gate");
}

void mlp_config_read(field_reader *reader, int64_t hidden, mlp_choice choice, mlp_config *mlp, text *skipped) {
    experts_config *experts = &mlp->experts;
    const model_size count = fields_size(
        reader, KEYS("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts", "num_routed_experts"));
    const bool dense = layer_is_dense(reader);
    experts->outside_of_mlp = fields_flag(reader, KEYS("enable_moe_block"), false);
    if (count.value >= 2 && (choice == MLP_BY_FIELDS ? !dense : choice == MLP_EXPERTS)) {
        experts->count = count;
        read_experts(reader, hidden, experts);
    }
    /* Families with idle experts also run a dense MLP in every layer. */
    if (experts->count.value == 0 || experts->outside_of_mlp || experts->idle_count > 0)
        mlp->dense_width = read_dense_width(reader, hidden);
    mlp->separate_gate_up = fields_flag(reader, KEYS("implied_separate_gate_up"), false);
    mlp->biased = fields_flag(reader, KEYS("mlp_bias", "use_bias", "bias"), false);
    read_activation(reader, mlp, skipped);
}
