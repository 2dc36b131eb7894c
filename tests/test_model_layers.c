/* Models whose layers differ, or have other parts than attention and an MLP. Sizes are worked out by hand. */
#include "base/arith.h"
#include "support/command.h"
#include "support/models.h"
#include "support/scratch.h"
#include "support/test.h"

#define FP8 QUANTIZED(FP8_BLOCKS)
#define assert_linear(calls, keys) assert_has_call(calls, "bf16_dense m", keys)

static void sliding_and_global_layers_have_their_own_heads(void **state) {
    (void)state;
#define TWO_REACHES                                                                                                    \
    SMALL ", 'head_dim': 64, 'num_key_value_heads': 4, 'layer_types': ['sliding_attention', 'full_attention'], "
    const char *calls = derived(TWO_REACHES "'global_head_dim': 256, 'num_global_key_value_heads': 1", .max_tokens = 7);
    assert_string_equal(without_linear(calls), "\nbf16_dense m=1..7 n=1024 k=1024\nbf16_dense m=1..7 n=1024 k=512\n"
                                               "bf16_dense m=1..7 n=6144 k=1024\nbf16_dense m=1..7 n=1024 k=3072\n"
                                               "bf16_dense m=1..7 n=2560 k=1024\nbf16_dense m=1..7 n=1024 k=2048\n");
    assert_string_equal(
        derived(TWO_REACHES "'per_layer_config': {'01': {'head_dim': 256, 'num_key_value_heads': 1}}", .max_tokens = 7),
        calls);
    assert_linear(derived(TWO_REACHES "'swa_num_key_value_heads': 8, 'swa_head_dim': 96", 0), "n=2304 k=1024");

    calls = derived(TWO_REACHES "'num_attention_heads_per_layer': [24, 8], 'gating': 'per-head'", 0);
    assert_linear(calls, "n=2048 k=1024");
    assert_linear(calls, "n=1024 k=1536");
    assert_linear(calls, "n=24 k=1024");
    assert_linear(calls, "n=8 k=1024");

    calls = derived(
        TWO_REACHES "'num_kv_shared_layers': 1, 'use_double_wide_mlp': true, 'hidden_size_per_layer_input': 48", 0);
    assert_linear(calls, "n=512 k=1024");
    assert_linear(calls, "n=1024 k=6144");
    assert_linear(calls, "n=1024 k=48");
    assert_linear(calls, "n=96 k=1024");
}

static void searched_blocks_each_have_their_own_parts(void **state) {
    (void)state;
    /* 2 x 1.3125 x 1024 / 3 is 896, which rounds up to 1024. */
    assert_string_equal(
        without_linear(derived("'hidden_size': 1024, 'num_attention_heads': 16, 'block_configs': ["
                               "{'attention': {'n_heads_in_group': 8}, 'ffn': {'no_op': true}},"
                               "{'attention': {'no_op': true}, 'ffn': {'ffn_mult': 1.3125}},"
                               "{'attention': {'no_op': true}, 'ffn': {'intermediate_size': 328}}]",
                               .max_tokens = 7)),
        "\nbf16_dense m=1..7 n=1280 k=1024\nbf16_dense m=1..7 n=1024 k=1024\nbf16_dense m=1..7 n=2048 k=1024\n"
        "bf16_dense m=1..7 n=656 k=1024\nbf16_dense m=1..7 n=1024 k=328\n");
    assert_string_equal(
        derived(SMALL ", 'block_configs': [{'attention': {'replace_with_linear': true}, 'ffn': {'no_op': true}}]",
                .max_tokens = 7),
        "\nbf16_dense m=1..7 n=1024 k=1024\nlinear weights=16_bit m=1..7 n=1024 k=1024\n");
    const char *calls = derived(SMALL ", 'num_experts': 8, 'moe_k': [2, 4]", 0);
    assert_contains(calls, "experts=8 topk=2");
    assert_contains(calls, "experts=8 topk=4");
}

static void recurrent_layers_have_projections(void **state) {
    (void)state;
    static const struct {
        const char *members, *linears[4];
    } cases[] = {
        {"'linear_num_value_heads': 16, 'linear_num_key_heads': 4, 'linear_value_head_dim': 80, 'linear_key_head_dim': 32, 'full_attention_interval': 4",
         {"n=1408 k=1024", "n=16 k=1024", "n=1024 k=640"}},
        /* 4 x 6 x 64 + 64 + 6, padded to 16. */
        {"'linear_attn_config': {'num_heads': 12, 'head_dim': 64, 'kda_layers': [1], 'use_full_rank_gate': true}",
         {"n=1616 k=1024", "n=384 k=64", "n=1024 k=384"}},
        {"'linear_num_heads': 16, 'linear_head_dim': 40", {"n=1008 k=1024", "n=40 k=1024", "n=320 k=40"}},
        {"'mamba_num_heads': 32, 'mamba_head_dim': 48, 'ssm_state_size': 128, 'n_groups': 4, 'hybrid_override_pattern': 'M*-'",
         {"n=2064 k=1024", "n=1024 k=768"}},
        {"'mamba_n_heads': 16, 'mamba_d_head': 'auto', 'mamba_expand': 2.5, 'mamba_d_state': 64",
         {"n=2696 k=1024", "n=1024 k=1280"}},
        {"'mamba_d_state': 16, 'mamba_dt_rank': 'auto', 'attn_layer_period': 8",
         {"n=2048 k=1024", "n=96 k=1024", "n=1024 k=64"}}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *calls = derived(scratch_format(SMALL ", %s", cases[i].members), .tp = 2);
        for (const char *const *linear = cases[i].linears; *linear; linear++)
            assert_contains(calls, scratch_format("\nbf16_dense m=1..16384 %s\n", *linear));
        assert_linear(calls, "n=1536 k=1024"); /* Other layers attend. */
        assert_lacks(calls, "skipped");
    }
    assert_contains(derived(SMALL ", 'attn_type_list': [0, 1]", 0), "linear attention: no known field gives its sizes");
}

static void a_pattern_gives_each_layer_one_part(void **state) {
    (void)state;
    const char *calls = derived("'hidden_size': 1024, 'num_attention_heads': 8, 'mlp_hidden_act': 'relu2', "
                                "'hybrid_override_pattern': '*-*-*-', 'intermediate_size': [320, 640, 960]",
                                0);
    for (int width = 320; width <= 960; width += 320)
        assert_contains(calls, scratch_format(" n=%d k=1024 activation=relu2\n", width));
    assert_string_equal(derived(SMALL_MOE ", 'layers_block_type': ['full_attention', 'moe']", 0),
                        derived(SMALL_MOE ", 'hybrid_override_pattern': '*E'", 0));
    assert_lacks(derived(SMALL_MOE ", 'hybrid_override_pattern': '*E'", 0), "n=6144");
}

static void latent_attention_may_have_a_gate(void **state) {
    (void)state;
    assert_linear(derived(DEEPSEEK_V3_SIZES ", 'mla_use_output_gate': true", .tp = 8), "n=4160 k=7168");
    assert_linear(derived(DEEPSEEK_V3_2, 0), "n=192 k=7168"); /* The indexer's keys and head weights. */
    assert_linear(derived(SMALL_MOE ", 'routed_expert_hidden_size': 384", 0), "n=1024 k=384");
}

static void layers_may_share_a_compressor_and_look_up_ngrams(void **state) {
    (void)state;
    const char *calls = derived(
        SMALL
        ", 'head_dim': 320, 'q_lora_rank': 256, 'o_lora_rank': 256, 'o_groups': 2, 'hc_mult': 4, 'num_hidden_layers': 4, "
        "'compress_ratios': [0, 2, 2, 1], 'kv_source_layer_ids': [1, 3], 'index_source_layer_ids': [1, 2], "
        "'index_n_heads': 32, 'index_head_dim': 128, 'index_topk': 64, "
        "'engram_layer_ids': [1], 'engram_max_ngram_size': 4, 'engram_n_heads': 2, 'engram_head_dim': 24",
        .tp = 2);
    assert_linear(calls, "n=640 k=1024 out=fp32");
    assert_linear(calls, "n=320 k=1024 out=fp32");
    assert_linear(calls, "n=128 k=320");
    assert_linear(calls, "n=2560 k=144");
    assert_lacks(calls, "n=512 k=1024 out=fp32"); /* The indexer has no compressor of its own. */
    assert_int_equal(count_occurrences(calls, "hc_prenorm"), 1);
    assert_lacks(calls, "skipped");
}

static void experts_are_also_called_as_sglang_does(void **state) {
    (void)state;
    const char *calls = derived(SMALL_MOE ", 'n_shared_experts': 1" FP8, .tp = 2, .ep = 2);
    assert_contains(calls, " experts=8 topk=2 hidden=1024 inter=256\n");
    assert_contains(calls, " experts=9 topk=3 hidden=1024 inter=256\n");
    assert_lacks(derived(SMALL_MOE ", 'n_shared_experts': 2" FP8, 0), "topk=3");
}

static void a_family_implies_what_its_config_leaves_out(void **state) {
    (void)state;
    const char *calls = derived(SMALL_MOE ", 'model_type': 'llama4_text'" FP8, 0);
    assert_contains(calls, "score=sigmoid bias=none renormalize=0\n");
    assert_has_call(calls, "fp8_dense m", "n=512 k=1024");
    assert_contains(calls, "inter=256 mapped_experts=16 weights_on_input=1\n");
    assert_lacks(calls, "moe_fp8");
    assert_contains(calls, "hidden=1024 inter=256 weights_on_input=1 shared_inter=256\n");

    calls = derived(SMALL_MOE ", 'model_type': 'laguna', 'mlp_only_layers': [0]", 0);
    assert_contains(calls, "score=sigmoid\n");
    assert_lacks(calls, "n=6144");
    assert_contains(derived(SMALL_MOE ", 'model_type': 'phimoe'", 0), "gate: moe_gate: score = 'sparsemixer'");
    assert_linear(derived(SMALL_MOE ", 'model_type': 'gemma4_text'", 0), "n=6144 k=1024");
    assert_linear(derived(SMALL ", 'model_type': 'qwen3_next'", 0), "n=4096 k=1024");
    assert_lacks(derived(SMALL ", 'model_type': 'qwen3_next', 'attn_output_gate': false", 0), "n=4096");
    assert_linear(derived(SMALL_MOE ", 'model_type': 'qwen2_moe', 'n_shared_experts': 1", 0), "n=1 k=1024");

    calls =
        derived(SMALL_MOE ", 'model_type': 'gpt_oss', 'hidden_act': 'silu'" QUANTIZED("'quant_method': 'mxfp4'"), 0);
    assert_has_call(calls, "quant_masked weights=mxfp4 acts=bf16 groups=16 rows", "n=512 k=1024 bias=bf16");
    assert_linear(calls, "n=3072 k=1024");
    assert_contains(calls, "\nmoe_dispatch ");
    assert_contains(calls, "inter=256 acts=16_bit activation=swiglu_oai gating=interleaved bias=bf16\n");
    assert_lacks(calls, "swiglu_quantize");
    assert_lacks(calls, "moe_fp4");
}

static void a_bias_may_be_added_by_the_gemm(void **state) {
    (void)state;
    const char *calls = derived(SMALL ", 'model_type': 'qwen2'", 0);
    assert_linear(calls, "n=3072 k=1024");
    assert_linear(calls, "n=3072 k=1024 bias=bf16");
    assert_has_call(calls, "linear weights=16_bit m", "n=3072 k=1024 bias=bf16");
    assert_int_equal(count_occurrences(calls, "bias="), 2);
    calls = derived(SMALL ", 'attention_bias': true, 'mlp_bias': true", 0);
    assert_int_equal(count_occurrences(without_linear(calls), "bias="), 4);
}

static void mistrals_params_are_another_spelling(void **state) {
    (void)state;
    assert_string_equal(
        derived(
            "'dim': 1024, 'n_layers': 3, 'n_heads': 8, 'n_kv_heads': 2, 'hidden_dim': 3072, "
            "'moe': {'num_experts': 16, 'num_experts_per_tok': 2, 'expert_hidden_dim': 256, 'route_every_n': 1, "
            "'first_k_dense_replace': 1, 'num_expert_groups': 1, 'num_expert_groups_per_tok': 1, 'routed_scale': 2}, "
            "'quantization': {'qformat_weight': 'fp8_e4m3', 'qscheme_act': 'TENSOR'}",
            0),
        derived(SMALL_MOE
                ", 'num_key_value_heads': 2, 'first_k_dense_replace': 1, 'routed_scaling_factor': 2" QUANTIZED(
                    "'quant_method': 'fp8', 'activation_scheme': 'static'"),
                0));
}

static void a_draft_model_joins_two_inputs(void **state) {
    (void)state;
#define PARAMS "'dim': 1024, 'n_heads': 8, 'hidden_dim': 3072, 'n_layers': "
    assert_linear(derived(PARAMS "1", 0), "n=1024 k=2048");
    assert_linear(derived(PARAMS "1", .tp = 4), "n=1024 k=512");
    assert_lacks(derived(PARAMS "40", 0), "k=2048");
    assert_lacks(derived(SMALL ", 'num_hidden_layers': 1", 0), "k=2048");
}

static void fields_that_are_not_understood_are_named(void **state) {
    (void)state;
    assert_contains(derived("'text_config': {" SMALL ", 'model_type': 'novel', 'side_width': 64, 'gated_norm_rank': 8, "
                            "'ffn_config': {'towers': [2]}}" QUANTIZED(FP8_BLOCKS ", 'sparsity_config': {'n': 2}"),
                            0),
                    "skipped unknown fields: this novel model may make other calls because of 'side_width', "
                    "'gated_norm_rank', 'sparsity_config', 'towers'\n");
    assert_lacks(
        derived(SMALL ", 'side_width': 0, 'a': false, 'b': [], 'c': null, 'rope_theta': 1e6, 'bos_token_id': 1", 0),
        "skipped");
    assert_contains(derived(SMALL ", 'layer_types': ['wavelet']", 0), "unknown layers: those of type 'wavelet'");
}

static void sizes_past_the_limits_are_refused(void **state) {
    (void)state;
    text fields = {0}, skipped = {0};
    manifest list = {0};
    for (int i = 0; i < 1024; i++)
        text_printf(&fields, ", 'field_%d': 1", i);
    assert_fails(derive_model(scratch_format(SMALL "%s", fields.data), (model_options){0}, &list, &skipped), DG_INVALID,
                 "at most 1024 members");
    text_free(&fields);
    for (int i = 0; i < 512; i++)
        text_printf(&fields, ", %d", 256 + 8 * i);
    assert_fails(
        derive_model(scratch_format(SMALL
                                    ", 'num_layers': 512, 'num_experts': 8, 'moe_k': 2, 'moe_intermediate_size': [8%s]",
                                    fields.data),
                     (model_options){0}, &list, &skipped),
        DG_INVALID, "over 4096 different calls");
    text_free(&fields);
    text_free(&skipped);
    manifest_free(&list);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(sliding_and_global_layers_have_their_own_heads),
        scratch_test(searched_blocks_each_have_their_own_parts),
        scratch_test(recurrent_layers_have_projections),
        scratch_test(a_pattern_gives_each_layer_one_part),
        scratch_test(latent_attention_may_have_a_gate),
        scratch_test(layers_may_share_a_compressor_and_look_up_ngrams),
        scratch_test(experts_are_also_called_as_sglang_does),
        scratch_test(a_family_implies_what_its_config_leaves_out),
        scratch_test(a_bias_may_be_added_by_the_gemm),
        scratch_test(mistrals_params_are_another_spelling),
        scratch_test(a_draft_model_joins_two_inputs),
        scratch_test(fields_that_are_not_understood_are_named),
        scratch_test(sizes_past_the_limits_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
