/* The format that a checkpoint's tensors become, and the offsets in it. Users store packed weights, so no offset here
 * may ever change. gpu/test_pack_weights.c pins whole matrices. */
#include "ops/weights/layout.h"
#include "support/checkpoints.h"
#include "support/planning.h"
#include "weights/panels.h"

enum { ZEROS = DG_WEIGHTS_ZERO_POINTS, ORDER = DG_WEIGHTS_REORDERED, FOR_E4M3 = DG_WEIGHTS_FOR_E4M3 };

static dg_weights_format format_of(const dg_pack_weights_args *args) {
    dg_weights_format format;
    uint64_t bytes = 0;
    assert_ok(dg_packed_format(args, &format, &bytes));
    assert_ok(weights_check_format("format", &format));
    assert_int_equal(bytes, weights_layout_of(&format).bytes);
    return format;
}

static void shapes_and_shards_choose_the_format(void **state) {
    (void)state;
    static const struct {
        const char *keys;
        int all_k, first_k, k;
        int flags, scales, block_rows, block_k, k_lead, packed_k;
    } cases[] = {
        {"codes=fp16", 1076, 0, 0, 0, DG_NONE, 0, 0, 0, 1076},
        {"codes=e4m3 scales=bf16", 704, 88, 88, 0, DG_FP32, 1, DG_WHOLE, 0, 88},
        {"codes=e4m3 scales=fp32 block_n=-1", 512, 0, 0, 0, DG_FP32, 1, DG_WHOLE, 0, 512},
        {"codes=e4m3 scales=ue8m0 block_n=128", 1000, 128, 0, 0, DG_FP32, 128, 128, 0, 872},
        {"codes=e4m3 scales=fp32 block_n=128", 1536, 0, 192, 0, DG_FP32, 64, 64, 0, 192},
        {"codes=e4m3 scales=fp32 block_n=128", 1536, 96, 96, 0, DG_FP32, 32, 32, 0, 96},
        {"codes=e4m3 scales=ue8m0", 512, 32, 0, 0, DG_UE8M0, 1, 32, 0, 480},
        {"codes=e2m1 scales=ue8m0 activations=e4m3", 360, 0, 359, FOR_E4M3, DG_UE8M0, 1, 32, 0, 359},
        {"codes=e2m1 scales=ue8m0", 2880, 1080, 360, 0, DG_UE8M0, 1, 32, 24, 384},
        {"codes=e2m1 scales=ue8m0", 2880, 180, 180, ORDER, DG_UE8M0, 1, 32, 0, 224},
        {"codes=e2m1 scales=e4m3", 512, 40, 40, 0, DG_E4M3, 1, 16, 8, 48},
        {"codes=int4 scales=bf16 block_k=64 zero_points=1", 1000, 0, 999, ZEROS, DG_BF16, 1, 64, 0, 999},
        {"codes=int4 scales=bf16", 192, 0, 0, 0, DG_BF16, 1, 128, 0, 192},
        {"codes=int4 scales=bf16 block_k=96", 960, 0, 0, 0, DG_BF16, 1, 32, 0, 960},
        {"codes=int4 scales=fp16 block_k=1024 layout=awq", 2560, 320, 320, 0, DG_FP16, 1, 128, 64, 384},
        {"codes=int4 scales=fp16 block_k=-1 layout=gptq", 512, 3, 0, 0, DG_FP16, 1, 128, 0, 509},
        {"codes=int4 scales=bf16 activations=e4m3", 512, 16, 0, FOR_E4M3, DG_BF16, 1, 128, 16, 512},
        {"codes=int4 scales=bf16 activations=e4m3", 512, 8, 0, FOR_E4M3 | ORDER, DG_BF16, 1, 128, 0, 512},
        {"codes=int4 scales=fp16 layout=gptq group_index=1", 1000, 0, 0, ORDER, DG_FP16, 1, 128, 0, 1024},
        /* 32 groups open a block each, and the other 992 columns at most 31 more. */
        {"codes=int4 scales=fp16 layout=gptq group_index=1", 4096, 0, 1024, ORDER, DG_FP16, 1, 32, 0, 63 * 32},
    };
    for (int i = 0; i < COUNT_OF(cases); i++)
        for (int stated = 0; stated < 2; stated++) {
            dg_pack_weights_args args = checkpoint_args(300, cases[i].all_k, cases[i].keys);
            args.first_k = cases[i].first_k;
            args.k = cases[i].k;
            args.block = stated ? args.block : (dg_scale_block){0};
            const dg_weights_format format = format_of(&args);
            if (format.n != 300 || format.flags != cases[i].flags || format.scales != cases[i].scales ||
                format.block.rows != cases[i].block_rows || format.block.k != cases[i].block_k ||
                format.k_lead != cases[i].k_lead || format.packed_k != cases[i].packed_k)
                fail_test("case %d, %s, has flags %d, scales %d, blocks of {%d, %d}, k_lead %d and packed_k %d", i,
                          cases[i].keys, format.flags, format.scales, format.block.rows, format.block.k, format.k_lead,
                          format.packed_k);
        }
}

static void a_part_that_ends_inside_a_block_shrinks_it_unless_it_is_the_last(void **state) {
    (void)state;
    const char *keys = "codes=e4m3 scales=fp32 block_n=128";
    dg_pack_weights_args args = checkpoint_args(1536, 7168, keys);
    add_part(&args, checkpoint_args(576, 7168, keys));
    assert_int_equal(format_of(&args).block.rows, 128);
    add_part(&args, checkpoint_args(1, 7168, keys));
    assert_int_equal(format_of(&args).block.rows, 64);
    assert_int_equal(format_of(&args).n, 2113);
}

static void sections_lie_where_version_1_has_them(void **state) {
    (void)state;
    static const struct {
        const char *keys;
        int64_t pitch, scales, scale_row_stride, scale_column_stride, order, bytes;
    } cases[] = {
        {"codes=bf16", 768, 0, 0, 0, 0, 53760},
        {"codes=e4m3 scales=fp32", 384, 26880, 1, 1, 0, 27392},
        {"codes=e4m3 scales=fp32 block_n=64", 384, 26880, 6, 1, 0, 27136},
        {"codes=e4m3 scales=ue8m0", 384, 26880, 1, 72, 0, 27904},
        {"codes=e2m1 scales=ue8m0 activations=e4m3", 256, 17920, 1, 72, 0, 18944},
        {"codes=e2m1 scales=ue8m0", 4352, 26112, 0, 0, 0, 26624},
        {"codes=e2m1 scales=e4m3", 4608, 27648, 0, 0, 0, 28160},
        {"codes=int4 scales=bf16 block_k=32 zero_points=1", 4864, 29184, 0, 0, 0, 29696},
        {"codes=int4 scales=fp16 group_index=1", 4224, 25344, 0, 0, 25856, 27392},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const dg_pack_weights_args args = checkpoint_args(70, 360, cases[i].keys);
        const dg_weights_format format = format_of(&args);
        const weights_layout layout = weights_layout_of(&format);
        assert_int_equal(format.version, 1);
        assert_int_equal(layout.in_panels ? layout.unit_bytes : layout.row_bytes, cases[i].pitch);
        assert_int_equal(layout.in_panels ? layout.channel_scales : layout.scales, cases[i].scales);
        assert_int_equal(layout.scale_row_stride, cases[i].scale_row_stride);
        assert_int_equal(layout.scale_column_stride, cases[i].scale_column_stride);
        assert_int_equal(layout.order, cases[i].order);
        assert_int_equal(layout.bytes, cases[i].bytes);
    }
}

static void a_unit_has_the_order_of_version_1(void **state) {
    (void)state;
    /* What each bit of a row's number adds. */
    static const int to_word[] = {64, 128, 256, 4, 1024, 2048}, to_value[] = {8, 16, 32, 1, 64, 128};
    static const int magnitudes[] = {6, 3, 0, 9}, signs[] = {15, 12, 13, 14}, chunks[] = {0, 8, 512, 520};
    for (int row = 0; row < PANEL_ROWS; row++) {
        int word = 0, value = 0;
        for (int bit = 0; bit < COUNT_OF(to_word); bit++) {
            word += (row >> bit & 1) * to_word[bit];
            value += (row >> bit & 1) * to_value[bit];
        }
        for (int i = 0; i < 16; i++)
            assert_int_equal(panel_word_offset(row, i / 4, i % 4), word + chunks[i / 4] + 16 * (i % 4));
        for (int group = 0; group < 4; group++)
            assert_int_equal(panel_value_index(row, group, 4), value + 2 * group);
    }
    for (int j = 0; j < 4; j++)
        assert_true(panel_magnitude_bit(j) == magnitudes[j] && panel_sign_bit(j) == signs[j]);
}

static void a_recorded_call_warms_the_kernels_of_its_shard(void **state) {
    (void)state;
    const device_info device = h100();
    dg_pack_weights_args args = checkpoint_args(300, 2880, "codes=int4 scales=bf16 block_k=32 layout=awq");
    args.first_k = args.k = 180;
    args.parts[0].rows = 75;
    args.output = (dg_tensor){NULL, DG_UINT8, 1, {19968}, {1}};
    op_call call;
    text line = {0};
    kernel_set set = {0};
    assert_ok(op_describe(&pack_weights_function, &args, false, &call));
    const call_range recorded = call_range_of(&call);
    call_format(&recorded, &line);
    assert_string_equal(text_string(&line),
                        "pack_weights n=75 k=180 codes=int4 scales=bf16 block_k=32 layout=awq first_k=180");
    assert_ok(kernel_set_add_call(&set, &recorded.call, 0, 0, &device));
    assert_int_equal(set.count, 3);
    assert_ok(kernel_set_add_call(&set, &call, 0, 0, &device));
    assert_int_equal(set.count, 3);
    kernel_set_free(&set);
    text_free(&line);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shapes_and_shards_choose_the_format),
        cmocka_unit_test(a_part_that_ends_inside_a_block_shrinks_it_unless_it_is_the_last),
        cmocka_unit_test(sections_lie_where_version_1_has_them),
        cmocka_unit_test(a_unit_has_the_order_of_version_1),
        cmocka_unit_test(a_recorded_call_warms_the_kernels_of_its_shard),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
