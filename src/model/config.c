/* Reads what holds for a whole model, and which parts each layer has. */
#include "model/config.h"

#include "base/arith.h"
#include "model/notes.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DRAFT_LAYERS = 2 };

/* The parts of a layer. */
enum { HAS_ATTENTION = 1, HAS_RECURRENT = 2, HAS_DENSE_MLP = 4, HAS_EXPERTS = 8 };

static int count_layers(field_reader *reader, const char *const *keys, int64_t fallback) {
    const model_size count = fields_size_or(reader, keys, (model_size){fallback, reader->file->root});
    if (count.value > MAX_LAYERS)
        FIELDS_FAIL(reader, count.source, "%" PRId64 " layers: must be at most %d", count.value, MAX_LAYERS);
    return reader->status == DG_OK ? (int)count.value : 0;
}

void model_config_read(field_reader *reader, model_config *model, text *skipped) {
    const char *const *usual = KEYS("hidden_size", "d_model", "n_embd");
    model->hidden = fields_required_size(reader, fields_find(reader, usual) ? usual : KEYS("hidden_size", "dim")).value;
    model->vocabulary = fields_size(reader, KEYS("vocab_size")).value;
    model->residual_streams = fields_size(reader, KEYS("hc_mult")).value;
    /* In the family whose layers share compressors, the head takes its mix from the last layer. */
    model->head_mixes_streams = !fields_find(reader, KEYS("kv_source_layer_ids"));
    model->has_v41_caches = !model->head_mixes_streams;
    model->has_rms_norms = fields_find(reader, KEYS("rms_norm_eps", "norm_eps")) != NULL;
    const int64_t listed =
        max64(cJSON_GetArraySize(fields_list(reader, KEYS("block_configs", "layers_block_type", "layer_types"))),
              (int64_t)strlen(fields_string(reader, KEYS("hybrid_override_pattern"))));
    const int layers =
        count_layers(reader, KEYS("n_layers", "n_layer", "num_layers"), listed ? listed : ASSUMED_LAYERS);
    model->layers = count_layers(reader, KEYS("num_hidden_layers"), layers);
    /* Mistral's params.json tells a draft model by nothing but its depth. */
    model->is_draft = !fields_find(reader, usual) && model->layers <= MAX_DRAFT_LAYERS;
    model->prediction_layers = count_layers(reader, KEYS("num_nextn_predict_layers", "mtp_num_hidden_layers"), 0);
    if (fields_find(reader, KEYS("dspark_target_layer_ids", "dspark_block_size", "dspark_markov_rank",
                                 "dspark_n_routed_experts", "dspark_num_experts_per_tok"))) {
        model->prediction_layers = 0;
        notes_add(skipped, "DSpark's draft layers", "only the model that they draft for is read");
    }
    if (fields_flag(reader, KEYS("implied_unknown_attention"), false))
        notes_add(skipped, "attention", "that of a %.64s model has further projections, which are not read",
                  model->type);
    for (const char *const *tower = KEYS("vision_config", "audio_config", "vision_encoder", "multimodal"); *tower;
         tower++)
        if (fields_find(reader, KEYS(*tower)))
            notes_add(skipped, *tower, "only the language model is read");
}

/* A layer's own fields count before the model's. */
static void enter_layer(field_reader *reader) {
    const cJSON *by_number = fields_find(reader, KEYS("per_layer_config"));
    const cJSON *own = fields_layer_item(reader, fields_list(reader, KEYS("block_configs")));
    /* This one's keys are numbers, which may have leading zeros. */
    const cJSON *first = fields_layer_item(reader, by_number) ? by_number->child : NULL;
    int place = 0;
    for (const cJSON *member = first; member; member = member->next, place++)
        if ((member->string ? strtol(member->string, NULL, 10) : place) == reader->layer)
            own = member;
    fields_enter(reader, cJSON_IsNull(own) ? NULL : own);
}

static int mixers_of_type(const char *type, text *skipped) {
    if (strstr(type, "linear") || strstr(type, "mamba") || strcmp(type, "conv") == 0)
        return HAS_RECURRENT;
    if (strstr(type, "attention") || strstr(type, "attn"))
        return HAS_ATTENTION;
    notes_add(skipped, "unknown layers", "those of type '%.64s' are read as attention", type);
    return HAS_ATTENTION;
}

/* Where a model has two mixers and does not say which layers have which, each layer has both. */
static int read_mixers(field_reader *reader, bool has_recurrent, text *skipped) {
    const int layer = reader->layer;
    const char *type = fields_layer_string(reader, KEYS("layer_types", "layers_block_type"));
    const int64_t interval = fields_size(reader, KEYS("full_attention_interval")).value;
    const int64_t period = fields_size(reader, KEYS("attn_layer_period")).value;
    const int64_t offset = fields_size(reader, KEYS("attn_layer_offset")).value;
    const cJSON *attention_layers = fields_list(reader, KEYS("attn_layer_indices", "full_attn_idxs"));
    const bool lightning =
        fields_list(reader, KEYS("attn_type_list")) && fields_size(reader, KEYS("attn_type_list")).value == 0;
    field_reader section = fields_within(reader, KEYS("linear_attn_config"));
    const cJSON *linear_layers = fields_list(&section, KEYS("kda_layers")); /* From 1. */
    fields_join(reader, &section);
    if (*type)
        return mixers_of_type(type, skipped);
    if (!has_recurrent)
        return lightning ? HAS_RECURRENT : HAS_ATTENTION;
    if (!linear_layers && !attention_layers && interval == 0 && period == 0)
        return HAS_ATTENTION | HAS_RECURRENT;
    const bool attends = linear_layers      ? !fields_holds(reader, linear_layers, layer + 1)
                         : attention_layers ? fields_holds(reader, attention_layers, layer)
                         : interval > 0     ? (layer + 1) % interval == 0
                                            : layer % period == offset;
    return attends ? HAS_ATTENTION : HAS_RECURRENT;
}

/* Some hybrids count each mixer and each MLP as a layer. Returns that one part, or 0 in other models. */
static int read_single_part(field_reader *reader, text *skipped) {
    const char *pattern = fields_string(reader, KEYS("hybrid_override_pattern"));
    if (*pattern) {
        const char letter = pattern[min64(reader->layer, (int64_t)strlen(pattern) - 1)];
        if (!strchr("M*-E", letter))
            notes_add(skipped, "unknown layers", "'%c' in hybrid_override_pattern is read as attention", letter);
        return letter == 'M'   ? HAS_RECURRENT
               : letter == '-' ? HAS_DENSE_MLP
               : letter == 'E' ? HAS_EXPERTS
                               : HAS_ATTENTION;
    }
    const cJSON *types = fields_list(reader, KEYS("layers_block_type"));
    bool counts_mlps = false;
    for (const cJSON *item = fields_layer_item(reader, types) ? types->child : NULL; item; item = item->next) {
        const char *type = fields_item_string(reader, types, item);
        counts_mlps |= strcmp(type, "mlp") == 0 || strcmp(type, "moe") == 0;
    }
    if (!counts_mlps)
        return 0;
    const char *type = fields_layer_string(reader, KEYS("layers_block_type"));
    return strcmp(type, "mlp") == 0   ? HAS_DENSE_MLP
           : strcmp(type, "moe") == 0 ? HAS_EXPERTS
                                      : mixers_of_type(type, skipped);
}

/* Whether a part is there as usual. An architecture search may have dropped it, or left one matrix in its place. */
static bool is_kept(field_reader *part, bool *is_linear) {
    const bool dropped = fields_flag(part, KEYS("no_op"), false);
    *is_linear = fields_flag(part, KEYS("replace_with_linear"), false) && !dropped;
    return !dropped && !*is_linear;
}

static void read_mlp(field_reader *reader, const model_config *model, int single, layer_config *layer, text *skipped) {
    field_reader mlp = fields_within(reader, KEYS("ffn_config", "ffn", "moe"));
    /* Beside a pattern, a list of widths has an item only for each dense MLP. */
    const char *pattern = fields_string(&mlp, KEYS("hybrid_override_pattern"));
    if (*pattern && single == HAS_DENSE_MLP &&
        cJSON_GetArraySize(fields_find(&mlp, KEYS("intermediate_size"))) < model->layers) {
        mlp.layer = 0;
        for (int i = 0; i < reader->layer && pattern[i]; i++)
            mlp.layer += pattern[i] == '-';
    }
    if (is_kept(&mlp, &layer->mlp_is_linear))
        mlp_config_read(&mlp, model->hidden,
                        !single                 ? MLP_BY_FIELDS
                        : single == HAS_EXPERTS ? MLP_EXPERTS
                                                : MLP_DENSE,
                        &layer->mlp, skipped);
    if (fields_flag(&mlp, KEYS("use_double_wide_mlp"), false) && layer->attention.borrows_kv)
        layer->mlp.dense_width.value *= 2;
    fields_join(reader, &mlp);
}

static void read_embeddings(field_reader *reader, layer_config *layer) {
    layer->own_embedding = fields_size(reader, KEYS("hidden_size_per_layer_input")).value;
    if (!fields_holds(reader, fields_list(reader, KEYS("engram_layer_ids")), reader->layer))
        return;
    /* Each length of n-gram from 2 has its heads. */
    layer->engram_width = fields_required_size(reader, KEYS("engram_max_ngram_size")).value - 1;
    layer->engram_width *= fields_required_size(reader, KEYS("engram_n_heads")).value;
    layer->engram_width *= fields_required_size(reader, KEYS("engram_head_dim")).value;
}

void layer_config_read(field_reader *model_reader, const model_config *model, int index, layer_config *layer,
                       text *skipped) {
    field_reader reader = *model_reader;
    reader.layer = index;
    enter_layer(&reader);
    *layer = (layer_config){0};
    recurrent_config_read(&reader, model->hidden, &layer->recurrent);
    const int single = read_single_part(&reader, skipped);
    int parts = single ? single : read_mixers(&reader, layer->recurrent.kind != RECURRENT_NONE, skipped);
    if (index >= model->layers && parts == HAS_RECURRENT) /* Prediction layers attend. */
        parts = HAS_ATTENTION;
    if (!(parts & HAS_RECURRENT))
        layer->recurrent.kind = RECURRENT_NONE;
    else if (layer->recurrent.kind == RECURRENT_NONE)
        layer->recurrent.kind = RECURRENT_UNKNOWN;

    field_reader attention = fields_within(&reader, KEYS("attn_config", "attention"));
    if (parts & HAS_ATTENTION && is_kept(&attention, &layer->attention_is_linear))
        attention_config_read(&attention, model, &layer->attention);
    fields_join(&reader, &attention);
    if (!single || single & (HAS_DENSE_MLP | HAS_EXPERTS))
        read_mlp(&reader, model, single, layer, skipped);
    read_embeddings(&reader, layer);
    fields_join(model_reader, &reader);
}
