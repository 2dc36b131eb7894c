/* The pre-norm GEMM. */
#include "gpu/support/token_test.h"
#include "harness/configs.h"
#include "harness/indexer/state.h"

#include <math.h>

static const token_variation packed = {0};

static void sizes_and_splits(void **state) {
    (void)state;
    static const int sizes[][4] = {{0, 24, 64, 1},     {5, 24, 0, 1},       {5, 24, 0, 3},     {1, 1, 8, 1},
                                   {1, 24, 28672, 1},  {13, 24, 16384, 16}, {17, 7, 1000, 2},  {16, 32, 40, 64},
                                   {137, 24, 7176, 1}, {133, 24, 4104, 5},  {700, 32, 520, 1}, {2049, 24, 1000, 3},
                                   {9001, 24, 72, 1},  {4097, 23, 2056, 16}};
    for (int i = 0; i < COUNT_OF(sizes); i++)
        assert_right_in_both_layouts("hc_prenorm m=%d n=%d k=%d splits=%d", sizes[i][0], sizes[i][1], sizes[i][2],
                                     sizes[i][3]);
}

/* With a budget of 16 SMs, each cluster takes several tiles in turn. */
static void every_config(void **state) {
    (void)state;
    op_trial *trial = start_call(packed, "hc_prenorm m=137 n=24 k=2056 splits=2");
    device_info device = *gpu_device(trial->gpu);
    trial->queue.sm_budget = device.sm_budget = 16;
    config_list configs;
    assert_ok(configs_select(&trial->call, &device, (config_request){.sweep = true}, &configs));
    assert_true(configs.count > 1);
    for (int i = 0; i < configs.count; i++)
        assert_trial_right(trial, &configs.choices[i].config);
    configs_free(&configs);
}

static void batch_invariant_rows_keep_their_bits(void **state) {
    (void)state;
    op_trial *trial = start_call(packed, "hc_prenorm m=1000 n=24 k=4096");
    dg_hc_prenorm_gemm_args *args = &((indexer_state *)trial->state)->args.prenorm;
    trial->queue.flags = DG_QUEUE_BATCH_INVARIANT;
    assert_trial_right(trial, NULL);

    /* Row 333 alone, into row 0. */
    float alone[25];
    args->a.data = (char *)args->a.data + mirror_offset(mirror_find(trial, "a"), 0, 333, 0);
    args->a.shape[0] = args->d.shape[0] = args->square_sums.shape[0] = 1;
    trial->queue.sm_budget = 3;
    assert_ok(trial_launch(trial, 0, NULL));
    gpu_download(trial->gpu, alone, args->d.data, 24 * sizeof(float));
    gpu_download(trial->gpu, alone + 24, args->square_sums.data, sizeof(float));
    assert_memory_equal(alone, seen_at(trial, "d", 333, 0), 24 * sizeof(float));
    assert_memory_equal(alone + 24, seen_at(trial, "square_sums", 0, 333), sizeof(float));
}

static void b_is_rounded_to_the_nearest_tf32(void **state) {
    (void)state;
    static const float given[] = {1 + 0x3p-12F, 1 + 0x1p-12F, 1 + 0x1p-11F, -1 - 0x3p-11F};
    static const float rounded[] = {1 + 0x1p-10F, 1, 1, -1 - 0x1p-9F};
    op_trial *trial = start_call(packed, "hc_prenorm m=1 n=4 k=8");
    set_reals(trial, "a", 0, (const float[8]){-2}, 8);
    for (int row = 0; row < COUNT_OF(given); row++)
        set_reals(trial, "b", row, &given[row], 1);
    assert_trial_right(trial, NULL);
    for (int column = 0; column < COUNT_OF(given); column++)
        assert_true(seen_real(trial, "d", 0, column) == -2 * rounded[column]);
    assert_true(seen_real(trial, "square_sums", 0, 0) == 4);
}

/* The largest value, the least subnormal, and one that needs all 11 bits. */
static void fp16_inputs_lose_no_bit(void **state) {
    (void)state;
    assert_right_in_both_layouts("hc_prenorm m=13 n=24 k=16384 splits=16 type=fp16");
    assert_right_in_both_layouts("hc_prenorm m=2049 n=32 k=1000 type=fp16");
    static const float values[] = {-65504, 0x1p-24F, 1 + 0x1p-10F};
    op_trial *trial = start_call(packed, "hc_prenorm m=3 n=1 k=8 type=fp16");
    set_reals(trial, "b", 0, (const float[]){1, 1, 1}, 3);
    for (int row = 0; row < COUNT_OF(values); row++) {
        float a[8] = {0};
        a[row] = values[row];
        set_reals(trial, "a", row, a, COUNT_OF(a));
    }
    assert_trial_right(trial, NULL);
    for (int row = 0; row < COUNT_OF(values); row++) {
        assert_true(seen_real(trial, "d", row, 0) == values[row]);
        assert_true(seen_real(trial, "square_sums", 0, row) == values[row] * values[row]);
    }
}

static void make_positive(op_trial *trial, const char *name) {
    const mirror *input = mirror_find(trial, name);
    for (int64_t row = 0; row < input->tensor.shape[0]; row++) {
        for (int64_t k = 0; k < input->tensor.shape[1]; k++) {
            uint8_t *at = input->host + mirror_offset(input, 0, row, k);
            write_real(input, at, fabsf(read_real(input, at)));
        }
    }
    mirror_upload(trial, input);
}

/* Tensor cores truncate as they add, so these errors do not cancel. One SM makes the chains as long as they get. */
static void all_positive_inputs(void **state) {
    (void)state;
    op_trial *trial = start_call(packed, "hc_prenorm m=300 n=24 k=28672");
    make_positive(trial, "a");
    make_positive(trial, "b");
    assert_trial_right(trial, NULL);
    trial->queue.sm_budget = 1;
    assert_trial_right(trial, NULL);
}

static const struct CMUnitTest tests[] = {
    cmocka_unit_test(sizes_and_splits),
    cmocka_unit_test(every_config),
    cmocka_unit_test(batch_invariant_rows_keep_their_bits),
    cmocka_unit_test(b_is_rounded_to_the_nearest_tf32),
    cmocka_unit_test(fp16_inputs_lose_no_bit),
    cmocka_unit_test(all_positive_inputs),
};
GPU_TEST_MAIN(tests)
