/* Good arguments of the grouped GEMM function become the right calls, and bad ones are refused by name. */
#include "support/gemm_arguments.h"

static void contiguous_groups(void **state) {
    (void)state;
    const dg_function function = DG_FN_GROUPED_GEMM;
    const dg_grouped_gemm_args good = {.size = sizeof good,
                                       .a = TENSOR(DG_E4M3, 640, K),
                                       .a_scale = TENSOR(DG_FP32, 640, K_BLOCKS),
                                       .b = TENSOR(DG_E4M3, G, N, K),
                                       .b_scale = TENSOR(DG_FP32, G, N_BLOCKS, K_BLOCKS),
                                       .d = TENSOR(DG_BF16, 640, N),
                                       .layout = TENSOR(DG_INT32, 640)};
    dg_grouped_gemm_args args;
    BECOMES("fp8_contiguous groups=5 rows=128 n=264 k=400 m=640", args.alignment = 128);
    BECOMES("fp8_contiguous groups=5 rows=7 n=264 k=400 m=640 layout=prefix_sums alignment=16 keep_padding=1",
            args.expected_m = 7, args.grouping = DG_GROUP_BY_PREFIX_SUMS, args.layout.shape[0] = G, args.alignment = 16,
            args.flags = DG_GROUPED_KEEP_PADDING);
    BECOMES("fp8_contiguous groups=5 rows=640 n=264 k=400 m=640 layout=offsets", args.expected_m = INT32_MAX,
            args.grouping = DG_GROUP_BY_OFFSETS, args.layout.shape[0] = G + 1);
    BECOMES("bf16_contiguous groups=5 rows=128 n=264 k=400 m=640 b_major=mn", args.a.dtype = DG_BF16,
            args.b = transposed(TENSOR(DG_BF16, G, N, K)), args.a_scale = args.b_scale = (dg_tensor){0});
    BECOMES("fp4_contiguous groups=5 rows=128 n=264 k=384 m=640", args.a.shape[1] = 384, args.a_scale.shape[1] = 3,
            args.b = TENSOR(DG_E2M1X2_PACKED, G, N, 192), args.b_scale = TENSOR(DG_UE8M0X4, G, N, 3));

    assert_fails(OUTCOME(args.flags = 1U << 31), DG_UNSUPPORTED, "flags = 0x80000000");
    BECOMES("fp8_contiguous groups=5 rows=128 n=264 k=400 m=640", args.flags = DG_GROUPED_ZERO_ALL_PADDING);
    BECOMES("bf16_contiguous groups=1 rows=640 n=264 k=0 m=640", args.flags = DG_GROUPED_ZERO_ALL_PADDING,
            args.b.shape[0] = args.b_scale.shape[0] = 0);
    REFUSED("flags = 0x3", args.flags = DG_GROUPED_ZERO_ALL_PADDING | DG_GROUPED_KEEP_PADDING);
    REFUSED("flags = 0x2, grouping = 1", args.flags = DG_GROUPED_ZERO_ALL_PADDING,
            args.grouping = DG_GROUP_BY_PREFIX_SUMS, args.layout.shape[0] = G);
    BECOMES("fp8_contiguous groups=5 rows=128 n=264 k=400 m=640", AS_RELEASED(dg_grouped_gemm_args));
    assert_int_equal(args.size, 584);
    BECOMES("fp8_contiguous groups=5 rows=128 n=264 k=400 m=640 a_scale=token b_scale=tensor bias=bf16",
            args.a_scale = TENSOR(DG_FP32, 640, 1), args.b_scale = TENSOR(DG_FP32, G, 1, 1),
            args.epilogue.bias = TENSOR(DG_BF16, G, N));
    BECOMES("fp8_contiguous groups=5 rows=128 n=264 k=400 m=640 bias=fp16", args.epilogue.bias = TENSOR(DG_FP16, N));
    REFUSED("epilogue.bias.shape[0] = 4", args.epilogue.bias = TENSOR(DG_BF16, 4, N));
    REFUSED("grouping = 5", args.grouping = 5);
    REFUSED("grouping = -1", args.grouping = -1);
    UNSERVED("alignment = 24", args.alignment = 24);
    UNSERVED("alignment = 512", args.alignment = 512);
    REFUSED("alignment = -16", args.alignment = -16);
    REFUSED("expected_m = -1", args.expected_m = -1);
    UNSERVED("c is given", args.c = args.d);
    UNSERVED("groups = 65537", args.b.shape[0] = args.b_scale.shape[0] = 65537);
    REFUSED("b_scale.shape[0] = 4", args.b_scale.shape[0] = 4);
    UNSERVED("b_scale.shape ends with [264, 4]", args.b_scale = TENSOR(DG_FP32, G, N, K_BLOCKS));
    UNSERVED("layout.dtype = 10 (int64)", args.layout.dtype = DG_INT64);
    REFUSED("layout.shape[0] = 5: must be 640", args.layout.shape[0] = G);
    REFUSED("layout.shape[0] = 640: must be 5", args.grouping = DG_GROUP_BY_PREFIX_SUMS);
    REFUSED("layout.shape[0] = 5: must be 6", args.grouping = DG_GROUP_BY_OFFSETS, args.layout.shape[0] = G);
    UNSERVED("layout.stride[0] = 2", args.layout.stride[0] = 2);
    REFUSED("layout.data is null", args.layout.data = NULL);
}

static void masked_groups(void **state) {
    (void)state;
    const dg_function function = DG_FN_GROUPED_GEMM;
    const dg_grouped_gemm_args good = {.size = sizeof good,
                                       .a = TENSOR(DG_BF16, G, M, K),
                                       .b = TENSOR(DG_BF16, G, N, K),
                                       .d = TENSOR(DG_BF16, G, M, N),
                                       .layout = TENSOR(DG_INT32, G),
                                       .grouping = DG_GROUP_MASKED};
    dg_grouped_gemm_args args;
    BECOMES("bf16_masked groups=5 rows=40 n=264 k=400 max_m=40", args.expected_m = 0);
    BECOMES("fp8_masked groups=5 rows=3 n=264 k=400 max_m=40", args.expected_m = 3,
            args.a.dtype = args.b.dtype = DG_E4M3, args.a_scale = transposed(TENSOR(DG_FP32, G, M, K_BLOCKS)),
            args.b_scale = TENSOR(DG_FP32, G, N_BLOCKS, K_BLOCKS));
    BECOMES("fp4_masked groups=5 rows=40 n=264 k=128 max_m=40 b_layout=checkpoint", args.a = TENSOR(DG_E4M3, G, M, 128),
            args.a_scale = TENSOR(DG_FP32, G, M, 1), args.b = TENSOR(DG_E2M1X2, G, N, 64),
            args.b_scale = TENSOR(DG_UE8M0, G, N, 4));
    dg_weights experts = packed(DG_E2M1X2, DG_E4M3, 1, 16, 0);
    REFUSED("weights.data.ndim = 1", args.b = (dg_tensor){0}, args.weights = experts);
    experts.data = TENSOR(DG_UINT8, G, experts.data.shape[0]);
    BECOMES("quant_masked weights=nvfp4 acts=bf16 groups=5 rows=40 n=264 k=416 max_m=40",
            args.a = TENSOR(DG_BF16, G, M, QUANT_K), args.b = (dg_tensor){0}, args.weights = experts);
    ACCEPTED(0, args.a.shape[1] = args.d.shape[1] = 0, args.layout.data = NULL);
    REFUSED("a.ndim = 2", args.a = TENSOR(DG_BF16, M, K));
    UNSERVED("a.stride[1] = 1", args.a = transposed(args.a));
    REFUSED("d.shape[1] = 32", args.d.shape[1] = 32);
    REFUSED("d.stride[0] = 528", args.d.stride[0] = 2 * (int64_t)N);
    REFUSED("layout.shape[0] = 4", args.layout.shape[0] = 4);
}

static void groups_along_k(void **state) {
    (void)state;
    const dg_function function = DG_FN_GROUPED_GEMM;
    const dg_grouped_gemm_args bf16 = {.size = sizeof bf16,
                                       .a = TENSOR(DG_BF16, 1280, M),
                                       .b = TENSOR(DG_BF16, 1280, N),
                                       .d = TENSOR(DG_FP32, G, M, N),
                                       .layout = TENSOR(DG_INT32, G),
                                       .grouping = DG_GROUP_ALONG_K};
    dg_grouped_gemm_args args, good = bf16;
    BECOMES("bf16_k_grouped groups=5 m=40 n=264 k=1280 c=1", args.c = args.d);
    UNSERVED("d.dtype = 2 (BF16): must be FP32", args.d.dtype = DG_BF16);
    BECOMES("bf16_k_grouped groups=5 m=40 n=264 k=1201", args.a.shape[0] = args.b.shape[0] = 1201);
    ACCEPTED(1, args.a.shape[0] = args.b.shape[0] = 0);
    REFUSED("a.shape[1] = 48", args.a.shape[1] = 48);
    REFUSED("b.shape[0] = 1152", args.b.shape[0] = 1152);
    UNSERVED("b.stride[0] = 1", args.b = transposed(args.b));

    good.a = TENSOR(DG_E4M3, INT64_C(1280) * M);
    good.b = TENSOR(DG_E4M3, INT64_C(1280) * N);
    good.a_scale = TENSOR(DG_FP32, M, 10);
    good.b_scale = TENSOR(DG_FP32, N, 10);
    BECOMES("fp8_k_grouped groups=5 m=40 n=264 k=1280", args.b_scale = transposed(args.b_scale));
    REFUSED("a.ndim = 2", args.a = TENSOR(DG_E4M3, M, 1280));
    BECOMES("fp8_k_grouped groups=5 m=40 n=264 k=1201", args.a.shape[0] = INT64_C(1201) * M,
            args.b.shape[0] = INT64_C(1201) * N, args.a_scale = TENSOR(DG_FP32, M, 14),
            args.b_scale = TENSOR(DG_FP32, N, 14));
    REFUSED("a.shape[0] = 1281: must be a multiple of 40", args.a.shape[0] = 1281);
    REFUSED("b.shape[0] = 337920: must be 8448", args.a.shape[0] = 1280);
    UNSERVED("K = 2147483648", args.a.shape[0] = (INT64_C(1) << 31) * M);
    REFUSED("a_scale.shape[1] = 9: must be at least 10", args.a_scale.shape[1] = args.b_scale.shape[1] = 9);
    UNSERVED("b.stride[0] = 2", args.b.stride[0] = 2);
    UNSERVED("b_scale.shape ends with [3, 10]", args.b_scale.shape[0] = N_BLOCKS);
    UNSERVED("b_block = {1, -1}", args.b_block = (dg_scale_block){1, DG_WHOLE});
    REFUSED("b_scale.shape ends with [264, 9]", args.b_scale.shape[1] = 9);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(contiguous_groups),
        cmocka_unit_test(masked_groups),
        cmocka_unit_test(groups_along_k),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
