#include "model/unread.h"

#include "model/notes.h"

#include <string.h>

/* Parts of the names of fields that change no call. ^ is a name's start, and $ its end. */
// clang-format off
static const char *const harmless[] = {
    /* Bookkeeping. */
    "^_", "^architectures$", "^auto_map$", "version$", "^producer$", "label", "^torchscript$", "^return_", "^use_cache$",
    "^cache_implementation$", "^ignore_index$", "^is_decoder$", "^ep_size$", "^pretraining_tp$", "_parallel$", "^seed$",
    "^unsloth_", "^for_llm_compressor$", "^num_logits_to_keep$", "^tokenizer_class$", "^use_flash_attn$",
    /* Training. */
    "dropout", "drop$", "init_", "initializer", "loss", "jitter", "^seq_aux$", "^gradient_checkpointing$",
    /* Sampling, and the tokens and towers of other modalities. */
    "token_id", "token_index", "_tokens$", "_length$", "penalty", "^num_beam", "^num_return_", "^top_k$", "^top_p$",
    "^typical_p$", "temperature", "^do_sample$", "placeholder", "vision", "image", "video", "audio",
    /* Positions, masks, and the work between an attention's projections. */
    "rope", "rotary", "^yarn$", "alibi", "position", "window", "chunk", "context_length", "seq_len", "^n_ctx$",
    "^llama_4_scaling$", "^mla_use_nope$", "bidirectional", "^attention_k_eq_v$", "sink", "^query_pre_attn_scalar$",
    "conv_kernel", "_d_conv$", "conv_bias", "^conv_L_cache$", "^time_step_", "^mamba_ssm_cache_dtype$", "^mamba_hidden_act$",
    "^use_mamba_kernels$", "^gate_lower_bound$", "^candidate_",
    /* Norms, scalars, embeddings and residuals. */
    "norm", "_eps", "multiplier", "^logit_scale$", "^logits_scaling$", "^attn_scale$", "^floor_scale$", "^scale_",
    "^final_logit_softcapping$", "^attn_logit_softcapping$", "^tie_", "^tied_", "_vocab_size$", "^vocab_size_",
    "_num_embeddings$", "residual", "^attn_res_block_size$", "^activation_situ_",
    /* Understood, but not needed beside the fields that were read. */
    "^intermediate_size$", "^intermediate_size_mlp$", "^head_dim$", "^qk_head_dim$", "^num_key_value_heads$", "^n_kv_heads$",
    "^hidden_dim$", "^expand$", "^mamba_expand$", "^full_attn_layers$", "^use_grouped_topk$", "^num_attention_heads$",
    "^dense_intermediate_size$",
    "^expert_dtype$", "^use_mtp$", "^mtp_transformer_layers$", "^num_mtp_modules$",
    /* How weights were calibrated or are laid out, and the engine's own KV cache. */
    "observer", "^format$", "^checkpoint_format$", "^pack_dtype$", "^quantization_status$", "^global_compression_ratio$",
    "^scale_dtype$", "^zp_dtype$", "^actorder$", "^desc_act$", "^static_groups$", "^damp_", "^true_sequential$", "^meta$",
    "^model_name_or_path$", "^model_file_base_name$", "^dataset$", "^batch_size$", "^backend$", "exllama", "^kv_cache_",
    "^activation_scale_ub$", "^has_zero_point$", "^pre_quant_scale$", NULL};
// clang-format on

static bool is_harmless(const char *key) {
    char bounded[128] = "^";
    const size_t length = strlen(key);
    if (length + sizeof "^$" > sizeof bounded || strstr(key, "_rank")) /* Whatever has a rank is a matrix. */
        return false;
    memcpy(stpcpy(bounded + 1, key), "$", 2);
    for (const char *const *part = harmless; *part; part++)
        if (strstr(bounded, *part))
            return true;
    return false;
}

static bool is_set(const cJSON *member) {
    if (cJSON_IsNumber(member))
        return member->valuedouble != 0;
    if (cJSON_IsString(member))
        return *member->valuestring != '\0';
    return cJSON_IsTrue(member) || member->child;
}

void note_unread_fields(const field_log *log, const char *model_type, text *skipped) {
    name_list names = {0};
    for (size_t at = 0; at < log->objects.length && !names.full; at += sizeof(void *)) {
        const cJSON *object = NULL, *member = NULL;
        memcpy((void *)&object, log->objects.data + at, sizeof(void *));
        cJSON_ArrayForEach(member, object) {
            if (is_set(member) && !field_log_has(log, member->string) && !is_harmless(member->string))
                name_list_add(&names, member->string);
        }
    }
    if (*names.text)
        notes_add(skipped, "unknown fields", "this %.64s%smodel may make other calls because of %s", model_type,
                  *model_type ? " " : "", names.text);
}
