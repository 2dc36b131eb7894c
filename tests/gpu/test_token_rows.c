/* The operators that scale whole rows: a scale for each token, static scales, and RMSNorm. */
#include "gpu/support/token_test.h"

#include <math.h>
#include <string.h>

/* Teams of every kind: one lane, part of a warp, one warp and several. Packed rows of most are not 16-byte aligned. */
static const int lengths[] = {1, 7, 40, 88, 360, 1076, 1191, 4096};

static void rows_of_any_length(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(lengths); i++) {
        assert_right_in_both_layouts("quantize tokens=37 k=%d block=token groups=2", lengths[i]);
        assert_right_in_both_layouts("quantize tokens=37 k=%d block=static", lengths[i]);
        assert_right_in_both_layouts("quantize tokens=37 k=%d block=1x64", lengths[i]);
        assert_right_in_both_layouts("swiglu_quantize tokens=37 inter=%d block=token", lengths[i]);
        assert_right_in_both_layouts("rms_norm tokens=37 k=%d residual=1 normalized=1 groups=2", lengths[i]);
    }
}

static void teams_share_a_cta(void **state) {
    (void)state;
    for (int k = 40; k <= 1400; k += 680) {
        assert_right_in_both_layouts("quantize tokens=1001 k=%d block=token", k);
        assert_right_in_both_layouts("rms_norm tokens=1001 k=%d block=token type=fp16 gemma=1", k);
    }
}

static void long_rows(void **state) {
    (void)state;
    assert_right_in_both_layouts("quantize tokens=19 k=7168 block=token type=fp16 scales=ue8m0");
    assert_right_in_both_layouts("quantize tokens=9 k=65536 block=token");
    assert_right_in_both_layouts("quantize tokens=9 k=90001 block=token");
    assert_right_in_both_layouts("quantize tokens=9 k=65536 block=token type=fp32");
    assert_right_in_both_layouts("swiglu_quantize tokens=9 inter=50000 block=token row_weights=1");
    assert_right_in_both_layouts("rms_norm tokens=9 k=32768 residual=1 normalized=1 block=token");
    assert_right_in_both_layouts("rms_norm tokens=9 k=8201 residual=1 normalized=1 block=token");
}

/* The columns lie in each run of a thread, in the last warp, and in the part of the row that is read twice. */
static void every_part_of_a_row_counts(void **state) {
    (void)state;
    enum { ROWS = 13, K = 90001 };
    static float values[K];
    op_trial *trial = start_call((token_variation){0}, "quantize tokens=%d k=%d block=token", ROWS, K);
    for (int row = 0; row < ROWS; row++) {
        memset(values, 0, sizeof values);
        values[row * (K - 1) / (ROWS - 1)] = -896;
        set_reals(trial, "input", row, values, K);
    }
    assert_trial_right(trial, NULL);
    for (int row = 0; row < ROWS; row++)
        assert_true(seen_real(trial, "scales", row, 0) == 2);
}

static void expect_bytes_under_a_scale_of_2(op_trial *trial) {
    set_reals(trial, "input", 0, (const float[]){2, -896, 4096, -INFINITY, NAN, -0.0F, 34, 38}, 8);
    assert_trial_right(trial, NULL);
    const uint8_t expected[] = {0x38, 0xFE, 0x7E, 0xFE, 0x7F, 0x80, 0x58, 0x5A};
    assert_memory_equal(seen_at(trial, "output", 0, 0), expected, sizeof expected);
    assert_true(seen_real(trial, "scales", 0, 0) == 2);
}

static void bounded_and_static_scales_saturate_and_keep_nan(void **state) {
    (void)state;
    expect_bytes_under_a_scale_of_2(start_call((token_variation){0}, "quantize tokens=1 k=8 block=token scale_ub=896"));
    op_trial *trial = start_call((token_variation){0}, "quantize tokens=1 k=8 block=static row_scales=1");
    set_reals(trial, "static_scale", 0, (const float[]){2}, 1);
    expect_bytes_under_a_scale_of_2(trial);
}

static void every_row_layout(void **state) {
    (void)state;
    static const char *const layouts[] = {"tokens=21 groups=3", "tokens=65 rows=masked groups=8",
                                          "tokens=700 rows=prefix_sums groups=7 alignment=48"};
    static const char *const scales[] = {"inter=88 block=token", "inter=600 block=token scale_ub=3",
                                         "inter=360 block=static", "inter=88 block=static per_group=1 row_scales=1"};
    for (int layout = 0; layout < COUNT_OF(layouts); layout++)
        for (int scale = 0; scale < COUNT_OF(scales); scale++)
            assert_right_in_both_layouts("swiglu_quantize %s %s", layouts[layout], scales[scale]);
    assert_right_in_both_layouts("quantize tokens=21 k=88 groups=3 block=static per_group=1");
    /* More rows in a group than one pass of its CTAs covers. */
    assert_trial_right(
        start_call((token_variation){0}, "swiglu_quantize tokens=150 inter=520 block=token rows=masked groups=140"),
        NULL);
}

static void rms_norm_with_every_output(void **state) {
    (void)state;
    static const char *const outputs[] = {
        "out=none normalized=1 epsilon=0.5", "block=1x64 power_of_two=1 residual=1 type=fp16",
        "block=1x32 scales=ue8m0x4 gemma=1", "block=static groups=3 per_group=1 row_scales=1",
        "block=token type=fp16 scale_ub=2"};
    for (int i = 0; i < COUNT_OF(outputs); i++) {
        assert_right_in_both_layouts("rms_norm tokens=37 k=1076 %s", outputs[i]);
        assert_right_in_both_layouts("rms_norm tokens=37 k=40 %s", outputs[i]);
    }
    assert_right_in_both_layouts("rms_norm tokens=0 k=40");
    assert_right_in_both_layouts("rms_norm tokens=5 k=0 residual=1");
}

static const struct CMUnitTest tests[] = {
    cmocka_unit_test(rows_of_any_length),
    cmocka_unit_test(teams_share_a_cta),
    cmocka_unit_test(long_rows),
    cmocka_unit_test(every_part_of_a_row_counts),
    cmocka_unit_test(bounded_and_static_scales_saturate_and_keep_nan),
    cmocka_unit_test(every_row_layout),
    cmocka_unit_test(rms_norm_with_every_output),
};
GPU_TEST_MAIN(tests)
