/* Good arguments of the dense and batched GEMM functions become the right calls, and bad ones are refused by name. */
#include "support/gemm_arguments.h"

#include <math.h>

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

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(dense_fp8),
        cmocka_unit_test(dense_bf16_and_head_gaps),
        cmocka_unit_test(any_size),
        cmocka_unit_test(mxfp4_weights),
        cmocka_unit_test(batch_reduced),
        cmocka_unit_test(batched),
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
