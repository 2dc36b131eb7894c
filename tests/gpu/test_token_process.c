/* The per-token operators among graphs, other kernels and large buffers. `test_token_process 'small*'` runs a subset
 * that is quick under compute-sanitizer. */
#include "gpu/support/mirror_checks.h"

/* Every template and row layout. */
static const char *const calls[] = {
    "moe_gate tokens=37 experts=160 topk=6 score=softmax groups=8 topk_groups=3",
    "moe_gate tokens=37 experts=33 topk=32 score=sqrtsoftplus",
    "kv_store_mla tokens=37 page=16",
    "kv_store_mla tokens=1111 page=16 indices=int64",
    "kv_store_indexer tokens=37 page=2",
    "kv_store_indexer tokens=1111 page=64",
    "quantize tokens=37 k=300",
    "quantize tokens=133 k=140 block=128x1",
    "quantize tokens=133 k=140 block=128x128",
    "swiglu_quantize tokens=37 inter=136 out=e2m1 block=1x32 scales=ue8m0x4",
    "swiglu_quantize tokens=21 inter=136 rows=masked groups=6 row_weights=1",
    "swiglu_quantize tokens=133 inter=136 rows=prefix_sums groups=4 alignment=16",
    "quantize tokens=37 k=1076 block=token",
    "quantize tokens=37 k=300 block=static",
    "swiglu_quantize tokens=65 inter=600 block=token rows=masked groups=8",
    "rms_norm tokens=300 k=1076 block=token type=fp16",
    "transform_scales tokens=133 blocks=11 out=ue8m0x4 repeat=128",
};

static void small_calls_stay_inside_their_tensors(void **state) {
    (void)state;
    expect_right_in_own_allocations(calls, COUNT_OF(calls));
}

static void repeats_beside_other_kernels(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(calls); i++)
        expect_repeats_to_agree(calls[i]);
}

static void change_indices_and_layout(op_trial *trial) {
    if (mirror_find(trial, "indices"))
        set_integers(trial, "indices", (const int64_t[]){0, -1, -1}, 3);
    if (mirror_find(trial, "layout"))
        set_integers(trial, "layout", (const int64_t[]){3, 17, 32, 40}, 4);
}

static void replays_read_indices_and_layouts_anew(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(calls); i++)
        expect_replays_to_follow(calls[i], change_indices_and_layout);
}

static void offsets_past_32_bits(void **state) {
    (void)state;
    expect_right_when_spread_out("moe_gate tokens=9 experts=33 topk=32 score=sqrtsoftplus", false);
    expect_right_when_spread_out("kv_store_mla tokens=9 page=4", false);
    expect_right_when_spread_out("quantize tokens=9 k=300", true);
    expect_right_when_spread_out("quantize tokens=9 k=300 block=token", true);
    expect_right_when_spread_out("rms_norm tokens=9 k=300 out=none normalized=1", false);
    expect_right_when_spread_out("quantize tokens=129 k=140 block=128x1", false);
    expect_right_when_spread_out("swiglu_quantize tokens=20 inter=136 rows=masked groups=5 row_weights=1", false);
    expect_right_when_spread_out("transform_scales tokens=8 blocks=11 groups=3", false);
}

static const struct CMUnitTest tests[] = {
    cmocka_unit_test(small_calls_stay_inside_their_tensors),
    cmocka_unit_test(repeats_beside_other_kernels),
    cmocka_unit_test(replays_read_indices_and_layouts_anew),
    cmocka_unit_test(offsets_past_32_bits),
};
GPU_TEST_MAIN(tests)
