/* Model configs for tests, as the members of a JSON object, so that a test can add its own. ' stands for " in them. */
#pragma once

#include "model/model.h"

#define FP8_BLOCKS "\"quant_method\": \"fp8\", \"weight_block_size\": [128, 128]"

#define SMALL "\"hidden_size\": 1024, \"num_attention_heads\": 8, \"intermediate_size\": 3072"
#define SMALL_MOE SMALL ", \"num_experts\": 16, \"num_experts_per_tok\": 2, \"moe_intermediate_size\": 256"
#define QUANTIZED(members) ", \"quantization_config\": {" members "}"

/* The published sizes of these models. */
#define DEEPSEEK_V3_SIZES                                                                                              \
    "\"hidden_size\": 7168, \"vocab_size\": 129280, \"num_nextn_predict_layers\": 1,\n"                                \
    "\"num_attention_heads\": 128, \"q_lora_rank\": 1536, \"kv_lora_rank\": 512,\n"                                    \
    "\"qk_nope_head_dim\": 128, \"qk_rope_head_dim\": 64, \"v_head_dim\": 128,\n"                                      \
    "\"first_k_dense_replace\": 3, \"intermediate_size\": 18432,\n"                                                    \
    "\"n_routed_experts\": 256, \"n_shared_experts\": 1, \"moe_intermediate_size\": 2048,\n"                           \
    "\"num_experts_per_tok\": 8, \"n_group\": 8, \"topk_group\": 4, \"topk_method\": \"noaux_tc\",\n"                  \
    "\"routed_scaling_factor\": 2.5, \"rms_norm_eps\": 1e-6"

#define DEEPSEEK_V3 "\"model_type\": \"deepseek_v3\", " DEEPSEEK_V3_SIZES ",\n\"quantization_config\": {" FP8_BLOCKS "}"

#define DEEPSEEK_V3_2                                                                                                  \
    DEEPSEEK_V3_SIZES ",\n\"index_n_heads\": 64, \"index_head_dim\": 128, \"index_topk\": 2048,\n"                     \
                      "\"quantization_config\": {" FP8_BLOCKS ", \"scale_fmt\": \"ue8m0\"}"

#define DEEPSEEK_V4_FLASH                                                                                              \
    "\"model_type\": \"deepseek_v4\", \"hidden_size\": 4096, \"vocab_size\": 129280, \"hc_mult\": 4,\n"                \
    "\"num_attention_heads\": 64, \"head_dim\": 512, \"q_lora_rank\": 1024, \"o_lora_rank\": 1024, \"o_groups\": 8,\n" \
    "\"compress_ratios\": [0, 4, 128], \"index_n_heads\": 64, \"index_head_dim\": 128, \"index_topk\": 512,\n"         \
    "\"n_routed_experts\": 256, \"n_shared_experts\": 1, \"moe_intermediate_size\": 2048, \"swiglu_limit\": 10,\n"     \
    "\"num_experts_per_tok\": 6, \"scoring_func\": \"sqrtsoftplus\", \"topk_method\": \"noaux_tc\",\n"                 \
    "\"routed_scaling_factor\": 1.5, \"num_nextn_predict_layers\": 1, \"expert_dtype\": \"fp4\",\n"                    \
    "\"rms_norm_eps\": 1e-6, \"num_hash_layers\": 3,\n"                                                                \
    "\"quantization_config\": {" FP8_BLOCKS ", \"scale_fmt\": \"ue8m0\"}"

#define QWEN3_235B                                                                                                     \
    "\"model_type\": \"qwen3_moe\", \"hidden_size\": 4096, \"vocab_size\": 151936, \"intermediate_size\": 12288,\n"    \
    "\"num_attention_heads\": 64, \"num_key_value_heads\": 4, \"head_dim\": 128, \"rms_norm_eps\": 1e-6,\n"            \
    "\"num_experts\": 128, \"num_experts_per_tok\": 8, \"moe_intermediate_size\": 1536,\n"                             \
    "\"quantization_config\": {" FP8_BLOCKS "}"

/* Derives the calls of "config.json", which holds `members`, for an H100. Zeros in `options` are the defaults. */
dg_status derive_model(const char *members, model_options options, manifest *list, text *skipped);
/* The calls, each between newlines, and then "skipped " and a line for each part that is. */
const char *derived_with(const char *members, model_options options);
/* Those calls without the ones of the operator linear, which repeat the sizes of GEMMs. */
const char *without_linear(const char *calls);
/* The object with these members, as JSON. */
const char *json_of(const char *members);

#define derived(members, ...) derived_with(members, (model_options){__VA_ARGS__})
#define assert_has_call(calls, op, keys) assert_contains(calls, "\n" op "=1..16384 " keys "\n")
