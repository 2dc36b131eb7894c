/* The calls that a model config gives. Expected sizes are worked out by hand from each architecture. */
#include "support/models.h"

#include "base/arith.h"
#include "support/command.h"
#include "support/scratch.h"
#include "support/test.h"

#define IN_FP16 ", \"torch_dtype\": \"float16\""

static void latent_attention_and_experts_on_one_rank(void **state) {
    (void)state;
    const char *calls = derived(DEEPSEEK_V3_2, 0);
    static const int shapes[][2] = {{2112, 7168},  {24576, 1536}, {32768, 512}, {7168, 16384}, {36864, 7168},
                                    {7168, 18432}, {4096, 7168},  {7168, 2048}, {8192, 1536},  {128, 7168}};
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        assert_contains(calls, scratch_format("\nfp8_dense m=1..16384 n=%d k=%d\n", shapes[i][0], shapes[i][1]));
        assert_contains(calls, scratch_format("\nquantize tokens=1..16384 k=%d\n", shapes[i][1]));
    }
    assert_has_call(calls, "quantize tokens", "k=7168 power_of_two=1");
    assert_has_call(calls, "fp8_dense m", "n=32768 k=512 head_left=128 head_mid=64 head_right=128");
    assert_has_call(calls, "fp8_masked groups=128 rows", "n=512 k=128");
    assert_has_call(calls, "bhr_hdr_bhd b", "h=128 r=512 d=128");
    assert_has_call(calls, "kv_store_indexer tokens", "page=64 indices=int64");
    assert_has_call(calls, "mqa_logits q", "kv=16384 heads=64 dim=128");
    assert_has_call(calls, "paged_mqa_logits batch", "next_n=2 context=16384 heads=64 dim=128");
    assert_has_call(calls, "topk_logits rows", "columns=16384 k=2048");
    assert_has_call(calls, "bf16_dense m", "n=256 k=7168 out=fp32");
    assert_has_call(calls, "moe_gate tokens",
                    "experts=256 topk=8 score=sigmoid groups=8 topk_groups=4 scale_output=1 factor=2.5");
    assert_contains(calls, "topk=9 score=sigmoid shared_experts=1");
    assert_has_call(calls, "fp8_contiguous groups=256 rows", "n=4096 k=7168");
    assert_has_call(calls, "fp8_contiguous groups=256 rows", "n=7168 k=2048 layout=prefix_sums");
    assert_has_call(calls, "fp8_masked groups=256 rows", "n=7168 k=2048");
    assert_has_call(calls, "swiglu_quantize tokens", "inter=2048 groups=256 rows=masked");
    assert_int_equal(count_occurrences(calls, "\nfp8_dense m=1..16384 n=7168 k=2048\n"), 1);
    assert_has_call(calls, "kv_store_mla tokens", "page=64 indices=int64 rope=1 format=v32");
    assert_lacks(derived(DEEPSEEK_V3, 0), "kv_store");
    assert_lacks(calls, "skipped");
    assert_lacks(derived(DEEPSEEK_V3, 0), "power_of_two");
}

static void routers_have_the_rules_of_their_families(void **state) {
    (void)state;
    assert_has_call(derived(DEEPSEEK_V3, 0), "moe_router tokens",
                    "experts=256 topk=8 score=sigmoid hidden=7168 groups=8 topk_groups=4 scale_output=1 factor=2.5");
    static const char *const rules[][2] = {{"'model_type': 'gpt_oss'", "bias=none logit_bias=bf16\n"},
                                           {"'model_type': 'gemma4_text'", "bias=none scales=bf16\n"},
                                           {"'model_type': 'llama4_text'", "renormalize=0 rank_logits=1\n"},
                                           {"'moe_router_logit_softcapping': 20", " softcap=20\n"},
                                           {"'num_hash_layers': 3", "bias=none token_ids=int64 table=int64\n"}};
    for (int i = 0; i < COUNT_OF(rules); i++) {
        assert_contains(derived(scratch_format(SMALL_MOE ", %s", rules[i][0]), 0), rules[i][1]);
        assert_lacks(derived(SMALL_MOE, 0), rules[i][1]);
    }
}

static void norms_feed_the_hidden_state_and_latents_to_their_linears(void **state) {
    (void)state;
    const char *calls = derived(DEEPSEEK_V3, .tp = 8);
    assert_has_call(calls, "rms_norm tokens", "k=7168 residual=1");
    assert_has_call(calls, "rms_norm tokens", "k=7168 residual=1 normalized=1 out=none");
    assert_has_call(calls, "rms_norm tokens", "k=1536");
    assert_has_call(calls, "rms_norm tokens", "k=512 normalized=1 out=none");
    assert_lacks(calls, "k=1536 residual=1");
    assert_lacks(derived(SMALL, 0), "rms_norm");
}

static void layers_that_share_compressors_may_have_the_newer_caches(void **state) {
    (void)state;
    assert_has_call(derived(DEEPSEEK_V4_FLASH ", 'kv_source_layer_ids': [1]", 0), "kv_store_mla tokens",
                    "page=64 rope=1 format=v41_fp4_interleaved");
    assert_lacks(derived(DEEPSEEK_V4_FLASH, 0), "v41");
}

static void ranks_split_heads_widths_and_experts(void **state) {
    (void)state;
    const char *calls = derived(DEEPSEEK_V3_2, .tp = 8, .ep = 8);
    static const int shapes[][2] = {{2112, 7168}, {3072, 1536}, {4096, 512},  {7168, 2048}, {4608, 7168}, {7168, 2304},
                                    {512, 7168},  {7168, 256},  {4096, 7168}, {8192, 1536}, {128, 7168}};
    for (int i = 0; i < COUNT_OF(shapes); i++)
        assert_contains(calls, scratch_format("\nfp8_dense m=1..16384 n=%d k=%d\n", shapes[i][0], shapes[i][1]));
    assert_has_call(calls, "fp8_masked groups=32 rows", "n=4096 k=7168");
    assert_has_call(calls, "bf16_dense m", "n=16160 k=7168");
    assert_has_call(calls, "moe_fp8 tokens", "experts=256 topk=8 hidden=7168 inter=2048 ranks=8");
    assert_has_call(calls, "moe_load_tokens tokens", "topk=8 hidden=7168 weights=fp8");
    assert_has_call(derived(DEEPSEEK_V3, .tp = 8), "moe_fp8 tokens", "experts=256 topk=8 hidden=7168 inter=256");
    assert_has_call(derived(DEEPSEEK_V3, .tp = 8), "fp8_masked groups=256 rows", "n=512 k=7168");
    assert_has_call(derived(DEEPSEEK_V3, .tp = 8, .ep = 2), "fp8_masked groups=128 rows", "n=7168 k=512");
    /* 64 replicas send 100 tokens each to 8 of 256 experts. */
    calls = derived(DEEPSEEK_V3, .ep = 64, .max_tokens = 100);
    assert_contains(calls, "\nfp8_masked groups=4 rows=1..200 n=4096 k=7168\n");
    assert_contains(calls, "\nfp8_contiguous groups=4 rows=1..256 n=4096 k=7168\n");
    assert_contains(calls, "\nfp8_dense m=1..100 n=24576 k=1536\n");
    assert_contains(calls, "skipped experts as Mega MoE: moe_dispatch: ranks = '64'");
    assert_lacks(calls, "moe_load_tokens");
}

static void shared_kv_attention_with_output_groups(void **state) {
    (void)state;
    const char *calls = derived(DEEPSEEK_V4_FLASH, .tp = 2, .ep = 2);
    assert_has_call(calls, "fp8_dense m", "n=1536 k=4096");
    assert_has_call(calls, "fp8_dense m", "n=512 k=4096");
    assert_has_call(calls, "fp8_dense m", "n=16384 k=1024");
    assert_has_call(calls, "bhr_hdr_bhd b", "h=4 r=4096 d=1024 type=fp8");
    assert_has_call(calls, "fp8_dense m", "n=4096 k=4096");
    assert_has_call(calls, "bf16_dense m", "n=2048 k=4096 out=fp32");
    assert_has_call(calls, "bf16_dense m", "n=1024 k=4096 out=fp32");
    assert_has_call(calls, "kv_store_mla tokens", "page=64");
    assert_has_call(calls, "hc_prenorm m", "n=24 k=16384");
    assert_has_call(calls, "swiglu_quantize tokens", "inter=2048 limit=10");
    assert_contains(calls, "experts=256 topk=6 score=sqrtsoftplus");
    assert_lacks(calls, "fp8_contiguous");
    assert_lacks(calls, "skipped");
}

static void mxfp4_experts_get_both_layouts_and_both_kinds_of_scale(void **state) {
    (void)state;
    const char *calls = derived(DEEPSEEK_V4_FLASH, .tp = 8, .ep = 8);
    assert_contains(calls, "\npack_fp4 n=4096 k=2048 groups=32\n");
    assert_has_call(calls, "fp4_masked groups=32 rows", "n=4096 k=4096");
    assert_has_call(calls, "fp4_contiguous groups=32 rows", "n=4096 k=2048 b_layout=checkpoint a_scale=ue8m0");
    assert_has_call(calls, "quantize tokens", "k=4096 block=1x32 scales=ue8m0x4");
    assert_has_call(calls, "transform_scales tokens", "blocks=128 type=ue8m0 out=ue8m0x4");
    assert_has_call(calls, "moe_fp4 tokens", "experts=256 topk=6 hidden=4096 inter=2048 ranks=8 limit=10");
    assert_has_call(calls, "moe_load_tokens tokens", "topk=6 hidden=4096 weights=fp4 ids=int32");
    assert_lacks(calls, "moe_fp8");
    assert_lacks(calls, "fp4_dense");
    assert_has_call(derived(SMALL QUANTIZED("\"quant_method\": \"mxfp4\""), 0), "fp4_dense m", "n=6144 k=1024");
}

static void grouped_attention_replicates_few_kv_heads(void **state) {
    (void)state;
    assert_has_call(derived(QWEN3_235B, 0), "fp8_dense m", "n=9216 k=4096");
    assert_has_call(derived(QWEN3_235B, .tp = 2), "fp8_dense m", "n=4608 k=4096");
    const char *calls = derived(QWEN3_235B, .tp = 8, .ep = 8);
    assert_has_call(calls, "fp8_dense m", "n=1280 k=4096");
    assert_has_call(calls, "fp8_dense m", "n=4096 k=1024");
    assert_has_call(calls, "moe_gate tokens", "experts=128 topk=8 score=softmax type=bf16 bias=none");
    assert_int_equal(count_occurrences(calls, "fp8_dense"), 2); /* No layer uses its intermediate_size. */
    assert_has_call(derived(SMALL ", \"attn_output_gate\": true", 0), "bf16_dense m", "n=4096 k=1024");
}

static void an_unquantized_dense_model_needs_four_linear_layers(void **state) {
    (void)state;
    assert_string_equal(derived(SMALL ", \"num_key_value_heads\": 2", .max_tokens = 7),
                        "\nbf16_dense m=1..7 n=1536 k=1024\nlinear weights=16_bit m=1..7 n=1536 k=1024"
                        "\nbf16_dense m=1..7 n=1024 k=1024\nlinear weights=16_bit m=1..7 n=1024 k=1024"
                        "\nbf16_dense m=1..7 n=6144 k=1024\nlinear weights=16_bit m=1..7 n=6144 k=1024"
                        "\nbf16_dense m=1..7 n=1024 k=3072\nlinear weights=16_bit m=1..7 n=1024 k=3072"
                        "\nlinear weights=16_bit m=1..7 n=3072 k=1024 linears=2 activation=silu gating=halves\n");
}

static void a_shard_that_cuts_scale_groups_badly_is_named(void **state) {
    (void)state;
#define NARROW_MLP "'hidden_size': 1024, 'num_attention_heads': 8, 'intermediate_size': 384"
    const char *calls = derived(NARROW_MLP QUANTIZED(FP8_BLOCKS), .tp = 8);
    assert_contains(
        calls, "dense MLP: a shard may cut the scale groups of FP8 weights only at multiples of 32, and not of 48\n");
    assert_lacks(calls, "k=48");
    assert_lacks(calls, "n=96");
    assert_lacks(derived(NARROW_MLP QUANTIZED(FP8_BLOCKS), .tp = 4), "skipped");
    assert_lacks(derived(NARROW_MLP QUANTIZED("'quant_method': 'fbgemm_fp8'"), .tp = 8), "skipped");
    calls = derived(NARROW_MLP QUANTIZED("'quant_method': 'mxfp4'"), .tp = 8);
    assert_contains(calls, "the scale groups of MXFP4 weights for FP8 activations");
    assert_has_call(calls, "quant_dense weights=mxfp4 acts=bf16 m", "n=1024 k=48");
}

static void sizes_that_the_fused_kernel_refuses_get_a_dispatch(void **state) {
    (void)state;
    const char *calls = derived(SMALL_MOE ", 'moe_latent_size': 328" QUANTIZED(FP8_BLOCKS), .ep = 4, .max_tokens = 10);
    assert_contains(calls, "\nmoe_dispatch tokens=1..10 experts=16 topk=2 hidden=328 ranks=4\n");
    assert_contains(calls,
                    "\nmoe_layer weights=fp8 tokens=1..40 experts=4 topk=2 hidden=328 inter=256 mapped_experts=16\n");
    assert_lacks(calls, "moe_fp8");
    assert_lacks(derived(SMALL_MOE QUANTIZED(FP8_BLOCKS), .ep = 4), "moe_dispatch");
}

static void spellings_give_the_same_calls(void **state) {
    (void)state;
    static const char *const spellings[] = {
        SMALL ", \"n_routed_experts\": 16, \"moe_k\": 2, \"expert_ffn_hidden_size\": 256",
        SMALL_MOE ", \"num_local_experts\": 16, \"head_dim\": null, \"quantization_config\": null, \"top_k\": 50",
        SMALL_MOE ", \"hidden_act\": \" SiLU\"",
        SMALL_MOE ", \"mlp_only_layers\": [], \"moe_layer_freq\": [1, 1], \"time_step_limit\": [NaN, -Infinity]",
        "\"intermediate_size\": 256, \"num_experts_per_token\": \"2\", \"num_local_experts\": 16.0, "
        "\"num_attention_heads\": 8, \"hidden_size\": 1.024e3",
        "\"hidden_size\": 64, \"text_config\": {" SMALL_MOE "}",
        "\"thinker_config\": {\"text_config\": {" SMALL_MOE "}}",
        SMALL ", \"num_experts\": 16, \"moe_topk\": [2, 2], \"moe_intermediate_size\": [0, 256, 256]",
        "\"d_model\": 1024, \"n_heads\": 8, \"attn_config\": {\"kv_n_heads\": 8}, "
        "\"ffn_config\": {\"ffn_hidden_size\": 256, \"moe_num_experts\": 16, \"moe_top_k\": 2}",
        "\"llm_config\": {" SMALL_MOE "}"};
    for (int i = 0; i < COUNT_OF(spellings); i++)
        assert_string_equal(derived(spellings[i], 0), derived(SMALL_MOE, 0));
    assert_string_equal(derived("\"text_config\": {" SMALL_MOE "}" QUANTIZED(FP8_BLOCKS), 0),
                        derived(SMALL_MOE QUANTIZED(FP8_BLOCKS), 0));
    assert_string_equal(derived(SMALL QUANTIZED(FP8_BLOCKS ", \"fmt\": \"float8_e4m3fn\""), 0),
                        derived(SMALL QUANTIZED(FP8_BLOCKS), 0));
    assert_string_equal(derived(SMALL ", \"num_local_experts\": 0", 0), derived(SMALL, 0));
    assert_string_equal(derived(SMALL_MOE ", \"num_shared_experts\": 2", 0),
                        derived(SMALL_MOE ", \"shared_expert_intermediate_size\": 512", 0));
}

static void only_gated_activations_double_the_first_linear_layer(void **state) {
    (void)state;
    static const char *const plain[] = {"\"mlp_hidden_act\": \"relu2\"", "\"hidden_act\": \"gelu\"",
                                        "\"hidden_act\": \"xielu\", \"rms_norm_eps\": 1e-5"};
    for (int i = 0; i < COUNT_OF(plain); i++)
        assert_lacks(derived(scratch_format(SMALL ", %s", plain[i]), 0), "n=6144");
    assert_contains(derived(SMALL ", \"hidden_activation\": \"gelu_pytorch_tanh\", \"rms_norm_eps\": 1e-6", 0),
                    "n=6144");
    assert_string_equal(
        without_linear(derived("\"n_embd\": 512, \"n_head\": 8, \"n_inner\": null, \"multi_query\": true, "
                               "\"activation_function\": \"gelu\"",
                               .max_tokens = 7)),
        "\nbf16_dense m=1..7 n=640 k=512\nbf16_dense m=1..7 n=512 k=512\n"
        "bf16_dense m=1..7 n=2048 k=512\nbf16_dense m=1..7 n=2048 k=512 activation=gelu\n"
        "bf16_dense m=1..7 n=512 k=2048\n");
}

static void latent_and_idle_experts_change_the_widths(void **state) {
    (void)state;
    const char *calls = derived(SMALL_MOE ", \"moe_latent_size\": 384, \"zero_expert_num\": 8", 0);
    assert_has_call(calls, "bf16_dense m", "n=384 k=1024");
    assert_has_call(calls, "bf16_masked groups=16 rows", "n=512 k=384");
    assert_has_call(calls, "bf16_masked groups=16 rows", "n=384 k=256");
    assert_has_call(calls, "bf16_dense m", "n=24 k=1024 out=fp32");
    assert_contains(calls, "experts=24 topk=2");
}

static void dense_layers_among_experts_are_found(void **state) {
    (void)state;
    static const char *const signs[] = {"\"first_k_dense_replace\": 1", "\"mlp_only_layers\": [0]",
                                        "\"decoder_sparse_step\": 2",   "\"moe_layer_freq\": 2",
                                        "\"moe_layer_freq\": [0, 1]",   "\"mlp_layer_types\": [\"dense\", \"sparse\"]"};
    assert_lacks(derived(SMALL_MOE, 0), "n=6144");
    for (int i = 0; i < COUNT_OF(signs); i++)
        assert_has_call(derived(scratch_format(SMALL_MOE ", %s", signs[i]), 0), "bf16_dense m", "n=6144 k=1024");
}

static void a_router_that_names_no_score_is_known_by_its_groups(void **state) {
    (void)state;
    assert_contains(derived(SMALL_MOE ", \"n_group\": 1, \"topk_group\": 1", 0), "score=sigmoid\n");
    assert_contains(derived(SMALL_MOE ", \"n_group\": 4, \"topk_group\": 2, \"topk_method\": \"greedy\"", 0),
                    "score=softmax bias=none\n");
    assert_contains(derived(SMALL_MOE ", \"use_expert_bias\": true", 0), "score=sigmoid\n");
    const char *calls = derived(SMALL_MOE ", \"head_dim\": 512, \"q_lora_rank\": 256, \"o_lora_rank\": 256, "
                                          "\"o_groups\": 2, \"compress_rates\": {\"sparse\": 4}",
                                0);
    assert_contains(calls, "score=sqrtsoftplus\n");
    assert_has_call(calls, "bf16_dense m", "n=2048 k=1024 out=fp32");
}

static void an_fp16_model_has_fp16_activations_whatever_its_weights(void **state) {
    (void)state;
    const char *calls = derived(SMALL_MOE IN_FP16, 0);
    assert_has_call(calls, "bf16_dense m", "n=3072 k=1024 out=fp16 type=fp16");
    assert_has_call(calls, "bf16_dense m", "n=16 k=1024 out=fp32 type=fp16");
    assert_has_call(calls, "bf16_masked groups=16 rows", "n=512 k=1024 out=fp16 type=fp16");
    assert_int_equal(count_occurrences(calls, "\nbf16_"), 12);
    calls = derived(SMALL IN_FP16 QUANTIZED(FP8_BLOCKS ", \"ignore\": [\"layers.0.self_attn\"]"), 0);
    assert_has_call(calls, "fp8_dense m", "n=3072 k=1024 out=fp16");
    assert_has_call(calls, "bf16_dense m", "n=3072 k=1024 out=fp16 type=fp16");
    assert_has_call(calls, "quantize tokens", "k=1024 type=fp16");
    assert_has_call(calls, "swiglu_quantize tokens", "inter=3072 type=fp16");
    assert_lacks(calls, "skipped");
    assert_has_call(derived(DEEPSEEK_V3 IN_FP16, 0), "bhr_hdr_bhd b", "h=128 r=512 d=128 type=fp16 out=fp16");
    calls = derived(DEEPSEEK_V4_FLASH IN_FP16, 0);
    assert_has_call(calls, "moe_fp4 tokens", "experts=256 topk=6 hidden=4096 inter=2048 limit=10 out=fp16");
    assert_has_call(calls, "hc_prenorm m", "n=24 k=16384 type=fp16");
    assert_has_call(calls, "kv_store_mla tokens", "page=64 type=fp16");
    assert_lacks(calls, "skipped");
}

static void redundant_experts_add_slots_but_no_choices(void **state) {
    (void)state;
    for (int ranks = 72; ranks <= 144; ranks *= 2) {
        const char *calls = derived(DEEPSEEK_V3, .ep = ranks, .max_tokens = 64, .redundant_experts = 32);
        assert_contains(calls,
                        scratch_format("\nfp8_masked groups=%d rows=1..%d n=4096 k=7168\n", 288 / ranks, 2 * ranks));
        assert_contains(calls, "\nmoe_gate tokens=1..64 experts=256 topk=8 ");
        assert_contains(calls, "\nbf16_dense m=1..64 n=256 k=7168\n");
    }
    assert_has_call(derived(DEEPSEEK_V3, .ep = 16, .redundant_experts = 32), "moe_fp8 tokens",
                    "experts=288 topk=8 hidden=7168 inter=2048 ranks=16");
}

static void what_no_operator_serves_is_named_and_skipped(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {SMALL ", \"vision_config\": {}", "vision_config: "},
        {SMALL ", \"hidden_act\": \"tanh\"", "activation: it is not a SiLU"},
        {SMALL ", \"index_n_heads\": 4, \"index_topk_blocks\": 16", "indexer: only one with"},
        {SMALL ", \"index_n_heads\": 256, \"index_head_dim\": 128, \"index_topk\": 64", "indexer's logits: "},
        {SMALL ", \"linear_num_value_heads\": 32", "linear attention: "},
        {SMALL_MOE ", \"expert_dtype\": \"nf4\"", "routed experts: weights are of type 'nf4'"},
        {SMALL_MOE ", \"scoring_func\": \"softmax ids=int64\"", "gate: no operator scores by 'softmax ids=int64'"},
        {SMALL ", \"num_experts\": 2048, \"moe_k\": 2", "gate: moe_gate: experts = '2048'"}};
    for (int i = 0; i < COUNT_OF(cases); i++)
        assert_contains(derived(cases[i][0], 0), cases[i][1]);
}

static void bad_configs_give_the_line_and_the_cause(void **state) {
    (void)state;
    static const struct {
        const char *members, *error;
        model_options options;
    } cases[] = {
        {"\"version\": 1", "config.json:1: \"hidden_size\" is missing"},
        {"\n\"text_config\": {\"hidden_size\": 8}", "config.json:2: \"num_attention_heads\" is missing"},
        {"\"text_config\": []", "\"text_config\" must be an object"},
        {"\"hidden_size\": 0", "hidden_size = '0': must be a whole number from 1 to 1048576"},
        {"\"hidden_size\": 1e12", "hidden_size = '1000000000000'"},
        {"\"hidden_size\": 7168.5", "hidden_size = '7168.5'"},
        {"\"hidden_size\": NaN", "must be finite"},
        {"\"hidden_size\": 100, \"num_attention_heads\": 8", "\"head_dim\" is missing"},
        {SMALL ",\n\"hidden_size\": 1024", "config.json:2: \"hidden_size\" is given twice"},
        {SMALL ", \"num_experts\": 8", "\"num_experts_per_tok\" is missing"},
        {SMALL ", \"num_experts\": 8, \"moe_k\": 9", "moe_k = 9: must be at most the 8 experts"},
        {"'hidden_size': [2,\n4]", ":2: hidden_size gives both 2 and 4"},
        {SMALL ", 'num_hidden_layers': 513", "513 layers: must be at most 512"},
        {SMALL ", 'block_configs': [{'ffn': {'ffn_mult': 1e30}}]", "ffn_mult gives a width of"},
        {SMALL ", 'block_configs': [{'attention': {'n_heads_in_group': 3}}]",
         "n_heads_in_group = 3: must divide the 8 heads"},
        {SMALL_MOE,
         "gives 16 and --redundant-experts makes that 18, which --ep = 4 does not divide. With --redundant-experts 4 it",
         {.ep = 4, .redundant_experts = 2}},
        {SMALL ", \"num_experts\": 8, \"moe_k\": [0]", "moe_k is 0 in every layer"},
        {SMALL ", \"kv_lora_rank\": 512", "\"qk_nope_head_dim\" is missing"},
        {SMALL_MOE ",\n\"num_local_experts\": 8", "config.json:2: num_local_experts = 8: contradicts num_experts = 16"},
        {SMALL_MOE ", \"norm_topk_prob\": \"maybe\"", "norm_topk_prob = 'maybe'"},
        {SMALL_MOE ", \"routed_scaling_factor\": 1e300", "routed_scaling_factor = '1e+300'"},
        {SMALL QUANTIZED("\"quant_method\": \"fp8\", \"weight_block_size\": [128,\n-1]"),
         ":2: weight_block_size = '-1'"},
        {SMALL QUANTIZED(FP8_BLOCKS ", \"ignore\": [1]"), "\"ignore\" must hold strings"},
        {DEEPSEEK_V3, ":2: attention: num_attention_heads gives 128, which --tp = 3 does not divide", {.tp = 3}},
        {DEEPSEEK_V3, ":5: routed experts: n_routed_experts gives 256, which --ep = 6 does not divide", {.ep = 6}},
        {DEEPSEEK_V4_FLASH, "o_groups gives 8, which --tp = 16", {.tp = 16}},
        {SMALL ", \"num_key_value_heads\": 6", "num_key_value_heads gives 6, which --tp = 4", {.tp = 4}},
        {SMALL ", \"intermediate_size_mlp\": 1004", "dense MLP: intermediate_size_mlp gives 1004", {.tp = 8}},
        {SMALL_MOE, "--tp 8 and --ep 3: one must divide the other", {.tp = 8, .ep = 3}}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        manifest list = {0};
        text skipped = {0};
        assert_fails(derive_model(cases[i].members, cases[i].options, &list, &skipped), DG_INVALID, cases[i].error);
        manifest_free(&list);
        text_free(&skipped);
    }
}

static void a_range_ends_at_the_largest_call_that_can_be_made(void **state) {
    (void)state;
    const char *calls = derived(DEEPSEEK_V3, .max_tokens = MODEL_MAX_TOKENS);
    assert_contains(calls, "\nfp8_dense m=1..1048576 n=2112 k=7168\n");
    assert_int_equal(count_occurrences(calls, "\nfp8_masked groups=256 rows=1.."), 2);
    assert_lacks(calls, "fp8_masked groups=256 rows=1..1048576 n=7168");
    assert_lacks(calls, "skipped");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(latent_attention_and_experts_on_one_rank),
        scratch_test(routers_have_the_rules_of_their_families),
        scratch_test(norms_feed_the_hidden_state_and_latents_to_their_linears),
        scratch_test(layers_that_share_compressors_may_have_the_newer_caches),
        scratch_test(ranks_split_heads_widths_and_experts),
        scratch_test(shared_kv_attention_with_output_groups),
        scratch_test(mxfp4_experts_get_both_layouts_and_both_kinds_of_scale),
        scratch_test(grouped_attention_replicates_few_kv_heads),
        scratch_test(an_unquantized_dense_model_needs_four_linear_layers),
        scratch_test(a_shard_that_cuts_scale_groups_badly_is_named),
        scratch_test(sizes_that_the_fused_kernel_refuses_get_a_dispatch),
        scratch_test(spellings_give_the_same_calls),
        scratch_test(only_gated_activations_double_the_first_linear_layer),
        scratch_test(latent_and_idle_experts_change_the_widths),
        scratch_test(dense_layers_among_experts_are_found),
        scratch_test(a_router_that_names_no_score_is_known_by_its_groups),
        scratch_test(an_fp16_model_has_fp16_activations_whatever_its_weights),
        scratch_test(redundant_experts_add_slots_but_no_choices),
        scratch_test(what_no_operator_serves_is_named_and_skipped),
        scratch_test(bad_configs_give_the_line_and_the_cause),
        scratch_test(a_range_ends_at_the_largest_call_that_can_be_made),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
