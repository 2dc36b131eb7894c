/* Good arguments of the GEMM functions become the right calls, and bad ones are refused by name. */
#include "support/arguments.h"

#include "base/sized_struct.h"
#include "manifest/call.h"
#include "ops/weights/layout.h"
#include "support/planning.h"

#include <math.h>
#include <string.h>

enum { M = 40, N = 264, K = 400, K_BLOCKS = 4, N_BLOCKS = 3, G = 5 };

/* The arguments are the call `words`, and a cache warmed with those words has their kernels. */
#define BECOMES(words, ...) (assert_ok(OUTCOME(__VA_ARGS__)), expect_planned(function, &args, words))

static void expect_planned(dg_function function, const void *args, const char *words) {
    op_call call;
    text written = {0};
    assert_ok(op_describe(op_find_function(function), args, true, &call));
    call_format_one(&call, &written);
    assert_string_equal(text_string(&written), words);
    text_free(&written);

    const call_range range = parsed_range(words);
    const device_info device = h100();
    kernel_set warmed = {0};
    assert_ok(kernel_set_add_call(&warmed, &range.call, range.min_rows, range.max_rows, &device));
    assert_true(plan.step_count > 0);
    for (int step = 0; step < plan.step_count; step++)
        assert_int_equal(count_kernel(&warmed, &plan.steps[step].kernel), 1);
    kernel_set_free(&warmed);
}

/* The same shape, with stride 1 along the last dimension but one. */
static dg_tensor transposed(dg_tensor tensor) {
    tensor.stride[tensor.ndim - 2] = 1;
    tensor.stride[tensor.ndim - 1] = tensor.shape[tensor.ndim - 2];
    return tensor;
}

static dg_gemm_args fp8_args(int64_t m, int64_t n, int64_t k) {
    return (dg_gemm_args){.size = sizeof(dg_gemm_args),
                          .a = TENSOR(DG_E4M3, m, k),
                          .a_scale = TENSOR(DG_FP32, m, (k + 127) / 128),
                          .b = TENSOR(DG_E4M3, n, k),
                          .b_scale = TENSOR(DG_FP32, (n + 127) / 128, (k + 127) / 128),
                          .d = TENSOR(DG_BF16, m, n)};
}

static void dense_fp8(void **state) {
    (void)state;
    const dg_function function = DG_FN_GEMM;
    const dg_gemm_args good = fp8_args(M, N, K);
    dg_gemm_args args;
    BECOMES("fp8_dense m=40 n=264 k=400", args.a_scale = transposed(args.a_scale));
    BECOMES("fp8_dense m=40 n=264 k=400", args.b_scale = transposed(args.b_scale), args.a_scale.data = somewhere + 4);
    BECOMES("fp8_dense m=40 n=264 k=400", args.a.stride[0] = 4096, args.d.stride[0] = 272);
    BECOMES("fp8_dense m=40 n=264 k=400 out=fp32 c=1 b_scale=row", args.c = args.d = TENSOR(DG_FP32, M, N),
            args.b_scale = TENSOR(DG_FP32, N, K_BLOCKS));
    BECOMES("fp8_dense m=1 n=264 k=400", args = fp8_args(1, N, K), args.a.stride[0] = args.d.stride[0] = -3);
    ACCEPTED(0, args = fp8_args(0, N, K), args.a.data = args.b.data = args.d.data = NULL);
    ACCEPTED(1, args = fp8_args(M, N, 0), args.a.data = args.b.data = args.a_scale.data = NULL);

    assert_fails(OUTCOME(args.flags = 1U << 31), DG_UNSUPPORTED, "flags = 0x80000000");
    REFUSED("reserved = 1", args.reserved = 1);
    UNSERVED("a.dtype = 1 (FP32)", args.a.dtype = DG_FP32);
    REFUSED("a.dtype = 99 (unknown)", args.a.dtype = 99);
    UNSERVED("b.dtype = 2 (BF16)", args.b.dtype = DG_BF16);
    UNSERVED("d.dtype = 4 (E4M3)", args.d.dtype = DG_E4M3);
    UNSERVED("c.dtype = 1 (FP32): must be BF16", args.c = TENSOR(DG_FP32, M, N));
    REFUSED("a_scale.dtype = 0 (none)", args.a_scale = (dg_tensor){0});
    UNSERVED("b_scale.dtype = 2 (BF16)", args.b_scale.dtype = DG_BF16);

    REFUSED("a.ndim = 3", args.a.ndim = 3);
    REFUSED("d.ndim = -1", args.d.ndim = -1);
    REFUSED("a.shape[0] = -1", args.a.shape[0] = -1);
    UNSERVED("b.shape[0] = 1073741832", args.b.shape[0] = (1 << 30) + 8);
    REFUSED("b.shape[1] = 416", args.b.shape[1] = 416);
    REFUSED("d.shape[0] = 41", args.d.shape[0] = 41);
    REFUSED("d.shape[1] = 256", args.d.shape[1] = 256);
    REFUSED("c.shape[0] = 1", args.c = TENSOR(DG_BF16, 1, N));
    REFUSED("a_scale.shape ends with [39, ", args.a_scale.shape[0] = 39);
    REFUSED(", 3]: must be [", args.a_scale.shape[1] = 3);
    UNSERVED("b_scale.shape ends with [2, 4]: must be [3, 4] for blocks of 128 x 128", args.b_scale.shape[0] = 2);

    UNSERVED("a.stride[0] = 408", args.a.stride[0] = 408);
    UNSERVED("a.stride[0] = -400", args.a.stride[0] = -K);
    UNSERVED("b.stride[0] = 1", args.b = transposed(args.b));
    UNSERVED("b.stride[1] = 2", args.b.stride[1] = 2);
    UNSERVED("b.stride[0] = 4611686018427387904", args.b.stride[0] = INT64_C(1) << 62);
    UNSERVED("a_scale.stride[1] = -1", args.a_scale.stride[1] = -1);
    UNSERVED("d.stride[0] = 268", args.d.stride[0] = 268);
    REFUSED("d.stride[0] = 256", args.d.stride[0] = 256);
    UNSERVED("d.stride[0] = 1", args.d = transposed(args.d));

    REFUSED("a.data is null", args.a.data = NULL);
    REFUSED("b_scale.data is null", args.b_scale.data = NULL);
    UNSERVED("b.data", args.b.data = somewhere + 8);
    REFUSED("a_scale.data", args.a_scale.data = somewhere + 2);
    UNSERVED("d.data", args.d.data = somewhere + 2);
    UNSERVED("c.data", args.c = args.d, args.c.data = somewhere + 8);
}

static void dense_bf16_and_head_gaps(void **state) {
    (void)state;
    const dg_function function = DG_FN_GEMM;
    const dg_gemm_args good = {
        .size = sizeof good, .a = TENSOR(DG_BF16, M, K), .b = TENSOR(DG_BF16, N, K), .d = TENSOR(DG_BF16, M, N)};
    dg_gemm_args args;
    BECOMES("bf16_dense m=40 n=264 k=400 c=1", args.c = args.d);
    BECOMES("bf16_dense m=40 n=264 k=400 a_major=mn", args.a = transposed(args.a));
    BECOMES("bf16_dense m=40 n=264 k=400 b_major=mn", args.b = transposed(args.b));
    BECOMES("bf16_dense m=40 n=264 k=7 a_major=mn b_major=mn", args.a = transposed(TENSOR(DG_BF16, M, 7)),
            args.b = transposed(TENSOR(DG_BF16, N, 7)));
    BECOMES("bf16_dense m=40 n=264 k=400 head_left=64 head_mid=8 head_right=24", args.head_left = 64, args.head_mid = 8,
            args.head_right = 24, args.d = TENSOR(DG_BF16, M, N + 3 * 8));

    REFUSED("a_scale is given", args.a_scale = TENSOR(DG_FP32, M, K_BLOCKS));
    REFUSED("b_scale is given", args.b_scale.data = somewhere);
    REFUSED("b_scale.dtype = 0 (none)", args.b.dtype = DG_E4M3);
    UNSERVED("a.stride[1] = 44", args.a = transposed(args.a), args.a.stride[1] = 44);
    UNSERVED("a.stride[1] = 2", args.a.stride[1] = 2);
    REFUSED("must not be negative", args.head_mid = -8);
    REFUSED("head_mid = 8", args.head_mid = 8);
    UNSERVED("head_left = 4", args.head_left = 4, args.head_right = 8);
    REFUSED("N = 264", args.head_left = args.head_right = 64);
    REFUSED("d.shape[1] = 264: must be 288", args.head_left = 64, args.head_mid = 8, args.head_right = 24);
}

static void any_size(void **state) {
    (void)state;
    const dg_function function = DG_FN_GEMM;
    dg_gemm_args args, good = fp8_args(M, 261, K);
    BECOMES("fp8_dense m=40 n=261 k=400 c=1", args.d.data = somewhere + 2, args.c = args.d);
    ACCEPTED(1, args = fp8_args(M, 1, K));
    REFUSED("d.data", args.d.data = somewhere + 1);
    UNSERVED("a.data", args.a.data = somewhere + 1);

    good = fp8_args(M, N, 88);
    UNSERVED("b.stride[0] = 88: must be a multiple of 16 bytes, unless the weights are packed with dg_pack_weights",
             args.flags = 0);
    good.b.stride[0] = 96;
    BECOMES("fp8_dense m=40 n=264 k=88", args.a.data = somewhere + 1);
    ACCEPTED(2, args.a.stride[0] = 96);
    UNSERVED("d.data", args.d.data = somewhere + 2);

    good = (dg_gemm_args){
        .size = sizeof good, .a = TENSOR(DG_BF16, M, 1076), .b = TENSOR(DG_BF16, 1, 1076), .d = TENSOR(DG_FP32, M, 1)};
    BECOMES("bf16_dense m=40 n=1 k=1076 out=fp32", args.a.data = somewhere + 2, args.d.data = somewhere + 4);
    ACCEPTED(1, args.a = transposed(args.a));
    REFUSED("a.data", args.a.data = somewhere + 1);
}

static void mxfp4_weights(void **state) {
    (void)state;
    enum { FP4_K = 416, SCALE_GROUPS = FP4_K / 32 };
    const dg_function function = DG_FN_GEMM;
    dg_gemm_args args, good = fp8_args(M, N, FP4_K);
    good.b = TENSOR(DG_E2M1X2_PACKED, N, FP4_K / 2);
    good.b_scale = transposed(TENSOR(DG_UE8M0X4, N, K_BLOCKS));
    BECOMES("fp4_dense m=40 n=264 k=416", args.a_scale = transposed(args.a_scale));
    BECOMES("fp4_dense m=40 n=264 k=416", args.b_scale = TENSOR(DG_FP32, N, SCALE_GROUPS));
    BECOMES("fp4_dense m=40 n=264 k=416 b_layout=checkpoint", args.b.dtype = DG_E2M1X2,
            args.b_scale = TENSOR(DG_UE8M0, N, SCALE_GROUPS));
    BECOMES("fp4_dense m=40 n=264 k=416 a_scale=ue8m0", args.a_scale = TENSOR(DG_UE8M0, M, SCALE_GROUPS));
    BECOMES("fp4_dense m=40 n=264 k=416 a_scale=ue8m0", args.a_scale = transposed(TENSOR(DG_UE8M0X4, M, K_BLOCKS)));

    UNSERVED("b.dtype = 11", args.a.dtype = DG_BF16);
    UNSERVED("K = 400: must be a multiple of 32, unless the weights are packed", args.a = TENSOR(DG_E4M3, M, 400),
             args.b.shape[1] = 200);
    REFUSED("b.shape[1] = 416: must be 208", args.b = TENSOR(DG_E2M1X2, N, FP4_K));
    UNSERVED("b.stride[0] = 216", args.b.stride[0] = 216);
    UNSERVED("b.stride[0] = 1", args.b = transposed(args.b));
    UNSERVED("b_scale.dtype = 9 (int32)", args.b_scale.dtype = DG_INT32);
    UNSERVED("b_scale.shape ends with [3, 4]", args.b_scale = TENSOR(DG_FP32, N_BLOCKS, K_BLOCKS));
    UNSERVED("b_scale.shape ends with [264, 4]: must be [264, 13]", args.b_scale.dtype = DG_UE8M0);
    REFUSED("b_scale.data", args.b_scale.data = somewhere + 2);
    UNSERVED(", 13]: must be [", args.a_scale = TENSOR(DG_FP32, M, SCALE_GROUPS));
}

static void scale_blocks_are_inferred_or_stated(void **state) {
    (void)state;
    const dg_function function = DG_FN_GEMM;
    const dg_scale_block row = {1, DG_WHOLE}, whole = {DG_WHOLE, DG_WHOLE};
    dg_gemm_args args, good = fp8_args(M, N, K);
    BECOMES("fp8_dense m=40 n=264 k=400 b_scale=channel a_scale=token", args.a_scale = TENSOR(DG_FP32, M, 1),
            args.b_scale = TENSOR(DG_FP32, N, 1));
    BECOMES("fp8_dense m=40 n=264 k=400 a_scale=tensor", args.a_scale = TENSOR(DG_FP32, 1, 1));
    BECOMES("fp8_dense m=40 n=264 k=400 b_scale=tensor", args.b_scale = TENSOR(DG_FP32, 1, 1), args.b_block = whole);
    BECOMES("fp8_dense m=40 n=264 k=400", args.a_block = (dg_scale_block){1, 128},
            args.b_block = (dg_scale_block){128, 128});
    REFUSED("a_scale.shape ends with [40, 4]: must be [40, 1] for blocks of 1 x K", args.a_block = row);
    REFUSED("b_scale.shape ends with [3, 4]: must be [1, 1] for blocks of N x K", args.b_block = whole);
    UNSERVED("b_block = {16, 16}", args.b_block = (dg_scale_block){16, 16});
    REFUSED("a_block = {0, 128}", args.a_block.k = 128);
    REFUSED("b_block = {-2, 128}", args.b_block = (dg_scale_block){-2, 128});
    REFUSED("a_block = {1, -1}: must be zeros", args.a.dtype = args.b.dtype = DG_FP16,
            args.a_scale = args.b_scale = (dg_tensor){0}, args.a_block = row);

    /* Here one shape fits every block. */
    good = fp8_args(1, 128, 128);
    BECOMES("fp8_dense m=1 n=128 k=128", args.flags = 0);
    BECOMES("fp8_dense m=1 n=128 k=128 b_scale=tensor a_scale=token", args.a_block = row, args.b_block = whole);
    BECOMES("fp8_dense m=1 n=128 k=128 a_scale=tensor", args.a_block = whole);
    good = fp8_args(M, 128, 128);
    BECOMES("fp8_dense m=40 n=128 k=128", args.a_scale = TENSOR(DG_FP32, 1, 1));
}

static void fine_e4m3_scales(void **state) {
    (void)state;
#define FINE(formats) "quant_dense weights=" formats " m=40 n=264 k=400"
    const dg_function function = DG_FN_GEMM;
    const dg_tensor a64 = TENSOR(DG_FP32, M, 7), a32 = TENSOR(DG_FP32, M, 13), a_bytes = TENSOR(DG_UE8M0, M, 13);
    const dg_tensor b64 = TENSOR(DG_FP32, 5, 7), b32 = TENSOR(DG_FP32, 9, 13), b_bytes = TENSOR(DG_UE8M0, N, 13);
    dg_gemm_args args, good = fp8_args(M, N, K);
    BECOMES(FINE("e4m3_block64 acts=e4m3"), args.a_scale = a64, args.b_scale = b64);
    BECOMES(FINE("e4m3_block32 acts=e4m3"), args.a_scale = transposed(a32), args.b_scale = b32);
    BECOMES(FINE("mxfp8 acts=e4m3"), args.a_scale = a_bytes, args.b_scale = b_bytes);
    BECOMES(FINE("mxfp8 acts=e4m3"), args.a_scale = transposed(TENSOR(DG_UE8M0X4, M, K_BLOCKS)),
            args.b_scale = transposed(TENSOR(DG_UE8M0X4, N, K_BLOCKS)));
    BECOMES(FINE("mxfp8 acts=e4m3 a_scale=block"), args.b_scale = b_bytes);
    BECOMES(FINE("mxfp8 acts=e4m3 a_scale=block32"), args.a_scale = a32, args.b_scale = b_bytes);
    BECOMES(FINE("e4m3_block64 acts=e4m3 a_scale=token"), args.a_scale = TENSOR(DG_FP32, M, 1), args.b_scale = b64);
    BECOMES(FINE("e4m3_block32 acts=e4m3 a_scale=tensor"), args.a_scale = TENSOR(DG_FP32, 1, 1), args.b_scale = b32);
    BECOMES(FINE("e4m3_block acts=e4m3 a_scale=block64"), args.a_scale = a64);
    BECOMES(FINE("e4m3_channel acts=e4m3 a_scale=ue8m0"), args.a_scale = a_bytes, args.b_scale = TENSOR(DG_FP32, N, 1));
    /* No kernel merges A's scales first. */
    ACCEPTED(1, args.a_scale = a_bytes);

    UNSERVED("b_scale.shape ends with [264, 4]", args.a_scale = a32, args.b_scale = TENSOR(DG_FP32, N, K_BLOCKS));
    UNSERVED("b_scale.shape ends with [264, 13]", args.b_scale = TENSOR(DG_FP32, N, 13));
    REFUSED("[5, 7] for blocks of 64 x 64", args.b_scale = b32, args.b_block = (dg_scale_block){64, 64});
    UNSERVED("a_scale.shape ends with [1, 4]", args = fp8_args(M, N, 128), args.a_scale = TENSOR(DG_FP32, 1, 4));

    const device_info device = h100();
    op_call call = parsed_call(FINE("mxfp8 acts=bf16 a_scale=token"));
    assert_fails(op_check(&call, &device), DG_UNSUPPORTED, "a_scale is given: BF16");
    call = parsed_call(FINE("int4 acts=e4m3 a_scale=block32"));
    assert_fails(op_check(&call, &device), DG_UNSUPPORTED, "a_scale is given: E4M3");
}

static void fp16_and_the_epilogue(void **state) {
    (void)state;
    const dg_function function = DG_FN_GEMM;
    const dg_gemm_args good = {
        .size = sizeof good, .a = TENSOR(DG_FP16, M, K), .b = TENSOR(DG_FP16, N, K), .d = TENSOR(DG_FP16, M, N)};
    const dg_tensor bias = TENSOR(DG_BF16, N);
    dg_gemm_args args;
    BECOMES("bf16_dense m=40 n=264 k=400 out=fp16 type=fp16", args.flags = DG_GEMM_ALPHA, args.epilogue.alpha = 1);
    BECOMES("bf16_dense m=40 n=264 k=400 type=fp16 alpha=0", args.flags = DG_GEMM_ALPHA, args.d.dtype = DG_BF16);
    BECOMES("bf16_dense m=40 n=264 k=400 out=fp16 type=fp16 alpha=-0.5 bias=bf16 activation=gelu_tanh",
            args.flags = DG_GEMM_ALPHA, args.epilogue = (dg_epilogue){bias, -0.5F, DG_ACTIVATION_GELU_TANH});
    ACCEPTED(1, args.epilogue.bias = bias, args.epilogue.bias.stride[0] = 0, args.epilogue.bias.data = somewhere + 2);

    UNSERVED("b.dtype = 2 (BF16): must be FP16", args.b.dtype = DG_BF16);
    REFUSED("epilogue.alpha = 2: needs DG_GEMM_ALPHA", args.epilogue.alpha = 2);
    REFUSED("alpha = inf", args.flags = DG_GEMM_ALPHA, args.epilogue.alpha = INFINITY);
    REFUSED("must be finite", args.flags = DG_GEMM_ALPHA, args.epilogue.alpha = NAN);
    UNSERVED("epilogue.activation = 99", args.epilogue.activation = 99);
    UNSERVED("epilogue.bias.dtype = 4 (E4M3)", args.epilogue.bias = TENSOR(DG_E4M3, N));
    REFUSED("epilogue.bias.ndim = 2: must be 1", args.epilogue.bias = TENSOR(DG_BF16, 1, N));
    REFUSED("epilogue.bias.shape[0] = 40: must be 264", args.epilogue.bias = TENSOR(DG_BF16, M));
    REFUSED("epilogue.bias.data is null", args.epilogue.bias = bias, args.epilogue.bias.data = NULL);
    REFUSED("epilogue.bias.data", args.epilogue.bias = bias, args.epilogue.bias.data = somewhere + 1);
}

enum { QUANT_K = 416 };

static dg_weights packed(int32_t codes, int32_t scales, int32_t block_rows, int32_t block_k, int32_t flags) {
    const dg_weights_format format = {DG_WEIGHTS_VERSION,    flags, N,      QUANT_K, codes, scales,
                                      {block_rows, block_k}, 0,     QUANT_K};
    return (dg_weights){TENSOR(DG_UINT8, weights_layout_of(&format).bytes), format};
}

static void plain_weights_with_16_bit_activations(void **state) {
    (void)state;
    const dg_function function = DG_FN_GEMM;
    dg_gemm_args args, good = {.size = sizeof good,
                               .a = TENSOR(DG_BF16, M, QUANT_K),
                               .b = TENSOR(DG_E4M3, N, QUANT_K),
                               .b_scale = TENSOR(DG_FP32, N, 1),
                               .d = TENSOR(DG_BF16, M, N)};
    BECOMES("quant_dense weights=e4m3_channel acts=fp16 m=40 n=264 k=416", args.a.dtype = DG_FP16);
    BECOMES("quant_dense weights=e4m3_block acts=bf16 m=40 n=264 k=416", args.b_scale = TENSOR(DG_FP32, N_BLOCKS, 4));
    BECOMES("quant_dense weights=e4m3_block32 acts=bf16 m=40 n=264 k=416", args.b_scale = TENSOR(DG_FP32, 9, 13));
    BECOMES("quant_dense weights=mxfp8 acts=bf16 m=40 n=264 k=416", args.b_scale = TENSOR(DG_UE8M0X4, N, 4));
    UNSERVED("a.stride[0] = 1", args.a = transposed(args.a));
    UNSERVED("b_scale.shape ends with [264, 26]", args.b_scale = TENSOR(DG_FP32, N, 26));
    UNSERVED("must first be packed", args.b = TENSOR(DG_UINT4X2, N, QUANT_K / 2));
    UNSERVED("must first be packed", args.b = TENSOR(DG_E2M1X2, N, QUANT_K / 2));
}

static void packed_weights(void **state) {
    (void)state;
    const dg_function function = DG_FN_GEMM;
    dg_gemm_args args, good = {.size = sizeof good,
                               .a = TENSOR(DG_BF16, M, QUANT_K),
                               .d = TENSOR(DG_BF16, M, N),
                               .weights = packed(DG_UINT4X2, DG_BF16, 1, 128, 0)};
    BECOMES("quant_dense weights=int4 acts=fp16 m=40 n=264 k=416", args.a.dtype = DG_FP16);
    BECOMES("quant_dense weights=int4_g32_fp16 acts=bf16 m=40 n=264 k=416 zero_point=1",
            args.weights = packed(DG_UINT4X2, DG_FP16, 1, 32, DG_WEIGHTS_ZERO_POINTS));
    BECOMES("quant_dense weights=nvfp4 acts=bf16 m=40 n=264 k=416",
            args.weights = packed(DG_E2M1X2, DG_E4M3, 1, 16, 0));
    BECOMES("quant_dense weights=mxfp4 acts=bf16 m=40 n=264 k=416",
            args.weights = packed(DG_E2M1X2, DG_UE8M0, 1, 32, 0), args.weights.format.k_lead = 24,
            args.weights.format.packed_k += 24);
    BECOMES("quant_dense weights=mxfp8 acts=bf16 m=40 n=264 k=416", args.weights = packed(DG_E4M3, DG_UE8M0, 1, 32, 0));
    BECOMES("bf16_dense m=40 n=264 k=416", args.weights = packed(DG_BF16, DG_NONE, 0, 0, 0));
    UNSERVED("a is BF16: these weights were packed for FP16", args.weights = packed(DG_FP16, DG_NONE, 0, 0, 0));
    UNSERVED("weights.format.version = 2", args.weights.format.version = 2);
    REFUSED("weights.format.version = 0", args.weights.format = (dg_weights_format){0});
    REFUSED("blocks of {1, 16}", args.weights.format.block.k = 16);
    REFUSED("k_lead = 4", args.weights.format.k_lead = 4, args.weights.format.packed_k += 4);
    REFUSED("weights.data.shape[0]", args.weights.data.shape[0] -= 256);
    REFUSED("weights.data.data is null", args.weights.data.data = NULL);
    REFUSED("a.shape[1] = 400: must be 416", args.a = TENSOR(DG_BF16, M, K));
    REFUSED("b is given", args.b = TENSOR(DG_BF16, N, QUANT_K));
    REFUSED("b_block = {1, 128}", args.b_block = (dg_scale_block){1, 128});

    good.a = TENSOR(DG_E4M3, M, QUANT_K);
    good.a_scale = TENSOR(DG_FP32, M, 1);
    UNSERVED("a is E4M3: these weights were packed for 16-bit", args.flags = 0);
    BECOMES("quant_dense weights=int4 acts=e4m3 m=40 n=264 k=416",
            args.weights = packed(DG_UINT4X2, DG_BF16, 1, 128, DG_WEIGHTS_FOR_E4M3));
    BECOMES("quant_dense weights=mxfp8 acts=e4m3 m=40 n=264 k=416", args.weights = packed(DG_E4M3, DG_UE8M0, 1, 32, 0),
            args.a_scale = TENSOR(DG_UE8M0, M, 13));
    BECOMES("fp4_dense m=40 n=264 k=416 a_scale=token",
            args.weights = packed(DG_E2M1X2, DG_UE8M0, 1, 32, DG_WEIGHTS_FOR_E4M3));
    BECOMES("fp8_dense m=40 n=264 k=416 b_scale=channel a_scale=token",
            args.weights = packed(DG_E4M3, DG_FP32, 1, DG_WHOLE, 0));
}

static void names_of_weights_that_no_kernel_serves_are_refused(void **state) {
    (void)state;
    static const char *const refused[][2] = {
        {"quant_dense weights=int4_g32 acts=e4m3 m=1 n=8 k=128", "acts = E4M3"},
        {"quant_dense weights=nvfp4 acts=e4m3 m=1 n=8 k=128", "acts = E4M3"},
        {"quant_dense weights=mxfp4 acts=bf16 m=1 n=8 k=128 zero_point=1", "zero_point = 1"}};
    const device_info device = h100();
    for (int i = 0; i < COUNT_OF(refused); i++) {
        const op_call call = parsed_call(refused[i][0]);
        assert_fails(op_check(&call, &device), DG_UNSUPPORTED, refused[i][1]);
    }
}

/* What follows `reserved` is not the program's, and may hold anything. */
#define AS_RELEASED(type)                                                                                              \
    (args.size = SIZE_THROUGH(type, reserved), memset((char *)&args + args.size, 0xFF, sizeof args - args.size))

static void structs_of_the_released_size_are_served(void **state) {
    (void)state;
    const dg_function function = DG_FN_GEMM;
    const dg_gemm_args good = fp8_args(M, N, K);
    dg_gemm_args args;
    BECOMES("fp8_dense m=40 n=264 k=400", AS_RELEASED(dg_gemm_args));
    assert_int_equal(args.size, 504);
    REFUSED("size = 496", args.size = 496);
}

static void batch_reduced(void **state) {
    (void)state;
    const dg_function function = DG_FN_BATCH_REDUCE_GEMM;
    const dg_gemm_args good = {
        .size = sizeof good, .a = TENSOR(DG_BF16, G, M, K), .b = TENSOR(DG_BF16, G, N, K), .d = TENSOR(DG_FP32, M, N)};
    dg_gemm_args args;
    BECOMES("bmk_bnk_mn s=5 m=40 n=264 k=400", args.c = args.d);
    BECOMES("bmk_bnk_mn s=5 m=40 n=264 k=400 out=bf16 c=0", args.d.dtype = DG_BF16);
    BECOMES("bmk_bnk_mn s=0 m=40 n=264 k=400 c=0", args.a.shape[0] = args.b.shape[0] = 0, args.a.data = NULL);
    UNSERVED("a.dtype = 4 (E4M3): must be BF16", args.a.dtype = args.b.dtype = DG_E4M3);
    REFUSED("a.shape[0] = 4", args.a.shape[0] = 4);
    REFUSED("d.ndim = 3", args.d = TENSOR(DG_FP32, G, M, N));
    UNSERVED("b.stride[1] = 1", args.b = transposed(args.b));
    UNSERVED("a.stride[0] = 16004", args.a.stride[0] += 4);
    BECOMES("bmk_bnk_mn s=5 m=40 n=264 k=400 c=0", AS_RELEASED(dg_gemm_args));
    REFUSED("epilogue.bias.ndim = 2", args.epilogue.bias = TENSOR(DG_FP32, G, N));
    UNSERVED("only dg_gemm writes head gaps", args.head_left = 8);
}

/* [b, h, columns] seen as [h, b, columns]. */
static dg_tensor by_head(int dtype, int64_t columns) {
    return (dg_tensor){somewhere, dtype, 3, {G, M, columns}, {columns, G * columns, 1}};
}

static void batched(void **state) {
    (void)state;
    const dg_function function = DG_FN_BATCHED_GEMM;
    const dg_gemm_args good = {
        .size = sizeof good, .a = by_head(DG_BF16, K), .b = TENSOR(DG_BF16, G, N, K), .d = by_head(DG_BF16, N)};
    dg_gemm_args args;
    BECOMES("bhr_hdr_bhd b=40 h=5 r=400 d=264", args.b.stride[0] = 0);
    BECOMES("bhd_hdr_bhr b=40 h=5 r=264 d=400", args.b = transposed(args.b));
    BECOMES("bhr_hdr_bhd b=40 h=5 r=400 d=264 type=fp8", args.a.dtype = args.b.dtype = DG_E4M3,
            args.a_scale = by_head(DG_FP32, K_BLOCKS), args.b_scale = TENSOR(DG_FP32, G, N_BLOCKS, K_BLOCKS));
    UNSERVED("b.dtype = 5 (E2M1x2)", args.a.dtype = DG_E4M3, args.b.dtype = DG_E2M1X2);
    BECOMES("bhr_hdr_bhd b=40 h=5 r=400 d=264", AS_RELEASED(dg_gemm_args));
    BECOMES("bhr_hdr_bhd b=40 h=5 r=400 d=264 type=fp16 bias=fp32", args.a.dtype = args.b.dtype = DG_FP16,
            args.epilogue.bias = TENSOR(DG_FP32, G, N));
    UNSERVED("N = 260", args.b.shape[1] = args.d.shape[2] = 260);
    UNSERVED("K = 396", args.a.shape[2] = args.b.shape[2] = 396);
    REFUSED("a.shape[0] = 6", args.a.shape[0] = 6);
    REFUSED("d.shape[0] = 4", args.d.shape[0] = 4);
    REFUSED("b.ndim = 2", args.b = TENSOR(DG_BF16, N, K));
    REFUSED("d.stride[0] = 0", args.d.stride[0] = 0);
    REFUSED("elements overlap", args.d.stride[1] = 4 * (int64_t)N);
    REFUSED("a_scale.ndim = 2", args.a.dtype = args.b.dtype = DG_E4M3, args.a_scale = TENSOR(DG_FP32, M, K_BLOCKS));
}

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
        cmocka_unit_test(dense_fp8),
        cmocka_unit_test(dense_bf16_and_head_gaps),
        cmocka_unit_test(any_size),
        cmocka_unit_test(mxfp4_weights),
        cmocka_unit_test(batch_reduced),
        cmocka_unit_test(batched),
        cmocka_unit_test(contiguous_groups),
        cmocka_unit_test(masked_groups),
        cmocka_unit_test(groups_along_k),
        cmocka_unit_test(scale_blocks_are_inferred_or_stated),
        cmocka_unit_test(fine_e4m3_scales),
        cmocka_unit_test(fp16_and_the_epilogue),
        cmocka_unit_test(plain_weights_with_16_bit_activations),
        cmocka_unit_test(packed_weights),
        cmocka_unit_test(names_of_weights_that_no_kernel_serves_are_refused),
        cmocka_unit_test(structs_of_the_released_size_are_served),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
