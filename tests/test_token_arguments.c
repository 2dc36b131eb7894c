/* Bad arguments of the per-token functions are refused by name. */
#include "support/arguments.h"

#include <math.h>

static void gate(void **state) {
    (void)state;
    const dg_function function = DG_FN_MOE_GATE;
    const dg_moe_gate_args good = {.size = sizeof good,
                                   .logits = TENSOR(DG_FP32, 5, 64),
                                   .bias = TENSOR(DG_BF16, 64),
                                   .weights = TENSOR(DG_FP32, 5, 8),
                                   .ids = TENSOR(DG_INT64, 5, 8)};
    dg_moe_gate_args args;
    ACCEPTED(1, args.logits.data = somewhere + 4, args.logits.stride[0] = 65);
    ACCEPTED(1, args.bias = (dg_tensor){0}, args.routed_scaling_factor = NAN);
    ACCEPTED(0, args.logits.shape[0] = args.weights.shape[0] = args.ids.shape[0] = 0,
             args.logits.data = args.bias.data = args.weights.data = args.ids.data = NULL);
    assert_fails(OUTCOME(args.flags = 4), DG_UNSUPPORTED, "flags = 0x4");
    REFUSED("reserved = 1", args.reserved = 1);
    ACCEPTED_AS("LOGIT_TYPE", args.logits.dtype, DG_FP16);
    ACCEPTED_AS("BIAS_TYPE", args.bias.dtype, DG_FP16);
    UNSERVED("logits.dtype = 4 (E4M3)", args.logits.dtype = DG_E4M3);
    UNSERVED("bias.dtype = 4 (E4M3)", args.bias.dtype = DG_E4M3);
    UNSERVED("logits.stride[1] = 2", args.logits.stride[1] = 2);
    REFUSED("logits.data is null", args.logits.data = NULL);
    REFUSED("ids.data", args.ids.data = somewhere + 4);
    REFUSED("bias.shape[0] = 63", args.bias.shape[0] = 63);
    REFUSED("weights.shape[0] = 4", args.weights.shape[0] = 4);
    REFUSED("weights.stride[0] = 7", args.weights.stride[0] = 7);
    REFUSED("ids.shape[1] = 7", args.ids.shape[1] = 7);
    UNSERVED("experts = 1025", args.logits.shape[1] = args.bias.shape[0] = 1025);
    UNSERVED("topk = 33", args.weights = TENSOR(DG_FP32, 5, 33), args.ids = TENSOR(DG_INT32, 5, 33));
    REFUSED("topk = 8", args.logits.shape[1] = args.bias.shape[0] = 7);
    REFUSED("topk = 8", args.groups = 16, args.topk_groups = 1);
    REFUSED("score = 3", args.score = 3);
    REFUSED("groups = 3", args.groups = 3);
    REFUSED("groups = -1", args.groups = -1);
    REFUSED("topk_groups = 5", args.groups = 4, args.topk_groups = 5);
    REFUSED("shared_experts = 8", args.shared_experts = 8, args.routed_scaling_factor = 1);
    REFUSED("routed_scaling_factor = inf", args.flags = DG_GATE_SCALE_OUTPUT, args.routed_scaling_factor = INFINITY);
    REFUSED("routed_scaling_factor = 0", args.shared_experts = 1);
    REFUSED("routed_scaling_factor = inf", args.shared_experts = 1, args.routed_scaling_factor = INFINITY);
    REFUSED("routed_scaling_factor = nan", args.shared_experts = 1, args.routed_scaling_factor = NAN);
}

static void router(void **state) {
    (void)state;
    const dg_function function = DG_FN_MOE_ROUTER;
    const dg_moe_router_args good = {.size = sizeof good,
                                     .x = TENSOR(DG_BF16, 5, 256),
                                     .router = TENSOR(DG_BF16, 64, 256),
                                     .weights = TENSOR(DG_FP32, 5, 8),
                                     .ids = TENSOR(DG_INT32, 5, 8)};
    dg_moe_router_args args;
    ACCEPTED(1, args.flags = DG_ROUTER_CONSTANT_WEIGHTS, args.x.stride[0] = 264);
    ACCEPTED(2, args.x.shape[0] = args.weights.shape[0] = args.ids.shape[0] = 1000);
    ACCEPTED(0, args.x.shape[0] = args.weights.shape[0] = args.ids.shape[0] = 0, args.x.data = NULL);
    ACCEPTED(1, args.token_ids = TENSOR(DG_INT32, 5), args.expert_table = TENSOR(DG_INT64, 99, 8));
    assert_fails(OUTCOME(args.flags = 16), DG_UNSUPPORTED, "flags = 0x10");
    UNSERVED("x.dtype", args.x.dtype = DG_FP32);
    UNSERVED("router.dtype", args.router.dtype = DG_FP16);
    UNSERVED("x.data", args.x.data = somewhere + 8);
    UNSERVED("router.stride[0] = 260", args.router.stride[0] = 260);
    UNSERVED("hidden = 252", args.x.shape[1] = args.router.shape[1] = 252);
    REFUSED("router.shape[1] = 128", args.router.shape[1] = 128);
    REFUSED("weights.shape[0] = 4: must be 5 (T, from x)", args.weights.shape[0] = 4);
    REFUSED("logit_bias.shape[0] = 63", args.logit_bias = TENSOR(DG_BF16, 63));
    REFUSED("expert_scales.shape[0] = 8", args.expert_scales = TENSOR(DG_FP32, 8));
    REFUSED("logits.shape[1] = 8", args.logits = TENSOR(DG_FP32, 5, 8));
    REFUSED("softcap = -1", args.softcap = -1);
    REFUSED("softcap = nan", args.softcap = NAN);
    REFUSED("groups = 3", args.groups = 3);
    REFUSED("given together", args.token_ids = TENSOR(DG_INT32, 5));
    REFUSED("expert_table.shape[1] = 7", args.expert_table = TENSOR(DG_INT32, 99, 7));
    REFUSED("expert_table is given", args.token_ids = TENSOR(DG_INT32, 5), args.expert_table = TENSOR(DG_INT32, 99, 8),
            args.bias = TENSOR(DG_FP32, 64));
}

static void kv_store(void **state) {
    (void)state;
    const dg_function function = DG_FN_KV_STORE;
    const dg_kv_store_args good = {.size = sizeof good,
                                   .input = TENSOR(DG_BF16, 5, 512),
                                   .indices = TENSOR(DG_INT32, 5),
                                   .cache = TENSOR(DG_UINT8, 3, 37440),
                                   .page_size = 64};
    dg_kv_store_args args;
    ACCEPTED(1, args.cache.stride[0] = 40000, args.indices.stride[0] = 3);
    ACCEPTED(1, args.format = DG_KV_INDEXER, args.page_size = 1, args.input = TENSOR(DG_FP32, 5, 128),
             args.cache = TENSOR(DG_UINT8, 3, 132), args.cache.data = somewhere + 4);
    ACCEPTED(0, args.input.shape[0] = args.indices.shape[0] = 0, args.input.data = args.cache.data = NULL);
    ACCEPTED(1, args.cache.shape[0] = 0, args.cache.data = NULL);
    ACCEPTED(1, args.page_size = 48, args.cache = TENSOR(DG_UINT8, 3, 28224));
    ACCEPTED(1, args.cache.shape[1] = 37376);
    ACCEPTED(1, args.cache = TENSOR(DG_UINT8, 3, 64, 1, 584), args.cache.stride[0] = 37440);
    ACCEPTED(1, args.format = DG_KV_V32, args.tail = TENSOR(DG_BF16, 5, 64), args.cache = TENSOR(DG_UINT8, 3, 41984));
    ACCEPTED(1, args.size = 256, args.rope = TENSOR(DG_FP32, 9));
    assert_int_equal(planned_constant("HAS_ROPE"), 0);
    ACCEPTED(1, args.rope = TENSOR(DG_FP32, 5, 64));
    assert_int_equal(planned_constant("HAS_ROPE"), 1);
    REFUSED("rope.shape[1] = 32", args.rope = TENSOR(DG_FP32, 5, 32));
    UNSERVED("rope.data", args.rope = TENSOR(DG_FP32, 5, 64), args.rope.data = somewhere + 8);
    UNSERVED("tail is given", args.tail = TENSOR(DG_BF16, 5, 64));
    UNSERVED("tail.dtype", args.format = DG_KV_V32, args.tail = TENSOR(DG_FP16, 5, 64));
    REFUSED("input.shape[1] = 512: must be 576", args.format = DG_KV_V32);
    REFUSED("cache.shape[3] = 528: must be 584", args.cache = TENSOR(DG_UINT8, 3, 64, 1, 528));
    UNSERVED("cache.stride[1] = 600", args.cache = TENSOR(DG_UINT8, 3, 64, 1, 584), args.cache.stride[1] = 600);
    REFUSED("format = 7", args.format = 7);
    REFUSED("page_size = 0", args.page_size = 0);
    UNSERVED("page_size = 2097152", args.page_size = 1 << 21);
    REFUSED("input.shape[1] = 512: must be 128", args.format = DG_KV_INDEXER);
    UNSERVED("input.stride[0] = 516", args.input.stride[0] = 516);
    UNSERVED("input.data", args.input.data = somewhere + 8);
    UNSERVED("indices.dtype", args.indices.dtype = DG_FP32);
    REFUSED("indices.shape[0] = 4", args.indices.shape[0] = 4);
    REFUSED("cache.shape[1] = 37440: must be 19008", args.page_size = 32);
    REFUSED("cache.stride[0] = 576", args.cache.stride[0] = 576);
    UNSERVED("cache.data", args.cache.data = somewhere + 8);
}

static void page_bytes(void **state) {
    (void)state;
    assert_int_equal(dg_kv_page_bytes(DG_KV_FLASHMLA, 64), 37440);
    assert_int_equal(dg_kv_page_bytes(DG_KV_FLASHMLA, 1), 1152);
    assert_int_equal(dg_kv_page_bytes(DG_KV_INDEXER, 64), 8448);
    assert_int_equal(dg_kv_page_bytes(DG_KV_INDEXER, 3), 396);
    assert_int_equal(dg_kv_page_bytes(DG_KV_V32, 3), 1968);
    assert_int_equal(dg_kv_page_bytes(DG_KV_V41, 3), 2048);
    assert_int_equal(dg_kv_page_bytes(DG_KV_V41_FP4, 3), 1024);
    assert_int_equal(dg_kv_page_bytes(DG_KV_V41_INTERLEAVED, 3), 1584);
    assert_int_equal(dg_kv_page_bytes(DG_KV_V41_FP4_INTERLEAVED, 3), 864);
    assert_int_equal(dg_kv_page_bytes(DG_KV_INDEXER, 0), 0);
    assert_int_equal(dg_kv_page_bytes(-1, 64), 0);
}

static void quantize(void **state) {
    (void)state;
    const dg_function function = DG_FN_QUANTIZE;
    const dg_quantize_args good = {.size = sizeof good,
                                   .input = TENSOR(DG_BF16, 5, 300),
                                   .output = TENSOR(DG_E4M3, 5, 300),
                                   .scales = TENSOR(DG_FP32, 5, 3)};
    dg_quantize_args args;
    ACCEPTED(1, args.scales.stride[0] = 1, args.scales.stride[1] = 8);
    ACCEPTED(1, args.block = DG_BLOCK_1X32, args.output = TENSOR(DG_E2M1X2, 5, 150), args.scales.dtype = DG_UE8M0X4);
    ACCEPTED(0, args.input.shape[0] = args.output.shape[0] = args.scales.shape[0] = 0, args.input.data = NULL);
    assert_fails(OUTCOME(args.flags = DG_SWIGLU_CLAMP), DG_UNSUPPORTED, "flags = 0x2");
    REFUSED("block = 7", args.block = 7);
    REFUSED("input.ndim = 1", args.input.ndim = 1);
    UNSERVED("input.dtype = 4", args.input.dtype = DG_E4M3);
    REFUSED("output.shape[1] = 300: must be 150", args.output.dtype = DG_E2M1X2);
    REFUSED("input.shape[1] = 299", args.input.shape[1] = 299, args.output.dtype = DG_E2M1X2);
    REFUSED("output.stride[0] = 0", args.output.stride[0] = 0);
    REFUSED("scales.shape[1] = 3: must be 10", args.block = DG_BLOCK_1X32);
    REFUSED("scales.shape[0] = 5: must be 1", args.block = DG_BLOCK_128X128);
    REFUSED("overlap", args.scales.stride[0] = 1);
    REFUSED("scales.data is null", args.scales.data = NULL);
    UNSERVED("scales.dtype = UE8M0x4", args.block = DG_BLOCK_128X128, args.scales = TENSOR(DG_UE8M0X4, 1, 1));
    UNSERVED("output.dtype = E2M1x2", args.block = DG_BLOCK_128X1, args.output = TENSOR(DG_E2M1X2, 5, 150),
             args.scales = TENSOR(DG_FP32, 1, 300));
    REFUSED("output.shape[0] = 3", args.input = TENSOR(DG_BF16, 2, 5, 300), args.output = TENSOR(DG_E4M3, 3, 5, 300),
            args.scales = TENSOR(DG_FP32, 2, 5, 3));
    UNSERVED("under 2^31 blocks", args.input = TENSOR(DG_BF16, 1 << 30, 256),
             args.output = TENSOR(DG_E4M3, 1 << 30, 256), args.scales = TENSOR(DG_FP32, 1 << 30, 2));
}

static void scales_for_whole_rows(void **state) {
    (void)state;
    const dg_function function = DG_FN_QUANTIZE;
    dg_quantize_args args, good = {.size = sizeof good,
                                   .input = TENSOR(DG_BF16, 2, 5, 87),
                                   .output = TENSOR(DG_E4M3, 2, 5, 87),
                                   .scales = TENSOR(DG_FP32, 2, 5, 1),
                                   .block = DG_BLOCK_TOKEN};
    ACCEPTED(1, args.scale_ub = 1200);
    ACCEPTED(1, args.block = DG_BLOCK_1X64, args.scales = TENSOR(DG_FP32, 2, 5, 2));
    ACCEPTED(1, args.size = offsetof(dg_quantize_args, static_scale), args.scale_ub = -1);
    REFUSED("scale_ub = -1", args.scale_ub = -1);
    REFUSED("scale_ub = nan", args.scale_ub = NAN);
    REFUSED("reserved = 1", args.reserved2 = 1);
    UNSERVED("scale_ub = 9: needs a scale for each token", args.block = DG_BLOCK_1X128, args.scale_ub = 9);
    REFUSED("scales.shape[2] = 2: must be 1", args.scales = TENSOR(DG_FP32, 2, 5, 2));
    REFUSED("a row of 0 values", args.input.shape[2] = args.output.shape[2] = 0);
    UNSERVED("output.dtype = E2M1x2", args.input.shape[2] = 86, args.output = TENSOR(DG_E2M1X2, 2, 5, 43));
    REFUSED("static_scale is given", args.static_scale = TENSOR(DG_FP32, 1, 1));
    REFUSED("static_scale", args.block = DG_BLOCK_STATIC);

    good.block = DG_BLOCK_STATIC;
    good.static_scale = TENSOR(DG_FP32, 2, 1, 1);
    ACCEPTED(1, args.static_scale.stride[0] = 0);
    ACCEPTED(1, args.static_scale = TENSOR(DG_FP32, 1, 1), args.scales = (dg_tensor){0});
    REFUSED("static_scale.shape[0] = 3: must be 2", args.static_scale.shape[0] = 3);
    REFUSED("static_scale.shape[0] = 5: must be 1", args.static_scale = TENSOR(DG_FP32, 5, 1));
    REFUSED("static_scale.data is null", args.static_scale.data = NULL);
    UNSERVED("static_scale.dtype", args.static_scale.dtype = DG_BF16);
    UNSERVED("scales.dtype = UE8M0: must be FP32", args.scales.dtype = DG_UE8M0);
    REFUSED("power_of_two", args.flags = DG_QUANTIZE_POWER_OF_TWO);
}

static void rms_norm(void **state) {
    (void)state;
    const dg_function function = DG_FN_RMS_NORM;
    const dg_tensor none = {0}, rows = TENSOR(DG_BF16, 5, 300);
    const dg_rms_norm_args good = {.size = sizeof good,
                                   .input = rows,
                                   .weight = TENSOR(DG_BF16, 300),
                                   .residual = rows,
                                   .normalized = rows,
                                   .output = TENSOR(DG_E4M3, 5, 300),
                                   .scales = TENSOR(DG_FP32, 5, 3)};
    dg_rms_norm_args args;
    ACCEPTED(1, args.residual = args.normalized = none, args.flags = DG_RMS_NORM_GEMMA);
    ACCEPTED(1, args.output = args.scales = none, args.residual.stride[0] = 301);
    REFUSED("neither normalized nor output", args.normalized = args.output = args.scales = none);
    REFUSED("scales is given: needs output", args.output = none);
    REFUSED("epsilon = -1", args.epsilon = -1);
    REFUSED("epsilon = nan", args.epsilon = NAN);
    UNSERVED("input.dtype = 1", args.input.dtype = DG_FP32);
    UNSERVED("weight.dtype = 3", args.weight.dtype = DG_FP16);
    UNSERVED("residual.dtype = 1", args.residual.dtype = DG_FP32);
    UNSERVED("output.dtype = 5", args.output.dtype = DG_E2M1X2);
    UNSERVED("block = 2", args.block = DG_BLOCK_128X1);
    REFUSED("weight.shape[0] = 299", args.weight.shape[0] = 299);
    UNSERVED("weight.stride[0] = 2", args.weight.stride[0] = 2);
    REFUSED("normalized.shape[0] = 4", args.normalized.shape[0] = 4);
    REFUSED("residual.stride[0] = 0", args.residual.stride[0] = 0);
    UNSERVED("k = 32769", args.input = args.normalized = TENSOR(DG_BF16, 5, 32769),
             args.weight = TENSOR(DG_BF16, 32769), args.residual = args.output = args.scales = none);
}

static void swiglu_quantize(void **state) {
    (void)state;
    const dg_function function = DG_FN_SWIGLU_QUANTIZE;
    const dg_swiglu_quantize_args good = {.size = sizeof good,
                                          .input = TENSOR(DG_BF16, 2, 5, 256),
                                          .output = TENSOR(DG_E4M3, 2, 5, 128),
                                          .scales = TENSOR(DG_FP32, 2, 5, 1),
                                          .row_weights = TENSOR(DG_FP32, 2, 5),
                                          .layout = TENSOR(DG_INT32, 2),
                                          .rows = DG_ROWS_MASKED};
    dg_swiglu_quantize_args args;
    ACCEPTED(1, args.flags = DG_SWIGLU_CLAMP);
    ACCEPTED(1, args.limit = -1);
    REFUSED("limit = -1", args.flags = DG_SWIGLU_CLAMP, args.limit = -1);
    REFUSED("limit = nan", args.flags = DG_SWIGLU_CLAMP, args.limit = NAN);
    UNSERVED("block = 3", args.block = DG_BLOCK_128X128);
    ACCEPTED(1, args.size = offsetof(dg_swiglu_quantize_args, static_scale), args.scale_ub = -1);
    REFUSED("rows = 3", args.rows = 3);
    REFUSED("input.shape[2] = 255", args.input.shape[2] = 255);
    REFUSED("input.ndim = 3", args.rows = DG_ROWS_PREFIX_SUMS);
    REFUSED("layout is given", args.rows = DG_ROWS_DENSE);
    REFUSED("layout.dtype", args.layout = (dg_tensor){0});
    REFUSED("layout.shape[0] = 3", args.layout.shape[0] = 3);
    REFUSED("layout.data is null", args.layout.data = NULL);
    REFUSED("row_weights.shape[1] = 4", args.row_weights.shape[1] = 4);
    REFUSED("alignment = -16", args.rows = DG_ROWS_PREFIX_SUMS, args.alignment = -16, args.row_weights = (dg_tensor){0},
            args.input = TENSOR(DG_BF16, 5, 256), args.output = TENSOR(DG_E4M3, 5, 128),
            args.scales = TENSOR(DG_FP32, 5, 1));
}

static void transform_scales(void **state) {
    (void)state;
    const dg_function function = DG_FN_TRANSFORM_SCALES;
    const dg_transform_scales_args good = {
        .size = sizeof good, .input = TENSOR(DG_FP32, 5, 9), .output = TENSOR(DG_UE8M0X4, 5, 3)};
    dg_transform_scales_args args;
    ACCEPTED(1, args.repeat = 128, args.output.shape[0] = 513);
    ACCEPTED(1, args.input = good.output, args.output = good.input);
    ACCEPTED(0, args.input.shape[0] = args.output.shape[0] = 0, args.input.data = args.output.data = NULL);
    ACCEPTED(1, args.flags = DG_TRANSFORM_SCALES_ROUND_UP | DG_TRANSFORM_SCALES_NO_REPORT);
    REFUSED("repeat = -1", args.repeat = -1);
    UNSERVED("input.dtype = 2", args.input.dtype = DG_BF16);
    REFUSED("input.shape[0] = 5: must be 3", args.repeat = 2);
    REFUSED("input.shape[1] = 9: must be 1", args.input.dtype = DG_UE8M0X4, args.output.dtype = DG_UE8M0);
    REFUSED("output.shape[1] = 3: must be 9", args.output.dtype = DG_FP32);
    REFUSED("overlap", args.output.stride[1] = 0);
}

static void pack_fp4(void **state) {
    (void)state;
    const dg_function function = DG_FN_PACK_FP4;
    const dg_pack_fp4_args good = {
        .size = sizeof good, .input = TENSOR(DG_E2M1X2, 3, 5, 48), .output = TENSOR(DG_E2M1X2_PACKED, 3, 5, 48)};
    dg_pack_fp4_args args;
    ACCEPTED(1, args.output.data = somewhere + 16, args.output.stride[0] = 256);
    ACCEPTED(0, args.input.shape[1] = args.output.shape[1] = 0, args.input.data = args.output.data = NULL);
    UNSERVED("input.dtype = 11", args.input.dtype = DG_E2M1X2_PACKED);
    UNSERVED("output.dtype = 5", args.output.dtype = DG_E2M1X2);
    REFUSED("output.shape[2] = 32: must be 48", args.output.shape[2] = 32);
    UNSERVED("K = 80: must be a multiple of 32", args.input.shape[2] = args.output.shape[2] = 40);
    UNSERVED("input.stride[1] = 56", args.input.stride[1] = 56);
    UNSERVED("input.data", args.input.data = somewhere + 8);
    REFUSED("output.stride[0] = 256: must be the input's", args.output.stride[0] = 256);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(gate),
                                       cmocka_unit_test(router),
                                       cmocka_unit_test(kv_store),
                                       cmocka_unit_test(page_bytes),
                                       cmocka_unit_test(quantize),
                                       cmocka_unit_test(swiglu_quantize),
                                       cmocka_unit_test(transform_scales),
                                       cmocka_unit_test(pack_fp4),
                                       cmocka_unit_test(scales_for_whole_rows),
                                       cmocka_unit_test(rms_norm)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
