/* Which format each of a model's modules has, and the calls for it. */
#include "base/arith.h"
#include "dgjit/weights.h"
#include "support/command.h"
#include "support/models.h"
#include "support/planning.h"
#include "support/scratch.h"
#include "support/test.h"

#define COMPRESSED(groups) "'quant_method': 'compressed-tensors', 'config_groups': {" groups "}"
#define SCHEME(weights, inputs)                                                                                        \
    COMPRESSED("'a': {'targets': ['Linear'], 'weights': {" weights "}, 'input_activations': " inputs "}")
#define FP8_BY(strategy) "'type': 'float', 'num_bits': 8, 'strategy': '" strategy "'"
#define INT4_IN(size) "'type': 'int', 'num_bits': 4, 'group_size': " #size
#define FP4_IN(size) "'type': 'float', 'num_bits': 4, 'group_size': " #size
#define INT4 SCHEME(INT4_IN(128), "null")
/* Two layers, whose linears all differ in size. The second has experts. */
#define TWO_LAYERS                                                                                                     \
    SMALL_MOE ", 'num_hidden_layers': 2, 'first_k_dense_replace': 1, 'n_shared_experts': 3, 'head_dim': 160"

static const char *quantized(const char *model, const char *quantization) {
    return derived(scratch_format("%s" QUANTIZED("%s"), model, quantization), 0);
}

static void each_tool_names_its_formats(void **state) {
    (void)state;
    /* The quantization, and the one call of the first linear layer around its sizes. */
    static const char *const cases[][3] = {
        {"'quant_algo': 'MXFP8'", "quant_dense weights=mxfp8 acts=e4m3", ""},
        {"'quant_method': 'fp8', 'weight_block_size': [64, 64]", "quant_dense weights=e4m3_block64 acts=e4m3", ""},
        {"'quant_method': 'fbgemm_fp8'", "fp8_dense", " b_scale=channel a_scale=token"},
        {"'quant_method': 'fp8', 'activation_scheme': 'static'", "fp8_dense", " b_scale=tensor a_scale=tensor"},
        {SCHEME(FP8_BY("channel"), "{" FP8_BY("token") "}"), "fp8_dense", " b_scale=channel a_scale=token"},
        {SCHEME(FP8_BY("tensor"), "{" FP8_BY("tensor") "}"), "fp8_dense", " b_scale=tensor a_scale=tensor"},
        {SCHEME(FP8_BY("block") ", 'block_structure': [128, 128]", "{" FP8_BY("group") "}"), "fp8_dense", ""},
        {SCHEME(FP8_BY("channel"), "null"), "quant_dense weights=e4m3_channel acts=bf16", ""},
        {SCHEME(INT4_IN(32), "null"), "quant_dense weights=int4_g32 acts=bf16", ""},
        {SCHEME(INT4_IN(-1) ", 'symmetric': false", "null"), "quant_dense weights=int4 acts=bf16", " zero_point=1"},
        {SCHEME(INT4_IN(96), "null"), "quant_dense weights=int4_g32 acts=bf16", ""},
        {SCHEME(INT4_IN(256), "{" FP8_BY("token") "}"), "quant_dense weights=int4 acts=e4m3", ""},
        {SCHEME(INT4_IN(64) ", 'actorder': 'group'", "null"), "quant_dense weights=int4_g64 acts=bf16", " reordered=1"},
        {SCHEME(INT4_IN(64) ", 'actorder': 'weight'", "null"), "quant_dense weights=int4_g64 acts=bf16", ""},
        {SCHEME(FP8_BY("group") ", 'group_size': 32", "null"), "quant_dense weights=mxfp8 acts=bf16", ""},
        {SCHEME(FP8_BY("block") ", 'block_structure': [32, 32]", "null"), "quant_dense weights=e4m3_block32 acts=bf16",
         ""},
        {SCHEME(FP4_IN(16), "{" FP4_IN(16) ", 'dynamic': 'local'}"), "quant_dense weights=nvfp4 acts=bf16", ""},
        {"'quant_algo': 'FP8_PER_CHANNEL_PER_TOKEN'", "fp8_dense", " b_scale=channel a_scale=token"},
        {"'quant_method': 'modelopt', 'quant_algo': 'FP8'", "fp8_dense", " b_scale=tensor a_scale=tensor"},
        {"'quant_method': 'modelopt', 'quant_algo': 'fp8_pb_wo'", "fp8_dense", ""},
        {"'quant_method': 'modelopt', 'quant_algo': 'W8A16_FP8'", "quant_dense weights=e4m3_tensor acts=bf16", ""},
        {"'quant_method': 'modelopt', 'quant_algo': 'NVFP4'", "quant_dense weights=nvfp4 acts=bf16", ""},
        {"'qformat_weight': 'fp8_e4m3', 'qscheme_weight': 'BLOCK', 'block_size_in': 128, 'block_size_out': 128",
         "fp8_dense", ""},
        {"'quant_method': 'compressed-tensors', 'kv_cache_scheme': {'num_bits': 8}", "bf16_dense", ""}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *calls = quantized(SMALL, cases[i][0]);
        assert_contains(calls, scratch_format("\n%s m=1..16384 n=3072 k=1024%s\n", cases[i][1], cases[i][2]));
        assert_int_equal(count_occurrences(without_linear(calls), " n=3072 "), 1);
        assert_lacks(calls, "skipped");
    }
    const char *calls = quantized(SMALL_MOE, "'quant_method': 'fp8'");
    assert_contains(calls, "n=512 k=1024 layout=offsets a_scale=tensor b_scale=tensor\n");
    assert_contains(calls, "n=512 k=1024 layout=offsets a_scale=token b_scale=tensor\n");

    calls = quantized(SMALL_MOE, "'quant_method': 'w4afp8'");
    assert_has_call(calls, "fp8_dense m", "n=3072 k=1024");
    assert_contains(calls, "\nquant_masked weights=int4 acts=e4m3 ");
}

static void quantizers_make_the_scales_that_the_gemms_take(void **state) {
    (void)state;
    static const char *const cases[][2] = {{"'quant_method': 'fbgemm_fp8'", " block=token"},
                                           {"'quant_method': 'fp8', 'activation_scheme': 'static'", " block=static"},
                                           {"'quant_method': 'fp8', 'weight_block_size': [64, 64]", " block=1x64"},
                                           {SCHEME(INT4_IN(128), "{" FP8_BY("token") "}"), " block=token"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *calls = quantized(SMALL, cases[i][0]);
        assert_contains(calls, scratch_format("\nquantize tokens=1..16384 k=1024%s\n", cases[i][1]));
        assert_contains(calls, scratch_format("\nswiglu_quantize tokens=1..16384 inter=3072%s\n", cases[i][1]));
        assert_int_equal(count_occurrences(calls, "quantize "), count_occurrences(calls, cases[i][1]));
    }
}

/* The second rank's share of K. */
static dg_weights_format packed_by_rank(dg_tensor codes, dg_tensor scales, bool reordered, int64_t share) {
    dg_pack_weights_args args = {.size = sizeof args, .parts = {{codes, scales}}, .first_k = share, .k = share};
    if (reordered)
        args.group_index = (dg_tensor){NULL, DG_INT32, 1, {2 * codes.shape[1]}, {1}};
    dg_weights_format format;
    uint64_t bytes;
    assert_ok(dg_packed_format(&args, &format, &bytes));
    return format;
}

/* Returns the calls of a rank of 8, whose MLP has a width of `share`. */
static const char *sharded(int share, const char *quantization) {
    static const char sizes[] = "'hidden_size': 1024, 'num_attention_heads': 8, 'intermediate_size'";
    return derived(scratch_format("%s: %d" QUANTIZED("%s"), sizes, 8 * share, quantization), 8, 1, 7);
}

static void shards_are_warmed_in_the_formats_that_packing_gives_them(void **state) {
    (void)state;
    const dg_tensor e4m3 = {NULL, DG_E4M3, 2, {1024, 1536}, {1536, 1}}, blocks = {NULL, DG_FP32, 2, {8, 12}, {12, 1}};
    assert_int_equal(packed_by_rank(e4m3, blocks, false, 192).block.k, 64);
    const char *calls = sharded(192, FP8_BLOCKS);
    assert_contains(calls, "quant_dense weights=e4m3_block64 acts=e4m3 m=1..7 n=384 k=1024\n");
    assert_contains(calls, "quant_dense weights=e4m3_block64 acts=e4m3 m=1..7 n=1024 k=192\n");
    assert_contains(calls, "swiglu_quantize tokens=1..7 inter=192 block=1x64\n");
    assert_contains(calls, "pack_weights n=128 k=128 codes=e4m3 scales=fp32\n");
    assert_lacks(sharded(256, FP8_BLOCKS), "64");

    const dg_tensor int4 = {NULL, DG_UINT4X2, 2, {1024, 1440}, {1440, 1}},
                    groups = {NULL, DG_BF16, 2, {1024, 23}, {23, 1}};
    assert_int_equal(packed_by_rank(int4, groups, true, 360).block.k, 32);
    calls = sharded(360, "'quant_method': 'gptq', 'desc_act': true");
    assert_contains(calls, "quant_dense weights=int4_g32 acts=bf16 m=1..7 n=1024 k=360 reordered=1\n");
    assert_contains(calls, "pack_weights n=128 k=128 codes=int4 scales=bf16 group_index=1\n");

    assert_int_equal(packed_by_rank(int4, groups, false, 360).flags, 0);
    assert_lacks(sharded(360, INT4), "reordered");
    assert_lacks(sharded(360, INT4), "group_index");
    assert_int_equal(packed_by_rank(int4, groups, false, 180).flags, DG_WEIGHTS_REORDERED);
    assert_contains(sharded(360, SCHEME(INT4_IN(128), "{" FP8_BY("token") "}")), "n=1024 k=360 reordered=1\n");
}

static void awq_and_gptq_keep_16_bit_activations(void **state) {
    (void)state;
    const char *calls = quantized(SMALL_MOE ", 'dtype': 'float16', 'vocab_size': 640",
                                  "'quant_method': 'awq', 'bits': 4, 'group_size': 64");
    assert_has_call(calls, "quant_dense weights=int4_g64_fp16 acts=fp16 m", "n=3072 k=1024 out=fp16 zero_point=1");
    assert_has_call(calls, "quant_contiguous weights=int4_g64_fp16 acts=fp16 groups=16 rows",
                    "n=1024 k=256 out=fp16 zero_point=1");
    assert_has_call(calls, "bf16_dense m", "n=640 k=1024 out=fp16 type=fp16");
    assert_has_call(calls, "moe_combine tokens", "experts=16 topk=2 hidden=1024 type=fp16");
    assert_lacks(calls, "quantize");
    assert_lacks(calls, "transform_scales");

    /* In a BF16 model, the scales may still be FP16. */
    calls = quantized(SMALL ", 'vocab_size': 640",
                      "'quant_method': 'gptq', 'bits': 4, 'sym': true, 'desc_act': true, 'lm_head': true");
    assert_has_call(calls, "quant_dense weights=int4 acts=bf16 m", "n=640 k=1024 reordered=1");
    assert_has_call(calls, "quant_dense weights=int4_fp16 acts=bf16 m", "n=6144 k=1024 reordered=1");
    assert_lacks(calls, "skipped");
    assert_lacks(quantized(SMALL, "'quant_method': 'gptq', 'desc_act': true, 'static_groups': true"), "reordered");
}

static void mxfp4_takes_16_bit_tokens_unless_it_asks_for_fp8(void **state) {
    (void)state;
    const char *calls = quantized(SMALL_MOE, SCHEME(FP4_IN(32), "null"));
    assert_has_call(calls, "quant_masked weights=mxfp4 acts=bf16 groups=16 rows", "n=512 k=1024");
    assert_contains(calls, "\nmoe_fp4 ");
    assert_lacks(quantized(SMALL_MOE, SCHEME(FP4_IN(32), "{" FP8_BY("group") "}")), "quant_masked");
}

/* A letter for each linear of TWO_LAYERS: B in BF16, Q quantized, 2 both. They are attention's input and output, then
 * the two of the dense MLP, of the shared experts and of the routed ones. */
static const char *formats_of(const char *calls) {
    static const char *const sizes[] = {"n=3840 k=1024", "n=1024 k=1280", "n=6144 k=1024", "n=1024 k=3072",
                                        "n=1536 k=1024", "n=1024 k=768",  "n=512 k=1024",  "n=1024 k=256"};
    char letters[COUNT_OF(sizes) + 1] = "";
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        const bool routed = i >= 6;
        const int plain = count_occurrences(
            calls, scratch_format("\nbf16_%s=1..16384 %s", routed ? "masked groups=16 rows" : "dense m", sizes[i]));
        const int all = count_occurrences(without_linear(calls), sizes[i]);
        letters[i] = (char)(all == 0 ? '-' : !plain ? 'Q' : all == (routed ? 4 : 1) ? 'B' : '2');
    }
    return scratch_format("%s", letters);
}

static void exclusions_are_names_globs_or_regular_expressions(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"'lm_head', 'gate', 'mlp.gate', 're:.*mlp.gate$', 'self_attn.q_norm'", "QQQQQQQQ"},
        {"'vision_model.model.layers.0.self_attn.o_proj', 'model.visual*', 're:.*vision_tower.*'", "QQQQQQQQ"},
        {"'re:.*self_attn.*', 're:.*shared_experts.*', 're:.*mlp\\\\.(gate|up|gate_up|down)_proj.*'", "BBBBBBQQ"},
        {"'model.layers.*.self_attn'", "BBQQQQQQ"},
        {"'*.attn.*', '*.ffn.shared_experts.*'", "BBQQBBQQ"},
        {"'o_proj'", "QBQQQQQQ"},
        {"'model.layers.0.self_attn*'", "22QQQQQQ"},
        {"'model.layers.0.'", "22BBQQQQ"},
        {"'language_model.model.layers.0.self_attn.o_proj', 'model.language_model.layers.1.self_attn.o_proj.weight'",
         "QBQQQQQQ"},
        {"'model.layers.0.mlp.down_proj', 'model.layers.1.mlp.experts.7.down_proj'", "QQQBQQQB"},
        {"'model.layers.1.block_sparse_moe.experts'", "QQQQQQBB"},
        {"'layers.1.shared_experts.w2', 'layers.0.feed_forward.w1', 'layers.0.feed_forward.w3'", "QQBQQBQQ"},
        {"'re:.*experts\\\\.\\\\d+\\\\.w[13]$'", "QQQQQQBQ"},
        {"'re:^model\\\\.layers\\\\.(?:0|2[0-9]{1,2})\\\\..*?_proj$'", "22BBQQQQ"},
        {"'re:model\\\\.layers\\\\.0\\\\.self_attn|.*shared_expert'", "22QQBBQQ"},
        {"'q_proj'", "2QQQQQQQ"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *calls = quantized(TWO_LAYERS, scratch_format(INT4 ", 'ignore': [%s]", cases[i][0]));
        assert_string_equal(scratch_format("%s: %s", cases[i][0], formats_of(calls)),
                            scratch_format("%s: %s", cases[i][0], cases[i][1]));
        assert_lacks(calls, "unknown");
    }
    /* Experts beside a dense MLP do not have its name. */
    assert_string_equal(formats_of(quantized(TWO_LAYERS ", 'enable_moe_block': true, 'shared_intermediate_size': 8",
                                             INT4 ", 'ignore': ['*.mlp*']")),
                        "QQBB--QQ");
    const char *ahead = TWO_LAYERS ", 'num_nextn_predict_layers': 1";
    assert_string_equal(formats_of(quantized(ahead, INT4 ", 'ignore': ['mtp.*']")), "22QQ2222");
    assert_string_equal(formats_of(quantized(ahead, INT4 ", 'ignore': ['model.layers.2.self_attn']")), "22QQQQQQ");
}

static void patterns_that_are_not_understood_are_named(void **state) {
    (void)state;
    static const char *const unreadable[] = {"(?!.*experts)", "(a*)*", "a{999}", "(a)\\\\1", "a++", "(", ")(", "[a",
                                             "a\\\\"};
    for (int i = 0; i < COUNT_OF(unreadable); i++) {
        const char *calls = quantized(TWO_LAYERS, scratch_format(INT4 ", 'ignore': ['re:%s']", unreadable[i]));
        assert_string_equal(formats_of(calls), "22222222");
        assert_contains(calls, "unknown patterns: layers are warmed both as if they matched and as if not: '");
    }
    assert_contains(quantized(SMALL, INT4 ", 'ignore': ['blocks.0.mix']"),
                    "unknown modules: the quantization names 'blocks.0.mix'");
}

static void targets_give_modules_their_formats(void **state) {
    (void)state;
#define GROUP(name, target, size) "'" name "': {'targets': ['" target "'], 'weights': {" INT4_IN(size) "}}"
    assert_string_equal(formats_of(quantized(TWO_LAYERS, COMPRESSED(GROUP("a", "re:.*mlp.experts.*", 32)))),
                        "BBBBBBQQ");
    const char *calls = quantized(TWO_LAYERS, COMPRESSED(GROUP("a", "Linear", 64) ", " GROUP("b", "re:.*o_proj", 32)));
    assert_has_call(calls, "quant_dense weights=int4_g32 acts=bf16 m", "n=1024 k=1280");
    assert_int_equal(count_occurrences(without_linear(calls), "int4_g32"), 1);
    assert_string_equal(formats_of(calls), "QQQQQQQQ");

    calls = quantized(TWO_LAYERS,
                      "'quant_method': 'gptq', 'dynamic': {'+:.*o_proj': {'group_size': 32}, '-:.*attn.*': {}}");
    assert_has_call(calls, "quant_dense weights=int4_g32 acts=bf16 m", "n=1024 k=1280");
    assert_string_equal(formats_of(calls), "BQQQQQQQ");
    assert_string_equal(
        formats_of(quantized(
            TWO_LAYERS,
            "'quant_method': 'gptq', 'modules_in_block_to_quantize': [['self_attn.o_proj'], ['mlp.down_proj']]")),
        "BQBQBBBB");
    assert_string_equal(
        formats_of(quantized(
            TWO_LAYERS,
            "'quant_algo': 'MIXED_PRECISION', 'quantized_layers': {'model.layers.1.mlp.experts': {'quant_algo': 'NVFP4'}, "
            "'model.layers.0.mlp.down_proj': {'quant_algo': 'FP8'}}")),
        "BBBQBBQQ");
}

static void experts_may_be_narrower_than_an_fp8_checkpoint(void **state) {
    (void)state;
    assert_contains(quantized(TWO_LAYERS, FP8_BLOCKS ", 'expert_dtype': 'fp4'"), "\nfp4_masked ");
    const char *calls = quantized(TWO_LAYERS ", 'expert_dtype': 'fp4'",
                                  FP8_BLOCKS ", 'quant_algo': 'MIXED_PRECISION', 'moe_quant_algo': 'NVFP4', "
                                             "'ignore': ['*.attn.*', '*.ffn.shared_experts.*']");
    assert_string_equal(formats_of(calls), "QQQQQQQQ");
    assert_has_call(calls, "fp8_dense m", "n=1536 k=1024");
    assert_has_call(calls, "quant_masked weights=nvfp4 acts=bf16 groups=16 rows", "n=512 k=1024");
    assert_lacks(calls, "fp4_masked");
}

static const char *derived_beside(const char *members, const char *name, const char *beside, dg_status expected) {
    const char *path = scratch_file("config.json", json_of(members)), *other = scratch_file(name, json_of(beside));
    manifest list = {0};
    text lines = {0};
    const device_info device = h100();
    const dg_status status = model_add_path(&list, path, &(model_options){1, 1, 7}, &device, &lines);
    assert_int_equal(status, expected);
    for (int i = 0; i < list.count; i++)
        call_format(&list.calls[i], &lines);
    const char *result = scratch_format("%s", status == DG_OK ? text_string(&lines) : dg_last_error());
    text_free(&lines);
    manifest_free(&list);
    remove_tree(other);
    return result;
}

static void a_file_beside_the_config_may_describe_its_weights(void **state) {
    (void)state;
#define MODELOPT(members) "hf_quant_config.json", "'producer': {}, 'quantization': {" members "}"
    const char *calls =
        derived_beside(SMALL, MODELOPT("'quant_algo': 'FP8', 'exclude_modules': ['*self_attn*']"), DG_OK);
    assert_contains(calls, "fp8_dense m=1..7 n=6144 k=1024 b_scale=tensor");
    assert_contains(calls, "bf16_dense m=1..7 n=3072 k=1024");
    assert_lacks(calls, ": ");
    assert_string_equal(derived_beside(SMALL, MODELOPT("'quant_algo': null, 'kv_cache_quant_algo': 'FP8'"), DG_OK),
                        derived_beside(SMALL, "other.json", "", DG_OK));
    assert_lacks(derived_beside(SMALL QUANTIZED(FP8_BLOCKS), MODELOPT("'quant_algo': 'FP8'"), DG_OK), "tensor");
    assert_contains(derived_beside(SMALL QUANTIZED("'quant_algo': 'MIXED_PRECISION'"),
                                   MODELOPT("'quantized_layers': {'model.layers.0.mlp': {'quant_algo': 'NVFP4'}}"),
                                   DG_OK),
                    "nvfp4");
    assert_contains(derived_beside(SMALL, MODELOPT("\n'exclude_modules': 1"), DG_INVALID), "hf_quant_config.json:2: ");
    assert_contains(derived_beside(SMALL, "quant_config.json", "'w_bit': 4, 'q_group_size': 64", DG_OK), "int4_g64 ");
    assert_contains(derived_beside(SMALL, "quantize_config.json", "'bits': 4, 'desc_act': false", DG_OK), "int4 ");
}

static void formats_that_no_operator_takes_are_named(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"'quant_method': 'bitsandbytes'", "dense MLP: weights are quantized by 'bitsandbytes'"},
        {"'quant_method': 'a\\nb'", "attention: weights are quantized by 'a?b'"},
        {"'quant_method': 'gptq', 'bits': 8", "weights are INT8"},
        {"'quant_method': 'gptq', 'group_size': 16", "INT4 in groups of 16"},
        {SCHEME(INT4_IN(64), "{" FP8_BY("token") "}"), "INT4 in groups of 64 for FP8 activations"},
        {SCHEME(INT4_IN(128) ", 'symmetric': false", "{" FP8_BY("token") "}"), "with zero points for FP8 activations"},
        {SCHEME(INT4_IN(128), "{'type': 'int', 'num_bits': 8}"), "INT4 for INT8 activations"},
        {SCHEME(FP8_BY("attn_head"), "null"), "FP8 with the strategy 'attn_head'"},
        {SCHEME(FP4_IN(64), "null"), "FP4 in groups of 64"},
        {"'quant_method': 'fp8', 'weight_block_size': [128]", "do not have two sizes"},
        {"'quant_method': 'fp8', 'weight_block_size': [1, 65535]", "blocks of 1x65535"},
        {"'quant_method': 'fp8', 'weight_block_size': [16, 16]", "FP8 in blocks of 16x16"},
        {FP8_BLOCKS ", 'fmt': 'e5m2'", "FP8 as e5m2"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *calls = quantized(TWO_LAYERS, cases[i][0]);
        assert_contains(calls, cases[i][1]);
        assert_string_equal(formats_of(calls), "--------");
    }
    assert_contains(quantized(SMALL_MOE, "'quant_method': 'fp8', 'weight_block_size': [1, 128]"),
                    "routed experts: weights are FP8 in blocks of 1x128");
}

static void a_list_of_every_expert_is_within_the_limits_but_endless_patterns_are_not(void **state) {
    (void)state;
    text names = {0}, skipped = {0};
    manifest list = {0};
    for (int expert = 0; expert < 9000; expert++)
        text_printf(&names, ", 'model.layers.1.mlp.experts.%d.down_proj'", expert);
    assert_string_equal(formats_of(quantized(TWO_LAYERS, scratch_format(INT4 ", 'ignore': ['head'%s]", names.data))),
                        "QQQQQQQB");
    text_free(&names);
    for (int i = 0; i < 9000; i++)
        text_printf(&names, ", 'module_%d'", i);
    assert_fails(derive_model(scratch_format(SMALL QUANTIZED(INT4 ", 'ignore': ['head'%s]"), names.data),
                              (model_options){0}, &list, &skipped),
                 DG_INVALID, "at most 8192 patterns");
    text_free(&names);
    for (int i = 0; i < 100; i++)
        text_printf(&names, ", 're:.*module_%d'", i);
    assert_fails(
        derive_model(
            scratch_format(SMALL ", 'num_hidden_layers': 512" QUANTIZED(INT4 ", 'ignore': ['head'%s]"), names.data),
            (model_options){0}, &list, &skipped),
        DG_INVALID, "over 1048576 comparisons");
    text_free(&names);
    text_free(&skipped);
    manifest_free(&list);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        scratch_test(each_tool_names_its_formats),
        scratch_test(quantizers_make_the_scales_that_the_gemms_take),
        scratch_test(shards_are_warmed_in_the_formats_that_packing_gives_them),
        scratch_test(awq_and_gptq_keep_16_bit_activations),
        scratch_test(mxfp4_takes_16_bit_tokens_unless_it_asks_for_fp8),
        scratch_test(exclusions_are_names_globs_or_regular_expressions),
        scratch_test(patterns_that_are_not_understood_are_named),
        scratch_test(targets_give_modules_their_formats),
        scratch_test(experts_may_be_narrower_than_an_fp8_checkpoint),
        scratch_test(a_file_beside_the_config_may_describe_its_weights),
        scratch_test(formats_that_no_operator_takes_are_named),
        scratch_test(a_list_of_every_expert_is_within_the_limits_but_endless_patterns_are_not),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
