/* Bad arguments of dg_pack_weights are refused by name. */
#include "support/arguments.h"
#include "support/checkpoints.h"

static const dg_function function = DG_FN_PACK_WEIGHTS;

/* Two parts of 64 x 512, whose block is not stated. Nothing is read or written at these addresses. */
static dg_pack_weights_args fused(const char *keys) {
    static _Alignas(16) char memory[2 << 20];
    dg_pack_weights_args args = checkpoint_args(64, 512, keys);
    add_part(&args, args);
    args.block = (dg_scale_block){0};
    dg_weights_format format;
    uint64_t bytes = 0;
    assert_ok(dg_packed_format(&args, &format, &bytes));
    for (dg_weights_part *part = args.parts; part < args.parts + 2; part++) {
        dg_tensor *inputs[] = {&part->codes, &part->scales, &part->zero_points, &part->tensor_scale, &args.group_index};
        for (int i = 0; i < COUNT_OF(inputs); i++)
            inputs[i]->data = inputs[i]->dtype != DG_NONE ? memory : NULL;
    }
    char *output = memory + sizeof memory / 2;
    args.output = args.parts[0].codes.ndim == 3 ? PACKED_TENSOR(output, DG_UINT8, args.parts[0].codes.shape[0], bytes)
                                                : PACKED_TENSOR(output, DG_UINT8, bytes);
    return args;
}

static void options_shards_and_output(void **state) {
    (void)state;
    const dg_pack_weights_args good = fused("codes=bf16 groups=3");
    dg_pack_weights_args args;
    ACCEPTED(1, args.activations = DG_E4M3, args.output.stride[0] += 16);
    REFUSED("args.size = 8", args.size = 8);
    UNSERVED("flags = 0x4", args.flags = 4);
    REFUSED("reserved = 1", args.reserved = 1);
    REFUSED("part_count = 9", args.part_count = 9);
    REFUSED("part_count = 0: must include parts[1]", args.part_count = 0);
    REFUSED("parts[2].codes.dtype = 0", args.part_count = 3);
    UNSERVED("layout = 5", args.layout = 5);
    UNSERVED("parts[0].codes.dtype = 2 (BF16): must be int32", args.layout = DG_LAYOUT_AWQ);
    UNSERVED("parts[0].codes.dtype = 1 (FP32)", args.parts[0].codes.dtype = DG_FP32);
    UNSERVED("parts[1].codes.dtype = 3 (FP16): must be BF16", args.parts[1].codes.dtype = DG_FP16);
    UNSERVED("parts[0].codes.shape[0] = 65536", args.parts[0].codes.shape[0] = 65536);
    REFUSED("parts[1].codes.shape[0] = 2: must be 3", args.parts[1].codes.shape[0] = 2);
    REFUSED("parts[1].codes.shape[2] = 511: must be 512", args.parts[1].codes.shape[2] = 511);
    REFUSED("parts[1].first_row = 65", args.parts[1].first_row = 65);
    REFUSED("parts[1].rows = 33: must be from 0 to 32", args.parts[1].first_row = 32, args.parts[1].rows = 33);
    REFUSED("first_k = -1", args.first_k = -1);
    REFUSED("k = 513", args.k = 513);
    REFUSED("parts[1].scales is given", args.parts[1].scales = TENSOR(DG_FP32, 3));
    REFUSED("group_index is given", args.group_index = TENSOR(DG_INT32, 512));
    REFUSED("block = {1, 32}", args.block.rows = 1, args.block.k = 32);
    REFUSED("DG_PACK_SIGNED_CODES", args.flags = DG_PACK_SIGNED_CODES);
    REFUSED("output.shape[1] = 16: must be 131072", args.output.shape[1] = 16);
    REFUSED("output.ndim = 1", args.output.ndim = 1);
    REFUSED("output.stride[0] = 16", args.output.stride[0] = 16);
    UNSERVED("output.stride[0] = 131080", args.output.stride[0] += 8);
    UNSERVED("output.data", args.output.data = somewhere + 8);
    REFUSED("parts[1].codes.data is null", args.parts[1].codes.data = NULL);
    REFUSED("must not overlap parts[1].codes", args.parts[1].codes.data = (char *)args.output.data - 2);
    UNSERVED("an expert must take at most 1073741824",
             args.parts[0].codes = args.parts[1].codes = TENSOR(DG_BF16, 3, 1 << 15, 1 << 14));
    assert_fails(dg_packed_format(&good, NULL, &(uint64_t){0}), DG_INVALID, "dg_packed_format: format is null");
    assert_fails(dg_packed_format(NULL, &(dg_weights_format){0}, &(uint64_t){0}), DG_INVALID, "args is null");
}

static void e4m3_codes(void **state) {
    (void)state;
    const dg_pack_weights_args good = fused("codes=e4m3 scales=fp32 block_n=64");
    dg_pack_weights_args args;
    ACCEPTED(2, args.block.rows = args.block.k = 64);
    REFUSED("parts[0].scales.dtype = 0", args.parts[0].scales = (dg_tensor){0});
    UNSERVED("parts[1].scales.dtype = 2 (BF16): must be FP32", args.parts[1].scales.dtype = DG_BF16);
    REFUSED("parts[0].scales has [1, 7] for N = 64 and K = 512: must have one scale",
            args.parts[0].scales.shape[1] = 7);
    REFUSED("parts[0].scales has [64, 16]", args.parts[0].scales = args.parts[1].scales = TENSOR(DG_FP32, 64, 16));
    REFUSED("parts[1].scales has [1, 4] for N = 64 and K = 512: must have [1, 8]", args.parts[1].scales.shape[1] = 4);
    REFUSED("must have [1, 4], for the blocks of {128, 128} that `block` states", args.block.rows = args.block.k = 128);
    UNSERVED("block = {16, 16}", args.block.rows = args.block.k = 16);
    REFUSED("block = {64, 0}", args.block.rows = 64);
    UNSERVED("first_k = 88: must be a multiple of 32", args.first_k = 88);
    UNSERVED("k = 88: must be a multiple of 32", args.k = 88);
    UNSERVED("parts[1].first_row = 8", args.parts[1].first_row = 8);
    UNSERVED("parts[0].rows = 63", args.parts[0].codes.shape[0] = 63);
    REFUSED("parts[0].zero_points is given", args.parts[0].zero_points = TENSOR(DG_UINT8, 1, 8));
    REFUSED("parts[1].tensor_scale is given", args.parts[1].tensor_scale = TENSOR(DG_FP32, 1));
}

static void e2m1_codes(void **state) {
    (void)state;
    dg_pack_weights_args good = fused("codes=e2m1 scales=e4m3 groups=3"), args;
    ACCEPTED(2, args.parts[0].tensor_scale.shape[0] = 1, args.parts[1].tensor_scale = (dg_tensor){0});
    REFUSED("parts[1].tensor_scale.shape[0] = 2: must be 3", args.parts[1].tensor_scale.shape[0] = 2);
    UNSERVED("parts[1].tensor_scale.dtype = 2", args.parts[1].tensor_scale.dtype = DG_BF16);
    REFUSED("parts[0].scales.shape[2] = 16: must be 32", args.parts[0].scales.shape[2] = 16);
    UNSERVED("block = {1, 32}", args.block.rows = 1, args.block.k = 32);
    UNSERVED("must be BF16 or FP16 for NVFP4", args.activations = DG_E4M3);
    UNSERVED("activations = 1 (FP32)", args.activations = DG_FP32);
    good = fused("codes=e2m1 scales=ue8m0 activations=e4m3");
    UNSERVED("first_k = 360: must be a multiple of 32", args.first_k = 360);
    UNSERVED("with a group_index", args.group_index = TENSOR(DG_INT32, 512));
}

static void int4_codes(void **state) {
    (void)state;
    dg_pack_weights_args good = fused("codes=int4 scales=fp16 layout=gptq zero_points=1 group_index=1"), args;
    ACCEPTED(3, args.parts[1].zero_points = (dg_tensor){0});
    UNSERVED("parts[0].scales.dtype = 1 (FP32)", args.parts[0].scales.dtype = DG_FP32);
    UNSERVED("parts[0].scales.shape[0] = 32: must be 1, or K = 512 over", args.parts[0].scales.shape[0] = 32);
    REFUSED("parts[0].scales.shape[0] = 5", args.parts[0].scales.shape[0] = 5);
    REFUSED("parts[1].scales.shape[0] = 8: must be 4", args.parts[1].scales.shape[0] = 8);
    REFUSED("parts[1].scales.shape[1] = 63: must be 64", args.parts[1].scales.shape[1] = 63);
    UNSERVED("block = {1, 48}", args.block.rows = 1, args.block.k = 48);
    REFUSED("parts[1].zero_points.shape[1] = 64: must be 8", args.parts[1].zero_points.shape[1] = 64);
    UNSERVED("parts[1].zero_points.dtype = 8", args.parts[1].zero_points.dtype = DG_UINT8);
    REFUSED("as signed codes are symmetric", args.flags = DG_PACK_SIGNED_CODES);
    UNSERVED("INT4 weights with zero_points", args.activations = DG_E4M3);
    UNSERVED("group_index.dtype = 10", args.group_index.dtype = DG_INT64);
    REFUSED("group_index.shape[0] = 511: must be 512", args.group_index.shape[0] = 511);
    REFUSED("group_index.shape[0] = 256: must be 512", args.k = args.group_index.shape[0] = 256);
    good = fused("codes=int4 scales=bf16 block_k=64 layout=awq group_index=1");
    UNSERVED("INT4 groups of 64", args.activations = DG_E4M3);
    UNSERVED("has 4097 groups", args.block.rows = 1, args.block.k = 64,
             args.parts[0].scales.shape[0] = args.parts[1].scales.shape[0] = 4097);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(options_shards_and_output),
        cmocka_unit_test(e4m3_codes),
        cmocka_unit_test(e2m1_codes),
        cmocka_unit_test(int4_codes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
