#include "model/model.h"

#include "base/arith.h"
#include "base/error.h"
#include "model/calls.h"
#include "model/families.h"
#include "model/notes.h"
#include "model/unread.h"

/* Engines pad the vocabulary to this. */
enum { VOCABULARY_MULTIPLE = 64 };

/* A prediction layer joins the hidden state and the next embedding: by a projection of each, or one of both. */
static void add_prediction_input(model_calls *calls) {
    const int64_t hidden = calls->model->hidden;
    calls_begin(calls, "multi-token prediction", "");
    if (calls->model->residual_streams > 0)
        calls_add_module(calls, "e_proj h_proj", hidden, hidden);
    else
        calls_add_linear(calls, hidden, 2 * hidden);
}

static void add_draft_input(model_calls *calls) {
    const int64_t hidden = calls->model->hidden;
    calls_begin(calls, "draft model's input", "");
    calls_add_row_parallel(calls, "fc|eagle_linear", hidden, ceil_div(2 * hidden, calls->options.tp));
}

/* What a layer may add to the hidden state from tables of its own. */
static void add_layer_embeddings(model_calls *calls) {
    const int64_t hidden = calls->model->hidden, own = calls->layer.own_embedding, tp = calls->options.tp;
    if (calls->layer.engram_width > 0) {
        /* A key for each stream, and one value. Ranks that each have their own tokens hold it whole. */
        const int64_t n = hidden * (max64(calls->model->residual_streams, 1) + 1);
        calls_begin(calls, "Engram", "engram");
        calls_add_module(calls, "wkv", ceil_div(n, tp), calls->layer.engram_width);
        calls_add_linear(calls, n, calls->layer.engram_width);
    }
    if (own > 0) {
        calls_begin(calls, "per-layer embeddings", "");
        calls_add_module(calls, "per_layer_input_gate", own, hidden);
        calls_add_module(calls, "per_layer_projection", hidden, own);
        calls_add_module(calls, "per_layer_model_projection", ceil_div(own * calls->model->layers, tp), hidden);
    }
}

static void add_layer(model_calls *calls) {
    add_attention(calls);
    add_recurrent(calls);
    add_mlp(calls);
    calls_begin(calls, "layers replaced by a matrix", "");
    if (calls->layer.attention_is_linear)
        calls_add_module(calls, "self_attn.linear_attn", calls->model->hidden, calls->model->hidden);
    if (calls->layer.mlp_is_linear)
        calls_add_module(calls, "mlp.linear_mlp", calls->model->hidden, calls->model->hidden);
    add_layer_embeddings(calls);
    if (calls->layer_index >= calls->model->layers)
        add_prediction_input(calls);
}

/* Each layer mixes the streams by a matrix and two vectors. The output head needs only one vector. */
static void add_hyper_connections(model_calls *calls) {
    const int64_t streams = calls->model->residual_streams, k = streams * calls->model->hidden;
    const char *type = calls_plain_type(calls);
    calls_begin(calls, "hyper-connections", NULL);
    calls_add(calls, "hc_prenorm n=%" PRId64 " k=%" PRId64 " type=%s", streams * (streams + 2), k, type);
    if (calls->model->head_mixes_streams)
        calls_add(calls, "hc_prenorm n=%" PRId64 " k=%" PRId64 " type=%s", streams, k, type);
}

static void add_output_head(model_calls *calls) {
    const int64_t share = ceil_div(round_up(calls->model->vocabulary, VOCABULARY_MULTIPLE), calls->options.tp);
    calls_begin(calls, "output head", "");
    calls_use(calls, MODULE_HEAD, "lm_head|head|output");
    calls_add_linear(calls, share, calls->model->hidden);
}

/* Engines make their own quantizers' scales column-major, and pack those of MXFP4 weights. One kernel serves every
 * width. */
static void add_scale_transforms(model_calls *calls) {
    calls_begin(calls, "scales", NULL);
    if (calls->uses_block_scales)
        calls_add(calls, "transform_scales blocks=%" PRId64, ceil_div(calls->model->hidden, block_k(SCALE_1X128)));
    if (calls->uses_mxfp4)
        for (const char *const *type = KEYS("fp32", "ue8m0", "ue8m0x4"); *type; type++)
            calls_add(calls, "transform_scales blocks=%" PRId64 " type=%s out=ue8m0x4",
                      ceil_div(calls->model->hidden, block_k(SCALE_1X32)), *type);
}

/* Packing's kernels serve every size, type and layout of checkpoint, so these calls stand for all. */
static void add_packing(model_calls *calls) {
    calls_begin(calls, "packing", NULL);
    if (calls->packs_rows)
        calls_add(calls, "pack_weights n=128 k=128 codes=e4m3 scales=fp32");
    if (calls->packs_panels)
        calls_add(calls, "pack_weights n=128 k=128 codes=int4 scales=bf16 group_index=%d", calls->packs_order);
}

static dg_status add_calls(model_calls *calls, field_reader *reader) {
    const model_config *model = calls->model;
    bool has_experts = false;
    for (calls->layer_index = 0; calls->layer_index < model->layers + model->prediction_layers; calls->layer_index++) {
        layer_config_read(reader, model, calls->layer_index, &calls->layer, calls->skipped);
        TRY(reader->status);
        add_layer(calls);
        TRY(calls->status);
        has_experts |= calls->layer.mlp.experts.count.value > 0;
    }
    if (calls->options.redundant_experts > 0 && !has_experts)
        return JSON_FAIL(calls->file, calls->file->root, "--redundant-experts %" PRId64 ": the model has no experts",
                         calls->options.redundant_experts);
    calls->layer_index = NO_LAYER;
    if (model->is_draft)
        add_draft_input(calls);
    if (model->residual_streams > 0)
        add_hyper_connections(calls);
    if (model->vocabulary > 0)
        add_output_head(calls);
    add_scale_transforms(calls);
    add_packing(calls);
    return calls->status;
}

static void describe(manifest *list, const model_config *model, const model_options *options) {
    text_free(&list->description);
    text_printf(&list->description, "A %s%smodel with --tp %" PRId64 " --ep %" PRId64, model->type,
                *model->type ? " " : "", options->tp, options->ep);
    if (options->redundant_experts > 0)
        text_printf(&list->description, " --redundant-experts %" PRId64, options->redundant_experts);
    text_printf(&list->description, " --max-tokens %" PRId64 ".", options->max_tokens);
}

static void read_weights(field_reader *reader, const json_file *beside, model_weights *weights) {
    const cJSON *own = model_quantization(reader);
    field_reader origin = *reader;
    origin.file = beside ? beside : reader->file;
    field_reader quantization = fields_of(&origin, beside ? beside->root : own);
    /* ModelOpt's fields may be nested once more. */
    fields_enter(&quantization, fields_find(&quantization, KEYS("quantization")));
    model_weights_read(reader, &quantization, weights);
}

static dg_status add_model(model_calls *calls, field_reader *reader, const json_file *beside, model_config *model) {
    model_config_read(reader, model, calls->skipped);
    read_weights(reader, beside, calls->weights);
    TRY(reader->status);
    TRY(add_calls(calls, reader));
    if (calls->list->count == calls->first_call && calls->skipped->length == 0)
        notes_add(calls->skipped, "layers", "none has a linear layer");
    model_weights_note_unused(calls->weights, calls->skipped);
    note_unread_fields(reader->log, model->type, calls->skipped);
    describe(calls->list, model, &calls->options);
    if (calls->skipped->failed || reader->log->keys.failed || reader->log->objects.failed)
        return FAIL(DG_OUT_OF_MEMORY, "%s: no memory to read it", calls->file->name);
    return DG_OK;
}

dg_status model_add_json(manifest *list, const json_file *file, const json_file *beside, const model_options *options,
                         const device_info *device, text *skipped) {
    if (options->tp % options->ep != 0 && options->ep % options->tp != 0)
        return FAIL(DG_INVALID, "--tp %" PRId64 " and --ep %" PRId64 ": one must divide the other", options->tp,
                    options->ep);
    field_log log = {0};
    field_reader reader = fields_of_model(file, &log);
    const cJSON *type = fields_find(&reader, KEYS("model_type"));
    model_config model = {.type = cJSON_IsString(type) ? type->valuestring : ""};
    model_weights weights = {0};
    model_calls calls = {.file = file,
                         .model = &model,
                         .weights = &weights,
                         .options = *options,
                         .device = device,
                         .list = list,
                         .first_call = list->count,
                         .skipped = skipped};
    json_file defaults;
    dg_status status = reader.status == DG_OK ? family_defaults(model.type, &defaults) : reader.status;
    if (status == DG_OK) {
        fields_add_defaults(&reader, defaults.root);
        status = add_model(&calls, &reader, beside, &model);
        json_free(&defaults);
    }
    model_weights_free(&weights);
    field_log_free(&log);
    return status;
}
